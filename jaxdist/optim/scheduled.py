"""The trainer's optimizer: a user's, with clipping and a schedule around it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist.optim.schedules import Schedule
from jaxdist.optim.sync import is_optimizer, require_optimizer
from jaxdist.settings import NonNegative, validate
from jaxdist.trees import PyTree, widen


class Knobs(NamedTuple):
    """What the host changes between steps, without a recompile."""

    length: Any
    """The run's length in steps."""
    plateau_scale: Any
    gain: Any = None
    """Scales the updates of a replica that trains apart."""


class Observed(NamedTuple):
    """What the optimizer saw. All are floats, so that replicas' can be averaged."""

    grad_norm: jax.Array
    bad: jax.Array
    """For each leaf of the gradient: above 0 if its norm is not finite."""
    learning_rate: jax.Array | None


class ScheduledState(NamedTuple):
    """`count` is the updates applied, so a skipped step does not advance the schedule."""

    count: jax.Array  # type: ignore[assignment]
    inner: Any


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """A ready optimizer, whose updates the schedule scales, or a factory that is given the rate."""

    optimizer: Any
    learning_rate: Any
    schedule: Schedule
    grad_clip: float | None

    def __post_init__(self) -> None:
        rate, name = self.learning_rate, self.schedule.name
        if self._ready:
            absolute = [key for key in ("eta_min", "max_lr") if self.schedule.options.get(key)]
            for setting in [*absolute, *(["learning_rate"] if rate is not None else [])]:
                raise ValueError(
                    f"{setting} needs to set the optimizer's rate, and a ready optimizer hides it: "
                    "pass a factory, as in Trainer(loss, params, optax.adamw, learning_rate=1e-3)."
                )
            return
        if not callable(self.optimizer):
            require_optimizer(self.optimizer)
        if rate is None:
            if "max_lr" not in self.schedule.options:
                raise ValueError("The optimizer is a factory: pass learning_rate= as well.")
            rate = self.schedule.options["max_lr"]
        if not callable(rate):
            object.__setattr__(self, "learning_rate", validate("learning_rate", rate, NonNegative))
        elif name not in (None, "constant", "plateau"):
            raise ValueError(
                f"learning_rate is a schedule, and so is lr_scheduler={name!r}: drop one."
            )
        if not is_optimizer(self._at(self._base(0))):
            raise ValueError("The optimizer factory must return an optax optimizer for a rate.")

    @property
    def _ready(self) -> bool:
        return is_optimizer(self.optimizer)

    def _base(self, count: Any) -> Any:
        rate = 1.0 if self._ready else self.learning_rate
        return rate(count) if callable(rate) else rate

    def _at(self, rate: Any) -> Any:
        return self.optimizer if self._ready else self.optimizer(rate)

    def init(self, params: PyTree) -> ScheduledState:
        """The first state."""
        return ScheduledState(jnp.zeros((), jnp.int32), self._at(self._base(0)).init(params))

    def observe(
        self, grads: PyTree, state: ScheduledState, *, knobs: Knobs, **extra: Any
    ) -> Observed:
        """The gradient's norm, where it is not finite, and this step's rate."""
        squares = jnp.stack(
            [jnp.vdot(widen(g), widen(g), precision="highest") for g in jax.tree.leaves(grads)]
        )
        rate = None if self._ready else jnp.asarray(self._rate(state, knobs), jnp.float32)
        return Observed(jnp.sqrt(squares.sum()), (~jnp.isfinite(squares)).astype(jnp.float32), rate)

    def update(
        self,
        grads: PyTree,
        state: ScheduledState,
        params: PyTree,
        observed: Observed,
        *,
        knobs: Knobs,
        **extra: Any,
    ) -> tuple[PyTree, ScheduledState]:
        """Clips, and runs the optimizer at this step's rate."""
        if self.grad_clip:
            factor = self.grad_clip / jnp.maximum(observed.grad_norm, self.grad_clip)
            grads = jax.tree.map(lambda g: (g * factor).astype(g.dtype), grads)
        rate, inner = self._rate(state, knobs), state.inner
        if not self._ready:
            inner = self._with_injected(inner, rate, params)
        optimizer = optax.with_extra_args_support(self._at(rate))
        updates, inner = optimizer.update(grads, inner, params, **extra | {"grad": grads})
        if self._ready:
            updates = jax.tree.map(lambda update: update * rate, updates)
        if knobs.gain is not None:
            updates = jax.tree.map(lambda update: update * knobs.gain, updates)
        return updates, ScheduledState(state.count + 1, inner)

    def _rate(self, state: ScheduledState, knobs: Knobs) -> Any:
        rate = self.schedule.rate(self._base(state.count), state.count, knobs.length)
        return rate * knobs.plateau_scale if self.schedule.name == "plateau" else rate

    def _with_injected(self, inner: Any, rate: Any, params: PyTree) -> Any:
        """`optax.inject_hyperparams` reads the rate from its state, not from its argument."""

        def injected(node: Any) -> bool:
            return hasattr(node, "hyperparams")

        if not any(map(injected, jax.tree.leaves(inner, is_leaf=injected))):
            return inner
        return jax.tree.map(
            lambda old, new: old._replace(hyperparams=new.hyperparams) if injected(old) else old,
            inner,
            self._at(rate).init(params),
            is_leaf=injected,
        )

    def ready(self) -> Any:
        """The user's optimizer; a factory's at its rate."""
        return self._at(self.learning_rate)

    def unscheduled(self) -> optax.GradientTransformationExtraArgs:
        """The user's own part, which is what probes look at."""
        plain = dataclasses.replace(self, schedule=Schedule(None, {}, 0), grad_clip=None)
        update = functools.partial(plain.update, observed=None, knobs=Knobs(1.0, 1.0))  # type: ignore[arg-type]
        return optax.GradientTransformationExtraArgs(plain.init, update)
