"""Every kind of data, behind one resumable interface."""

import abc
import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import xxhash

from jaxdist.training.batches import Rows, as_array, columns_of, is_field, rows_of, take_rows
from jaxdist.training.shuffle import derive_seed, shuffled
from jaxdist.trees import PyTree, named_leaves, path_name

_ENDLESS = 2**48  # grain's repeat() has a length near 2**63, less what batching divides it by

Offset = Any
"""A place in one pass over the data, as plain data. A pass starts at 0."""


class Source(abc.ABC):
    """Data that can be read in passes."""

    batches: int | None = None
    """How many batches a pass has, if that is known."""
    endless = False
    countable = False
    """Whether every process can work out each batch's size without reading it."""

    @abc.abstractmethod
    def read(self, epoch: int, offset: Offset) -> Iterator[tuple[Rows, Offset]]:
        """The rest of a pass: each batch, and the offset after it."""

    def identity(self) -> dict[str, Any]:
        """What is known of the data without reading it through."""
        return {"positions": "in batches"}


class Indexed(Source):
    """Examples that can be read in any order."""

    countable = True

    def __init__(self, data: Any, batch_size: int | None, seed: int | None) -> None:
        self._columns = _is_columns(data)
        self._data, self._count = columns_of(data) if self._columns else (data, len(data))
        if self._columns:
            self._data = jax.tree.map(np.asarray, self._data)
        if not self._count:
            raise ValueError("The data is empty: it has no examples.")
        if batch_size is None:
            raise ValueError("Data made of examples needs TrainingParams(batch_size=...).")
        endless = self.endless = self._count >= _ENDLESS  # its order is then the user's
        self._size, self._seed = batch_size, None if endless else seed
        self.batches = None if endless else -(-self._count // batch_size)

    def read(self, epoch: int, offset: Offset) -> Iterator[tuple[Rows, Offset]]:
        stride = self._size * max(1, 8192 // self._size)  # shuffling costs per call, not per row
        for first in range(offset, self._count, stride):
            order = first + np.arange(min(stride, self._count - first))
            if self._seed is not None:
                order = shuffled(order, self._count, derive_seed(self._seed, epoch))
            for start in range(0, len(order), self._size):
                chosen = order[start : start + self._size]
                take = lambda positions, chosen=chosen: self._take(chosen[positions])  # noqa: E731
                yield Rows(len(chosen), take), first + start + len(chosen)

    def identity(self) -> dict[str, Any]:
        if not self._columns:  # a source may augment its examples at random
            return {"positions": "in examples", "examples": self._count}
        sample = self._take(np.arange(0, self._count, -(-self._count // 64)))
        return {"positions": "in examples", "examples": self._count, "content": digest_of(sample)}

    def _take(self, indices: np.ndarray) -> PyTree:
        if self._columns:
            return jax.tree.map(lambda column: take_rows(column, indices), self._data)
        return _stack([self._data[index] for index in indices.tolist()])


class Grain(Source):
    """A grain `IterDataset` of batches, resumed from its iterator's own state."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def identity(self) -> dict[str, Any]:
        return {"positions": "grain's"}

    def read(self, epoch: int, offset: Offset) -> Iterator[tuple[Rows, Offset]]:
        iterator = iter(self._dataset)
        if offset:
            iterator.set_state(offset)
        for batch in iterator:
            yield rows_of(batch), iterator.get_state()


class Positioned(Source):
    """`position -> iterator of batches`, where `position` is how many of the pass were read."""

    def __init__(self, function: Any, batches: int | None = None) -> None:
        self._function, self.endless = function, (batches or 0) >= _ENDLESS
        self.batches = None if self.endless else batches

    def read(self, epoch: int, offset: Offset) -> Iterator[tuple[Rows, Offset]]:
        return zip(map(rows_of, self._function(offset)), itertools.count(offset + 1))


class Once(Source):
    """An iterator of batches, such as a generator: one epoch, which cannot be read again."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._numbered, self._read = enumerate(iterator, 1), 0

    def read(self, epoch: int, offset: Offset) -> Iterator[tuple[Rows, Offset]]:
        if not epoch and offset < self._read:
            raise ValueError(
                f"The run is at batch {offset} of an iterator that was read up to {self._read}: "
                "pass a new one, or a function from a position to batches."
            )
        for number, batch in () if epoch else self._numbered:
            self._read = number
            if number > offset:
                yield rows_of(batch), number


class Replayed(Source):
    """Any other iterable of batches. To reach a position it is read from the start."""

    def __init__(self, iterable: Iterable[Any], seed: int) -> None:
        self._iterable, self._seed, self._passes = iterable, seed, 0
        with contextlib.suppress(TypeError):  # a DataLoader has a length only if its data has
            self.batches = len(iterable)  # type: ignore[arg-type]

    def read(self, epoch: int, offset: Offset) -> Iterator[tuple[Rows, Offset]]:
        batches = itertools.islice(self._start(epoch), offset, None)
        return zip(map(rows_of, batches), itertools.count(offset + 1))

    def _start(self, epoch: int) -> Iterator[Any]:
        loader: Any = self._iterable
        torch = sys.modules.get("torch")
        if torch and isinstance(loader, torch.utils.data.DataLoader):
            if hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            if loader.generator is None and getattr(loader.sampler, "generator", None) is None:
                # It draws its order from PyTorch's global generator, on the first batch.
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(derive_seed(self._seed, epoch))
                    batches = iter(loader)
                    return itertools.chain(list(itertools.islice(batches, 1)), batches)
        for _ in range(self._passes, epoch):  # each pass may move the iterable's own generator
            for _ in loader:
                pass
        self._passes = epoch + 1
        return iter(loader)


def source_of(
    data: Any, batch_size: int | None, seed: int, *, shuffle: bool, own_share: bool
) -> Source:
    """Recognises the kind of `data`. With `own_share`, other processes read other data."""
    grain = sys.modules.get("grain")
    if grain and isinstance(data, grain.IterDataset | grain.MapDataset):
        batched = batch_size is None or _is_batched(data)
        if isinstance(data, grain.IterDataset):
            data = data if batched else data.batch(batch_size)
            # One saved state cannot hold the positions of several processes.
            return Replayed(data, seed) if own_share else Grain(data)
        if batched:
            return Positioned(
                lambda start: map(data.__getitem__, range(start, len(data))), len(data)
            )
    if isinstance(data, Mapping) and not isinstance(data, dict):
        data = dict(data)
    if isinstance(data, str | bytes) or not (
        isinstance(data, Iterable) or callable(data) or is_indexed(data)
    ):
        raise ValueError(
            f"Cannot read data from {data!r:.100}: pass arrays, a source with __len__ and "
            "__getitem__, a grain dataset, a function from a position to batches, or an iterable."
        )
    if is_indexed(data) and not (isinstance(data, list) and _holds_batches(data, batch_size)):
        return Indexed(data, batch_size, seed if shuffle else None)
    if isinstance(data, Iterator):
        return Once(data)
    return Replayed(data, seed) if isinstance(data, Iterable) else Positioned(data)


def digest_of(tree: PyTree) -> str:
    """A fingerprint of arrays' names and values."""
    digest = xxhash.xxh3_64()
    for path, leaf in named_leaves(tree):
        digest.update(path.encode() + np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _is_columns(data: Any) -> bool:
    if isinstance(data, list):
        # Arrays that could be stacked are examples or batches, unless they are a pair: `[x, y]`.
        if not data or not all(isinstance(x, np.ndarray | jax.Array) and x.ndim for x in data):
            return False
        return len({len(x) for x in data}) == 1 and (
            len(data) == 2 or len({x.shape for x in data}) > 1
        )
    return isinstance(data, np.ndarray | jax.Array) or jax.tree_util.is_tree_node(type(data))


def is_indexed(data: Any) -> bool:
    """Whether `data` holds examples that can be read in any order."""
    return _is_columns(data) or (hasattr(data, "__len__") and hasattr(data, "__getitem__"))


def _holds_batches(items: list[Any], batch_size: int | None) -> bool:
    """A list holds examples if there is a batch size, unless its first item is such a batch."""
    if batch_size is None or not items:
        return bool(items)
    if _is_columns(items):
        return items[0].shape == items[1].shape and len(items[0]) == batch_size
    shapes = [np.shape(field) for field in jax.tree.leaves(items[0], is_leaf=is_field)]
    return any(len(s) > 1 for s in shapes) and all(s[:1] == (batch_size,) for s in shapes)


def _is_batched(dataset: Any) -> bool:
    return "Batch" in type(dataset).__name__ or any(map(_is_batched, dataset.parents))


def _stack(examples: list[PyTree]) -> PyTree:
    def stack(path: jax.tree_util.KeyPath, *fields: Any) -> np.ndarray:
        try:
            stacked = np.asarray(fields)
        except ValueError:
            shapes = sorted({np.shape(field) for field in fields})
            raise ValueError(
                f"The field {path_name(path)!r} has shapes {shapes[:4]} in different examples: "
                "pad them to one."
            ) from None
        return as_array(path, stacked)

    return jax.tree.map_with_path(stack, *examples, is_leaf=is_field)
