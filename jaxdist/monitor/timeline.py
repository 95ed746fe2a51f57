"""Where the host's time went in recent steps. It reads clocks, and never waits for a device."""

import collections
import contextlib
import heapq
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, get_args

from jaxdist.cluster.compiling import compile_clock

Activity = Literal["devices", "input", "caller", "host", "save", "aside"]
"""`caller` is the time between calls of `step`, and counts as input. `host` is hooks and
bookkeeping. `aside` is not training: evaluation, measuring, the time between calls of `fit`."""

_WINDOW, _LEAST_WINDOW, _MOST_WINDOW = 50, 10, 1000
_TREND, _PAUSE = 0.05, 3


class Pace(NamedTuple):
    """Seconds per step."""

    step: float
    input: float
    save: float
    idle_for_input: float
    """The input time of steps that found the devices idle."""
    idle_for_host: float
    examples: float
    caller: float


class Timeline:
    """Charges every moment to one activity, and closes an account at each launch."""

    def __init__(self, clock: Callable[[], float], unsettled_steps: int) -> None:
        """The waits of a step that compiled show up to `unsettled_steps` later."""
        self._clock, self._unsettled = clock, unsettled_steps
        self._activity: Activity = "aside"
        self._since, self._compiled = clock(), compile_clock.seconds
        self._open = dict.fromkeys(get_args(Activity), 0.0)
        self._skip = unsettled_steps + 1
        self._steps: collections.deque[Pace] = collections.deque(maxlen=2 * _MOST_WINDOW)
        self._outdated = False
        self.round_steps = 1
        """Windows hold whole rounds of this length."""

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
        total, waited = sum(spent.values()) - spent["aside"], spent["input"] + spent["caller"]
        idle = (waited, spent["host"]) if found_idle else (0.0, 0.0)
        if self._outdated:
            self._steps.clear()
            self._outdated = False
        self._steps.append(Pace(total, waited, spent["save"], *idle, examples, spent["caller"]))

    def forget(self) -> None:
        """Drops the steps so far, which no longer describe the run, as soon as there are others."""
        self._outdated = True

    @property
    def has_steps(self) -> bool:
        """Whether any step counts yet."""
        return bool(self._steps)

    def pace(self) -> Pace | None:
        """The mean over the last window."""
        steps = self._recent()
        return _mean(steps[-self._window :]) if steps else None

    def trend(self) -> Literal["improving", "stable", "degrading"] | None:
        """How throughput changed between the last two windows."""
        steps = self._recent()
        if (half := len(steps) // 2 // self.round_steps * self.round_steps) < _LEAST_WINDOW:
            return None
        old, new = _mean(steps[-2 * half : -half]), _mean(steps[-half:])
        if not (old.step and new.step):
            return None
        change = ((new.examples or 1) / new.step) / ((old.examples or 1) / old.step) - 1
        return "stable" if abs(change) <= _TREND else "improving" if change > 0 else "degrading"

    @property
    def _window(self) -> int:
        return min(-(-_WINDOW // self.round_steps) * self.round_steps, _MOST_WINDOW)

    def _recent(self) -> list[Pace]:
        """Two windows, less a pause that did not recur, such as one between a notebook's cells."""
        steps = list(self._steps)[-2 * self._window - 1 :]
        longest = heapq.nlargest(2, steps, key=lambda step: step.caller)
        if len(steps) > 2 and longest[0].caller > _PAUSE * longest[1].caller:
            steps.remove(longest[0])
        return steps[-2 * self._window :]


def _mean(steps: list[Pace]) -> Pace:
    return Pace(*(sum(column) / len(steps) for column in zip(*steps, strict=True)))
