"""A seeded permutation that is computed where it is needed, so that it takes no memory.

Resuming depends on it, so it uses nothing that a library upgrade could change.
"""

import numpy as np
import xxhash


def derive_seed(*numbers: int) -> int:
    """One 63-bit seed from several numbers; nearby inputs give unrelated seeds."""
    return xxhash.xxh64(repr(numbers).encode()).intdigest() >> 1


def shuffled(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Where `positions` go under the permutation of `range(count)` that `seed` chooses.

    A Feistel network permutes the next power of four; results past `count` go through it again.
    """
    half = np.uint64(max(4, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, turn)) for turn in range(6)]
    result, outside = positions.astype(np.uint64), np.arange(len(positions))
    while len(outside):
        left, right = result[outside] >> half, result[outside] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> np.uint64(32)) & mask
        result[outside] = left << half | right
        outside = outside[result[outside] >= count]
    return result.astype(np.int64)
