"""Packs small integers, and arrays of any dtype, into 32-bit words along the last axis.

Word `j` of `n` holds entries `j`, `n + j`, `2n + j`, ...: whole slices, which vectorise.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdist.collectives.fusion import split
from jaxdist.trees import pad_to_multiple


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Unsigned `codes` below `2**bits`, at exactly `bits` bits each."""
    words = []
    for width, offset in _fields(bits):
        field = codes if width == bits else (codes >> offset) & ((1 << width) - 1)
        slices = jnp.split(pad_to_multiple(field, 32 // width, -1), 32 // width, axis=-1)
        shifted = [part.astype(jnp.uint32) << (width * i) for i, part in enumerate(slices)]
        words.append(functools.reduce(jnp.bitwise_or, shifted))
    return jnp.concatenate(words, axis=-1)


def unpack(words: jax.Array, bits: int, count: int) -> jax.Array:
    """The `count` codes that `pack` put into `words`."""
    fields = _fields(bits)
    parts = split(words, [-(-count * width // 32) for width, _ in fields], axis=words.ndim - 1)
    codes = []
    for (width, offset), part in zip(fields, parts, strict=True):
        shifts = width * lax.broadcasted_iota(jnp.uint32, (32 // width, 1), 0)
        field = (part[..., None, :] >> shifts) & ((1 << width) - 1)
        codes.append(field.reshape(*words.shape[:-1], -1)[..., :count] << offset)
    return functools.reduce(jnp.bitwise_or, codes)


def _fields(bits: int) -> list[tuple[int, int]]:
    """`bits` as fields that divide a word (7 is 1 + 2 + 4): each one's width and offset."""
    return [(width, bits % width) for width in (1, 2, 4, 8, 16) if bits & width]


def to_words(x: jax.Array) -> jax.Array:
    """The bits of `x`, as `uint32`."""
    if x.dtype == jnp.bool_:
        return pack(x, 1)
    if x.dtype.itemsize >= 4:
        return x.view(jnp.uint32)
    bits = jax.dtypes.itemsize_bits(x.dtype)
    return pack(lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")), bits)


def from_words(words: jax.Array, dtype: DTypeLike, count: int) -> jax.Array:
    """The inverse of `to_words`, for a last axis of `count` entries."""
    if dtype == jnp.bool_:
        return unpack(words, 1, count).astype(dtype)
    if jnp.dtype(dtype).itemsize >= 4:
        return words.view(dtype)
    bits = jax.dtypes.itemsize_bits(dtype)
    return lax.bitcast_convert_type(unpack(words, bits, count).astype(f"uint{bits}"), dtype)
