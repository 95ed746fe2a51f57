"""The devices that take part in a collective, and the `lax` collectives among them."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist.collectives.fusion import computed_once
from jaxdist.collectives.meter import Meter
from jaxdist.collectives.operation import Operation
from jaxdist.collectives.replication import tracks_variation
from jaxdist.mesh import AXES
from jaxdist.trees import divisors, pad_to_multiple

AxisName = str | Sequence[str]

_rehearsed = contextvars.ContextVar[tuple[int, int] | None]("rehearsed", default=None)


def axis_names(axis_name: AxisName) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(
            f"axis_name={axis_name!r}: pass a name or distinct names, such as mesh.axis_names."
        )
    return names


def mesh_axis_names(axis_name: AxisName, mesh: jax.sharding.Mesh) -> tuple[str, ...]:
    """The names, checked against a mesh."""
    names = axis_names(axis_name)
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(f"Unknown axis in {names}: the mesh has {mesh.axis_names}.")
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
    buckets: int = 1
    """About how many buckets a wire makes at least, so that some can leave before the rest."""

    @classmethod
    def of(cls, axis_name: AxisName, meter: Meter | None = None) -> Self:
        """All devices along `axis_name`. Of several axes, the first runs over the nodes."""
        names = bound_axis_names(axis_name)
        size, nodes = lax.axis_size(names), lax.axis_size(names[0])
        if (shape := _rehearsed.get()) and names == AXES:
            size, nodes = math.prod(shape), shape[0]
        return cls(
            names, np.arange(size)[None], size // nodes if nodes > 1 else 1, meter or Meter()
        )

    def levels(self, group_size: int | None = None) -> tuple[Self | None, Self]:
        """The devices of a node (None if that is no level of its own), and those across nodes."""
        width = group_size or self.node_size
        if self.size % width:
            raise ValueError(
                f"group_size={width} does not divide the {self.size} devices: "
                f"use one of {divisors(self.size)}."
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
        if self._record("psum", x):
            return self._stand_in(x, (1,))[0]
        return lax.psum(x, self.names, axis_index_groups=self._index_groups)

    def psum_scatter(self, x: jax.Array) -> jax.Array:
        """This device's part of the group's sum of a flat array, padded to equal parts."""
        x = pad_to_multiple(x, self.size)
        if self._record("psum_scatter", x):
            return self._stand_in(x, ())[: x.size // self.size]
        return lax.psum_scatter(x, self.names, axis_index_groups=self._index_groups, tiled=True)

    def all_gather(self, x: jax.Array) -> jax.Array:
        """Every device's array, stacked."""
        if self._record("all_gather", x):
            return self._stand_in(x, (self.size,))
        return lax.all_gather(x, self.names, axis_index_groups=self._index_groups)

    def all_to_all(self, x: jax.Array) -> jax.Array:
        """Row `i` goes to device `i`; row `i` of the result came from it."""
        if self._record("all_to_all", x):
            return self._stand_in(x, ())
        return lax.all_to_all(x, self.names, 0, 0, axis_index_groups=self._index_groups)

    def ppermute(self, x: jax.Array, targets: np.ndarray, times: int = 1) -> jax.Array:
        """Device `i` sends to device `targets[i]`. `times` is how often a loop runs this call."""
        if self._record("ppermute", x, targets, times):
            return self._stand_in(x, ())
        groups = self.groups if self.indexed else np.arange(self.size)[None]
        pairs = zip(groups.ravel().tolist(), groups[:, targets].ravel().tolist(), strict=True)
        return lax.ppermute(x, self.names, list(pairs))

    @property
    def _index_groups(self) -> list[list[int]] | None:
        return self.groups.tolist() if self.indexed else None

    def _record(
        self, kind: str, x: jax.Array, targets: np.ndarray | None = None, times: int = 1
    ) -> bool:
        """Counts a collective, and says whether it is only rehearsed."""
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        self.meter.record(
            Operation(
                kind, self.names, self.groups, self.node_size, self.indexed, like, targets, times
            )
        )
        return _rehearsed.get() is not None

    def _stand_in(self, x: jax.Array, rows: tuple[int, ...]) -> jax.Array:
        """Copies of `x` that XLA must treat as it would a collective's result: as unknown."""
        return computed_once(lambda: jnp.broadcast_to(x, (*rows, *x.shape)), self.names)

    def repeat(self, operation: Operation, x: jax.Array) -> jax.Array:
        """Runs a recorded collective once, on `x`."""
        fields = {name: getattr(operation, name) for name in ("names", "groups", "indexed")}
        collective = getattr(dataclasses.replace(self, **fields), operation.kind)
        return collective(x) if operation.targets is None else collective(x, operation.targets)


@contextlib.contextmanager
def rehearsing(mesh_shape: tuple[int, int] | None) -> Iterator[None]:
    """What is traced inside does a device's work for a mesh of this shape, and sends nothing.

    Its results are meaningless. Its time and its meter are those of the real program.
    """
    token = _rehearsed.set(mesh_shape)
    try:
        yield
    finally:
        _rehearsed.reset(token)
