"""Results of steps, read from the devices a few steps late, and the history made of them."""

import collections
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxdist.cluster.job import this_job
from jaxdist.collectives.meter import Meter
from jaxdist.monitor.monitor import Monitor
from jaxdist.monitor.stats import Totals
from jaxdist.training.info import Info
from jaxdist.tuning.plan import STEPS_AHEAD
from jaxdist.values import Value, check_keys

logger = logging.getLogger("jaxdist")

_MOST_FAILURES = 20  # above the 15 halvings that fp16's loss scale may need at the start
_RESULT_FIELDS = ("step", "loss", "metrics", "learning_rate", "grad_norm", "loss_scale", "skipped")


class NonFiniteError(FloatingPointError, ValueError):
    """Step after step was skipped because something in it was not finite."""


class StepResult(Value):
    """What a step did. Reading any field but `step` waits for the devices."""

    def __init__(self, step: int, wait: Callable[[], None]) -> None:
        self.step = step
        self._wait = wait
        self._row: dict[str, Any] = {}

    def _get(self, name: str, default: Any = None) -> Any:
        if not self._row:
            self._wait()
        return self._row.get(name, default)

    @property
    def loss(self) -> float:
        """The mean loss before the update."""
        return self._get("loss")

    @property
    def metrics(self) -> dict[str, float]:
        """The means of the loss's metrics."""
        return dict(self._get("metrics"))

    @property
    def learning_rate(self) -> float | None:
        """The rate used; `None` for a ready optimizer, which hides it."""
        return self._get("learning_rate")

    @property
    def grad_norm(self) -> float:
        """The gradient's norm before clipping; where replicas keep theirs apart, the mean norm."""
        return self._get("grad_norm")

    @property
    def loss_scale(self) -> float | None:
        """The loss scale used under `fp16`."""
        return self._get("loss_scale")

    @property
    def skipped(self) -> bool:
        """Whether the update was left out: something was not finite, or nothing had weight."""
        return self._get("skipped", False)

    def to_dict(self) -> dict[str, Any]:
        return {"type": "StepResult", **{name: getattr(self, name) for name in _RESULT_FIELDS}}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        check_keys("StepResult field", data, ["type", *_RESULT_FIELDS])
        result = cls(data["step"], lambda: None)
        result._row = dict(data)
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepResult) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return self.step

    def __repr__(self) -> str:
        return f"StepResult(step={self.step}, loss={self.loss:.6g}, metrics={self.metrics})"


class Journal:
    """Turns each step's `Info` into a row of history, and keeps the totals."""

    def __init__(self, suspects: Sequence[str], monitor: Monitor) -> None:
        """`suspects` names what each value of a step's `first_bad` stands for."""
        self.rows: list[dict[str, Any]] = []
        self.steps_ahead = STEPS_AHEAD
        self._suspects, self._monitor, self._clock = suspects, monitor, monitor.clock
        self._pending: collections.deque[Any] = collections.deque()
        self._watchdog = this_job().watchdog
        self._since: float | None = None
        self._failures: Any = 0
        self._culprit = ""

    @property
    def totals(self) -> Totals:
        """Of the steps that have been recorded."""
        return self._monitor.totals

    def is_idle(self) -> bool:
        """Whether the devices have finished all that was launched. It does not wait."""
        return not self._pending or self._pending[-1][2].rows.is_ready()

    def resume(self, rows: list[dict[str, Any]], totals: Totals) -> None:
        """Replaces all that is known with a checkpoint's."""
        self._pending.clear()
        self.rows, self._monitor.totals, self._since, self._failures = rows, totals, None, 0

    def start_clock(self) -> None:
        """Counts time from now on, unless it is being counted."""
        if self._since is None:
            self._since = self._clock()

    def stop_clock(self) -> None:
        """Waits for all steps, and counts no time until the next."""
        self.catch_up()
        self._since = None

    def add(self, step: int, examples: int, info: Info, sent: list[jax.Array]) -> StepResult:
        """Takes a step that was just launched, and waits for the one a few before it."""
        result = StepResult(step, functools.partial(self.catch_up, step))
        self._pending.append((result, examples, info, sent))
        self.catch_up(step - self.steps_ahead)
        return result

    def catch_up(self, step: float = math.inf) -> None:
        """Waits for the steps up to `step`, and records them."""
        while self._pending and self._pending[0][0].step <= step:
            result, examples, info, sent = self._pending[0]
            with self._watchdog.waiting(), self._monitor.timeline.doing("devices"):
                reading, counts = info.read(), list(map(Meter.read, sent))
            self._pending.popleft()
            self._record(result, examples, reading, [reading.sent, *counts])

    def add_bytes(self, sent: list[jax.Array]) -> None:
        """Counts a synchronisation that followed the last step."""
        self.catch_up()
        self._count(list(map(Meter.read, sent)))
        if sent and self.rows:
            self.rows[-1].update(seconds=self.totals.seconds, wire_bytes=self.totals.wire_bytes)

    def failure(self) -> str | None:
        """What went wrong, once a replica has failed too many steps in a row."""
        if np.max(self._failures) < _MOST_FAILURES:
            return None
        self._failures = 0
        return (
            f"{_MOST_FAILURES} steps in a row were skipped, up to step {self.totals.steps}: "
            f"{self._culprit} was not finite."
        )

    def _count(self, counts: Sequence[Any]) -> None:
        for count in counts:
            self._monitor.count(*count)
        if self._since is not None:
            now = self._clock()
            self.totals.seconds += now - self._since
            self._since = now

    def _record(
        self, result: StepResult, examples: int, reading: Any, counts: Sequence[Any]
    ) -> None:
        fields, totals = dict(reading.fields), self.totals
        weights, first_bad = fields.pop("weight"), fields.pop("first_bad")
        failed = first_bad >= 0
        skipped = bool(failed.any() or not weights.any())
        self._failures = (self._failures + 1) * failed
        if failed.any():
            self._culprit = self._suspects[int(first_bad[failed][0])]
            if self._failures.max() == 1 and "loss_scale" not in fields:
                logger.warning("Skipped step %d: %s is not finite.", result.step, self._culprit)

        def mean(values: np.ndarray) -> float:
            pairs = [(v, w) for v, w in zip(values.tolist(), weights.tolist(), strict=True) if w]
            return sum(v * w for v, w in pairs) / sum(w for _, w in pairs) if pairs else math.nan

        self._count(counts)
        totals.steps, totals.examples = result.step, totals.examples + examples
        totals.skipped += skipped
        result._row = {
            "step": result.step,
            "seconds": totals.seconds,
            "wire_bytes": totals.wire_bytes,
            **{name: mean(values) for name, values in fields.items()},
            "metrics": {name: mean(values) for name, values in reading.metrics.items()},
            **({"skipped": True} if skipped else {}),
        }
        self.rows.append(result._row)
