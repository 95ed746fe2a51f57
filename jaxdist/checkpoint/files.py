"""Writing in a folder that several processes share, and that one job at a time may use."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxdist.cluster.job import this_job

_TEMPORARY = ".jaxdist-new-"


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, and never a part."""
    temporary = path.with_name(_TEMPORARY + secrets.token_hex(8))
    with temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def lock_of(folder: Path) -> filelock.BaseFileLock:
    """Entering it raises `OSError` if another job has the folder. A dead job's lock is free."""
    return filelock.FileLock(folder / ".lock", blocking=False)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other jobs out, and checks that all processes see the folder. Each calls it."""
    job, probe = this_job(), f"{_TEMPORARY}{secrets.token_hex(8)}"

    def take() -> str:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(lock_of(folder))
            for left_over in folder.glob(f"{_TEMPORARY}*"):
                left_over.unlink()
            (folder / probe).touch()
        except OSError as error:
            busy = isinstance(error, filelock.Timeout)
            problem = "another job is using it" if busy else error
            raise ValueError(
                f"Cannot use the folder {folder}: {problem}. Choose another."
            ) from None
        return probe

    def check(seen: list[bool]) -> None:
        (folder / probe).unlink()
        if not all(seen):
            raise ValueError(
                f"Process {seen.index(False)} does not see process 0's files in {folder}: with "
                "several hosts, the folder must be on storage that all of them share."
            )

    with contextlib.ExitStack() as held:
        job.decide(check, (folder / job.on_files(take)).exists())
        yield
