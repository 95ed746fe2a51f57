"""News from one process, on which all act at the same step, at no cost while there is none."""

import collections
import threading
from typing import Any

from jaxdist.cluster.channel import Channel, in_background
from jaxdist.cluster.watchdog import Watchdog


class Announcements:
    """Each process polls a topic once a step, and processes may be some steps apart.

    On news, each stops at its next poll and says how many it has made. The news is then due at the
    poll after the highest count.
    """

    def __init__(self, channel: Channel, watchdog: Watchdog) -> None:
        self._channel, self._watchdog = channel, watchdog
        self._polls: collections.Counter[str] = collections.Counter()
        self._due: dict[tuple[str, int], list[Any]] = {}
        self._holds, self._released, self._in_turn = 0, threading.Condition(), threading.Lock()
        channel.handlers |= {
            "announce": lambda source, *news: in_background(self._schedule, *news),
            "hold": self._hold,
            "release": self._release,
        }

    def announce(self, topic: str, news: Any) -> None:
        """Hands plain data to a coming `poll` of every process."""
        if self._channel.size == 1:
            self._schedule(topic, news)
        else:
            self._channel.call(0, "announce", topic, news)

    def poll(self, topic: str) -> list[Any]:
        """The news that is due."""
        with self._released:
            if self._holds:
                with self._watchdog.waiting():
                    self._released.wait_for(lambda: not self._holds)
            self._polls[topic] += 1
            return self._due.pop((topic, self._polls[topic]), [])

    def _schedule(self, topic: str, news: Any) -> None:
        with self._in_turn:
            counts = self._channel.ask_all("hold", topic)
            self._channel.call_all("release", topic, max(counts.values()) + 1, news)

    def _hold(self, source: int, topic: str) -> int:
        with self._released:
            self._holds += 1
            return self._polls[topic]

    def _release(self, source: int, topic: str, due: int, news: Any) -> None:
        with self._released:
            self._due.setdefault((topic, due), []).append(news)
            self._holds -= 1
            self._released.notify_all()
