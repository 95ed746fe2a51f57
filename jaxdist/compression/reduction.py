"""The mean of a tree over devices, through a compressor, with error feedback."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.fusion import split
from jaxdist.collectives.hierarchical import between_nodes
from jaxdist.collectives.per_device import PerDevice
from jaxdist.collectives.replication import as_replicated, as_varying
from jaxdist.collectives.strategy import AllReduce, Strategy
from jaxdist.collectives.wire import Leaves, Wire, nbytes
from jaxdist.compression.batching import Batches
from jaxdist.compression.compressor import Compressor
from jaxdist.compression.plan import compression_plan
from jaxdist.trees import PyTree, is_float, select, widen


class ReductionState(NamedTuple):
    """What a reduction carries from step to step."""

    step: jax.Array
    compressor: Any
    residual: PerDevice
    """Shaped like the parameters, in float32, with `None` for leaves that travel exactly."""


class Reduced(NamedTuple):
    """The result of a reduction, equal on all devices but for the residual."""

    mean: PyTree
    riders: PyTree
    weight: jax.Array | None
    """The sum of the devices' weights, if they had any."""
    state: Any
    bad: jax.Array | None
    """For each leaf, whether it was compressed although not finite on some device."""

    def marked_mean(self) -> PyTree:
        """`mean` with NaN in those leaves, so that no integer cast or selection hides them."""
        if self.bad is None:
            return self.mean
        leaves, structure = jax.tree.flatten(self.mean)
        pairs = zip(split(self.bad, [1] * len(leaves)), leaves, strict=True)
        marked = [jnp.where(bad.squeeze(), jnp.nan, x) if is_float(x) else x for bad, x in pairs]
        return jax.tree.unflatten(structure, marked)


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A compressor and a strategy together.

    If a compressed leaf is not finite on any device, the residuals and the compressor's state stay
    as they were, on all of them.
    """

    compressor: Compressor | None = None
    strategy: Strategy = dataclasses.field(default_factory=AllReduce)
    error_feedback: bool = True
    seed: int = 0

    def init(self, tree: PyTree) -> ReductionState:
        """One device's state for trees like `tree`."""
        leaves, structure = jax.tree.flatten(tree)
        shapes = {i: jax.ShapeDtypeStruct(leaves[i].shape, jnp.float32) for i in self._chosen(tree)}
        state, residual = (), None
        if self.compressor and shapes:
            state = self.compressor.init(list(shapes.values()), jax.random.key(self.seed))
            if self.error_feedback:
                residual = jax.tree.unflatten(
                    structure,
                    [
                        jnp.zeros_like(shapes[i]) if i in shapes else None
                        for i in range(len(leaves))
                    ],
                )
        return ReductionState(jnp.zeros((), jnp.int32), state, PerDevice(residual))

    def __call__(
        self,
        tree: PyTree,
        state: ReductionState,
        axes: Axes,
        *,
        weight: jax.Array | None = None,
        riders: PyTree = (),
        per_node: bool = False,
    ) -> Reduced:
        """Averages `tree`, and `riders` exactly in a collective that travels anyway.

        Args:
            weight: this device's weight in both means. At 0 its values count for nothing.
            per_node: a node's devices hold the same `tree`, and count as one.
        """
        tree = jax.tree.map(jnp.asarray, tree)
        chosen, leaf_count = self._chosen(tree), len(jax.tree.leaves(tree))
        leaves, structure = jax.tree.flatten((tree, riders))
        values = [widen(leaf) for leaf in leaves]
        inner, outer = axes.levels() if per_node else (None, axes)
        wire = Wire(between_nodes(self.strategy, inner) if per_node else self.strategy, outer)

        total = bad = None
        if weight is not None and chosen:
            # Residuals must be in the gradient's units, or a light step would magnify them.
            (total,) = wire.sum([weight], 0)
            values = _scaled(values, weight * wire.size / _nonzero(total))
        elif weight is not None:
            values = [*_scaled(values, weight), weight]

        exact = sorted(set(range(len(values))) - set(chosen))
        payload = nbytes([values[i] for i in exact if i < leaf_count])
        if chosen:
            inputs, others = [values[i] for i in chosen], [values[i] for i in exact]
            means, flags, state = self._compressed(inputs, others, payload, state, wire, per_node)
            bad = jnp.zeros(leaf_count, bool).at[np.array(chosen)].set(flags)
            order = {position: at for at, position in enumerate(chosen + exact)}
            means = [means[order[i]] for i in range(len(values))]
        else:
            sums = wire.sum(values, payload)
            total = None if weight is None else sums.pop()
            means = [x / (wire.size if total is None else _nonzero(total)) for x in sums]

        means = [mean.astype(leaf.dtype) for mean, leaf in zip(means, leaves, strict=True)]
        means, total, bad, shared = as_replicated((means, total, bad, state.compressor), axes.names)
        state = ReductionState(state.step + 1, shared, state.residual)
        return Reduced(*jax.tree.unflatten(structure, means), total, state, bad)  # type: ignore[call-arg]

    def _chosen(self, tree: PyTree) -> list[int]:
        plan = compression_plan(tree, self.compressor)
        return [i for i, leaf in enumerate(plan) if leaf.method != "exact"]

    @jax.named_scope("compress")
    def _compressed(
        self,
        inputs: Leaves,
        others: Leaves,
        payload: int,
        state: ReductionState,
        wire: Wire,
        per_node: bool,
    ) -> tuple[Leaves, jax.Array, ReductionState]:
        """The means of `inputs`, compressed, then those of `others`; and which inputs were bad."""
        compressor, count = self.compressor, len(inputs)
        assert compressor
        old, structure = jax.tree.flatten(state.residual.get())
        inputs = [x.astype(jnp.float32) for x in inputs]
        if self.error_feedback:
            if [x.shape for x in old] != [x.shape for x in inputs]:
                raise ValueError(
                    f"The state holds residuals of shapes {[x.shape for x in old]}, but the "
                    f"gradient needs {[x.shape for x in inputs]}: call init on these parameters."
                )
            inputs = [x + residual for x, residual in zip(inputs, old, strict=True)]
        others = [*others, _not_finite(inputs).astype(jnp.float32)]

        inner, outer = (None, wire.axes) if per_node else self.strategy.split(wire.axes)
        if inner is not None and not compressor.linear:
            node = [x / inner.size for x in Wire(AllReduce(), inner).sum(inputs + others, 0)]
            inputs, others = node[:count], node[count:]
            wire = Wire(between_nodes(self.strategy, inner), outer)
        inputs = as_varying(inputs, wire.axes.names)

        def exactly() -> Any:
            return (
                [x / wire.size for x in wire.sum(inputs)],
                list(map(jnp.zeros_like, inputs)),
                state.compressor,
            )

        def compressed() -> Any:
            key = jax.random.fold_in(jax.random.key(self.seed), state.step)
            return compressor.reduce_keeping_rest(inputs, state.compressor, key, wire)

        phases = [
            lambda run=run: wire.with_riders(others, run, payload) for run in (exactly, compressed)
        ]
        started = (state.step >= compressor.exact_steps).astype(jnp.int32)
        result = wire.switch(started, phases) if compressor.exact_steps else phases[1]()
        (means, rest, carried), (*sums, bad) = result

        finite = ~bad.any()
        if self.error_feedback:
            # Chosen between in the stored shape, which lets XLA write it in place.
            residual = state.residual.set(jax.tree.unflatten(structure, rest))
            state = state._replace(residual=select(finite, residual, state.residual))
        state = state._replace(compressor=select(finite, carried, state.compressor))
        return means + [x / wire.size for x in sums], bad > 0, state


def _not_finite(leaves: Leaves) -> jax.Array:
    """For each leaf, whether it holds a NaN or an Inf. A scaled sum is the cheapest way to see."""
    batches = Batches(leaves, [(x.size,) for x in leaves])
    return ~jnp.isfinite(
        batches.in_leaf_order([(rows * 2.0**-40).sum(1) for rows in batches.arrays])
    )


def _scaled(values: Leaves, factor: jax.Array) -> Leaves:
    return [jnp.where(factor == 0, 0, x * factor) for x in values]


def _nonzero(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 1, x)


def only(tree: PyTree, positions: list[int]) -> PyTree:
    """`tree` with all other leaves emptied: they keep their paths, and cost nothing to reduce."""
    leaves, structure = jax.tree.flatten(tree)
    kept = set(positions)
    return jax.tree.unflatten(
        structure, [x if i in kept else jnp.zeros(0, x.dtype) for i, x in enumerate(leaves)]
    )
