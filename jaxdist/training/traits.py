"""What a loss allows a tuner to change, found by tracing it."""

from typing import Any, NamedTuple

import jax
from jax import P

from jaxdist.mesh import AXES
from jaxdist.training.batches import Batch
from jaxdist.training.blueprint import Blueprint
from jaxdist.training.jaxprs import communicates, nested
from jaxdist.training.objective import Inputs
from jaxdist.training.run import Run
from jaxdist.training.sequential import ROOT_OF_DEPTH, recomputes, recomputing


class Traits(NamedTuple):
    """Facts about a loss."""

    has_collective: bool
    has_layers: bool
    """It calls `jd.sequential`."""
    splits_exactly: bool
    """Micro-batches leave its gradient as it is: it keeps no statistics over the batch."""
    scratch_bytes: int
    """What a CPU's convolutions take beside XLA's buffers: the largest one's patches."""


def traits_of(blueprint: Blueprint, run: Run, batch: Batch) -> Traits:
    """Nothing compiles."""

    def value(inputs: Inputs, batch: Batch) -> Any:
        with recomputing(ROOT_OF_DEPTH):
            return blueprint.objective.value(inputs._replace(key=jax.random.key(0)), batch)

    mapped = jax.shard_map(
        value, mesh=run.mesh, in_specs=(P(), P(AXES)), out_specs=P(), check_vma=False
    )
    jaxpr = jax.make_jaxpr(mapped)(run.inputs(), batch).jaxpr
    collective = communicates(jaxpr.eqns)
    convolutions = [e for e in nested(jaxpr.eqns) if e.primitive.name == "conv_general_dilated"]
    on_cpu = run.mesh.devices.flat[0].platform == "cpu"
    return Traits(
        collective,
        recomputes(jaxpr),
        not collective and run.state.model_state is None,
        max(map(_patch_bytes, convolutions), default=0) * on_cpu,
    )


def _patch_bytes(convolution: Any) -> int:
    result, kernel = convolution.outvars[0].aval, convolution.invars[1].aval
    features = result.shape[convolution.params["dimension_numbers"].out_spec[1]]
    return result.size * kernel.size // max(features, 1) ** 2 * result.dtype.itemsize
