"""Which collectives a run makes, and between which nodes their bytes flow."""

import collections
import dataclasses

from jaxdist.monitor.hlo import ONE, Counts
from jaxdist.monitor.programs import Program
from jaxdist.values import Value

_MOST_HOTSPOTS = 4096


@dataclasses.dataclass(frozen=True)
class CommunicationHotspot(Value):
    """The traffic from one node to another; with one node, between devices.

    Args:
        traffic_volume: MB/s, averaged over steps.
        congestion_score: that, over the link's measured rate; `None` until there is one.
    """

    source_node: int
    target_node: int
    traffic_volume: float
    congestion_score: float | None


@dataclasses.dataclass(frozen=True)
class CommunicationPatterns(Value):
    """Operations per second over recent steps; `None` before any step was timed.

    Args:
        allreduce_frequency: all-reduces and reduce-scatters.
        p2p_frequency: permutes and all-to-alls.
        gradient_sync_frequency: exchanges of gradients or of parameter changes.
        hotspots: the pairs with traffic, busiest first.
        modelled: whether some of that traffic is inside XLA's own collectives, whose routes are
            taken to be rings in device order.
    """

    allreduce_frequency: float | None = None
    allgather_frequency: float | None = None
    p2p_frequency: float | None = None
    gradient_sync_frequency: float | None = None
    hotspots: tuple[CommunicationHotspot, ...] = ()
    modelled: bool = False


def patterns_of(
    per_step: dict[Program, float], step_seconds: float, wire_bytes: float, link_mb_s: float | None
) -> CommunicationPatterns:
    """The patterns of steps that run these programs, of which the last sent `wire_bytes`."""
    counts, syncs, modelled = Counts(), 0.0, False
    traffic: dict[tuple[int, int], float] = collections.defaultdict(float)
    for program, launches in per_step.items():
        rate, traced = launches / step_seconds, Counts()
        for operation in program.operations(wire_bytes):
            traced = traced.plus(ONE[operation.kind], operation.times)
            modelled |= operation.kind != "ppermute"
            for sources, targets, nbytes in operation.flows():
                for pair in zip(sources.tolist(), targets.tolist(), strict=True):
                    traffic[pair] += nbytes * rate / 1e6
        counts = counts.plus(_nearest(program.compiled_counts, traced), rate)
        syncs += program.synchronises * rate
    busiest = sorted(traffic.items(), key=lambda item: (-item[1], item[0]))[:_MOST_HOTSPOTS]
    hotspots = tuple(
        CommunicationHotspot(*pair, volume, min(volume / link_mb_s, 1.0) if link_mb_s else None)
        for pair, volume in busiest
    )
    return CommunicationPatterns(*counts, syncs, hotspots, modelled)


def _nearest(ways: set[Counts], traced: Counts) -> Counts:
    return min(sorted(ways), key=lambda way: sum(map(abs, way.plus(traced, -1))))
