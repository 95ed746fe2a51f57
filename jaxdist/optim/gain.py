"""Gives replicas that run their own optimizers the step size of exact training.

Adam and its kin take steps of a fixed size, whatever the gradient's. Exact training takes one such
step, on the mean gradient. The mean of N replicas' own steps is shorter, by up to sqrt(N) where
noise makes them disagree, as if the learning rate had been lowered. The gain undoes that: it is the
size of a replica's step over the size of the mean step, estimated from a few entries. For SGD,
whose mean step is the exact one, it is 1.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from jaxdist.optim.probing import follows_gradient, update_sizes
from jaxdist.trees import PyTree, every_nth, is_float, shape_of

_MOST_GAIN = 2.0  # all that four replicas need; more has not been measured
_SAMPLED_LEAVES, _SAMPLES_PER_LEAF = 4, 32


def rank_leaves(optimizer: optax.GradientTransformation, params: PyTree) -> list[int]:
    """The positions of the leaves to measure the gain on: the largest that are trained first."""
    leaves = list(map(shape_of, jax.tree.leaves(params)))
    trained = follows_gradient(optimizer, params)
    floats = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
    return sorted(floats, key=lambda i: (not trained[i], -leaves[i].size))


def gain_limit(
    optimizer: optax.GradientTransformation, params: PyTree, ranked: list[int]
) -> jax.Array:
    """The most gain for an optimizer: 1 unless its steps ignore the gradient's size."""
    # Gradients below any clipping threshold and above any eps; parameters too small to decay.
    runs = [[(size, 1e-6)] * 3 for size in (1e-4, 1e-3)]
    small, large = update_sizes(optimizer, params, (1, 1), runs, ranked[:_SAMPLED_LEAVES])
    return jnp.where(large.sum() < 1.5 * small.sum(), _MOST_GAIN, 1).astype(jnp.float32)


def sample(change: PyTree, ranked: list[int]) -> tuple[jax.Array, jax.Array]:
    """Some entries of a replica's step, and their squared norm: to be averaged over replicas."""
    leaves = jax.tree.leaves(change)
    picked = [
        every_nth(x, x.size // _SAMPLES_PER_LEAF)[0][:_SAMPLES_PER_LEAF]
        for x in (leaves[i] for i in ranked[:_SAMPLED_LEAVES])
    ]
    entries = jnp.concatenate([jnp.zeros(0, jnp.float32), *picked])
    return entries, jnp.square(entries).sum()


def gain(mean_samples: Sequence[tuple[jax.Array, jax.Array]], limit: jax.Array) -> jax.Array:
    """The gain that the replicas' mean `sample`s call for. One that has not moved has no say."""
    ratios = jnp.sqrt(jnp.stack([norm / jnp.square(x).sum() for x, norm in mean_samples]))
    known = jnp.isfinite(ratios)
    total = jnp.clip(ratios, 1, limit).sum(where=known)
    return jnp.where(known.any(), total / known.sum(), 1).astype(jnp.float32)
