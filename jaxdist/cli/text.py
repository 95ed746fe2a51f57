"""Text as bytes, for byte-level language models."""

import sysconfig
from pathlib import Path

import numpy as np


def standard_library(limit: int = 4 << 20) -> np.ndarray:
    """Up to `limit` bytes of the source of Python's standard library, which every machine has."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(path.read_bytes() for path in paths)
    return np.frombuffer(text[:limit], np.uint8)


def windows(tokens: np.ndarray, context: int) -> np.ndarray:
    """A view with rows of `context + 1` tokens, in which every token but the first is a target once."""
    if len(tokens) <= context:
        raise ValueError(f"The text has {len(tokens)} tokens, and one example needs {context + 1}.")
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
