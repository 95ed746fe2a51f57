"""Reduce, then run the optimizer: the usual order."""

from typing import Any

import jax

from jaxdist.collectives.axes import Axes
from jaxdist.optim.sync import Exchanged, Sync, SyncState
from jaxdist.trees import PyTree


class OnGradient(Sync):
    """All devices run the same optimizer on the mean gradient."""

    def init(self, params: PyTree) -> SyncState:
        return SyncState(self.rule.init(params), self.reduction.init(params))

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
        reduced = self.reduction(grads, state.reduction, axes, weight=weight, riders=riders)
        exchanged = Exchanged(reduced._replace(state=None))
        return exchanged, state._replace(reduction=reduced.state)

    def observe(self, exchanged: Exchanged, state: SyncState, extra: dict[str, Any]) -> Exchanged:
        observed = self.rule.observe(exchanged.reduced.mean, state.optimizer, **extra)
        return exchanged._replace(observed=observed)

    def finish(
        self, exchanged: Exchanged, params: PyTree, optimizer: Any, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        return self.rule.update(
            exchanged.reduced.mean, optimizer, params, exchanged.observed, **extra
        )
