"""Compressed gradients for a plain `jit` step whose mesh also shards the model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxdist.collectives.axes import Axes, AxisName, mesh_axis_names
from jaxdist.collectives.per_device import PerDevice
from jaxdist.collectives.strategy import Strategy, resolve_strategy
from jaxdist.compression.compressor import Compressor, check_compressor_argument
from jaxdist.compression.reduction import Reduction, only
from jaxdist.trees import PyTree, group_indices, named_leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradientState:
    """Each device's reductions, and the parameters' specs, which a traced array does not show."""

    reductions: PerDevice
    specs: tuple[P, ...] = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class ValueAndGrad:
    """What `jd.value_and_grad` returns.

    The loss is manual over the data axes only. The reduction is manual over all axes: each device
    compresses its own shard of a leaf, so that nothing is gathered along the model's axes.
    """

    loss: Callable[[PyTree, PyTree], jax.Array]
    mesh: Mesh
    names: tuple[str, ...]
    reduction: Reduction

    def init(self, params: PyTree) -> GradientState:
        """The first state. Call it outside `jit`, on parameters that are already sharded."""
        specs = tuple(self._spec(path, leaf) for path, leaf in named_leaves(params))

        def init(shards: PyTree) -> PerDevice:
            states = [self.reduction.init(only(shards, group)) for group in _alike(specs)]
            return PerDevice(None, stacked=True).set(states)

        in_specs = jax.tree.unflatten(jax.tree.structure(params), specs)
        everywhere = P(self.mesh.axis_names)
        mapped = jax.shard_map(
            init, mesh=self.mesh, in_specs=(in_specs,), out_specs=everywhere, check_vma=False
        )
        return GradientState(jax.jit(mapped)(params), specs)

    def __call__(
        self, params: PyTree, state: GradientState, batch: PyTree
    ) -> tuple[jax.Array, PyTree, GradientState]:
        """The mean loss, the mean gradient, sharded like `params`, and the next state."""
        size = math.prod(self.mesh.shape[name] for name in self.names)
        for path, leaf in named_leaves(batch):
            if not leaf.shape or leaf.shape[0] % size:
                raise ValueError(
                    f"The batch's {path or 'array'} has shape {leaf.shape}: its first axis must "
                    f"divide by the {size} devices along {self.names}."
                )
        return self._program(params, state, batch)

    @functools.cached_property
    def _program(self) -> Callable[..., Any]:
        return jax.jit(self._run)

    def _run(self, params: PyTree, state: GradientState, batch: PyTree) -> Any:
        structure, data = jax.tree.structure(params), P(self.names)
        if any(
            dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))[name]
            == AxisType.Explicit
            for name in self.names
        ):
            batch = jax.tree.map(lambda x: self._over_data(x), batch)

        def differentiate(params: PyTree, batch: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x[None], jax.value_and_grad(self.loss)(params, batch))

        def reduce(own: PyTree, reductions: PerDevice) -> tuple[jax.Array, PyTree, PerDevice]:
            loss, grads = jax.tree.map(lambda x: x[0], own)
            means: dict[int, jax.Array] = {}
            states: list[Any] = []
            for group, before in zip(_alike(state.specs), reductions.get(), strict=True):
                riders = () if states else loss
                reduced = self.reduction(
                    only(grads, group), before, Axes.of(self.names), riders=riders
                )
                loss = loss if states else reduced.riders
                leaves = jax.tree.leaves(reduced.marked_mean())
                means |= {i: leaves[i] for i in group}
                states.append(reduced.state)
            return (
                loss,
                jax.tree.unflatten(structure, [means[i] for i in sorted(means)]),
                reductions.set(states),
            )

        own = jax.shard_map(
            differentiate,
            mesh=self.mesh,
            in_specs=(P(), data),
            out_specs=data,
            axis_names=set(self.names),
            check_vma=False,
        )
        everywhere = P(self.mesh.axis_names)
        stacked = jax.tree.unflatten(structure, [P(self.names, *spec) for spec in state.specs])
        reduced = jax.shard_map(
            reduce,
            mesh=self.mesh,
            in_specs=((data, stacked), everywhere),
            out_specs=(P(), jax.tree.unflatten(structure, state.specs), everywhere),
            check_vma=False,
        )
        loss, grads, reductions = reduced(own(params, batch), state.reductions)
        return loss, grads, GradientState(reductions, state.specs)

    def _over_data(self, x: jax.Array) -> jax.Array:
        """Under explicit axes, `shard_map` moves nothing by itself."""
        rest = tuple(jax.typeof(x).sharding.spec)[1:]
        return jax.reshard(jnp.asarray(x), NamedSharding(self.mesh, P(self.names, *rest)))

    def _spec(self, path: str, leaf: Any) -> P:
        if isinstance(leaf, jax.core.Tracer):
            raise ValueError("Call init outside jit: it reads how each parameter is sharded.")
        spec = getattr(getattr(leaf, "sharding", None), "spec", P())
        if _axes_of(spec) & set(self.names):
            raise ValueError(
                f"Parameter {path!r} is sharded as {spec}, over the data axes {self.names}. Every "
                "replica needs the whole model: shard it over the other axes only."
            )
        return spec


def _axes_of(spec: P) -> frozenset[str]:
    return frozenset(jax.tree.leaves(tuple(spec)))


def _alike(specs: tuple[P, ...]) -> list[list[int]]:
    """Leaves split over the same axes. Reduced apart, a replicated leaf's copies stay equal."""
    return group_indices(specs, _axes_of)


def value_and_grad(
    loss: Callable[[PyTree, PyTree], jax.Array],
    mesh: Mesh,
    axis_name: AxisName = "data",
    compressor: Compressor | None = None,
    strategy: Strategy | None = None,
    *,
    error_correction: bool = True,
    seed: int = 0,
) -> ValueAndGrad:
    """`f`, for `loss, grads, state = f(params, state, batch)` from `state = f.init(params)`.

    `loss(params, batch)` is a mean over the batch, which is split over `axis_name`. The other
    arguments are `jd.distributed`'s; the compressor always acts on the gradient.
    """
    check_compressor_argument(compressor)
    names = mesh_axis_names(axis_name, mesh)
    if compressor and compressor.on == "update":
        raise ValueError(
            "jd.value_and_grad has no optimizer, so it cannot compress with on='update': leave "
            "`on` out, or use jd.distributed."
        )
    reduction = Reduction(compressor, resolve_strategy(strategy), error_correction, seed)
    return ValueAndGrad(loss, mesh, tuple(sorted(names, key=mesh.axis_names.index)), reduction)
