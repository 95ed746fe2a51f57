"""What makes a run the same run."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.trees import PyTree, named_leaves, shape_of, widen

_COUNTS = (0, 1, 2, 10, 30, 100, 300, 1000, 3000, 10**4, 3 * 10**4, 10**5, 10**6)
# Sizes of (gradient, parameters): plain; where eps and weight decay show; where clipping does.
_REGIMES = ((1.0, 1.0), (1e-8, 1.0), (1e-2, 1e4), (1e4, 1.0), (1.0, 1.0))


def describe_tree(tree: PyTree) -> dict[str, str]:
    """Each leaf's dtype and shape."""
    return {path: f"{shape_of(x).dtype}{list(shape_of(x).shape)}" for path, x in named_leaves(tree)}


def probe(optimizer: Any, params: PyTree) -> dict[str, Any]:
    """What `optimizer` does to made-up gradients, early and late in a run.

    An optimizer is closures, with no settings to read, and its program's text changes with JAX.
    Its behaviour does not. Miniature leaves keep the cost independent of the model's size.
    """

    def run(shapes: PyTree, count: jax.Array) -> jax.Array:
        def pattern(phase: float, size: jax.Array) -> PyTree:
            leaves, structure = jax.tree.flatten(shapes)
            return structure.unflatten(
                (size * (1.5 + jnp.sin(phase * (i + 1) + jnp.arange(x.size, dtype=float))))
                .astype(x.dtype)
                .reshape(x.shape)
                for i, x in enumerate(leaves)
            )

        def step(state: Any, sizes: jax.Array) -> tuple[Any, jax.Array]:
            grads, at = pattern(0.7, sizes[0]), pattern(1.3, sizes[1])
            arguments = {
                "value": sizes[0],
                "value_fn": lambda p: optax.tree.vdot(grads, p),
            }
            updates, after = optimizer.update(grads, state, at, **arguments)
            after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)
            return after, sum(jnp.abs(widen(u)).sum() for u in jax.tree.leaves(updates))

        state = jax.tree.map_with_path(
            lambda path, x: (
                jnp.full_like(x, count)
                if "count" in jax.tree_util.keystr(path[-1:])
                and jnp.issubdtype(jnp.result_type(x), jnp.integer)
                else jnp.asarray(x)
            ),
            optimizer.init(pattern(1.3, jnp.float32(1))),
        )
        return jax.lax.scan(step, state, jnp.array(_REGIMES))[1]

    def responses(largest: float) -> list[float]:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct([int(min(n, largest)) for n in x.shape], jnp.float32),
            params,
        )
        with jax.default_matmul_precision("highest"):
            sums = jax.jit(
                lambda: jax.lax.map(lambda count: run(shapes, count), jnp.array(_COUNTS))
            )()
        return np.nan_to_num(np.asarray(sums, float), posinf=0).ravel().tolist()

    try:
        return {"responses": responses(2)}
    except (TypeError, ValueError):  # it holds arrays of the parameters' shapes, such as a mask
        return {"responses": responses(np.inf)}


def differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """Each way in which two identities differ, in words. A fact that one lacks is not compared."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield f"{name} was {_show(old)} and is now {_show(new)}"
    elif "responses" in old and "responses" in new:
        if not np.allclose(old["responses"], new["responses"], rtol=1e-3, atol=1e-20):
            yield f"the {name} acts differently (its kind, learning rate, schedule or another setting)"
    elif old.get("type") != new.get("type"):
        yield f"{name} was {_show(old)} and is now {_show(new)}"
    else:
        every = name in ("model", "model_state", "training.scheduler_params")
        for key in {**old, **new} if every else [key for key in old if key in new]:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))


def _show(value: Any) -> str:
    if isinstance(value, dict) and "type" in value:
        fields = (f"{k}={_show(v)}" for k, v in value.items() if k != "type" and v is not None)
        return f"{value['type']}({', '.join(fields)})"
    return f"{value!r:.80}"
