"""The processes of this job, as one of them sees them."""

import atexit
import contextlib
import json
import os
import re
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import xxhash
from jax.experimental import multihost_utils

from jaxdist.cluster import rendezvous
from jaxdist.cluster.announcements import Announcements
from jaxdist.cluster.channel import Channel
from jaxdist.cluster.launcher import REQUESTS
from jaxdist.cluster.preemption import PREEMPTED_STATUS, Preempted
from jaxdist.cluster.watchdog import Watchdog

E = TypeVar("E", bound=Exception)
_SHARED_ERRORS: dict[str, type[Exception]] = {"ValueError": ValueError}


def shared_error(kind: type[E]) -> type[E]:
    """Lets an exception keep its class when `Job.decide` raises it in other processes."""
    _SHARED_ERRORS[kind.__name__] = kind
    return kind


class Job:
    """Every process makes the same calls in the same order. Values are plain data."""

    def __init__(self, rank: int, size: int, links: dict[int, socket.socket]) -> None:
        self.rank, self.size = rank, size
        self.channel = Channel(rank, size, links)
        self.watchdog = Watchdog(self.channel)
        self.news = Announcements(self.channel, self.watchdog)
        self.channel.start()
        if size > 1:
            atexit.register(self._leave)
        if size > 1 or REQUESTS in os.environ:
            self._show, sys.excepthook = sys.excepthook, self._fail

    def decide(
        self,
        function: Callable[[list[Any]], Any],
        value: Any = None,
        *,
        on_storage: bool = False,
        background: str | None = None,
    ) -> Any:
        """Process 0 calls `function` on each process's `value`, and all get the result or error.

        Args:
            on_storage: `function` reads or writes files, and no timeout applies to it.
            background: names the thread that calls, if it is not the main one.
        """
        if self.size == 1:
            return function([value])
        channel, topic = self.channel, background or "main"
        self.watchdog.meetings += not background
        watched = self.watchdog.waiting(on_storage=on_storage)
        with contextlib.nullcontext() if background else watched:
            channel.call(0, "post", topic, value)
            if self.rank == 0:
                values = [channel.receive(peer, topic) for peer in range(self.size)]
                try:
                    channel.call_all("post", topic, [function(values), None])
                except Exception as error:
                    channel.call_all("post", topic, [str(error), type(error).__name__])
                    channel.receive(0, topic)
                    raise
            result, failure = channel.receive(0, topic)
        if failure:
            raise _SHARED_ERRORS.get(failure, OSError)(result)
        return result

    def on_files(self, function: Callable[[], Any]) -> Any:
        """As `decide`, for work on a shared folder."""
        return self.decide(lambda _: function(), on_storage=True)

    def gather(self, value: Any) -> list[Any]:
        """Each process's `value`."""
        return self.decide(list, value)

    def _leave(self) -> None:
        """JAX shuts down after this, and would then wait for ever for a collective under way."""
        self.watchdog.depart()
        if self.watchdog.meetings:  # or JAX may not have started, and must not now
            with self.watchdog.waiting(), contextlib.suppress(jax.errors.JaxRuntimeError):
                jax.block_until_ready(jax.live_arrays())

    def _fail(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, Preempted):  # all are leaving, in step
            print(f"jaxdist: {error}", file=sys.stderr)
            raise SystemExit(PREEMPTED_STATUS)
        lost_peer = re.search(r"\bgloo\b", str(error), re.IGNORECASE)
        if lost_peer or isinstance(error, jax.errors.JaxRuntimeError):
            time.sleep(0.2)  # a collective fails when a peer is gone, and that is the first cause
        self._show(kind, error, trace)
        if self.size == 1:
            return
        if lost_peer:
            self.watchdog.leave_if_cut_off()
        summary = "".join(traceback.format_exception_only(error)).strip()[:2000]
        self.channel.abort(self.rank, f"process {self.rank} failed with {summary}", [self.rank], 1)


_job: Job | None = None


def this_job() -> Job:
    """The running job. If `jd.initialize` did not connect it, every process must call this."""
    global _job
    if _job is None or _job.size == 1:
        has_peers = jax.distributed.is_initialized() and jax.process_count() > 1
        _job = _through_devices() if has_peers else _job or Job(0, 1, {})
    return _job


def join(host: str, port: int, rank: int, size: int) -> None:
    """Connects the job on the coordinator's port, which is free for JAX again afterwards."""
    global _job
    if rank == 0:
        links = rendezvous.accept_all(rendezvous.listen(rendezvous.bind_host(host), port), size)
    else:
        links = {0: rendezvous.connect(host, port, rank, size)}
    _job = Job(rank, size, links)


def _through_devices() -> Job:
    """For a job that JAX started by itself: process 0 sends its address in a collective."""
    rank, size, address = jax.process_index(), jax.process_count(), b""
    if rank == 0:
        server = rendezvous.listen(rendezvous.bind_host(socket.gethostname()), 0)
        address = f"{socket.gethostname()} {server.getsockname()[1]}".encode()
    shared = multihost_utils.broadcast_one_to_all(np.array(list(address.ljust(300)), np.int32))
    host, port = bytes(shared.tolist()).decode().split()
    if rank == 0:
        return Job(rank, size, rendezvous.accept_all(server, size))
    return Job(rank, size, {0: rendezvous.connect(host, int(port), rank, size)})


def require_same(facts: dict[str, Any]) -> None:
    """Raises on every process if any differs from process 0 in one of `facts`.

    Each key says what differs and how to fix it; each value is plain data.
    """

    def compare(everyone: list[list[str]]) -> None:
        for process, fact in np.argwhere(np.array(everyone) != everyone[0]):
            raise ValueError(f"Processes 0 and {process} have different {list(facts)[fact]}.")

    this_job().decide(
        compare, [xxhash.xxh64_hexdigest(json.dumps(f).encode()) for f in facts.values()]
    )
