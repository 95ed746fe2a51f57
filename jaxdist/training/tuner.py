"""Applies the tuners that both trainers have. Process 0 decides, and all act at the same step."""

import logging
from collections.abc import Sequence

from jaxdist.cluster.job import this_job
from jaxdist.collectives.strategy import Strategy
from jaxdist.monitor.monitor import Monitor
from jaxdist.training.config import DistributedConfig
from jaxdist.tuning import communication
from jaxdist.tuning.plan import Plan

logger = logging.getLogger("jaxdist")

_LINK_CHANGE = 1.3  # in the collectives' time, after which the strategies are timed again


class Tuner:
    """Every process makes the same calls, while the devices are idle."""

    def __init__(self, config: DistributedConfig, monitor: Monitor) -> None:
        self._config, self._monitor = config, monitor
        self._compared_at: float | None = None
        """The collectives' seconds when the strategies were last timed."""
        self._sizes_since = -float("inf")

    def strategy(self, plan: Plan, step: int) -> Plan:
        """After a measurement of the link: `adaptive_communication`."""
        config, monitor = self._config, self._monitor
        now, before = monitor.collective_seconds, self._compared_at
        if not (config.adaptive_communication and now):
            return plan
        steady = before and max(now, before) < _LINK_CHANGE * min(now, before)
        if steady or not communication.may_switch(step, plan.switched_at):
            return plan
        current = plan.strategy or config.reduction(0).strategy
        seconds = communication.time_strategies(
            monitor.link,
            current,
            min(monitor.exact_bytes, monitor.link.most_bytes),
            config.pipeline_depth,
        )

        def choose(_: object) -> list[object] | None:
            better = communication.better_strategy(seconds, current)
            return better and [better[0].to_dict(), better[1]]  # type: ignore[return-value]

        self._compared_at = now
        if not (chosen := this_job().decide(choose)):
            return plan
        logger.info("Switching strategy after step %d: %s.", step, chosen[1])
        return plan.replace(strategy=Strategy.from_dict(chosen[0]), switched_at=step)

    def batch_sizes_due(self, step: int) -> bool:
        """Whether dynamic batching looks at the telemetry after `step`."""
        rule = self._config.dynamic_batching
        return rule is not None and step % rule.adjustment_frequency == 0

    def batch_sizes(self, plan: Plan, step: int, sizes: Sequence[int], unit: int) -> Plan:
        """`dynamic_batching`, from samples that were taken at the current `sizes`."""
        rule, monitor = self._config.dynamic_batching, self._monitor
        assert rule
        monitor.share()

        def choose(_: object) -> object:
            busy = monitor.telemetry.latest("utilization", monitor.clock() - self._sizes_since)
            complete = len(busy) == len(sizes) and all(sizes)
            return rule.rebalance(sizes, list(busy.values()), unit) if complete else None

        if not (chosen := this_job().decide(choose)):
            return plan
        logger.info("Batch sizes are %s after step %d: %s.", chosen[0], step, chosen[1])
        self._sizes_since = monitor.clock()
        return plan.replace(batch_sizes=tuple(chosen[0]))
