"""Trained weights, without the trainer: read from a run's folder, or written for other tools."""

import os
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from jaxdist.checkpoint import loading, outline
from jaxdist.checkpoint.shelf import Shelf
from jaxdist.checkpoint.store import Checkpoint
from jaxdist.trees import PyTree, is_float, named_leaves, path_name


def load_weights(
    folder: str | os.PathLike[str],
    step: int | Literal["best", "latest"] = "best",
    *,
    ema: bool = False,
    like: PyTree = None,
) -> tuple[PyTree, PyTree]:
    """`(params, model_state)` of a run, as NumPy trees.

    Args:
        step: `"best"` (the latest, if the run had no validation data), `"latest"`, or a saved step.
        ema: give the moving average of the parameters instead.
        like: parameters whose classes the result should have, such as an Equinox module. Without
            it, containers other than dicts, lists and (named) tuples come back as dicts.
    """
    shelf = Shelf(Path(folder).expanduser().resolve() / "checkpoints")

    def read() -> list[PyTree]:
        checkpoint = _choose(shelf, step)
        parts = [
            outline.child(checkpoint.manifest["outline"], name)
            for name in ("ema" if ema else "params", "model_state")
        ]
        if parts[0] is None:
            raise ValueError(f"ema=True, but the run in {folder} had no ema_decay.")
        arrays = loading.read(checkpoint, dict.fromkeys(outline.names_in({"children": parts})))
        return [outline.filled(part, arrays, exactly=False) for part in parts]

    params, model_state = shelf.despite_retention(read)
    if like is not None:
        by_path = dict(named_leaves(params))
        wanted = {name: x.shape for name, x in named_leaves(like) if is_float(x)}
        held = {name: x.shape for name, x in by_path.items() if x.ndim or name in wanted}
        for name in sorted(name for name, _ in wanted.items() ^ held.items()):
            raise ValueError(
                f"{name!r} has shape {wanted.get(name)} in like, and {held.get(name)} in {folder}."
            )
        params = jax.tree.map_with_path(lambda path, x: by_path.get(path_name(path), x), like)
    return params, model_state


def record_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a trainer keeps beside its state."""
    if not isinstance(record := checkpoint.manifest["metadata"], dict) or "totals" not in record:
        raise ValueError(
            f"No jd.Trainer wrote {checkpoint.path}: read it with jd.SmartCheckpointManager."
        )
    return record


def _choose(shelf: Shelf, step: Any) -> Checkpoint:
    if not (latest := shelf.latest_intact(None)):
        raise ValueError(f"{shelf.path.parent} holds no checkpoint: pass the output_dir of a run.")
    checkpoint = Checkpoint(shelf.path / latest)
    record, saved = record_of(checkpoint), shelf.by_step()
    names = {"latest": latest, "best": record["progress"]["best"]["checkpoint"] or latest} | saved
    if step not in names:
        raise ValueError(
            f"step={step!r} is not saved in {shelf.path.parent}: pass 'best', 'latest' or one of "
            f"{list(saved)}."
        )
    if names[step] not in shelf.names():
        raise ValueError(
            f"The best step, {names[step]}, is no longer saved: pass one of {list(saved)}."
        )
    return checkpoint if names[step] == latest else shelf.open(names[step])


def export_safetensors(tree: PyTree, path: str | os.PathLike[str], *, separator: str = ".") -> None:
    """Writes the arrays of `tree`, each named by its path joined with `separator`."""
    try:
        from safetensors.numpy import save_file
    except ImportError as error:
        raise ImportError("export_safetensors needs `pip install safetensors`.") from error
    arrays: dict[str, np.ndarray] = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(keys, simple=True, separator=separator) or "weight"
        if name in arrays:
            raise ValueError(f"Two leaves would both be named {name!r}: pass another separator.")
        if hasattr(leaf, "dtype"):
            arrays[name] = np.asarray(leaf, order="C")
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch()
    mode = target.stat().st_mode  # safetensors would leave it readable by its owner alone
    save_file(arrays, target)
    target.chmod(mode)
