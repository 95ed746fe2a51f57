"""The `GradientTrainer`'s two programs, and the checks on what goes into them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.sharding import NamedSharding

from jaxdist.checkpoint.identity import describe_tree
from jaxdist.collectives import per_device
from jaxdist.collectives.axes import Axes
from jaxdist.compression.reduction import Reduction
from jaxdist.mesh import AXES
from jaxdist.training.compiler import Compiler
from jaxdist.training.engine import optimizer_specs
from jaxdist.training.info import Info, Reading
from jaxdist.training.weights import check_params, separate
from jaxdist.trees import PyTree, cast_like, named_leaves, path_name, shape_of, widen


class GradientState(NamedTuple):
    """What a `GradientTrainer` carries. `record` holds its totals and its tuned plan."""

    optimizer: Any
    reduction: Any
    record: Any = None


class Kept(NamedTuple):
    """A mean as `total / divisor`. Dividing in the update spares a pass over it."""

    total: PyTree
    divisor: jax.Array

    def mean(self) -> PyTree:
        """In the gradient's dtypes."""
        return jax.tree.map(lambda x: (x / self.divisor).astype(x.dtype), self.total)


@dataclasses.dataclass(frozen=True)
class Model:
    """The shapes of the floating-point leaves, which are the ones that are trained."""

    like: PyTree
    shapes: dict[str, jax.ShapeDtypeStruct]

    @classmethod
    def of(cls, params: PyTree) -> Self:
        """Keeps no reference to the arrays."""
        trained = separate(params, floats_only=True)[0]
        check_params(params, trained)
        like = jax.tree.map(shape_of, trained)
        return cls(like, dict(named_leaves(like)))

    def described(self) -> dict[str, str]:
        """As plain data."""
        return describe_tree(self.like)

    def pick(
        self, tree: PyTree, what: str, *, rows: Sequence[int] = (), others_allowed: bool = False
    ) -> PyTree:
        """The model's leaves of `tree`, in its structure. With `rows`, each has a first axis."""
        leaves = jax.tree.leaves(tree)
        if not _alike(tree, self.like):
            found = {
                k: x
                for k, x in named_leaves(tree)
                if getattr(x, "dtype", None) != jax.dtypes.float0
            }
            for name in (name for name in self.shapes if name not in found):
                raise ValueError(f"{name!r} is registered and has a gradient, but {what} lacks it.")
            for name in (
                () if others_allowed else (name for name in found if name not in self.shapes)
            ):
                raise ValueError(f"{what} has {name!r}, which is no registered parameter.")
            leaves = [found[name] for name in self.shapes]
        for (name, like), leaf in zip(self.shapes.items(), leaves, strict=True):
            wanted = [(count, *like.shape) for count in rows] or [like.shape]
            floating = jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating)
            if np.shape(leaf) not in wanted or not (floating if rows else dtype == like.dtype):
                raise ValueError(
                    f"{name or what!r} is {dtype}{list(np.shape(leaf))} in {what}, and must be "
                    f"{like.dtype}{list(wanted[0])}{': a row for each device' if rows else ''}."
                )
        return jax.tree.unflatten(jax.tree.structure(self.like), leaves)

    def put(self, params: PyTree, updated: PyTree) -> PyTree:
        """`params` with the model's leaves replaced."""
        if _alike(params, updated):
            return updated
        new = dict(named_leaves(updated))
        return jax.tree.map_with_path(lambda path, x: new.get(path_name(path), x), params)


class GradientPrograms:
    """Only the trainer's own state is donated, and that is copied on its way in and out."""

    def __init__(
        self, model: Model, optimizer: Any, reduction: Reduction, compiler: Compiler, shard: bool
    ) -> None:
        self.model, self._optimizer, self._reduction = model, optimizer, reduction
        self._mesh, self._compiler = compiler.mesh, compiler
        shapes = jax.eval_shape(self._first_state, model.like)
        specs = per_device.partition_specs(shapes, AXES)
        if shard:
            specs = specs._replace(optimizer=optimizer_specs(shapes.optimizer, self._mesh))
        self._specs = specs
        self._rows, self._whole = (NamedSharding(self._mesh, spec) for spec in (P(AXES), P()))
        self._init = compiler.jit(self._first_state, specs)
        self.mean = compiler.jit(Kept.mean, P())
        self.copy = compiler.jit(lambda state: jax.tree.map(jnp.copy, state), specs)
        self._reduce = compiler.program(
            self._reduced, (P(), specs.reduction, P()), (2,), is_step=True
        )
        self._apply = compiler.program(self._applied, (P(), specs.optimizer), (1,))

    def init(self, params: PyTree) -> GradientState:
        """The first state."""
        return self._init(self._replicated(self.model.pick(params, "params", others_allowed=True)))

    def adopt(self, given: Any, own: GradientState) -> GradientState:
        """A copy of a state that a caller sets, laid out as `own`."""
        if not isinstance(given, GradientState) or given.record is None:
            raise ValueError(f"state must come from a GradientTrainer's state, not {given!r:.80}.")
        given = given._replace(record=None)
        old, new = describe_tree(given), describe_tree(own)
        for name in sorted(name for name, _ in old.items() ^ new.items()):
            raise ValueError(
                f"The state's {name!r} is {old.get(name)}, and this trainer's {new.get(name)}. For "
                "other devices, load it with like=trainer.state."
            )
        pairs = zip(jax.tree.leaves(given), jax.tree.leaves(own), strict=True)
        placed = [_placed(x, like.sharding) for x, like in pairs]
        return self.copy(jax.tree.unflatten(jax.tree.structure(own), placed))

    def place(self, gradients: PyTree, weights: Any) -> tuple[PyTree, jax.Array | None]:
        """Checks what a caller gives, and splits it over the devices."""
        rows = self._mesh.size, len(self._mesh.local_devices)
        stacked = jax.tree.map(self._split, self.model.pick(gradients, "gradients", rows=rows))
        if weights is None:
            return stacked, None
        if getattr(weights, "is_fully_addressable", True):
            weights = np.asarray(weights, np.float32)
            if weights.shape not in [(n,) for n in rows] or not np.all(
                (weights >= 0) & (weights < np.inf)
            ):
                raise ValueError(
                    f"weights={weights.tolist()}: pass {rows[0]} counts of examples, none below 0."
                )
        return stacked, self._split(weights)

    def reduce(self, stacked: PyTree, weights: Any, state: Any) -> tuple[Kept, Any, Info]:
        """The mean, the reduction's next state, and what `read` takes."""
        return self._reduce(stacked, weights, state)

    def read(self, info: Info) -> tuple[Reading, tuple[int, ...] | None]:
        """Waits for a reduction. It also gives each device's weight, if those are counts."""
        reading = info.read()
        weights = np.array([x[0] for x in reading.metrics.values()])
        are_counts = len(weights) and np.allclose(weights, weights.round(), atol=1e-3)
        return reading, tuple(map(int, weights.round())) if are_counts else None

    def apply(self, kept: Kept, optimizer: Any, params: PyTree) -> tuple[PyTree, Any]:
        """The parameters and the optimizer's state, one step on."""
        return self._apply(kept, optimizer, self._replicated(params))

    def _first_state(self, params: PyTree) -> GradientState:
        state = GradientState(self._optimizer.init(params), self._reduction.init(params))
        return per_device.stack(state, self._mesh.size)

    def _reduced(self, stacked: PyTree, weights: Any, state: Any) -> Any:
        def on_each(stacked: PyTree, weights: Any, state: Any) -> Any:
            grads = cast_like(jax.tree.map(lambda x: x[0], stacked), self.model.like)
            axes = Axes.of(AXES)
            weight = None if weights is None else weights[0].astype(jnp.float32)
            # The weighted mean of these is each device's share of the total weight.
            marks = () if weight is None else jax.nn.one_hot(axes.index, axes.size)
            reduced = self._reduction(grads, state, axes, weight=weight, riders=marks)
            wide = all(x.dtype == jnp.float32 for x in self.model.shapes.values())
            size = axes.size if wide and weight is None and not self._reduction.compressor else 1
            total = jax.tree.map(lambda x: x * size, reduced.marked_mean())  # XLA cancels the two
            norm = (
                jnp.sqrt(sum(jnp.vdot(widen(x), widen(x)) for x in jax.tree.leaves(total))) / size
            )
            sizes = [] if weight is None else reduced.riders * reduced.weight
            fields = {"grad_norm": norm, "weight": reduced.weight}
            info = Info.of({str(i): x for i, x in enumerate(sizes)}, axes.meter.digits(), **fields)
            return Kept(total, jnp.float32(size)), reduced.state, info

        specs = self._specs.reduction
        mapped = self._compiler.on_each_device(
            on_each, (P(AXES), P(AXES), specs), (P(), specs, P())
        )
        return mapped(stacked, weights, state)

    def _applied(self, kept: Kept, state: Any, params: PyTree) -> tuple[PyTree, Any]:
        updates, after = self._optimizer.update(kept.mean(), state, params)
        return optax.apply_updates(params, updates), cast_like(after, state)

    def _split(self, x: Any) -> jax.Array:
        if len(x) == self._mesh.size:
            return _placed(x, self._rows)
        shards = [jax.device_put(x[i : i + 1], d) for i, d in enumerate(self._mesh.local_devices)]
        shape = self._mesh.size, *x.shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self._rows, shards)

    def _replicated(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda x: _placed(x, self._whole), params)


def _alike(*trees: PyTree) -> bool:
    return len(set(map(jax.tree.structure, trees))) == 1


def _placed(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Across processes, `device_put` would first compare the values in a collective."""
    if isinstance(x, jax.Array) and (sharding.is_fully_addressable or not x.is_fully_addressable):
        return x if x.sharding == sharding else jax.device_put(x, sharding)
    host = np.asarray(x, jnp.result_type(x))
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
