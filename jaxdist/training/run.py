"""The holder of a run's state: it launches steps, and knows nothing of data or folders."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdist.cluster.job import this_job
from jaxdist.monitor.monitor import Monitor
from jaxdist.optim.scheduled import Knobs
from jaxdist.optim.schedules import Schedule
from jaxdist.training.engine import Engine
from jaxdist.training.feed import Loaded, Position
from jaxdist.training.journal import Journal, NonFiniteError, StepResult
from jaxdist.training.objective import Inputs
from jaxdist.training.progress import Progress
from jaxdist.training.step import State
from jaxdist.training.weights import to_devices
from jaxdist.trees import PyTree, named_leaves


class Run:
    """The state on the devices, and the host's record of it."""

    def __init__(
        self,
        engine: Engine,
        monitor: Monitor,
        schedule: Schedule,
        state: State,
        frozen: PyTree,
        timeout_ms: int,
    ) -> None:
        self._watchdog, self._timeout = this_job().watchdog, timeout_ms / 1e3
        self._watchdog.timeout = self._timeout
        self.engine, self.schedule = engine, schedule
        self.monitor, self.mesh = monitor, monitor.mesh
        self.state, self.frozen = state, frozen
        self.progress = Progress()
        self.changes = 0
        """Grows whenever there is something new to save."""
        self.journal = Journal(
            [f"the gradient of {path or 'params'!r}" for path, _ in named_leaves(state.params)]
            + [f"model_state {path!r}" for path, _ in named_leaves(state.model_state)]
            + ["the loss", "the gradient's norm"],
            monitor,
        )
        self._knobs: tuple[Any, Knobs] | None = None

    def step(self, loaded: Loaded, position: Position | None = None) -> StepResult:
        """Launches one step; `position` is the data's after it. Call it in `uninterrupted`."""
        number = self.progress.step + 1
        self.journal.start_clock()
        with self._watchdog.stepping(self._timeout):
            self.state, info, sent = self.engine.step(
                self.state, self.frozen, loaded.batch, self.current_knobs(), number
            )
        self.progress.step, self.progress.position = number, position or self.progress.position
        self.changes += 1
        return self.journal.add(number, loaded.examples, info, sent)

    def settle(self) -> None:
        """Waits until the devices are idle."""
        self.journal.catch_up()
        with self._watchdog.waiting():
            jax.block_until_ready(self.state)

    def inputs(self) -> Inputs:
        """What the loss is given in evaluation."""
        return Inputs(self.state.params, self.state.model_state, self.frozen, None)

    def flush(self) -> bool:
        """Synchronises replicas that are apart, and says whether any were."""
        with uninterrupted(), self._watchdog.waiting():
            self.state, sent = self.engine.flush(self.state)
            self.journal.add_bytes(sent)
            self.changes += bool(sent)
        return bool(sent)

    def raise_if_failing(self) -> None:
        """Stops a run whose steps keep being skipped."""
        if failure := self.journal.failure():
            self.refuse_nan_weights()
            raise NonFiniteError(
                f"{failure} Check the data and the loss, or lower the learning rate."
            )

    def refuse_nan_weights(self) -> None:
        """The finite check sees gradients. An optimizer can still turn a finite one into NaN."""
        for path, leaf in named_leaves(self.state.params):
            if leaf.size and np.isnan(np.asarray(leaf.addressable_data(0)).max()):
                raise NonFiniteError(
                    f"Parameter {path!r} holds NaN at step {self.progress.step}, although no bad "
                    "gradient was applied: check the optimizer and the starting weights. No "
                    "checkpoint holds these weights."
                )

    def current_knobs(self) -> Knobs:
        """What the host sets of the next step."""
        values = self.progress.length, self.progress.plateau.scale
        if self._knobs is None or self._knobs[0] != values:
            if values[0] is None and self.schedule.needs_length:
                raise ValueError(
                    f"lr_scheduler={self.schedule.name!r} spans the whole run, whose length is not "
                    "known: set max_steps."
                )
            knobs = Knobs(*(np.float32(x or 0) for x in values))
            self._knobs = values, to_devices(knobs, self.mesh)[0]
        return self._knobs[1]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds a first Ctrl-C back: a step consumes the state before it returns the next."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []

    def hold(*arguments: Any) -> None:
        held.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])
