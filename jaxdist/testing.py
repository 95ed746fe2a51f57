"""Checks for compressors, ours and your own."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh

from jaxdist.collectives import per_device
from jaxdist.collectives.axes import Axes
from jaxdist.collectives.meter import Meter
from jaxdist.collectives.strategy import Strategy, resolve_strategy
from jaxdist.compression.compressor import Compressor, check_compressor_argument
from jaxdist.compression.reduction import Reduction, ReductionState
from jaxdist.mesh import make_mesh
from jaxdist.trees import PyTree

_STEPS = 3


class CompressorReport(NamedTuple):
    """What `check_compressor` measured at the first compressed step, on Gaussian gradients."""

    wire_bytes: int
    """What one node sends to the others; with one node, what one device sends."""
    relative_error: float
    """The norm of the mean's error, over the norm of the exact mean."""


def check_compressor(
    compressor: Compressor | None,
    shapes: Sequence[Sequence[int]],
    *,
    strategy: Strategy | None = None,
    mesh: Mesh | None = None,
    seed: int = 0,
) -> CompressorReport:
    """Runs `compressor` on leaves of `shapes` over this process's devices, and checks the law.

    Raises:
        AssertionError: the mean of what the devices sent is not the mean that came out, devices
            disagree, or finite gradients (zero ones too) gave a result that is not finite.
    """
    check_compressor_argument(compressor)
    mesh = mesh or make_mesh()
    names = mesh.axis_names
    sizes = [tuple(getattr(shape, "shape", shape)) for shape in shapes]
    reduction = Reduction(compressor, resolve_strategy(strategy), seed=seed)
    state = reduction.init([jax.ShapeDtypeStruct(shape, np.float32) for shape in sizes])
    state = state._replace(step=state.step + (compressor.exact_steps if compressor else 0))
    state = jax.tree.map(lambda x: np.broadcast_to(x, (mesh.size, *x.shape)), state)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(names), out_specs=P(names), check_vma=False)
    def step(grads: PyTree, state: ReductionState) -> PyTree:
        axes, own = Axes.of(names), per_device.PerDevice((grads, state), stacked=True)
        grads, state = own.get()
        reduced = reduction(grads, state, axes)
        return own.set((reduced.mean, reduced.state, jax.numpy.asarray(axes.meter.digits()))).value

    random, reports = np.random.default_rng(seed), []
    fresh = state
    for number, scale in enumerate([1.0] * _STEPS + [0.0, 1.0]):
        state = state if scale else fresh
        grads = [scale * random.standard_normal((mesh.size, *s), np.float32) for s in sizes]
        before = state.residual.value or [None] * len(sizes)
        means, state, digits = jax.device_get(step(grads, state))
        for copies in jax.tree.leaves((means, state.compressor)):
            _require(np.isfinite(copies).all(), f"step {number}: a result is not finite")
            _require((copies == copies[0]).all(), f"step {number}: devices disagree")
        after = state.residual.value or before
        for shape, grad, mean, old, new in zip(sizes, grads, means, before, after, strict=True):
            sent = grad if old is None else grad + old - new
            gap = np.abs(sent.mean(0) - mean[0]).max(initial=0)
            _require(
                gap <= 1e-4 * max(1, np.abs(sent).max(initial=0)),
                f"step {number}, leaf {shape}: the mean of `sent` is {gap:.3g} away from `means`",
            )
        if number == 0:
            exact = np.concatenate([grad.mean(0).ravel() for grad in grads])
            error = np.concatenate([mean[0].ravel() for mean in means]) - exact
            relative = float(np.linalg.norm(error) / (np.linalg.norm(exact) or 1))
            reports.append(CompressorReport(Meter.read(digits[0]).wire, relative))
    return reports[0]


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(f"The compressor breaks its contract at {message}.")
