"""What a loss can return besides its value."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """A loss with more to say.

    Args:
        loss: a scalar mean.
        weight: how many items the mean covers, such as valid tokens. By default, the examples.
        metrics: scalar means, averaged with the same weights.
        model_state: the new value of the trainer's `model_state`, averaged likewise.
    """

    loss: Any
    weight: Any = None
    metrics: Mapping[str, Any] | None = None
    model_state: Any = None
