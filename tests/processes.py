"""Starts real processes on loopback, from torchrun's variables."""

import contextlib
import os
import socket
import subprocess
import sys
import time

from benchmarks.network import ROOT, results_in


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, **variables):
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def started(size, *arguments):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "JAXDIST_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(running([sys.executable, *arguments], RANK=str(rank), **shared))
            for rank in range(size)
        ]


def reported(devices, *arguments):
    """Runs `tests.jobs` as two processes, which must succeed and report the same."""
    with started(2, "-m", "tests.jobs", devices, *arguments) as processes:
        outputs = [process.communicate(timeout=240) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    first, second = (results_in(output) for output, _ in outputs)
    assert first == second
    return first


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
