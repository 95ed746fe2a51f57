"""Learns what an optimizer does by running it on made-up gradients.

An optimizer is closures, with no settings to read. Miniature leaves keep the cost of asking
independent of the model's size.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from jaxdist.trees import PyTree, cast_like, widen


def update_sizes(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    counts: Sequence[int],
    sizes: Sequence[Sequence[tuple[float, float]]],
    watched: Sequence[int] | None = None,
) -> jax.Array:
    """The summed magnitude of the updates, for each step of each of several short runs.

    Args:
        counts: for each run, the step that the optimizer's counters start at.
        sizes: for each step of each run, the size of the gradient and that of the parameters.
        watched: the positions of the leaves to sum, by default all. Only they are compiled.
    """

    def run(largest: float, count: jax.Array, steps: jax.Array) -> jax.Array:
        leaves, structure = jax.tree.flatten(params)
        shapes = [[int(min(length, largest)) for length in jnp.shape(leaf)] for leaf in leaves]

        def pattern(phase: float, size: Any) -> PyTree:
            return jax.tree.unflatten(
                structure,
                [
                    size * jnp.float32(_wave(phase * (i + 1), shape))
                    for i, shape in enumerate(shapes)
                ],
            )

        def step(state: Any, size: jax.Array) -> tuple[Any, jax.Array]:
            grads, at = pattern(0.7, size[0]), pattern(1.3, size[1])
            updates, after = _update(optimizer, grads, state, at, size[0])
            moves = jax.tree.leaves(updates)
            moves = moves if watched is None else [moves[i] for i in watched]
            total = jnp.concatenate(
                [jnp.zeros(0, jnp.float32), *(widen(move).ravel() for move in moves)]
            )
            return cast_like(after, state), jnp.abs(total).sum()

        def started(path: jax.tree_util.KeyPath, x: Any) -> jax.Array:
            x = jnp.asarray(x)
            counter = "count" in jax.tree_util.keystr(path[-1:]) and jnp.issubdtype(
                x.dtype, jnp.integer
            )
            return jnp.full_like(x, count) if counter else x

        first = jax.tree.map_with_path(started, optimizer.init(pattern(1.3, 1)))
        return jax.lax.scan(step, first, steps)[1]

    def runs(largest: float) -> jax.Array:
        arguments = np.array(counts, np.int32), np.array(sizes, np.float32)
        with jax.default_matmul_precision("highest"):
            return jax.jit(lambda: jax.lax.map(lambda one: run(largest, *one), arguments))()

    try:
        return runs(2)
    except (TypeError, ValueError):  # it holds arrays of the parameters' shapes, such as a mask
        return runs(math.inf)


def follows_gradient(optimizer: optax.GradientTransformation, params: PyTree) -> list[bool]:
    """For each leaf, whether any gradient enters its update: a frozen one's does not."""
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.float32), params)
    jaxpr = jax.make_jaxpr(
        lambda grads, at: _update(optimizer, grads, optimizer.init(at), at, jnp.float32(1))[0]
    )(like, like).jaxpr
    count = len(jax.tree.leaves(like))
    return _reached(jaxpr, [True] * count + [False] * count)


def _reached(jaxpr: Any, sources: list[bool]) -> list[bool]:
    """Which results the marked inputs flow into. A test of them, as for NaN, carries nothing."""
    reached = set(map(id, itertools.compress(jaxpr.invars, sources)))
    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [id(v) in reached for v in equation.invars]
        if name in ("cond", "jit"):
            bodies = core.jaxprs_in_params(equation.params)
            ways = [_reached(body, given[1:] if name == "cond" else given) for body in bodies]
            flows = list(map(any, zip(*ways, strict=True)))
        else:
            constants = (v.val for v in equation.invars if isinstance(v, core.Literal))
            carries = any(given) and (name != "mul" or all(map(np.any, constants)))
            flows = [carries and v.aval.dtype != jnp.bool_ for v in equation.outvars]
        reached.update(map(id, itertools.compress(equation.outvars, flows)))
    return [id(result) in reached for result in jaxpr.outvars]


def _update(
    optimizer: optax.GradientTransformation, grads: PyTree, state: Any, at: PyTree, value: jax.Array
) -> tuple[PyTree, Any]:
    return optax.with_extra_args_support(optimizer).update(
        grads, state, at, value=value, grad=grads, value_fn=lambda p: optax.tree.vdot(grads, p)
    )


def _wave(phase: float, shape: list[int]) -> np.ndarray:
    return 1.5 + np.sin(phase + np.arange(math.prod(shape))).reshape(shape)
