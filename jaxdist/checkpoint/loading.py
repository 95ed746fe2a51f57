"""A checkpoint's leaves as a tree again, on any devices."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxdist.checkpoint import leaves
from jaxdist.checkpoint.outline import Entry, entries, filled
from jaxdist.checkpoint.store import Checkpoint
from jaxdist.cluster.job import this_job
from jaxdist.collectives.per_device import merge_devices
from jaxdist.trees import PyTree


@functools.cache
def storage_thread() -> ThreadPoolExecutor:
    """Runs all of orbax's work. Orbax numbers it, and processes must agree on the order."""
    return ThreadPoolExecutor(1, "jaxdist-checkpoints")


def read(checkpoint: Checkpoint, shardings: dict[str, Any]) -> dict[str, Any]:
    """`checkpoint.read`, once the saves that are under way have ended."""
    with this_job().watchdog.waiting(on_storage=True):
        storage_thread().submit(int).result()
        return checkpoint.read(shardings)


def load(checkpoint: Checkpoint) -> PyTree:
    """The tree as it was saved, with JAX's arrays on the default device."""
    values = read(checkpoint, dict.fromkeys(checkpoint.leaves))
    typed = {name: leaves.as_saved(checkpoint.leaves[name], x) for name, x in values.items()}
    return filled(checkpoint.manifest["outline"], typed)


def misfits(checkpoint: Checkpoint, like: PyTree, *, extra: bool = False) -> dict[str, str]:
    """The leaves of `like` that the checkpoint has no value for, and with `extra` the reverse."""
    targets = entries(like)
    found = {n: f"{n!r} is gone" for n in checkpoint.leaves if extra and n not in targets}
    for name, entry in targets.items():
        saved = checkpoint.leaves.get(name)
        was = saved and _signature(saved, "devices" in saved)
        now = _signature(_described(name, entry.leaf), entry.per_device)
        if was != now:
            found[name] = f"{name!r} was {was or 'not saved'} and is now {now}"
    return found


def load_into(checkpoint: Checkpoint, like: PyTree, *, merge: bool = False) -> PyTree:
    """`like`, with its classes and shardings, holding the checkpoint's values where they fit.

    On another mesh, or with `merge`, each device gets the mean of the old devices' values, so that
    the residuals' mean, which is what is still owed to the parameters, stays the same.
    """
    targets, unfit = entries(like), misfits(checkpoint, like)
    wanted = {name: entry for name, entry in targets.items() if name not in unfit}
    merged = {
        name
        for name, entry in wanted.items()
        if checkpoint.leaves[name].get("devices") != entry.devices or (merge and entry.per_device)
    }
    values = read(checkpoint, {n: None if n in merged else _sharding(e) for n, e in wanted.items()})
    for name, entry in wanted.items():
        saved, value, sharding = checkpoint.leaves[name], values[name], _sharding(entry)
        if name in merged:
            one = np.asarray(merge_devices(value)) if "devices" in saved else value
            value = np.broadcast_to(one, (len(entry.leaf), *one.shape)) if entry.per_device else one
        if sharding and not isinstance(value, jax.Array):
            value = _spread(np.asarray(value), sharding)
        values[name] = leaves.as_saved(saved, value)
    result = [values.get(name, entry.leaf) for name, entry in targets.items()]
    return jax.tree.unflatten(jax.tree.structure(like), result)


def _sharding(entry: Entry) -> jax.sharding.Sharding | None:
    """`None` for an array that was never placed, which JAX moves to wherever it is used."""
    placed = getattr(entry.leaf, "committed", True)
    return getattr(entry.leaf, "sharding", None) if placed else None


def _described(name: str, leaf: Any) -> leaves.Description:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaves.take_apart(name, leaf)[0]
    array = jax.eval_shape(jax.random.key_data, leaf) if leaves.is_key(leaf) else leaf
    return leaves.take_apart(name, np.broadcast_to(np.zeros((), array.dtype), array.shape))[0]


def _signature(described: leaves.Description, per_device: bool) -> str:
    if "value" in described:
        return "a Python value"
    return f"{leaves.dtype_of(described)}{described['shape'][per_device:]}"


def _spread(value: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    return jax.make_array_from_callback(value.shape, sharding, lambda index: np.array(value[index]))
