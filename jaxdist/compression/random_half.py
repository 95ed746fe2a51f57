"""Random-k by one of every two entries, which needs no gather or scatter."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.fusion import computed_once
from jaxdist.collectives.wire import Leaves, Wire
from jaxdist.compression.batching import Batches
from jaxdist.compression.block_winners import SEND_AHEAD
from jaxdist.compression.compressor import KeepsRest
from jaxdist.compression.half import Half
from jaxdist.compression.noise import hashed

_NARROW = Half("bfloat16")


@dataclasses.dataclass(frozen=True)
class RandomHalf(KeepsRest):
    """Sends 1.6 times one entry of each pair, the same on all devices, as a `bfloat16`.

    With a quarter of the entries, they wait so long that Adam does little better than alone.
    """

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        # A pair's entries lie half a block apart, so that pairs vectorise.
        batches = Batches(leaves, [(2, _NARROW.block_size(x.shape) // 2) for x in leaves])
        seeds = jax.random.bits(key, (len(batches.arrays),), jnp.uint32)
        sides = [
            (hashed(x.size // 2, seed) >> 31).reshape(len(x), -1)
            for x, seed in zip(batches.arrays, seeds, strict=True)
        ]
        drawn = computed_once(
            lambda: [
                SEND_AHEAD * jnp.where(side, x[:, 1], x[:, 0])
                for x, side in zip(batches.arrays, sides, strict=True)
            ],
            wire.axes.names,
        )
        means, sent, _ = _NARROW.reduce(drawn, (), key, wire)
        rest = [x - _spread(*pair) for x, *pair in zip(batches.arrays, sent, sides, strict=True)]
        means = computed_once(lambda: list(map(_spread, means, sides)), wire.axes.names)
        return batches.restore(means), batches.restore(rest), state


def _spread(drawn: jax.Array, side: jax.Array) -> jax.Array:
    """Each value in its place in its pair, beside a zero."""
    places = lax.broadcasted_iota(jnp.uint32, (2, 1), 0)
    return jnp.where(side[:, None] == places, drawn[:, None], 0)
