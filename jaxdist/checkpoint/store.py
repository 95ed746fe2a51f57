"""Named arrays and a JSON record, saved atomically by orbax."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

FORMAT_VERSION = 1


def save(path: Path, arrays: Mapping[str, Any], record: dict[str, Any]) -> None:
    """Writes a new checkpoint. Every process calls it."""
    from orbax.checkpoint import v1 as ocp  # slow to import, and many runs never save

    # Arrays go by number, as a name may hold anything. Orbax refuses empty ones.
    numbered = {str(i): x for i, x in enumerate(arrays.values()) if x.size}
    described = [[name, list(x.shape), str(x.dtype)] for name, x in arrays.items()]
    metadata = {"format_version": FORMAT_VERSION, "arrays": described, "record": record}
    ocp.save(path, numbered or {"none": 0}, custom_metadata=metadata)


class Checkpoint:
    """A checkpoint on disk."""

    def __init__(self, path: Path) -> None:
        from orbax.checkpoint import v1 as ocp

        self.path = path
        metadata: Any = ocp.checkpointables_metadata(path).custom_metadata or {}
        if metadata.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {metadata.get('format_version')}, and this jaxdist "
                f"reads version {FORMAT_VERSION}: upgrade jaxdist, if it wrote that checkpoint."
            )
        self.record: dict[str, Any] = metadata["record"]
        self.shapes = {
            name: jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))
            for name, shape, dtype in metadata["arrays"]
        }

    def load(self, shardings: Mapping[str, jax.sharding.Sharding | None]) -> dict[str, Any]:
        """The named arrays, each with its sharding, or for `None` as a NumPy array."""
        from orbax.checkpoint import v1 as ocp

        numbers = {name: str(i) for i, name in enumerate(self.shapes)}
        wanted = {}
        for name, sharding in shardings.items():
            if (like := self.shapes[name]).size:
                wanted[numbers[name]] = (
                    like.update(sharding=sharding)
                    if sharding
                    else np.broadcast_to(np.zeros((), like.dtype), like.shape)
                )
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        with context:
            loaded: Any = ocp.load(self.path, wanted) if wanted else {}
        return {
            name: loaded[numbers[name]] if like.size else np.zeros(like.shape, like.dtype)
            for name, like in self.shapes.items()
            if name in shardings
        }
