"""Collectives cut into chunks, a few of which are in flight at a time."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.strategy import AllReduce, Strategy

_MOST_CHUNKS = 32  # of one bucket; each is an operation to compile


@dataclasses.dataclass(frozen=True)
class Pipelined(Strategy):
    """XLA's collectives in chunks, so that its scheduler can overlap them with other work.

    Args:
        depth: a chunk waits for the one this many before it. The default is 2, or the trainer's
            `pipeline_depth`.
        chunk_bytes: the largest chunk, as long as a bucket needs no more than 32 of them.
    """

    depth: int | None = None
    chunk_bytes: int = 4 << 20

    def __post_init__(self) -> None:
        if self.depth is not None:
            self._check_integer("depth", 1)
        self._check_integer("chunk_bytes", 1)

    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self._in_chunks(AllReduce().sum, x, axes)

    def gather(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self._in_chunks(AllReduce().gather, x, axes)

    def all_to_all(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self._in_chunks(AllReduce().all_to_all, x, axes)

    def _in_chunks(
        self, collective: Callable[[jax.Array, Axes], jax.Array], x: jax.Array, axes: Axes
    ) -> jax.Array:
        depth = self.depth or 2
        needed = min(-(-x.size * x.dtype.itemsize // self.chunk_bytes), _MOST_CHUNKS)
        done: list[jax.Array] = []
        for chunk in jnp.array_split(x, min(max(needed, depth), x.shape[-1]), axis=-1):
            if len(done) >= depth:
                chunk, done[-depth] = lax.optimization_barrier((chunk, done[-depth]))
            done.append(collective(chunk, axes))
        return jnp.concatenate(done, axis=-1)
