"""A random subset of each leaf, the same on every device."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxdist.collectives.wire import Leaves, Wire
from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import On
from jaxdist.compression.noise import hashed
from jaxdist.compression.random_half import RandomHalf
from jaxdist.trees import PyTree


@dataclasses.dataclass(frozen=True)
class RandomK(Codec):
    """Sends a fraction `ratio` of each leaf, drawn anew at each step from the run's seed.

    All devices draw the same entries, so no index is sent and the values are summed on the way.
    Without `ratio` it sends half of the entries in 16 bits, 1.6 times over as `TopK()` does.
    """

    ratio: float | None = None
    on: On | None = None
    gain: bool | None = None
    tuned_gain: ClassVar[bool] = True
    default_on: ClassVar[On] = "update"
    whole_leaves: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio is not None:
            self._check_fraction("ratio")

    @property
    def linear(self) -> bool:  # type: ignore[override]
        """16-bit values are not summed on the way."""
        return self.ratio is not None

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        if self.ratio:
            return super().reduce_keeping_rest(leaves, state, key, wire)
        return RandomHalf().reduce_keeping_rest(leaves, state, key, wire)

    def _indices(self, size: int, key: jax.Array) -> jax.Array:
        """One from each of k stretches, from a random start: no permutation is needed."""
        k = max(1, round((self.ratio or 0.5) * size))  # the recipe's share, for a wrapper
        gap, longer = divmod(size, k)
        slots = jnp.arange(k, dtype=jnp.uint32)
        start, seed = jax.random.bits(key, (2,), jnp.uint32)
        stretches = start % size + slots * gap + jnp.minimum(slots, longer)
        indices = stretches + (hashed(k, seed) >> 8) % gap
        return jnp.where(indices >= size, indices - size, indices)

    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        return x.ravel()[self._indices(x.size, key)]

    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        dense = jnp.zeros(like.size, like.dtype).at[self._indices(like.size, key)]
        return dense.set(payload, unique_indices=True).reshape(like.shape)
