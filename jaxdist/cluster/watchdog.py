"""Ends a job in which a process waits too long for the others, and says for which."""

import contextlib
import math
import queue
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxdist.cluster.channel import Channel, in_background
from jaxdist.cluster.compiling import compile_clock

DEFAULT_TIMEOUT_MS = 600_000
_ROLL_CALL_SECONDS, _PING_SECONDS = 0.8, 0.4
_DEPARTED_SECONDS = 1.0  # for what a process sent before it left to arrive


class Status(NamedTuple):
    """A process's answer to a roll call."""

    waiting: bool
    on_storage: bool
    """It waits for files, which may take any time."""
    since_compile: float


def verdict(statuses: dict[int, Status], size: int, timeout: float) -> tuple[str, list[int]] | None:
    """Why the job must end after a wait of `timeout` seconds, and who is to blame; or `None`."""
    if silent := sorted(set(range(size)) - set(statuses)):
        return f"{_named(silent)} does not answer: it is frozen, or cut off", silent
    if any(status.since_compile < timeout for status in statuses.values()):
        return None
    if late := [rank for rank, status in statuses.items() if not status.waiting]:
        return f"{_named(late)} has not come to this step: it is stuck in its own code", late
    if any(status.on_storage for status in statuses.values()):
        return None
    return "all processes are waiting: the link has stalled, or a step needs more time", []


def _named(ranks: list[int]) -> str:
    return "process " + ", ".join(map(str, ranks[:20])) + (" and more" if ranks[20:] else "")


class Watchdog:
    """Times the main thread's waits. In a job of one process it never acts."""

    def __init__(self, channel: Channel) -> None:
        self.timeout = DEFAULT_TIMEOUT_MS / 1e3
        self._channel = channel
        self._wait: tuple[float, bool] | None = None
        """When the current wait began, and whether it is for files."""
        self.meetings = 0
        """Steps and agreements so far. All processes go through the same ones."""
        self._departure: tuple[float, int] = (math.inf, 0)
        channel.handlers |= {
            "status": self._status,
            "stuck": lambda source, timeout: in_background(self._call_roll, source, timeout),
            "bye": self._bye,
        }
        if channel.size > 1:
            in_background(self._watch)

    @contextlib.contextmanager
    def waiting(self, *, on_storage: bool = False) -> Iterator[None]:
        """Marks code that can block on another process."""
        outer, self._wait = self._wait, (time.monotonic(), on_storage)
        try:
            yield
        finally:
            self._wait = outer and (time.monotonic(), outer[1])

    def stepping(self, timeout: float) -> contextlib.AbstractContextManager[None]:
        """As `waiting`, for the launch of a step, whose `timeout` holds from now on."""
        self.timeout, self.meetings = timeout, self.meetings + 1
        return self.waiting()

    def depart(self) -> None:
        """Tells the others that this process has reached its end."""
        channel = self._channel
        for peer in range(1, channel.size) if channel.rank == 0 else [0]:
            channel.call(peer, "bye", self.meetings)

    def leave_if_cut_off(self) -> None:
        """After a peer has gone: only process 0 can pass on why, so its silence is the cause."""
        self._channel.call(0, "ask", "ping", "status", [])
        try:
            self._channel.receive(0, "ping", _PING_SECONDS)
        except queue.Empty:
            self._give_up("a collective failed", verdict({}, 1, self.timeout))

    def _bye(self, source: int, meetings: int) -> None:
        self._channel.departed.add(source)
        self._departure = min(self._departure, (meetings, source))

    def _status(self, source: int) -> Status:
        wait = self._wait
        return Status(wait is not None, bool(wait and wait[1]), compile_clock.idle_seconds())

    def _call_roll(self, source: int, timeout: float) -> None:
        answers = self._channel.ask_all("status", seconds=_ROLL_CALL_SECONDS)
        statuses = {rank: Status(*answer) for rank, answer in answers.items()}
        self._channel.call(
            source, "post", "verdict", verdict(statuses, self._channel.size, timeout)
        )

    def _watch(self) -> None:
        channel = self._channel
        while True:
            time.sleep(0.1)
            if (wait := self._wait) is None:
                continue
            waited, (meetings, departed) = time.monotonic() - wait[0], self._departure
            if meetings < self.meetings and waited > _DEPARTED_SECONDS:
                cause = f"process {departed} exited while the others went on."
                channel.abort(departed, cause, [departed])
            if min(waited, compile_clock.idle_seconds()) > self.timeout:
                found = self._ask_for_verdict()
                if found and self._wait == wait:
                    limit = f"communication_timeout_ms={self.timeout * 1e3:.0f}"
                    self._give_up(f"process {channel.rank} waited longer than {limit}", found)

    def _give_up(self, event: str, found: Any) -> None:
        self._channel.abort(self._channel.rank, f"{event}; {found[0]}.", found[1])

    def _ask_for_verdict(self) -> Any:
        self._channel.call(0, "stuck", self.timeout)
        try:
            return self._channel.receive(0, "verdict", _ROLL_CALL_SECONDS + 0.5)
        except queue.Empty:
            return verdict({}, 1, self.timeout)
