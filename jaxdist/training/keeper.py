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

from jaxdist.checkpoint import state as saved_state
from jaxdist.checkpoint import store
from jaxdist.checkpoint.folder import RunFolder
from jaxdist.checkpoint.history import read_history
from jaxdist.checkpoint.identity import differences
from jaxdist.checkpoint.weights import outline
from jaxdist.monitor.stats import Totals
from jaxdist.training.params import TrainingParams
from jaxdist.training.progress import Progress
from jaxdist.training.run import Run, uninterrupted

logger = logging.getLogger("jaxdist")

Resume = Literal["auto", "force"]
_HISTORY_SECONDS = 1.0  # between writes of metrics.jsonl


class Keeper:
    """Nothing is written until the folder is known to be empty or this run's."""

    def __init__(
        self, run: Run, training: TrainingParams, describe: Callable[[], dict[str, Any]]
    ) -> None:
        assert training.output_dir
        self._run, self._keep, self._describe = (
            run,
            training.max_checkpoints,
            functools.cache(describe),
        )
        self.folder = RunFolder(training.output_dir)
        self._data: dict[str, Any] = {}
        self._base: Path | None = None
        """The checkpoint that the run last wrote or came from."""
        self._saved_changes: int | None = None
        self._held, self._history_due = False, 0.0

    @contextlib.contextmanager
    def holding(self, resume: Resume | None, data: dict[str, Any] | None = None) -> Iterator[None]:
        """Locks the folder, and first catches up with what it holds. `None` refuses to do that."""
        if self._held:
            yield
            return
        with self.folder.locked():
            self._open(resume, data)
            self._held = True
            try:
                yield
            finally:
                self._held = False
                self.folder.write_history(self._run.journal.rows)

    def restore(self, resume: Resume) -> None:
        """Goes back, or on, to the newest checkpoint."""
        if not self.folder.latest():
            raise ValueError(f"{self.folder.path} holds no checkpoint to restore.")
        self._open(resume, None, reload=True)

    def save(self) -> Path:
        """Writes a checkpoint, unless the last one is up to date."""
        run, folder = self._run, self.folder
        with self.holding(None), uninterrupted():
            run.journal.catch_up()
            if self._base and self._saved_changes == run.changes:
                return self._base
            run.refuse_nan_weights()
            path, best = folder.next_path(run.progress.step), run.progress.best
            if best.step == run.progress.step and best.checkpoint is None:
                best = dataclasses.replace(best, checkpoint=path.name)
            folder.write_history(run.journal.rows, durably=True)
            if run.frozen is not None:
                frozen = folder.path / "frozen" / self._describe()["frozen"]
                if not frozen.exists():
                    store.save(frozen, saved_state.to_arrays(run.frozen)[0], {})
            arrays, per_device = saved_state.to_arrays(run.state)
            record = {
                "identity": self._identity(),
                "progress": dataclasses.asdict(dataclasses.replace(run.progress, best=best)),
                "totals": dataclasses.asdict(run.journal.totals),
                "mesh": list(run.mesh.devices.shape),
                "per_device": per_device,
                "outlines": {
                    part: outline(
                        getattr(run.state, part),
                        iter(saved_state.to_arrays({part: getattr(run.state, part)})[0]),
                    )
                    for part in ("params", "model_state", "ema")
                },
            }
            store.save(path, arrays, json.loads(json.dumps(record)))
            self._base, self._saved_changes, run.progress.best = path, run.changes, best
            folder.prune(self._keep, best.checkpoint)
        return path

    def log(self) -> None:
        """Brings `metrics.jsonl` up to date, now and then."""
        if time.monotonic() >= self._history_due:
            self.folder.write_history(self._run.journal.rows)
            self._history_due = time.monotonic() + _HISTORY_SECONDS

    def _identity(self) -> dict[str, Any]:
        return json.loads(json.dumps(self._describe() | {"data": self._data}))

    def _open(
        self, resume: Resume | None, data: dict[str, Any] | None, reload: bool = False
    ) -> None:
        folder, latest = self.folder, self.folder.latest()
        old = folder.identity()
        new = self._identity() | ({} if data is None else {"data": data})
        changes = list(differences(old, new)) if old else []
        ours = latest is not None and latest == self._base
        if ours:  # its settings were accepted when it was restored
            changes = list(differences({"data": self._data}, {"data": new["data"]}))
        if changes and resume != "force":
            listed = "; ".join(changes[:8]) + ("; and more" if len(changes) > 8 else "")
            raise ValueError(
                f"{folder.path} holds another run: {listed}. Choose another output_dir, or pass "
                'resume="force" to go on from it with the new settings.'
            )
        if latest and (reload or not ours):
            checkpoint = store.Checkpoint(latest)
            saved, own = checkpoint.record["progress"]["step"], self._run.progress.step
            if not reload and (resume is None or own > saved):
                raise ValueError(
                    f"{folder.path} holds a checkpoint of step {saved} that this trainer, at step "
                    f"{own}, did not come from. Call restore() first, or choose another output_dir."
                )
            self._load(checkpoint, changes)
        self._run.progress.forget(changes)
        self._data = data if data is not None else self._data or (old or {}).get("data", {})
        if not reload:
            folder.claim(self._identity())

    def _load(self, checkpoint: store.Checkpoint, changes: list[str]) -> None:
        run, record = self._run, checkpoint.record
        if misfit := [change for change in changes if change.startswith("model")]:
            raise ValueError(
                f"The weights in {self.folder.path} do not fit this model: {misfit[0]}."
            )
        load = functools.partial(
            saved_state.restore,
            checkpoint,
            per_device=record["per_device"],
            # Under another config, replicas that were apart may have to be in step.
            same_mesh=record["mesh"] == list(run.mesh.devices.shape)
            and not any(change.startswith("config") for change in changes),
        )
        progress = Progress.from_dict(record["progress"])
        rows = (
            read_history(self.folder.path) if (self.folder.path / "metrics.jsonl").exists() else []
        )
        with uninterrupted():
            state = run.state
            if changes:  # what the checkpoint lacks starts afresh from its weights
                weights = load({"params": state.params, "model_state": state.model_state})[0]
                state = run.engine.init(weights["params"], weights["model_state"])
            state, missing = load(state)
            if missing and not changes:
                raise ValueError(
                    f"{checkpoint.path} has no {missing[0]!r}, which this optimizer needs. Choose "
                    "another output_dir."
                )
            run.state, run.progress = state, progress
            run.engine.adopt(state)
            run.journal.resume(
                [row for row in rows if row["step"] <= progress.step], Totals(**record["totals"])
            )
            self._base, self._saved_changes = checkpoint.path, None if changes else run.changes
            self.folder.forget_history()
        logger.info("Resumed at step %d from %s.", progress.step, checkpoint.path)
        if changes:
            logger.warning("Going on with new settings: %s.", "; ".join(changes))
