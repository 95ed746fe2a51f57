"""Recursive halving and doubling, for any device count."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.ring import exchange_pairwise
from jaxdist.collectives.strategy import Strategy
from jaxdist.trees import pad_to_multiple


@dataclasses.dataclass(frozen=True)
class Tree(Strategy):
    """A ring's bytes in 2 log2(N) rounds, when N is a power of two.

    Other counts are split into their prime factors, and a factor p takes p - 1 rounds each way.
    Neighbours go first, so the largest transfers stay inside a node.
    """

    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        part = pad_to_multiple(x, axes.size)
        levels = _levels(axes.size)
        for count, stride in levels:
            part = exchange_pairwise(part.reshape(count, -1), axes, stride).sum(0, part.dtype)
        return _double(part, axes, levels[::-1])[: x.size]

    def gather(self, x: jax.Array, axes: Axes) -> jax.Array:
        return _double(x, axes, _levels(axes.size)).reshape(axes.size, -1)

    def all_to_all(self, x: jax.Array, axes: Axes) -> jax.Array:
        # Routing through the tree would send each word log2(N) / 2 times.
        return exchange_pairwise(x, axes, stride=1)


def _double(x: jax.Array, axes: Axes, levels: list[tuple[int, int]]) -> jax.Array:
    for count, stride in levels:
        x = exchange_pairwise(jnp.broadcast_to(x, (count, x.size)), axes, stride).ravel()
    return x


def _levels(size: int) -> list[tuple[int, int]]:
    """For each prime factor of `size`: the factor, and the distance between partners."""
    levels, stride = [], 1
    while stride < size:
        factor = next(p for p in range(2, size + 1) if size // stride % p == 0)
        levels.append((factor, stride))
        stride *= factor
    return levels
