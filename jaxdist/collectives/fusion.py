"""Hides things from XLA, where its fusions would cost time or change what is sent."""

import collections
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist.trees import PyTree

WIDEST_BRANCH = 128
"""In arrays. XLA's time to partition a branch or a loop grows with the square of their number."""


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


def split(x: jax.Array, sizes: Sequence[int], axis: int = 0) -> list[jax.Array]:
    """Cuts pieces of the given sizes from the start of `x`; what is left over is dropped.

    XLA's CPU compiler takes 20 ms for a kernel, and nothing for one that is the same as another.
    Equal pieces get equal kernels only if their offsets are not constants.
    """
    starts = list(itertools.accumulate(sizes, initial=0))
    counts = collections.Counter(sizes)
    worth_it = jax.default_backend() == "cpu" and starts[-1] < 2**31
    repeated = [i for i, size in enumerate(sizes) if worth_it and counts[size] > 1]
    hidden: dict[int, jax.Array] = {}
    for first in range(0, len(repeated), WIDEST_BRANCH):
        hidden |= _unknown({i: np.uint32(starts[i]) for i in repeated[first:][:WIDEST_BRANCH]})
    return [
        lax.dynamic_slice_in_dim(x, hidden[i], size, axis, allow_negative_indices=False)
        if i in hidden
        else lax.slice_in_dim(x, starts[i], starts[i + 1], axis=axis)
        for i, size in enumerate(sizes)
    ]


def _unknown(constants: PyTree) -> PyTree:
    # The branches are not closures, so that a call outside jit compiles only once.
    return lax.cond(lax.optimization_barrier(True), _unchanged, _zeros, constants)


def _unchanged(tree: PyTree) -> PyTree:
    return tree


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)
