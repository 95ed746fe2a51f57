"""What makes a run the same run."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import optax

from jaxdist.optim.probing import update_sizes
from jaxdist.trees import PyTree, named_leaves, shape_of

_COUNTS = (0, 1, 2, 10, 30, 100, 300, 1000, 3000, 10**4, 3 * 10**4, 10**5, 10**6)
# Sizes of (gradient, parameters): plain; where eps and weight decay show; where clipping does.
_REGIMES = ((1.0, 1.0), (1e-8, 1.0), (1e-2, 1e4), (1e4, 1.0), (1.0, 1.0))
# The user's own keys. Elsewhere a key that one side lacks is a setting of another version.
_COMPARED_IN_FULL = ("model", "tags", "identity", "training.scheduler_params")
_MORE_STEPS = 123  # for an optimizer that accumulates, and updates only now and then


def describe_tree(tree: PyTree) -> dict[str, str]:
    """Each leaf's dtype and shape."""
    return {path: f"{shape_of(x).dtype}{list(shape_of(x).shape)}" for path, x in named_leaves(tree)}


def probe(optimizer: optax.GradientTransformation, params: PyTree) -> dict[str, Any]:
    """What `optimizer` does early and late in a run, which a JAX upgrade does not change."""
    steps = [*_REGIMES, *[_REGIMES[0]] * _MORE_STEPS]
    sizes = np.asarray(update_sizes(optimizer, params, _COUNTS, [steps] * len(_COUNTS)), float)
    responses = np.column_stack([sizes[:, : len(_REGIMES)], sizes[:, len(_REGIMES) :].sum(1)])
    return {"responses": np.nan_to_num(responses, posinf=0).ravel().tolist()}


def differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """Each way in which two identities differ, in words. A fact that one lacks is not compared."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new and repr(old) != repr(new):  # NaN is not equal to itself
            yield f"{name} was {show_setting(old)} and is now {show_setting(new)}"
    elif "responses" in old and "responses" in new:
        if not np.allclose(old["responses"], new["responses"], rtol=1e-3, atol=1e-20):
            yield f"the {name} acts differently (its kind, rate, schedule or another setting)"
    elif old.get("type") != new.get("type"):
        yield f"{name} was {show_setting(old)} and is now {show_setting(new)}"
    else:
        every = name.startswith(_COMPARED_IN_FULL)
        for key in {**old, **new} if every else [key for key in old if key in new]:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))


def listed(changes: Iterable[str]) -> str:
    """The first few of `changes`, as part of a sentence."""
    changes = list(changes)
    return "; ".join(changes[:8]) + ("; and more" if changes[8:] else "")


def show_setting(value: Any) -> str:
    """A setting's plain data, as the call that makes it."""
    if isinstance(value, dict) and "type" in value:
        fields = (
            f"{k}={show_setting(v)}" for k, v in value.items() if k != "type" and v is not None
        )
        return f"{value['type']}({', '.join(fields)})"
    return f"{value!r:.80}"
