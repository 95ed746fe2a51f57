"""Follows JAX's compiler, whose time is neither waiting nor training."""

import threading
import time
from typing import Any

import jax

_EVENTS = "/jax/core/compile/"  # tracing, lowering and compiling


class CompileClock:
    """JAX reports a scalar when a stage begins, and a duration when it ends."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """The total so far."""
        self._depth, self._changed = 0, time.monotonic()
        self._counting = threading.Lock()  # a thread that sends also compiles
        jax.monitoring.register_scalar_listener(self._begin)
        jax.monitoring.register_event_duration_secs_listener(self._end)

    def idle_seconds(self) -> float:
        """How long ago this process last compiled."""
        return 0.0 if self._depth else time.monotonic() - self._changed

    def _begin(self, event: str, value: float, **details: Any) -> None:
        with self._counting:
            self._depth += event.startswith(_EVENTS)

    def _end(self, event: str, duration_secs: float, **details: Any) -> None:
        with self._counting:
            if event.startswith(_EVENTS) and self._depth:
                self._depth, self._changed = self._depth - 1, time.monotonic()
                self.seconds += 0 if self._depth else duration_secs


compile_clock = CompileClock()
