"""The protocol for synchronising at every step: it owns the order of optimizer and reduction."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxdist.collectives.axes import Axes
from jaxdist.compression.reduction import Reduced, Reduction, ReductionState
from jaxdist.trees import PyTree


def is_optimizer(value: object) -> bool:
    """Whether `value` is a ready optax optimizer."""
    return hasattr(value, "init") and hasattr(value, "update")


def require_optimizer(value: object) -> None:
    """Refuses anything else."""
    if not is_optimizer(value):
        raise ValueError(f"optimizer={value!r}: pass one such as optax.adamw(1e-3).")


class Rule(NamedTuple):
    """An optimizer that can look at a gradient before it is known whether the step will count."""

    init: Callable[[PyTree], Any]
    observe: Callable[..., PyTree]
    """`(grads, state, **extra) -> observed`: floats, so that replicas' can be averaged."""
    update: Callable[..., tuple[PyTree, Any]]
    """`(grads, state, params, observed, **extra) -> (updates, state)`."""
    plain: optax.GradientTransformationExtraArgs
    """The user's optimizer alone."""


class SyncState(NamedTuple):
    """The optimizer's state and the reduction's."""

    optimizer: Any
    reduction: ReductionState
    gain_limit: jax.Array | None = None


class Exchanged(NamedTuple):
    """What all devices agree on after the exchange."""

    reduced: Reduced
    """Its mean is the gradient's or the update's. Its state is taken out."""
    observed: PyTree = ()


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
    def observe(self, exchanged: Exchanged, state: SyncState, extra: dict[str, Any]) -> Exchanged:
        """Fills in what the rule sees of the gradient, if the exchange has not."""

    @abc.abstractmethod
    def finish(
        self, exchanged: Exchanged, params: PyTree, optimizer: Any, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        """The updates, and the optimizer's state."""
