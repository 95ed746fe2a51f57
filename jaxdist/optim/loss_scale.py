"""Dynamic loss scaling, which keeps float16 gradients in range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_FIRST, _LARGEST, _GROWTH_INTERVAL = 2.0**15, 2.0**24, 2000


class LossScale(NamedTuple):
    """Halves when a step overflows, and doubles after 2,000 steps in a row that do not."""

    scale: jax.Array
    good_steps: jax.Array

    @classmethod
    def first(cls) -> "LossScale":
        """The scale that a run starts with."""
        return cls(jnp.float32(_FIRST), jnp.int32(0))

    def after(self, finite: jax.Array) -> "LossScale":
        """The scale for the next step."""
        good = jnp.where(finite, self.good_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(good == _GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        scale = jnp.clip(self.scale * factor, 1, _LARGEST).astype(jnp.float32)
        return LossScale(scale, good % _GROWTH_INTERVAL)
