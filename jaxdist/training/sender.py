"""The thread that launches transfers: CPUs overlap only the programs of different threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax


class Sender:
    """Runs functions in turn. Its caller must keep other collectives from running beside theirs."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "jaxdist-send")

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Calls `function` with the caller's 64-bit mode, which each thread has its own of."""
        wide = jax.enable_x64.value

        def call() -> Any:
            with jax.enable_x64(wide):
                return function(*arguments)

        return self._thread.submit(call)
