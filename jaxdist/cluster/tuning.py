"""Process settings that make collectives between CPU hosts fast. None is needed for correctness."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import sys

import jax

# From glibc's malloc.h.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = 1, -1, -3, -8
_HEAP_BLOCK_BYTES = 256 << 20


def tune_cpu_process() -> None:
    """Call before JAX starts its threads, which inherit these settings."""
    if sys.platform != "linux" or not _runs_on_cpu():
        return
    if has_one_core():
        # XLA sizes its pools by the cores. With one thread, no transfer can overlap computing.
        os.environ.setdefault("PJRT_NPROC", "2")
    # Gloo's socket thread wakes, preempts the thread that holds its lock, and spins on that lock
    # until the next scheduler tick: 4 ms a collective. Batch threads do not preempt on waking.
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # XLA allocates a program's temporaries anew at each step. glibc hands blocks over 32 MB back to
    # the kernel, and every page then faults again. Keep them in the heap, up to a size at which the
    # two or three holes that they leave there would matter.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _HEAP_BLOCK_BYTES):
            mallopt(_M_TRIM_THRESHOLD, 4 * _HEAP_BLOCK_BYTES)
            mallopt(_M_ARENA_MAX, 1)  # only the main arena holds blocks of that size
            mallopt(_M_MXFAST, 0)  # or slivers beside a freed block keep it from being reused


def has_one_core() -> bool:
    """Whether all of this process's threads are known to take turns."""
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) == 1


def _runs_on_cpu() -> bool:
    """Tells without starting a backend, which would be too early."""
    if platforms := jax.config.values["jax_platforms"]:
        return platforms == "cpu"
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return not plugins and importlib.util.find_spec("libtpu") is None
