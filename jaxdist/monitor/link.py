"""Times collectives on the real link. Every process makes the same calls, with idle devices."""

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh

from jaxdist.cluster.job import this_job
from jaxdist.collectives.axes import Axes
from jaxdist.collectives.fusion import computed_once
from jaxdist.collectives.hierarchical import Hierarchical
from jaxdist.collectives.operation import Operation
from jaxdist.collectives.strategy import Strategy
from jaxdist.mesh import AXES

# The first is large beside a traffic shaper's burst. The second is for very fast links.
_BULK_BYTES = (2 << 20, 32 << 20)
_TOO_SHORT_SECONDS, _TOO_LONG_SECONDS, _SURPRISE = 2e-3, 2.0, 1.1


@dataclasses.dataclass(frozen=True)
class Timing:
    """How long some collectives took, and what one node sent in them."""

    seconds: float
    wire_bytes: float


class Link:
    """The connections between a mesh's devices."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._programs: dict[Hashable, tuple[Any, float]] = {}
        self._last: dict[Hashable, float] = {}
        self.last_seconds = 0.0
        self.most_bytes = max(_BULK_BYTES)
        """The largest sum that there is memory for."""

    def replay(self, operations: Sequence[Operation], first: Callable[[], object] = tuple) -> float:
        """The seconds that a program's collectives take when no device is late for them.

        `first` is the work before them, which rests the link and fills the caches.
        """

        def run(axes: Axes) -> list[jax.Array]:
            results: list[jax.Array] = []
            for operation in operations:
                x = _filled(operation.like.shape, operation.like.dtype, axes, len(results))
                for _ in range(operation.times):
                    x = axes.repeat(operation, x)
                results.append(x)
            return results

        key = tuple((op.kind, op.names, op.like, op.times, str(op.targets)) for op in operations)
        return self._time(key, run, first).seconds if operations else 0.0

    def mb_per_second(self) -> float:
        """The rate at which a node can send, from one large sum."""
        for size in _BULK_BYTES:
            timing = self.sum(Hierarchical(), min(size, self.most_bytes))
            if timing.seconds > _TOO_SHORT_SECONDS:
                break
        return timing.wire_bytes / timing.seconds / 1e6

    def sum(self, strategy: Strategy, nbytes: int) -> Timing:
        """One sum of `nbytes` over all devices."""
        shape = (max(nbytes // 4, 1),)
        return self._time(
            (strategy.to_json(), nbytes),
            lambda axes: [strategy.sum(_filled(shape, jnp.float32, axes, 0), axes)],
        )

    def _time(
        self,
        key: Hashable,
        run: Callable[[Axes], list[jax.Array]],
        first: Callable[[], object] = tuple,
    ) -> Timing:
        job = this_job()
        program, wire_bytes = self._compiled(key, run)
        barrier, _ = self._compiled("barrier", _touch_every_group)
        best, known = np.inf, self._last.get(key, 0.0)
        for attempt in range(3):
            first()
            with job.watchdog.waiting():
                jax.block_until_ready(barrier())
                start = time.perf_counter()
                jax.block_until_ready(program())
            best = min(best, *job.gather(time.perf_counter() - start))
            # A first run touches fresh memory, and one slow run may be chance: both are confirmed.
            surprising = not attempt and _SURPRISE * known < best < _TOO_LONG_SECONDS
            if best > _TOO_SHORT_SECONDS and not surprising:
                break
        self.last_seconds = self._last[key] = best
        return Timing(best, wire_bytes)

    def _compiled(self, key: Hashable, run: Callable[[Axes], list[jax.Array]]) -> tuple[Any, float]:
        def first_entries() -> list[jax.Array]:
            sent.append(axes := Axes.of(AXES))
            return [x.ravel()[:1] for x in lax.optimization_barrier(run(axes))]

        if key not in self._programs:
            sent: list[Axes] = []
            mapped = jax.shard_map(
                first_entries, mesh=self._mesh, in_specs=(), out_specs=P(AXES), check_vma=False
            )
            self._programs[key] = jax.jit(mapped).lower().compile(), sent[0].meter.wire
        return self._programs[key]


def _filled(shape: tuple[int, ...], dtype: Any, axes: Axes, number: int) -> jax.Array:
    """An array that XLA cannot tell to be the same as another, or on all devices."""
    return computed_once(lambda: jnp.full(shape, axes.index + number).astype(dtype), AXES)


def _touch_every_group(axes: Axes) -> list[jax.Array]:
    """A group's first collective also opens its connections."""
    one = _filled((1,), jnp.float32, axes, 0)
    return [axes.psum(Hierarchical().sum(one, axes))]
