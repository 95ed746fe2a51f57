"""Compiles a `Step` for a mesh, when devices synchronise at every step."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax import P
from jax.sharding import Mesh

from jaxdist.collectives import per_device
from jaxdist.collectives.all_reduce import all_reduce
from jaxdist.collectives.axes import Axes
from jaxdist.mesh import AXES
from jaxdist.monitor.programs import Program
from jaxdist.optim.scheduled import Knobs
from jaxdist.training.batches import Batch
from jaxdist.training.compiler import Compiler
from jaxdist.training.info import Info
from jaxdist.training.overlap import Overlap
from jaxdist.training.step import State, Step
from jaxdist.trees import PyTree


class Engine(Protocol):
    """Runs steps. It consumes the state that it is given, and need not wait for the devices."""

    specs: State
    """How the state is laid out."""

    def init(self, params: PyTree, model_state: PyTree) -> State:
        """The first state; it consumes its arguments."""

    def adopt(self, state: State) -> None:
        """Prepares to go on from a state that was restored."""

    def step(
        self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs, number: int
    ) -> tuple[State, Info, list[jax.Array]]:
        """Step `number`, from 1. Also returns the meter readings of its other programs."""

    def flush(self, state: State) -> tuple[State, list[jax.Array]]:
        """Brings every replica's progress into `state.params`."""

    def working_bytes(self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs) -> int:
        """What a step needs on one device beyond these, which may be shapes. It compiles."""


class EveryStep:
    """One program per step. With `overlap`, its exchange is cut into several (see `Overlap`)."""

    def __init__(
        self,
        step: Step,
        compiler: Compiler,
        like: tuple[PyTree, PyTree],
        *,
        shard: bool,
        overlap: bool,
    ) -> None:
        self._step, self._compiler = step, compiler

        def init(params: PyTree, model_state: PyTree) -> State:
            return per_device.stack(step.init(params, model_state), compiler.mesh.size)

        shapes = jax.eval_shape(init, *like)
        self.specs = per_device.partition_specs(shapes, AXES)
        self._own_optimizer = per_device.is_per_device(shapes.sync.optimizer)
        if shard:
            optimizer = optimizer_specs(shapes.sync.optimizer, compiler.mesh)
            self.specs = self.specs._replace(sync=self.specs.sync._replace(optimizer=optimizer))
        self._init = compiler.jit(init, self.specs, donate=(0, 1))
        self.program = self._compile(self._exchange)
        inside = per_device.partition_specs(self._inside(shapes), AXES)
        self._in_specs = inside, P(), P(AXES), P()
        self._overlap = (
            Overlap(self._exchange, self._in_specs, compiler, self._compile) if overlap else None
        )

    def init(self, params: PyTree, model_state: PyTree) -> State:
        return self._init(params, model_state)

    def adopt(self, state: State) -> None:
        pass

    def step(
        self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs, number: int
    ) -> tuple[State, Info, list[jax.Array]]:
        if self._overlap:
            last, carried = self._overlap.start(self._inside(state), frozen, batch, knobs)
            state, info = last(state, frozen, batch, knobs, *carried)
        else:
            state, info = self.program(state, frozen, batch, knobs)
        return state, info, []

    def flush(self, state: State) -> tuple[State, list[jax.Array]]:
        return state, []

    def working_bytes(self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs) -> int:
        return self.program.working_bytes(state, frozen, batch, knobs)

    def _inside(self, state: State) -> State:
        """A shared optimizer stays outside `shard_map`, where XLA splits it as it is sharded."""
        if self._own_optimizer:
            return state
        return state._replace(sync=state.sync._replace(optimizer=None))

    def _exchange(
        self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs, buckets: int = 1
    ) -> Any:
        axes = dataclasses.replace(Axes.of(AXES), buckets=buckets)
        return *self._step.exchange(state, frozen, batch, knobs, axes), axes.meter.digits()

    def _compile(self, exchange: Callable[..., Any]) -> Program:
        """The step around `exchange`, which also gets the program's further arguments."""
        step, on_each = self._step, self._compiler.on_each_device

        def mean_loss(state: State, frozen: PyTree, batch: Batch) -> jax.Array:
            means, weight = step.objective.value(step.inputs(state, frozen), batch)
            share = 1.0 if weight is None else weight
            loss, total = all_reduce((means.loss * share, share), AXES)
            return loss / total

        def run(
            state: State, frozen: PyTree, batch: Batch, knobs: Knobs, *carried: Any
        ) -> tuple[State, Info]:
            inside, specs = self._inside(state), self._in_specs
            mapped = on_each(exchange, (*specs, *[P()] * len(carried)), (P(), specs[0].sync, P()))
            exchanged, sync, sent = mapped(inside, frozen, batch, knobs, *carried)
            if not self._own_optimizer:
                sync = sync._replace(optimizer=state.sync.optimizer)

            def value_fn(params: PyTree) -> jax.Array:  # for line searches
                loss = on_each(mean_loss, specs[:3], P())
                return loss(inside._replace(params=params), frozen, batch)

            return step.commit(state, exchanged, sync, knobs, sent, value_fn=value_fn)

        return self._compiler.program(run, (self.specs, P()), (0,), is_step=True)


def optimizer_specs(shapes: PyTree, mesh: Mesh) -> PyTree:
    """Splits each array's first axis that divides among a node's devices."""

    def spec(like: Any) -> P:
        fits = (i for i, n in enumerate(like.shape) if n and n % mesh.shape["local"] == 0)
        return P() if (axis := next(fits, None)) is None else P(*[None] * axis, "local")

    return jax.tree.map(spec, shapes)
