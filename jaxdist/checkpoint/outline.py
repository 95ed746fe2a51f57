"""A pytree as named leaves and a JSON outline of its containers. Reading one runs no code."""

import ast
import collections
import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxdist.collectives.per_device import is_per_device
from jaxdist.trees import PyTree, path_name

_AS_TEXT = "?"  # marks a key that is not a Python literal
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict}


class Entry(NamedTuple):
    """A leaf of a tree."""

    leaf: Any
    per_device: bool
    """It has a row for each device, which its name does not show."""

    @property
    def devices(self) -> list[int] | None:
        """For such a leaf, the shape of its mesh."""
        if not self.per_device:
            return None
        mesh = getattr(getattr(self.leaf, "sharding", None), "mesh", None)
        return list(mesh.axis_sizes if mesh else self.leaf.shape[:1])


def entries(tree: PyTree) -> dict[str, Entry]:
    """The leaves in flattening order, by their `/`-joined paths."""
    found: dict[str, Entry] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_per_device):
        marked = is_per_device(node)
        for rest, leaf in jax.tree.leaves_with_path(node.value if marked else node):
            name = path_name((*path, *rest))
            while name in found:  # {"a/b": x} and {"a": {"b": y}}
                name += "#"
            found[name] = Entry(leaf, marked and node.stacked)
    return found


def outline(tree: PyTree, names: Iterator[str]) -> Any:
    """`tree`'s containers, with the next of `names` for each leaf."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None if tree is None else next(names)
    paths = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    children = [outline(child, names) for _, child in paths]
    kind = type(tree)
    if kind in _SEQUENCES.values():
        return {"kind": kind.__name__, "children": children}
    keys = [getattr(path[0], "key", path_name(path)) for path, _ in paths]
    if kind in _MAPPINGS.values():  # JAX sorts a dict's keys
        by_key = dict(zip(keys, children, strict=True))
        keys, children = list(tree), [by_key[key] for key in tree]
    name = kind.__name__ if kind in _MAPPINGS.values() else f"{kind.__module__}:{kind.__name__}"
    return {"kind": name, "children": children, "keys": [_key_text(key) for key in keys]}


def filled(node: Any, values: Mapping[str, Any], *, exactly: bool = True) -> PyTree:
    """The tree of an outline.

    A named tuple keeps its class if that is imported. Any other class becomes a dict. A key of
    another class is an error, or unless `exactly` becomes text.
    """
    if not isinstance(node, dict):
        return None if node is None else values[node]
    children = [filled(child, values, exactly=exactly) for child in node["children"]]
    if node["kind"] in _SEQUENCES:
        return _SEQUENCES[node["kind"]](children)
    for text in (key for key in node["keys"] if exactly and key.startswith(_AS_TEXT)):
        raise ValueError(f"The key {text[1:]} has a class that only code can make: pass like=.")
    keys = tuple(ast.literal_eval(key.removeprefix(_AS_TEXT)) for key in node["keys"])
    module, _, name = node["kind"].partition(":")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", 0) == keys:
        return tuple.__new__(kind, children)
    return _MAPPINGS.get(node["kind"], dict)(zip(keys, children, strict=True))


def child(node: Any, key: str) -> Any:
    """The outline of a container's entry."""
    return node["children"][node["keys"].index(repr(key))]


def names_in(node: Any) -> list[str]:
    """The leaves of an outline."""
    if not isinstance(node, dict):
        return [] if node is None else [node]
    return [name for part in node["children"] for name in names_in(part)]


def _key_text(key: Any) -> str:
    key = key.item() if hasattr(key, "dtype") else key
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(key)) == key:
            return repr(key)
    return _AS_TEXT + repr(str(key))
