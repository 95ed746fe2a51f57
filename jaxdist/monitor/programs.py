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

_REMEMBERED_LAUNCHES = 256


class Launches:
    """The programs that recent steps ran."""

    def __init__(self) -> None:
        self.recent: collections.deque[Program] = collections.deque(maxlen=_REMEMBERED_LAUNCHES)
        self.synchronisations = 0

    def per_step(self) -> dict["Program", float]:
        """How often each has run, for each step."""
        counts = collections.Counter(self.recent)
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
        launches: Launches,
        is_step: bool,
        rehearsed: tuple[int, int] | None,
        **options: Any,
    ) -> None:
        self._meters: list[Meter] = []
        self._arguments: Any = None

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
            self._arguments = jax.tree.map(_abstract, arguments)
        self._launches.recent.append(self)
        self._launches.synchronisations += self.synchronises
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
        return collective_counts(self.jitted.lower(*self._arguments).compile().as_text() or "")

    def working_bytes(self, *arguments: Any) -> int:
        """What one device needs beyond the arguments, by default those of the first launch."""
        lowered = self.jitted.lower(*arguments or self._arguments)
        if (sizes := lowered.compile().memory_analysis()) is None:
            raise ValueError(
                "This backend's compiler does not say how much memory a program needs."
            )
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def _abstract(x: Any) -> Any:
    if not isinstance(x, jax.Array):
        return x
    sharding = x.sharding if x.committed else None
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)
