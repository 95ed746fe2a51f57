"""Small messages between process 0 and the others, beside the devices' collectives.

Unlike a collective, it can be used from any thread, and it works while the devices are blocked.
Each message is a line of JSON.
"""

import collections
import contextlib
import itertools
import json
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

BYSTANDER_STATUS = 70
"""The exit status of a process that left because another failed."""
_LAST_WORDS_SECONDS = 0.3


class Channel:
    """Process 0 has a link to each other process, and they have one to it."""

    def __init__(self, rank: int, size: int, links: dict[int, socket.socket]) -> None:
        self.rank, self.size = rank, size
        self.handlers: dict[str, Callable[..., Any]] = {
            "abort": self.abort,
            "post": self._post,
            "ask": self._answer,
        }
        """What another process can call here. Each gets the caller's rank first."""
        self.last_words: Callable[[str, list[int]], None] | None = None
        """Records the cause and the processes to blame, when the job is aborted."""
        self.departed: set[int] = set()
        """Processes that have reached their end, whose links may close."""
        self._links = {peer: (link, threading.Lock()) for peer, link in links.items()}
        self._boxes: dict[str, queue.SimpleQueue[Any]] = collections.defaultdict(queue.SimpleQueue)
        self._boxes_lock, self._leaving = threading.Lock(), threading.Lock()
        self._questions = itertools.count()

    def start(self) -> None:
        """Begins to listen."""
        for peer, (link, _) in self._links.items():
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_background(self._read, peer, link)
        if self._links:  # or a data loader's workers would keep a dead process's links open
            descriptors = [link.fileno() for link, _ in self._links.values()]
            os.register_at_fork(after_in_child=lambda: _close_in_child(descriptors))

    def call(self, peer: int, name: str, *arguments: Any) -> None:
        """Runs a handler in `peer`, and does not wait."""
        if peer == self.rank:
            self.handlers[name](peer, *arguments)
            return
        link, lock = self._links[peer]
        with lock, contextlib.suppress(OSError):  # the link's reader reports its end
            link.sendall(json.dumps([name, *arguments]).encode() + b"\n")

    def call_all(self, name: str, *arguments: Any) -> None:
        """From process 0: runs a handler in every process, this one last."""
        for peer in [*self._links, self.rank]:
            self.call(peer, name, *arguments)

    def ask_all(self, name: str, *arguments: Any, seconds: float | None = None) -> dict[int, Any]:
        """From process 0: what a handler returns in each process that answers in time."""
        topic, answers = f"answer {next(self._questions)}", {}
        self.call_all("ask", topic, name, arguments)
        deadline = seconds and time.monotonic() + seconds
        for peer in range(self.size):
            with contextlib.suppress(queue.Empty):
                answers[peer] = self.receive(
                    peer, topic, deadline and max(deadline - time.monotonic(), 0)
                )
            self._boxes.pop(f"{peer} {topic}", None)
        return answers

    def receive(self, peer: int, topic: str, seconds: float | None = None) -> Any:
        """The next value that `peer` posted here under `topic`."""
        return self._box(peer, topic).get(timeout=seconds)

    def abort(
        self, source: int, cause: str, blamed: list[int], status: int = BYSTANDER_STATUS
    ) -> NoReturn:
        """Ends the job. A normal exit would wait for processes that wait in a collective."""
        self._leaving.acquire()  # the first cause is the one to show
        try:
            # The others' collectives fail when this process goes, so they must hear first.
            for peer in self._links:
                self.call(peer, "abort", cause, blamed)
            if self.last_words and (self.rank == 0 or blamed == [0]):
                writer = in_background(self.last_words, cause, blamed)
                writer.join(_LAST_WORDS_SECONDS)
            if status == BYSTANDER_STATUS:
                print(f"jaxdist: process {self.rank} is leaving: {cause}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            if self.rank == 0:  # JAX aborts the others, without a cause, once this one is gone
                time.sleep(0.05)
        finally:
            os._exit(status)

    def _box(self, peer: int, topic: str) -> queue.SimpleQueue[Any]:
        with self._boxes_lock:
            return self._boxes[f"{peer} {topic}"]

    def _post(self, source: int, topic: str, value: Any) -> None:
        self._box(source, topic).put(value)

    def _answer(self, source: int, topic: str, name: str, arguments: list[Any]) -> None:
        self.call(source, "post", topic, self.handlers[name](source, *arguments))

    def _read(self, peer: int, link: socket.socket) -> None:
        with contextlib.suppress(OSError):
            for line in link.makefile("rb"):
                if line.endswith(b"\n"):
                    name, *arguments = json.loads(line)
                    self.handlers[name](peer, *arguments)
        if peer not in self.departed:
            self.abort(peer, f"process {peer} was killed, or its host went down.", [peer])


def in_background(function: Callable[..., Any], *arguments: Any) -> threading.Thread:
    """Runs `function` in a thread that does not keep the process alive."""
    thread = threading.Thread(target=function, args=arguments, name="jaxdist", daemon=True)
    thread.start()
    return thread


def _close_in_child(descriptors: list[int]) -> None:
    """The numbers stay taken, so that the socket objects never close another file."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    for descriptor in descriptors:
        os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
