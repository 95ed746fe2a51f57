"""One checkpoint on disk: arrays that orbax wrote, and a manifest with a digest of every file."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from threading import Event
from typing import Any

import jax
import numpy as np
import xxhash

from jaxdist.checkpoint import leaves
from jaxdist.cluster.job import shared_error

FORMAT_VERSION = 1
MANIFEST, DIGEST, ARRAYS = "manifest.json", "manifest.digest", "arrays"


@shared_error
class DamagedCheckpointError(ValueError):
    """A checkpoint's files are not the ones that were written."""


def write_arrays(path: Path, arrays: Mapping[str, Any], compress: bool, begun: Event) -> None:
    """Every process calls it. With several, orbax runs collectives until `begun` is set."""
    from orbax.checkpoint import v1 as ocp  # slow to import, and many runs never save

    context = ocp.Context()
    context.array.saving.use_compression = compress
    context.memory.deepcopy_host_arrays = False
    # Both would run programs on the devices, beside the steps.
    context.array.saving.use_replica_parallel = False
    context.array.saving.enable_pinned_host_transfer = False
    with context:
        under_way = ocp.save_async(path / ARRAYS, dict(arrays) or {"none": 0})
        begun.set()
        under_way.result()


def seal(path: Path, manifest: dict[str, Any]) -> None:
    """Writes the manifest, and makes all of the checkpoint durable."""
    found = sorted(path.rglob("*"))
    files = {f.relative_to(path).as_posix(): _file_digest(f) for f in found if f.is_file()}
    content = {"format_version": FORMAT_VERSION, **manifest, "files": files}
    (path / MANIFEST).write_text(json.dumps(content), encoding="ascii")
    (path / DIGEST).write_text(_file_digest(path / MANIFEST), encoding="ascii")
    for written in (*found, path / MANIFEST, path / DIGEST, path):
        sync(written)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Checkpoint:
    """A checkpoint whose manifest is intact. `verify` checks the rest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text, recorded = (path / MANIFEST).read_bytes(), (path / DIGEST).read_bytes()
        except FileNotFoundError as error:
            raise DamagedCheckpointError(f"{error.filename} is missing") from None
        self.digest = xxhash.xxh3_128_hexdigest(text)
        if recorded != self.digest.encode():
            raise DamagedCheckpointError(f"{path / MANIFEST} does not match its digest")
        self.manifest: dict[str, Any] = json.loads(text)
        if (version := self.manifest["format_version"]) != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this jaxdist reads version "
                f"{FORMAT_VERSION}: upgrade jaxdist."
            )
        self.leaves: dict[str, leaves.Description] = self.manifest["leaves"]
        self.base: Checkpoint | None = None
        """The full checkpoint that holds the arrays which this one left out."""
        if named := self.manifest["base"]:
            self.base = Checkpoint(path.with_name(named["name"]))
            if self.base.digest != named["digest"]:
                raise DamagedCheckpointError(f"{self.base.path} is not the one that it builds on")

    def verify(self) -> "Checkpoint":
        """Reads every file, so that orbax never parses a damaged one."""
        for name, recorded in self.manifest["files"].items():
            if not (file := self.path / name).is_file():
                raise DamagedCheckpointError(f"{file} is missing")
            if _file_digest(file) != recorded:
                raise DamagedCheckpointError(f"{file} does not match its digest")
        if self.base:
            self.base.verify()
        return self

    def read(self, shardings: Mapping[str, jax.sharding.Sharding | None]) -> dict[str, Any]:
        """The named leaves. Arrays are NumPy's, unless a sharding is given and they fit it."""
        stored: dict[str, Any] = {}
        for source in filter(None, (self, self.base)):
            here = {n: s for n, s in shardings.items() if "array" in source.leaves.get(n, ())}
            needed = {n: s for n, s in here.items() if "digest" in self.leaves[n]}
            stored |= source._read_arrays({n: s for n, s in needed.items() if n not in stored})
        return {
            name: leaves.put_together(self.leaves[name], stored.get(name)) for name in shardings
        }

    def _read_arrays(self, shardings: Mapping[str, Any]) -> dict[str, Any]:
        from orbax.checkpoint import v1 as ocp

        wanted = {}
        for name, sharding in shardings.items():
            number, shape, dtype = self.leaves[name]["array"]
            wanted[number] = (
                jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)
                if sharding and shape == self.leaves[name]["shape"]
                else np.broadcast_to(np.zeros((), dtype), shape)
            )
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        with context:
            loaded: Any = ocp.load(self.path / ARRAYS, wanted) if wanted else {}
        return {name: loaded[self.leaves[name]["array"][0]] for name in shardings}


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
