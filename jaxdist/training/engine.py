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
from jaxdist.monitor.programs import Launches, Program
from jaxdist.optim.scheduled import Knobs
from jaxdist.training.batches import Batch
from jaxdist.training.info import Info
from jaxdist.training.step import State, Step
from jaxdist.trees import PyTree

# XLA's switches for GPUs. Its CPU and TPU programs are deterministic as they are.
_DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}


@dataclasses.dataclass(frozen=True, eq=False)
class Compiler:
    """Makes every program of a trainer. With `rehearsed`, a mesh's shape, they send nothing."""

    mesh: Mesh
    deterministic: bool
    rehearsed: tuple[int, int] | None = None
    launches: Launches = dataclasses.field(default_factory=Launches)

    def program(
        self,
        function: Callable[..., Any],
        out_specs: PyTree,
        donate: tuple[int, ...] = (),
        *,
        is_step: bool = False,
    ) -> Program:
        """As `jit`, for a part of a step, which the monitor follows."""
        options = self._options(out_specs, donate)
        return Program(function, self.launches, is_step, self.rehearsed, **options)

    def jit(
        self, function: Callable[..., Any], out_specs: PyTree, donate: tuple[int, ...] = ()
    ) -> Any:
        """`function` compiled, with its results laid out as `out_specs`."""
        return jax.jit(function, **self._options(out_specs, donate))

    def mapped(
        self,
        function: Callable[..., Any],
        in_specs: PyTree,
        out_specs: PyTree,
        donate: tuple[int, ...] = (),
    ) -> Any:
        """`function` compiled to run on each device."""
        return self.jit(self.on_each_device(function, in_specs, out_specs), out_specs, donate)

    def on_each_device(
        self, function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree
    ) -> Any:
        """`shard_map` without variation checks, under which an ordinary `scan` or `cond` fails."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def _options(self, out_specs: PyTree, donate: tuple[int, ...]) -> dict[str, Any]:
        return {
            "out_shardings": per_device.shardings(out_specs, self.mesh),
            "donate_argnums": donate,
            "compiler_options": _DETERMINISTIC if self.deterministic else None,
        }


class Engine(Protocol):
    """Runs steps. It consumes the state that it is given, and never waits for the devices."""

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
    """One program per step."""

    def __init__(
        self, step: Step, compiler: Compiler, like: tuple[PyTree, PyTree], shard: bool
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
        self.program = compiler.program(self._run, (self.specs, P()), (0,), is_step=True)

    def init(self, params: PyTree, model_state: PyTree) -> State:
        return self._init(params, model_state)

    def adopt(self, state: State) -> None:
        pass

    def step(
        self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs, number: int
    ) -> tuple[State, Info, list[jax.Array]]:
        state, info = self.program(state, frozen, batch, knobs)
        return state, info, []

    def flush(self, state: State) -> tuple[State, list[jax.Array]]:
        return state, []

    def working_bytes(self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs) -> int:
        return self.program.working_bytes(state, frozen, batch, knobs)

    def _run(self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs) -> tuple[State, Info]:
        step = self._step

        def exchange(state: State, frozen: PyTree, batch: Batch, knobs: Knobs) -> Any:
            axes = Axes.of(AXES)
            return *step.exchange(state, frozen, batch, knobs, axes), axes.meter.digits()

        def mean_loss(state: State, frozen: PyTree, batch: Batch) -> jax.Array:
            means, weight = step.objective.value(step.inputs(state, frozen), batch)
            share = 1.0 if weight is None else weight
            loss, total = all_reduce((means.loss * share, share), AXES)
            return loss / total

        # A shared optimizer stays outside shard_map, where XLA splits it as its state is sharded.
        inside = (
            state
            if self._own_optimizer
            else state._replace(sync=state.sync._replace(optimizer=None))
        )
        specs = per_device.partition_specs(inside, AXES)
        on_each = self._compiler.on_each_device
        exchanged, sync, sent = on_each(
            exchange, (specs, P(), P(AXES), P()), (P(), specs.sync, P())
        )(inside, frozen, batch, knobs)
        if not self._own_optimizer:
            sync = sync._replace(optimizer=state.sync.optimizer)

        def value_fn(params: PyTree) -> jax.Array:  # for line searches
            loss = on_each(mean_loss, (specs, P(), P(AXES)), P())
            return loss(inside._replace(params=params), frozen, batch)

        return step.commit(state, exchanged, sync, knobs, sent, value_fn=value_fn)


def optimizer_specs(shapes: PyTree, mesh: Mesh) -> PyTree:
    """Splits each array's first axis that divides among a node's devices."""

    def spec(like: Any) -> P:
        fits = (i for i, n in enumerate(like.shape) if n and n % mesh.shape["local"] == 0)
        return P() if (axis := next(fits, None)) is None else P(*[None] * axis, "local")

    return jax.tree.map(spec, shapes)
