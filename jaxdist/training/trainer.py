"""The trainer that users call. It wires the parts together and holds no logic of a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdist.cluster.job import require_same
from jaxdist.cluster.startup import initialize
from jaxdist.training.assembly import Assembly
from jaxdist.training.batches import rows_of
from jaxdist.training.config import DistributedConfig
from jaxdist.training.display import Display
from jaxdist.training.evaluation import Evaluator
from jaxdist.training.feed import SAME_DATA, Feed, read_pass
from jaxdist.training.hooks import Hook
from jaxdist.training.journal import StepResult
from jaxdist.training.keeper import Keeper, Resume
from jaxdist.training.loader import Loader
from jaxdist.training.loop import Loop
from jaxdist.training.monitored import Monitored
from jaxdist.training.params import TrainingParams
from jaxdist.training.pilot import Pilot
from jaxdist.training.run import uninterrupted
from jaxdist.training.soundness import refuse_unsound, require_kind
from jaxdist.training.sources import Source
from jaxdist.training.weights import copy_out
from jaxdist.trees import PyTree
from jaxdist.tuning.plan import Plan


class Trainer(Monitored):
    """Trains `params` on all devices. With several processes, each makes the same calls.

    Args:
        loss_fn: `(params, batch, key) -> loss`, a scalar mean or a `jd.Output`, written as for one
            device. `key` is each device's, micro-batch's and step's own; evaluation passes `None`.
        optimizer: a ready optax optimizer, or a factory `learning_rate -> optimizer`.
        learning_rate: for a factory: a number or an optax schedule.
        model_state: arrays that the loss gets as `model_state=` and returns in its `Output`.
        frozen: arrays that the loss gets as `frozen=`, never differentiated or sent.
        eval_fn: replaces `loss_fn` in evaluation. It is required there with `model_state`.
        donate: free the caller's `params` instead of keeping a second copy.
        per_process_batches: each process passes its own share of the data, and not all of it.
        tags: plain data that also identifies the run, such as settings that change no shape.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        optimizer: Any,
        config: DistributedConfig | None = None,
        training: TrainingParams | None = None,
        *,
        learning_rate: Any = None,
        model_state: PyTree = None,
        frozen: PyTree = None,
        eval_fn: Callable[..., Any] | None = None,
        donate: bool = False,
        per_process_batches: bool = False,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        self.config = DistributedConfig() if config is None else config
        self.training = TrainingParams() if training is None else training
        require_kind("config", self.config, DistributedConfig)
        require_kind("training", self.training, TrainingParams)
        require_kind("loss_fn", loss_fn, Callable)
        require_kind("eval_fn", loss_fn if eval_fn is None else eval_fn, Callable)
        refuse_unsound(self.config, self.training)
        initialize(self.training.distributed)
        trees = params, model_state, frozen
        parts = self._parts = Assembly(
            loss_fn, trees, optimizer, learning_rate, self.config, self.training
        )
        self.mesh = parts.compiler.mesh
        self._loader = Loader(self.mesh, self.training, per_process_batches)
        self._evaluator = None
        if eval_fn or model_state is None:
            objective = dataclasses.replace(parts.objective, function=eval_fn or loss_fn)
            self._evaluator = Evaluator(objective, parts.compiler, self.training.best_metric)
        tagged = {"tags": {str(k): repr(v) for k, v in (tags or {}).items()}}
        self._run = parts.start(donate)
        self.monitor = self._run.monitor
        self._pilot = Pilot(self._run, parts.blueprint, parts.compiler, self._loader)
        self._keeper = (
            Keeper(self._run, self.training, lambda: parts.identity() | tagged, self._pilot.resume)
            if self.training.output_dir
            else None
        )
        self._feed: Feed | None = None
        self._driven = False

    def step(self, batch: PyTree) -> StepResult:
        """Launches one step on a pytree of arrays with a row per example. It does not wait."""
        self.monitor.timeline.switch("caller")  # as all is from now until the next launch
        loaded = self._loader.for_step(rows_of(batch))
        with uninterrupted():
            result = self._pilot.step(loaded)
        self._run.raise_if_failing()
        if self._keeper and self._driven:
            self._keeper.save_if_due()
        return result

    @contextlib.contextmanager
    def checkpointing(self, resume: Resume = "auto") -> Iterator[int]:
        """For your own loop over `step`: resumes, and gives the number of steps done.

        Inside, `step` saves when that is due, and on SIGTERM. The end of the block is saved too.
        """
        _require_resume(resume)
        keeper = self._require_keeper("checkpointing")
        with keeper.holding(resume):
            self._run.progress.length = self.training.max_steps or self._run.progress.length
            self._driven = True
            try:
                yield self._run.progress.step
            finally:
                self._driven = False
            keeper.save()

    def fit(
        self,
        train: Any = None,
        val: Any = None,
        hooks: Iterable[Hook] = (),
        *,
        resume: Resume = "auto",
        progress: bool = True,
    ) -> list[dict[str, Any]]:
        """Trains to the end of the run, from where it stands, and returns its whole history.

        Args:
            train: arrays, an indexable source, a grain dataset, `position -> iterator of batches`,
                or any iterable of batches.
            val: validation data, of the same kinds.
            hooks: each is called as `hook(trainer, result)` after every step.
            resume: `"force"` goes on from an `output_dir` whose run had other settings.
            progress: show progress on stderr.
        """
        run, loader, hooks = self._run, self._loader, list(hooks)
        _require_resume(resume)
        for hook in hooks:
            require_kind("Each of hooks", hook, Callable)
        refuse_unsound(self.config, self.training, validation=val is not None)
        held_out = None if val is None else loader.open_for_evaluation(val, repeated=True)
        validate = self._evaluation(held_out) if held_out else None
        if self._feed is None or self._feed.train is not train:
            self._feed = Feed(
                train, self.training, loader.open, loader.for_training, loader.same_data
            )
        feed = self._feed
        data = {
            f"training {i or ''}".strip(): loader.identity(s) for i, s in enumerate(feed.sources)
        }
        require_same({SAME_DATA: data})
        data |= {"validation": loader.identity(held_out)} if held_out else {}
        rate = self._parts.optimizer.learning_rate
        with contextlib.ExitStack() as stack:
            if self._keeper:
                stack.enter_context(self._keeper.holding(resume, data))
            display = Display(run.progress.step, feed.length, progress)
            stack.callback(lambda: display.close(run.journal.rows))
            for hook in hooks:
                if hasattr(hook, "close"):
                    stack.callback(hook.close, self)
            stack.callback(self.monitor.timeline.switch, "aside")
            stack.callback(run.journal.stop_clock)
            self.monitor.timeline.switch("host")
            bound = [functools.partial(hook, self) for hook in hooks]
            base_rate = None if callable(rate) else rate
            Loop(
                run,
                self._pilot,
                self.training,
                feed,
                self._keeper,
                validate,
                bound,
                base_rate,
                display,
            ).fit()
        return list(run.journal.rows)

    def evaluate(self, data: Any) -> dict[str, float]:
        """`{"loss": ..., **metrics}` of `params` over `data`, with every example counted once."""
        return self._evaluation(self._loader.open_for_evaluation(data, repeated=False))()

    def flush(self) -> None:
        """Brings what replicas learnt apart (local steps, delayed updates) into `params`."""
        self._run.flush()

    def save(self) -> Path:
        """Writes a checkpoint in `output_dir`, and returns its path once it is on the disk."""
        keeper = self._require_keeper("save")
        path = keeper.save()
        keeper.manager.wait()
        return path

    def restore(self, resume: Resume = "auto") -> int:
        """Loads the newest intact checkpoint in `output_dir`, and returns its step."""
        _require_resume(resume)
        self._require_keeper("restore").restore(resume)
        self._run.progress.length = self.training.max_steps or self._run.progress.length
        return self._run.progress.step

    def optimize_hyperparameters(
        self,
        trial: Callable[[Any], float] | None = None,
        *,
        space: Callable[[Any], Any] | None = None,
        n_trials: int = 20,
        seed: int = 0,
    ) -> Any:
        """As `GradientTrainer`'s, but a run keeps its optimizer: use the result in a new one."""
        scheduled = self._parts.optimizer
        if not self.config.auto_tuning:
            return scheduled.optimizer
        return self._search(scheduled.ready(), trial, space, n_trials, seed).optimizer

    @property
    def history(self) -> Sequence[dict[str, Any]]:
        """The rows of the steps that are known to have ended. It does not wait."""
        return self._run.journal.rows

    @property
    def plan(self) -> Plan:
        """What the tuners have chosen."""
        return self._run.progress.plan

    @property
    def params(self) -> PyTree:
        """A copy of the parameters. Where replicas train apart, the last synchronised ones."""
        return self._parts.objective.static_params.fill(copy_out(self._run.state.params))

    @property
    def model_state(self) -> PyTree:
        """A copy of the model's state."""
        return copy_out(self._run.state.model_state)

    @property
    def ema_params(self) -> PyTree:
        """A copy of the moving average of the parameters; `None` without `ema_decay`."""
        ema = self._run.state.ema
        return None if ema is None else self._parts.objective.static_params.fill(copy_out(ema))

    @property
    def state(self) -> Any:
        """All that is on the devices, for inspection. The next step deletes these arrays."""
        return self._run.state

    def _catch_up(self) -> None:
        self._run.settle()

    def _evaluation(self, source: Source) -> Callable[[], dict[str, float]]:
        evaluator, loader = self._evaluator, self._loader
        if evaluator is None:
            raise ValueError(
                "Evaluating a model with model_state needs Trainer(eval_fn=...), a loss that uses "
                "the state without updating it."
            )

        def evaluate() -> dict[str, float]:
            batches = read_pass(source, 0, 0, loader.load, compare=loader.same_data, whole=True)
            self._run.journal.catch_up()
            layout = self.plan.layout
            with self.monitor.timeline.doing("aside"):
                return evaluator(
                    self._run.inputs(),
                    (x.batch for x, _ in batches),
                    layout.micro_batches if layout else None,
                )

        return evaluate

    def _require_keeper(self, action: str) -> Keeper:
        if self._keeper is None:
            raise ValueError(f"{action}() needs a folder: set TrainingParams(output_dir=...).")
        return self._keeper


def _require_resume(resume: object) -> None:
    if resume not in ("auto", "force"):
        raise ValueError(f"resume={resume!r}: pass 'auto' or 'force'.")
