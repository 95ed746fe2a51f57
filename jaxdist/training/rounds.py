"""Compiles a `Step` for replicas that train apart: local steps, delayed updates, or both.

A delayed update is a round of one step whose transfer overlaps the next step.
"""

import functools
from typing import Any, NamedTuple

import jax
from jax import P

from jaxdist.collectives import per_device
from jaxdist.collectives.axes import Axes
from jaxdist.collectives.per_device import PerDevice
from jaxdist.compression.reduction import Reduction
from jaxdist.mesh import AXES
from jaxdist.optim.diloco import Calendar, DiLoCo, split_into_fragments
from jaxdist.optim.gain import gain, gain_limit, rank_leaves
from jaxdist.optim.outer import Arrival, Fragment, Point, Turn
from jaxdist.optim.scheduled import Knobs
from jaxdist.training.batches import Batch
from jaxdist.training.compiler import Compiler
from jaxdist.training.info import Info
from jaxdist.training.jaxprs import communicates
from jaxdist.training.sender import Sender
from jaxdist.training.step import State, Step
from jaxdist.trees import PyTree


class RoundState(NamedTuple):
    """`State.params` is the last synchronised point; `own` is where each replica has got to."""

    own: PerDevice
    turns: tuple[Turn, ...]
    gain_limit: jax.Array | None


class Rounds:
    """A program for the local step, and for each fragment one that synchronises it.

    With `overlap`, a staged change travels beside the next step, and is merged a round later.
    """

    def __init__(
        self,
        step: Step,
        compiler: Compiler,
        like: tuple[PyTree, PyTree],
        diloco: DiLoCo,
        reduction: Reduction,
        overlap: bool,
    ) -> None:
        self._step, self._compiler, self._overlap = step, compiler, overlap
        self._ranked = rank_leaves(step.sync.rule.plain, like[0]) if diloco.has_gain else None
        self._exact_steps, self._calendar = diloco.start_step, Calendar(diloco)
        groups = split_into_fragments([x.size for x in jax.tree.leaves(like[0])], diloco.fragments)
        self._fragments = [
            Fragment(
                group,
                group is groups[-1],
                reduction,
                diloco.outer_optimizer,
                self._ranked and [i for i in self._ranked if i in group],
            )
            for group in groups
        ]
        self.specs = per_device.partition_specs(jax.eval_shape(self._first_state, *like), AXES)
        self.init = compiler.jit(self._first_state, self.specs, donate=(0, 1))
        self._average = compiler.jit(step.average, P(), donate=(0,))
        self._local_step = functools.cache(self._compile_local_step)
        self._turn = [self._compile_turn(index) for index in range(len(groups))]
        self._send = [
            compiler.program(
                compiler.on_each_device(fragment.send, (turn,), _arrival_specs(turn)),
                _arrival_specs(turn),
            )
            for fragment, turn in zip(self._fragments, self.specs.rounds.turns, strict=True)
        ]
        self._fence = compiler.jit(lambda step: step + 1, P())
        self._sender = Sender()
        self.sends_from_thread: bool | None = None
        # The host's copy of what the state says, so that it need not wait for the devices.
        self._done = 0
        self._staged_at = [0] * len(groups)
        self._waiting: dict[int, Arrival | None] = {}

    def adopt(self, state: State) -> None:
        turns = state.rounds.turns
        self._done, self._staged_at = int(state.step), [int(turn.step) for turn in turns]
        self._waiting = {index: None for index, turn in enumerate(turns) if turn.waiting}

    def step(
        self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs, number: int
    ) -> tuple[State, Info, list[jax.Array]]:
        outgoing = {i: state.rounds.turns[i] for i, arrival in self._waiting.items() if not arrival}
        arguments = _local_arguments(state, frozen, batch, knobs)
        exact = number <= self._exact_steps
        if outgoing and not exact and self._can_send_from_thread(arguments):
            # Gloo matches collectives by their order, so none may run beside these: what was
            # launched earlier ends first, and they end before the caller can launch more.
            self._fence(state.step).block_until_ready()
            sending = self._sender.submit(self._send_now, outgoing)
            try:
                (step, sync, own), shared, info, _ = self._local_step(False)(*arguments, {})
            finally:
                arrivals = sending.result()
        else:
            program = self._local_step(exact, *sorted(outgoing))
            (step, sync, own), shared, info, arrivals = program(*arguments, outgoing)
        self._done = number
        self._waiting |= arrivals
        state = state._replace(step=step, sync=sync, rounds=state.rounds._replace(own=own))
        if shared is not None:
            state = state._replace(**shared._asdict())
        sent: list[jax.Array] = []
        for index in self._calendar.due(number):
            state = self._take_turn(state, index, sent)
        if state.ema is not None:
            state = state._replace(ema=self._average(state.ema, state.params))
        return state, info, sent

    def flush(self, state: State) -> tuple[State, list[jax.Array]]:
        sent: list[jax.Array] = []
        for index in range(len(self._fragments)):
            while index in self._waiting or self._done > max(
                self._staged_at[index], self._exact_steps
            ):
                state = self._take_turn(state, index, sent)
        return state, sent

    def working_bytes(self, state: State, frozen: PyTree, batch: Batch, knobs: Knobs) -> int:
        shared, turns = Point(state.params, state.model_state), state.rounds.turns
        local = self._local_step(False)
        needs = [local.working_bytes(*_local_arguments(state, frozen, batch, knobs), {})]
        for turn, program, send in zip(turns, self._turn, self._send, strict=True):
            needs.append(program.working_bytes(shared, state.rounds.own, turn, None, state.step))
            needs[0] += send.working_bytes(turn) if self._overlap else 0
        return max(needs)

    def _take_turn(self, state: State, index: int, sent: list[jax.Array]) -> State:
        """Merges what was under way for a fragment, and sends what is new."""
        turns, arrival = list(state.rounds.turns), None
        if index in self._waiting:
            arrival = self._waiting.pop(index) or self._send[index](turns[index])
        shared, own, turns[index], digits = self._turn[index](
            Point(state.params, state.model_state),
            state.rounds.own,
            turns[index],
            arrival,
            state.step,
        )
        sent += [] if digits is None else [digits]
        if self._overlap and self._done > self._staged_at[index]:
            self._waiting[index] = None
        self._staged_at[index] = self._done
        return state._replace(
            **shared._asdict(), rounds=state.rounds._replace(own=own, turns=tuple(turns))
        )

    def _can_send_from_thread(self, arguments: Any) -> bool:
        """Accelerators overlap only inside a program, and CPUs only programs of different threads.

        That is safe if the step has no collective of its own.
        """
        if self.sends_from_thread is None:
            on_cpu = self._compiler.mesh.devices.flat[0].platform == "cpu"
            self.sends_from_thread = on_cpu and not communicates(
                self._local_step(False).jitted.trace(*arguments, {}).jaxpr.eqns
            )
        return self.sends_from_thread

    def _send_now(self, turns: dict[int, Turn]) -> dict[int, Arrival]:
        return {i: jax.block_until_ready(self._send[i](turn)) for i, turn in turns.items()}

    def _first_state(self, params: PyTree, model_state: PyTree) -> State:
        state, point = self._step.init(params, model_state), Point(params, model_state)
        turns = tuple(fragment.init(point, overlap=self._overlap) for fragment in self._fragments)
        plain = self._step.sync.rule.plain
        limit = None if self._ranked is None else gain_limit(plain, params, self._ranked)
        state = state._replace(
            sync=PerDevice(state.sync), rounds=RoundState(PerDevice(point), turns, limit)
        )
        return per_device.stack(state, self._compiler.mesh.size)

    def _compile_local_step(self, exact: bool, *sending: int) -> Any:
        def run(
            replica: Any, frozen: PyTree, batch: Batch, knobs: Knobs, gains: Any, outgoing: Any
        ) -> Any:
            samples, limit = gains
            if limit is not None:
                knobs = knobs._replace(gain=gain(samples, limit))
            step, sync, own = replica
            state = State(step, *own.get(), sync.get())  # type: ignore[call-arg]
            axes = Axes.of(AXES) if exact else Axes.of(AXES).replica()
            exchanged = self._step.exchange(state, frozen, batch, knobs, axes)
            axes.meter.payload *= exact  # what stays inside a replica is no payload
            state, info = self._step.commit(state, *exchanged, knobs, axes.meter.digits())
            point = Point(state.params, state.model_state)
            arrivals = {
                index: self._fragments[index].send(turn) for index, turn in outgoing.items()
            }
            return (
                (state.step, sync.set(state.sync), own.set(point)),
                point if exact else None,
                info,
                arrivals,
            )

        replica = P(), self.specs.sync, self.specs.rounds.own
        turns = {index: self.specs.rounds.turns[index] for index in sending}
        arrivals = {index: _arrival_specs(turn) for index, turn in turns.items()}
        out_specs = replica, P(), P(AXES), arrivals
        in_specs = replica, P(), P(AXES), P(), P(), turns
        mapped = self._compiler.on_each_device(run, in_specs, out_specs)
        return self._compiler.program(mapped, out_specs, (0,), is_step=True)

    def _compile_turn(self, index: int) -> Any:
        fragment = self._fragments[index]

        def run(
            shared: Point, owns: PerDevice, turn: Turn, arrival: Arrival | None, step: jax.Array
        ) -> Any:
            own = owns.get()
            if not self._overlap:
                turn = fragment.stage(shared, own, turn, step)
                arrival = fragment.send(turn)
            if arrival:
                shared, own, turn = fragment.merge(shared, own, turn, arrival)
            turn = (
                fragment.stage(shared, own, turn, step)
                if self._overlap
                else turn._replace(change=None)
            )
            return shared, owns.set(own), turn, arrival and arrival.sent

        state = P(), self.specs.rounds.own, self.specs.rounds.turns[index]

        def mapped(*arguments: Any) -> Any:
            in_specs = *state, arguments[3] and _arrival_specs(state[2]), P()
            return self._compiler.on_each_device(run, in_specs, (*state, P()))(*arguments)

        return self._compiler.program(mapped, (*state, P()), (0, 1, 2))


def _local_arguments(state: State, frozen: PyTree, batch: Batch, knobs: Knobs) -> tuple[Any, ...]:
    gains = [turn.sample for turn in state.rounds.turns], state.rounds.gain_limit
    return (state.step, state.sync, state.rounds.own), frozen, batch, knobs, gains


def _arrival_specs(turn: Turn) -> Any:
    reduction = turn.reduction._replace(residual=P(AXES))  # type: ignore[arg-type]
    return Arrival(P(), reduction, P(), P())  # type: ignore[arg-type]
