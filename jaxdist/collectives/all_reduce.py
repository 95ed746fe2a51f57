"""The bare exact collective."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxdist.collectives.axes import AxisName
from jaxdist.collectives.replication import as_replicated
from jaxdist.collectives.strategy import Strategy, resolve_strategy
from jaxdist.collectives.wire import Wire
from jaxdist.trees import PyTree, widen


def all_reduce(
    tree: PyTree,
    axis_name: AxisName,
    strategy: Strategy | None = None,
    op: Literal["mean", "sum"] = "mean",
) -> PyTree:
    """The mean or sum of `tree` over devices, inside `shard_map` or `pmap`.

    Narrow floats are added in 32 bits and rounded once. As with `lax.pmean` and `lax.psum`, the
    mean of integers is a float, and booleans are counted.
    """
    if op not in ("mean", "sum"):
        raise ValueError(f"op={op!r}: pass 'mean' or 'sum'.")
    wire = Wire(resolve_strategy(strategy), axis_name)
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))

    def finish(total: jax.Array, leaf: jax.Array) -> jax.Array:
        result = total / wire.size if op == "mean" else total
        keeps_dtype = jnp.issubdtype(leaf.dtype, jnp.inexact if op == "mean" else jnp.number)
        return result.astype(leaf.dtype) if keeps_dtype else result

    totals = wire.sum([widen(leaf) for leaf in leaves])
    return as_replicated(
        jax.tree.unflatten(structure, map(finish, totals, leaves)), wire.axes.names
    )
