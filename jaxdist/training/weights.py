"""Takes over a user's trees: which leaves are trained, and copies in and out of the trainer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import P
from jax.sharding import Mesh, NamedSharding

from jaxdist.cluster.job import this_job
from jaxdist.trees import PyTree, is_float, named_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """The leaves of a tree that stay out of the program's state, such as an Equinox activation."""

    structure: Any
    leaves: list[Any]

    def fill(self, arrays: PyTree) -> PyTree:
        """The whole tree, from the part that `separate` took out."""
        remaining = iter(jax.tree.leaves(arrays))
        return self.structure.unflatten(next(remaining) if x is None else x for x in self.leaves)


def separate(tree: PyTree, *, floats_only: bool) -> tuple[PyTree, Static]:
    """`tree` with `None` for what is not an array (or not a float), and those leaves."""
    leaves, structure = jax.tree.flatten(tree)
    # In a dict a Python float is a parameter; in a module it is a setting, such as a dropout rate.
    in_module = [
        any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    kept = [
        (is_float(x) if floats_only else hasattr(x, "dtype")) or (type(x) is float and not setting)
        for x, setting in zip(leaves, in_module, strict=True)
    ]
    arrays = jax.tree.unflatten(
        structure, [x if keep else None for x, keep in zip(leaves, kept, strict=True)]
    )
    return arrays, Static(
        structure, [None if keep else x for x, keep in zip(leaves, kept, strict=True)]
    )


def check_params(params: PyTree, trained: PyTree) -> None:
    """Refuses parameters that cannot be trained."""
    for path, leaf in named_leaves(params):
        if hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jnp.complexfloating):
            raise ValueError(
                f"Parameter {path!r} is complex: keep its real and imaginary parts apart."
            )
    if not jax.tree.leaves(trained):
        raise ValueError(
            f"params ({type(params).__name__}) holds no floating-point array to train. For a flax "
            "NNX module, use jd.from_nnx."
        )


def check_model_state(model_state: PyTree) -> None:
    """Refuses model state that has no mean."""
    for path, leaf in named_leaves(model_state):
        dtype = getattr(leaf, "dtype", np.asarray(0 if hasattr(leaf, "dtype") else leaf).dtype)
        if not any(jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise ValueError(
                f"model_state {path!r} is {dtype}, which cannot be averaged over devices. Draw "
                "random numbers from the loss's key, and pass constants as frozen=."
            )


def to_devices(
    tree: PyTree, mesh: Mesh, *, like: PyTree = None, donate: bool = False
) -> tuple[PyTree, str]:
    """A replicated copy of `tree`, in the dtypes of `like`, and its digest.

    With `donate`, each original is freed before its copy reaches the devices.
    """
    everywhere, digest = NamedSharding(mesh, P()), xxhash.xxh3_128()
    leaves, structure = jax.tree.flatten(tree)
    last_use = {id(leaf): position for position, leaf in enumerate(leaves)}
    placed = []
    dtypes = map(jnp.result_type, leaves if like is None else jax.tree.leaves(like))
    for position, (leaf, dtype) in enumerate(zip(leaves, dtypes, strict=True)):
        host = np.array(leaf, dtype, order="C")
        digest.update(f"{host.dtype}{host.shape}".encode())
        digest.update(host.reshape(-1).view(np.uint8).data)
        if donate and isinstance(leaf, jax.Array) and last_use[id(leaf)] == position:
            leaf.delete()
        placed.append(jax.make_array_from_callback(host.shape, everywhere, host.__getitem__))
    return jax.tree.unflatten(structure, placed), digest.hexdigest()


def copy_out(tree: PyTree) -> PyTree:
    """A copy of replicated arrays, on this process's default device, that no step can delete."""
    with this_job().watchdog.waiting():
        return jax.tree.map(lambda x: jax.device_put(np.array(x.addressable_data(0))), tree)
