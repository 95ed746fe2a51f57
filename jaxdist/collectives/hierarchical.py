"""Two-level collectives, for fast links inside a node and slow ones between nodes."""

import dataclasses

import jax

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.strategy import AllReduce, Strategy
from jaxdist.trees import pad_to_multiple


@dataclasses.dataclass(frozen=True)
class Hierarchical(Strategy):
    """Reduce-scatter inside each node, reduce between nodes, all-gather inside.

    A node sends to the others what a single device would, and a compressor acts between nodes
    only. With one node it is `AllReduce()`.

    Args:
        group_size: devices per node, for a single axis as under `pmap`. By default the first of
            several axes runs over nodes, and a single axis is one node.
    """

    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.group_size is not None:
            self._check_integer("group_size", 1)

    def split(self, axes: Axes) -> tuple[Axes | None, Axes]:
        return axes.levels(self.group_size)

    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        inner, outer = self.split(axes)
        if inner is None:
            return outer.psum(x)
        return inner.all_gather(outer.psum(inner.psum_scatter(x))).ravel()[: x.size]

    def gather(self, x: jax.Array, axes: Axes) -> jax.Array:
        inner, outer = self.split(axes)
        across = AllReduce().gather(x, outer)
        if inner is None:
            return across
        return inner.all_gather(across).swapaxes(0, 1).reshape(axes.size, -1)

    def all_to_all(self, x: jax.Array, axes: Axes) -> jax.Array:
        return axes.all_to_all(x)


@dataclasses.dataclass(frozen=True, eq=False)
class Striped(Strategy):
    """Between nodes whose devices all hold the same data: each device carries one stripe of it."""

    strategy: Strategy
    inner: Axes

    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self._join(self.strategy.sum(self._stripe(x), axes), x.shape[-1])

    def gather(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self._join(self.strategy.gather(self._stripe(x), axes), x.shape[-1])

    def all_to_all(self, x: jax.Array, axes: Axes) -> jax.Array:
        return self._join(self.strategy.all_to_all(self._stripe(x), axes), x.shape[-1])

    def _stripe(self, x: jax.Array) -> jax.Array:
        stripes = pad_to_multiple(x, self.inner.size, -1).reshape(
            *x.shape[:-1], self.inner.size, -1
        )
        return jax.lax.dynamic_index_in_dim(stripes, self.inner.index, x.ndim - 1, keepdims=False)

    def _join(self, stripe: jax.Array, length: int) -> jax.Array:
        stripes = jax.numpy.moveaxis(self.inner.all_gather(stripe), 0, -2)
        return stripes.reshape(*stripe.shape[:-1], -1)[..., :length]


def between_nodes(strategy: Strategy, inner: Axes | None) -> Strategy:
    """`strategy` for data that the devices of `inner` already share."""
    if isinstance(strategy, Hierarchical):
        strategy = AllReduce()
    return strategy if inner is None else Striped(strategy, inner)
