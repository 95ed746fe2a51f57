"""Run each replica's own optimizer, then reduce: the order for the harshest compressors."""

from typing import Any

import jax

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.per_device import PerDevice
from jaxdist.collectives.replication import as_varying
from jaxdist.compression.reduction import Reduction
from jaxdist.optim.on_gradient import OnGradient
from jaxdist.optim.sync import Exchanged, Rule, Sync, SyncState
from jaxdist.trees import PyTree


class OnUpdate(Sync):
    """Adam's moments see uncompressed gradients, and its evenly sized updates compress well."""

    def init(self, params: PyTree) -> SyncState:
        return SyncState(PerDevice(self.rule.init(params)), self.reduction.init(params))

    def exchange(
        self,
        grads: PyTree,
        params: PyTree,
        state: SyncState,
        axes: Axes,
        extra: dict[str, Any],
        weight: jax.Array | None = None,
        riders: PyTree = (),
    ) -> tuple[Exchanged, SyncState]:
        # An empty replica still steps, on zeros, so that its schedule stays with the others'.
        if weight is not None:
            grads = jax.tree.map(lambda g: jax.numpy.where(weight == 0, 0, g), grads)
        optimizer, own = as_varying((state.optimizer.get(), params), axes.names)
        observed = self.rule.observe(grads, optimizer, **extra)
        updates, optimizer = self.rule.update(grads, optimizer, own, observed, **extra)
        reduced = self.reduction(
            updates, state.reduction, axes, weight=weight, riders=(observed, riders)
        )
        observed, riders = reduced.riders
        exchanged = Exchanged(reduced._replace(state=None, riders=riders), observed)
        return exchanged, SyncState(state.optimizer.set(optimizer), reduced.state)

    def observe(self, exchanged: Exchanged, state: SyncState, extra: dict[str, Any]) -> Exchanged:
        return exchanged

    def finish(
        self, exchanged: Exchanged, params: PyTree, optimizer: Any, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        return exchanged.reduced.mean, optimizer


def every_step(rule: Rule, reduction: Reduction) -> Sync:
    """The order that the reduction's compressor asks for."""
    on_update = reduction.compressor and reduction.compressor.acts_on == "update"
    return (OnUpdate if on_update else OnGradient)(rule, reduction)
