"""The strategy protocol, and its plainest form: XLA's own collectives."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.axes import Axes
from jaxdist.values import Value


class Strategy(Value, abc.ABC):
    """How flat arrays travel among two or more devices. Every device gets the same bits."""

    @abc.abstractmethod
    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        """The sum over devices of `x`, of shape `(n,)`."""

    @abc.abstractmethod
    def gather(self, x: jax.Array, axes: Axes) -> jax.Array:
        """Every device's `uint32` words `(n,)`, stacked to `(devices, n)`."""

    @abc.abstractmethod
    def all_to_all(self, x: jax.Array, axes: Axes) -> jax.Array:
        """Sends row `i` of the words `(devices, n)` to device `i`."""

    def split(self, axes: Axes) -> tuple[Axes | None, Axes]:
        """The devices that reduce exactly, if any, and those between which to compress."""
        return None, axes


@dataclasses.dataclass(frozen=True)
class AllReduce(Strategy):
    """XLA's own collectives: NCCL on GPUs, the interconnect on TPUs, Gloo on CPUs."""

    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        return axes.psum(x)

    def gather(self, x: jax.Array, axes: Axes) -> jax.Array:
        if axes.size > 2:
            return axes.all_gather(x)
        # Two devices learn each other's words from the sum, which wraps without loss. It sends the
        # same bytes, and on Gloo only a sum runs at the link's rate.
        other = axes.psum(x) - x
        return jnp.where(lax.broadcasted_iota(jnp.int32, (2, 1), 0) == axes.index, x, other)

    def all_to_all(self, x: jax.Array, axes: Axes) -> jax.Array:
        return axes.all_to_all(x)


def resolve_strategy(strategy: Strategy | None) -> Strategy:
    """Checks a user's argument; `None` is `AllReduce()`."""
    if strategy is None:
        return AllReduce()
    if not isinstance(strategy, Strategy):
        raise ValueError(f"strategy={strategy!r}: pass a strategy such as jd.Hierarchical().")
    return strategy
