"""Looks into traced programs, and runs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend import core, source_info_util

_COLLECTIVES = (
    *("psum", "pmax", "pmin", "ppermute", "pbroadcast", "psend", "precv"),
    *("all_gather", "all_to_all", "ragged_all_to_all", "reduce_scatter"),
)


def nested(equations: Iterable[Any]) -> Iterator[Any]:
    """The equations, and those in their loops, branches and calls."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)


def communicates(equations: Iterable[Any]) -> bool:
    """Whether there is a collective in the equations, at any depth."""
    return any(e.primitive.name.startswith(_COLLECTIVES) for e in nested(equations))


def is_product(equation: Any) -> bool:
    """Whether it is a matrix product or a convolution."""
    return equation.primitive.name in ("dot_general", "conv_general_dilated")


def evaluate(
    equations: Iterable[Any],
    values: dict[Any, Any],
    outputs: Sequence[Any],
    change: Callable[[Any, list[Any]], tuple[list[Any], dict[str, Any]]] | None = None,
) -> list[Any]:
    """The `outputs` of equations, from the `values` of the variables that they read.

    Args:
        change: gives the inputs and parameters to use, from an equation and its own inputs.
    """
    values = dict(values)

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in equations:
        primitive, inputs = equation.primitive, list(map(read, equation.invars))
        scopes = source_info_util.current_name_stack() + equation.source_info.name_stack
        source = source_info_util.user_context(equation.source_info.traceback, name_stack=scopes)
        with source, equation.ctx.manager:
            inputs, params = change(equation, inputs) if change else (inputs, equation.params)
            results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, outputs))
