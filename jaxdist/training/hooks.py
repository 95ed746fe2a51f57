"""Functions that `fit` calls after each step."""

import numbers
from collections.abc import Callable
from typing import Any

from jaxdist.training.journal import StepResult

Hook = Callable[[Any, StepResult], object]


def every(steps: int, function: Hook) -> Hook:
    """A hook that calls `function(trainer, result)` at every `steps`-th step, on every process."""
    if isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or steps < 1:
        raise ValueError(f"jd.every(steps={steps!r}): pass a whole number of at least 1.")
    if not callable(function):
        raise ValueError(f"jd.every(function={function!r}): pass a function of (trainer, result).")
    return lambda trainer, result: None if result.step % steps else function(trainer, result)
