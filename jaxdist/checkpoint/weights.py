"""Trained weights, without the trainer: read from a run's folder, or written for other tools."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from jaxdist.checkpoint.folder import list_checkpoints
from jaxdist.checkpoint.store import Checkpoint
from jaxdist.trees import PyTree, is_float, named_leaves, path_name


def outline(tree: PyTree, names: Iterator[str]) -> Any:
    """`tree`'s containers as JSON, with the next of `names` for each leaf.

    A container of the user's own class becomes a dict, so that loading needs and runs no code.
    """
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None if tree is None else next(names)
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [outline(child, names) for _, child in children]}
    keys = [getattr(path[0], "key", None) for path, _ in children]
    keys = [
        k if type(k) in (int, str) else path_name(p)
        for k, (p, _) in zip(keys, children, strict=True)
    ]
    return {
        "dict": [
            [key, outline(child, names)] for key, (_, child) in zip(keys, children, strict=True)
        ]
    }


def _from_outline(node: Any) -> PyTree:
    if not isinstance(node, dict):
        return node
    ((kind, children),) = node.items()
    if kind == "dict":
        return {key: _from_outline(child) for key, child in children}
    return {"list": list, "tuple": tuple}[kind](map(_from_outline, children))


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
            it, containers other than dicts, lists and tuples come back as dicts.
    """
    saved = dict(list_checkpoints(Path(folder).expanduser().resolve()))
    if not saved:
        raise ValueError(f"{folder} holds no checkpoint: pass the output_dir of a run.")
    latest = saved[max(saved)]
    best = Checkpoint(latest).record["progress"]["best"]["checkpoint"]
    choices: dict[Any, Path] = {"best": latest.with_name(best or latest.name), "latest": latest}
    if step not in choices | saved:
        raise ValueError(
            f"step={step!r} is not saved in {folder}: pass 'best', 'latest' or one of "
            f"{list(saved)}."
        )
    checkpoint = Checkpoint((choices | saved)[step])
    outlines = checkpoint.record["outlines"]
    if ema and outlines["ema"] is None:
        raise ValueError(f"ema=True, but the run in {folder} had no ema_decay.")
    names = (
        _from_outline(outlines["ema" if ema else "params"]),
        _from_outline(outlines["model_state"]),
    )
    arrays = checkpoint.load(dict.fromkeys(jax.tree.leaves(names)))
    params, model_state = jax.tree.map(arrays.__getitem__, names)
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
