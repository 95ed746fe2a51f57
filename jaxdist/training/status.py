"""Keeps `monitor.json` and `report.html` in a run's folder. Process 0 writes them."""

import collections
import contextlib
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxdist.checkpoint.files import replace_file
from jaxdist.cluster.job import this_job
from jaxdist.cluster.preemption import Preempted
from jaxdist.dashboard import page
from jaxdist.dashboard.records import FAILURES, STATUS, read_json
from jaxdist.training.run import Run

logger = logging.getLogger("jaxdist")

_UPDATE_SECONDS = 10.0
_REMEMBERED = 360


class StatusFile:
    """What the dashboard shows beyond the history."""

    def __init__(self, folder: Path, run: Run) -> None:
        self._folder, self._run, self._due = folder, run, 0.0
        self._failures: list[dict[str, Any]] = []
        self._telemetry: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """A stretch of training, whose end is recorded whatever it is."""
        run, channel, first = self._run, this_job().channel, self._run.progress.step
        self._failures = read_json(self._folder / FAILURES, list)
        run.monitor.failed_nodes = tuple(sorted({n for f in self._failures for n in f["nodes"]}))
        channel.last_words, state = self._record_failure, "finished"
        try:
            yield
        except (Preempted, KeyboardInterrupt) as stop:
            state = "preempted" if isinstance(stop, Preempted) else "interrupted"
            raise
        except BaseException as error:
            state = "failed"
            if channel.size == 1:
                with contextlib.suppress(OSError):
                    self._record_failure(f"{type(error).__name__}: {error!s:.500}", [])
            raise
        finally:
            if state != "failed":  # else the job's other processes may be about to say why
                channel.last_words = None
            # A full disk is the checkpoints' to report.
            with contextlib.suppress(OSError), this_job().watchdog.waiting(on_storage=True):
                if jax.process_index() == 0:
                    self._conclude(state, trained=run.progress.step != first)

    def update_now_and_then(self) -> None:
        """It never waits for the devices."""
        if time.monotonic() >= self._due:
            self._write("running")

    def _write(self, state: str) -> None:
        if jax.process_index():
            return
        self._due, monitor = time.monotonic() + _UPDATE_SECONDS, self._run.monitor
        stats = monitor.stats()
        if stats.gpu_utilization or stats.memory_usage:
            means = [
                sum(x.values()) / len(x) if x else None
                for x in (stats.gpu_utilization, stats.memory_usage)
            ]
            self._telemetry.append([stats.total_steps, *means])
        content = {
            "state": state,
            "updated": time.time(),
            "process": [socket.gethostname(), os.getpid()],
            "mesh": list(monitor.mesh.devices.shape),
            "device_kind": monitor.mesh.devices.flat[0].device_kind,
            "length": self._run.progress.length,
            "stats": stats.to_dict(),
            "patterns": monitor.patterns().to_dict(),
            "link": list(monitor.link_history),
            "telemetry": list(self._telemetry),
            "temperatures": monitor.telemetry.latest("temperature_celsius"),
        }
        replace_file(self._folder / STATUS, json.dumps(content).encode())

    def _conclude(self, state: str, *, trained: bool) -> None:
        """Without steps of its own, a job only completes what a killed one left."""
        earlier = {} if trained else read_json(self._folder / STATUS, dict)
        if not earlier:
            self._write(state)
        elif earlier.get("state") != state:
            replace_file(self._folder / STATUS, json.dumps(earlier | {"state": state}).encode())
        current = earlier.get("state") == state and (self._folder / page.FILE_NAME).exists()
        if state == "finished" and not current:
            try:
                page.write_report(self._folder, self._run.journal.rows)
            except ImportError as error:
                logger.warning("No report.html was written: %s", error)

    def _record_failure(self, cause: str, processes: list[int]) -> None:
        mesh = self._run.mesh.devices
        nodes = [
            n for n, node in enumerate(mesh) if any(d.process_index in processes for d in node)
        ]
        failure = {
            "step": self._run.progress.step,
            "time": time.time(),
            "cause": cause,
            "nodes": nodes,
        }
        replace_file(self._folder / FAILURES, json.dumps([*self._failures[-99:], failure]).encode())
