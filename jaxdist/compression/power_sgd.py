"""Low-rank compression by one step of power iteration."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.collectives.fusion import computed_once, split
from jaxdist.collectives.wire import Leaves, Wire
from jaxdist.compression.batching import Batches
from jaxdist.compression.compressor import KeepsRest, On, Shapes
from jaxdist.compression.noise import hashed
from jaxdist.trees import group_indices

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_FUSED_UP_TO_RANK = 4
_DEFAULT_SHRINK, _DEFAULT_MOST_RANK = 4, 32


@dataclasses.dataclass(frozen=True)
class PowerSGD(KeepsRest):
    """Sends `rank * (rows + columns)` numbers for each matrix (Vogels et al., arXiv 1905.13727).

    With `Q` from the step before: `P = orthonormalise(mean(M Q^T))`, then `Q = mean(P^T M)`, and
    the mean gradient is `P Q`. A kernel is folded around its last axis; layers stacked for `scan`
    each get their own factors.

    Args:
        rank: by default each matrix gets the rank, up to 32, at which it shrinks four times.
    """

    rank: int | None = None
    on: On | None = None
    linear: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank is not None:
            self._check_integer("rank", 1)

    def accepts(self, paths: Sequence[str], shapes: Shapes) -> list[bool]:
        depths = {_as_matrices(leaf.shape)[0] for leaf in shapes} - {1}

        def stacked_vectors(path: str, shape: tuple[int, ...]) -> bool:
            named = path.rpartition("/")[2] in ("bias", "scale")
            return named or (len(shape) == 2 and shape[0] in depths and shape[0] < shape[1])

        return [
            accepted and not stacked_vectors(path, leaf.shape)
            for accepted, path, leaf in zip(
                super().accepts(paths, shapes), paths, shapes, strict=True
            )
        ]

    def init(self, shapes: Shapes, key: jax.Array) -> Any:
        seed = jax.random.bits(key, dtype=jnp.uint32)
        layouts = [_as_matrices(leaf.shape) for leaf in shapes]
        return [_noise((depth, self._rank(m, n), n), seed) for depth, m, n in layouts]

    def _rank(self, rows: int, columns: int) -> int:
        tuned = min(rows * columns // (_DEFAULT_SHRINK * (rows + columns)), _DEFAULT_MOST_RANK)
        return min(self.rank or max(1, tuned), rows, columns)

    def reduce_keeping_rest(
        self, leaves: Leaves, state: Any, key: jax.Array, wire: Wire
    ) -> tuple[Leaves, Leaves, Any]:
        batches = Batches(leaves, [_as_matrices(leaf.shape)[1:] for leaf in leaves])
        matrices = batches.arrays
        ps = [
            _einsum("bmn,brn->bmr", m, q)
            for m, q in zip(matrices, batches.join(state), strict=True)
        ]
        ps = _on_alike(lambda p: jax.vmap(_orthonormalise)(p.swapaxes(1, 2)), wire.sum(ps))
        own = [_einsum("brm,bmn->brn", p, m) for p, m in zip(ps, matrices, strict=True)]
        qs = [total / wire.size for total in wire.sum(own)]
        # The noise keeps every direction within reach, and restarts a row that became zero.
        starts = _on_alike(lambda q: _unit_rows(q) + 1e-3 * _noise(q.shape[1:], jnp.uint32(0)), qs)
        return (
            batches.restore(list(map(_product, ps, qs))),
            batches.restore(
                [_rest(*factors, wire) for factors in zip(matrices, ps, own, strict=True)]
            ),
            batches.separate(starts),
        )


def _as_matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """A leaf as a stack of matrices: depth, rows and columns."""
    shape = tuple(length for length in shape if length != 1) or (1,)
    if len(shape) == 3:  # layers, unless it is a projection onto heads: (width, heads, head size)
        stacked = shape[0] <= max(shape[1:]) and min(shape[1:]) >= 16
    else:  # layers, unless the leading axes are a convolution's window
        stacked = len(shape) > 3 and len(set(shape[:-2])) > 1 and max(shape[:-2]) > 7
    depth = shape[0] if stacked else 1
    return depth, math.prod(shape[stacked:-1]), shape[-1]


def _on_alike(function: Callable[[jax.Array], jax.Array], stacks: Leaves) -> Leaves:
    """Calls `function` once for all the stacks of factors of each shape."""
    results: dict[int, jax.Array] = {}
    for group in group_indices(stacks, lambda x: x.shape[1:]):
        joined = function(jnp.concatenate([stacks[i] for i in group]))
        results.update(zip(group, split(joined, [len(stacks[i]) for i in group]), strict=True))
    return [results[i] for i in range(len(stacks))]


def _noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """Uniform in [-1, 1)."""
    signed = lax.bitcast_convert_type(hashed(math.prod(shape), seed), jnp.int32)
    return (signed.astype(jnp.float32) * 2.0**-31).reshape(shape)


def _unit_rows(x: jax.Array) -> jax.Array:
    """Each row over its largest magnitude, so that no square overflows or vanishes."""
    largest = jnp.abs(x).max(-1, keepdims=True)
    return x / jnp.where(largest > 0, largest, 1)


def _orthonormalise(rows: jax.Array) -> jax.Array:
    """Gram-Schmidt, twice over. A row that depends on the earlier ones becomes zero.

    Unlike QR it keeps zero columns exactly zero, so that unused embeddings do not drift.
    """
    rows = _unit_rows(rows)

    def add(index: jax.Array, basis: jax.Array) -> jax.Array:
        row = rows[index]
        for floor in (1e-10, 0.5):
            row = row - _einsum("r,rm->m", _einsum("rm,m->r", basis, row), basis)
            norm = jnp.linalg.norm(row)
            row = row / jnp.where(norm > floor, norm, jnp.inf)
        return basis.at[index].set(row)

    return lax.fori_loop(0, len(rows), add, jnp.zeros_like(rows))


def _product(p: jax.Array, q: jax.Array) -> jax.Array:
    """`P Q`. As a sum of outer products it fuses into its consumers and needs no buffer."""
    if p.shape[1] > _FUSED_UP_TO_RANK:
        return _einsum("brm,brn->bmn", p, q)
    return functools.reduce(
        jnp.add, (p[:, r, :, None] * q[:, r, None, :] for r in range(p.shape[1]))
    )


def _rest(m: jax.Array, p: jax.Array, q: jax.Array, wire: Wire) -> jax.Array:
    """`M - P Q`. A product that needs a buffer is subtracted at once, which frees it and `M`."""
    if p.shape[1] > _FUSED_UP_TO_RANK:
        return computed_once(lambda: m - _product(p, q), wire.axes.names)
    return m - _product(p, q)
