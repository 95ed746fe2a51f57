"""Top-k by one winner in each small group, which needs no sort, gather or scatter."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import On
from jaxdist.trees import PyTree

_GROUPS = 32  # in a block; a group's entries lie this far apart, so that groups vectorise
# A winner has waited some steps and will wait again. Sent in part ahead, it is on time on average;
# late updates destabilise momentum. Below 2, the residual still shrinks.
SEND_AHEAD = 1.6


@dataclasses.dataclass(frozen=True)
class BlockWinners(Codec):
    """Sends 1.6 times the largest of every `group` entries, with its place in the low bits.

    For groups of up to 8 the two take 16 bits together, and otherwise 32.
    """

    group: int
    gain: bool | None = None
    default_on: ClassVar[On] = "update"

    @property
    def _bits(self) -> int:
        return 16 if self.group <= 8 else 32

    @property
    def _place_mask(self) -> int:
        return (1 << (self.group - 1).bit_length()) - 1

    def block_size(self, shape: tuple[int, ...]) -> int:
        return self.group * _GROUPS

    def gathers_among(self, devices: int) -> bool:
        # Choosing winners a second time delays the rest, so gather while that saves two thirds.
        return devices <= 2 or 3 * devices * self._bits <= 2 * 32 * self.group

    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        words = lax.bitcast_convert_type(x.reshape(self.group, -1), jnp.uint32) >> (32 - self._bits)
        places = lax.broadcasted_iota(jnp.uint32, words.shape, 0)
        words = words ^ (words & self._place_mask) | places
        # With the sign turned round to the lowest bit, the largest word has the largest magnitude.
        top = self._bits - 1
        winners = ((words & (2**top - 1)) << 1 | words >> top).max(0)
        return (winners >> 1 | (winners & 1) << top).astype(f"uint{self._bits}")

    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        words = payload.astype(jnp.uint32)
        places = words & self._place_mask
        values = lax.bitcast_convert_type((words ^ places) << (32 - self._bits), jnp.float32)
        won = lax.broadcasted_iota(jnp.uint32, (self.group, 1), 0) == places
        return jnp.where(won, SEND_AHEAD * values, 0).reshape(like.shape)
