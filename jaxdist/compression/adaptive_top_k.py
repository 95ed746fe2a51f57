"""Top-k whose density follows the gradient."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.collectives.wire import Leaves, Wire
from jaxdist.compression.batching import Batches
from jaxdist.compression.compressor import KeepsRest, On
from jaxdist.compression.top_k import at_density
from jaxdist.trees import every_nth

_LEVELS = 3  # a payload's size is fixed when it compiles, so each density is a branch
_SAMPLES = 1 << 15  # of each large leaf
_GAUSSIAN_SPREAD = 2 / math.pi


@dataclasses.dataclass(frozen=True)
class AdaptiveTopK(KeepsRest):
    """The tuned top-k, which sends less when a few entries hold most of the gradient.

    The measure is `mean(|x|)**2 / mean(x**2)`, averaged over leaves and devices. It ignores scale,
    is near 0 for a sparse gradient, and is 2/pi for a Gaussian one, which gets `max_ratio`. The
    density is `min_ratio`, `max_ratio` or their geometric mean.
    """

    min_ratio: float = 0.05
    max_ratio: float = 0.2
    on: On | None = None
    gain: bool | None = None
    tuned_gain: ClassVar[bool] = True
    default_on: ClassVar[On] = "update"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction("min_ratio")
        self._check_fraction("max_ratio")
        if self.min_ratio > self.max_ratio:
            raise ValueError(
                f"AdaptiveTopK(min_ratio={self.min_ratio}, max_ratio={self.max_ratio}): "
                "min_ratio must not exceed max_ratio."
            )

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        arrays = Batches(leaves, [(leaf.size,) for leaf in leaves]).arrays
        (spread,) = wire.sum([sum(_spread(rows).sum() * rows.shape[1] for rows in arrays)], 0)  # type: ignore[list-item]
        spread /= float(wire.size * sum(leaf.size for leaf in leaves))
        level = jnp.nan_to_num(spread / _GAUSSIAN_SPREAD * _LEVELS).astype(jnp.int32)
        branches = [
            functools.partial(
                at_density(float(ratio)).reduce_keeping_rest, leaves, state, key, wire
            )
            for ratio in np.geomspace(self.min_ratio, self.max_ratio, _LEVELS)
        ]
        return wire.switch(level, branches)


def _spread(rows: jax.Array) -> jax.Array:
    magnitudes = jnp.abs(jax.vmap(lambda row: every_nth(row, row.size // _SAMPLES)[0])(rows))
    largest = magnitudes.max(1, keepdims=True)
    scaled = magnitudes / jnp.where(largest > 0, largest, 1)
    return scaled.mean(1) ** 2 / jnp.maximum((scaled**2).mean(1), 1e-30)
