"""What the host remembers of a run, besides its history: saved with every checkpoint."""

import dataclasses
import math
from typing import Any, Self

from jaxdist.optim.schedules import Plateau
from jaxdist.training.feed import Position
from jaxdist.tuning.plan import Plan


@dataclasses.dataclass(frozen=True)
class Best:
    """The best evaluation so far."""

    step: int | None = None
    value: float | None = None
    """`None` while there was none but NaN, which ranks last."""
    stale: int = 0
    """Evaluations since."""
    checkpoint: str | None = None
    """The name of the checkpoint that holds these weights."""

    def after(self, step: int, value: float, mode: str) -> "Best":
        """The best, once the evaluation at `step` gave `value`."""
        sign = 1 if mode == "min" else -1
        if not math.isnan(value) and (self.value is None or sign * value < sign * self.value):
            return Best(step, value)
        return Best(step) if self.step is None else dataclasses.replace(self, stale=self.stale + 1)


@dataclasses.dataclass
class Progress:
    """Where a run stands."""

    step: int = 0
    position: Position = dataclasses.field(default_factory=Position)
    length: int | None = None
    """The steps that the schedule spans."""
    evaluated: int | None = None
    """The step of the last evaluation."""
    evaluated_payload: int | None = None
    """The payload sent until then. While it is the same, so are the synchronised weights."""
    best: Best = dataclasses.field(default_factory=Best)
    patience: Best = dataclasses.field(default_factory=Best)
    """As `best`, without a run's closing evaluation, which a longer run would not have made."""
    plateau: Plateau = dataclasses.field(default_factory=Plateau)
    plan: Plan = dataclasses.field(default_factory=Plan)

    def forget(self, changes: list[str]) -> None:
        """Drops what `changes` of the run's identity have made meaningless."""

        def changed(*names: str) -> bool:
            return any(change.startswith(names) for change in changes)

        if changed("training.curriculum"):
            self.position = Position()
        if changed("data.training"):
            self.position = self.position._replace(offset=0)
        if changed("data.validation", "training.best_"):
            self.best, self.patience, self.plateau = Best(), Best(), Plateau(self.plateau.scale)
            self.evaluated = self.evaluated_payload = None

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        return dataclasses.asdict(self) | {"plan": self.plan.to_dict()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, through JSON."""
        nested: dict[str, Any] = {
            "position": Position(*fields["position"]),
            "best": Best(**fields["best"]),
            "patience": Best(**fields["patience"]),
            "plateau": Plateau(**fields["plateau"]),
            "plan": Plan.from_dict(fields["plan"]),
        }
        return cls(**fields | nested)
