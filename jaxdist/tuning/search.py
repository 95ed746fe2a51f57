"""Searches for an optimizer with optuna. Every process runs the same trials."""

import logging
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxdist.cluster.job import require_same, this_job
from jaxdist.settings import Count, Natural, validate

logger = logging.getLogger("jaxdist")

_FIRST_SCALES = (1.0, 0.1, 10.0, 0.01, 100.0, 1e-3, 1e3)
_WIDEST_SCALE = 1e4


class Choice(NamedTuple):
    """What a search found: the optimizer, optuna's values, and whether the space was a user's."""

    optimizer: Any
    values: dict[str, Any]
    custom: bool


def search(
    start: Any,
    trial: Callable[[Any], float],
    space: Callable[[Any], Any] | None,
    n_trials: int,
    seed: int,
) -> Choice:
    """The optimizer for which `trial` gives the least. By default it is `start` at another rate."""
    if not callable(trial):
        raise ValueError(
            f"auto_tuning=True needs a trial, not {trial!r:.80}: pass a function that trains "
            "briefly with the optimizer that it is given, and returns the loss."
        )
    n_trials, seed = validate("n_trials", n_trials, Count), validate("seed", seed, Natural)
    try:
        import optuna
    except ImportError as error:
        raise ImportError("optimize_hyperparameters needs `pip install optuna`.") from error

    def at_another_rate(choice: Any) -> Any:
        return scaled(
            start, choice.suggest_float("scale", 1 / _WIDEST_SCALE, _WIDEST_SCALE, log=True)
        )

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=5))
    for scale in () if space else _FIRST_SCALES:
        study.enqueue_trial({"scale": scale})
    optimizers, failure = [], None
    for number in range(n_trials):
        choice = study.ask()
        optimizers.append((space or at_another_rate)(choice))
        require_same({"trials: give each the same space and seed": choice.params})
        try:
            score = float(trial(optimizers[-1]))
        except Exception as error:
            score, failure = math.nan, error
            logger.warning("Trial %d, with %s, failed: %r.", number, choice.params, error)
        scores = this_job().gather(score)
        # A failure ranks last. Left out, it would not steer the search away.
        score = statistics.fmean(scores) if all(map(math.isfinite, scores)) else math.inf
        study.tell(choice, score)
        logger.info("Trial %d, with %s, gave %g.", number, choice.params, score)
    if math.isinf(study.best_value):
        raise ValueError(f"All {n_trials} trials failed or were not finite.") from failure
    logger.info("Chose %s, as it gave the least: %g.", study.best_params, study.best_value)
    return Choice(optimizers[study.best_trial.number], study.best_params, space is not None)


def scaled(optimizer: Any, scale: float) -> optax.GradientTransformationExtraArgs:
    """`optimizer` with longer or shorter updates, and the same state."""

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        updates, state = optax.with_extra_args_support(optimizer).update(
            grads, state, params, **extra
        )
        return jax.tree.map(lambda x: x * scale, updates), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
