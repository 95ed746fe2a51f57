"""One training step as a pure transaction: it commits everywhere or nowhere."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.fusion import WIDEST_BRANCH
from jaxdist.mesh import AXES
from jaxdist.optim.loss_scale import LossScale
from jaxdist.optim.scheduled import Knobs
from jaxdist.optim.sync import Exchanged, Sync, SyncState
from jaxdist.training.batches import Batch
from jaxdist.training.info import Info
from jaxdist.training.objective import Inputs, Objective
from jaxdist.trees import PyTree, apply_change, cast_like, select, widen

_SMALL_LEAF = 1 << 15


class State(NamedTuple):
    """All that a run carries on its devices. What differs between them is marked `PerDevice`."""

    step: Any
    params: PyTree
    model_state: PyTree
    sync: Any
    loss_scale: LossScale | None = None
    ema: PyTree = None
    rounds: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Local gradients, one reduction, the optimizer, and a commit if all was finite."""

    objective: Objective
    sync: Sync
    seed: int
    ema_decay: float | None
    apart: bool = False
    """Replicas train apart. An empty one steps on zeros, to keep its schedule with the rest."""

    def init(self, params: PyTree, model_state: PyTree) -> State:
        """One device's first state."""
        return State(
            jnp.zeros((), jnp.int32),
            params,
            model_state,
            self.sync.init(params),
            LossScale.first() if self.objective.mixed_precision == "fp16" else None,
            None if self.ema_decay is None else jax.tree.map(lambda x: jnp.copy(widen(x)), params),
        )

    def inputs(self, state: State, frozen: PyTree) -> Inputs:
        """The loss's inputs on this device, with a key of its own for this step."""
        key = jax.random.key(self.seed)
        # The 1 sets it apart from the compressors' keys.
        for number in (1, state.step, lax.axis_index(AXES)):
            key = jax.random.fold_in(key, number)
        return Inputs(state.params, state.model_state, frozen, key)

    def exchange(
        self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs, axes: Axes
    ) -> tuple[Exchanged, SyncState]:
        """The half that runs on each device and communicates over `axes`."""
        scale = state.loss_scale and state.loss_scale.scale
        with jax.named_scope("compute"):
            own, weight = self.objective.gradient(self.inputs(state, frozen), batch, scale)
        extra = {"knobs": knobs, "value": own.loss}
        riders = own._replace(grads=None)
        return self.sync.exchange(own.grads, state.params, state.sync, axes, extra, weight, riders)

    def commit(
        self,
        state: State,
        exchanged: Exchanged,
        sync: SyncState,
        knobs: Knobs,
        sent: Any,
        **extra: Any,
    ) -> tuple[State, Info]:
        """The half that needs no communication. `sent` is the exchange's meter reading."""
        reduced = exchanged.reduced
        means = reduced.riders
        extra |= {"knobs": knobs, "value": means.loss}
        exchanged = self.sync.observe(exchanged, sync, extra)
        observed = exchanged.observed
        leaves = observed.bad != 0
        # One bad gradient makes every clipped update bad, so it comes first.
        if reduced.bad is not None:
            leaves = jnp.where(leaves.any(), leaves, reduced.bad)
        checked = [*jax.tree.leaves(means.state_change), means.loss, observed.grad_norm]
        bad = jnp.concatenate([leaves, jnp.stack([~jnp.isfinite(x).all() for x in checked])])
        weight = jnp.float32(1) if reduced.weight is None else reduced.weight
        finite = ~bad.any()
        counts = finite if self.apart else finite & (weight != 0)
        # What the exchange changed is chosen between; what is yet to be computed, branched around.
        sync = select(counts, sync, state.sync)

        @jax.named_scope("update")
        def update(params: PyTree, model_state: PyTree, optimizer: Any, ema: PyTree) -> Any:
            updates, after = self.sync.finish(exchanged, params, optimizer, extra)
            params = optax.apply_updates(params, updates)
            model_state = jax.tree.map(apply_change, model_state, means.state_change)
            return params, model_state, cast_like(after, optimizer), self.average(ema, params)

        carried = state.params, state.model_state, sync.optimizer, state.ema
        params, model_state, optimizer, ema = _if(counts, update, carried)
        sync = sync._replace(optimizer=optimizer)

        scale = state.loss_scale
        info = Info.of(
            means.metrics,
            sent,
            loss=means.loss,
            weight=weight,
            grad_norm=observed.grad_norm,
            first_bad=jnp.where(finite, -1, bad.argmax()),
            learning_rate=observed.learning_rate,
            loss_scale=scale and scale.scale,
        )
        return State(
            state.step + 1, params, model_state, sync, scale and scale.after(finite), ema
        ), info

    def average(self, ema: PyTree, params: PyTree) -> PyTree:
        """The moving average, one step on."""
        if ema is None or self.ema_decay is None:
            return None
        rate = 1 - self.ema_decay
        return jax.tree.map(lambda old, new: old + rate * (new - old), ema, params)


def _if(condition: jax.Array, update: Callable[..., Any], old: tuple[Any, ...]) -> Any:
    """A branch updates large leaves fastest. For many small ones, it takes too long to compile."""
    sizes = [leaf.size for leaf in jax.tree.leaves(old[0])]
    if len(sizes) > WIDEST_BRANCH and sum(sizes) < _SMALL_LEAF * len(sizes):
        return select(condition, update(*old), old)
    return lax.cond(condition, update, lambda *same: same, *old)
