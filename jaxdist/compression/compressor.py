"""The compressor protocol."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax

from jaxdist.collectives.wire import Leaves, Wire
from jaxdist.values import Value

On = Literal["gradient", "update"]
Shapes = Sequence[jax.ShapeDtypeStruct]


class Compressor(Value, abc.ABC):
    """What is sent in place of a gradient. To write one, start from `Codec`.

    The law: the mean of `sent` over devices is `means`. The caller keeps `leaf - sent` as the
    residual and adds it to the next step's leaf. `jd.testing.check_compressor` checks it.
    """

    linear: ClassVar[bool] = False
    """Whether payloads can be summed on the way, so that a node needs no exact mean first."""
    default_on: ClassVar[On] = "gradient"
    on: On | None = None
    """Whether to reduce gradients, or each replica's own optimizer's updates."""
    gain: bool | None = None
    """On the update: whether to restore exact training's step size (see `jaxdist.optim.gain`).
    By default only a tuned recipe does: a compressor made with no arguments."""
    tuned_gain: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.on not in (None, "gradient", "update"):
            raise ValueError(f"{type(self).__name__}(on={self.on!r}): pass 'gradient' or 'update'.")
        if self.gain not in (None, True, False) or (self.gain and self.acts_on != "update"):
            raise ValueError(
                f"{type(self).__name__}(gain={self.gain!r}, on={self.acts_on!r}): gain is True or "
                "False, and needs on='update'."
            )

    @property
    def has_gain(self) -> bool:
        """`gain`, or this compressor's default."""
        return self.tuned_gain and self == type(self)() if self.gain is None else self.gain

    @property
    def acts_on(self) -> On:
        """`on`, or this compressor's default."""
        return self.on or self.default_on

    @property
    def exact_steps(self) -> int:
        """How many steps travel exactly before compression starts."""
        return 0

    def accepts(self, paths: Sequence[str], shapes: Shapes) -> list[bool]:
        """Which leaves to compress, provided that they shrink. By default all but vectors."""
        return [sum(length > 1 for length in leaf.shape) > 1 for leaf in shapes]

    def init(self, shapes: Shapes, key: jax.Array) -> Any:
        """The state for leaves of these shapes. It must stay equal on all devices."""
        return ()

    @abc.abstractmethod
    def reduce(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        """Returns `(means, sent, state)` for float32 `leaves`. All devices get the same `key`."""

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        """As `reduce`, with `leaves - sent` for `sent`. An override need never hold `sent`."""
        means, sent, state = self.reduce(leaves, state, key, wire)
        return means, [x - part for x, part in zip(leaves, sent, strict=True)], state


class KeepsRest(Compressor):
    """A compressor that writes `reduce_keeping_rest`, from which `reduce` follows."""

    def reduce(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        means, rest, state = self.reduce_keeping_rest(leaves, state, key, wire)
        return means, [x - part for x, part in zip(leaves, rest, strict=True)], state

    @abc.abstractmethod
    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]: ...


def check_compressor_argument(compressor: object, name: str = "compressor") -> None:
    """Refuses anything but a compressor or `None`."""
    if compressor is not None and not isinstance(compressor, Compressor):
        raise ValueError(f"{name}={compressor!r}: pass a compressor such as jd.PowerSGD(rank=4).")
