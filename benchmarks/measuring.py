"""Time and memory."""

import threading
import time
from collections.abc import Callable

import psutil


def seconds(function: Callable[[], object], count: int = 1) -> float:
    """The mean of `count` calls."""
    start = time.perf_counter()
    for _ in range(count):
        function()
    return (time.perf_counter() - start) / count


def peak_growth(function: Callable[[], object]) -> int:
    """The most bytes that this process grows by while `function` runs."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    function()
    done.set()
    return max(sizes) - sizes[0]
