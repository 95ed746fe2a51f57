"""Joins small leaves, so that compile time follows the number of shapes and not of leaves."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.collectives.fusion import split
from jaxdist.collectives.wire import Leaves
from jaxdist.trees import group_indices, pad_to_multiple

_ALONE_SIZE = 1 << 16  # joining copies, which a large leaf does not repay


class Batches:
    """Cuts each leaf into items of a given shape, and stacks equal items on a first axis."""

    def __init__(self, leaves: Leaves, items: Sequence[tuple[int, ...]]) -> None:
        self._shapes = [leaf.shape for leaf in leaves]
        self._items = items
        self._counts = [
            -(-x.size // math.prod(item)) for x, item in zip(leaves, items, strict=True)
        ]
        self._groups = group_indices(
            range(len(leaves)), lambda i: i if leaves[i].size >= _ALONE_SIZE else items[i]
        )
        cut = [
            pad_to_multiple(leaf.ravel(), math.prod(item)).reshape(-1, *item)
            for leaf, item in zip(leaves, items, strict=True)
        ]
        self.arrays = self.join(cut)
        self.sizes = [sum(leaves[i].size for i in group) for group in self._groups]
        """Each array's entries without its padding."""

    def join(self, per_leaf: Leaves) -> Leaves:
        """Stacks arrays that have a row for each item of each leaf."""
        return [jnp.concatenate([per_leaf[i] for i in group]) for group in self._groups]

    def separate(self, arrays: Leaves) -> Leaves:
        """The inverse of `join`."""
        pieces: dict[int, jax.Array] = {}
        for group, array in zip(self._groups, arrays, strict=True):
            pieces.update(zip(group, split(array, [self._counts[i] for i in group]), strict=True))
        return [pieces[i] for i in range(len(pieces))]

    def in_leaf_order(self, arrays: Leaves) -> jax.Array:
        """One array with a row per leaf, where each leaf is a single item."""
        return jnp.concatenate(arrays)[np.argsort(np.concatenate(self._groups))]

    def restore(self, arrays: Leaves) -> Leaves:
        """Turns arrays like `self.arrays` back into leaves."""
        return [
            piece.ravel()[: math.prod(shape)].reshape(shape)
            for piece, shape in zip(self.separate(arrays), self._shapes, strict=True)
        ]
