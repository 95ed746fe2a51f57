"""Block-wise integer quantization."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdist.collectives.packing import pack, unpack
from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import On
from jaxdist.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Quantize(Codec):
    """Rounds to `2**bits - 1` levels, zero among them, and packs them at `bits` bits each.

    The levels span each block of 256 entries, whose scale travels as a `bfloat16`.
    """

    bits: int = 4
    on: On | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer("bits", 2, 8)

    @property
    def _top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        # Rounded in float32, as XLA may skip a cast to bfloat16 and back.
        step = jax.lax.reduce_precision(jnp.abs(x).max() / self._top, 8, 7)
        levels = jnp.clip(jnp.round(x / jnp.where(step > 0, step, 1)), -self._top, self._top)
        return pack(levels.astype(jnp.int32) + self._top, self.bits), step.astype(jnp.bfloat16)

    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        words, step = payload
        levels = unpack(words, self.bits, like.size).astype(jnp.int32) - self._top
        return levels.astype(jnp.float32) * step.astype(jnp.float32)
