"""Compressors made from an `encode` and a `decode`, and the three ways their payloads travel."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.fusion import computed_once
from jaxdist.collectives.replication import as_varying
from jaxdist.collectives.wire import Leaves, Wire, nbytes
from jaxdist.compression.batching import Batches
from jaxdist.compression.compressor import KeepsRest
from jaxdist.trees import PyTree, pad_to_multiple

_DECODED_IN_PLACE = 1 << 15  # entries; for so few, repeated work costs less than more kernels do


class Codec(KeepsRest):
    """Subclass this for a compressor of your own.

    It gets error feedback, bucketing, checkpoints and byte counts. Set `linear = True` if the sum
    of payloads decodes to the sum of what they decode to; all devices then share the key. Set
    `whole_leaves = True` to see each leaf in its own shape, instead of flat blocks of it.
    """

    whole_leaves: ClassVar[bool] = False

    @abc.abstractmethod
    def encode(self, x: jax.Array, key: jax.Array) -> PyTree:
        """The payload for the float32 array `x`: any pytree of arrays."""

    @abc.abstractmethod
    def decode(self, payload: PyTree, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        """An array shaped as `like`. `key` is the one that `encode` had."""

    def block_size(self, shape: tuple[int, ...]) -> int:
        """The length of the flat blocks into which a leaf is cut; zeros fill up the last."""
        return min(256, -(-math.prod(shape) // 32) * 32)

    def gathers_among(self, devices: int) -> bool:
        """Whether every device gets every payload, and not a mean that is encoded again."""
        return devices <= 2

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        items = [x.shape if self.whole_leaves else (self.block_size(x.shape),) for x in leaves]
        batches = Batches(leaves, items)
        coders = [
            _Coder(self, array, size, jax.random.fold_in(key, number), wire)
            for number, (array, size) in enumerate(zip(batches.arrays, batches.sizes, strict=True))
        ]
        if self.linear:
            means, rest = _by_sum(coders, wire)
        elif self.whole_leaves or self.gathers_among(wire.size):
            means, rest = _by_gather(coders, wire)
        else:
            means, rest = _in_two_stages(coders, wire)
        return batches.restore(means), batches.restore(rest), state


class _Coder:
    """A codec applied to each row of one array, with a key for each row and sender."""

    def __init__(
        self, codec: Codec, rows: jax.Array, size: int, key: jax.Array, wire: Wire
    ) -> None:
        self.codec, self.rows, self.size, self.key, self.wire = codec, rows, size, key, wire
        self.like = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)

    def encode(self, rows: jax.Array, sender: Any, first: Any = 0) -> PyTree:
        payload = computed_once(
            lambda: jax.vmap(self.codec.encode)(rows, self._keys(sender, first, len(rows))),
            self.wire.axes.names,
        )
        if not jax.tree.leaves(payload):
            raise ValueError(f"{type(self.codec).__name__}.encode returned no array.")
        return payload

    def decode(self, payload: PyTree, sender: Any, first: Any = 0) -> jax.Array:
        return self._once(lambda: self._decode(payload, sender, first))

    def rest(self, rows: jax.Array, payload: PyTree, sender: Any, first: Any = 0) -> jax.Array:
        """What `payload` leaves out of `rows`."""
        return self._once(lambda: rows - self._decode(payload, sender, first))

    def decode_mean(self, payloads: PyTree, first: Any = 0) -> jax.Array:
        """The mean of what the devices' stacked payloads decode to, added in device order."""
        size, names = self.wire.size, self.wire.axes.names

        def part(sender: Any) -> jax.Array:
            return self._decode(jax.tree.map(lambda x: x[sender], payloads), sender, first) / size

        if size <= 2:
            return self._once(lambda: part(0) + part(1) if size == 2 else part(0))
        return lax.fori_loop(1, size, lambda i, total: total + part(i), as_varying(part(0), names))

    def _once(self, decode: Callable[[], jax.Array]) -> jax.Array:
        small = self.rows.size <= _DECODED_IN_PLACE
        return decode() if small else computed_once(decode, self.wire.axes.names)

    def _decode(self, payload: PyTree, sender: Any, first: Any) -> jax.Array:
        keys = self._keys(sender, first, len(jax.tree.leaves(payload)[0]))
        rows = jax.vmap(lambda part, key: self.codec.decode(part, self.like, key))(payload, keys)
        if rows.shape[1:] != self.like.shape:
            raise ValueError(
                f"{type(self.codec).__name__}.decode returned shape {rows.shape[1:]}: "
                f"return like.shape, here {self.like.shape}."
            )
        return rows.astype(self.like.dtype)

    def payload_bytes(self, payload: PyTree) -> float:
        """The share of `payload` that is not padding."""
        arrays = jax.tree.leaves(payload)
        return nbytes(arrays) * self.size / (len(arrays[0]) * self.like.size)

    def _keys(self, sender: Any, first: Any, count: int) -> jax.Array:
        key = jax.random.fold_in(self.key, sender)
        return jax.vmap(lambda row: jax.random.fold_in(key, row))(first + jnp.arange(count))


def _send(move: Callable[[Leaves, float], Leaves], payloads: PyTree, size: float) -> PyTree:
    leaves, structure = jax.tree.flatten(payloads)
    return jax.tree.unflatten(structure, move(leaves, size))


def _payload_bytes(coders: Sequence[_Coder], payloads: Sequence[PyTree]) -> float:
    return sum(coder.payload_bytes(p) for coder, p in zip(coders, payloads, strict=True))


def _by_sum(coders: list[_Coder], wire: Wire) -> tuple[Leaves, Leaves]:
    payloads = [coder.encode(coder.rows, 0) for coder in coders]
    totals = _send(wire.sum, payloads, _payload_bytes(coders, payloads))
    return (
        [coder.decode(total, 0) / wire.size for coder, total in zip(coders, totals, strict=True)],
        [
            coder.rest(coder.rows, payload, 0)
            for coder, payload in zip(coders, payloads, strict=True)
        ],
    )


def _by_gather(coders: list[_Coder], wire: Wire) -> tuple[Leaves, Leaves]:
    """Everyone decodes every payload. The bytes grow with the devices, up to the exact sum's."""
    encoded = {coder: coder.encode(coder.rows, wire.index) for coder in coders}
    exact = [c for c in coders if wire.size * c.payload_bytes(encoded[c]) >= 2 * nbytes([c.rows])]
    results = {}
    if exact:
        for coder, total in zip(exact, wire.sum([coder.rows for coder in exact]), strict=True):
            results[coder] = total / wire.size, jnp.zeros_like(coder.rows)
    others = [coder for coder in coders if coder not in results]
    payloads = [encoded[coder] for coder in others]
    gathered = _send(wire.gather, payloads, _payload_bytes(others, payloads))
    for coder, own, everyones in zip(others, payloads, gathered, strict=True):
        results[coder] = coder.decode_mean(everyones), coder.rest(coder.rows, own, wire.index)
    return [results[coder][0] for coder in coders], [results[coder][1] for coder in coders]


def _in_two_stages(coders: list[_Coder], wire: Wire) -> tuple[Leaves, Leaves]:
    """Each device averages one share of the rows in float32, and encodes that again for all.

    A device sends under twice its payload at any device count.
    """
    size, index = wire.size, wire.index
    padded = [pad_to_multiple(coder.rows, size) for coder in coders]
    payloads = [coder.encode(rows, index) for coder, rows in zip(coders, padded, strict=True)]
    shares = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), payloads)
    received = _send(wire.all_to_all, shares, _payload_bytes(coders, payloads))
    firsts = [index * -(-len(coder.rows) // size) for coder in coders]
    left = [
        coder.rest(rows, payload, index).reshape(size, -1, *coder.like.shape)
        for coder, rows, payload in zip(coders, padded, payloads, strict=True)
    ]
    # A device's own part of its share does not travel, so it counts in full.
    mine = [
        coder.decode_mean(parts, first) + own[index] / size
        for coder, parts, first, own in zip(coders, received, firsts, left, strict=True)
    ]
    again = [c.encode(x, size, first) for c, x, first in zip(coders, mine, firsts, strict=True)]
    gathered = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), _send(wire.gather, again, 0))
    means, rest = [], []
    for i, coder in enumerate(coders):
        # What the second encoding lost is known only here, so this device's residual takes it all.
        lost = size * coder.rest(mine[i], again[i], size, firsts[i])
        rest.append(left[i].at[index].set(lost).reshape(padded[i].shape)[: len(coder.rows)])
        means.append(coder.decode(gathered[i], size)[: len(coder.rows)])
    return means, rest
