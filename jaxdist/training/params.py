"""What a run does."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic

from jaxdist.cluster.spec import ClusterSpec
from jaxdist.optim.schedules import Direction, ScheduleName, schedule_options
from jaxdist.settings import (
    AnyCase,
    Count,
    LocalFolder,
    Natural,
    Number,
    Positive,
    Settings,
    value_of,
)

Mode = Annotated[Literal["regression", "causal_lm", "classification"], AnyCase]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Settings):
    """A part of a curriculum: `data` feeds the steps up to `until_step`, that one included.

    `data` is anything that `fit` takes, or the name of an entry of the mapping that it is given.
    """

    data: Any
    until_step: Count | None = None

    def to_dict(self) -> dict[str, Any]:
        data = self.data if isinstance(self.data, str) else {"opaque": "data set"}
        return {"type": "Stage", "data": data, "until_step": self.until_step}


def _stage(value: Any) -> Stage:
    if isinstance(value, dict) and "data" in value:
        return Stage(**value)
    if not isinstance(value, Stage):
        raise ValueError("each stage is jd.Stage(data=..., until_step=...)")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingParams(Settings):
    """The length, data order, schedule and saves of a run. See `docs/configuration.md`."""

    epochs: Count = 10
    max_steps: Count | None = None
    batch_size: Count | None = None
    mode: Mode = "regression"
    grad_clip: Positive | None = None
    lr_scheduler: ScheduleName | None = None
    scheduler_params: dict[str, Any] | None = None
    warmup_steps: Natural = 0
    gradient_accumulation: Count | None = None
    checkpoints: Count | None = None
    mixed_precision: Annotated[Literal["bf16", "fp16"], AnyCase] | None = None
    save_interval: Count = 1
    save_steps: Count | None = None
    save_seconds: Positive | None = None
    adaptive_saves: bool = False
    output_dir: LocalFolder | None = None
    max_checkpoints: Natural = 5
    eval_interval: Natural = 0
    patience: Natural = 0
    best_metric: str = "loss"
    best_mode: Direction = "min"
    ema_decay: Annotated[float, Number, pydantic.Field(ge=0, lt=1)] | None = None
    seed: Annotated[Natural, pydantic.Field(lt=2**32)] = 42
    shuffle: bool = True
    curriculum: tuple[Annotated[Stage, pydantic.PlainValidator(_stage)], ...] | None = None
    profile_interval: Natural = 0
    deterministic: bool = False
    distributed: Annotated[ClusterSpec | None, value_of(ClusterSpec, None)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("scheduler_params", schedule_options(self.lr_scheduler, self.scheduler_params))
        ends = [stage.until_step for stage in self.curriculum or ()]
        steps = [end for end in ends if end is not None]
        if None in ends[:-1] or steps != sorted(set(steps)):
            raise ValueError(
                f"curriculum has until_step {ends}: they must increase, and only the last stage "
                "may leave it out."
            )
