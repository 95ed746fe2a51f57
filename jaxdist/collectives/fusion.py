"""Keeps XLA from fusing where that costs time or changes what is sent."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.trees import PyTree


def computed_once(function: Callable[[], PyTree], names: tuple[str, ...]) -> PyTree:
    """The result of `function`, written to memory before anything reads it.

    Otherwise XLA may drop a cast and its inverse, and on a CPU it repeats a decoder inside each of
    the optimizer's loops, unvectorised: five times the step. Its CPU compiler removes optimization
    barriers before it fuses, but it cannot fuse across a branch.
    """
    if jax.default_backend() != "cpu":
        return lax.optimization_barrier(function())
    run = jax.jit(function)  # traced once, for its types and for its branch
    types = jax.make_jaxpr(run)().out_avals
    structure = jax.tree.structure(jax.eval_shape(run))

    def never() -> PyTree:
        zeros = [(jnp.zeros(x.shape, x.dtype), tuple(x.manual_axis_type.varying)) for x in types]
        return jax.tree.unflatten(
            structure, [lax.pcast(x, axes, to="varying") if axes else x for x, axes in zeros]
        )

    # The barrier lasts long enough to hide that a single device's index is a constant.
    return lax.cond(lax.optimization_barrier(lax.axis_index(names)) >= 0, run, never)
