"""Finds the largest entries of an array without sorting it, as a mask of bits.

For a large k, `lax.top_k` on a CPU takes many times a training step.
Counting passes and bit masks vectorise.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.packing import pack
from jaxdist.trees import every_nth

_EXACT_UP_TO = 1 << 16
_SAMPLED_WINNERS = 2048


def largest(x: jax.Array, k: int) -> jax.Array:
    """A packed mask of exactly `k` entries of flat float32 `x`, the largest in magnitude.

    Above 65,536 entries the threshold comes from a sample, and entries whose rank is within about
    8% of `k` may trade places.
    """
    magnitudes = jnp.abs(x)
    sample, stride = every_nth(magnitudes, 1 if x.size <= _EXACT_UP_TO else k // _SAMPLED_WINNERS)
    winners = k / stride
    margin = 3.5 * math.sqrt(winners) if stride > 1 else 0
    bounds = _thresholds(sample, sorted({winners - margin, winners + margin}))
    mask = jnp.zeros(-(-x.size // 32), jnp.uint32)
    # Each tier fills what the one before left, so the count is k even if the sample misled.
    for tier in (magnitudes > bounds[0], magnitudes >= bounds[-1], jnp.ones(x.shape, bool)):
        offered = pack(tier, 1) & ~mask
        wanted = k - _count(mask).sum() - _starts(offered)
        first = offered & ((1 << _nth_bit(offered, jnp.maximum(wanted, 0))) - 1)
        mask |= jnp.where(wanted >= _count(offered), offered, first)
    return mask


def _thresholds(magnitudes: jax.Array, counts: list[float]) -> jax.Array:
    """For each count, the highest value that so many entries reach, found bit by bit."""

    def refine(done: jax.Array, bits: jax.Array) -> jax.Array:
        higher = bits | (1 << (30 - done)).astype(jnp.int32)
        reached = magnitudes >= lax.bitcast_convert_type(higher, jnp.float32)[:, None]
        return jnp.where(reached.sum(1, jnp.float32) >= jnp.array(counts), higher, bits)

    start = jnp.zeros_like(magnitudes, jnp.int32, shape=len(counts))
    return lax.bitcast_convert_type(lax.fori_loop(0, 31, refine, start), jnp.float32)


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
