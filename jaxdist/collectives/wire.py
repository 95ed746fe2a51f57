"""The wire: moves lists of arrays in few collectives, and counts the bytes."""

from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp

from jaxdist.collectives.axes import Axes, AxisName
from jaxdist.collectives.fusion import split
from jaxdist.collectives.packing import from_words, to_words
from jaxdist.collectives.replication import as_varying
from jaxdist.collectives.strategy import Strategy

Leaves = list[jax.Array]

# Joining leaves copies them. From this size on, the copy costs more than another collective.
_ALONE_BYTES = 1 << 20
_LEAST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 19, 16 << 20


@final
class Wire:
    """A strategy bound to some devices. Use it inside `shard_map` or `pmap`.

    Each method takes `payload`: the bytes of gradient among the leaves, if that is not all of them.
    """

    def __init__(self, strategy: Strategy, axes: Axes | AxisName) -> None:
        self.strategy = strategy
        self.axes = axes if isinstance(axes, Axes) else Axes.of(axes)
        self._riders: Leaves = []
        self._rider_sums: Leaves = []

    @property
    def size(self) -> int:
        """The number of devices on the wire."""
        return self.axes.size

    @property
    def index(self) -> jax.Array:
        """This device's place among them."""
        return self.axes.index

    def sum(self, leaves: Sequence[jax.Array], payload: float | None = None) -> Leaves:
        """Each leaf's sum over devices, added in its own dtype."""
        self._count(leaves, payload)
        both = [*leaves, *self._take_riders()]
        sums = self._send(self.strategy.sum, [x.ravel() for x in both])
        sums = [total.reshape(x.shape) for total, x in zip(sums, both, strict=True)]
        self._rider_sums += sums[len(leaves) :]
        return sums[: len(leaves)]

    def gather(self, leaves: Sequence[jax.Array], payload: float | None = None) -> Leaves:
        """Every device's copy of each leaf, bit for bit, stacked on a new first axis."""
        self._count(leaves, payload)
        # Among more than two devices, gathering the riders would send more than summing them.
        both = [*leaves, *(self._take_riders() if self.size == 2 else [])]
        words = self._send(self.strategy.gather, [to_words(x.ravel()) for x in both], self.size)
        copies = [
            from_words(w, x.dtype, x.size).reshape(self.size, *x.shape)
            for w, x in zip(words, both, strict=True)
        ]
        self._rider_sums += [pair[0] + pair[1] for pair in copies[len(leaves) :]]
        return copies[: len(leaves)]

    def all_to_all(self, leaves: Sequence[jax.Array], payload: float | None = None) -> Leaves:
        """Sends `leaf[i]` to device `i`; `result[i]` is what device `i` sent here."""
        self._count(leaves, payload)
        rows = [to_words(x.reshape(self.size, -1)) for x in leaves]
        words = self._send(self.strategy.all_to_all, rows, self.size)
        return [
            from_words(w, x.dtype, x.size // self.size).reshape(x.shape)
            for w, x in zip(words, leaves, strict=True)
        ]

    def with_riders(
        self, riders: Sequence[jax.Array], run: Callable[[], Any], payload: float = 0
    ) -> tuple[Any, Leaves]:
        """Calls `run` and sums `riders` over devices, in one of its collectives if there is one."""
        self._riders, self._rider_sums = list(riders), []
        result = run()
        self.sum([], payload)
        return result, self._rider_sums

    def switch(self, index: jax.Array, branches: Sequence[Callable[[], Any]]) -> Any:
        """Runs `branches[index]`, which may use the wire. All devices must pass the same index."""
        riders = self._take_riders()
        result = self.axes.meter.switch(
            index,
            [lambda run=run: as_varying(run(), self.axes.names) for run in branches],
        )
        self._riders = riders
        return result

    def _take_riders(self) -> Leaves:
        riders, self._riders = self._riders, []
        return riders

    def _count(self, leaves: Sequence[jax.Array], payload: float | None) -> None:
        self.axes.meter.payload += nbytes(leaves) if payload is None else payload

    @jax.named_scope("communicate")
    def _send(
        self, collective: Callable[[jax.Array, Axes], jax.Array], flat: Leaves, rows: int = 0
    ) -> Leaves:
        """Runs `collective` once per bucket. `rows` is the length of the results' first axis."""
        results = [jnp.broadcast_to(x, (rows, x.shape[-1])) if rows else x for x in flat]
        if self.size == 1:
            return results
        for bucket in _buckets(flat, self.axes.buckets):
            joined = jnp.concatenate([flat[i] for i in bucket], axis=-1)
            received = collective(as_varying(joined, self.axes.names), self.axes)
            pieces = split(received, [flat[i].shape[-1] for i in bucket], received.ndim - 1)
            for i, piece in zip(bucket, pieces, strict=True):
                results[i] = piece
        return results


def nbytes(leaves: Sequence[Any]) -> int:
    """The bytes that arrays, or shapes with dtypes, hold."""
    bits = (1 if x.dtype == jnp.bool_ else jax.dtypes.itemsize_bits(x.dtype) for x in leaves)
    return sum(-(-x.size * width // 8) for x, width in zip(leaves, bits, strict=True))


def _buckets(leaves: Leaves, count: int) -> list[list[int]]:
    most = min(max(nbytes(leaves) // count, _LEAST_BUCKET_BYTES), _BUCKET_BYTES)
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for position, leaf in enumerate(leaves):
        size = nbytes([leaf])
        if size >= _ALONE_BYTES:
            buckets.append([position])
        elif size:
            bucket, filled = filling.get(leaf.dtype, ([], most))
            if filled + size > most:
                bucket, filled = [], 0
                buckets.append(bucket)
            bucket.append(position)
            filling[leaf.dtype] = bucket, filled + size
    return buckets
