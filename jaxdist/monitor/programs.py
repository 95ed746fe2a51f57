"""Compiled programs that remember their collectives, and a log of their launches."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxdist.collectives.axes import rehearsing
from jaxdist.collectives.meter import Meter, collecting
from jaxdist.collectives.operation import Operation
from jaxdist.monitor.hlo import Counts, collective_counts

_REMEMBERED_RUNS = 64


class Launches:
    """The programs that recent steps ran."""

    def __init__(self) -> None:
        self.synchronisations = 0
        self._runs: collections.deque[list[Any]] = collections.deque(maxlen=_REMEMBERED_RUNS)
        """Each program, and how many times in a row it ran."""

    def add(self, program: "Program") -> None:
        """Notes a launch."""
        self.synchronisations += program.synchronises
        if not self._runs or self._runs[-1][0] is not program:
            self._runs.append([program, 0])
        self._runs[-1][1] += 1

    def clear(self) -> None:
        """Forgets the programs so far."""
        self._runs.clear()

    def latest(self, count: int) -> list["Program"]:
        """The programs of the last `count` runs, each once."""
        return list(dict.fromkeys(program for program, _ in list(self._runs)[-count:]))

    def per_step(self) -> dict["Program", float]:
        """How often each has run, for each step, over whole rounds if there were any."""
        runs = list(self._runs)
        if ends := [i for i, (program, _) in enumerate(runs) if not program.is_step]:
            alike = [i for i in ends if runs[i][0] is runs[ends[-1]][0]]
            runs = runs[alike[0] + 1 if alike[1:] else 0 : ends[-1] + 1]
        counts: collections.Counter[Program] = collections.Counter()
        for program, count in runs:
            counts[program] += count
        steps = sum(count for program, count in counts.items() if program.is_step)
        return {program: count / steps for program, count in counts.items()} if steps else {}


class Program:
    """`jax.jit(function, **options)`, as one of a step's programs.

    Args:
        is_step: it runs exactly once a step.
        rehearsed: the mesh shape for `rehearsing`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        launches: Launches | None,
        is_step: bool,
        rehearsed: tuple[int, int] | None,
        **options: Any,
    ) -> None:
        self._meters: list[Meter] = []
        self._arguments: Any = None
        self.parts: list[Program] = []
        """Programs that run once before each of its launches, and are in no log of their own."""

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            with rehearsing(rehearsed), collecting() as meters:
                result = function(*arguments)
            if self._arguments is None:  # later traces are for odd batches
                self._meters = meters
            return result

        self.jitted, self.is_step, self._launches = jax.jit(traced, **options), is_step, launches

    def __call__(self, *arguments: Any) -> Any:
        result = self.jitted(*arguments)
        if self._arguments is None:
            self._arguments = jax.tree.map(abstract, arguments)
        if self._launches:
            self._launches.add(self)
        return result

    @functools.cached_property
    def synchronises(self) -> bool:
        """Whether replicas exchange gradients or changes in it."""
        return any(meter.payload + meter.branch_payload for meter in self._meters)

    def operations(self, wire_bytes: float) -> list[Operation]:
        """The library's collectives in it; of several branches, the one nearest to `wire_bytes`."""

        def distance(variant: list[Operation]) -> float:
            return abs(sum(operation.wire_bytes() for operation in variant) - wire_bytes)

        ways = [meter.variants for meter in self._meters]
        return [op for way in ways for op in (min(way, key=distance) if way[1:] else way[0])]

    @functools.cached_property
    def compiled_counts(self) -> set[Counts]:
        """All collectives that XLA left in it, for each way through its branches."""
        ways = collective_counts(self.jitted.lower(*self._arguments).compile().as_text() or "")
        for part in self.parts:
            ways = {way.plus(other) for way in ways for other in part.compiled_counts}
        return ways

    def working_bytes(self, *arguments: Any) -> int:
        """What one device needs beyond the arguments, by default those of the first launch."""
        lowered = self.jitted.lower(*arguments or self._arguments)
        if (sizes := lowered.compile().memory_analysis()) is None:
            raise ValueError(
                "This backend's compiler does not say how much memory a program needs."
            )
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def abstract(x: Any) -> Any:
    """The shape of an array, with all else that decides which compiled program it gets."""
    if not isinstance(x, jax.Array):
        return x
    sharding = x.sharding if x.committed else None
    weak = getattr(x, "weak_type", False)  # random keys have no such field
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=weak)
