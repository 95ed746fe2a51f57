"""Checkpoints of any pytree: when to save, saving in the background, and loading what is intact."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import jax

from jaxdist.checkpoint import loading, writing
from jaxdist.checkpoint.files import lock_of, locked
from jaxdist.checkpoint.identity import differences, listed
from jaxdist.checkpoint.policy import SavePolicy
from jaxdist.checkpoint.shelf import Shelf, step_of
from jaxdist.checkpoint.snapshot import Snapshot
from jaxdist.checkpoint.store import Checkpoint, DamagedCheckpointError
from jaxdist.checkpoint.triggers import PREEMPTION, Triggers
from jaxdist.cluster.job import require_same, this_job
from jaxdist.cluster.preemption import Preempted
from jaxdist.optim.schedules import Direction
from jaxdist.settings import LocalFolder, Natural, validate
from jaxdist.trees import PyTree
from jaxdist.values import Value


@dataclasses.dataclass(frozen=True)
class CheckpointInfo(Value):
    """A checkpoint on disk.

    Args:
        created: the Unix time.
        reason: `interval`, `time`, `adaptive`, `unstable`, `preemption` or `requested`.
        size_bytes: of its own files.
        base: the full checkpoint that holds its unchanged arrays, if it left any out.
    """

    step: int
    path: str
    created: float
    reason: str
    metric: float | None
    size_bytes: int
    base: str | None


class Restored(NamedTuple):
    """What `load_checkpoint` gives."""

    step: int
    state: PyTree
    metadata: Any


class SmartCheckpointManager:
    """Keeps checkpoints in `folder`. With several processes, each makes the same calls.

    Inside `with manager:` the folder is locked, saves are written in the background, and SIGTERM
    asks for a save. Outside, a save returns when it is on the disk.

    Args:
        save_steps, save_seconds: intervals after which `should_checkpoint` is true, or `None`.
        adaptive_saves: it is also true at the interval that loses least time to saves and failures,
            but not within `min_gap_seconds` of the last save.
        max_checkpoints: how many of the newest to keep; 0 is all. The best `metric` is kept too.
        identity: plain data that names the run. A folder with another is refused.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        save_steps: int | None = SavePolicy.save_steps,
        save_seconds: float | None = None,
        adaptive_saves: bool = False,
        min_gap_seconds: float = SavePolicy.min_gap_seconds,
        max_checkpoints: int = 5,
        best_mode: Literal["min", "max"] = "min",
        identity: Mapping[str, Any] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        given = validate("folder", folder, LocalFolder)
        self.folder = Path(given).expanduser().resolve()
        self.policy = SavePolicy(
            save_steps=save_steps,
            save_seconds=save_seconds,
            adaptive_saves=adaptive_saves,
            min_gap_seconds=min_gap_seconds,
        )
        self._newest = validate("max_checkpoints", max_checkpoints, Natural)
        self._sign = 1 if validate("best_mode", best_mode, Direction) == "min" else -1
        self.identity = _plain("identity", identity)
        self.shelf = Shelf(self.folder / "checkpoints")
        self.triggers = Triggers(self.policy, clock, given)
        self.current: str | None = None
        """The name of the checkpoint that was last loaded, or finished writing."""
        self._clock, self._held, self._blocks = clock, False, contextlib.ExitStack()
        self._writing: Future[str] | None = None
        self._snapshot: Snapshot | None = None

    def __enter__(self) -> Self:
        if self._held:
            raise ValueError(f"This manager of {self.folder} is already in a with block.")
        self._blocks.enter_context(self._session())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._blocks.__exit__(*exception)

    def should_checkpoint(self, step: int, *, unstable: bool = False) -> bool:
        """Whether to save, now that `step` steps are done. Ask once a step.

        Args:
            unstable: telemetry looks bad, so adaptive saves come sooner.
        """
        if self._writing and self._writing.done():
            self.wait()
        return self.triggers.reason(step, unstable) is not None

    def create_checkpoint(
        self,
        step: int,
        state: PyTree,
        *,
        metric: float | None = None,
        metadata: Any = None,
        keep: Collection[str | None] = (),
        wait: bool = False,
    ) -> Path:
        """Saves `state`, which may be changed or donated as soon as this returns.

        It first waits for the save before it. After a preemption's save it raises `jd.Preempted`.

        Args:
            metric: ranks the checkpoint by `best_mode`.
            metadata: anything that JSON can hold.
            keep: names of further checkpoints that retention must leave.
            wait: return only when it is on the disk, and keep no memory for the next save.
        """
        step, began = validate("step", step, Natural), self._clock()
        manifest = {
            "step": step,
            "created": time.time(),
            "metric": None if metric is None or math.isnan(metric) else float(metric),
            "identity": self.identity,
            "metadata": _plain("metadata", metadata),
        }
        in_background = self._held and not wait
        with self._locked():
            name = self.next_name(step)
            with this_job().watchdog.waiting():
                jax.block_until_ready(state)
                snapshot = self._snapshot = Snapshot.of(state, self._snapshot)
            facts = {"steps to save": step, "states to save": snapshot.outline}
            own = "values of {!r}, and only one would be saved: make it a sharded jax.Array"
            require_same(facts)
            require_same({own.format(leaf): x for leaf, x in snapshot.unshared.items()})
            manifest["reason"] = self.triggers.saving(step) or "requested"
            self._start_writing(name, snapshot, manifest, keep)
            if not in_background or manifest["reason"] == PREEMPTION:
                self._snapshot = None
                self.wait()
        self.triggers.save_cost = self._clock() - began
        if manifest["reason"] == PREEMPTION:
            raise Preempted(step, str(self.shelf.path / name))
        return self.shelf.path / name

    def load_checkpoint(
        self, step: int | Literal["latest", "best"] = "latest", *, like: PyTree = None
    ) -> Restored:
        """A checkpoint that passes every digest. For `"latest"`, the newest that does.

        Args:
            like: a state, or its shapes, whose classes and shardings the result should have.
        """
        which = step if isinstance(step, str) else validate("step", step, Natural)
        return self.shelf.despite_retention(lambda: self._load(which, like))

    def get_latest_checkpoint(self) -> CheckpointInfo | None:
        """The newest intact checkpoint; `None` if there never was one. It sets damage aside."""
        return _info(latest) if (latest := self.latest()) else None

    def get_checkpoint_history(self) -> list[CheckpointInfo]:
        """The checkpoints that are kept, oldest first. Their arrays are not read."""
        self.wait()
        return list(map(_info, self.shelf.readable()))

    def wait(self) -> None:
        """Returns when the last save is on the disk, or raises its `OSError`."""
        if writing := self._writing:
            with this_job().watchdog.waiting(on_storage=True):
                writing.exception()
            self._writing = None
            self.current = writing.result()

    def latest(self) -> Checkpoint | None:
        """As `get_latest_checkpoint`, ready for reading."""
        self.wait()
        name = this_job().on_files(self._latest_intact)
        return Checkpoint(self.shelf.path / name) if name else None

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """Counts the intervals from a checkpoint that was loaded."""
        self.current = checkpoint.path.name
        self.triggers.saved(checkpoint.manifest["step"])

    def reuse_current(self) -> Path:
        """As `create_checkpoint`, for a state that `current` already holds."""
        assert self.current
        step, path = step_of(self.current), self.shelf.path / self.current
        if self.triggers.saving(step) == PREEMPTION:
            raise Preempted(step, str(path))
        return path

    def next_name(self, step: int) -> str:
        """The name that a save of `step` would get. It refuses to bury another run's results."""

        def choose() -> str:
            names = self.shelf.names()
            if names and (names[-1] != self.current or step < step_of(names[-1])):
                with contextlib.suppress(DamagedCheckpointError):  # all the more reason to save
                    self._require_not_ahead(
                        Checkpoint(self.shelf.path / str(self._latest_intact())), step
                    )
            return self.shelf.next_name(step)

        self.wait()
        return this_job().on_files(choose)

    def prune(self, keep: Collection[str | None]) -> None:
        """Applies retention. Process 0 calls it, with the lock."""
        self.shelf.prune(self._newest, [*keep, self._best()])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if self._held:
            yield
            return
        with locked(self.folder):
            self._held = True
            try:
                this_job().on_files(self.shelf.sweep)
                yield
            finally:
                try:
                    self.wait()
                finally:
                    self._held, self._snapshot = False, None

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        with self._locked(), self.triggers.listening(self.folder):
            try:
                yield
            finally:
                self.wait()  # while SIGTERM still cannot cut it short
            signalled = any(this_job().gather(self.triggers.signalled))
        if signalled and self.current:
            raise Preempted(step_of(self.current), str(self.shelf.path / self.current))
        if signalled:  # nothing was saved, so it takes its usual course
            signal.raise_signal(signal.SIGTERM)

    def _start_writing(
        self, name: str, snapshot: Snapshot, manifest: dict[str, Any], keep: Collection[str | None]
    ) -> None:
        job, begun = this_job(), threading.Event()

        def write() -> str:
            writing.write(self.shelf, name, snapshot, manifest, begun)
            self.triggers.record_uptime()
            job.decide(lambda _: self.prune(keep), background="checkpoints")
            return name

        self._writing = loading.storage_thread().submit(write)
        if job.size > 1:  # collectives of two threads would be mistaken for each other
            self._writing.add_done_callback(lambda _: begun.set())
            with job.watchdog.waiting(on_storage=True):
                begun.wait()

    def _load(self, step: int | str, like: PyTree) -> Restored:
        checkpoint = self.latest() if step == "latest" else self._open(step)
        if checkpoint is None:
            raise ValueError(f"{self.folder} holds no checkpoint.")
        self._require_this_run(checkpoint)
        if like is not None and (unfit := loading.misfits(checkpoint, like, extra=True)):
            raise ValueError(f"{checkpoint.path} does not fit like: {listed(unfit.values())}.")
        state = loading.load(checkpoint) if like is None else loading.load_into(checkpoint, like)
        self.resume_from(checkpoint)
        return Restored(checkpoint.manifest["step"], state, checkpoint.manifest["metadata"])

    def _latest_intact(self) -> str | None:
        lock = contextlib.nullcontext() if self._held else lock_of(self.folder)
        return self.shelf.latest_intact(lock)

    def _best(self) -> str | None:
        by_step = {c.manifest["step"]: c for c in self.shelf.readable()}
        ranked = [c for c in by_step.values() if c.manifest["metric"] is not None]
        best = min(ranked, key=lambda c: self._sign * c.manifest["metric"], default=None)
        return best.path.name if best else None

    def _open(self, step: Any) -> Checkpoint:
        def find() -> str:
            saved = self.shelf.by_step()
            if not (name := self._best() if step == "best" else saved.get(step)):
                raise ValueError(
                    f"step={step!r} is not saved in {self.folder}: pass 'latest', one of "
                    f"{list(saved)}, or 'best' if saves had a metric."
                )
            return self.shelf.open(name).path.name

        self.wait()
        return Checkpoint(self.shelf.path / this_job().on_files(find))

    def _require_not_ahead(self, latest: Checkpoint, step: int) -> None:
        self._require_this_run(latest)
        if step < latest.manifest["step"]:
            raise ValueError(
                f"{self.folder} holds step {latest.manifest['step']}, so a save of step {step} "
                "would never be resumed from: load that one, or use another folder."
            )

    def _require_this_run(self, checkpoint: Checkpoint) -> None:
        old, new = ({"identity": x or {}} for x in (checkpoint.manifest["identity"], self.identity))
        if self.identity is not None and (changes := list(differences(old, new))):
            raise ValueError(f"{self.folder} holds another run: {listed(changes)}.")


def _info(checkpoint: Checkpoint) -> CheckpointInfo:
    facts, path = checkpoint.manifest, checkpoint.path
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    base = str(checkpoint.base.path) if checkpoint.base else None
    return CheckpointInfo(
        facts["step"], str(path), facts["created"], facts["reason"], facts["metric"], size, base
    )


def _plain(name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be plain data that JSON can hold: {error}.") from None
