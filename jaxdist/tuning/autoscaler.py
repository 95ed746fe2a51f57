"""Decides how many nodes a job should have, and asks a provider for them."""

import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import jax

from jaxdist.settings import AnyCase, Count, Fraction, NonNegative, Positive, Settings, Share
from jaxdist.tuning.providers import NodeProvider
from jaxdist.values import Value

logger = logging.getLogger("jaxdist")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload(Settings):
    """What was measured of a job.

    Args:
        utilization: the devices' mean.
        throughput: examples per second.
        recent: earlier `(seconds ago, utilization)` pairs, for a forecast.
    """

    nodes: Count
    utilization: Share | None = None
    throughput: NonNegative | None = None
    recent: tuple[tuple[NonNegative, Share], ...] = ()


@dataclasses.dataclass(frozen=True)
class ScalingDecision(Value):
    """The number of nodes to have; `action` is `up`, `down` or `hold`."""

    action: str
    nodes: int
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoScaler(Settings):
    """A rule for a job's size. The global batch does not change with it.

    Args:
        strategy: `performance` adds a node while utilization is above the thresholds, and removes
            one while it is below. `forecast` does so for the utilization that its trend
            gives one cooldown ahead. `cost` does so within `max_cost_per_hour`. `throughput` takes
            the fewest nodes that would reach `target_throughput`, if speed grew with them. A
            function `(workload) -> nodes` decides by itself.
    """

    min_nodes: Count = 1
    max_nodes: Count = 8
    scale_up_threshold: Fraction = 0.85
    scale_down_threshold: Share = 0.6
    cooldown_seconds: NonNegative = 300.0
    strategy: Annotated[
        Literal["performance", "throughput", "forecast", "cost"] | Callable[[Workload], int],
        AnyCase,
    ] = "performance"
    target_throughput: Positive | None = None
    cost_per_node_hour: Positive | None = None
    max_cost_per_hour: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_order("min_nodes", "max_nodes")
        self._check_order("scale_down_threshold", "scale_up_threshold")
        for name, strategy in _NEEDED_BY.items():
            if (getattr(self, name) is None) == (self.strategy == strategy):
                raise ValueError(
                    f"{name} and strategy={strategy!r} go together: pass both or neither."
                )
        if self.min_nodes * (self.cost_per_node_hour or 0) > (self.max_cost_per_hour or math.inf):
            raise ValueError(f"max_cost_per_hour does not pay for min_nodes={self.min_nodes}.")

    def decide(self, workload: Workload, seconds_since_change: float = math.inf) -> ScalingDecision:
        """The size for `workload`. It reads no clock and changes nothing."""
        wanted, reason = self._wanted(workload)
        nodes = min(max(wanted, self.min_nodes), self.max_nodes)
        if nodes != wanted:
            reason += f"; the limits are {self.min_nodes} and {self.max_nodes} nodes"
        if nodes != workload.nodes and seconds_since_change < self.cooldown_seconds:
            left = self.cooldown_seconds - seconds_since_change
            nodes, reason = workload.nodes, f"{reason}; but the cooldown has {left:.0f} s to run"
        action = "hold" if nodes == workload.nodes else "up" if nodes > workload.nodes else "down"
        return ScalingDecision(action, nodes, reason)

    def scale(self, provider: NodeProvider, **measurements: Any) -> ScalingDecision:
        """Decides for the provider's size and a `Workload`'s other fields, and acts on it."""
        workload = Workload(nodes=provider.nodes(), **measurements)
        decision = self.decide(workload, provider.seconds_since_change())
        if decision.action != "hold":
            logger.warning("Scaling to %d nodes: %s.", decision.nodes, decision.reason)
            provider.scale_to(decision.nodes)
        return decision

    def hook(
        self,
        provider: NodeProvider,
        every_seconds: float = 10.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> Callable[[Any, Any], None]:
        """A hook for `fit` in which process 0 calls `scale` with what the trainer measures."""
        seen: list[tuple[float, float]] = []
        due = clock() + every_seconds

        def look(trainer: Any, result: Any) -> None:
            nonlocal due
            if not trainer.training.output_dir:
                raise ValueError("Scaling restarts the job: set TrainingParams(output_dir=...).")
            if jax.process_index() or (now := clock()) < due:
                return
            due, measured = now + every_seconds, trainer.monitor.workload()
            self.scale(provider, recent=[(now - at, x) for at, x in seen], **measured)
            if measured["utilization"] is not None:
                seen[:] = [*seen[-_REMEMBERED:], (now, measured["utilization"])]

        return look

    def _wanted(self, workload: Workload) -> tuple[int, str]:
        nodes, utilization, what = workload.nodes, workload.utilization, "utilization"
        if callable(self.strategy):
            return int(self.strategy(workload)), "the function chose so"
        if self.target_throughput:
            if not workload.throughput:
                return nodes, "throughput was not measured"
            return (
                math.ceil(nodes * self.target_throughput / workload.throughput),
                f"{workload.throughput:.4g} examples/s, for a target of {self.target_throughput:g}",
            )
        if self.strategy == "forecast" and utilization is not None:
            points = [*workload.recent, (0.0, utilization)]
            utilization, what = _forecast(points, self.cooldown_seconds), "forecast utilization"
        wanted, reason = nodes, "utilization was not measured"
        if utilization is not None:
            low, high = self.scale_down_threshold, self.scale_up_threshold
            wanted += (utilization > high) - (utilization < low)
            reason = f"{what} is {utilization:.2f}, for a range of {low:g} to {high:g}"
        if self.max_cost_per_hour and self.cost_per_node_hour:
            affordable = math.floor(self.max_cost_per_hour / self.cost_per_node_hour + 1e-9)
            if affordable < wanted:
                return affordable, f"{self.max_cost_per_hour:g} an hour pays for {affordable} nodes"
        return wanted, reason


_NEEDED_BY = {
    "target_throughput": "throughput",
    "cost_per_node_hour": "cost",
    "max_cost_per_hour": "cost",
}
_REMEMBERED = 30


def _forecast(points: Sequence[tuple[float, float]], ahead: float) -> float:
    ages, values = zip(*points, strict=True)
    if len(set(ages)) < 3:
        return values[-1]
    slope, now = statistics.linear_regression(ages, values)
    return min(max(now - slope * ahead, 0.0), 1.0)
