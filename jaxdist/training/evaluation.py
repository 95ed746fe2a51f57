"""Evaluation: every example once, and never padding."""

import collections
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import P

from jaxdist.collectives.all_reduce import all_reduce
from jaxdist.mesh import AXES
from jaxdist.training.batches import Batch
from jaxdist.training.engine import Compiler
from jaxdist.training.objective import Inputs, Objective
from jaxdist.values import check_keys


class Evaluator:
    """Weighted means of a loss and its metrics over batches."""

    def __init__(self, objective: Objective, compiler: Compiler, best_metric: str) -> None:
        def sums(inputs: Inputs, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
            means, weight = objective.value(inputs, batch)
            if weight is None:
                weight = jnp.float32(len(jax.tree.leaves(batch.even)[0]))
            values = {"loss": means.loss, **means.metrics}
            check_keys("best_metric", [best_metric], values)
            weighted = {name: jnp.where(weight == 0, 0, x * weight) for name, x in values.items()}
            return all_reduce((weight, weighted), AXES, op="sum")

        self._sums = compiler.mapped(sums, (P(), P(AXES)), P())

    def __call__(self, inputs: Inputs, batches: Iterable[Batch]) -> dict[str, float]:
        weight, totals = 0.0, collections.defaultdict[str, float](float, loss=0.0)
        launched = (self._sums(inputs, batch) for batch in batches)
        # Each batch is read back once the next is on its way.
        for sums, _ in itertools.pairwise(itertools.chain(launched, [None])):
            weight += float(sums[0])  # type: ignore[index]
            for name, total in sums[1].items():  # type: ignore[index]
                totals[name] += float(total)
        if not weight:
            raise ValueError("The evaluation data is empty, or none of it has any weight.")
        return {name: total / weight for name, total in totals.items()}
