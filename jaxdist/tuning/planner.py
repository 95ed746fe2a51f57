"""Turns a memory budget into the fastest layout that fits it."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdist.memory import CONSUMERS, Budget
from jaxdist.trees import divisors
from jaxdist.tuning.plan import STEPS_AHEAD, Layout

_EFFICIENT_ROWS = 4  # in a micro-batch; with fewer, recomputing is the cheaper way to save


class Footprint(NamedTuple):
    """A step's megabytes on one node.

    Args:
        state: parameters, optimizer and all else that is carried.
        communication: the gradient and its mean, which are part of `working`.
        working: all that the step needs only while it runs.
    """

    state: float
    batch: float
    communication: float
    working: float

    @property
    def total(self) -> float:
        """What a budget must cover."""
        return self.state + self.batch + self.working


class Freedom(NamedTuple):
    """Which changes leave this model's gradient as it is."""

    rows: int
    """A device's examples, if they may be split into micro-batches; else 1."""
    recompute: bool
    shard: bool


class NoPlanError(ValueError):
    """Nothing fits the budget; `smallest` is the layout that comes nearest."""

    smallest: Layout


def choose_layout(
    budget: Budget, freedom: Freedom, measure: Callable[[Layout], Footprint]
) -> Layout:
    """The first layout that fits. Each new `measure` compiles, so it searches by bisection."""

    def needed(layout: Layout) -> float:
        return _smallest_budget(measure(layout), budget)

    ends = []
    for ladder in _ladders(freedom):
        for end in (ladder[0], ladder[-1]):
            ends.append(end)
            if needed(end) <= budget.mb:
                last = ladder.index(end)
                return ladder[
                    bisect.bisect(
                        ladder, False, min(1, last), last, key=lambda x: needed(x) <= budget.mb
                    )
                ]
    smallest = min(ends, key=needed)
    if needed(smallest) <= budget.mb + budget.overflow_mb:
        return smallest
    error = NoPlanError(
        f"No plan fits a memory budget of {budget.mb + budget.overflow_mb:g} MB a node "
        f"({budget.reason}): the smallest budget that would is {math.ceil(needed(smallest))} MB."
    )
    error.smallest = smallest
    raise error


def use_of_the_rest(budget: Budget, footprint: Footprint) -> dict[str, Any]:
    """The `Plan`'s fields for what the step leaves: batches that wait, and a checkpoint's copy."""
    if budget.weights:
        shares, free = _shares(budget), budget.mb - footprint.state - footprint.batch
        for_batches = shares["prefetch"] * free
        background = shares["checkpoint"] * free >= footprint.state
    else:
        for_batches, background = budget.mb - footprint.total, True
    ahead = min(max(int(for_batches / footprint.batch), 0), STEPS_AHEAD)
    return {"steps_ahead": ahead, "background_saves": background}


def _ladders(freedom: Freedom) -> Iterator[Sequence[Layout]]:
    """Rows of layouts that each need less than the one before, the faster rows first."""
    counts = divisors(freedom.rows)
    yield [Layout()]
    if freedom.recompute:
        few = [n for n in counts if n == 1 or freedom.rows // n >= _EFFICIENT_ROWS]
        yield [Layout(n, False, freedom.shard) for n in few]
    yield [Layout(n, freedom.recompute, freedom.shard) for n in counts]


def _shares(budget: Budget) -> dict[str, float]:
    weights = budget.weights or {}
    return {name: weights.get(name, 0) / sum(weights.values()) for name in CONSUMERS}


def _smallest_budget(footprint: Footprint, budget: Budget) -> float:
    if not budget.weights:
        return footprint.total
    shares, needs = _shares(budget), {"activations": footprint.working}
    if shares["communication"]:  # without a share of its own, it counts among the activations
        sent = min(footprint.communication, footprint.working)
        needs = {"activations": footprint.working - sent, "communication": sent}
    return footprint.state + footprint.batch + max(mb / shares[name] for name, mb in needs.items())
