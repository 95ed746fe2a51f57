"""A compressor applied to fewer leaves, or from a later step."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from typing import Any

import jax

from jaxdist.collectives.wire import Leaves, Wire
from jaxdist.compression.compressor import Compressor, KeepsRest, On, Shapes


@dataclasses.dataclass(frozen=True)
class Selective(KeepsRest):
    """`compressor`, except where more should travel exactly.

    Args:
        exclude: shell patterns for `/`-joined paths, such as `"*embed*"`. Each must match a leaf.
        min_size: leaves with fewer entries travel exactly.
        start_step: this many steps travel exactly first.
    """

    compressor: Compressor
    exclude: Sequence[str] = ()
    min_size: int = 0
    start_step: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.compressor, Compressor):
            raise ValueError(
                f"Selective(compressor={self.compressor!r}): pass one such as jd.PowerSGD(rank=4)."
            )
        patterns = self.exclude if isinstance(self.exclude, list | tuple) else (self.exclude,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(
                f"Selective(exclude={self.exclude!r}): pass patterns such as '*embed*'."
            )
        self._set("exclude", tuple(patterns))
        self._check_integer("min_size", 0)
        self._check_integer("start_step", 0)

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return self.compressor.linear

    @property
    def on(self) -> On | None:  # type: ignore[override]
        return self.compressor.on

    @property
    def acts_on(self) -> On:
        return self.compressor.acts_on

    @property
    def has_gain(self) -> bool:
        return self.compressor.has_gain

    @property
    def exact_steps(self) -> int:
        return max(self.start_step, self.compressor.exact_steps)

    def accepts(self, paths: Sequence[str], shapes: Shapes) -> list[bool]:
        excluded = set()
        for pattern in self.exclude:
            matches = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
            if not matches:
                raise ValueError(
                    f"Selective(exclude=...): {pattern!r} matches no leaf. Patterns match whole "
                    f"paths, with their case, such as {', '.join(map(repr, paths[:5]))}."
                )
            excluded.update(matches)
        return [
            accepted and path not in excluded and leaf.size >= self.min_size
            for accepted, path, leaf in zip(
                self.compressor.accepts(paths, shapes), paths, shapes, strict=True
            )
        ]

    def init(self, shapes: Shapes, key: jax.Array) -> Any:
        return self.compressor.init(shapes, key)

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        return self.compressor.reduce_keeping_rest(leaves, state, key, wire)
