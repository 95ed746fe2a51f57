"""Signs and a scale."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import On
from jaxdist.trees import PyTree

# The mean magnitude has the least error, but sends only 64% of a Gaussian row on average. Error
# feedback delivers the rest late, and late updates destabilise momentum. This sends 89%.
_BOOST = 1.4


@dataclasses.dataclass(frozen=True)
class OneBit(Codec):
    """Sends each entry's sign, and 1.4 times each row's mean magnitude as a `bfloat16`.

    A sign cannot say zero, so no block spans two rows: a row without a gradient (an unused
    embedding) has scale zero and stays put. It acts on the update by default, since Adam's second
    moment makes little sense of signs.
    """

    on: On | None = None
    gain: bool | None = None
    tuned_gain: ClassVar[bool] = True
    default_on: ClassVar[On] = "update"

    def block_size(self, shape: tuple[int, ...]) -> int:
        row = next(length for length in reversed(shape) if length > 1)
        return next((size for size in range(1024, 127, -1) if row % size == 0), row)

    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        return x >= 0, (_BOOST * jnp.abs(x).mean()).astype(jnp.bfloat16)

    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        positive, scale = payload
        return jnp.where(positive, 1.0, -1.0) * scale.astype(jnp.float32)
