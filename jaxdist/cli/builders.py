"""The `model` and `optimizer` sections."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import optax
import pydantic

from jaxdist.cli.models import MLP, ConvNet, Transformer
from jaxdist.settings import Count, NonNegative, Number, Positive, validate
from jaxdist.values import check_keys

_MODELS: dict[str, Any] = {"mlp": MLP, "conv": ConvNet, "transformer": Transformer}
_OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop", "adagrad", "lamb")
_BELOW_ONE = Annotated[float, Number, pydantic.Field(ge=0, lt=1)]
_OPTIMIZER_KEYS = {
    **dict.fromkeys(("b1", "b2", "decay", "momentum"), _BELOW_ONE),
    **dict.fromkeys(
        ("eps", "eps_root", "weight_decay", "initial_scale", "initial_accumulator_value"),
        NonNegative,
    ),
    **dict.fromkeys(("nesterov", "centered", "eps_in_sqrt", "bias_correction"), bool),
}


def option_types(kind: Any) -> dict[str, Any]:
    """The options of a built-in model, each with what it accepts."""
    types: dict[Any, Any] = {int: Count, float: _BELOW_ONE, Sequence[int]: tuple[Count, ...]}
    return {f.name: types[f.type] for f in dataclasses.fields(kind) if f.type in types}


def model_options(section: dict[str, Any], mode: str) -> tuple[Any, dict[str, Any]]:
    """The model's class and its checked options."""
    options = dict(section)
    name = str(options.pop("name", "transformer" if mode == "causal_lm" else "mlp")).lower()
    check_keys("model", [name], _MODELS)
    if (name == "transformer") != (mode == "causal_lm"):
        raise ValueError(
            f"model.name={name!r} cannot be combined with training.mode={mode!r}: the transformer "
            "is for causal_lm, and the others for regression and classification."
        )
    kind = _MODELS[name]
    fields = option_types(kind)
    check_keys(f"key of model {name}", options, fields)
    return kind, {
        key: validate(f"model.{key}", value, fields[key]) for key, value in options.items()
    }


def build_model(kind: Any, options: dict[str, Any], mode: str, datasets: Sequence[Any]) -> Any:
    """The model, with as many outputs as the data needs unless its options say more."""
    if kind is Transformer:
        needed = max(int(rows.max()) + 1 for rows in datasets)
        options = {"vocab_size": max(256, needed)} | options
        model = kind(**options)
        if model.width % model.heads:
            raise ValueError(f"model.width={model.width} must divide by model.heads={model.heads}.")
        key, have = "vocab_size", model.vocab_size
    else:
        shapes = {data["x"].shape[1:] for data in datasets}
        if len(shapes) > 1 or (kind is ConvNet and len(min(shapes)) not in (2, 3)):
            wanted = (
                "one shape, (height, width) or (height, width, channels)"
                if kind is ConvNet
                else "one shape"
            )
            raise ValueError(
                f"The inputs have shapes {sorted(shapes)}, and the model needs {wanted}."
            )
        needed = max(_outputs(data["y"], mode) for data in datasets)
        model = kind(**{"outputs": needed} | options)
        key, have = "outputs", model.outputs
    if have < needed:
        raise ValueError(f"model.{key}={have}, but the data needs {needed}.")
    return model


def _outputs(targets: np.ndarray, mode: str) -> int:
    width = targets[0].size
    if mode == "regression" or width > 1:
        return width
    if targets.dtype.kind not in "iu":
        raise ValueError(f"Class numbers must be integers, and these are {targets.dtype}.")
    return max(2, int(targets.max()) + 1)


def build_optimizer(section: dict[str, Any]) -> tuple[Callable[[Any], Any], float]:
    """A factory for the optimizer, and its learning rate."""
    options = dict(section)
    name = str(options.pop("name", "adamw")).lower()
    check_keys("optimizer", [name], _OPTIMIZERS)
    make = getattr(optax, name)
    types = {
        key: kind
        for key, kind in _OPTIMIZER_KEYS.items()
        if key in inspect.signature(make).parameters
    }
    check_keys(f"key of optimizer {name}", options, ["lr", *types])
    rate = validate("optimizer.lr", options.pop("lr", 1e-3), Positive)
    checked = {
        key: validate(f"optimizer.{key}", value, types[key]) for key, value in options.items()
    }
    if checked.get("nesterov") and "momentum" in types and not checked.get("momentum"):
        raise ValueError(f"optimizer.nesterov does nothing for {name} without optimizer.momentum.")
    return functools.partial(make, **checked), rate
