"""Small facts that every process of a job must share."""

import json
from typing import Any

import jax
import numpy as np
import xxhash
from jax.experimental import multihost_utils


def from_everyone(numbers: Any) -> np.ndarray:
    """Each process's 32-bit integers, a row each. Every process must call it."""
    mine = np.asarray(numbers, np.int32)
    if jax.process_count() == 1:
        return mine[None]
    return np.asarray(multihost_utils.process_allgather(mine))


def require_same(facts: dict[str, Any]) -> None:
    """Raises on every process if any differs from process 0 in one of `facts`.

    Each key says what differs and how to fix it; each value is plain data.
    """
    digests = [xxhash.xxh32(json.dumps(fact).encode()).intdigest() >> 1 for fact in facts.values()]
    everyone = from_everyone(digests)
    for process, fact in np.argwhere(everyone != everyone[0]):
        raise ValueError(f"Processes 0 and {process} have different {list(facts)[fact]}.")
