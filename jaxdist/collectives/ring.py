"""The ring all-reduce, from point-to-point transfers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.strategy import Strategy
from jaxdist.trees import pad_to_multiple


@dataclasses.dataclass(frozen=True)
class Ring(Strategy):
    """Each device sends to its neighbour: 2(N - 1) rounds of 1/N of the data."""

    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        size, index = axes.size, axes.index
        parts = pad_to_multiple(x, size).reshape(size, -1)

        def add(turn: jax.Array, partial: jax.Array) -> jax.Array:
            return _pass_on(partial, axes) + parts[(index - 2 - turn) % size]

        mine = lax.fori_loop(0, size - 1, add, parts[(index - 1) % size])
        return self.gather(mine, axes).ravel()[: x.size]

    def gather(self, x: jax.Array, axes: Axes) -> jax.Array:
        size, index = axes.size, axes.index

        def collect(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            rows, held = carry
            held = _pass_on(held, axes)
            return rows.at[(index - 1 - turn) % size].set(held), held

        return lax.fori_loop(0, size - 1, collect, (jnp.broadcast_to(x, (size, x.size)), x))[0]

    def all_to_all(self, x: jax.Array, axes: Axes) -> jax.Array:
        return exchange_pairwise(x, axes, stride=1)


def _pass_on(x: jax.Array, axes: Axes) -> jax.Array:
    return axes.ppermute(x, np.roll(np.arange(axes.size), -1), times=axes.size - 1)


def exchange_pairwise(rows: jax.Array, axes: Axes, stride: int) -> jax.Array:
    """An all-to-all among each `len(rows)` devices that lie `stride` apart, one shift at a time."""
    count = len(rows)
    devices = np.arange(axes.size)
    places, place = devices // stride % count, axes.index // stride % count
    received = [rows[place]]
    for shift in range(1, count):
        targets = devices + ((places + shift) % count - places) * stride
        received.append(axes.ppermute(rows[(place + shift) % count], targets))
    return jnp.stack(received)[(place - jnp.arange(count)) % count]
