"""Feeds a `SavePolicy` with measurements, so that all processes want to save at the same step."""

import contextlib
import json
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxdist.checkpoint.files import replace_file
from jaxdist.checkpoint.policy import SavePolicy, mean_time_to_failure
from jaxdist.cluster.job import this_job
from jaxdist.cluster.preemption import Preempted, on_sigterm

PREEMPTION = "preemption"


class Triggers:
    """Process 0's clock and any process's SIGTERM become news for all."""

    def __init__(self, policy: SavePolicy, clock: Callable[[], float], topic: str) -> None:
        self.policy, self._clock, self._topic = policy, clock, topic
        self.save_cost = 0.0
        """How long the last save held up its caller."""
        self.signalled = False
        self._last_step: int | None = None
        self._last_time = clock()
        self._reason: str | None = None
        self._announced: set[str] = set()
        self._uptime: _Uptime | None = None

    @contextlib.contextmanager
    def listening(self, folder: Path) -> Iterator[None]:
        """Catches SIGTERM, and for adaptive saves counts the failures of the jobs in `folder`."""
        job = this_job()
        self._topic = job.decide(lambda _: secrets.token_hex(8))  # earlier news is void
        self.signalled, self._reason, self._announced = False, None, set()
        self._last_time = self._clock()
        with contextlib.ExitStack() as stack:
            stack.enter_context(on_sigterm(lambda: setattr(self, "signalled", True)))
            if self.policy.adaptive_saves and job.rank == 0:
                self._uptime = _Uptime(folder / "uptime.json", self._clock)
                stack.enter_context(self._uptime.running())
            yield

    def reason(self, step: int, unstable: bool) -> str | None:
        """Why to save at `step`. Every process asks once a step, and gets the same answer."""
        job = this_job()
        wish = PREEMPTION if self.signalled else None
        if job.rank == 0 and step and not wish:
            uptime = self._uptime.totals() if self._uptime else (0.0, 0)
            elapsed = self._clock() - self._last_time
            wish = self.policy.due_by_clock(
                elapsed, self.save_cost, mean_time_to_failure(*uptime), unstable
            )
        if wish and wish not in self._announced and (wish == PREEMPTION or not self._announced):
            self._announced.add(wish)
            job.news.announce(self._topic, wish)
        for news in job.news.poll(self._topic):
            self._reason = PREEMPTION if self._reason == PREEMPTION else news
        if self._last_step is None:
            self._last_step = max(step - 1, 0)
        if not self._reason and self.policy.due_at_step(step, self._last_step):
            self._reason = "interval"
        return self._reason

    def saving(self, step: int) -> str | None:
        """As `saved`, with any process's signal as the reason, asked for or not. All call it."""
        if any(this_job().gather(self.signalled)):
            self._reason = PREEMPTION
        return self.saved(step)

    def saved(self, step: int) -> str | None:
        """Notes that `step` is in a checkpoint, and returns the reason that there was for it."""
        reason, self._reason = self._reason, None
        self._last_step, self._last_time = step, self._clock()
        self._announced -= {reason}
        if reason == PREEMPTION:
            self.signalled = False
        return reason

    def record_uptime(self) -> None:
        """Keeps the time run so far, in case the job is killed."""
        if self._uptime:
            self._uptime.write(running=True)


class _Uptime:
    """A job that finds `running` set knows that the one before it failed."""

    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self._path, self._clock, self._began = path, clock, clock()
        self._seconds, self._failures = 0.0, 0
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            old = json.loads(path.read_bytes())
            self._seconds, self._failures = float(old["seconds"]), old["failures"] + old["running"]

    def totals(self) -> tuple[float, int]:
        return self._seconds + self._clock() - self._began, self._failures

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.write(running=True)
        try:
            yield
        except (Preempted, KeyboardInterrupt):
            self.write(running=False)
            raise
        self.write(running=False)

    def write(self, *, running: bool) -> None:
        seconds, failures = self.totals()
        content = {"seconds": seconds, "failures": failures, "running": running}
        replace_file(self._path, json.dumps(content).encode())
