"""Strategies for `DistributedConfig(memory=...)`. Each turns measurements into a node's budget."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import pydantic

from jaxdist.settings import Count, Fraction, NonNegative, Positive, Share, Validated
from jaxdist.values import check_keys

__all__ = [
    "Adaptive",
    "Balanced",
    "Dynamic",
    "Elastic",
    "MemoryAllocationStrategy",
    "Priority",
    "Static",
]

CONSUMERS = ("activations", "communication", "prefetch", "checkpoint")
_USUAL_SHARE = 0.8  # of a node's memory; the rest is for the runtime and for fragmentation
_HEADROOM = 1.1


class Reading(NamedTuple):
    """What was measured of the nodes' memory.

    Args:
        capacity_mb: of the smallest node.
        utilization: each node's share in use; empty where not all were measured.
        peak: the highest share of any node since the last reading.
        planned_mb, budget_mb: what the current plan needs, and its budget; `None` before the first.
    """

    capacity_mb: float
    utilization: tuple[float, ...] = ()
    peak: float | None = None
    planned_mb: float | None = None
    budget_mb: float | None = None


class Budget(NamedTuple):
    """Megabytes for XLA's buffers on a node.

    Args:
        overflow_mb: more, for when no plan fits without.
        weights: how what the state leaves is shared among `CONSUMERS`, if it is.
        node_costs: work is shifted so that a node's share is inverse to its cost.
    """

    mb: float
    reason: str
    overflow_mb: float = 0.0
    weights: Mapping[str, float] | None = None
    node_costs: tuple[float, ...] | None = None


class MemoryAllocationStrategy(Validated, abc.ABC):
    """A pure rule from a `Reading` to a `Budget`."""

    measures = True
    """Whether its budget depends on the machine."""

    @abc.abstractmethod
    def budget(self, reading: Reading) -> Budget | None:
        """The budget from now on; `None` keeps the plan."""

    def period(self, usual: int) -> int | None:
        """The steps between readings; `None` if the first is the only one."""
        return usual


@dataclasses.dataclass(frozen=True)
class Static(MemoryAllocationStrategy):
    """A fixed amount."""

    allocation_per_node_mb: Positive
    measures = False

    def budget(self, reading: Reading) -> Budget:
        return Budget(self.allocation_per_node_mb, "that is the allocation")

    def period(self, usual: int) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class Elastic(MemoryAllocationStrategy):
    """The base, and as little of the overflow as will do where no plan fits the base."""

    base_allocation_mb: Positive
    max_overflow_mb: NonNegative
    measures = False

    def budget(self, reading: Reading) -> Budget:
        return Budget(self.base_allocation_mb, "that is the base", self.max_overflow_mb)

    def period(self, usual: int) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class Dynamic(MemoryAllocationStrategy):
    """Moves, by `adjustment_factor` of the way at each reading, toward the target utilization."""

    target_utilization: Fraction = 0.8
    adjustment_factor: Fraction = 0.1

    def budget(self, reading: Reading) -> Budget | None:
        if reading.budget_mb is None or reading.planned_mb is None:
            return _first(reading, self.target_utilization)
        if not reading.utilization:
            return None
        fullest = max(reading.utilization)
        ideal = reading.planned_mb + (self.target_utilization - fullest) * reading.capacity_mb
        return Budget(
            reading.budget_mb + self.adjustment_factor * (ideal - reading.budget_mb),
            f"memory is {fullest:.0%} full, for a target of {self.target_utilization:.0%}",
        )


@dataclasses.dataclass(frozen=True)
class Balanced(MemoryAllocationStrategy):
    """When nodes' utilization differs by more than the threshold, relieves the tightest."""

    rebalance_threshold: Share = 0.1

    def budget(self, reading: Reading) -> Budget | None:
        if reading.planned_mb is None:
            return _first(reading, _USUAL_SHARE)
        shares = reading.utilization or (0.0,)
        spread, limit = max(shares) - min(shares), self.rebalance_threshold
        room = reading.planned_mb + (_USUAL_SHARE - max(shares)) * reading.capacity_mb
        reason = f"the nodes' memory is from {min(shares):.0%} to {max(shares):.0%} full"
        if spread > limit:
            return Budget(room, reason, node_costs=tuple(1 / max(1 - x, 0.05) for x in shares))
        if reading.utilization and spread <= limit / 2:  # level again, so all relax
            return Budget(
                max(room, reading.budget_mb or 0), reason, node_costs=(1.0,) * len(shares)
            )
        return None


@dataclasses.dataclass(frozen=True)
class Priority(MemoryAllocationStrategy):
    """Shares what the state leaves among `activations`, `communication`, `prefetch`, `checkpoint`.

    Args:
        allocation_per_node_mb: the whole; by default most of the measured memory.
    """

    priority_weights: Annotated[dict[str, NonNegative], pydantic.Field(min_length=1)]
    allocation_per_node_mb: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keys("consumer in priority_weights", self.priority_weights, CONSUMERS)
        if not self.priority_weights.get("activations"):
            raise ValueError("priority_weights needs a weight above 0 for 'activations'.")

    def budget(self, reading: Reading) -> Budget:
        given = self.allocation_per_node_mb
        whole = Budget(given, "that is the allocation") if given else _first(reading, _USUAL_SHARE)
        return whole._replace(weights=self.priority_weights)

    def period(self, usual: int) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class Adaptive(MemoryAllocationStrategy):
    """Moves, by `learning_rate` of the way after each window of steps, toward its peak."""

    learning_rate: Fraction = 0.1
    adaptation_window: Count = 100

    def budget(self, reading: Reading) -> Budget | None:
        if reading.budget_mb is None:
            return _first(reading, _USUAL_SHARE)
        if reading.peak is None:
            return None
        goal = min(_HEADROOM * reading.peak, _USUAL_SHARE) * reading.capacity_mb
        return Budget(
            reading.budget_mb + self.learning_rate * (goal - reading.budget_mb),
            f"the last window's peak was {reading.peak * reading.capacity_mb:,.0f} MB",
        )

    def period(self, usual: int) -> int:
        return self.adaptation_window


def _first(reading: Reading, share: float) -> Budget:
    reason = f"that is {share:.0%} of the {reading.capacity_mb:,.0f} MB that a node has"
    return Budget(share * reading.capacity_mb, reason)
