"""Keeps a run in its folder: recognises it, resumes it and saves it."""

import contextlib
import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from jaxdist.checkpoint import loading
from jaxdist.checkpoint.folder import RunFolder
from jaxdist.checkpoint.identity import differences, listed
from jaxdist.checkpoint.manager import SmartCheckpointManager
from jaxdist.checkpoint.shelf import order_of
from jaxdist.checkpoint.store import Checkpoint, DamagedCheckpointError
from jaxdist.checkpoint.weights import record_of
from jaxdist.cluster.job import this_job
from jaxdist.monitor.stats import Totals
from jaxdist.training.params import TrainingParams
from jaxdist.training.progress import Progress
from jaxdist.training.run import Run, uninterrupted
from jaxdist.training.status import StatusFile
from jaxdist.tuning.plan import Plan

logger = logging.getLogger("jaxdist")

Resume = Literal["auto", "force"]
_HISTORY_SECONDS = 1.0  # between writes of metrics.jsonl


class Keeper:
    """Nothing is written until the folder is known to be empty or this run's."""

    def __init__(
        self,
        run: Run,
        training: TrainingParams,
        describe: Callable[[], dict[str, Any]],
        follow: Callable[[Plan], None],
    ) -> None:
        """`describe` gives the run's identity, and `follow` takes up a checkpoint's plan."""
        self._follow = follow
        assert training.output_dir
        self._run, self._describe = run, functools.cache(describe)
        self.manager = SmartCheckpointManager(
            training.output_dir,
            save_steps=training.save_steps,
            save_seconds=training.save_seconds,
            adaptive_saves=training.adaptive_saves,
            max_checkpoints=training.max_checkpoints,
        )
        self.folder = RunFolder(self.manager.folder)
        self.status = StatusFile(self.folder.path, run)
        self._data: dict[str, Any] = {}
        self._saved: tuple[str, int] | None = None
        """The checkpoint that the run last wrote or came from, and `run.changes` then."""
        self._held, self._frozen_is_saved, self._history_due = False, False, 0.0

    @contextlib.contextmanager
    def holding(self, resume: Resume | None, data: dict[str, Any] | None = None) -> Iterator[None]:
        """Locks the folder, and first catches up with what it holds. `None` refuses to do that."""
        if self._held:
            yield
            return
        with self.manager:
            self._open(resume, data)
            self._held = True
            try:
                with self.status.kept() if resume else contextlib.nullcontext():
                    yield
            finally:
                self._held = False
                self.folder.write_history(self._run.journal.rows)

    def restore(self, resume: Resume) -> None:
        """Goes back, or on, to the newest intact checkpoint."""
        self._open(resume, None, reload=True)

    def save_if_due(self) -> None:
        """Saves if the clock, the step or a signal asks for it. Call it once a step."""
        run = self._run
        unstable = self.manager.policy.adaptive_saves and run.monitor.telemetry.unstable()
        if self.manager.should_checkpoint(run.progress.step, unstable=unstable):
            self.save()
        elif time.monotonic() >= self._history_due:
            self.folder.write_history(self._run.journal.rows)
            self.status.update_now_and_then()
            self._history_due = time.monotonic() + _HISTORY_SECONDS

    def save(self) -> Path:
        """Starts to write a checkpoint, unless the last one is up to date."""
        run, manager = self._run, self.manager
        with run.monitor.timeline.doing("save"), self.holding(None), uninterrupted():
            run.settle()
            manager.wait()
            best = run.progress.best
            if manager.current and self._saved == (manager.current, run.changes):
                this_job().on_files(lambda: manager.prune([best.checkpoint]))
                return manager.reuse_current()
            run.refuse_nan_weights()
            name = manager.next_name(run.progress.step)
            if best.step == run.progress.step and best.checkpoint is None:
                best = run.progress.best = dataclasses.replace(best, checkpoint=name)
            self.folder.write_history(run.journal.rows, durably=True)
            self._save_frozen()
            record = {
                "identity": self._identity(),
                "progress": run.progress.to_dict(),
                "mesh": list(run.mesh.devices.shape),
                "totals": dataclasses.asdict(run.journal.totals),
            }
            self._saved = name, run.changes
            return manager.create_checkpoint(
                run.progress.step,
                run.state,
                metadata=record,
                keep=[best.checkpoint],
                wait=not run.progress.plan.background_saves,
            )

    def _save_frozen(self) -> None:
        if self._run.frozen is not None and not self._frozen_is_saved:
            own = SmartCheckpointManager(self.folder.path / "frozen" / self._describe()["frozen"])
            with contextlib.suppress(DamagedCheckpointError):
                self._frozen_is_saved = own.latest() is not None
            if not self._frozen_is_saved:
                own.create_checkpoint(0, self._run.frozen)
                self._frozen_is_saved = True

    def _identity(self) -> dict[str, Any]:
        return json.loads(json.dumps(self._describe() | {"data": self._data}))

    def _open(
        self, resume: Resume | None, data: dict[str, Any] | None, reload: bool = False
    ) -> None:
        folder, last = self.folder, self.manager.current
        try:
            latest = self.manager.latest()
        except DamagedCheckpointError:
            if reload or not last:
                raise
            latest = None  # this trainer holds the only good copy
        if reload and not latest:
            raise ValueError(f"{folder.path} holds no checkpoint to restore.")
        old = record_of(latest)["identity"] if latest else folder.identity()
        new = self._identity() | ({} if data is None else {"data": data})
        changes = list(differences(old, new)) if old else []
        # If what it last wrote has been damaged since, the trainer itself is still ahead.
        ours = bool(latest and last and order_of(last) >= order_of(latest.path.name))
        if ours:  # its settings were accepted when it was restored
            changes = list(differences({"data": self._data}, {"data": new["data"]}))
        if changes and resume != "force":
            raise ValueError(
                f"{folder.path} holds another run: {listed(changes)}. Choose another output_dir, "
                'or pass resume="force" to go on from it with the new settings.'
            )
        if latest and (reload or not ours):
            saved, own = latest.manifest["step"], self._run.progress.step
            if not reload and (resume is None or own > saved):
                raise ValueError(
                    f"{folder.path} holds a checkpoint of step {saved} that this trainer, at step "
                    f"{own}, did not come from. Call restore() first, or choose another output_dir."
                )
            self._load(latest, changes)
        elif not latest or latest.path.name != last:
            self._saved = None
        self._run.progress.forget(changes)
        self._data = data if data is not None else self._data or (old or {}).get("data", {})
        if not reload:
            folder.claim(self._identity())

    def _load(self, checkpoint: Checkpoint, changes: list[str]) -> None:
        run, record = self._run, record_of(checkpoint)
        if misfit := [change for change in changes if change.startswith("model")]:
            raise ValueError(
                f"The weights in {self.folder.path} do not fit this model: {misfit[0]}."
            )
        if not changes and (unfit := loading.misfits(checkpoint, run.state)):
            raise ValueError(
                f"{checkpoint.path} does not fit this optimizer: {listed(unfit.values())}. Choose "
                "another output_dir."
            )
        progress = Progress.from_dict(record["progress"])
        rows = self.folder.history_until(progress.step)
        if changes or record["mesh"] != list(run.mesh.devices.shape):
            progress.plan = run.progress.plan  # the saved one was tuned for another job
        with uninterrupted():
            self._follow(progress.plan)
            state = run.state
            if changes:  # what the checkpoint lacks starts afresh from its weights
                weights = {"params": state.params, "model_state": state.model_state}
                weights = loading.load_into(checkpoint, weights)
                state = run.engine.init(weights["params"], weights["model_state"])
            # Under another config, replicas that were apart may have to be in step.
            merge = any(change.startswith("config") for change in changes)
            run.state, run.progress = loading.load_into(checkpoint, state, merge=merge), progress
            run.engine.adopt(run.state)
            run.journal.resume(rows, Totals(**record["totals"]))
            self.manager.resume_from(checkpoint)
            self._saved = None if changes else (checkpoint.path.name, run.changes)
        logger.info("Resumed at step %d from %s.", progress.step, checkpoint.path)
        if changes:
            logger.warning("Going on with new settings: %s.", "; ".join(changes))
