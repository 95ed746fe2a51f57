"""Finds the largest entries of an array without sorting it, as a mask of bits.

`lax.top_k` on a CPU takes many times a training step. Counting passes and bit masks vectorise.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.packing import pack

_EXACT_UP_TO = 1 << 18


def largest(x: jax.Array, k: int) -> jax.Array:
    """A packed mask of exactly `k` entries of flat float32 `x`, the largest in magnitude.

    Above 2**18 entries magnitudes are compared as `bfloat16`, which halves the passes.
    """
    bits = 31 if x.size <= _EXACT_UP_TO else 15
    keys = lax.bitcast_convert_type(jnp.abs(x), jnp.int32) >> (31 - bits)
    keys = keys if bits > 15 else keys.astype(jnp.int16)

    def refine(done: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (bits - 1 - done)).astype(keys.dtype)
        return jnp.where(jnp.sum(keys >= higher, dtype=jnp.int32) >= k, higher, threshold)

    threshold = lax.fori_loop(0, bits, refine, keys[0] * 0)
    above, ties = pack(keys > threshold, 1), pack(keys == threshold, 1)
    wanted = k - _count(above).sum() - _starts(ties)
    first_ties = ties & ((1 << _nth_bit(ties, jnp.maximum(wanted, 0))) - 1)
    return above | jnp.where(wanted >= _count(ties), ties, first_ties)


def positions(mask: jax.Array, k: int) -> jax.Array:
    """The positions of the `k` entries that are set in a packed mask."""
    starts = _starts(mask)
    word = jnp.cumsum(jnp.zeros(k, jnp.int32).at[starts].add(1, mode="drop")) - 1
    bit = _nth_bit(mask[word], jnp.arange(k, dtype=jnp.int32) - starts[word])
    return bit.astype(jnp.int32) * mask.size + word


def _count(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def _starts(words: jax.Array) -> jax.Array:
    """How many bits are set before each word."""
    return jnp.cumsum(_count(words)) - _count(words)


def _nth_bit(words: jax.Array, n: jax.Array) -> jax.Array:
    """Where each word's `n`-th set bit is, counting from 0."""
    place = jnp.zeros_like(words)
    for width in (16, 8, 4, 2, 1):
        below = _count(words & ((1 << (place + width)) - 1))
        place = jnp.where(below <= n, place + width, place)
    return place
