"""Measures a trainer's memory, and plans its step under `DistributedConfig.memory`."""

import functools
import logging
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxdist.cluster.job import this_job
from jaxdist.collectives import per_device
from jaxdist.memory import Budget, Reading
from jaxdist.monitor.programs import abstract
from jaxdist.training.batches import Batch
from jaxdist.training.blueprint import Blueprint
from jaxdist.training.engine import Engine
from jaxdist.training.rehearsal import bytes_on_a_device
from jaxdist.training.run import Run
from jaxdist.training.traits import Traits, traits_of
from jaxdist.tuning.plan import Layout, Plan
from jaxdist.tuning.planner import Footprint, Freedom, NoPlanError, choose_layout, use_of_the_rest

logger = logging.getLogger("jaxdist")


class Budgeting:
    """Every process makes the same calls."""

    def __init__(
        self, run: Run, blueprint: Blueprint, engine_for: Callable[[Plan], Engine]
    ) -> None:
        self._run, self._blueprint, self._engine_for = run, blueprint, engine_for
        self._footprints: dict[tuple[Layout, str], Footprint] = {}
        self._batches: dict[str, Batch] = {}
        """The shapes that a plan must fit, the usual batch's first."""
        self.batch_copies = 1
        """2 in `fit`, which loads the next batch before it launches a step."""
        self._traits: dict[str, Traits] = {}
        self._seen: set[Any] = set()
        self._read_at = run.monitor.clock()

    def traits(self, batch: Batch) -> Traits:
        """The loss's, on a batch of these shapes."""
        if (key := str(batch)) not in self._traits:
            self._traits[key] = traits_of(self._blueprint, self._run, batch)
        return self._traits[key]

    def replan(self, plan: Plan, usual: Batch) -> tuple[Plan, Budget | None]:
        """The plan for the strategy's budget now. `usual` is a whole batch, evenly shared."""
        self._batches = {str(usual): usual} | self._batches
        budget = self._budget(plan)
        return (self._plan_for(plan, budget) if budget else plan), budget

    def make_room(self, plan: Plan, usual: Batch, batch: Batch) -> Plan:
        """`plan`, or a tighter one if `batch` has a new shape that would not fit it."""
        leaves, structure = jax.tree.flatten(batch)
        key = self.batch_copies, structure, *(x.shape for x in leaves)
        if batch.counts is not None or key in self._seen:
            return plan
        assert plan.layout and plan.budget_mb and plan.planned_mb
        self._seen.add(key)
        like = jax.tree.map(abstract, batch)
        self._batches = {str(usual): usual, **self._batches, str(like): like}
        room = max(plan.budget_mb, plan.planned_mb)
        if self._measure(plan, plan.layout).total <= room:
            return plan
        return self._plan_for(plan, Budget(room, "a batch of another shape has come"))

    def _plan_for(self, plan: Plan, budget: Budget) -> Plan:
        run, usual = self._run, next(iter(self._batches.values()))
        traits = self.traits(usual)
        rows = jax.tree.leaves(usual.even)[0].shape[0] // run.mesh.size
        freedom = Freedom(
            rows if traits.splits_exactly else 1,
            traits.has_layers,
            self._blueprint.config.can_shard and run.mesh.shape["local"] > 1,
        )
        try:
            layout = choose_layout(budget, freedom, functools.partial(self._measure, plan))
        except NoPlanError as error:
            if plan.budget_mb is None:
                raise
            layout = error.smallest
            if self._measure(plan, layout).total != plan.planned_mb:
                logger.warning("%s The run goes on with that.", error)
        footprint = self._measure(plan, layout)
        if layout != plan.layout or plan.budget_mb is None:
            logger.info(
                "Planned %s in %.1f MB of a budget of %.1f MB: %s.",
                *(layout, footprint.total, budget.mb, budget.reason),
            )
            plan = plan.replace(batch_sizes=None)  # they were whole micro-batches
        rest = use_of_the_rest(budget, footprint)
        return plan.replace(
            layout=layout, planned_mb=footprint.total, budget_mb=max(budget.mb, 1e-3), **rest
        )

    def _measure(self, plan: Plan, layout: Layout) -> Footprint:
        """The most that any batch so far needs."""
        found = []
        for key, batch in self._batches.items():
            if (layout, key) not in self._footprints:
                own = self._footprint(self._engine_for(plan.replace(layout=layout)), batch)
                self._footprints[layout, key] = Footprint(*this_job().decide(lambda x: x[0], own))
            own, copies = self._footprints[layout, key], self.batch_copies
            scratch = self.traits(batch).scratch_bytes * self._run.mesh.shape["local"] / 1e6
            more = scratch / layout.micro_batches
            if self._blueprint.config.dynamic_batching:  # padding, and a sum of gradients
                copies *= 2
                more += own.communication / 2 * (layout.micro_batches == 1)
            found.append(own._replace(batch=copies * own.batch, working=own.working + more))
        return max(found, key=lambda footprint: footprint.total)

    def _budget(self, plan: Plan) -> Budget | None:
        run, strategy, monitor = self._run, self._blueprint.config.memory, self._run.monitor
        assert strategy
        monitor.share()
        window, self._read_at = monitor.clock() - self._read_at, monitor.clock()

        def decide(everyone: list[Any]) -> Budget | None:
            # Each device's capacity and use, from its process unless telemetry says otherwise.
            measured = {device: facts for own in everyone for device, *facts in own}
            recorded = monitor.telemetry.values("memory_usage", window)
            nodes = [[device.id for device in node] for node in run.mesh.devices]
            shares = [[recorded.get(d) or [measured[d][1]] for d in node] for node in nodes]
            return strategy.budget(
                Reading(
                    min(sum(measured[d][0] for d in node) for node in nodes),
                    tuple(max(values[-1] for values in node) for node in shares),
                    max(max(values) for node in shares for values in node),
                    plan.planned_mb,
                    plan.budget_mb,
                )
            )

        state = bytes_on_a_device(run.state) / 1e6
        planned = plan.planned_mb / run.mesh.shape["local"] if plan.planned_mb else state
        own = list(_device_memory(run.mesh.local_devices, planned, state))
        decided = this_job().decide(decide, own)
        return decided and Budget(*decided)

    def _footprint(self, engine: Engine, batch: Batch) -> Footprint:
        run = self._run
        shardings = jax.tree.broadcast(per_device.shardings(engine.specs, run.mesh), run.state)
        state = jax.tree.map(
            lambda x, s: abstract(x).update(sharding=s),
            run.state,
            shardings,
        )
        working = engine.working_bytes(state, run.frozen, batch, run.current_knobs())
        sizes = [bytes_on_a_device(x) for x in ((state, run.frozen), batch, [state.params] * 2)]
        return Footprint(*(n * run.mesh.shape["local"] / 1e6 for n in (*sizes, working)))


def _device_memory(devices: list[Any], planned_mb: float, state_mb: float) -> Iterator[list[float]]:
    """Each device's id, its megabytes, and the share of them that a step needs."""
    for device in devices:
        if (stats := device.memory_stats()) and stats.get("bytes_limit"):
            capacity = stats["bytes_limit"] / 1e6
            others = max(stats["bytes_in_use"] / 1e6 - state_mb, 0)
        else:  # processors share what the host can still give
            capacity, others = _host_megabytes() / len(devices) + state_mb, 0
        yield [device.id, capacity, min((planned_mb + others) / capacity, 1.0)]


def _host_megabytes() -> float:
    """What this process can still allocate, under its own limits and its container's."""
    used, free = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    limits = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", used.rss)}
    for kind, taken in limits.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(limit - taken)
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        free.append(int(text) - used.rss)
    return max(min(free), 1) / 1e6
