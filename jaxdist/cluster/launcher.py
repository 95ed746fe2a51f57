"""Runs a job's processes on this machine, and starts them again after a failure or a resize."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxdist.cluster.channel import BYSTANDER_STATUS, in_background
from jaxdist.cluster.preemption import PREEMPTED_STATUS

REQUESTS = "JAXDIST_SIZE_REQUEST"
"""Names the file in which a job asks its launcher for another size."""
RESIZED_AT = "JAXDIST_RESIZED_AT"
"""The Unix time of the last change of size, if there was one."""

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_STOPPING = _PASSED_ON[:3]
_STRAGGLER_SECONDS = 3.0  # for the others to leave by themselves after a failure
_USAGE_STATUS = 2  # bad arguments, which a restart would not mend
# Leads the job's process group, and ends all of it when its pipe closes, as it does if we die.
_REAPER = ["sh", "-c", "trap '' TERM INT HUP; read _; kill -KILL 0"]


@dataclasses.dataclass
class Launcher:
    """`command` as `processes` processes.

    Args:
        devices: for each process: so many GPUs, or without GPUs simulated devices.
        min_processes: after a failure, start with one process fewer, down to this many.
        grace_seconds: how long processes get to save and leave after a signal.
    """

    command: Sequence[str]
    processes: int
    devices: int | None = None
    max_restarts: int = 3
    min_processes: int | None = None
    grace_seconds: float = 600.0

    def __post_init__(self) -> None:
        if (self.min_processes or 0) > self.processes:
            raise ValueError(
                f"--min-processes {self.min_processes} is above -n {self.processes}: lower it."
            )
        if problem := self._lacks_gpus(self.processes):
            raise ValueError(problem)
        self._signals: list[int] = []
        self._stopping = False
        self._resized: dict[str, str] = {}
        self._printing = threading.Lock()

    def run(self) -> int:
        """Returns 0 once the job has finished, and else the exit status of the first cause."""
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: self._signals.append(number))
        restarts, size = 0, self.processes
        with tempfile.TemporaryDirectory(prefix="jaxdist-") as folder:
            request = Path(folder) / "size"
            while True:
                with self._started(size, request) as workers:
                    finished, wanted = self._supervise(workers, request)
                ends = finished | {r: -signal.SIGKILL for r in range(size) if r not in finished}
                rank, code = first_cause(ends)
                status = 128 - code if code < 0 else code
                if self._stopping or not (code or wanted):
                    return status
                if wanted and code in (0, PREEMPTED_STATUS):  # a script may catch jd.Preempted
                    self._say(f"resizing from {size} to {wanted} processes")
                else:
                    how = _described(code) if rank in finished else "it hung, and was killed here"
                    self._say(f"process {rank} failed first: {how}")
                    if restarts == self.max_restarts or status == _USAGE_STATUS:
                        return status
                    restarts += 1
                    wanted = wanted or max(size - 1, min(self.min_processes or size, size))
                    self._say(f"restart {restarts} of {self.max_restarts}, as {wanted} processes")
                if wanted != size:
                    size, self._resized = wanted, {RESIZED_AT: str(time.time())}

    @contextlib.contextmanager
    def _started(self, size: int, request: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        shared = {"PYTHONUNBUFFERED": "1", **os.environ, **self._resized} | {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "JAXDIST_PORT": port,
            REQUESTS: str(request),
        }
        workers, copiers = [], []
        with subprocess.Popen(_REAPER, stdin=subprocess.PIPE, process_group=0) as reaper:
            for rank in range(size):
                worker = subprocess.Popen(
                    self.command,
                    env=shared | self._own_variables(rank, size),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    process_group=reaper.pid,
                )
                workers.append(worker)
                for source, target in ((worker.stdout, sys.stdout), (worker.stderr, sys.stderr)):
                    copiers.append(in_background(self._copy, source, target.buffer, rank))
            yield workers
        for worker in workers:
            worker.wait()
        for copier in copiers:
            copier.join(_STRAGGLER_SECONDS)

    def _lacks_gpus(self, size: int) -> str | None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        on_cpu = visible in ("", "-1") or os.environ.get("JAX_PLATFORMS") == "cpu"
        if on_cpu or size * (self.devices or 1) <= len(visible.split(",")):
            return None
        return f"{size} processes need more GPUs than CUDA_VISIBLE_DEVICES={visible} has."

    def _own_variables(self, rank: int, size: int) -> dict[str, str]:
        count = self.devices or 1
        every = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(size * count))))
        gpus = every.split(",")[rank * count : (rank + 1) * count]
        return {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(count))),
            **({"JAX_NUM_CPU_DEVICES": str(count)} if self.devices else {}),
        }

    def _supervise(
        self, workers: list[subprocess.Popen[bytes]], request: Path
    ) -> tuple[dict[int, int], int | None]:
        """The return codes of those that ended, in that order, and the size that was asked."""
        ends: dict[int, int] = {}
        deadline, wanted = float("inf"), None
        while len(ends) < len(workers) and time.monotonic() < deadline:
            time.sleep(0.01)
            sending = [self._signals.pop(0) for _ in range(len(self._signals))]
            self._stopping |= any(number in _STOPPING for number in sending)
            if request.exists():
                asked = int(request.read_text())
                request.unlink()
                if problem := self._lacks_gpus(asked):
                    self._say(f"not resizing: {problem}")
                else:
                    wanted, sending = asked, [*sending, signal.SIGTERM]
            for number in sending:
                for worker in workers:
                    worker.send_signal(number)
                if number in _STOPPING:
                    deadline = min(deadline, time.monotonic() + self.grace_seconds)
            for rank, worker in enumerate(workers):
                if rank not in ends and (code := worker.poll()) is not None:
                    ends[rank] = code
                    if code:
                        saved = code == PREEMPTED_STATUS
                        patience = self.grace_seconds if saved else _STRAGGLER_SECONDS
                        deadline = min(deadline, time.monotonic() + patience)
        return ends, wanted

    def _copy(self, source: IO[bytes], target: Any, rank: int) -> None:
        with source:
            for line in source:
                with self._printing, contextlib.suppress(OSError):  # a closed pipe stops no job
                    target.write(b"[%d] %s\n" % (rank, line.removesuffix(b"\n")))
                    target.flush()

    def _say(self, text: str) -> None:
        with self._printing:
            print(f"jaxdist launch: {text}", file=sys.stderr, flush=True)


def first_cause(ends: dict[int, int]) -> tuple[int, int]:
    """The rank and return code that explain the others, of codes in the order of their ends."""
    # JAX aborts a process whose coordinator is gone.
    consequences = (BYSTANDER_STATUS, -signal.SIGABRT)
    return min(ends.items(), key=lambda end: (end[1] == 0, end[1] in consequences))


def _described(code: int) -> str:
    return f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"status {code}"
