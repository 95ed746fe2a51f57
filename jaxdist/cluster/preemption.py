"""SIGTERM, as a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

PREEMPTED_STATUS = 128 + signal.SIGTERM
"""The exit status of a process that saved and stopped."""


class Preempted(RuntimeError):
    """A process got SIGTERM, and all have saved `step`. Run the same program again to go on."""

    def __init__(self, step: int, path: str) -> None:
        super().__init__(step, path)
        self.step, self.path = step, path

    def __str__(self) -> str:
        return f"Preempted at step {self.step}, which is saved in {self.path}."


@contextlib.contextmanager
def on_sigterm(note: Callable[[], None]) -> Iterator[None]:
    """While it lasts, SIGTERM only calls `note`. Python allows that in the main thread alone."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process, before = os.getpid(), signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def handle(*_: object) -> None:
        if os.getpid() == process:
            note()
        else:  # a forked child, such as a data loader's worker, ends as it would have
            signal.signal(signal.SIGTERM, before)
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
