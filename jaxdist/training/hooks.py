"""Functions that `fit` calls after each step. One with a `close(trainer)` gets that at the end."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdist.checkpoint.history import Row
from jaxdist.settings import Count, LocalFolder, validate
from jaxdist.training.journal import StepResult
from jaxdist.values import whole_number

Hook = Callable[[Any, StepResult], object]


def every(steps: int, function: Hook) -> Hook:
    """A hook that calls `function(trainer, result)` at every `steps`-th step, on every process."""
    whole_number(f"jd.every(steps={steps!r})", steps)
    if not callable(function):
        raise ValueError(f"jd.every(function={function!r}): pass a function of (trainer, result).")
    return lambda trainer, result: None if result.step % steps else function(trainer, result)


class OnRow:
    """A hook that hands each row of history to a function, from process 0, without waiting."""

    def __init__(self, function: Callable[[Row], object]) -> None:
        self._function = function
        self._done: int | None = None

    def __call__(self, trainer: Any, result: StepResult) -> None:
        if self._done is None:
            self._done = result.step - 1
        self._hand_over(trainer.history, held_back=1)  # the last row may yet get its validation

    def close(self, trainer: Any) -> None:
        """Called when `fit` ends."""
        self._hand_over(trainer.history, held_back=0)
        self._done = None

    def _hand_over(self, rows: Sequence[Row], held_back: int) -> None:
        if self._done is None or jax.process_index() or not rows:
            return
        first = max(len(rows) - (rows[-1]["step"] - self._done), 0)
        for row in rows[first : len(rows) - held_back]:
            if row["step"] > self._done:
                self._function(row)
                self._done = row["step"]


def log_to(function: Callable[[dict[str, float], int], object]) -> OnRow:
    """A hook that calls `function(values, step)` for each step, from process 0, a few steps late.

    `values` is the row of history made flat, with names such as `loss` and `validation/loss`.
    """
    if not callable(function):
        raise ValueError(f"jd.log_to({function!r}): pass a function of (values, step).")
    return OnRow(lambda row: function(_flat(row), row["step"]))


class TensorBoard(OnRow):
    """A hook that writes every number of the history as TensorBoard scalars in `folder`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError as error:
            raise ImportError("jd.TensorBoard needs `pip install tensorboardX`.") from error
        super().__init__(self._write)
        self._open = functools.partial(SummaryWriter, validate("folder", folder, LocalFolder))
        self._writer: Any = None

    def close(self, trainer: Any) -> None:
        super().close(trainer)
        if self._writer:
            self._writer.close()
            self._writer = None

    def _write(self, row: Row) -> None:
        # Steps that a crash undid are hidden once they are written again.
        self._writer = self._writer or self._open(purge_step=row["step"], flush_secs=10)
        for name, value in _flat(row).items():
            self._writer.add_scalar(name, value, row["step"])


class Trace:
    """A hook that records steps `first` to `last` with `jax.profiler`, in `folder`."""

    def __init__(self, folder: str | os.PathLike[str], first: int, last: int) -> None:
        self._folder = validate("folder", folder, LocalFolder)
        self._first, self._last = validate("first", first, Count), validate("last", last, Count)
        if not 2 <= first <= last:
            raise ValueError(
                f"first={first}, last={last}: trace from step 2 on, as step 1 compiles."
            )
        self._tracing = False

    def __call__(self, trainer: Any, result: StepResult) -> None:
        if result.step >= self._last:
            self.close(trainer)
        elif result.step >= self._first - 1 and not self._tracing:
            jax.block_until_ready(trainer.state)
            jax.profiler.start_trace(self._folder)
            self._tracing = True

    def close(self, trainer: Any) -> None:
        """Called when `fit` ends."""
        if self._tracing:
            self._tracing = False
            jax.block_until_ready(trainer.state)
            jax.profiler.stop_trace()


def _flat(row: Row, prefix: str = "") -> dict[str, float]:
    values: dict[str, float] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            values |= _flat(value, f"{prefix}{name}/")
        elif value is not None and prefix + name != "step":
            values[prefix + name] = float(value)
    return values
