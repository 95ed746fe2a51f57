"""What the advisor found, and its model of a link."""

import dataclasses
from collections.abc import Sequence

from jaxdist.collectives.operation import Operation
from jaxdist.values import Value

_WORTH_COMPRESSING = 1.05  # a smaller gain is within the noise, and quality is never free
_NOISE_SECONDS = 5e-4


@dataclasses.dataclass(frozen=True)
class LinkModel:
    """A rate, and a delay for each message that must wait for another."""

    mb_s: float
    latency: float

    def seconds(self, operations: Sequence[Operation]) -> float:
        """The time of one program's collectives. Those inside a node count for nothing."""
        return sum(
            op.hops * self.latency + nbytes / (1e6 * self.mb_s)
            for op in operations
            if (nbytes := op.wire_bytes())
        )


@dataclasses.dataclass(frozen=True)
class Candidate(Value):
    """One configuration's figures, for a step.

    Args:
        code: the Python that makes `config`.
        step_time, communication_time: seconds; the second is part of the first.
        memory_mb: on one device.
        quality: the validation loss above exact training's, in nats, that our language-model
            benchmark found; `None` if it has not run this configuration.
    """

    name: str
    config: Value
    code: str
    step_time: float
    communication_time: float
    wire_bytes: int
    memory_mb: float
    quality: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Advice(Value):
    """The candidates, fastest first. It prints as a table, with the choice and its reason.

    Args:
        predicted: the link, or the number of hosts, was stated and not measured.
        compute_time: the seconds of one forward and backward pass.
    """

    candidates: tuple[Candidate, ...]
    hosts: int
    link_mb_s: float | None
    predicted: bool
    compute_time: float

    @property
    def best(self) -> Candidate:
        """The fastest, unless exact training is nearly as fast."""
        fastest, exact = self.candidates[0], self["exact"]
        clear = exact.step_time > _WORTH_COMPRESSING * fastest.step_time + _NOISE_SECONDS
        return fastest if clear else exact

    @property
    def config(self) -> Value:
        """The `DistributedConfig` to use."""
        return self.best.config

    def __getitem__(self, name: str) -> Candidate:
        return {candidate.name: candidate for candidate in self.candidates}[name]

    def __repr__(self) -> str:
        exact, best = self["exact"], self.best
        link = f", {self.link_mb_s * 8:,.0f} Mbit/s" if self.link_mb_s else ""
        source = "PREDICTION, not measured, for" if self.predicted else "Measured on"
        width = max(len(candidate.name) for candidate in self.candidates)
        columns = ("ms a step", "ms sending", "speed-up", "MB sent", "MB held", "nats lost")
        rows = [("method", *columns)] + [
            (
                c.name,
                f"{c.step_time * 1e3:,.1f}",
                f"{c.communication_time * 1e3:,.1f}",
                f"{exact.step_time / c.step_time:.2f}",
                f"{c.wire_bytes / 1e6:,.3f}",
                f"{c.memory_mb:,.0f}",
                "unknown" if c.quality is None else f"{c.quality:.3f}",
            )
            for c in self.candidates
        ]
        share = (
            f"exact training sends for {exact.communication_time / exact.step_time:.0%} of a step"
        )
        verdict = (
            f"Compression would not pay: {share}, and no method is clearly faster."
            if best is exact
            else f"Use {best.name}: it is {exact.step_time / best.step_time:.1f}x as fast; {share}."
        )
        return "\n".join(
            [
                f"{source} {self.hosts:,} host(s){link}. A gradient takes "
                f"{self.compute_time * 1e3:,.1f} ms.\n",
                *(
                    name.ljust(max(width, 6)) + "".join(f"{x:>12}" for x in rest)
                    for name, *rest in rows
                ),
                "\nNats lost are from our language-model benchmark, and not from this model.",
                verdict,
                f"\n    config = {best.code}",
            ]
        )
