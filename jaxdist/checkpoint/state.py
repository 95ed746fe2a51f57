"""A state on a mesh as named arrays, and back onto any mesh."""

from typing import Any

import jax
import numpy as np

from jaxdist.checkpoint.store import Checkpoint
from jaxdist.collectives.per_device import is_per_device, merge_devices
from jaxdist.trees import PyTree, path_name


def _entries(state: PyTree) -> list[tuple[str, Any, bool]]:
    """Each leaf's name, the leaf, and whether it is per-device, which the name does not show."""
    entries = []
    for path, node in jax.tree.leaves_with_path(state, is_leaf=is_per_device):
        own = is_per_device(node)
        for rest, leaf in jax.tree.leaves_with_path(node.value if own else node):
            entries.append((path_name((*path, *rest)), leaf, own))
    seen: dict[str, int] = {}
    for position, (name, leaf, own) in enumerate(entries):  # {"a/b": x} and {"a": {"b": y}}
        seen[name] = seen.get(name, 0) + 1
        entries[position] = (name if seen[name] == 1 else f"{name}#{seen[name]}", leaf, own)
    return entries


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(state: PyTree) -> tuple[dict[str, Any], list[str]]:
    """The arrays to save, and the names of those that have a row for each device."""
    entries = _entries(state)
    arrays = {name: jax.random.key_data(x) if _is_key(x) else x for name, x, _ in entries}
    return arrays, [name for name, _, own in entries if own]


def restore(
    checkpoint: Checkpoint, state: PyTree, per_device: list[str], same_mesh: bool
) -> tuple[PyTree, list[str]]:
    """`state` with the checkpoint's values, and the names of the leaves that it has none for.

    On another mesh each device gets the mean of the old devices' values, so that the residuals'
    mean, which is what is still owed to the parameters, stays the same.
    """
    targets, stacked = to_arrays(state)
    was_own, is_own = set(per_device), set(stacked)
    found = {
        name: target
        for name, target in targets.items()
        if name in checkpoint.shapes
        and checkpoint.shapes[name].shape[name in was_own :] == target.shape[name in is_own :]
        and checkpoint.shapes[name].dtype == target.dtype
    }

    def as_saved(name: str) -> bool:
        own = name in is_own
        return own == (name in was_own) and (same_mesh or not own) and found[name].size > 0

    loaded = checkpoint.load(
        {name: x.sharding if as_saved(name) else None for name, x in found.items()}
    )
    leaves = []
    for name, leaf, _ in _entries(state):
        if name in found:
            value = loaded.pop(name)
            if not as_saved(name):
                one = np.asarray(merge_devices(value) if name in was_own else value)
                value = _spread(np.broadcast_to(one, found[name].shape), found[name].sharding)
            leaf = (
                jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaf))
                if _is_key(leaf)
                else value
            )
        leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(state), leaves), [
        name for name in targets if name not in found
    ]


def _spread(value: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    return jax.make_array_from_callback(value.shape, sharding, lambda index: np.array(value[index]))
