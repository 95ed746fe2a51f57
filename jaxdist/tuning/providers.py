"""What an `AutoScaler` acts through."""

import abc
import math
import os
import time
from pathlib import Path

from jaxdist.checkpoint.files import replace_file
from jaxdist.cluster.launcher import REQUESTS, RESIZED_AT
from jaxdist.settings import Count, validate


class NodeProvider(abc.ABC):
    """A scheduler that can run this job at another size."""

    @abc.abstractmethod
    def nodes(self) -> int:
        """The job's size now."""

    @abc.abstractmethod
    def scale_to(self, nodes: int) -> None:
        """Has the job saved, by SIGTERM, and started again at this size."""

    @abc.abstractmethod
    def seconds_since_change(self) -> float:
        """Since the last `scale_to`, in this process or before a restart; infinite if none."""


class LocalProvider(NodeProvider):
    """The `jaxdist launch` that started this job. A node is one of its processes."""

    def __init__(self) -> None:
        if REQUESTS not in os.environ:
            raise ValueError(
                "LocalProvider needs its launcher: run `jaxdist launch -n N script.py`."
            )
        self._changed = float(os.environ.get(RESIZED_AT, -math.inf))

    def nodes(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def scale_to(self, nodes: int) -> None:
        replace_file(Path(os.environ[REQUESTS]), b"%d" % validate("nodes", nodes, Count))
        self._changed = time.time()

    def seconds_since_change(self) -> float:
        return time.time() - self._changed
