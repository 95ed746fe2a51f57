"""What a run keeps beside its checkpoints. Every process makes the same calls; one writes."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxdist.checkpoint import history
from jaxdist.checkpoint.files import replace_file
from jaxdist.checkpoint.store import FORMAT_VERSION
from jaxdist.cluster.job import this_job

logger = logging.getLogger("jaxdist")


class RunFolder:
    """`run.json` and `metrics.jsonl`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer = jax.process_index() == 0
        self._history, self._described = path / history.FILE_NAME, path / "run.json"
        self._rows_written, self._bytes_written, self._last_row_at = 0, -1, 0

    def identity(self) -> dict[str, Any] | None:
        """The identity of the run that has history here, if one has."""
        return this_job().on_files(self._read_identity)

    def claim(self, identity: dict[str, Any]) -> None:
        """Marks the folder as this run's."""
        content = json.dumps({"format_version": FORMAT_VERSION, "identity": identity}, indent=1)
        this_job().on_files(lambda: replace_file(self._described, content.encode()))

    def history_until(self, step: int) -> list[history.Row]:
        """The rows up to `step`. Damage to them does not keep a run from going on."""
        rows = history.salvage(self._history, step)
        if len(rows) < step:
            logger.warning("%s has lost %d of its rows.", self._history, step - len(rows))
        self._bytes_written = -1
        return rows

    def write_history(self, rows: Sequence[history.Row], *, durably: bool = False) -> None:
        """Makes the file hold `rows`. Of those already written, only the last may have changed."""
        if not self._writer:
            return
        intact = self._history.exists() and self._history.stat().st_size == self._bytes_written
        if not intact or len(rows) < self._rows_written:
            before = history.encode(rows[:-1])
            self._rows_written, self._last_row_at = len(rows), len(before)
            replace_file(self._history, before + history.encode(rows[-1:]))
        first = max(self._rows_written - 1, 0)
        with self._history.open("r+b") as file:
            file.seek(self._last_row_at)
            self._last_row_at += file.write(history.encode(rows[first:-1]))
            file.write(history.encode(rows[-1:]))
            self._rows_written, self._bytes_written = len(rows), file.truncate()
            if durably:
                os.fsync(file.fileno())

    def _read_identity(self) -> dict[str, Any] | None:
        has_rows = self._history.exists() and self._history.stat().st_size
        if not (has_rows or self._described.exists()):
            return None
        try:
            identity = json.loads(self._described.read_bytes())["identity"]
        except (OSError, ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self._described if self._described.exists() else self._history} belongs to "
                "something else, not to a jaxdist run: choose another output_dir."
            ) from None
        return identity if has_rows else None
