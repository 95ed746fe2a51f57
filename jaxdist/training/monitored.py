"""What both trainers offer from their monitor."""

import abc
import logging
from collections.abc import Callable
from typing import Any

import jax

from jaxdist.monitor.monitor import Monitor
from jaxdist.monitor.patterns import CommunicationPatterns
from jaxdist.monitor.stats import TrainingStats
from jaxdist.monitor.telemetry import GpuTelemetrySample
from jaxdist.training.config import DistributedConfig
from jaxdist.tuning.search import Choice, search

logger = logging.getLogger("jaxdist")


class Monitored(abc.ABC):
    """Any one process may ask for these figures, without the others."""

    config: DistributedConfig
    monitor: Monitor

    @abc.abstractmethod
    def _catch_up(self) -> None:
        """Waits for the steps that were launched."""

    def record_gpu_telemetry(self, device_id: Any, sample: GpuTelemetrySample) -> None:
        """Adds a reading of a device, given by its `id`. It counts for a minute."""
        self.monitor.telemetry.record(device_id, sample)

    def get_training_stats(self) -> TrainingStats:
        """The run's figures and its bottlenecks. It waits for the steps that were launched."""
        self._catch_up()
        return self.monitor.stats()

    def training_stats_report(self) -> str:
        """The figures as text."""
        return self.get_training_stats().report()

    def print_training_stats(self) -> None:
        """Prints the report on stdout."""
        print(self.training_stats_report())

    def log_training_stats(self) -> None:
        """Logs the report at level info, as `jaxdist`."""
        logger.info("%s", self.training_stats_report())

    def communication_patterns(self) -> CommunicationPatterns:
        """The collectives of recent steps, and the traffic between each pair of nodes."""
        self._catch_up()
        if jax.process_count() == 1 and self.monitor.collective_seconds is None:
            self.monitor.measure_link()
        return self.monitor.patterns()

    def _search(
        self,
        optimizer: Any,
        trial: Callable[[Any], float] | None,
        space: Callable[[Any], Any] | None,
        n_trials: int,
        seed: int,
    ) -> Choice:
        with self.monitor.timeline.doing("aside"):
            return search(optimizer, trial, space, n_trials, seed)  # type: ignore[arg-type]
