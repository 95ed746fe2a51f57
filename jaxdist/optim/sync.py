"""The protocol for synchronising at every step: it owns the order of optimizer and reduction."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxdist.collectives.axes import Axes
from jaxdist.compression.reduction import Reduction, ReductionState
from jaxdist.trees import PyTree


class Rule(NamedTuple):
    """An optimizer whose `update(grads, state, params, **extra)` also returns what it observed."""

    init: Callable[[PyTree], Any]
    update: Callable[..., tuple[PyTree, Any, PyTree]]


class SyncState(NamedTuple):
    """The optimizer's state and the reduction's."""

    optimizer: Any
    reduction: ReductionState


class Exchanged(NamedTuple):
    """What all devices agree on after the exchange."""

    direction: PyTree
    """The mean gradient or the mean update."""
    observed: PyTree
    riders: PyTree
    weight: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Sync(abc.ABC):
    """A step's update in two halves, so that the second can run outside `shard_map`."""

    rule: Rule
    reduction: Reduction

    @abc.abstractmethod
    def init(self, params: PyTree) -> SyncState:
        """One device's state."""

    @abc.abstractmethod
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
        """The half that communicates. `extra` is for the optimizer."""

    @abc.abstractmethod
    def finish(
        self, exchanged: Exchanged, params: PyTree, state: SyncState, extra: dict[str, Any]
    ) -> tuple[PyTree, SyncState, PyTree]:
        """The updates, the state, and what the rule observed."""
