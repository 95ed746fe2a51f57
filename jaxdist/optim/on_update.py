"""Run each replica's own optimizer, then reduce: the order for the harshest compressors."""

from typing import Any

import jax

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.per_device import PerDevice
from jaxdist.collectives.replication import as_varying
from jaxdist.compression.reduction import Reduction
from jaxdist.optim.gain import gain, gain_limit, rank_leaves, sample
from jaxdist.optim.on_gradient import OnGradient
from jaxdist.optim.sync import Exchanged, Rule, Sync, SyncState
from jaxdist.trees import PyTree


class OnUpdate(Sync):
    """Adam's moments see uncompressed gradients, and its evenly sized updates compress well."""

    def init(self, params: PyTree) -> SyncState:
        compressor, plain, limit = self.reduction.compressor, self.rule.plain, None
        if compressor and compressor.has_gain:
            limit = gain_limit(plain, params, rank_leaves(plain, params))
        return SyncState(PerDevice(self.rule.init(params)), self.reduction.init(params), limit)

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
        own_sample = None
        if state.gain_limit is not None:
            own_sample = sample(updates, rank_leaves(self.rule.plain, grads))
        riders = riders, observed, own_sample
        reduced = self.reduction(updates, state.reduction, axes, weight=weight, riders=riders)
        state = state._replace(optimizer=state.optimizer.set(optimizer), reduction=reduced.state)
        mean, (riders, observed, mean_sample) = reduced.mean, reduced.riders
        if state.gain_limit is not None:
            factor = gain([mean_sample], state.gain_limit)
            mean = jax.tree.map(lambda x: (x * factor).astype(x.dtype), mean)
        return Exchanged(reduced._replace(mean=mean, riders=riders, state=None), observed), state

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
