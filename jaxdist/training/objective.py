"""One device's loss and gradient: over micro-batches, each weighed by what it covers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.mesh import AXES
from jaxdist.training.batches import Batch
from jaxdist.training.output import Output
from jaxdist.training.precision import DTYPES, autocast
from jaxdist.training.sequential import recomputes, recomputing
from jaxdist.training.weights import Static
from jaxdist.trees import PyTree, change_between, named_leaves, widen

_JOINED = 4  # micro-batches of uneven shares that run as one, as small ones cost a fifth more


class Inputs(NamedTuple):
    """What the loss is given, but for the batch."""

    params: PyTree
    model_state: PyTree
    frozen: PyTree
    key: jax.Array | None


class Means(NamedTuple):
    """Means over some rows."""

    loss: jax.Array
    metrics: dict[str, jax.Array]
    state_change: PyTree = None
    grads: PyTree = None


Part = tuple[Means, jax.Array | None]
"""Means, and their weight if the loss gave one."""


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A user's loss, with the settings that change how it is computed. Use it in `shard_map`."""

    function: Callable[..., Any]
    static_params: Static
    static_frozen: Static | None
    micro_batches: int
    mixed_precision: str | None
    checkpoints: int | None

    def value(self, inputs: Inputs, batch: Batch) -> Part:
        """The loss and metrics of this device's rows. No weight means that all weigh the same."""

        def compute(inputs: Inputs, rows: PyTree) -> Part:
            output = self._in_precision(lambda: self._call(inputs, rows))
            return Means(output.loss, output.metrics), output.weight

        return self._over_parts(compute, inputs, batch)

    def gradient(self, inputs: Inputs, batch: Batch, scale: jax.Array | None) -> Part:
        """As `value`, with the gradient and the change in model state."""

        def scaled(params: PyTree, inputs: Inputs, rows: PyTree) -> tuple[jax.Array, Output]:
            output = self._call(inputs._replace(params=params), rows)
            return output.loss if scale is None else output.loss * scale, output

        def compute(inputs: Inputs, rows: PyTree) -> Part:
            with recomputing(self.checkpoints):
                if self.checkpoints:
                    _require_layers(lambda: self._call(inputs, rows), self.checkpoints)
                differentiate = jax.grad(scaled, has_aux=True)
                grads, output = self._in_precision(
                    lambda: differentiate(inputs.params, inputs, rows)
                )
            if scale is not None:
                grads = jax.tree.map(lambda g: g / scale, grads)
            change = _state_change(inputs.model_state, output.model_state)
            return Means(output.loss, output.metrics, change, grads), output.weight

        return self._over_parts(compute, inputs, batch)

    def _in_precision(self, function: Callable[[], Any]) -> Any:
        return (
            autocast(function, DTYPES[self.mixed_precision]) if self.mixed_precision else function()
        )

    def _call(self, inputs: Inputs, rows: PyTree) -> Output:
        given = {} if inputs.model_state is None else {"model_state": inputs.model_state}
        if self.static_frozen:
            given["frozen"] = self.static_frozen.fill(inputs.frozen)
        result = self.function(self.static_params.fill(inputs.params), rows, inputs.key, **given)
        output = result if isinstance(result, Output) else Output(result)
        if "loss" in (output.metrics or {}):
            raise ValueError("A metric cannot be called 'loss': that is the loss's name.")
        weight = None if output.weight is None else _scalar("Output.weight", output.weight)
        return Output(
            _scalar("The loss", output.loss),
            None if weight is None else jnp.where(weight >= 0, weight, jnp.nan),
            {str(k): _scalar(f"Metric {k!r}", v) for k, v in (output.metrics or {}).items()},
            output.model_state,
        )

    def _over_parts(
        self, compute: Callable[[Inputs, PyTree], Part], inputs: Inputs, batch: Batch
    ) -> Part:
        """Splits the rows into equal micro-batches, a shorter one, and the device's extra row."""

        def part(number: Any, rows: PyTree) -> Part:
            key = None if inputs.key is None else jax.random.fold_in(inputs.key, number)
            return compute(inputs._replace(key=key), rows)

        count = 0 if batch.even is None else len(jax.tree.leaves(batch.even)[0])
        size = max(1, -(-count // self.micro_batches))
        full, rest = divmod(count, size) if batch.counts is None else (0, 0)
        if full == 1 and not rest and batch.extra is None:
            return part(0, batch.even)

        sums = []
        given_weight = []

        def weighted(result: Part, examples: int, real: Any = 1) -> Any:
            means, weight = result
            given_weight.append(weight is not None)
            weight = jnp.where(real, jnp.float32(examples) if weight is None else weight, 0)
            return jax.tree.map(
                lambda x: jnp.where(weight == 0, 0, widen(x) * weight), means
            ), weight

        def run_of(stacked: PyTree, length: int, first: Any = 0) -> Callable[[Any], Any]:
            def one(number: Any) -> Any:
                start = first + number * length
                taken = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length), stacked)
                rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), taken)
                return weighted(part(start, rows), len(jax.tree.leaves(rows)[0]))

            return one

        if full:
            micro = jax.tree.map(
                lambda x: x[: full * size].reshape(full, size, *x.shape[1:]), batch.even
            )
            sums.append(_sum_over(run_of(micro, 1), full))
        if batch.counts is not None:
            own, done, total = batch.counts[0], jnp.int32(0), None
            if self.micro_batches == 1 and count >= 2 * _JOINED:
                done = own // _JOINED * _JOINED
                total = _sum_over(run_of(batch.even, _JOINED), own // _JOINED)
            sums.append(_sum_over(run_of(batch.even, 1, done), own - done, total))
        if rest:
            rows = jax.tree.map(lambda x: x[full * size :], batch.even)
            sums.append(weighted(part(full, rows), rest))
        if batch.extra is not None:
            assert batch.real is not None
            sums.append(weighted(_alone(lambda: part(full + 1, batch.extra)), 1, batch.real[0]))

        totals, weight = functools.reduce(lambda a, b: jax.tree.map(jnp.add, a, b), sums)
        means = jax.tree.map(lambda x: x / jnp.where(weight == 0, 1, weight), totals)
        if means.grads is not None:
            grads = jax.tree.map(lambda g, p: g.astype(p.dtype), means.grads, inputs.params)
            means = means._replace(grads=grads)
        equal = not any(given_weight) and batch.extra is None and batch.counts is None
        return means, None if equal else weight


def _sum_over(function: Callable[[Any], PyTree], count: Any, start: PyTree = None) -> PyTree:
    """The sum of `function(number)`, with one micro-batch's activations alive at a time."""
    function = jax.jit(function)  # traced once, for its shapes and for the loop
    if start is None:
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, jnp.int32(0)))
    return lax.fori_loop(
        0, count, lambda i, total: jax.tree.map(jnp.add, total, function(jnp.int32(i))), start
    )


def _alone(function: Callable[[], PyTree]) -> PyTree:
    """Runs `function` with the mesh's axes shadowed, so that no collective in it sees padding."""
    for name in AXES:
        function = jax.vmap(function, axis_name=name, axis_size=1)
    return jax.tree.map(lambda x: x[0, 0], function())


def _scalar(what: str, value: Any) -> jax.Array:
    if not jnp.isscalar(value):
        found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise ValueError(
            f"{what} must be a scalar, not {found}. A loss returns its mean, or "
            "jd.Output(loss, weight=, metrics=, model_state=)."
        )
    value = jnp.asarray(value)
    return value.astype(jnp.result_type(value, jnp.float32))


def _state_change(old: PyTree, new: PyTree) -> PyTree:
    if old is None and new is None:
        return None
    shapes = [{path: jnp.shape(x) for path, x in named_leaves(tree)} for tree in (old, new)]
    if shapes[0] != shapes[1]:
        path = min(p for p, _ in shapes[0].items() ^ shapes[1].items())
        raise ValueError(
            f"model_state {path!r} has shape {shapes[0].get(path)} in Trainer(model_state=) but "
            f"{shapes[1].get(path)} in the loss's jd.Output(model_state=): they must match."
        )
    changes = map(change_between, jax.tree.leaves(old), map(jnp.asarray, jax.tree.leaves(new)))
    return jax.tree.unflatten(jax.tree.structure(old), changes)


def _require_layers(function: Callable[[], Any], checkpoints: int) -> None:
    if not recomputes(jax.make_jaxpr(function)().jaxpr):
        raise ValueError(
            f"checkpoints={checkpoints} recomputes the layers of jd.sequential(block, layers, x), "
            "and the loss does not call it."
        )
