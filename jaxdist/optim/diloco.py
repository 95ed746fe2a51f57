"""Local steps: replicas train apart, and every so often move to the mean of their changes."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from jaxdist.values import Value

# The first steps change the model most, and what replicas lose by taking them apart stays lost.
_STEPS_IN_LOCKSTEP = 32
# Then the tuned period is the first number, and grows by one every so many steps up to the last.
_FIRST_PERIOD, _STEPS_PER_GROWTH, _LAST_PERIOD = 2, 120, 16


@dataclasses.dataclass(frozen=True)
class DiLoCo(Value):
    """Synchronise parameter changes every few steps (Douillard et al., arXiv 2311.08105).

    A replica is a node, or a device when there is one node.

    Args:
        every: steps in a round, or a schedule from the steps done to the next round's length. By
            default rounds start short, while the model changes fast, and grow.
        outer_optimizer: an optax optimizer whose gradient is minus the mean change. By default the
            mean change is applied as it is.
        start_step: this many steps of exact training come first.
        fragments: the leaves are split into this many groups, which take turns in a round.
        gain: whether to restore exact training's step size (see `jaxdist.optim.gain`). By default
            only when neither `every` nor `outer_optimizer` is given.
    """

    every: int | Callable[[int], Any] | None = None
    outer_optimizer: Any = None
    start_step: int = 0
    fragments: int = 1
    gain: bool | None = None

    def __post_init__(self) -> None:
        if self.every is not None and not callable(self.every):
            self._check_integer("every", 1)
        if self.outer_optimizer is not None and not hasattr(self.outer_optimizer, "update"):
            raise ValueError(
                f"DiLoCo(outer_optimizer={self.outer_optimizer!r}): pass an optax optimizer, such "
                "as optax.sgd(0.7, momentum=0.9, nesterov=True)."
            )
        self._check_integer("start_step", 0)
        self._check_integer("fragments", 1)
        if self.gain not in (None, True, False):
            raise ValueError(f"DiLoCo(gain={self.gain!r}): pass True or False.")
        self.period(self.start_step)

    @property
    def has_gain(self) -> bool:
        """`gain`, or its default."""
        tuned = self.every is None and self.outer_optimizer is None
        return tuned if self.gain is None else self.gain

    def period(self, step: int) -> int:
        """The length of a round that starts after `step` steps."""
        if self.every is None:
            grown = min(_FIRST_PERIOD + step // _STEPS_PER_GROWTH, _LAST_PERIOD)
            return 1 if step < _STEPS_IN_LOCKSTEP else grown
        if isinstance(self.every, numbers.Integral):
            return int(self.every)
        length = float(self.every(step))  # type: ignore[operator]
        if not 0.5 < length < float("inf"):
            raise ValueError(
                f"DiLoCo(every=...) gave {length} at step {step}: a round needs a step."
            )
        return round(length)


class Calendar:
    """Which fragments synchronise after a step. It follows from the step alone, so it resumes."""

    def __init__(self, diloco: DiLoCo) -> None:
        self._diloco = diloco
        self._start = self._end = diloco.start_step

    def due(self, step: int) -> list[int]:
        """The fragments whose turn comes when `step` steps are done."""
        if step <= self._start:
            self._start = self._end = self._diloco.start_step
        while step > self._end:
            self._start, self._end = self._end, self._end + self._diloco.period(self._end)
        count, length = self._diloco.fragments, self._end - self._start
        turns = [self._start - (-(i + 1) * length // count) for i in range(count)]
        return [i for i, turn in enumerate(turns) if length and turn == step]


def split_into_fragments(sizes: list[int], count: int) -> list[list[int]]:
    """Groups the positions of leaves so that the groups' sizes are close."""
    if count > len(sizes):
        raise ValueError(f"DiLoCo(fragments={count}), but the model has only {len(sizes)} leaves.")
    groups: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for position in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        lightest = totals.index(min(totals))
        groups[lightest].append(position)
        totals[lightest] += sizes[position] + 1
    return [sorted(group) for group in groups]
