"""Sends a step's first gradients while the backward pass goes on, between CPU hosts.

On accelerators that is XLA's job. On CPUs a collective holds its program up, and only programs that
different threads launched run side by side. So the exchange is cut into parts, and a second thread
launches those that send.

No two collectives run at once, because a device runs each thread's programs in their order. The
first send reads what the step's first part gives, so it follows all that was launched before. The
last program reads what the sends give, so they precede it, and all that is launched later.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import Mesh

from jaxdist.cluster.tuning import has_one_core
from jaxdist.collectives.fusion import split
from jaxdist.collectives.meter import collecting
from jaxdist.collectives.wire import nbytes
from jaxdist.monitor.programs import Program
from jaxdist.training.compiler import Compiler
from jaxdist.training.cutting import WORTH_CUTTING, Part, cut
from jaxdist.training.jaxprs import evaluate
from jaxdist.training.sender import Sender
from jaxdist.trees import PyTree, group_indices

_BUCKETS = 10
_LARGE_SUM = 3 << 20  # bytes; joining it to others would only copy it


def overlap_pays(mesh: Mesh, payload_bytes: int) -> bool:
    """Whether to try. XLA runs a process's programs in turn if they have several of its devices."""
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    apart = mesh.size > 1 and len(mesh.local_devices) == 1
    return on_cpu and apart and payload_bytes >= WORTH_CUTTING


class _CutStep(NamedTuple):
    """The variables of a step's arguments, its early parts, and what they hand to its program."""

    arguments: list[Any]
    early: list[Part]
    carried: list[Any]
    last: Program


class Overlap:
    """An exchange in parts, for each shape of batch.

    Args:
        exchange: runs on each device, with arguments laid out as `in_specs`.
        finish: makes the step's last program from a function that stands in for `exchange`.
    """

    def __init__(
        self,
        exchange: Callable[..., Any],
        in_specs: PyTree,
        compiler: Compiler,
        finish: Callable[[Callable[..., Any]], Program],
    ) -> None:
        self._exchange = functools.partial(exchange, buckets=_BUCKETS)
        self._in_specs, self._compiler, self._finish = in_specs, compiler, finish
        self._cut_steps: dict[Any, _CutStep] = {}
        self._sender, numbers = Sender(), itertools.count()
        # jit traces again under other settings, such as a matmul precision. That numbers them.
        self._settings = jax.jit(lambda: {next(numbers): None})

    def start(self, *arguments: Any) -> tuple[Program, list[jax.Array]]:
        """Launches all but the last program. Returns that, and what it takes after `arguments`."""
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *self._settings.eval_shape(), *map(jax.typeof, leaves)
        if (cut_step := self._cut_steps.get(key)) is None:
            cut_step = self._cut_steps[key] = self._cut(arguments)
        values = dict(zip(cut_step.arguments, leaves, strict=True))
        under_way: dict[Any, tuple[Future[Any], int]] = {}

        def take(variable: Any) -> jax.Array:
            if variable not in under_way:
                return values[variable]
            launch, position = under_way[variable]
            return launch.result()[position]

        for part, program in zip(cut_step.early, cut_step.last.parts, strict=True):
            inputs = list(map(take, part.inputs))
            if part.sends:
                # On one core, a part launched sooner would take the first send's turn.
                goes_first = not under_way and has_one_core()
                if goes_first:
                    jax.block_until_ready(inputs)
                launch = self._sender.submit(program, *inputs)
                if goes_first:
                    launch.result()
                under_way |= {v: (launch, i) for i, v in enumerate(part.outputs)}
            else:
                values.update(zip(part.outputs, program(*inputs), strict=True))
        return cut_step.last, list(map(take, cut_step.carried))

    def _cut(self, arguments: PyTree) -> _CutStep:
        """What one part hands to another differs between devices, but is declared replicated."""
        compiler, in_specs = self._compiler, self._in_specs
        traces = []

        def trace(*own: Any) -> None:
            traces.append(jax.make_jaxpr(self._exchange, return_shape=True)(*own))

        with collecting() as meters:
            jax.eval_shape(compiler.on_each_device(trace, in_specs, None), *arguments)
        traced, results = traces[0]
        constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
        argument_variables = traced.jaxpr.invars
        leaf_specs = jax.tree.leaves(jax.tree.broadcast(in_specs, arguments))
        specs = dict(zip(argument_variables, leaf_specs, strict=True))
        *early, last = cut(traced.jaxpr)
        carried = [variable for variable in last.inputs if variable not in specs]

        def run(part: Part, variables: list[Any], *given: Any) -> list[Any]:
            values = dict(zip(variables, jax.tree.leaves(given), strict=True))
            return (_sum_joined if part.sends else evaluate)(
                part.equations, constants | values, part.outputs
            )

        def rest(*given: Any) -> Any:
            for meter in meters:
                meter.collect()
            outputs = run(last, [*argument_variables, *carried], *given)
            return jax.tree.unflatten(jax.tree.structure(results), outputs)

        def program(part: Part) -> Program:
            function = functools.partial(run, part, part.inputs)
            own_specs = tuple(specs.get(variable, P()) for variable in part.inputs)
            return compiler.part(compiler.on_each_device(function, own_specs, P()), P())

        finished = self._finish(rest)
        finished.parts = list(map(program, early))
        return _CutStep(argument_variables, early, carried, finished)


def _sum_joined(sums: list[Any], values: dict[Any, Any], outputs: list[Any]) -> list[jax.Array]:
    """As `evaluate`, with the small sums joined.

    While the processor is busy, each of Gloo's handshakes waits for a turn on it. Only a large sum
    keeps enough in flight to hide that.
    """
    inputs = evaluate([], values, [equation.invars[0] for equation in sums])
    totals = {}

    def kind(i: int) -> Hashable:
        like = sums[i].invars[0].aval
        return i if nbytes([like]) >= _LARGE_SUM else (like.dtype, str(sums[i].params))

    for group in group_indices(range(len(sums)), kind):
        first, joined = sums[group[0]], jnp.concatenate([jnp.ravel(inputs[i]) for i in group])
        total = lax.psum(
            joined, first.params["axes"], axis_index_groups=first.params["axis_index_groups"]
        )
        for i, piece in zip(group, split(total, [jnp.size(inputs[i]) for i in group]), strict=True):
            totals[sums[i].outvars[0]] = piece.reshape(jnp.shape(inputs[i]))
    return [totals[variable] for variable in outputs]
