"""An optax optimizer that reduces, then updates, for your own `shard_map` or `pmap` step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxdist.collectives import per_device
from jaxdist.collectives.axes import Axes, AxisName, axis_names, bound_axis_names, mesh_axis_names
from jaxdist.collectives.replication import as_varying, tracks_variation, varying_axes
from jaxdist.collectives.strategy import Strategy, resolve_strategy
from jaxdist.compression.compressor import Compressor, check_compressor_argument
from jaxdist.compression.reduction import Reduction, ReductionState
from jaxdist.optim.on_update import every_step
from jaxdist.optim.sync import Rule, SyncState, require_optimizer
from jaxdist.trees import PyTree, named_leaves


def distributed(
    optimizer: optax.GradientTransformation,
    axis_name: AxisName,
    compressor: Compressor | None = None,
    strategy: Strategy | None = None,
    *,
    error_correction: bool = True,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` so that `update` takes this device's gradient and gives everyone's update.

    It goes outermost, with clipping inside it. Extra arguments of `update` are passed on; `value`
    and `grad` become their means over devices first, unless the compressor acts on the update.

    Args:
        axis_name: the data-parallel axes of the enclosing `shard_map` or `pmap`.
        compressor: what is sent; `None` is exact.
        strategy: how it travels; `None` is `AllReduce()`.
        error_correction: carry what compression left out into the next step.
        seed: for compressors that draw random numbers.
    """
    require_optimizer(optimizer)
    check_compressor_argument(compressor)
    names = axis_names(axis_name)
    inner = optax.with_extra_args_support(optimizer)
    rule = Rule(
        inner.init,
        lambda grads, state, **extra: (),
        lambda grads, state, params, observed, **extra: inner.update(grads, state, params, **extra),
        inner,
    )
    sync = every_step(
        rule, Reduction(compressor, resolve_strategy(strategy), error_correction, seed)
    )

    def update(
        grads: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, SyncState]:
        axes = Axes.of(names)
        _refuse_summed(grads, axes)
        riders = {"value": jnp.asarray(extra["value"], float)} if "value" in extra else {}
        exchanged, state = sync.exchange(grads, params, state, axes, extra, riders=riders)
        reduced = exchanged.reduced._replace(mean=exchanged.reduced.marked_mean())
        exchanged = exchanged._replace(reduced=reduced)
        extra |= reduced.riders | ({"grad": reduced.mean} if "grad" in extra else {})
        updates, optimizer_state = sync.finish(exchanged, params, state.optimizer, extra)
        return updates, state._replace(optimizer=optimizer_state)

    return optax.GradientTransformationExtraArgs(sync.init, update)


def _refuse_summed(grads: PyTree, axes: Axes) -> None:
    if not tracks_variation(axes.names):
        return
    wide = {name for name in axes.names if jax.lax.axis_size(name) > 1}
    for path, leaf in named_leaves(grads):
        if leaf.size and not wide <= varying_axes(leaf):
            raise ValueError(
                f"The gradient of {path or 'the parameters'!r} is already summed over "
                f"{sorted(wide - varying_axes(leaf))}, so a mean would be too large and "
                f"compression would save nothing. Differentiate at jd.local(params, {axes.names}), "
                "and remove any psum or pmean of the gradient."
            )


def local(params: PyTree, axis_name: AxisName) -> PyTree:
    """`params`, marked so that `jax.grad` gives this device's gradient and does not sum it."""
    return as_varying(params, bound_axis_names(axis_name))


def shard_state(
    state: PyTree, mesh: Mesh, axis_name: AxisName | None = None
) -> tuple[PyTree, PyTree]:
    """Lays the result of `tx.init` out on `mesh`. Returns it, and its specs for `shard_map`.

    Args:
        axis_name: the axes that `jd.distributed` was given, if they are not all of the mesh's.
    """
    names = mesh.axis_names if axis_name is None else mesh_axis_names(axis_name, mesh)
    if _is_stacked(state):
        raise ValueError("This state is already sharded: call jd.unshard_state on it first.")
    count = math.prod(mesh.shape[name] for name in names)
    specs = per_device.partition_specs(state, names)
    place = jax.jit(
        lambda s: per_device.stack(s, count), out_shardings=per_device.shardings(specs, mesh)
    )
    return place(jax.device_get(state)), specs


def unshard_state(state: PyTree) -> PyTree:
    """One device's view of a state from `shard_state` or `pmap`, with the residuals averaged.

    Taking device 0 would lose the other devices' residuals. With several processes, all call it.
    """
    stacked = _is_stacked(state)
    if not stacked and not any(node.step.ndim for node in _nodes(state, ReductionState)):
        return state

    def own(x: jax.Array) -> jax.Array:
        whole = not stacked or not getattr(x, "is_fully_addressable", True)
        every = multihost_utils.process_allgather(x, tiled=True) if whole else jax.device_get(x)
        return per_device.merge_devices(jnp.asarray(every))

    def shared(x: jax.Array) -> jax.Array:
        return jnp.asarray(jax.device_get(x) if stacked else jax.device_get(x)[0])

    return per_device.map_state(own, shared, state, False)


def _nodes(state: PyTree, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _is_stacked(state: PyTree) -> bool:
    return any(node.stacked for node in _nodes(state, per_device.PerDevice))
