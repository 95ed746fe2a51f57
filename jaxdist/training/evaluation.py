"""Evaluation: every example once, and never padding."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P

from jaxdist.cluster.job import this_job
from jaxdist.collectives.all_reduce import all_reduce
from jaxdist.mesh import AXES
from jaxdist.training.batches import Batch
from jaxdist.training.compiler import Compiler
from jaxdist.training.objective import Inputs, Objective
from jaxdist.values import check_keys


class Evaluator:
    """Weighted means of a loss and its metrics over batches."""

    def __init__(self, objective: Objective, compiler: Compiler, best_metric: str) -> None:
        def sums(objective: Objective, inputs: Inputs, batch: Batch) -> Any:
            means, weight = objective.value(inputs, batch)
            if weight is None:
                weight = jnp.float32(len(jax.tree.leaves(batch.even)[0]))
            values = {"loss": means.loss, **means.metrics}
            check_keys("best_metric", [best_metric], values)
            weighted = {name: jnp.where(weight == 0, 0, x * weight) for name, x in values.items()}
            return all_reduce((weight, weighted), AXES, op="sum")

        @functools.cache
        def program(micro_batches: int | None) -> Any:
            split = dataclasses.replace(
                objective, micro_batches=micro_batches or objective.micro_batches
            )
            return compiler.mapped(functools.partial(sums, split), (P(), P(AXES)), P())

        self._program = program

    def __call__(
        self, inputs: Inputs, batches: Iterable[Batch], micro_batches: int | None
    ) -> dict[str, float]:
        """`micro_batches` is a memory plan's, if there is one."""
        weight, totals = 0.0, collections.defaultdict[str, float](float, loss=0.0)
        pending: collections.deque[Any] = collections.deque()
        waiting = this_job().watchdog.waiting
        try:
            for batch in itertools.chain(batches, [None]):
                with waiting():
                    pending += (
                        [] if batch is None else [self._program(micro_batches)(inputs, batch)]
                    )
                    # Each batch is read back once the next is on its way.
                    while len(pending) > (batch is not None):
                        share, sums = pending.popleft()
                        weight += float(share)
                        for name, total in sums.items():
                            totals[name] += float(total)
        except ValueError:  # bad data; a collective that is left under way would hang the exit
            with waiting():
                jax.block_until_ready(list(pending))
            raise
        if not weight:
            raise ValueError("The evaluation data is empty, or none of it has any weight.")
        return {name: total / weight for name, total in totals.items()}
