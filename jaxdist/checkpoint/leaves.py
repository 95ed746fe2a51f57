"""One leaf of any type, as a description and an array that orbax can hold, and back."""

import ast
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Description = dict[str, Any]

_PLAIN = (bool, int, float, str)
_FROM_TEXT: dict[str, Any] = {"bytes": ast.literal_eval, "complex": complex}
_NATIVE = [np.dtype(code) for code in "?bhiqBHIQefdFD"] + [np.dtype(jnp.bfloat16)]


def take_apart(name: str, leaf: Any) -> tuple[Description, Any]:
    """What JSON says of `leaf`, and the array, if it has any entries."""
    if type(leaf) in _PLAIN:
        return {"kind": "python", "value": leaf}, None
    if type(leaf) in (bytes, complex):
        return {"kind": type(leaf).__name__, "value": repr(leaf)}, None
    described: Description
    if isinstance(leaf, jax.Array):
        if is_key(leaf):
            described = {"kind": "key", "impl": str(jax.random.key_impl(leaf))}
            leaf = jax.random.key_data(leaf)
        else:
            described = {"kind": "jax", "weak": leaf.weak_type}
    elif _is_plain_numpy(leaf):
        kind = "numpy" if isinstance(leaf, np.ndarray) else "numpy scalar"
        described, leaf = {"kind": kind, "fortran": bool(leaf.flags.fnc)}, np.asarray(leaf)
    else:
        raise ValueError(
            f"{name or 'The state'!r} is {leaf!r:.80}, which a checkpoint cannot hold without "
            "pickle: save arrays, numbers and text."
        )
    extended = leaf.dtype.type.__module__ == "ml_dtypes"
    dtype = leaf.dtype.name if extended else np.lib.format.dtype_to_descr(leaf.dtype)
    described |= {"shape": list(leaf.shape), "dtype": repr(dtype)}
    return described, leaf if leaf.size and leaf.dtype.itemsize else None


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is an array of typed random keys."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def dtype_of(described: Description) -> np.dtype:
    """The array's dtype."""
    return np.lib.format.descr_to_dtype(ast.literal_eval(described["dtype"]))


def storable(array: np.ndarray) -> np.ndarray:
    """A C-ordered array; as bytes along a further axis if orbax does not know its dtype."""
    return array if array.dtype in _NATIVE else array[..., None].view(np.uint8)


def put_together(described: Description, stored: Any) -> Any:
    """The inverse of `take_apart` and `storable`, but a JAX array may still be a NumPy one."""
    kind = described["kind"]
    if "value" in described:
        value = described["value"]
        return _FROM_TEXT[kind](value) if kind in _FROM_TEXT else value
    dtype = dtype_of(described)
    if stored is None:
        stored = np.zeros(described["shape"], dtype)
    elif stored.ndim > len(described["shape"]):
        stored = stored.view(dtype)[..., 0]
    if kind == "numpy scalar":
        return stored[()]
    return np.asfortranarray(stored) if described.get("fortran") else stored


def as_saved(described: Description, value: Any) -> Any:
    """A result of `put_together` with the type that the leaf had."""
    if described["kind"] == "key":
        return jax.random.wrap_key_data(value, impl=described["impl"])
    if described["kind"] != "jax" or isinstance(value, jax.Array):
        return value
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise ValueError(f"A JAX array was saved as {value.dtype}: turn on jax_enable_x64.")
    if described["weak"]:
        return jnp.full_like(value.dtype.type(0).item(), value, shape=value.shape)
    return jax.device_put(value)


def _is_plain_numpy(leaf: Any) -> bool:
    is_numpy = isinstance(leaf, np.ndarray | np.generic) and not np.ma.isMaskedArray(leaf)
    return is_numpy and not leaf.dtype.hasobject
