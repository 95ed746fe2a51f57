"""Samples of the devices' load, from the caller or from sensors."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import pydantic

from jaxdist.settings import NonNegative, Number, Share, Validated

EXPIRY_SECONDS = 60.0
HIGH_MEMORY = 0.95
_KEPT = 16  # samples for each device
_HOT_CELSIUS, _ERRATIC_UTILIZATION = 85.0, 0.2


@dataclasses.dataclass(frozen=True)
class GpuTelemetrySample(Validated):
    """One reading of a device. Fractions run from 0 to 1, and what is unknown is `None`."""

    utilization: Share | None = None
    memory_usage: Share | None = None
    temperature_celsius: Annotated[float, Number, pydantic.Field(ge=-50, le=150)] | None = None
    communication_bandwidth_mb_s: NonNegative | None = None


class Telemetry:
    """The recent samples of some devices, by their ids."""

    def __init__(self, ids: Sequence[int], clock: Callable[[], float]) -> None:
        self.ids, self._clock = list(ids), clock
        self._own: dict[int, collections.deque[tuple[float, GpuTelemetrySample]]] = {}
        self._others: dict[int, list[tuple[float, GpuTelemetrySample]]] = {}

    def record(self, device: Any, sample: GpuTelemetrySample) -> None:
        """`device` is a JAX device, its id, or else its place in the mesh."""
        if not isinstance(sample, GpuTelemetrySample):
            raise ValueError(f"sample={sample!r:.100}: pass a jd.GpuTelemetrySample.")
        given = getattr(device, "id", device)
        whole = hasattr(given, "__index__") and not isinstance(given, bool)
        by_place = self.ids[-1] > 2047 and given is device  # CPU ids in a job are far apart
        if whole and given not in self.ids and by_place and 0 <= given < len(self.ids):
            given = self.ids[given]
        if not whole or given not in self.ids:
            raise ValueError(f"Unknown device {device!r}: this trainer's have the ids {self.ids}.")
        kept = self._own.setdefault(int(given), collections.deque(maxlen=_KEPT))
        kept.append((self._clock(), sample))

    def values(self, field: str, within: float = EXPIRY_SECONDS) -> dict[int, list[float]]:
        """Each device's readings of `field` of the last `within` seconds, oldest first."""
        oldest = self._clock() - min(within, EXPIRY_SECONDS)
        known = {d: [*self._others.get(d, ()), *self._own.get(d, ())] for d in self.ids}
        found = {d: [getattr(s, field) for at, s in known[d] if at >= oldest] for d in self.ids}
        measured = {device: [x for x in xs if x is not None] for device, xs in found.items()}
        return {device: xs for device, xs in measured.items() if xs}

    def latest(self, field: str, within: float = EXPIRY_SECONDS) -> dict[int, float]:
        """Each device's last reading of `field`."""
        return {device: values[-1] for device, values in self.values(field, within).items()}

    def unstable(self) -> bool:
        """Whether a device is hot, nearly out of memory, or erratic in its load."""
        return bool(self._own or self._others) and (
            any(x > _HOT_CELSIUS for x in self.latest("temperature_celsius").values())
            or any(x > HIGH_MEMORY for x in self.latest("memory_usage").values())
            or any(
                statistics.pstdev(xs) > _ERRATIC_UTILIZATION
                for xs in self.values("utilization").values()
            )
        )

    def export(self) -> list[Any]:
        """This process's last reading of each device and field, with its age, as plain data."""
        now = self._clock()
        last = {
            (device, field): [device, now - at, field, value]
            for device, kept in self._own.items()
            for at, sample in kept
            for field, value in vars(sample).items()
            if value is not None
        }
        return list(last.values())

    def merge(self, exported: list[Any]) -> None:
        """Takes in another process's `export`."""
        for device, age, field, value in exported:
            sample = self._clock() - age, GpuTelemetrySample(**{field: value})
            self._others[device] = [*self._others.get(device, [])[-_KEPT:], sample]
