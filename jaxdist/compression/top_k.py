"""The largest entries of each leaf."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxdist.collectives.wire import Leaves, Wire
from jaxdist.compression.block_winners import BlockWinners
from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import On
from jaxdist.compression.selection import largest, positions
from jaxdist.trees import PyTree

_TUNED_RATIO, _LARGEST_GROUP = 0.25, 32
_SORTED_UP_TO = 4096
_INSIDE: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@dataclasses.dataclass(frozen=True)
class TopK(Codec):
    """Sends each leaf's largest entries: a fraction `ratio` of them, or `k`.

    Their positions travel as indices or as a bit mask, whichever is smaller. Every device receives
    every other's entries, so among many devices a leaf travels exactly where that is cheaper.

    With neither argument it is `at_density(0.25)`.
    """

    ratio: float | None = None
    k: int | None = None
    on: On | None = None
    gain: bool | None = None
    tuned_gain: ClassVar[bool] = True
    default_on: ClassVar[On] = "update"
    whole_leaves: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio is not None and self.k is not None:
            raise ValueError(f"TopK(ratio={self.ratio}, k={self.k}): pass only one of the two.")
        if self.ratio is not None:
            self._check_fraction("ratio")
        if self.k is not None:
            self._check_integer("k", 1)

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        if self.ratio or self.k:
            return super().reduce_keeping_rest(leaves, state, key, wire)
        return at_density(_TUNED_RATIO).reduce_keeping_rest(leaves, state, key, wire)

    def _kept(self, size: int) -> int:
        return min(size, self.k or max(1, round((self.ratio or _TUNED_RATIO) * size)))

    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        x, k = x.ravel(), self._kept(x.size)
        sparse = 32 * k <= x.size
        if sparse and k <= _SORTED_UP_TO:
            indices = jax.lax.top_k(jnp.abs(x), k)[1]
        else:
            mask = largest(x, k)
            indices = positions(mask, k)
        return x.at[indices].get(**_INSIDE), {"indices": indices} if sparse else {"mask": mask}

    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        values, where = payload
        indices = positions(where["mask"], values.size) if "mask" in where else where["indices"]
        dense = jnp.zeros(like.size, like.dtype).at[indices]
        return dense.set(values, unique_indices=True, **_INSIDE).reshape(like.shape)


def at_density(ratio: float) -> Codec:
    """The tuned top-k: one winner in every `1 / ratio` entries, if that is small and whole."""
    group = round(1 / ratio)
    if 2 <= group <= _LARGEST_GROUP and abs(group * ratio - 1) < 0.02:
        return BlockWinners(group, gain=True)
    return TopK(ratio, gain=True)
