"""Where the host's time went in recent steps. It reads clocks, and never waits for a device."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from jaxdist.cluster.compiling import compile_clock

Activity = Literal["devices", "input", "host", "save", "aside"]
"""`host` is hooks and bookkeeping. `aside` is not training: evaluation, measuring, a pause."""

_WINDOW, _LEAST_WINDOW = 50, 10
_TREND = 0.05


class Pace(NamedTuple):
    """Seconds per step."""

    step: float
    input: float
    save: float
    idle_for_input: float
    """The input time of steps that found the devices idle."""
    idle_for_host: float
    examples: float


class Timeline:
    """Charges every moment to one activity, and closes an account at each launch."""

    def __init__(self, clock: Callable[[], float], unsettled_steps: int) -> None:
        """The waits of a step that compiled show up to `unsettled_steps` later."""
        self._clock, self._unsettled = clock, unsettled_steps
        self._activity: Activity = "aside"
        self._since, self._compiled = clock(), compile_clock.seconds
        self._open = dict.fromkeys(("devices", "input", "host", "save", "aside"), 0.0)
        self._skip = unsettled_steps + 1
        self._steps: collections.deque[Pace] = collections.deque(maxlen=2 * _WINDOW)

    def switch(self, activity: Activity) -> Activity:
        """Begins an activity, and returns the one before."""
        now, before = self._clock(), self._activity
        self._open[before] += now - self._since
        self._since, self._activity = now, activity
        if self._compiled != compile_clock.seconds and before != "aside":
            self._skip = self._unsettled + 1
        self._compiled = compile_clock.seconds
        return before

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """An activity, and then the one before it again."""
        before = self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

    def launched(self, examples: int, found_idle: bool) -> None:
        """Closes a step's account."""
        self.switch(self._activity)
        spent, self._open = self._open, dict.fromkeys(self._open, 0.0)
        if self._skip:
            self._skip -= 1
            return
        total, waited = sum(spent.values()) - spent["aside"], spent["input"]
        idle = (waited, spent["host"]) if found_idle else (0.0, 0.0)
        self._steps.append(Pace(total, waited, spent["save"], *idle, examples))

    def forget(self) -> None:
        """Drops the steps so far, which no longer describe the run."""
        self._steps.clear()

    @property
    def has_steps(self) -> bool:
        """Whether any step counts yet."""
        return bool(self._steps)

    def pace(self) -> Pace | None:
        """The mean over the last window."""
        return _mean(list(self._steps)[-_WINDOW:]) if self._steps else None

    def trend(self) -> Literal["improving", "stable", "degrading"] | None:
        """How throughput changed between the last two windows."""
        steps, half = list(self._steps), len(self._steps) // 2
        if half < _LEAST_WINDOW:
            return None
        old, new = _mean(steps[-2 * half : -half]), _mean(steps[-half:])
        if not (old.step and new.step):
            return None
        change = ((new.examples or 1) / new.step) / ((old.examples or 1) / old.step) - 1
        return "stable" if abs(change) <= _TREND else "improving" if change > 0 else "degrading"


def _mean(steps: list[Pace]) -> Pace:
    """Without the longest wait for input, which may be a pause between a notebook's cells."""
    if len(steps) > 2:
        steps.remove(max(steps, key=lambda step: step.input))
    return Pace(*(sum(column) / len(steps) for column in zip(*steps, strict=True)))
