"""Writes a snapshot as a checkpoint, without the arrays that a full one already holds."""

import contextlib
import shutil
from threading import Event
from typing import Any

import xxhash

from jaxdist.checkpoint import store
from jaxdist.checkpoint.shelf import Shelf, step_of
from jaxdist.checkpoint.snapshot import Snapshot
from jaxdist.checkpoint.store import Checkpoint, DamagedCheckpointError
from jaxdist.cluster.job import this_job

# A checkpoint that builds on another is lost with it, which only a real saving is worth.
_LEAST_SAVING, _SMALLEST_SHARED_BYTES = 0.25, 4096


def write(
    shelf: Shelf, name: str, snapshot: Snapshot, manifest: dict[str, Any], begun: Event
) -> None:
    """Every process calls it, in its thread for checkpoints. Once `begun`, it uses no device."""
    job, path = this_job(), shelf.unfinished(name)
    sizes = {leaf: array.nbytes for leaf, array in snapshot.arrays.items()}
    digests: dict[str, str] = {}

    def plan(everyone: list[dict[str, str]]) -> dict[str, Any]:
        for leaf in sizes:
            digests[leaf] = xxhash.xxh3_128_hexdigest(
                repr([d.get(leaf) for d in everyone]).encode()
            )
        shelf.sweep()
        path.mkdir(parents=True)
        base = _choose_base(shelf, name, digests, sizes)
        shared = _shared_with(base, digests, sizes) if base else {}
        own = [leaf for leaf in sizes if leaf not in shared]
        named = base and {"name": base.path.name, "digest": base.digest}
        return {"base": named, "own": own, "compress": snapshot.compresses_well(own)}

    def finish(_: Any) -> None:
        described = {leaf: dict(facts) for leaf, facts in snapshot.described.items()}
        for leaf, digest in digests.items():
            described[leaf]["digest"] = digest
        for number, leaf in numbered.items():
            array = snapshot.arrays[leaf]
            described[leaf]["array"] = [number, list(array.shape), array.dtype.name]
        contents = {"base": planned["base"], "outline": snapshot.outline, "leaves": described}
        store.seal(path, manifest | contents)
        shelf.commit(name)

    try:
        planned = job.decide(plan, snapshot.digests(), background="checkpoints")
        # Arrays go by number, as a name may hold anything.
        numbered = {str(number): leaf for number, leaf in enumerate(planned["own"])}
        arrays = {number: snapshot.arrays[leaf] for number, leaf in numbered.items()}
        store.write_arrays(path, arrays, planned["compress"], begun)
        job.decide(finish, background="checkpoints")
    except Exception as error:
        if job.rank == 0:
            shutil.rmtree(path, ignore_errors=True)
        raise OSError(
            f"Could not save {shelf.path / name}; earlier checkpoints are intact. {error!s:.600}"
        ) from error


def _choose_base(
    shelf: Shelf, name: str, digests: dict[str, str], sizes: dict[str, int]
) -> Checkpoint | None:
    """The last full checkpoint, if it is intact and holds nearly all that has stopped changing."""
    with contextlib.suppress(DamagedCheckpointError):
        for last in shelf.names()[-1:]:
            latest = Checkpoint(shelf.path / last)
            base = latest.base or latest
            now, possible = (sum(_shared_with(c, digests, sizes).values()) for c in (base, latest))
            worthwhile = _LEAST_SAVING * sum(sizes.values())
            if step_of(base.path.name) != step_of(name) and possible - now < worthwhile <= now:
                return base.verify()
    return None


def _shared_with(
    other: Checkpoint, digests: dict[str, str], sizes: dict[str, int]
) -> dict[str, int]:
    return {
        leaf: size
        for leaf, size in sizes.items()
        if size >= _SMALLEST_SHARED_BYTES
        and other.leaves.get(leaf, {}).get("digest") == digests[leaf]
    }
