"""State that differs between devices, and how it is laid out over a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import Mesh, NamedSharding

from jaxdist.trees import PyTree, is_float, widen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerDevice:
    """Marks a subtree of which each device has its own.

    It is one device's view, or, if `stacked`, all of them along a first axis, of which `shard_map`
    shows each device a slice of length 1.
    """

    value: PyTree
    stacked: bool = dataclasses.field(default=False, metadata={"static": True})

    def get(self) -> PyTree:
        """This device's own, inside `shard_map` or `pmap`."""
        if not self.stacked:
            return self.value
        if any(len(x) != 1 for x in jax.tree.leaves(self.value)):
            raise ValueError(
                "The optimizer's state reached this device whole: pass the specs that "
                "jd.shard_state returned in shard_map's in_specs and out_specs."
            )
        return jax.tree.map(lambda x: x[0], self.value)

    def set(self, value: PyTree) -> "PerDevice":
        """The inverse of `get`."""
        return PerDevice(
            jax.tree.map(lambda x: x[None], value) if self.stacked else value, self.stacked
        )


def is_per_device(node: Any) -> bool:
    """Whether `node` is a `PerDevice`."""
    return isinstance(node, PerDevice)


def map_state(
    own: Callable[[Any], Any], shared: Callable[[Any], Any], state: PyTree, stacked: bool
) -> PyTree:
    """Maps `own` over the per-device leaves and `shared` over the rest."""
    return jax.tree.map(
        lambda node: (
            PerDevice(jax.tree.map(own, node.value), stacked)
            if is_per_device(node)
            else shared(node)
        ),
        state,
        is_leaf=is_per_device,
    )


def stack(state: PyTree, count: int) -> PyTree:
    """Gives each of `count` devices a copy of the per-device leaves."""
    return map_state(
        lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), jnp.asarray, state, True
    )


def partition_specs(state: PyTree, names: tuple[str, ...]) -> PyTree:
    """For stacked `state`: per-device leaves are split over `names` and the rest is replicated."""
    return map_state(lambda _: P(names), lambda _: P(), state, True)


def shardings(specs: PyTree, mesh: Mesh) -> PyTree:
    """Each spec, on `mesh`."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def merge_devices(x: jax.Array) -> jax.Array:
    """One value for a stack of devices' values: the mean, or for counters and keys the first."""
    if is_float(x):
        return widen(x).mean(0).astype(x.dtype)
    return x[0]
