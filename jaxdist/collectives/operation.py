"""One collective of a traced program, and what it sends between nodes.

XLA's own collectives are modelled as rings in device order, a sum's backwards, which is what Gloo
runs; `tests/test_network.py` checks that against the kernel.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

# What each device of a ring of n sends, in units of (n - 1) / n of its input.
_RING_TURNS = {"psum": 2, "psum_scatter": 1}


class Operation(NamedTuple):
    """A call of one of `Axes`' collectives, with the fields that those axes had."""

    kind: str
    names: tuple[str, ...]
    groups: np.ndarray
    node_size: int
    indexed: bool
    like: jax.ShapeDtypeStruct
    targets: np.ndarray | None
    times: int

    @property
    def hops(self) -> int:
        """How many messages follow one another."""
        size = self.groups.shape[1]
        return self.times if self.kind == "ppermute" else _RING_TURNS.get(self.kind, 1) * (size - 1)

    def wire_bytes(self) -> float:
        """What the average node sends to the others."""
        total = sum(nbytes * len(sources) for sources, _, nbytes in self.flows())
        return total * self.node_size / self.groups.size

    def flows(self) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """Source nodes, the target node of each, and the bytes that each such pair carries."""
        size, nbytes = self.groups.shape[1], self.like.size * self.like.dtype.itemsize
        places, nodes = np.arange(size), self.groups // self.node_size
        if self.targets is not None:
            moves = [(self.targets, float(nbytes * self.times))]
        elif self.kind == "all_to_all":
            moves = [((places + shift) % size, nbytes / size) for shift in range(1, size)]
        else:
            each = nbytes * (size - 1) * _RING_TURNS.get(self.kind, size) / size
            moves = [((places + (-1 if self.kind == "psum" else 1)) % size, each)]
        for targets, each in moves:
            crossing = nodes != nodes[:, targets]
            yield nodes[crossing], nodes[:, targets][crossing], each
