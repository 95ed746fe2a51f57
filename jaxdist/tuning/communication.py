"""Chooses the exact strategy that is fastest on this link."""

from collections.abc import Mapping

from jaxdist.collectives.hierarchical import Hierarchical
from jaxdist.collectives.pipelined import Pipelined
from jaxdist.collectives.ring import Ring
from jaxdist.collectives.strategy import AllReduce, Strategy
from jaxdist.collectives.tree import Tree
from jaxdist.monitor.link import Link

_LEAST_GAIN, _LEAST_STEPS = 1.2, 50
_MOST_BYTES = 4 << 20  # beyond this, each strategy's time grows alike with the size


def time_strategies(
    link: Link, current: Strategy, nbytes: int, depth: int
) -> dict[Strategy, float]:
    """The seconds that each strategy takes for a gradient of `nbytes`, or for its first part."""
    others = [AllReduce(), Hierarchical(), Ring(), Tree(), Pipelined(depth)]
    strategies = [current, *(s for s in others if type(s) is not type(current))]
    return {s: link.sum(s, min(nbytes, _MOST_BYTES)).seconds for s in strategies}


def may_switch(step: int, switched_at: int | None) -> bool:
    """Whether the last switch is long enough ago."""
    return switched_at is None or step - switched_at >= _LEAST_STEPS


def better_strategy(
    seconds: Mapping[Strategy, float], current: Strategy
) -> tuple[Strategy, str] | None:
    """The strategy to switch to and why, if one is clearly faster."""
    best = min(seconds, key=seconds.__getitem__)
    if seconds[current] < _LEAST_GAIN * seconds[best]:
        return None
    return best, (
        f"{best} summed in {seconds[best] * 1e3:.2f} ms, and {current} in "
        f"{seconds[current] * 1e3:.2f} ms"
    )
