"""Sixteen-bit floats."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.packing import from_words, to_words
from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import On
from jaxdist.trees import PyTree

_NAMES = {"float16": "float16", "fp16": "float16", "bfloat16": "bfloat16", "bf16": "bfloat16"}
_BIAS, _MANTISSA = 127, 23  # of float32


@dataclasses.dataclass(frozen=True)
class Half(Codec):
    """Sends `float16` or `bfloat16`, and adds in float32.

    For `float16` each block of 256 is first scaled by a power of two, sent as one byte, that puts
    its largest entry near 2**14. Small gradients then do not vanish, nor large ones overflow.
    """

    dtype: Any = "float16"
    on: On | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name = str(getattr(self.dtype, "__name__", self.dtype)).lower()
        if name not in _NAMES:
            raise ValueError(f"Half(dtype={self.dtype!r}): pass 'float16' or 'bfloat16'.")
        self._set("dtype", _NAMES[name])

    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        if self.dtype == "bfloat16":
            return to_words(x.astype(jnp.bfloat16))
        largest = lax.bitcast_convert_type(jnp.abs(x).max(), jnp.int32) >> _MANTISSA
        exponent = jnp.clip(largest - _BIAS - 14, 1 - _BIAS, _BIAS - 1)
        return to_words((x * _power_of_two(-exponent)).astype(jnp.float16)), exponent.astype(
            jnp.int8
        )

    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        if self.dtype == "bfloat16":
            return from_words(payload, jnp.bfloat16, like.size).astype(jnp.float32)
        words, exponent = payload
        values = from_words(words, jnp.float16, like.size)
        return values.astype(jnp.float32) * _power_of_two(exponent.astype(jnp.int32))


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + _BIAS) << _MANTISSA, jnp.float32)
