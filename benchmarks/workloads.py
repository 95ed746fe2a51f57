"""The models that jaxdist and PyTorch are timed on: their sizes, their batches, and the clock."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.network import report, sent_bytes

MLP_WIDTHS = (784, 2048, 2048, 1024, 10)
TRANSFORMER = {"vocab_size": 256, "context": 64, "width": 256, "layers": 4, "heads": 4}
ROWS_PER_HOST = {"mlp": 128, "transformer": 4}
LEARNING_RATE = 1e-5  # small, so that the one batch is not learnt and gradients stay ordinary


def batch(model: str, hosts: int) -> tuple[np.ndarray, np.ndarray]:
    """A global batch of inputs and class numbers."""
    random, rows = np.random.default_rng(0), ROWS_PER_HOST[model] * hosts
    if model == "mlp":
        inputs = random.standard_normal((rows, MLP_WIDTHS[0]), np.float32)
        return inputs, random.integers(MLP_WIDTHS[-1], size=rows, dtype=np.int32)
    shape = rows, TRANSFORMER["context"] + 1
    tokens = random.integers(TRANSFORMER["vocab_size"], size=shape, dtype=np.int32)
    return tokens[:, :-1], tokens[:, 1:]


def time_in_turn(steps: dict[str, Callable[[], float]], turns: int = 5, length: int = 6) -> None:
    """Reports each step's time with its loss read back: the median of `turns` means of `length`."""
    first = {}
    for name, step in steps.items():
        start = time.perf_counter()
        step()
        first[name] = time.perf_counter() - start
        for _ in range(length - 1):
            step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    sent: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(turns):
        for name, step in steps.items():
            step()  # brings the hosts together, and this contender into the caches
            start, before = time.perf_counter(), sent_bytes()
            for _ in range(length):
                step()
            times[name].append((time.perf_counter() - start) / length)
            sent[name].append((sent_bytes() - before) / length)
    for name in steps:
        milliseconds = 1e3 * statistics.median(times[name])
        report(name=name, ms=milliseconds, bytes=statistics.median(sent[name]), first=first[name])
