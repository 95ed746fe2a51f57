"""`fit`: a loop of steps, with evaluation, the user's hooks and saves after each."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

from jaxdist.training.display import Display
from jaxdist.training.feed import Feed, Loaded, Position
from jaxdist.training.journal import StepResult
from jaxdist.training.keeper import Keeper
from jaxdist.training.params import TrainingParams
from jaxdist.training.pilot import Pilot
from jaxdist.training.run import Run, uninterrupted

logger = logging.getLogger("jaxdist")


@dataclasses.dataclass
class Loop:
    """One call of `fit`."""

    run: Run
    pilot: Pilot
    training: TrainingParams
    feed: Feed
    keeper: Keeper | None
    validate: Callable[[], dict[str, float]] | None
    hooks: Sequence[Callable[[StepResult], object]]
    base_rate: float | None
    display: Display

    def fit(self) -> None:
        """Trains to the end of the run."""
        run = self.run
        self._set_length()
        # Bad data is found before the first evaluation compiles.
        if self._upcoming() and run.progress.evaluated is None:
            run.journal.start_clock()
            if self._evaluate(patience=True, plateau=False):
                self._save()
        while self._step():
            pass
        run.journal.catch_up()
        run.raise_if_failing()
        if run.flush() or run.progress.evaluated != run.progress.step:
            self._evaluate(patience=False, plateau=False)
        self.pilot.conclude()
        self._save()

    def _set_length(self) -> None:
        progress, length = self.run.progress, self.feed.length
        if (
            self.run.schedule.needs_length
            and progress.step
            and progress.length not in (None, length)
        ):
            logger.warning(
                "The %s schedule stretches from %s steps to %s, so the rate jumps at step %d.",
                self.run.schedule.name,
                progress.length,
                length,
                progress.step + 1,
            )
        progress.length = length

    def _upcoming(self) -> tuple[Loaded, Position] | None:
        progress = self.run.progress
        if 0 < self.training.patience <= progress.patience.stale:
            logger.info("Stopped early: the best evaluation was at step %s.", progress.best.step)
            return None
        with self.run.monitor.timeline.doing("input"):
            return self.feed.upcoming(progress.position, progress.step)

    def _step(self) -> bool:
        run, training = self.run, self.training
        # An interrupt waits for the step's evaluation and hooks too, which would not come again.
        with uninterrupted():
            if not (upcoming := self._upcoming()):
                return False
            loaded, after = upcoming
            result = self.pilot.step(loaded, after)
            self.feed.advance()
            if self.feed.is_end(after, result.step):  # so that the last evaluation sees all of it
                run.flush()
            at_interval = not after.offset and after.epoch % training.save_interval == 0
            every = training.eval_interval
            evaluate = result.step % every == 0 if every else at_interval
            best = evaluate and self._evaluate(patience=True, plateau=True)
            if at_interval or best:
                self._save()
            run.raise_if_failing()
            for hook in self.hooks:
                hook(result)
            if self.keeper:
                self.keeper.save_if_due()
        self.display.show(run.journal.rows)
        return True

    def _evaluate(self, *, patience: bool, plateau: bool) -> bool:
        """Evaluates, and says whether the result is the best so far."""
        if not self.validate:
            return False
        run, training, progress = self.run, self.training, self.run.progress
        results = self.validate()
        value = results[training.best_metric]
        if run.journal.rows:
            run.journal.rows[-1]["validation"] = results
        payload = run.journal.totals.payload_bytes
        if payload == progress.evaluated_payload:  # in mid-round there is nothing new to judge
            patience = plateau = False
        progress.best = progress.best.after(progress.step, value, training.best_mode)
        if patience:
            progress.patience = progress.patience.after(progress.step, value, training.best_mode)
        if plateau and training.lr_scheduler == "plateau":
            options = {"mode": training.best_mode, **(training.scheduler_params or {})}
            progress.plateau = progress.plateau.after(value, options, self.base_rate)
        progress.evaluated, progress.evaluated_payload = progress.step, payload
        run.changes += 1
        self.display.evaluated(progress.step, training.best_metric, value)
        return progress.best.step == progress.step and progress.best.checkpoint is None

    def _save(self) -> None:
        if self.keeper:
            self.keeper.save()
