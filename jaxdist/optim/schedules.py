"""The named learning-rate schedules. They equal PyTorch's, stepped once per optimizer step."""

import dataclasses
import math
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import pydantic

from jaxdist.settings import AnyCase, Count, Fraction, Natural, NonNegative, Positive, validate
from jaxdist.values import check_keys

ScheduleName = Annotated[
    Literal["constant", "linear", "cosine", "step", "exponential", "one_cycle", "plateau"], AnyCase
]
Direction = Annotated[Literal["min", "max"], AnyCase]
_Inside = Annotated[Fraction, pydantic.Field(lt=1)]

_OPTIONS: dict[str | None, dict[str, Any]] = {
    "cosine": {"t_max": Count, "eta_min": NonNegative},
    "step": {"step_size": Count, "gamma": Positive},
    "exponential": {"gamma": Positive},
    "one_cycle": {
        "max_lr": Positive,
        "pct_start": _Inside,
        "anneal_strategy": Annotated[Literal["cos", "linear"], AnyCase],
        "div_factor": Positive,
        "final_div_factor": Positive,
    },
    "plateau": {
        "mode": Direction,
        "factor": _Inside,
        "patience": Natural,
        "threshold": NonNegative,
    },
}
_REQUIRED: dict[str | None, str] = {"step": "step_size", "exponential": "gamma"}


def schedule_options(name: str | None, options: dict[str, Any] | None) -> dict[str, Any] | None:
    """`scheduler_params`, checked against what the schedule `name` takes."""
    known = _OPTIONS.get(name, {})
    given = {key.lower(): value for key, value in (options or {}).items()}
    if given and not known:
        raise ValueError(f"scheduler_params={options}, but lr_scheduler={name!r} takes none.")
    check_keys(f"key in scheduler_params for {name}", given, known)
    if name in _REQUIRED and _REQUIRED[name] not in given:
        raise ValueError(f"lr_scheduler={name!r} needs {_REQUIRED[name]!r} in scheduler_params.")
    return {k: validate(f"scheduler_params[{k!r}]", v, known[k]) for k, v in given.items()} or None


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then the named schedule over the steps that remain."""

    name: str | None
    options: dict[str, Any]
    warmup_steps: int

    @property
    def needs_length(self) -> bool:
        """Whether the rate depends on how long the run is."""
        return self.name in ("linear", "one_cycle") or (
            self.name == "cosine" and "t_max" not in self.options
        )

    def rate(self, base: Any, count: jax.Array, length: jax.Array) -> Any:
        """The rate after `count` updates of a run of `length`, from the rate `base`."""
        step = jnp.maximum(count - self.warmup_steps, 0)
        rate = self._after_warmup(base, step, jnp.maximum(length - self.warmup_steps, 1))
        return rate * jnp.minimum((count + 1) / self.warmup_steps, 1) if self.warmup_steps else rate

    def _after_warmup(self, base: Any, step: jax.Array, length: jax.Array) -> Any:
        option = self.options.get
        match self.name:
            case "linear":
                return base * jnp.maximum(length - step, 0) / length
            case "cosine":
                done = (
                    step / self.options["t_max"]
                    if "t_max" in self.options
                    else jnp.minimum(step / length, 1)
                )
                return _cosine(base, option("eta_min", 0.0), done)
            case "step" | "exponential":
                decays = step // option("step_size", 1)
                return base * jnp.exp(decays * math.log(option("gamma", 0.1)))
            case "one_cycle":
                peak = option("max_lr", base)
                first = peak / option("div_factor", 25.0)
                last = first / option("final_div_factor", 1e4)
                anneal = _cosine if option("anneal_strategy", "cos") == "cos" else _linear
                turn = option("pct_start", 0.3) * length - 1
                rising = anneal(first, peak, step / jnp.maximum(turn, 1e-6))
                falling = anneal(peak, last, jnp.minimum((step - turn) / (length - 1 - turn), 1))
                return jnp.where(step <= turn, rising, falling)
        return base


def _cosine(start: Any, end: Any, done: jax.Array) -> jax.Array:
    # (1 + cos x) / 2, in a form that keeps its precision near the end.
    return end + (start - end) * jnp.sin(jnp.pi / 2 * (1 - done)) ** 2


def _linear(start: Any, end: Any, done: jax.Array) -> jax.Array:
    return start * (1 - done) + end * done


@dataclasses.dataclass(frozen=True)
class Plateau:
    """The state of `plateau`, which lives on the host because evaluations drive it."""

    scale: float = 1.0
    best: float | None = None
    stale: int = 0

    def after(self, value: float, options: dict[str, Any], base: float | None) -> "Plateau":
        """The state after an evaluation gave `value`. `base` is the rate, if it is known."""
        sign = 1 if options["mode"] == "min" else -1
        threshold = 1 - sign * options.get("threshold", 1e-4)
        if sign * value < (math.inf if self.best is None else sign * self.best * threshold):
            return Plateau(self.scale, value, 0)
        if self.stale < options.get("patience", 10):
            return Plateau(self.scale, self.best, self.stale + 1)
        lower = self.scale * options.get("factor", 0.1)
        negligible = base is not None and base * (self.scale - lower) <= 1e-8
        return Plateau(self.scale if negligible else lower, self.best, 0)
