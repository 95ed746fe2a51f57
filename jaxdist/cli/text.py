"""Text as bytes, for byte-level language models."""

import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdist.trees import PyTree


def standard_library(limit: int = 4 << 20) -> np.ndarray:
    """Up to `limit` bytes of the source of Python's standard library, which every machine has."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(path.read_bytes() for path in paths)
    return np.frombuffer(text[:limit], np.uint8)


def windows(tokens: np.ndarray, context: int, name: str = "The text") -> np.ndarray:
    """A view with rows of `context + 1` tokens, in which each token is a target once."""
    if len(tokens) <= context:
        raise ValueError(f"{name} has {len(tokens)} tokens, and one example needs {context + 1}.")
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]


def generate(
    apply: Callable[..., Any],
    params: PyTree,
    prompt: bytes,
    length: int,
    context: int,
    seed: int = 0,
    temperature: float = 0.8,
) -> bytes:
    """`prompt` and `length` more bytes, sampled from a causal model `apply(params, tokens)`."""
    predict, random, text = jax.jit(apply), np.random.default_rng(seed), bytearray(prompt)
    for _ in range(length):
        seen = text[-context:]
        tokens = np.frombuffer(seen.ljust(context), np.uint8).astype(np.int32)
        logits = np.asarray(predict(params, tokens[None]))[0, len(seen) - 1]
        text.append(int(np.argmax(logits / temperature + random.gumbel(size=logits.shape))))
    return bytes(text)
