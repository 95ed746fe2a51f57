"""A copy of a state in host memory, which training can no longer change."""

import dataclasses
import math
import zlib
from typing import Any

import jax
import numpy as np
import xxhash

from jaxdist.checkpoint import leaves
from jaxdist.checkpoint.outline import entries, outline
from jaxdist.trees import PyTree

_SAMPLE_BYTES, _SAMPLES = 4096, 64
_WORTH_COMPRESSING = 0.6  # trained float32 weights shrink to 0.92, and take five times as long


@dataclasses.dataclass
class Snapshot:
    """Process 0 holds the arrays that every process has. Of the others, each holds its shards."""

    outline: Any
    described: dict[str, leaves.Description]
    arrays: dict[str, Any]
    """Where process 0 holds an array, the others have one of that shape which takes no memory."""
    unshared: dict[str, str]
    """Digests of the leaves that JAX does not know to be the same in all processes."""

    @classmethod
    def of(cls, state: PyTree, recycled: "Snapshot | None" = None) -> "Snapshot":
        """Copies `state`, into the memory of `recycled` where that fits: fresh pages are slow."""
        found, spare = entries(state), recycled.arrays if recycled else {}
        parts = {name: leaves.take_apart(name, entry.leaf) for name, entry in found.items()}
        snapshot = cls(outline(state, iter(found)), {}, {}, {})
        for name, (described, array) in parts.items():
            if found[name].per_device:
                described["devices"] = found[name].devices
            snapshot.described[name] = described
            if array is not None:
                snapshot.arrays[name] = _on_host(array, spare.pop(name, None))
            timing = type(found[name].leaf) is float  # such as seconds; process 0's is saved
            if jax.process_count() > 1 and getattr(array, "is_fully_addressable", not timing):
                snapshot.unshared[name] = digest(described, [] if array is None else [array])
        return snapshot

    def digests(self) -> dict[str, str]:
        """A digest of what this process holds of each array."""
        held = {name: _held(array) for name, array in self.arrays.items()}
        return {name: digest(self.described[name], own) for name, own in held.items() if own}

    def compresses_well(self, names: list[str]) -> bool:
        """Whether these arrays are worth compressing, by samples spread evenly over their bytes."""
        flat = [_bytes(part) for name in names for part in _held(self.arrays[name])]
        stride = max(_SAMPLE_BYTES, math.ceil(sum(map(len, flat)) / _SAMPLES))
        start, sample = 0, b""
        for part in flat:
            for at in range(start, len(part), stride):
                sample += part[at : at + _SAMPLE_BYTES].tobytes()
            start = (start - len(part)) % stride
        return len(zlib.compress(sample, 1)) < _WORTH_COMPRESSING * len(sample)


def digest(described: Any, parts: list[Any]) -> str:
    """A digest of arrays and their description."""
    hashed = xxhash.xxh3_128(repr(described).encode())
    for part in parts:
        hashed.update(_bytes(part).data)
    return hashed.hexdigest()


def _on_host(array: Any, spare: Any) -> Any:
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        in_host_memory = array.sharding.with_memory_kind("pinned_host")
        return jax.device_put(array, in_host_memory, may_alias=False).block_until_ready()
    like = leaves.storable(np.empty(array.shape, array.dtype))
    if jax.process_index():
        return np.broadcast_to(np.zeros((), like.dtype), like.shape)
    fits = isinstance(spare, np.ndarray) and (spare.shape, spare.dtype) == (like.shape, like.dtype)
    stored = spare if fits else like
    copy = stored if stored.ndim == array.ndim else stored.view(array.dtype)[..., 0]
    if isinstance(array, np.ndarray):
        copy[...] = array
        return stored
    for shard in {str(shard.index): shard for shard in array.addressable_shards}.values():
        # Through an alias, as an accelerator's array keeps its host copy for as long as it lives.
        alias = jax.make_array_from_single_device_arrays(
            shard.data.shape, shard.data.sharding, [shard.data]
        )
        copy[shard.index] = np.asarray(alias)
    return stored


def _held(array: Any) -> list[Any]:
    if isinstance(array, np.ndarray):
        return [] if jax.process_index() else [array]
    return [shard.data for shard in array.addressable_shards if shard.replica_id == 0]


def _bytes(part: Any) -> np.ndarray:
    return np.ascontiguousarray(part).reshape(-1).view(np.uint8)
