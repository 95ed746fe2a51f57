"""The `data` section: arrays, text and token files."""

import dataclasses
import math
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from jaxdist.cli.config_file import read_text
from jaxdist.cli.text import windows
from jaxdist.settings import AnyCase, Number, Settings
from jaxdist.training.batches import columns_of
from jaxdist.values import unknown

Files = str | dict[str, str]
"""One file, or `{x: FILE, y: FILE}`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """Where the data is. Paths are relative to the config file."""

    train: Files | None = None
    val: Files | None = None
    val_fraction: Annotated[float, Number, pydantic.Field(ge=0, lt=1)] = 0.0
    inputs: str = "x"
    targets: str = "y"
    token_dtype: Annotated[Literal["uint8", "uint16", "uint32", "int32"], AnyCase] = "uint16"


def load(files: Files, settings: DataSettings, folder: Path, context: int | None) -> Any:
    """Rows of tokens if there is a `context`, and otherwise `{"x": ..., "y": ...}`."""
    if isinstance(files, dict):
        if sorted(files) != ["x", "y"] or context:
            raise ValueError(f"data {files}: give one file, or for arrays the two keys x and y.")
        columns = {name: _array(folder / Path(file).expanduser()) for name, file in files.items()}
    else:
        path = folder / Path(files).expanduser()
        if context:
            return _token_rows(path, settings, context)
        if path.suffix.lower() != ".npz":
            raise ValueError(
                f"{path}: inputs and targets come as one .npz, or as {{x: a.npy, y: b.npy}}. For "
                "text or tokens set training.mode to causal_lm."
            )
        columns = {"x": _array(path, settings.inputs), "y": _array(path, settings.targets)}
    return columns_of(columns)[0]


def hold_out(data: Any, fraction: float) -> tuple[Any, Any]:
    """Splits off the last rows for validation. Both parts are views."""
    count = len(data["x"] if isinstance(data, dict) else data)
    cut = count - math.ceil(count * fraction)
    if not cut:
        raise ValueError(
            f"val_fraction={fraction} leaves none of the {count} examples for training."
        )
    parts = slice(cut), slice(cut, None)
    first, second = (
        {k: v[p] for k, v in data.items()} if isinstance(data, dict) else data[p] for p in parts
    )
    return first, second


def _array(path: Path, name: str | None = None) -> np.ndarray:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        names = {key.lower(): key for key in content}
        if name is None and len(names) == 1:
            name = next(iter(names))
        if name in content or str(name).lower() in names:
            return content[name if name in content else names[str(name).lower()]]
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or "it is not a NumPy array of numbers"
        raise ValueError(f"Cannot read {path}: {reason}.") from error
    raise ValueError(unknown(f"array in {path}:", str(name), content))


def _token_rows(path: Path, settings: DataSettings, context: int) -> np.ndarray:
    kind = path.suffix.lower()
    if kind in (".npy", ".npz"):
        tokens = _array(path)
    elif kind == ".bin":
        try:
            tokens = np.memmap(path, settings.token_dtype, mode="r")
        except (OSError, ValueError) as error:
            raise ValueError(
                f"Cannot read {path} as {settings.token_dtype} tokens: {error}."
            ) from None
    else:
        tokens = np.frombuffer(read_text(path).encode(), np.uint8)
    if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2):
        raise ValueError(
            f"{path} holds {tokens.dtype}{list(tokens.shape)}, "
            "not a stream or rows of integer tokens."
        )
    if tokens.ndim == 1:
        return windows(tokens, context, str(path))
    if tokens.shape[1] > context + 1:
        raise ValueError(
            f"{path} has rows of {tokens.shape[1]} tokens: "
            f"set model.context to {tokens.shape[1] - 1}."
        )
    return columns_of(tokens)[0]
