"""The synchronisation of one fragment of the parameters, in the three moves that overlap needs.

`stage` takes a replica's change since the last synchronised point. `send` averages the changes.
`merge` moves that point, and swaps the replica's staged change for the move. Any steps that the
replica took since `stage` are kept, which is what makes a late swap harmless (Kale et al., "Eager
updates", arXiv 2502.12996). For the same reason the residual stays in the replica's own parameters:
its next gradients are taken where its steps led, not where compression left it. All three moves run
inside `shard_map`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist.collectives.axes import Axes
from jaxdist.collectives.per_device import PerDevice
from jaxdist.compression.reduction import Reduction, ReductionState, only
from jaxdist.mesh import AXES
from jaxdist.optim.gain import sample
from jaxdist.trees import PyTree, apply_change, change_between, widen


class Point(NamedTuple):
    """A place in training: the synchronised one, or a replica's."""

    params: PyTree
    model_state: PyTree


class Turn(NamedTuple):
    """What a fragment carries from round to round."""

    optimizer: Any
    reduction: ReductionState
    step: jax.Array
    """How many steps were done when it was last staged."""
    waiting: jax.Array
    """Whether `change` is yet to be merged. It stays until then, for a resume to send again."""
    change: PerDevice | None
    sample: Any
    """The last mean change's sample, from which the gain follows; `None` without a gain."""


class Arrival(NamedTuple):
    """What `send` brings."""

    mean: Point
    reduction: ReductionState
    """Its residual is what this replica's compressed change left out."""
    sample: Any
    sent: jax.Array


@dataclasses.dataclass(frozen=True)
class Fragment:
    """Some leaves of the parameters. One fragment also carries the model's state."""

    positions: list[int]
    with_model_state: bool
    reduction: Reduction
    optimizer: optax.GradientTransformation | None
    ranked: list[int] | None
    """Its positions as `rank_leaves` orders them; `None` without a gain."""

    def init(self, point: Point, *, overlap: bool) -> Turn:
        """One device's state."""
        part, nothing = jax.tree.map(widen, self._part(point).params), self._change(point, point)
        return Turn(
            self.optimizer.init(part) if self.optimizer else None,
            self.reduction.init(part)._replace(residual=PerDevice(None)),
            jnp.int32(0),
            jnp.bool_(False),
            PerDevice(nothing) if overlap else None,
            self._sample(nothing),
        )

    def stage(self, shared: Point, own: Point, turn: Turn, step: jax.Array) -> Turn:
        """Takes the replica's change, after `step` steps."""
        change = (turn.change or PerDevice(None)).set(self._change(shared, own))
        return turn._replace(step=step, waiting=step > turn.step, change=change)

    def send(self, turn: Turn) -> Arrival:
        """Averages the replicas' staged changes."""
        assert turn.change
        axes, change = Axes.of(AXES), turn.change.get()
        zeros = PerDevice(None, stacked=True).set(self.reduction.init(change.params).residual.value)
        state = turn.reduction._replace(step=turn.step - 1, residual=zeros)
        riders = change.model_state, self._sample(change)
        reduced = self.reduction(change.params, state, axes, riders=riders, per_node=True)
        mean = Point(reduced.marked_mean(), reduced.riders[0])
        return Arrival(mean, reduced.state, reduced.riders[1], axes.meter.digits())

    def merge(
        self, shared: Point, own: Point, turn: Turn, arrival: Arrival
    ) -> tuple[Point, Point, Turn]:
        """The next synchronised point, and the replica's."""
        assert turn.change
        start, move, optimizer = self._part(shared), arrival.mean, turn.optimizer
        if self.optimizer:
            gradient = jax.tree.map(jnp.negative, move.params)
            updates, optimizer = self.optimizer.update(
                gradient, optimizer, jax.tree.map(widen, start.params)
            )
            move = move._replace(params=updates)
        since = jax.tree.map(jnp.subtract, self._change(shared, own), turn.change.get())
        if (unsent := arrival.reduction.residual.get()) is not None:
            kept = jax.tree.map(
                lambda x, rest: x if rest is None else x + rest, since.params, unsent
            )
            since = since._replace(params=kept)
        moved = jax.tree.map(apply_change, start, move)
        reduction = arrival.reduction._replace(residual=turn.reduction.residual)
        turn = turn._replace(
            optimizer=optimizer,
            reduction=reduction,
            waiting=jnp.bool_(False),
            sample=arrival.sample,
        )
        return (
            self._into(shared, moved),
            self._into(own, jax.tree.map(apply_change, moved, since)),
            turn,
        )

    def _sample(self, change: Point) -> Any:
        return None if self.ranked is None else sample(change.params, self.ranked)

    def _change(self, shared: Point, own: Point) -> Point:
        return jax.tree.map(change_between, self._part(shared), self._part(own))

    def _part(self, point: Point) -> Point:
        return Point(
            only(point.params, self.positions), point.model_state if self.with_model_state else None
        )

    def _into(self, whole: Point, part: Point) -> Point:
        params = jax.tree.map(lambda old, new: new if new.size else old, whole.params, part.params)
        return Point(params, part.model_state if self.with_model_state else whole.model_state)
