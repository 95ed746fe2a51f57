"""For callers who own the parameters, and compute each device's gradient themselves."""

import dataclasses
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdist.checkpoint.manager import SmartCheckpointManager
from jaxdist.checkpoint.policy import SavePolicy
from jaxdist.cluster.job import require_same, this_job
from jaxdist.cluster.startup import initialize
from jaxdist.compression.plan import compression_plan
from jaxdist.mesh import make_mesh
from jaxdist.monitor.monitor import Monitor
from jaxdist.optim.sync import require_optimizer
from jaxdist.training.compiler import Compiler
from jaxdist.training.config import DistributedConfig
from jaxdist.training.gradient_programs import GradientPrograms, GradientState, Kept, Model
from jaxdist.training.monitored import Monitored
from jaxdist.training.run import uninterrupted
from jaxdist.training.soundness import refuse_unsound, require_kind
from jaxdist.training.tuner import Tuner
from jaxdist.trees import PyTree
from jaxdist.tuning.plan import Plan
from jaxdist.tuning.search import Choice, scaled
from jaxdist.values import Value

logger = logging.getLogger("jaxdist")


@dataclasses.dataclass(frozen=True)
class TrainingStepResult(Value):
    """What a `train_step` did.

    Args:
        step_time: its seconds, with the wait for the gradients that it was given.
        compression_ratio: this step's payload over exact training's.
        batch_size_adjusted: whether the trainer's `batch_sizes` have just changed.
        metrics: `grad_norm`, `wire_bytes`, and `skipped`: 1 if the mean will not be applied.
    """

    step: int
    step_time: float
    compression_ratio: float
    batch_size_adjusted: bool
    metrics: dict[str, float]


class GradientTrainer(Monitored):
    """Compresses and reduces gradients, and applies their mean. It keeps no parameters.

    With several processes, each makes the same calls. It never donates the caller's arrays.
    """

    _kept: Kept | None
    _last_total: int
    _since: float | None

    def __init__(
        self,
        config: DistributedConfig,
        optimizer: Any,
        checkpoints: SmartCheckpointManager | None = None,
    ) -> None:
        require_kind("config", config, DistributedConfig)
        if checkpoints is not None:
            require_kind("checkpoints", checkpoints, SmartCheckpointManager)
        require_optimizer(optimizer)
        refuse_unsound(config, gradients_only=True)
        initialize()
        self.config, self.optimizer, self.checkpoints = config, optimizer, checkpoints
        self.mesh = make_mesh(config.node_size, num_devices=config.num_devices)
        self._untuned = optimizer
        self._chosen: Choice | None = None
        self._programs: GradientPrograms | None = None
        self._start_afresh()

    def register_model(self, params: PyTree) -> None:
        """Records the parameters' structure, shapes and dtypes. The run starts afresh."""
        model = Model.of(params)
        require_same({"models": model.described(), "configs": self.config.to_dict()})
        if self.monitor.totals.steps:
            self._start_afresh()
        self.monitor.exact_bytes = compression_plan(model.like, self.config.compressor).exact_bytes
        self._build(model)
        self._state = self._registered.init(params)

    def train_step(
        self, gradients: PyTree, weights: Sequence[float] | None = None
    ) -> TrainingStepResult:
        """Reduces the devices' gradients, and keeps their mean in the place of any earlier one.

        Args:
            gradients: each leaf has a first axis over the devices: all, or this process's.
            weights: how many examples each of those covers. By default they count equally.
        """
        programs, monitor, began = self._registered, self.monitor, time.perf_counter()
        stacked, placed = programs.place(gradients, weights)
        with monitor.timeline.doing("devices"), uninterrupted():
            with this_job().watchdog.stepping(self.config.communication_timeout_ms / 1e3):
                self._kept, reduction, info = programs.reduce(
                    stacked, placed, self._state.reduction
                )
                self._state = self._state._replace(reduction=reduction)
                reading, sizes = programs.read(info)
            norm, totals = float(reading.fields["grad_norm"][0]), monitor.totals
            self._usable = bool(np.isfinite(norm) and reading.fields.get("weight", 1))
            totals.steps, totals.skipped = totals.steps + 1, totals.skipped + (not self._usable)
            monitor.count(reading.sent.payload, reading.sent.wire)
            totals.examples += sum(sizes or ())
            totals.seconds += (now := time.perf_counter()) - (self._since or began)
            self._since, monitor.batch_sizes = now, sizes or ()
        if not np.isfinite(norm):
            logger.warning("The gradient of step %d, or its norm, is not finite.", totals.steps)
        adjusted = self._tune(totals.steps, sizes)
        metrics = {"grad_norm": norm, "wire_bytes": reading.sent.wire, "skipped": 1 - self._usable}
        ratio = reading.sent.payload / monitor.exact_bytes
        return TrainingStepResult(totals.steps, now - began, ratio, adjusted, metrics)

    @property
    def reduced_gradients(self) -> PyTree:
        """The mean that is kept, or `None`."""
        return self._kept and self._registered.mean(self._kept)

    def take_reduced_gradients(self) -> PyTree:
        """The mean that is kept, or `None`. It is kept no longer."""
        mean, self._kept = self.reduced_gradients, None
        return mean

    def apply_reduced_gradients(self, params: PyTree) -> tuple[PyTree, int]:
        """The updated parameters, and how many leaves were updated: all, or none."""
        programs = self._registered
        if self._kept is None:
            raise ValueError(
                "There is no reduced gradient: it was applied or taken. Call train_step first."
            )
        trained = programs.model.pick(params, "params", others_allowed=True)
        if not self._usable:
            self._kept = None
            return params, 0
        with uninterrupted():
            updated, optimizer = programs.apply(self._kept, self._state.optimizer, trained)
            self._state, self._kept = self._state._replace(optimizer=optimizer), None
        return programs.model.put(params, updated), len(programs.model.shapes)

    def checkpoint_due(self) -> bool:
        """Whether to save now. Without a manager, that is every 1,000 steps."""
        if not (step := self.monitor.totals.steps):
            return False
        if self.checkpoints is None:
            return SavePolicy().due_at_step(step, step - 1)
        return self.checkpoints.should_checkpoint(step, unstable=self.monitor.telemetry.unstable())

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """How many examples each device should take next; empty until `weights` were given."""
        return self.plan.batch_sizes or self._usual

    @property
    def state(self) -> GradientState:
        """A copy of all that is needed to go on, to save beside the parameters. It can be set."""
        record = {
            "totals": dataclasses.asdict(self.monitor.totals),
            "plan": self.plan.to_json(),
            "chosen": json.dumps(self._chosen and self._chosen[1:]),
        }
        return self._registered.copy(self._state)._replace(record=record)

    @state.setter
    def state(self, state: Any) -> None:
        adopted = self._registered.adopt(state, self._state)
        chosen = json.loads(state.record["chosen"])
        if chosen != (self._chosen and list(self._chosen[1:])):
            if (chosen and chosen[1]) or (self._chosen and self._chosen.custom):
                raise ValueError(
                    "This state's optimizer and this trainer's come from different searches: first "
                    "call optimize_hyperparameters as for that state, or use a new trainer."
                )
            values = chosen[0] if chosen else {"scale": 1.0}
            self._adopt(Choice(scaled(self._untuned, values["scale"]), values, custom=False))
        self._state, self._kept = adopted, None
        self.monitor.totals = dataclasses.replace(self.monitor.totals, **state.record["totals"])
        plan = Plan.from_json(state.record["plan"])
        fits = self.config.dynamic_batching and len(plan.batch_sizes or ()) == self.mesh.size
        plan = plan if fits else plan.replace(batch_sizes=None)
        self._follow(plan if self.config.adaptive_communication else plan.replace(strategy=None))

    def optimize_hyperparameters(
        self,
        trial: Callable[[Any], float] | None = None,
        *,
        space: Callable[[Any], Any] | None = None,
        n_trials: int = 20,
        seed: int = 0,
    ) -> Any:
        """With `auto_tuning`, adopts and returns the optimizer for which `trial` gives the least.

        Args:
            trial: `optimizer -> loss`; it trains briefly, on its own copy of the model.
            space: `optuna trial -> optimizer`. By default this optimizer's rate is searched. After
                a search of your own space, call `register_model` again.
        """
        if not self.config.auto_tuning:
            return self.optimizer
        self._adopt(self._search(self._untuned, trial, space, n_trials, seed))
        return self.optimizer

    def _start_afresh(self) -> None:
        self._compiler = Compiler(self.mesh, deterministic=False)
        interval = self.config.bandwidth_monitor_interval
        self.monitor = Monitor(self.mesh, self._compiler.launches, interval, steps_ahead=0)
        self.plan, self._tuner = Plan(), Tuner(self.config, self.monitor)
        self._kept, self._usable, self._since = None, False, None
        self._last_total = 0
        self._usual: tuple[int, ...] = ()
        """The devices' examples in the last whole batch."""

    def _adopt(self, choice: Choice) -> None:
        self._chosen, self.optimizer = choice, choice.optimizer
        if choice.custom:  # another optimizer's state means nothing to it, and it needs the weights
            self._programs = self._kept = None
        elif self._programs:
            self._build(self._programs.model)

    def _catch_up(self) -> None:
        pass  # train_step waits for its reduction

    @property
    def _registered(self) -> GradientPrograms:
        if self._programs is None:
            raise ValueError("Call register_model(params) first.")
        return self._programs

    def _build(self, model: Model) -> None:
        reduction = self.config.reduction(seed=0)
        reduction = dataclasses.replace(
            reduction, strategy=self.plan.strategy or reduction.strategy
        )
        shard = self.config.shard_optimizer_state
        self._programs = GradientPrograms(model, self.optimizer, reduction, self._compiler, shard)

    def _follow(self, plan: Plan) -> None:
        before, self.plan = self.plan, plan
        if plan.strategy != before.strategy:
            self._build(self._registered.model)
            self.monitor.forget_steps()

    def _tune(self, step: int, sizes: tuple[int, ...] | None) -> bool:
        monitor, plan, rule = self.monitor, self.plan, self.config.dynamic_batching
        link = monitor.launched(sum(sizes or ()), found_idle=True)
        # A whole batch has the usual total, or one that has come twice in a row.
        total, before, self._last_total = sum(sizes or ()), self._last_total, sum(sizes or ())
        if whole := bool(total and (total in (before, sum(self.batch_sizes)) or not self._usual)):
            self._usual = sizes or ()
            if total != sum(self.batch_sizes):
                plan = self.plan = plan.replace(batch_sizes=None)
        monitor.timeline.switch("aside")
        if link:
            monitor.measure_link()
            plan = self._tuner.strategy(plan, step)
        if rule and whole and self._tuner.batch_sizes_due(step) and rule.allows(self._usual):
            plan = self._tuner.batch_sizes(plan, step, self._usual, unit=1)
        monitor.timeline.switch("host")
        adjusted = plan.batch_sizes != self.plan.batch_sizes
        self._follow(plan)
        return adjusted
