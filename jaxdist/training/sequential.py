"""A scan over layers that the trainer can cut into recomputed segments."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

from jaxdist.training.jaxprs import nested
from jaxdist.trees import PyTree, named_leaves

# Part of jit's cache key, so that a jitted model is traced again under another setting.
_segments = jax.make_user_context(None)
ROOT_OF_DEPTH = -1
"""The number of segments that needs the least memory."""
_SCOPE = "jaxdist_recompute"


@contextlib.contextmanager
def recomputing(segments: int | None) -> Iterator[None]:
    """While it lasts, `sequential` recomputes its activations in this many segments."""
    with _segments(segments):
        yield


def sequential(
    block: Callable[..., PyTree],
    layers: PyTree,
    x: PyTree,
    *,
    key: jax.Array | None = None,
    mask: Any = None,
) -> PyTree:
    """Runs `x = block(layer, x)` for each layer.

    Under `TrainingParams(checkpoints=n)` the backward pass keeps only the inputs of `n` segments,
    and computes each segment again.

    Args:
        layers: the layers' parameters, stacked on a first axis for a `scan`, or as a list of equal
            trees, which is stacked only for recomputation.
        key: if given, each layer gets its own, as `block(layer, x, key=...)`.
        mask: if given, every layer gets it, as `block(layer, x, mask=mask)`.
    """

    def layer(x: PyTree, own: Any) -> tuple[PyTree, None]:
        given = {"key": own[1], "mask": mask}
        return block(own[0], x, **{name: v for name, v in given.items() if v is not None}), None

    if isinstance(layers, list):
        if not _segments.value:
            keys = [None] * len(layers) if key is None else jax.random.split(key, len(layers))
            for own in zip(layers, keys, strict=True):
                x = layer(x, own)[0]
            return x
        layers = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *layers)
    depths = {path: leaf.shape[:1] for path, leaf in named_leaves(layers)}
    if len(set(depths.values())) != 1 or () in depths.values():
        raise ValueError(f"jd.sequential needs one first axis for all of layers, but has {depths}.")
    (depth,) = next(iter(depths.values()))
    stacked = layers, None if key is None else jax.random.split(key, depth)

    def segment(x: PyTree, part: Any) -> tuple[PyTree, None]:
        return lax.scan(layer, x, part)

    if not _segments.value:
        return segment(x, stacked)[0]
    count = (
        math.isqrt(depth - 1) + 1
        if _segments.value == ROOT_OF_DEPTH
        else min(_segments.value, depth)
    )
    length, longer = divmod(depth, count)
    start = 0
    for number, size in ((longer, length + 1), (count - longer, length)):
        if number:
            with jax.named_scope(_SCOPE):
                parts = _cut(stacked, start, number, size)
                x = lax.scan(jax.checkpoint(segment, prevent_cse=False), x, parts)[0]
            start += number * size
    return x


def _cut(tree: PyTree, start: int, number: int, size: int) -> PyTree:
    end = start + number * size
    return jax.tree.map(lambda x: x[start:end].reshape(number, size, *x.shape[1:]), tree)


def recomputes(jaxpr: Any) -> bool:
    """Whether a traced program has a recomputed `sequential` in it."""
    return any(_SCOPE in str(e.source_info.name_stack) for e in nested(jaxpr.eqns))
