"""The devices that take part in a collective, and the `lax` collectives among them.

Each collective adds to the meter what it sends between nodes. XLA's own are modelled as rings in
device order, which is what Gloo runs; `tests/test_network.py` checks that against the kernel.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist.collectives.meter import Meter
from jaxdist.collectives.replication import tracks_variation
from jaxdist.trees import pad_to_multiple

AxisName = str | Sequence[str]


def axis_names(axis_name: AxisName) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(
            f"axis_name={axis_name!r}: pass a name or distinct names, such as mesh.axis_names."
        )
    return names


def bound_axis_names(axis_name: AxisName) -> tuple[str, ...]:
    """The names in mesh order (reversed, `ppermute` misroutes), checked against the caller's."""
    names = axis_names(axis_name)
    bound = jax.sharding.get_abstract_mesh().manual_axes
    for name in names:
        try:
            lax.axis_size(name)
        except NameError:
            hint = f"pass one of {bound}" if bound else "call this inside shard_map or pmap"
            raise ValueError(f"Unknown axis {name!r}: {hint}.") from None
    return tuple(sorted(names, key=bound.index)) if set(names) <= set(bound) else names


@dataclasses.dataclass(frozen=True, eq=False)
class Axes:
    """Groups of devices that each run the same collective among themselves."""

    names: tuple[str, ...]
    groups: np.ndarray
    """One row per group: its devices' positions in the whole job."""
    node_size: int
    """Devices per node; 1 when there is one node, so that all traffic counts."""
    meter: Meter
    indexed: bool = False
    """Whether the groups are parts of one named axis."""

    @classmethod
    def of(cls, axis_name: AxisName, meter: Meter | None = None) -> Self:
        """All devices along `axis_name`. Of several axes, the first runs over the nodes."""
        names = bound_axis_names(axis_name)
        size, nodes = lax.axis_size(names), lax.axis_size(names[0])
        return cls(
            names, np.arange(size)[None], size // nodes if nodes > 1 else 1, meter or Meter()
        )

    def levels(self, group_size: int | None = None) -> tuple[Self | None, Self]:
        """The devices of a node (None if that is no level of its own), and those across nodes."""
        width = group_size or self.node_size
        if self.size % width:
            divisors = [n for n in range(1, self.size + 1) if self.size % n == 0]
            raise ValueError(
                f"group_size={width} does not divide the {self.size} devices: "
                f"use one of {divisors}."
            )
        if width in (1, self.size):
            return None, self
        grid = self.groups.reshape(-1, width)
        named = width == self.node_size
        inner, outer = (self.names[1:], self.names[:1]) if named else (self.names, self.names)
        level = dataclasses.replace(self, node_size=width, indexed=not named)
        return (
            dataclasses.replace(level, names=inner, groups=grid),
            dataclasses.replace(level, names=outer, groups=grid.T),
        )

    def replica(self) -> Self:
        """The devices that train as one between exchanges: a node, or with one node each alone."""
        return self.levels()[0] or dataclasses.replace(self, groups=self.groups.T)

    @property
    def size(self) -> int:
        """Devices in a group."""
        return self.groups.shape[1]

    @property
    def index(self) -> jax.Array:
        """This device's place in its group."""
        index = lax.axis_index(self.names)
        if not self.indexed:
            return index
        return jnp.asarray(np.argsort(self.groups.ravel()) % self.size, jnp.int32)[index]

    def psum(self, x: jax.Array) -> jax.Array:
        """The group's sum of a flat array."""
        if self.indexed and tracks_variation(self.names):  # where lax.psum takes no groups
            return self.all_gather(self.psum_scatter(x)).ravel()[: x.size]
        self._count_ring(2 * (self.size - 1) * _nbytes(x) / self.size)
        return lax.psum(x, self.names, axis_index_groups=self._index_groups)

    def psum_scatter(self, x: jax.Array) -> jax.Array:
        """This device's part of the group's sum of a flat array, padded to equal parts."""
        x = pad_to_multiple(x, self.size)
        self._count_ring((self.size - 1) * _nbytes(x) / self.size)
        return lax.psum_scatter(x, self.names, axis_index_groups=self._index_groups, tiled=True)

    def all_gather(self, x: jax.Array) -> jax.Array:
        """Every device's array, stacked."""
        self._count_ring((self.size - 1) * _nbytes(x))
        return lax.all_gather(x, self.names, axis_index_groups=self._index_groups)

    def all_to_all(self, x: jax.Array) -> jax.Array:
        """Row `i` goes to device `i`; row `i` of the result came from it."""
        for shift in range(1, self.size):
            self._count(np.roll(np.arange(self.size), -shift), _nbytes(x) / self.size)
        return lax.all_to_all(x, self.names, 0, 0, axis_index_groups=self._index_groups)

    def ppermute(self, x: jax.Array, targets: np.ndarray, times: int = 1) -> jax.Array:
        """Device `i` sends to device `targets[i]`. `times` is how often a loop runs this call."""
        self._count(targets, _nbytes(x) * times)
        groups = self.groups if self.indexed else np.arange(self.size)[None]
        pairs = zip(groups.ravel().tolist(), groups[:, targets].ravel().tolist(), strict=True)
        return lax.ppermute(x, self.names, list(pairs))

    @property
    def _index_groups(self) -> list[list[int]] | None:
        return self.groups.tolist() if self.indexed else None

    def _count_ring(self, nbytes: float) -> None:
        self._count(np.roll(np.arange(self.size), -1), nbytes)

    def _count(self, targets: np.ndarray, nbytes: float) -> None:
        nodes = self.groups // self.node_size
        crossings = int(np.count_nonzero(nodes != nodes[:, targets]))
        self.meter.wire += nbytes * crossings * self.node_size / self.groups.size


def _nbytes(x: jax.Array) -> int:
    return x.size * x.dtype.itemsize
