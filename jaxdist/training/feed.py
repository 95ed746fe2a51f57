"""The batches of a run in order, over epochs and curriculum stages, one ahead on the devices."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdist.cluster.job import require_same, this_job
from jaxdist.training.batches import Batch, Rows
from jaxdist.training.params import TrainingParams
from jaxdist.training.sources import Offset, Source, digest_of
from jaxdist.values import check_keys

logger = logging.getLogger("jaxdist")

_AGREED_AT_ONCE = 8  # batches whose sizes the processes compare in one message
SAME_DATA = (
    "data: give each the same, shuffled and augmented from the same seed, or give each an equal "
    "share and pass Trainer(per_process_batches=True)"
)


class Position(NamedTuple):
    """Where the next batch comes from."""

    stage: int = 0
    epoch: int = 0
    offset: Offset = 0


class Loaded(NamedTuple):
    """A batch on the devices."""

    batch: Batch
    examples: int
    """In the global batch."""
    sizes: tuple[int, ...]
    """Each device's share of them."""


Load = Callable[[Rows], Loaded]


class Feed:
    """`upcoming()` is the next batch until `advance()` is called, so an interrupt loses none."""

    def __init__(
        self,
        train: Any,
        training: TrainingParams,
        open_source: Callable[[Any], Source],
        load: Load,
        same_data: bool,
    ) -> None:
        """With `same_data`, every process must read the same batches."""
        self.train, self._training, self._load, self._same_data = train, training, load, same_data
        stages = [(stage.data, stage.until_step) for stage in training.curriculum or ()]
        if names := [data for data, _ in stages if isinstance(data, str)]:
            if not isinstance(train, Mapping):
                raise ValueError(
                    f"The curriculum names {names}: pass fit a mapping from names to data."
                )
            check_keys("curriculum data", names, train)
            stages = [(train[data] if isinstance(data, str) else data, end) for data, end in stages]
        elif train is not None:
            if stages and stages[-1][1] is None:
                raise ValueError(
                    "The curriculum's last stage never ends, so train would go unused: "
                    "pass fit(None)."
                )
            stages.append((train, None))
        if not stages:
            raise ValueError("fit needs training data, or a curriculum.")
        self.sources = [open_source(data) for data, _ in stages]
        self._ends = [end for _, end in stages]
        self._batches: Iterator[tuple[Loaded, Position]] = iter(())
        self._head: tuple[Loaded, Position] | None = None
        self._at: Position | None = None
        self._step = 0

    @property
    def length(self) -> int | None:
        """The run's steps, if that can be known."""
        if known := self._training.max_steps or self._ends[-1]:
            return known
        start, batches = [0, *self._ends][-2] or 0, self.sources[-1].batches
        return batches and start + self._training.epochs * batches

    def upcoming(self, position: Position, step: int) -> tuple[Loaded, Position] | None:
        """The batch at `position` after `step` steps, and the next position; `None` at the end."""
        self._step = step  # a hook may have taken steps of its own
        if self.is_end(position, step):
            return None
        if self._at != position:
            self._batches, self._head = self._from(position), None
        if self._head is None:
            self._at = None  # a loader that raises ends the generator, which must then start anew
            self._head = next(self._batches, None)
            self._at = position
        return self._head

    def is_end(self, position: Position, step: int) -> bool:
        """Whether the run is over at `position`, after `step` steps."""
        if limit := self._training.max_steps or self._ends[-1]:
            return step >= limit
        return position.stage == len(self.sources) - 1 and position.epoch >= self._training.epochs

    def advance(self) -> None:
        """Marks the upcoming batch as used."""
        assert self._head
        self._at, self._head = self._head[1], None

    def _from(self, position: Position) -> Iterator[tuple[Loaded, Position]]:
        last = len(self.sources) - 1
        limit = self._training.max_steps or self._ends[-1] or math.inf
        stage, epoch, offset = position
        while not self.is_end(Position(stage, epoch), self._step):
            end = min(limit, self._ends[stage] or limit) if stage < last else limit
            if self._step >= end:
                stage, epoch, offset = stage + 1, 0, 0
                continue
            batches = read_pass(
                self.sources[stage], epoch, offset, self._load, compare=self._same_data
            )
            head = next(batches, None)
            if head is None and not offset:
                if not epoch:
                    raise ValueError("The training data is empty: it gave no batch.")
                logger.warning(
                    "The data ran out after step %d, and cannot be read again.", self._step
                )
                return
            while head and self._step < end:
                (loaded, offset), head = head, next(batches, None)
                yield loaded, Position(stage, epoch, offset) if head else Position(stage, epoch + 1)
            epoch, offset = epoch + 1, 0


def read_pass(
    source: Source, epoch: int, offset: Offset, load: Load, *, compare: bool, whole: bool = False
) -> Iterator[tuple[Loaded, Offset]]:
    """One pass, on the devices, that ends in all processes together.

    Args:
        compare: check that all processes read the same first batch.
        whole: it is an error if one process has batches left when another has none.
    """
    batches = source.read(epoch, offset)
    if jax.process_count() == 1:
        return ((load(rows), after) for rows, after in batches)
    if compare and not epoch:
        batches = _compared(batches)
    loaded = ((load(rows), after) for rows, after in batches)
    return loaded if source.countable else _in_step(loaded, whole)


def _compared(batches: Iterator[tuple[Rows, Offset]]) -> Iterator[tuple[Rows, Offset]]:
    first = list(itertools.islice(batches, 1))
    digests = [digest_of(rows.take(np.arange(rows.count))) for rows, _ in first]
    require_same({SAME_DATA: digests})
    yield from itertools.chain(first, batches)


def _in_step(
    batches: Iterator[tuple[Loaded, Offset]], whole: bool
) -> Iterator[tuple[Loaded, Offset]]:
    while True:
        chunk = list(itertools.islice(batches, _AGREED_AT_ONCE))
        own = [x.examples for x, _ in chunk] + [0] * (_AGREED_AT_ONCE - len(chunk))
        sizes = np.array(this_job().gather(own))
        for turn, everyones in enumerate(sizes.T):
            if everyones.min() == everyones.max() > 0:
                yield chunk[turn]
                continue
            if everyones.max() and (whole or everyones.min()):
                raise ValueError(
                    "The processes have unequal amounts of data: their next batches would make "
                    f"global ones of {everyones.tolist()} examples. Give each the same number."
                )
            if everyones.max():
                logger.warning(
                    "Process %d ran out of data, so the epoch ends for all.", everyones.argmin()
                )
            return
