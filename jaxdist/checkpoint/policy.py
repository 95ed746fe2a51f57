"""When to save: pure functions of measurements."""

import dataclasses
import math

from jaxdist.settings import Count, NonNegative, Positive, Settings

_PRIOR_SECONDS = 4 * 3600.0  # the time to a failure that is assumed before any was seen
_UNSTABLE_FACTOR = 16  # how much likelier a failure is taken to be while telemetry is unstable


def mean_time_to_failure(seconds: float, failures: int) -> float:
    """The estimate after running for `seconds` with so many `failures`."""
    return (_PRIOR_SECONDS + seconds) / (1 + failures)


def cheapest_interval(save_cost: float, time_to_failure: float) -> float:
    """The seconds between saves that lose the least time to saving and to redone work.

    It is Young's `sqrt(2 * save_cost * time_to_failure)` with Daly's correction for costly saves
    (Future Generation Computer Systems 22, 2006).
    """
    ratio = save_cost / (2 * time_to_failure)
    if ratio >= 1:
        return time_to_failure
    young = math.sqrt(2 * save_cost * time_to_failure)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_cost


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavePolicy(Settings):
    """The reasons to save, besides a preemption."""

    save_steps: Count | None = 1000
    save_seconds: Positive | None = None
    adaptive_saves: bool = False
    min_gap_seconds: NonNegative = 30.0

    def due_at_step(self, step: int, last_saved: int) -> bool:
        """Whether a multiple of `save_steps` has been reached since the last save."""
        every = self.save_steps
        return every is not None and step // every > last_saved // every

    def due_by_clock(
        self, elapsed: float, save_cost: float, time_to_failure: float, unstable: bool
    ) -> str | None:
        """The reason to save, `elapsed` seconds after the last save, if there is one."""
        if self.save_seconds and elapsed >= self.save_seconds:
            return "time"
        if not self.adaptive_saves or elapsed < self.min_gap_seconds:
            return None
        if elapsed >= cheapest_interval(save_cost, time_to_failure):
            return "adaptive"
        sooner = cheapest_interval(save_cost, time_to_failure / _UNSTABLE_FACTOR)
        return "unstable" if unstable and elapsed >= sooner else None
