"""Counts the bytes of a program while it is being traced."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

# A count leaves the program as two int32 digits of this base: one would overflow at 2 GB.
_BASE = 2**20
_collected: contextvars.ContextVar[list["Meter"]] = contextvars.ContextVar("meters")


class Bytes(NamedTuple):
    """What one step, or one reduction, sends."""

    payload: int
    """The encoded gradient, without padding, flags or metrics."""
    wire: int
    """All that one node sends to the others; with one node, all that one device sends."""


class Meter:
    """A running count. It is static unless the program chooses between branches as it runs."""

    def __init__(self) -> None:
        self.payload = 0.0
        self.wire = 0.0
        self.branch_payload = 0.0
        """The most that branches can add to `payload`."""
        self._chosen: Any = 0
        self.variants: list[list[Any]] = [[]]
        """The collectives, for each way through the branches."""
        self.collect()

    def collect(self) -> None:
        """Makes it one of the meters of the program that is being traced."""
        _collected.get([]).append(self)

    def record(self, operation: Any) -> None:
        """Counts a collective."""
        self.wire += operation.wire_bytes()
        for variant in self.variants:
            variant.append(operation)

    def digits(self) -> jax.Array:
        """The count so far as a small array that a program can return; `read` decodes it."""
        fixed = [divmod(round(count), _BASE) for count in (self.payload, self.wire)]
        return np.array(fixed, np.int32) + self._chosen

    @staticmethod
    def read(digits: Any) -> Bytes:
        """The counts that `digits` holds."""
        return Bytes(*(high * _BASE + low for high, low in np.asarray(digits).tolist()))

    def switch(self, index: jax.Array, branches: Sequence[Callable[[], Any]]) -> Any:
        """`lax.switch` that counts only the branch that runs. All devices must take the same."""
        payload, wire, most, chosen = self.payload, self.wire, self.branch_payload, self._chosen
        payloads, before, taken = [], self.variants, []

        def counted(branch: Callable[[], Any]) -> Callable[[], Any]:
            def run() -> Any:
                self.payload, self.wire, self.branch_payload, self._chosen = 0.0, 0.0, 0.0, 0
                self.variants = [[]]
                result = branch()
                taken.extend(self.variants)
                payloads.append(self.payload + self.branch_payload)
                return result, self.digits()

            return run

        result, digits = lax.switch(index, [counted(branch) for branch in branches])
        self.payload, self.wire, self._chosen = payload, wire, chosen + digits
        self.branch_payload = most + max(payloads)
        self.variants = [first + then for first in before for then in taken]
        return result


@contextlib.contextmanager
def collecting() -> Iterator[list[Meter]]:
    """Gives the meters that are made while it lasts."""
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)
