"""The built-in losses."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdist.settings import validate
from jaxdist.training.output import Output
from jaxdist.training.params import Mode
from jaxdist.trees import PyTree, widen

_INPUTS, _TARGETS = ("x", "inputs", "image"), ("y", "targets", "label", "labels")


def make_loss(apply_fn: Callable[..., Any], mode: str = "regression") -> Callable[..., Output]:
    """A loss for `jd.Trainer` from `apply_fn(params, inputs)`.

    `apply_fn` also gets `key=` if it has a parameter of that name, and the trainer's `frozen=`.

    - `regression`: mean squared error and `mae`, on `(x, y)` or `{"x", "y"}`.
    - `classification`: cross-entropy and `accuracy`; `y` holds class numbers or probabilities.
    - `causal_lm`: the same for each next token, on `tokens`, `{"tokens", "mask"}` or `(x, y)`.

    Negative class numbers and tokens whose mask is 0 are left out, and carry no weight.
    """
    mode = validate("mode", mode, Mode)
    if not callable(apply_fn):
        raise ValueError(f"apply_fn={apply_fn!r}: pass a function of (params, inputs).")
    takes_key = "key" in inspect.signature(apply_fn).parameters

    def loss(params: PyTree, batch: PyTree, key: jax.Array | None, **given: Any) -> Output:
        inputs, targets = _next_tokens(batch) if mode == "causal_lm" else _pair(batch)
        outputs = widen(apply_fn(params, inputs, **given, **({"key": key} if takes_key else {})))
        return (_squared_error if mode == "regression" else _cross_entropy)(outputs, targets)

    return loss


def _pair(batch: PyTree) -> tuple[Any, Any]:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    if isinstance(batch, Mapping):
        found = [
            next((name for name in names if name in batch), None) for names in (_INPUTS, _TARGETS)
        ]
        if None not in found:
            return batch[found[0]], batch[found[1]]
    raise ValueError(
        f"The built-in loss takes (x, y), or a dict with one of {_INPUTS} and one of {_TARGETS}, "
        f"not {jax.tree.structure(batch)}."
    )


def _next_tokens(batch: PyTree) -> tuple[Any, Any]:
    named = isinstance(batch, Mapping) and "tokens" in batch
    if not named and not isinstance(batch, jax.Array):
        return _pair(batch)
    tokens = batch["tokens"] if named else batch
    if not jnp.issubdtype(tokens.dtype, jnp.integer) or tokens.ndim != 2 or tokens.shape[1] < 2:
        raise ValueError(
            f"causal_lm takes rows of two or more integer tokens, not {jax.typeof(tokens)}."
        )
    tokens = tokens.astype(jnp.int32)
    targets = (
        jnp.where(batch["mask"][:, 1:], tokens[:, 1:], -1)
        if named and "mask" in batch
        else tokens[:, 1:]
    )
    return jnp.maximum(tokens[:, :-1], 0), targets


def _squared_error(outputs: jax.Array, targets: jax.Array) -> Output:
    # (n, 1) against (n,) would broadcast to (n, n) and train on nonsense.
    if (
        outputs.shape not in (targets.shape, (*targets.shape, 1))
        and (*outputs.shape, 1) != targets.shape
    ):
        raise ValueError(
            f"The model's outputs have shape {outputs.shape}, the targets {targets.shape}."
        )
    error = outputs.reshape(targets.shape) - targets
    return Output(jnp.mean(error**2), metrics={"mae": jnp.mean(jnp.abs(error))})


def _cross_entropy(logits: jax.Array, targets: jax.Array) -> Output:
    guesses = logits.argmax(-1)
    if targets.shape == logits.shape:
        loss = optax.softmax_cross_entropy(logits, targets.astype(logits.dtype))
        return Output(loss.mean(), metrics={"accuracy": jnp.mean(guesses == targets.argmax(-1))})
    if not jnp.issubdtype(targets.dtype, jnp.integer) or targets.shape not in (
        guesses.shape,
        (*guesses.shape, 1),
    ):
        raise ValueError(
            f"The logits have shape {logits.shape}, so the targets must be integers of shape "
            f"{guesses.shape} or probabilities of the logits' shape, not {jax.typeof(targets)}."
        )
    targets = targets.reshape(guesses.shape).astype(jnp.int32)
    counted = targets >= 0
    # A class that the model lacks gives NaN, and so a skipped step, never a silently wrong loss.
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
    count = counted.sum()

    def mean(values: jax.Array) -> jax.Array:
        return jnp.where(counted, values, 0).sum() / jnp.maximum(count, 1)

    return Output(mean(losses), weight=count, metrics={"accuracy": mean(guesses == targets)})
