"""Reads what the devices and the host say of themselves. What they do not say stays `None`."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from jaxdist.monitor.telemetry import GpuTelemetrySample

logger = logging.getLogger("jaxdist")


class Sensors:
    """NVML and `memory_stats()`, for this process's devices."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices = [device for device in devices if device.platform != "cpu"]
        self._nvml: Any = None
        self._handles: dict[int, Any] = {}
        if any(device.platform == "gpu" for device in devices):
            try:
                import pynvml

                pynvml.nvmlInit()
                self._nvml, self._handles = pynvml, dict(enumerate(_visible_gpus(pynvml)))
            except Exception as error:  # no package, no driver, or not NVIDIA's
                logger.info("GPU utilization needs `pip install nvidia-ml-py`: %s.", error)

    def read(self) -> dict[int, GpuTelemetrySample]:
        """A sample for each device that has any reading."""
        samples = {device.id: self._sample(device) for device in self._devices}
        return {i: sample for i, sample in samples.items() if sample != GpuTelemetrySample()}

    def _sample(self, device: Any) -> GpuTelemetrySample:
        # NVML's figure would count JAX's preallocated pool as used.
        memory = device.memory_stats() or {}
        limit, used = memory.get("bytes_limit"), memory.get("bytes_in_use")
        fields = {"memory_usage": min(used / limit, 1.0) if limit and used is not None else None}
        if (handle := self._handles.get(device.local_hardware_id)) is not None:
            nvml = self._nvml
            with contextlib.suppress(nvml.NVMLError):
                fields["utilization"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
            with contextlib.suppress(nvml.NVMLError):
                celsius = nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU)
                fields["temperature_celsius"] = celsius
        return GpuTelemetrySample(**fields)


def _visible_gpus(nvml: Any) -> list[Any]:
    """NVML's handle for each of CUDA's device numbers; `None` where it cannot be known.

    NVML ignores `CUDA_VISIBLE_DEVICES` and counts in PCI order. CUDA counts the fastest first.
    """
    handles = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
    alike = len(set(map(nvml.nvmlDeviceGetName, handles))) == 1
    same_order = alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    every = ",".join(map(str, range(len(handles))))

    def find(entry: str) -> Any:
        if entry.isdigit():
            return handles[int(entry)] if same_order and int(entry) < len(handles) else None
        named = [h for h in handles if entry and nvml.nvmlDeviceGetUUID(h).startswith(entry)]
        return named[0] if len(named) == 1 else None

    return [find(e.strip()) for e in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")]


class BusyMeter:
    """The share of time in which this process computed, or would have but for other processes."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._last = self._reading()

    def restart(self) -> None:
        """Makes the next reading cover the time from now."""
        self._last = self._reading()

    def read(self) -> float | None:
        """Since the last call; `None` if that is too short a time for the kernel's counters."""
        last, now = self._last, self._reading()
        seconds, own, idle = (new - old for new, old in zip(now, last, strict=True))
        if seconds < 0.2:
            return None
        self._last, own, idle = now, own / seconds, idle / seconds
        # Others that fill the rest of the cores stretch our own work by as much again.
        crowding = 1 - idle / (1 - own) if own < 1 else 0
        return min(own * (1 + max(crowding, 0)), 1.0)

    def _reading(self) -> tuple[float, float, float]:
        times = psutil.cpu_times(percpu=True)
        allowed = getattr(os, "sched_getaffinity", lambda _: range(len(times)))(0)
        idle = [times[core].idle for core in allowed if core < len(times)] or [0.0]
        return self._clock(), time.process_time() / len(idle), sum(idle) / len(idle)
