"""Small operations on pytrees that every layer needs."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

PyTree = Any


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's `/`-joined path."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """Each leaf with its path, in flattening order."""
    return [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype that `leaf` has as a JAX array."""
    return jax.ShapeDtypeStruct(leaf.shape if hasattr(leaf, "shape") else (), jnp.result_type(leaf))


def is_float(leaf: Any) -> bool:
    """Whether `leaf` is an array of real floating-point numbers."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jnp.floating)


def widen(x: jax.Array) -> jax.Array:
    """`x` in a type that is safe to add in: at least 32 bits wide."""
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32 if is_float(x) else jnp.int32)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the dtypes of `like`."""
    return jax.tree.map(lambda x, y: x if x is y else jnp.asarray(x, y.dtype), tree, like)


def select(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `condition` holds and `old` otherwise, in the dtypes of `old`."""
    return jax.tree.map(
        lambda a, b: b if a is b else jnp.where(condition, a, b), cast_like(new, old), old
    )


def group_indices(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[int]]:
    """The positions of `items`, grouped by `key` in order of first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for position, item in enumerate(items):
        groups.setdefault(key(item), []).append(position)
    return list(groups.values())


def divisors(number: int) -> list[int]:
    """In increasing order."""
    return [n for n in range(1, number + 1) if number % n == 0]


def pad_to_multiple(x: jax.Array, multiple: int, axis: int = 0) -> jax.Array:
    """Appends zeros along `axis` until its length divides by `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x


def change_between(old: jax.Array, new: jax.Array) -> jax.Array:
    """`new - old` as a float. Averaging changes, not values, keeps counters and constants exact."""
    difference = widen(new) - widen(old)
    if jnp.issubdtype(difference.dtype, jnp.unsignedinteger):
        difference = difference.astype(jnp.int32)
    return difference.astype(jnp.result_type(difference, jnp.float32))


def apply_change(old: jax.Array, change: jax.Array) -> jax.Array:
    """The inverse of `change_between`."""
    if not is_float(old):
        change = jnp.round(change).astype(jnp.int32).astype(widen(old).dtype)
    return (widen(old) + change).astype(old.dtype)


def every_nth(x: jax.Array, stride: int) -> tuple[jax.Array, int]:
    """Entries of `x` from all of its columns, at most `stride` apart, and their spacing."""
    stride = max(1, stride)
    while stride > 1 and math.gcd(stride, x.size) > 1:
        stride -= 1
    return x.ravel()[::stride], stride
