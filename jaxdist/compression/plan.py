"""Which leaves a compressor shrinks, and to how many bytes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxdist.collectives.strategy import AllReduce
from jaxdist.collectives.wire import Wire
from jaxdist.compression.compressor import Compressor, check_compressor_argument
from jaxdist.compression.selective import Selective
from jaxdist.trees import PyTree, is_float, named_leaves, shape_of
from jaxdist.values import Value


class LeafPlan(NamedTuple):
    """How one leaf travels."""

    path: str
    shape: tuple[int, ...]
    method: str
    """The compressor's name, or `exact`."""
    bytes: int
    """Its payload at each step; where that varies, the most."""
    exact_bytes: int


class CompressionPlan(tuple[LeafPlan, ...], Value):
    """A `LeafPlan` for each leaf. It prints as a table."""

    @property
    def bytes(self) -> int:
        """The payload of all leaves."""
        return sum(leaf.bytes for leaf in self)

    @property
    def exact_bytes(self) -> int:
        """What exact training sends."""
        return sum(leaf.exact_bytes for leaf in self)

    @property
    def ratio(self) -> float:
        """`bytes / exact_bytes`."""
        return self.bytes / self.exact_bytes if self.exact_bytes else 1.0

    def to_dict(self) -> dict[str, Any]:
        return {"type": "CompressionPlan", "leaves": [leaf._asdict() for leaf in self]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(LeafPlan(**leaf | {"shape": tuple(leaf["shape"])}) for leaf in data["leaves"])

    def __repr__(self) -> str:
        rows = [("leaf", "shape", "method", "bytes", "exact")]
        rows += [
            (p.path, str(p.shape), p.method, f"{p.bytes:,}", f"{p.exact_bytes:,}") for p in self
        ]
        rows.append(("total", "", f"{self.ratio:.1%}", f"{self.bytes:,}", f"{self.exact_bytes:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "<<<>>", widths, strict=True)
            )
            for row in rows
        )


def compression_plan(params: PyTree, compressor: Compressor | None) -> CompressionPlan:
    """Lists each leaf's method and payload. `params` may hold arrays or only their shapes."""
    check_compressor_argument(compressor)
    paths = [path for path, _ in named_leaves(params)]
    shapes = [shape_of(leaf) for leaf in jax.tree.leaves(params)]
    accepted = compressor.accepts(paths, shapes) if compressor else [False] * len(paths)
    while isinstance(compressor, Selective):
        compressor = compressor.compressor
    measured: dict[tuple[int, ...], int] = {}
    plan = []
    for path, leaf, wanted in zip(paths, shapes, accepted, strict=True):
        exact = leaf.size * max(4, leaf.dtype.itemsize)
        method, size = "exact", exact
        if compressor and wanted and leaf.size and is_float(leaf):
            if leaf.shape not in measured:
                measured[leaf.shape] = _payload(compressor, leaf.shape)
            if measured[leaf.shape] < 4 * leaf.size:
                method, size = type(compressor).__name__, measured[leaf.shape]
        plan.append(LeafPlan(path, leaf.shape, method, size, exact))
    return CompressionPlan(plan)


@dataclasses.dataclass(frozen=True)
class _Question:
    """Hashes a compressor by its settings, which a user's own class need not do."""

    kind: type
    settings: str
    shape: tuple[int, ...]


_answers: dict[_Question, int] = {}


def _payload(compressor: Compressor, shape: tuple[int, ...]) -> int:
    """Traces the compressor on one leaf and reads the wire's count: none states its own cost."""
    question = _Question(type(compressor), compressor.to_json(), shape)
    if question in _answers and "opaque" not in question.settings:
        return _answers[question]
    leaf = jax.ShapeDtypeStruct((1, *shape), jnp.float32)

    def run(x: jax.Array) -> None:
        wire, key = Wire(AllReduce(), "plan"), jax.random.key(0)
        compressor.reduce([x], compressor.init([shape_of(x)], key), key, wire)
        _answers[question] = round(wire.axes.meter.payload + wire.axes.meter.branch_payload)

    jax.eval_shape(jax.vmap(run, axis_name="plan"), leaf)
    return _answers[question]
