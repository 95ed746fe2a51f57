"""Telling `shard_map` which values differ between devices and which do not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdist.trees import PyTree


def varying_axes(x: Any) -> frozenset[str]:
    """The mesh axes over which JAX believes that `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


def tracks_variation(names: tuple[str, ...]) -> bool:
    """Whether the caller is under `shard_map(check_vma=True)`."""
    return bool(varying_axes(lax.axis_index(names)))


def as_varying(tree: PyTree, names: tuple[str, ...]) -> PyTree:
    """Marks each leaf as differing over all of `names`, whether or not it already did."""
    if not tracks_variation(names):
        return tree

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(name for name in names if name not in varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def as_replicated(tree: PyTree, names: tuple[str, ...]) -> PyTree:
    """Marks values that are equal on all devices by construction; nothing is sent.

    JAX infers replication only after `psum` and `all_gather`. It cannot see it at the end of a ring
    of `ppermute`s, and its own ways to assert it all send the data again.
    """
    return jax.tree.map(
        lambda x: _replicated.bind(x, names=names) if varying_axes(x) & set(names) else x, tree
    )


def _replicated_type(aval: Any, *, names: tuple[str, ...]) -> Any:
    kind = aval.manual_axis_type
    return aval.update(manual_axis_type=kind.update(varying=kind.varying - set(names)))


def _transpose(cotangent: Any, _: Any, *, names: tuple[str, ...]) -> list[Any]:
    # Every device's copy is the value, so the copies share its cotangent equally.
    share = jnp.asarray(ad.instantiate_zeros(cotangent)) / lax.axis_size(names)
    return [as_varying(share, names)]


_replicated = Primitive("as_replicated")
_replicated.def_impl(lambda x, *, names: x)
_replicated.def_abstract_eval(_replicated_type)
mlir.register_lowering(_replicated, lambda context, x, *, names: [x])
batching.defvectorized(_replicated)
ad.deflinear2(_replicated, _transpose)
