"""Keeps XLA from fusing where that costs time or changes what is sent."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.replication import as_varying
from jaxdist.collectives.wire import Wire
from jaxdist.trees import PyTree


def computed_once(function: Callable[[], PyTree], wire: Wire) -> PyTree:
    """The result of `function`, written to memory before anything reads it.

    Otherwise XLA may drop a cast and its inverse, and on a CPU it repeats a decoder inside each of
    the optimizer's loops, unvectorised: five times the step. Its CPU compiler removes optimization
    barriers before it fuses, but it cannot fuse across a branch.
    """
    if jax.default_backend() != "cpu":
        return lax.optimization_barrier(function())
    names = wire.axes.names
    run = jax.jit(
        lambda: as_varying(function(), names)
    )  # traced once, for its shapes and its branch
    shapes = jax.eval_shape(run)

    def never() -> PyTree:
        return as_varying(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), names)

    return lax.cond(lax.axis_index(names) >= 0, run, never)
