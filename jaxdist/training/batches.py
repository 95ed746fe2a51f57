"""Puts a batch's rows on the devices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from jaxdist.trees import PyTree, path_name

_ALIGNMENT, _WORTH_ALIGNING = 64, 1 << 16


class Batch(NamedTuple):
    """Rows split over the devices, without changing any example's weight."""

    even: PyTree
    """The same number of rows for each device, or `None`."""
    extra: PyTree
    """One more row for each device, if the rows do not divide; else `None`."""
    real: jax.Array | None
    """For each device, 1 if its extra row is an example and 0 if it is padding."""
    counts: jax.Array | None = None
    """For uneven shares: how many micro-batches, the first axis of `even`, each device has."""


class Shares(NamedTuple):
    """Uneven shares of a batch, in micro-batches of `unit` rows, padded to `capacity` rows."""

    sizes: tuple[int, ...]
    unit: int
    capacity: int


class Rows(NamedTuple):
    """A batch that is not read until it is known which rows this process needs."""

    count: int  # type: ignore[assignment]
    take: Callable[[np.ndarray], PyTree]
    """Returns a copy of the rows at some positions."""
    arrays: PyTree = None
    """The whole batch, if it is made of JAX arrays."""


def is_field(node: Any) -> bool:
    """Whether `node` is a list of numbers or of text, which is one field and not a container."""
    return (
        isinstance(node, list | tuple)
        and bool(node)
        and (
            all(isinstance(x, str | bytes) for x in node)
            or (isinstance(node, list) and all(isinstance(x, int | float) for x in node))
        )
    )


def as_array(path: jax.tree_util.KeyPath, field: Any) -> Any:
    """A field of the data as a NumPy or JAX array, without a copy."""
    array = field if isinstance(field, jax.Array) else np.asarray(field)
    if array.dtype.kind in "OSUTMm":
        raise ValueError(
            f"The data's field {path_name(path)!r} holds {type(field).__name__} ({array.dtype}), "
            "not numbers: tokenise text first, or drop the field."
        )
    return array


def columns_of(tree: PyTree) -> tuple[PyTree, int]:
    """`tree` as arrays, and their common length."""
    columns = jax.tree.map_with_path(as_array, tree, is_leaf=is_field)
    lengths = {path_name(p) or "data": x.shape[:1] for p, x in jax.tree.leaves_with_path(columns)}
    if len(set(lengths.values())) > 1 or () in lengths.values():
        found = ", ".join(f"{name} has {n[0] if n else 'no axis'}" for name, n in lengths.items())
        raise ValueError(f"Every field needs one row per example, but {found:.500}.")
    count = next(iter(lengths.values()), (0,))[0]
    if not count:
        raise ValueError("The data is empty: it has no examples.")
    return columns, count


def take_rows(array: Any, positions: np.ndarray) -> Any:
    """A copy of some rows, aligned so that a CPU device can use it without a second copy."""
    if not isinstance(array, np.ndarray):
        return array[positions]
    shape = len(positions), *array.shape[1:]
    nbytes = math.prod(shape) * array.itemsize
    in_place = array.flags.c_contiguous and array.flags.aligned  # or np.take copies all of it
    if nbytes < _WORTH_ALIGNING or not in_place:
        return np.asarray(array[positions])
    room = np.empty(nbytes + _ALIGNMENT, np.uint8)
    out = room[-room.ctypes.data % _ALIGNMENT :][:nbytes].view(array.dtype).reshape(shape)
    return np.take(np.asarray(array), positions, 0, out, mode="wrap")  # "raise" would copy twice


def rows_of(batch: PyTree) -> Rows:
    """The rows of a batch that a user handed over."""
    columns, count = columns_of(batch)
    on_devices = all(isinstance(x, jax.Array) for x in jax.tree.leaves(columns))
    return Rows(
        count,
        lambda positions: jax.tree.map(lambda x: take_rows(np.asarray(x), positions), columns),
        columns if on_devices else None,
    )


class Placer:
    """Splits rows over a mesh. With `per_process`, the rows are this process's share alone."""

    def __init__(self, mesh: Mesh, per_process: bool) -> None:
        self._sharding = NamedSharding(mesh, P(mesh.axis_names))
        process = jax.process_index()
        mine = [i for i, device in enumerate(mesh.devices.flat) if device.process_index == process]
        self.devices = len(mine) if per_process else mesh.size
        """How many devices share the rows."""
        self.shares = mesh.size // self.devices
        """How many such sets of rows make the global batch."""
        self._mine = np.arange(len(mine)) if per_process else np.array(mine)

    def __call__(self, rows: Rows) -> Batch:
        each, left_over = divmod(rows.count, self.devices)
        if rows.arrays is not None and not left_over and self._can_move(rows.arrays):
            return Batch(jax.device_put(rows.arrays, self._sharding), None, None)
        positions = (self._mine[:, None] * each + np.arange(each)).ravel()
        even = self._put(rows.take(positions)) if each else None
        if not left_over:
            return Batch(even, None, None)
        real = self._mine < left_over
        extra = rows.take(np.where(real, each * self.devices + self._mine, 0))
        return Batch(even, self._put(extra), self._put(real.astype(np.float32)))

    def uneven(self, rows: Rows, shares: Shares) -> Batch:
        """Each device gets as many rows as its share. The padding after them is never read."""
        sizes = np.array(shares.sizes)
        starts, mine = (np.cumsum(sizes) - sizes)[self._mine, None], sizes[self._mine, None]
        taken = rows.take((starts + np.minimum(np.arange(shares.capacity), mine - 1)).ravel())
        even = jax.tree.map(lambda x: x.reshape(-1, shares.unit, *x.shape[1:]), taken)
        return Batch(self._put(even), None, None, self._put(mine[:, 0] // shares.unit))

    def _can_move(self, arrays: PyTree) -> bool:
        """Whether JAX can move the arrays between devices without asking other processes."""
        local = self._sharding.is_fully_addressable
        return local or not any(x.is_fully_addressable for x in jax.tree.leaves(arrays))

    def _put(self, tree: PyTree) -> PyTree:
        def narrowed(path: jax.tree_util.KeyPath, x: np.ndarray) -> np.ndarray:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
            narrow = x.astype(dtype, copy=False)
            if dtype != x.dtype and dtype.kind in "iu" and not np.array_equal(narrow, x):
                raise ValueError(
                    f"The data's field {path_name(path)!r} has values that do not fit {dtype}: "
                    "drop the field, or turn on jax_enable_x64."
                )
            return narrow

        tree = jax.tree.map_with_path(narrowed, tree)
        return jax.make_array_from_process_local_data(self._sharding, tree)
