"""A random subset of each leaf, the same on every device."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxdist.compression.block_winners import SEND_AHEAD
from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import On
from jaxdist.compression.noise import hashed
from jaxdist.trees import PyTree

_TUNED_RATIO = 0.5  # at a quarter, entries wait so long that Adam does little better than alone
_MOST_ROWS = 8


@dataclasses.dataclass(frozen=True)
class RandomK(Codec):
    """Sends a fraction `ratio` of each leaf, drawn anew at each step from the run's seed.

    All devices draw the same entries, so no index is sent and the values are summed on the way.
    Without `ratio` it sends half of the entries, 1.6 times over as `BlockWinners` does.
    """

    ratio: float | None = None
    on: On | None = None
    gain: bool | None = None
    tuned_gain: ClassVar[bool] = True
    default_on: ClassVar[On] = "update"
    linear: ClassVar[bool] = True
    whole_leaves: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio is not None:
            self._check_fraction("ratio")

    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        if (drawn := self._mask(x.size, key)) is None:
            return x.ravel()[self._indices(x.size, key)]
        return jnp.where(drawn, x.reshape(drawn.shape), 0).sum(0)

    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        values = payload if self.ratio else SEND_AHEAD * payload
        if (drawn := self._mask(like.size, key)) is None:
            dense = jnp.zeros(like.size, like.dtype).at[self._indices(like.size, key)]
            return dense.set(values, unique_indices=True).reshape(like.shape)
        return jnp.where(drawn, values, 0).reshape(like.shape)

    def _kept(self, size: int) -> int:
        return max(1, round((self.ratio or _TUNED_RATIO) * size))

    def _mask(self, size: int, key: jax.Array) -> jax.Array | None:
        """One from each column, if the leaf makes a few whole rows of k: that needs no scatter."""
        rows, left_over = divmod(size, k := self._kept(size))
        if left_over or rows > _MOST_ROWS:
            return None
        chosen = (hashed(k, jax.random.bits(key, dtype=jnp.uint32)) >> 8) % rows
        return jnp.arange(rows, dtype=jnp.uint32)[:, None] == chosen

    def _indices(self, size: int, key: jax.Array) -> jax.Array:
        """One from each of k stretches, from a random start: no permutation is needed."""
        gap, longer = divmod(size, k := self._kept(size))
        slots = jnp.arange(k, dtype=jnp.uint32)
        start, seed = jax.random.bits(key, (2,), jnp.uint32)
        stretches = start % size + slots * gap + jnp.minimum(slots, longer)
        indices = stretches + (hashed(k, seed) >> 8) % gap
        return jnp.where(indices >= size, indices - size, indices)
