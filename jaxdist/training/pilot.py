"""Takes a trainer's steps, and between them measures the run and applies the tuners' plans."""

import functools
import logging

import jax

from jaxdist.collectives import per_device
from jaxdist.monitor.stats import Profile
from jaxdist.training.batches import Batch, Shares
from jaxdist.training.blueprint import Blueprint
from jaxdist.training.budgeting import Budgeting
from jaxdist.training.compiler import Compiler
from jaxdist.training.engine import Engine
from jaxdist.training.feed import Loaded, Position
from jaxdist.training.journal import StepResult
from jaxdist.training.loader import Loader
from jaxdist.training.rehearsal import Rehearsal
from jaxdist.training.run import Run
from jaxdist.training.tuner import Tuner
from jaxdist.tuning.batching import DynamicBatching, micro_batch_size
from jaxdist.tuning.plan import Plan

logger = logging.getLogger("jaxdist")

_PROFILE_REPEATS = 3


class Pilot:
    """Every process makes the same calls, so all measure and switch at the same steps."""

    def __init__(self, run: Run, blueprint: Blueprint, compiler: Compiler, loader: Loader) -> None:
        self._run, self._blueprint, self._compiler, self._loader = run, blueprint, compiler, loader
        self._config, self._monitor = blueprint.config, run.monitor
        self._engines = {(run.progress.plan.strategy, run.progress.plan.layout): run.engine}
        self._tuner = Tuner(self._config, run.monitor)
        self._budgeting = Budgeting(run, blueprint, self._engine_for)
        self._usual: Batch | None = None
        """The shapes of a whole batch, evenly shared."""
        self._rehearsals: dict[object, Rehearsal] = {}

    def step(self, loaded: Loaded, position: Position | None = None) -> StepResult:
        """As `Run.step`."""
        run, monitor, config = self._run, self._monitor, self._config
        self._budgeting.batch_copies = 1 if position is None else 2
        if self._usual is None and (config.memory or config.dynamic_batching):
            with monitor.timeline.doing("aside"):
                self._prepare(loaded)
        if config.memory and self._usual:
            plan = self._budgeting.make_room(run.progress.plan, self._usual, loaded.batch)
            if plan is not run.progress.plan:
                run.settle()
                self.apply(plan)
        found_idle = run.journal.is_idle()
        with monitor.timeline.doing("devices"):
            result = run.step(loaded, position)
        monitor.batch_sizes = loaded.sizes
        step, every = result.step, self._blueprint.training.profile_interval
        profile = bool(every) and step % every == 0
        link = monitor.launched(loaded.examples, found_idle) or profile
        period = config.memory.period(config.bandwidth_monitor_interval) if config.memory else None
        memory, sizes = period is not None and step % period == 0, self._tuner.batch_sizes_due(step)
        if link or memory or sizes:
            run.settle()
            with monitor.timeline.doing("aside"):
                plan = run.progress.plan
                if profile:
                    self._profile(step, loaded.batch)
                elif link:
                    monitor.measure_link()
                plan = self._tuner.strategy(plan, step) if link else plan
                plan = self._replan_memory(plan) if memory else plan
                if sizes:
                    plan = self._tuner.batch_sizes(plan, step, self._sizes(plan), self._unit(plan))
                self.apply(plan)
        return result

    def apply(self, plan: Plan) -> None:
        """Makes the coming steps follow `plan`."""
        run, engine = self._run, self._engine_for(plan)
        if plan != run.progress.plan:
            run.progress.plan = plan
            run.changes += 1
        run.journal.steps_ahead = plan.steps_ahead
        if plan.budget_mb:  # a measurement holds two arrays, where the step has its gradient
            spare = (plan.budget_mb - (plan.planned_mb or 0)) * 1e6 / run.mesh.shape["local"]
            self._monitor.link.most_bytes = int(max(spare, 0) + self._monitor.exact_bytes) // 2
        if engine is not run.engine:
            if engine.specs != run.engine.specs:
                shardings = per_device.shardings(engine.specs, run.mesh)
                run.state = jax.jit(lambda x: x, out_shardings=shardings)(run.state)
            run.engine = engine
            engine.adopt(run.state)
            self._monitor.forget_steps()
        self._loader.shares = None
        if sizes := plan.batch_sizes:
            even, unit = sum(sizes) // len(sizes), self._unit(plan)
            self._loader.shares = Shares(sizes, unit, self._rule.capacity(even, unit))

    def resume(self, plan: Plan) -> None:
        """As `apply`, for a checkpoint's plan, whose batch is yet to be seen."""
        self._usual = None
        self.apply(plan)

    def conclude(self) -> None:
        """At the end of `fit`: leaves the report something to say of the link and the processes."""
        self._run.settle()
        with self._monitor.timeline.doing("aside"):
            self._monitor.conclude()

    @functools.cached_property
    def _rule(self) -> DynamicBatching:
        return self._config.dynamic_batching or DynamicBatching()

    def _prepare(self, loaded: Loaded) -> None:
        run, plan = self._run, self._run.progress.plan
        usual = self._loader.usual_batch(loaded)
        if self._config.dynamic_batching:
            self._rule.check_share(_rows(usual) // run.mesh.size)
            if why := self._why_not_uneven(usual):
                raise ValueError(f"dynamic_batching cannot be combined with {why}.")
        self._usual = usual
        try:
            if self._config.memory and plan.budget_mb is None:
                self.apply(self._replan_memory(plan))
        except ValueError:
            self._usual = None
            raise

    def _why_not_uneven(self, usual: Batch) -> str | None:
        if self._budgeting.traits(usual).has_collective:
            return "a loss that contains a collective: devices would call it unequally often"
        if not self._loader.same_data:
            return "per_process_batches: examples cannot move between processes"
        return "local_steps or async_param_updates" if self._config.apart else None

    def _replan_memory(self, plan: Plan) -> Plan:
        assert self._usual
        plan, budget = self._budgeting.replan(plan, self._usual)
        if not (budget and budget.node_costs) or self._config.dynamic_batching:
            return plan
        splits = self._budgeting.traits(self._usual).splits_exactly
        if not splits or self._why_not_uneven(self._usual):
            return plan
        costs = [cost for cost in budget.node_costs for _ in range(self._run.mesh.shape["local"])]
        sizes = tuple(self._rule.spread(_rows(self._usual), costs, self._unit(plan)))
        if sizes != self._sizes(plan):
            logger.info("Batch sizes are %s: %s.", list(sizes), budget.reason)
        return plan.replace(batch_sizes=sizes if len(set(sizes)) > 1 else None)

    def _sizes(self, plan: Plan) -> tuple[int, ...]:
        devices = self._run.mesh.size
        return plan.batch_sizes or (_rows(self._usual) // devices,) * devices

    def _unit(self, plan: Plan) -> int:
        micro_batches = self._blueprint.planned(plan).objective.micro_batches
        return micro_batch_size(sum(sizes := self._sizes(plan)) // len(sizes), micro_batches)

    def _engine_for(self, plan: Plan) -> Engine:
        if (key := (plan.strategy, plan.layout)) not in self._engines:
            self._engines[key] = self._blueprint.planned(plan).engine(self._compiler)
        return self._engines[key]

    def _profile(self, step: int, batch: Batch) -> None:
        run, monitor, plan = self._run, self._monitor, self._run.progress.plan
        blueprint = self._blueprint.planned(plan)
        if plan.layout not in self._rehearsals:
            shape = run.mesh.shape["node"], run.mesh.shape["local"]
            self._rehearsals[plan.layout] = Rehearsal(blueprint, run.mesh.local_devices, shape)
        rehearsal, pace = self._rehearsals[plan.layout], monitor.pace()
        inputs = rehearsal.local(run.inputs())
        compute, grads = rehearsal.gradient(
            inputs, rehearsal.local(batch, rows=True), _PROFILE_REPEATS
        )
        update = rehearsal.update(inputs, grads, _PROFILE_REPEATS)
        rounds = blueprint.config.local_steps
        period = rounds.period(step) if rounds else 1
        rest = rehearsal.rest(blueprint.config, inputs, grads, _PROFILE_REPEATS, period=period)
        monitor.compute_seconds = compute
        monitor.measure_link()
        monitor.profile = Profile(
            step=step,
            input=pace and pace.input,
            compute=compute,
            compress=max(rest.seconds - update, 0.0),
            communicate=monitor.collective_seconds or 0.0,
            update=update,
            save=pace and pace.save,
        )
        run.journal.rows[-1]["profile"] = monitor.profile.phases()


def _rows(batch: Batch | None) -> int:
    assert batch
    return jax.tree.leaves(batch.even)[0].shape[0]
