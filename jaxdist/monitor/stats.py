"""A run's totals."""

import dataclasses

from jaxdist.values import Value


@dataclasses.dataclass(frozen=True)
class TrainingStats(Value):
    """Totals over the whole run, across resumes. What was not measured is `None`.

    Args:
        training_time: seconds, compile time included.
        average_throughput: examples per second.
        compression_ratio: the payload sent over exact training's, without padding or metrics.
        wire_bytes: what one node sent to the others; with one node, what one device sent.
    """

    total_steps: int
    skipped_steps: int
    training_time: float
    average_throughput: float | None
    compression_ratio: float | None
    wire_bytes: int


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
            self.examples / self.seconds if self.seconds else None,
            self.payload_bytes / (self.steps * exact_bytes) if self.steps * exact_bytes else None,
            self.wire_bytes,
        )
