"""Reads what a live, finished or crashed run has left in its folder."""

import contextlib
import dataclasses
import json
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from jaxdist.checkpoint import history
from jaxdist.checkpoint.shelf import Shelf
from jaxdist.monitor.patterns import CommunicationPatterns
from jaxdist.monitor.stats import TrainingStats

STATUS, FAILURES = "monitor.json", "failures.json"
_SILENT_SECONDS = 600.0


def read_json(path: Path, kind: type) -> Any:
    """The file's list or dict; an empty one if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), kind):
            return content
    return kind()


@dataclasses.dataclass
class Record:
    """One run."""

    name: str
    rows: Sequence[history.Row]
    status: dict[str, Any]
    failures: list[dict[str, Any]]
    checkpoints: list[int]
    damaged: int
    config: dict[str, Any]

    def __post_init__(self) -> None:
        stats, patterns = self.status.get("stats"), self.status.get("patterns")
        self.stats = TrainingStats.from_dict(stats) if stats else None
        self.patterns = CommunicationPatterns.from_dict(patterns or {})
        self._columns: dict[tuple[str, ...], np.ndarray] = {}

    @classmethod
    def read(cls, folder: Path, name: str, rows: Sequence[history.Row] | None = None) -> "Record":
        """`rows` spares reading the history again."""
        described = read_json(folder / "run.json", dict)
        if rows is None:
            started = described and not (folder / history.FILE_NAME).exists()
            rows = [] if started else history.read_history(folder)
        shelf = Shelf(folder / "checkpoints")
        return cls(
            name,
            rows,
            read_json(folder / STATUS, dict),
            read_json(folder / FAILURES, list),
            list(shelf.by_step()),
            len(shelf.set_aside()),
            described.get("identity", {}).get("config", {}),
        )

    def column(self, *path: str) -> np.ndarray:
        """A field of every row, such as `("validation", "loss")`; NaN where a row lacks it."""
        if path not in self._columns:
            values = [row.get(path[0]) for row in self.rows]
            for key in path[1:]:
                values = [value.get(key) if value else None for value in values]
            self._columns[path] = np.array(values, float)
        return self._columns[path]

    def names_in(self, field: str) -> list[str]:
        """The keys of the last `field`, a dict, that a row has."""
        return list(next((row[field] for row in reversed(self.rows) if field in row), ()))

    @property
    def state(self) -> str:
        """`running`, `finished`, `preempted`, `interrupted`, `failed`, `crashed` or `unknown`."""
        if (state := self.status.get("state", "unknown")) != "running":
            return state
        host, process = self.status["process"]
        if host == socket.gethostname():
            return "running" if psutil.pid_exists(process) else "crashed"
        return "running" if time.time() - self.status["updated"] < _SILENT_SECONDS else "crashed"
