"""The monitor of one trainer: it gathers what the parts measure, and draws the conclusions."""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxdist.cluster.job import this_job
from jaxdist.monitor.bottlenecks import Effort, find_bottlenecks
from jaxdist.monitor.link import Link
from jaxdist.monitor.patterns import CommunicationPatterns, patterns_of
from jaxdist.monitor.programs import Launches
from jaxdist.monitor.sensors import BusyMeter, Sensors
from jaxdist.monitor.stats import Profile, Totals, TrainingStats
from jaxdist.monitor.telemetry import Telemetry
from jaxdist.monitor.timeline import Pace, Timeline

_SENSOR_SECONDS = 5.0
_FIRST_LOOK_SECONDS = 30.0  # so that a slow run is explained long before its hundredth step
_WORTH_A_LOOK = 3.0  # seconds of training, after which its end gets a measurement
_RATE_BUDGET = 0.005  # the share of training time that measuring the link's rate may take
_CHANGE = 1.5  # in the collectives' time, after which the rate is measured at once
_REMEMBERED = 500


class Monitor:
    """Calls that say so are made by every process together, while the devices are idle."""

    def __init__(
        self,
        mesh: Mesh,
        launches: Launches,
        interval: int,
        steps_ahead: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`interval` is the synchronisations between measurements of the link."""
        self.mesh, self.clock, self._launches, self._interval = mesh, clock, launches, interval
        self.totals, self.timeline = Totals(), Timeline(clock, steps_ahead)
        self.telemetry = Telemetry([device.id for device in mesh.devices.flat], clock)
        self.link = Link(mesh)
        self.exact_bytes = 0
        self.last_wire_bytes = 0
        self.batch_sizes: tuple[int, ...] = ()
        self.failed_nodes: tuple[int, ...] = ()
        self.profile: Profile | None = None
        self.compute_seconds: float | None = None
        self.collective_seconds: float | None = None
        self.link_mb_s: float | None = None
        self.link_history: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)
        self._sensors, self._sensors_due = Sensors(mesh.local_devices), 0.0
        self._busy = BusyMeter() if mesh.devices.flat[0].platform == "cpu" else None
        self._efforts: dict[int, Effort] = {}
        self._measured_at, self._rate_due, self._first_look = 0, 0.0, float("inf")
        self._topic = "monitor " + this_job().decide(lambda _: str(time.time_ns()))

    def launched(self, examples: int, found_idle: bool) -> bool:
        """Notes a step, and says whether the link is to be measured now. All answer alike."""
        self.timeline.launched(examples, found_idle)
        now, news = self.clock(), this_job().news
        if self._busy and not self.timeline.has_steps:  # compiling keeps a processor busy too
            self._busy.restart()
        if now >= self._sensors_due:
            if not self._sensors_due and not jax.process_index():
                self._first_look = now + _FIRST_LOOK_SECONDS
            self._sensors_due = now + _SENSOR_SECONDS
            for device, sample in self._sensors.read().items():
                self.telemetry.record(device, sample)
        if self.collective_seconds is None:
            if now >= self._first_look and self.pace():
                self._first_look = float("inf")
                news.announce(self._topic, "look")
            if news.poll(self._topic):
                return True
        return self._launches.synchronisations - self._measured_at >= self._interval

    def count(self, payload: int, wire: int) -> None:
        """Adds what a program sent."""
        self.totals.payload_bytes += payload
        self.totals.wire_bytes += wire
        self.last_wire_bytes = wire if payload else self.last_wire_bytes

    def forget_steps(self) -> None:
        """The step has changed, so what was measured of it no longer holds."""
        self.timeline.forget()
        self._launches.clear()
        self.collective_seconds = None

    def conclude(self) -> None:
        """Ends a stretch of training: measures the link if that is yet to be done. Together."""
        unmeasured, long = self.collective_seconds is None, self.totals.seconds > _WORTH_A_LOOK
        if this_job().decide(lambda _: unmeasured and long and bool(self.pace())):
            self.measure_link()
        else:
            self.share()

    def measure_link(self) -> None:
        """Times the recent steps' collectives alone, and now and then the link's rate. Together."""
        job, before = this_job(), self.collective_seconds
        if not self._launches.per_step():
            return
        self._measured_at = self._launches.synchronisations
        wire_bytes = job.decide(lambda everyone: everyone[0], self.last_wire_bytes)
        self.collective_seconds = seconds = sum(
            launches * self.link.replay(program.operations(wire_bytes))
            for program, launches in self._launches.per_step().items()
        )
        changed = before is None or max(seconds, before) > _CHANGE * min(seconds, before) + 1e-3
        if self.mesh.size > 1 and job.decide(lambda _: changed or self.clock() >= self._rate_due):
            self.link_mb_s = self.link.mb_per_second()
            self._rate_due = self.clock() + self.link.last_seconds / _RATE_BUDGET
        self.link_history.append([self.totals.steps, self.link_mb_s, self._overhead()])
        self.share()

    def share(self) -> None:
        """Gives every process the others' telemetry and timings. Together."""
        busy, pace = self._busy and self._busy.read(), self.pace()
        processor = busy * pace.step if busy and pace else None
        effort = self._own_effort()._replace(processor=processor)
        everyone = this_job().gather([effort, self.telemetry.export()])
        for process, (effort, samples) in enumerate(everyone):
            self._efforts[process] = Effort(*effort)
            if process != jax.process_index():
                self.telemetry.merge(samples)

    def pace(self) -> Pace | None:
        """The recent steps' times, over whole rounds."""
        syncs = [
            rate for program, rate in self._launches.per_step().items() if program.synchronises
        ]
        self.timeline.round_steps = max(round(1 / max(syncs)), 1) if syncs else 1
        return self.timeline.pace()

    def stats(self) -> TrainingStats:
        """All that is known now."""
        pace = self.pace()
        stats = dataclasses.replace(
            self.totals.stats(self.exact_bytes),
            step_time=pace.step if pace else None,
            gpu_utilization=self.telemetry.latest("utilization"),
            memory_usage=self.telemetry.latest("memory_usage"),
            communication_overhead=self._overhead(),
            link_mb_s=self._rate(),
            batch_sizes=self.batch_sizes,
            failed_nodes=self.failed_nodes,
            performance_trend=self.timeline.trend(),
            profile=self.profile,
        )
        efforts = self._efforts if len(self._efforts) > 1 else {0: self._own_effort()}
        a_step = sum(
            launches * operation.wire_bytes()
            for program, launches in self._launches.per_step().items()
            for operation in program.operations(self.last_wire_bytes)
        )
        return stats.replace(bottlenecks=tuple(find_bottlenecks(stats, efforts, a_step)))

    def patterns(self) -> CommunicationPatterns:
        """The collectives of recent steps."""
        pace, totals = self.pace(), self.totals
        if not (totals.seconds and (per_step := self._launches.per_step())):
            return CommunicationPatterns()
        seconds = pace.step if pace else totals.seconds / totals.steps
        return patterns_of(per_step, seconds, self.last_wire_bytes, self._rate())

    def workload(self) -> dict[str, float | None]:
        """What an `AutoScaler` needs. Utilization counts only once every device has a sample."""
        pace, shares = self.pace(), self.telemetry.latest("utilization").values()
        return {
            "utilization": statistics.fmean(shares) if len(shares) == self.mesh.size else None,
            "throughput": pace.examples / pace.step if pace and pace.step else None,
        }

    def _rate(self) -> float | None:
        reported = self.telemetry.latest("communication_bandwidth_mb_s")
        return min(reported.values(), default=self.link_mb_s)

    def _overhead(self) -> float | None:
        pace = self.pace()
        if self.collective_seconds is None or not (pace and pace.step):
            return None
        return min(self.collective_seconds / pace.step, 1.0)

    def _own_effort(self) -> Effort:
        pace = self.pace()
        effort = Effort(pace.idle_for_input, pace.idle_for_host) if pace else Effort()
        return effort._replace(compute=self.compute_seconds)
