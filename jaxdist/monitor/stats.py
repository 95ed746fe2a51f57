"""A run's figures, and their text form."""

import dataclasses
from collections.abc import Mapping

from jaxdist.values import Value


@dataclasses.dataclass(frozen=True)
class Bottleneck(Value):
    """Something that slows the run.

    Args:
        kind: `low_utilization`, `high_memory`, `communication`, `low_bandwidth`, `slow_input` or
            `straggler`.
        measurement: the figure that shows it, in words.
    """

    kind: str
    measurement: str


@dataclasses.dataclass(frozen=True)
class Profile(Value):
    """The seconds of a step's phases at `step`. `docs/monitoring.md` says how each is measured."""

    step: int
    input: float | None
    compute: float
    compress: float
    communicate: float
    update: float
    save: float | None

    def phases(self) -> dict[str, float | None]:
        """The seconds, by name."""
        return {name: getattr(self, name) for name in PHASES}


@dataclasses.dataclass(frozen=True)
class TrainingStats(Value):
    """What was not measured is `None` or empty. The first six are totals across resumes.

    Args:
        training_time: seconds, compile time included.
        average_throughput: examples per second.
        compression_ratio: the payload sent over exact training's, without padding or metrics.
        wire_bytes: what one node sent to the others; with one node, what one device sent.
        step_time: seconds, over recent steps, without compiling and evaluation.
        gpu_utilization, memory_usage: by device id.
        communication_overhead: the share of `step_time` that its collectives take.
        link_mb_s: the rate at which a node can send.
        batch_sizes: each device's examples in the last step, in the mesh's order.
        failed_nodes: the nodes whose failure has ended a job of this run.
        performance_trend: `improving`, `stable` or `degrading`.
    """

    total_steps: int
    skipped_steps: int
    training_time: float
    average_throughput: float | None
    compression_ratio: float | None
    wire_bytes: int
    step_time: float | None = None
    gpu_utilization: Mapping[int, float] = dataclasses.field(default_factory=dict)
    memory_usage: Mapping[int, float] = dataclasses.field(default_factory=dict)
    communication_overhead: float | None = None
    link_mb_s: float | None = None
    batch_sizes: tuple[int, ...] = ()
    failed_nodes: tuple[int, ...] = ()
    performance_trend: str | None = None
    bottlenecks: tuple[Bottleneck, ...] = ()
    profile: Profile | None = None

    def __post_init__(self) -> None:
        for name in ("gpu_utilization", "memory_usage"):  # JSON's keys are text
            self._set(name, {int(device): x for device, x in getattr(self, name).items()})

    def report(self) -> str:
        """A line for each figure."""

        def by_device(shares: Mapping[int, float]) -> str | None:
            return ", ".join(f"{device}: {x:.0%}" for device, x in shares.items()) or None

        phases = self.profile and self.profile.phases().items()
        lines = {
            "Steps": f"{self.total_steps:,} ({self.skipped_steps:,} skipped)",
            "Training time": f"{self.training_time:,.1f} s",
            "Throughput": shown("{:,.1f} examples/s", self.average_throughput),
            "Step time": shown("{:,.1f} ms", self.step_time, 1e3),
            "Trend": self.performance_trend,
            "Phases": phases and ", ".join(f"{n} {shown('{:,.1f} ms', s, 1e3)}" for n, s in phases),
            "Payload": shown("{:.2%} of exact training's", self.compression_ratio),
            "Sent by a node": f"{self.wire_bytes / 1e6:,.1f} MB",
            "Communication": shown("{:.0%} of a step", self.communication_overhead),
            "Link": shown("{:,.1f} MB/s", self.link_mb_s),
            "Utilization": by_device(self.gpu_utilization),
            "Memory": by_device(self.memory_usage),
            "Batch sizes": ", ".join(map(str, self.batch_sizes)),
            "Failed nodes": ", ".join(map(str, self.failed_nodes)) or "none",
            "Bottlenecks": f"\n{'':16}".join(f"{b.kind}: {b.measurement}" for b in self.bottlenecks)
            or "none",
        }
        return "\n".join(f"{name:16}{value or NOT_MEASURED}" for name, value in lines.items())


PHASES = tuple(field.name for field in dataclasses.fields(Profile))[1:]
NOT_MEASURED = "not measured"


def shown(pattern: str, value: float | None, scale: float = 1) -> str:
    """A figure in words."""
    return NOT_MEASURED if value is None else pattern.format(value * scale)


@dataclasses.dataclass
class Totals:
    """The running sums behind `TrainingStats`."""

    steps: int = 0
    skipped: int = 0
    examples: int = 0
    seconds: float = 0.0
    payload_bytes: int = 0
    wire_bytes: int = 0

    def stats(self, exact_bytes: int) -> TrainingStats:
        """`exact_bytes` is the payload of one step of exact training."""
        return TrainingStats(
            self.steps,
            self.skipped,
            self.seconds,
            self.examples / self.seconds if self.seconds and self.examples else None,
            self.payload_bytes / (self.steps * exact_bytes) if self.steps * exact_bytes else None,
            self.wire_bytes,
        )
