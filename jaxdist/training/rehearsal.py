"""Times the parts of a step on this process's devices alone, on copies, with nothing sent."""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from jaxdist.collectives.operation import Operation
from jaxdist.mesh import AXES
from jaxdist.optim.scheduled import Knobs
from jaxdist.training.batches import Batch
from jaxdist.training.blueprint import Blueprint
from jaxdist.training.compiler import Compiler
from jaxdist.training.config import DistributedConfig
from jaxdist.training.engine import Engine
from jaxdist.training.objective import Inputs
from jaxdist.training.weights import separate
from jaxdist.trees import PyTree


class Rehearsed(NamedTuple):
    """A configuration's step, less its gradient and its collectives.

    Args:
        collectives: each program's, and how often it runs for a step.
        megabytes: the state and the working memory of one device.
    """

    seconds: float
    collectives: list[tuple[list[Operation], float]]
    wire_bytes: float
    megabytes: float


class Rehearsal:
    """Stands in for a mesh of `shape`, which need not exist."""

    def __init__(self, blueprint: Blueprint, devices: list[Any], shape: tuple[int, int]) -> None:
        self._blueprint, self._shape = blueprint, shape
        self.mesh = Mesh(np.array(devices)[None], AXES)
        self._compiler = self._new_compiler()
        self._gradient = self._compiler.mapped(self._own_gradient, (P(), P(AXES)), P(AXES))
        self._engines: dict[str, tuple[Engine, Compiler]] = {}

    def local(self, tree: PyTree, *, rows: bool = False) -> PyTree:
        """This process's part of arrays that are replicated, or split by `rows`; it is no copy."""
        devices = list(self.mesh.devices.flat)

        def part(x: jax.Array) -> jax.Array:
            held = {shard.device: shard.data for shard in x.addressable_shards}
            shards = [held[device] for device in devices]
            shape = (len(devices) * len(shards[0]), *x.shape[1:]) if rows else x.shape
            sharding = NamedSharding(self.mesh, P(AXES) if rows else P())
            return jax.make_array_from_single_device_arrays(shape, sharding, shards)

        return jax.tree.map(part, tree)

    def differentiate(self, inputs: Inputs, batch: Batch) -> PyTree:
        """Each device's gradient, once it is there."""
        return jax.block_until_ready(self._gradient(inputs, batch))

    def gradient(self, inputs: Inputs, batch: Batch, repeats: int) -> tuple[float, PyTree]:
        """The seconds of the forward and backward pass, and one device's gradient."""
        grads = jax.tree.map(lambda x: x.addressable_data(0)[0], self.differentiate(inputs, batch))
        seconds = _median_seconds(lambda: self.differentiate(inputs, batch), repeats)
        return seconds, jax.device_put(grads, NamedSharding(self.mesh, P()))

    def gradient_megabytes(self, inputs: Inputs, batch: Batch) -> float:
        """The working memory of that pass on one device."""
        analysis = self._gradient.lower(inputs, batch).compile().memory_analysis()
        return analysis.temp_size_in_bytes / 1e6 if analysis else 0.0

    def update(self, inputs: Inputs, grads: PyTree, repeats: int) -> float:
        """The seconds of clipping and the optimizer."""
        return self.rest(DistributedConfig(), inputs, grads, repeats, alone=True).seconds

    def rest(
        self,
        config: DistributedConfig,
        inputs: Inputs,
        grads: PyTree,
        repeats: int,
        *,
        period: float = 1,
        alone: bool = False,
        first: Callable[[], object] = tuple,
    ) -> Rehearsed:
        """Runs `config`'s real engine on a given gradient.

        Args:
            period: a round's mean length.
            first: is called, on the clock, before each step.
        """
        engine, compiler = self._engine(config, alone)
        rows = np.zeros(self.mesh.size, np.float32)
        batch = Batch(jax.device_put(rows, NamedSharding(self.mesh, P(AXES))), None, None)
        knobs = jax.device_put(Knobs(np.float32(1e9), np.float32(1)), NamedSharding(self.mesh, P()))
        state = engine.init(jax.tree.map(jnp.copy, inputs.params), None)
        engine.adopt(state)
        seconds: dict[int, list[float]] = collections.defaultdict(list)
        for number in range(1, (2 if config.local_steps else 1) * (repeats + 2) + 1):
            before, start = compiler.launches.synchronisations, time.perf_counter()
            first()
            state, *_ = jax.block_until_ready(engine.step(state, grads, batch, knobs, number))
            seconds[compiler.launches.synchronisations > before].append(time.perf_counter() - start)
        # The first of each kind compiles, and the second is the first to reuse memory.
        plain, synced = (statistics.median(seconds[kind][2:] or [0.0]) for kind in (False, True))
        programs = compiler.launches.latest(2)
        collectives = [
            (program.operations(0), 1 / period if program.synchronises else 1.0)
            for program in programs
        ]
        return Rehearsed(
            plain + (synced - plain) / period if synced else plain,
            collectives,
            sum(rate * op.wire_bytes() for operations, rate in collectives for op in operations),
            (bytes_on_a_device(state) + max(p.working_bytes() for p in programs)) / 1e6,
        )

    def _own_gradient(self, inputs: Inputs, batch: Batch) -> PyTree:
        inputs = inputs._replace(key=jax.random.key(0))
        means, _ = self._blueprint.objective.gradient(inputs, batch, None)
        return jax.tree.map(lambda x: x[None], means.grads)

    def _new_compiler(self, shape: tuple[int, int] | None = None) -> Compiler:
        return Compiler(self.mesh, self._blueprint.training.deterministic, shape or self._shape)

    def _engine(self, config: DistributedConfig, alone: bool) -> tuple[Engine, Compiler]:
        if config.local_steps:  # every other step ends a round
            rounds = config.local_steps
            config = config.replace(
                local_steps=rounds.replace(every=2, start_step=0, fragments=1, gain=rounds.has_gain)
            )
        if (key := repr((config, alone))) not in self._engines:
            like = self._blueprint.like[0]
            static = separate(like, floats_only=True)[1]
            given = dataclasses.replace(
                self._blueprint.objective,
                function=_with_gradient,
                static_params=static,
                static_frozen=static,
                micro_batches=1,
                mixed_precision=None,
                checkpoints=None,
            )
            blueprint = dataclasses.replace(
                self._blueprint, objective=given, config=config, like=(like, None)
            )
            compiler = self._new_compiler((1, 1) if alone else None)
            self._engines[key] = blueprint.engine(compiler), compiler
        return self._engines[key]


@jax.custom_vjp
def _costless(params: PyTree, grads: PyTree) -> jax.Array:
    return jnp.float32(0)


_costless.defvjp(lambda params, grads: (jnp.float32(0), grads), lambda grads, _: (grads, None))


def _with_gradient(params: PyTree, batch: PyTree, key: Any, frozen: PyTree) -> jax.Array:
    """A loss that computes nothing, and whose gradient is `frozen`."""
    return _costless(params, frozen)


def bytes_on_a_device(tree: PyTree) -> int:
    """What one device holds of sharded arrays, or of their shapes."""
    leaves = jax.tree.leaves(tree)
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in leaves)


def _median_seconds(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
