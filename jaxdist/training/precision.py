"""Mixed precision, by rewriting a traced function's matrix products and convolutions.

Casting parameters and batches would round targets and indices, and JAX would promote a product with
one float32 input back to float32. Here only those operations' inputs are rounded.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.typing import DTypeLike

from jaxdist.training.jaxprs import evaluate, is_product

DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16}


def autocast(function: Callable[[], Any], dtype: DTypeLike) -> Any:
    """The result of `function`, with the inputs of its products rounded to `dtype`.

    Apply it outside `jax.grad`, so that it sees the backward pass, custom rules included.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(
        jax.tree.structure(shapes), _evaluate(traced.jaxpr, traced.consts, [], dtype)
    )


def _evaluate(jaxpr: Any, consts: Any, arguments: Any, dtype: DTypeLike) -> list[Any]:
    def rounded(equation: Any, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        params = equation.params
        if _is_rounded(equation):
            inputs = [lax.convert_element_type(x, dtype) for x in inputs]
            params = params | {"preferred_element_type": equation.outvars[0].aval.dtype}
        elif _has_product(equation):
            params = {name: _rewrite(value, dtype) for name, value in params.items()}
        return inputs, params

    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))
    return evaluate(jaxpr.eqns, values, jaxpr.outvars, rounded)


def _is_rounded(equation: Any) -> bool:
    """A float32 product of matrices, unless it asked for the highest precision."""
    if not is_product(equation) or any(v.aval.dtype != jnp.float32 for v in equation.outvars):
        return False
    if equation.params["precision"] == (lax.Precision.HIGHEST, lax.Precision.HIGHEST):
        return False
    if equation.primitive.name == "conv_general_dilated":
        return True
    # Dot products of vectors, and their gradients, are how losses weigh and compare with targets.
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    return bool(contracted) and equation.outvars[0].aval.ndim > len(batch)


def _has_product(equation: Any) -> bool:
    if equation.primitive.name == "pallas_call":  # a kernel chooses its own types
        return False
    inner = [e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns]
    return any(_is_rounded(e) or _has_product(e) for e in inner)


def _rewrite(value: Any, dtype: DTypeLike) -> Any:
    """A parameter of `scan`, `cond`, `jit` and their like, with any program in it rewritten."""
    if type(value) is tuple:
        return tuple(_rewrite(item, dtype) for item in value)
    if not isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return value
    closed = isinstance(value, core.ClosedJaxpr)
    jaxpr, consts = (value.jaxpr, value.consts) if closed else (value, [])  # type: ignore[union-attr]
    shapes = [variable.aval for variable in jaxpr.invars]
    traced = jax.make_jaxpr(lambda *arguments: _evaluate(jaxpr, consts, arguments, dtype))(*shapes)
    return traced if closed else traced.jaxpr
