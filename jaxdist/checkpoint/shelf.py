"""The checkpoints in a folder: their names, which are intact, and which are kept."""

import contextlib
import itertools
import logging
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxdist.checkpoint.store import (
    ARRAYS,
    DIGEST,
    MANIFEST,
    Checkpoint,
    DamagedCheckpointError,
    sync,
)

logger = logging.getLogger("jaxdist")

T = TypeVar("T")

# The step, and a revision for a step that was saved again after something changed.
_NAME = re.compile(r"([0-9]+)(?:-([0-9]+))?")
_UNFINISHED, _DAMAGED = ".jaxdist-unfinished-", ".damaged-"


def step_of(name: str) -> int:
    """The step that a checkpoint's name stands for."""
    return order_of(name)[0]


class Shelf:
    """A folder of checkpoints. What else is in it is left alone."""

    def __init__(self, path: Path) -> None:
        self.path, self._used = path, path.with_name(".has-checkpoints")

    def names(self) -> list[str]:
        """The finished checkpoints, oldest first."""
        marks = (MANIFEST, DIGEST, f"{ARRAYS}/orbax.checkpoint")
        paths = [path for path in self.path.glob("*") if _NAME.fullmatch(path.name)]
        return sorted((p.name for p in paths if any((p / m).exists() for m in marks)), key=order_of)

    def by_step(self) -> dict[int, str]:
        """Each step's last revision, oldest first."""
        return {step_of(name): name for name in self.names()}

    def readable(self) -> list[Checkpoint]:
        """Those whose manifest is intact, and their base's, oldest first."""
        found = []
        for name in self.names():
            with contextlib.suppress(DamagedCheckpointError):
                found.append(Checkpoint(self.path / name))
        return found

    def set_aside(self) -> list[Path]:
        """Those that were found to be damaged."""
        return list(self.path.glob(f"[0-9]*{_DAMAGED}[0-9]*"))

    def next_name(self, step: int) -> str:
        """Where to save `step`: after its other revisions, and never where something is."""
        first = order_of(last)[1] + 1 if (last := self.by_step().get(step)) else 0
        names = (f"{step}-{n}" if n else str(step) for n in itertools.count(first))
        return next(name for name in names if not (self.path / name).exists())

    def latest_intact(self, lock: AbstractContextManager[Any] | None) -> str | None:
        """The newest that passes every digest; `None` only if none was ever saved here.

        Newer ones are set aside, if a `lock` is given and can be had.
        """
        damage, intact = {}, None
        for name in reversed(self.names()):
            try:
                intact = Checkpoint(self.path / name).verify().path.name
                break
            except DamagedCheckpointError as error:
                damage[name] = error
        for name, found in damage.items():
            outcome = "skipped"
            # With nothing to fall back on, those that lack only their base wait for a backup of it.
            if lock and (intact or str(found).startswith(f"{self.path / name}/")):
                with contextlib.suppress(OSError), lock:
                    outcome = f"set aside as {self._move_aside(name)}"
            logger.warning("Checkpoint %s is damaged, and is %s: %s.", name, outcome, found)
        if not intact and (damage or self.set_aside() or self._used.exists()):
            raise DamagedCheckpointError(
                f"Every checkpoint in {self.path} is damaged or gone. Restore one from a backup, "
                "or start afresh in another folder."
            )
        return intact

    def despite_retention(self, read: Callable[[], T]) -> T:
        """`read()`, and again if it failed while a running job deleted a checkpoint."""
        while True:
            before = set(self.names())
            try:
                return read()
            except Exception:
                if jax.process_count() > 1 or before <= set(self.names()):
                    raise

    def open(self, name: str) -> Checkpoint:
        """A checkpoint that passes every digest."""
        try:
            return Checkpoint(self.path / name).verify()
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(
                f"Checkpoint {name} is damaged: {error}. Saved steps: {list(self.by_step())}."
            ) from None

    def unfinished(self, name: str) -> Path:
        """Where a checkpoint is while it is being written or deleted."""
        return self.path / f"{_UNFINISHED}{name}"

    def commit(self, name: str) -> None:
        """Makes a sealed checkpoint appear."""
        self.unfinished(name).rename(self.path / name)
        sync(self.path)
        self._used.touch()

    def sweep(self) -> None:
        """Removes what interrupted saves and deletions left. Call it with the folder's lock."""
        for path in self.path.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(path)

    def prune(self, newest: int, also: Collection[str | None]) -> None:
        """Keeps the `newest` steps (0 is all), `also`, any with a user's files, and their bases."""
        found = {checkpoint.path.name: checkpoint for checkpoint in self.readable()}
        steps = {step_of(name): name for name in found}
        kept = {name for name in (*also, *list(steps.values())[-newest:]) if name in found}
        kept |= {name for name in found if not _holds_only_its_own(found[name])}
        kept |= {base.path.name for name in kept if (base := found[name].base)}
        for name in reversed(found):  # a base goes after those that build on it
            if name not in kept:
                shutil.rmtree((self.path / name).rename(self.unfinished(name)))

    def _move_aside(self, name: str) -> Path:
        targets = (self.path / f"{name}{_DAMAGED}{n}" for n in itertools.count(1))
        return (self.path / name).rename(next(path for path in targets if not path.exists()))


def _holds_only_its_own(checkpoint: Checkpoint) -> bool:
    own = {checkpoint.path / name for name in (MANIFEST, DIGEST, *checkpoint.manifest["files"])}
    found = checkpoint.path.rglob("*")
    return not checkpoint.path.is_symlink() and all(f in own or f.is_dir() for f in found)


def order_of(name: str) -> tuple[int, int]:
    """A checkpoint's step and revision."""
    step, _, revision = name.partition("-")
    return int(step), int(revision or 0)
