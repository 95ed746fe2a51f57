"""A run's folder. Every process makes the same calls, and process 0 writes."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxdist.checkpoint import history
from jaxdist.checkpoint.store import FORMAT_VERSION, Checkpoint
from jaxdist.cluster.agreement import from_everyone

# The step, and a revision for a step that was saved again after something changed.
_NAME = re.compile(r"(\d+)(?:-(\d+))?")


class RunFolder:
    """`run.json`, `metrics.jsonl`, `checkpoints/STEP` and `frozen/DIGEST`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._writer = jax.process_index() == 0
        self._history = self.path / history.FILE_NAME
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False)
        self._rows_written, self._bytes_written, self._last_row_at = 0, -1, 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out. The kernel releases a dead job's lock."""
        with contextlib.ExitStack() as held:
            problem = None
            try:
                if self._writer:
                    self.path.mkdir(parents=True, exist_ok=True)
                    held.enter_context(self._lock)
            except filelock.Timeout:
                problem = "another job is using it"
            except OSError as error:
                problem = str(error)
            if from_everyone(problem is not None).any():
                raise ValueError(
                    f"Cannot use output_dir {self.path}: {problem or 'see process 0'}. "
                    "Choose another."
                )
            yield

    def checkpoints(self) -> list[tuple[int, Path]]:
        """Each finished checkpoint's step and path, oldest first."""
        return list_checkpoints(self.path)

    def latest(self) -> Path | None:
        """The newest checkpoint."""
        return next((path for _, path in reversed(self.checkpoints())), None)

    def next_path(self, step: int) -> Path:
        """Where to save `step`: never where a checkpoint is."""
        taken = [_order(path)[1] for saved, path in self.checkpoints() if saved == step]
        return self.path / "checkpoints" / (f"{step}-{max(taken) + 1}" if taken else str(step))

    def identity(self) -> dict[str, Any] | None:
        """The identity of the run that has results here, if one has."""
        if latest := self.latest():
            return Checkpoint(latest).record["identity"]
        described = self.path / "run.json"
        has_rows = self._history.exists() and self._history.stat().st_size
        if not (has_rows or described.exists()):
            return None
        try:
            identity = json.loads(described.read_bytes())["identity"]
        except (OSError, ValueError, KeyError, TypeError):
            raise ValueError(
                f"{described if described.exists() else self._history} belongs to something else, "
                "not to a jaxdist run: choose another output_dir."
            ) from None
        return identity if has_rows else None

    def claim(self, identity: dict[str, Any]) -> None:
        """Marks the folder as this run's, and checks that all processes see it."""
        described = self.path / "run.json"
        from_everyone(0)  # all have read what was here
        if self._writer:
            content = {"format_version": FORMAT_VERSION, "identity": identity}
            _replace(described, json.dumps(content, indent=1).encode())
        from_everyone(0)
        if not (seen := from_everyone(described.exists())).all():
            raise ValueError(
                f"Process {seen.argmin()} does not see {described}: with several hosts, "
                "output_dir must be on storage that all of them share."
            )

    def write_history(self, rows: Sequence[history.Row], *, durably: bool = False) -> None:
        """Makes the file hold `rows`. Of those already written, only the last may have changed."""
        if not self._writer:
            return
        intact = self._history.exists() and self._history.stat().st_size == self._bytes_written
        if not intact or len(rows) < self._rows_written:
            self._rows_written, self._last_row_at = (
                len(rows),
                len(before := history.encode(rows[:-1])),
            )
            _replace(self._history, before + history.encode(rows[-1:]))
        first = max(self._rows_written - 1, 0)
        with self._history.open("r+b") as file:
            file.seek(self._last_row_at)
            self._last_row_at += file.write(history.encode(rows[first:-1]))
            file.write(history.encode(rows[-1:]))
            self._rows_written, self._bytes_written = len(rows), file.truncate()
            if durably:
                os.fsync(file.fileno())

    def forget_history(self) -> None:
        """Makes the next `write_history` write every row."""
        self._bytes_written = -1

    def prune(self, keep: int, best: str | None) -> None:
        """Deletes all but the last revision of the newest `keep` steps (0 is all), and `best`."""
        if self._writer:
            newest = dict(self.checkpoints())
            kept = {best, *(path.name for path in list(newest.values())[-keep:])}
            for _, path in self.checkpoints():
                if (
                    path.name not in kept
                ):  # renamed first, so that a half-deleted one is never loaded
                    shutil.rmtree(path.rename(path.with_name(path.name + ".deleting")))
        from_everyone(0)


def list_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """Each finished checkpoint's step and path in a run's folder, oldest first."""
    paths = [path for path in (folder / "checkpoints").glob("*") if _NAME.fullmatch(path.name)]
    return [(_order(path)[0], path) for path in sorted(paths, key=_order)]


def _order(path: Path) -> tuple[int, int]:
    step, _, revision = path.name.partition("-")
    return int(step), int(revision or 0)


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{path.name}.new")
    with temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
