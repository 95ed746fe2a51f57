"""Names what slows a run: a pure function of measurements."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxdist.monitor.stats import Bottleneck, TrainingStats
from jaxdist.monitor.telemetry import HIGH_MEMORY

_LOW_UTILIZATION, _LARGE_SHARE, _LAG_SHARE = 0.70, 0.30, 0.25
_NOTICEABLE_SECONDS = 2e-3  # below this, a toy model's step is all overhead


class Effort(NamedTuple):
    """One process's seconds per step; `None` where it was not measured."""

    idle_for_input: float | None = None
    idle_for_host: float | None = None
    processor: float | None = None
    compute: float | None = None


_LAGS = {
    "idle_for_input": "reading its input",
    "idle_for_host": "in hooks and other Python",
    "compute": "computing its gradient",
    "processor": "on its processor",
}


def find_bottlenecks(
    stats: TrainingStats, efforts: Mapping[int, Effort], bytes_a_step: float
) -> Iterator[Bottleneck]:
    """Each kind at most once. `efforts` is by process."""
    if low := {d: x for d, x in stats.gpu_utilization.items() if x < _LOW_UTILIZATION}:
        yield Bottleneck(
            "low_utilization", _worst(low, min, "busy", f"under {_LOW_UTILIZATION:.0%}")
        )
    if high := {d: x for d, x in stats.memory_usage.items() if x > HIGH_MEMORY}:
        yield Bottleneck("high_memory", _worst(high, max, "full", f"over {HIGH_MEMORY:.0%}"))
    if not (step := stats.step_time):
        return
    large = max(_LARGE_SHARE * step, _NOTICEABLE_SECONDS)
    overhead = stats.communication_overhead
    if overhead is not None and overhead * step > large:
        yield Bottleneck("communication", f"collectives take {_part(overhead * step, step)}")
    if stats.link_mb_s and (overhead is None or overhead * step > large):
        megabytes = bytes_a_step / 1e6
        if (transfer := megabytes / stats.link_mb_s) > large:
            yield Bottleneck(
                "low_bandwidth",
                f"{megabytes:,.2f} MB a step at {stats.link_mb_s:,.1f} MB/s take "
                f"{_part(min(transfer, (overhead or 1) * step), step)}",
            )
    waits = [e.idle_for_input for e in efforts.values() if e.idle_for_input is not None]
    if waits and (usual := statistics.median_low(waits)) > large:
        yield Bottleneck("slow_input", f"waiting for the next batch takes {_part(usual, step)}")
    for field, doing in _LAGS.items():
        seconds = {p: x for p, e in efforts.items() if (x := getattr(e, field)) is not None}
        if len(seconds) > 1:
            slowest = max(seconds, key=seconds.__getitem__)
            others = statistics.median(x for p, x in seconds.items() if p != slowest)
            if seconds[slowest] - others > max(_LAG_SHARE * step, _NOTICEABLE_SECONDS):
                yield Bottleneck(
                    "straggler",
                    f"process {slowest} spends {seconds[slowest] * 1e3:,.1f} ms a step {doing}, "
                    f"and the others {others * 1e3:,.1f} ms",
                )
                return


def _part(seconds: float, step: float) -> str:
    return f"{seconds * 1e3:,.1f} ms of a {step * 1e3:,.1f} ms step ({seconds / step:.0%})"


def _worst(shares: dict[int, float], pick: Any, state: str, limit: str) -> str:
    device = pick(shares, key=shares.__getitem__)
    return f"device {device} is {shares[device]:.0%} {state}; {len(shares)} device(s) are {limit}"
