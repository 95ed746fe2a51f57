"""Shows a run's progress on stderr, from one process."""

import sys
import time
from typing import Any

import jax
from tqdm import tqdm

_LOG_SECONDS = 15.0


class Display:
    """A bar in a terminal or a notebook; in a log file, a plain line now and then."""

    def __init__(self, step: int, length: int | None, enabled: bool) -> None:
        enabled = enabled and jax.process_index() == 0
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = (
            tqdm(
                total=length,
                initial=step,
                unit="step",
                file=sys.stderr,
                dynamic_ncols=True,
                mininterval=0.2,
            )
            if enabled and live
            else None
        )
        self._enabled, self._length = enabled, length
        self._due, self._shown, self._validation = 0.0, step, ""

    def evaluated(self, step: int, name: str, value: float) -> None:
        """Shows the validation result from now on."""
        self._validation, self._shown = f", validation {name} {value:.4g} at step {step}", 0

    def show(self, rows: list[dict[str, Any]], *, last: bool = False) -> None:
        """Shows the newest row of history, which never waits for the devices."""
        if not (self._enabled and rows and rows[-1]["step"] > self._shown):
            return
        if not last and time.monotonic() < self._due:
            return
        row = rows[-1]
        self._shown, status = row["step"], f"loss {row['loss']:.4g}{self._validation}"
        self._due = time.monotonic() + (_LOG_SECONDS if self._bar is None else 0.2)
        if self._bar is None:
            total = f"/{self._length}" if self._length else ""
            print(
                f"step {row['step']}{total}, {row['seconds']:.0f} s, {status}",
                file=sys.stderr,
                flush=True,
            )
        else:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(row["step"] - self._bar.n)

    def close(self, rows: list[dict[str, Any]]) -> None:
        """Shows where the run ended."""
        self.show(rows, last=True)
        if self._bar is not None:
            self._bar.close()
