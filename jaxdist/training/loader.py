"""Applies a run's settings to data: its batch size, its order, and this process's share."""

import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdist.cluster.job import require_same
from jaxdist.cluster.launcher import RESIZED_AT
from jaxdist.training.batches import Batch, Placer, Rows, Shares
from jaxdist.training.feed import SAME_DATA, Loaded
from jaxdist.training.params import TrainingParams
from jaxdist.training.sources import Source, digest_of, is_indexed, source_of

_EVALUATION_ROWS = 32  # for each device, when no batch size is known


class Loader:
    """Opens data, and puts its batches on a mesh."""

    def __init__(self, mesh: Mesh, training: TrainingParams, per_process: bool) -> None:
        self._training, self._devices = training, mesh.size
        self._placer = Placer(mesh, per_process)
        self.same_data = self._placer.shares == 1
        """Whether every process passes the same data."""
        self.shares: Shares | None = None
        """How whole training batches are shared, where that is uneven."""
        self._usual, self._compared = training.batch_size, jax.process_count() == 1
        if training.batch_size:
            require_divisible(training.batch_size, mesh.size, training)

    def open(self, data: Any) -> Source:
        """Training data."""
        return self._open(data, self._training.batch_size, self._training.shuffle)

    def open_for_evaluation(self, data: Any, *, repeated: bool) -> Source:
        """Validation data, in its own order."""
        if repeated and isinstance(data, Iterator):
            raise ValueError(
                "val is an iterator, which can be read only once: pass a list of its batches, or a "
                "function from a position to batches."
            )
        size = self._training.batch_size
        if size is None and is_indexed(data) and not isinstance(data, list):
            size = self._usual or _EVALUATION_ROWS * self._devices
        source = self._open(data, size, shuffle=False)
        if source.endless:
            raise ValueError("The evaluation data never ends: take repeat() off it.")
        require_same({SAME_DATA: self.identity(source)})
        return source

    def identity(self, source: Source) -> dict[str, Any]:
        """What all processes know of a source: of different shares, not the content."""
        return {k: v for k, v in source.identity().items() if self.same_data or k != "content"}

    def load(self, rows: Rows) -> Loaded:
        """A batch of any size."""
        each, left_over = divmod(rows.count, devices := self._placer.devices)
        sizes = ((each + 1,) * left_over + (each,) * (devices - left_over)) * self._placer.shares
        return Loaded(self._placer(rows), rows.count * self._placer.shares, sizes)

    def usual_batch(self, loaded: Loaded) -> Batch:
        """The shapes of a batch of the usual size, evenly shared, with the fields of `loaded`."""
        batch, rows = loaded.batch, max((self._usual or 0) // self._devices, 1) * self._devices

        def shape(x: jax.Array) -> jax.ShapeDtypeStruct:
            rest = x.shape[1 if batch.counts is None else 2 :]
            return jax.ShapeDtypeStruct((rows, *rest), x.dtype, sharding=x.sharding)

        return Batch(
            jax.tree.map(shape, batch.extra if batch.even is None else batch.even), None, None
        )

    def for_training(self, rows: Rows) -> Loaded:
        """As `load`, but the usual size, which is the first batch's if none is set, must divide."""
        if self._usual is None:
            examples = rows.count * self._placer.shares
            require_divisible(examples, self._devices, self._training)
            self._usual = examples
        if self.shares and rows.count == sum(self.shares.sizes):
            return Loaded(self._placer.uneven(rows, self.shares), rows.count, self.shares.sizes)
        return self.load(rows)

    def for_step(self, rows: Rows) -> Loaded:
        """As `for_training`, for a batch that the user handed over. The first is compared."""
        if not self._compared:
            content = self.same_data and rows.arrays is None
            require_same(
                {SAME_DATA: digest_of(rows.take(np.arange(rows.count))) if content else rows.count}
            )
            self._compared = True
        return self.for_training(rows)

    def _open(self, data: Any, size: int | None, shuffle: bool) -> Source:
        share = size and size // self._placer.shares
        if size and size % self._placer.shares:
            raise ValueError(
                f"{self._placer.shares} processes cannot have equal shares of a batch of {size}."
            )
        return source_of(
            data, share, self._training.seed, shuffle=shuffle, own_share=not self.same_data
        )


def require_divisible(examples: int, devices: int, training: TrainingParams) -> None:
    """Refuses a usual batch size that does not split into equal micro-batches."""
    micro = training.gradient_accumulation or 1
    parts = devices * micro
    # The user chose the batch for the job's first size. Uneven shares cost time, but are exact.
    if examples % parts and not (RESIZED_AT in os.environ and examples >= devices):
        what = (
            f"batch_size={examples}" if training.batch_size else f"A batch of {examples} examples"
        )
        among = f"{devices} devices" + (f" x gradient_accumulation={micro}" if micro > 1 else "")
        near = sorted({max(examples // parts, 1) * parts, (examples // parts + 1) * parts})
        raise ValueError(
            f"{what} does not divide among {among}: use a multiple of {parts}, such as "
            f"{' or '.join(map(str, near))}."
        )
