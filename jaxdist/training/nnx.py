"""Trains a flax NNX module."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxdist.training.output import Output
from jaxdist.training.trainer import Trainer
from jaxdist.trees import PyTree


class NnxAdapter:
    """A module as the trainer's trees, which are plain dicts, and losses over them."""

    def __init__(self, model: Any, loss: Callable[..., Any], wrt: Any) -> None:
        from flax import nnx

        if not isinstance(model, nnx.Module):
            raise ValueError(f"jd.from_nnx takes an nnx.Module, not {type(model).__name__}.")
        self._loss, self._takes_key = loss, "key" in inspect.signature(loss).parameters
        # Weights that are not trained are frozen; other variables (BatchNorm's) are model state.
        self._filters = wrt or nnx.Param, nnx.RngState, nnx.Param, ...
        self._graph, *self._states = nnx.split(model, *self._filters)
        self.params, _, frozen, model_state = map(nnx.to_pure_dict, self._states)
        self.frozen, self.model_state = frozen or None, model_state or None
        if not self.params:
            raise ValueError(f"wrt={wrt!r} matches none of the module's variables.")

    def trainer(self, optimizer: Any, *arguments: Any, **options: Any) -> Trainer:
        """A `jd.Trainer` for the module. It takes the trainer's arguments from `optimizer` on."""
        trees: dict[str, Any] = {
            "model_state": self.model_state,
            "frozen": self.frozen,
            "eval_fn": self.eval_fn,
        }
        return Trainer(self.loss_fn, self.params, optimizer, *arguments, **trees | options)

    def module(self, params: Trainer | PyTree, model_state: PyTree = None) -> Any:
        """A new module with a trainer's weights, or with those that `jd.load_weights` gave."""
        if isinstance(params, Trainer):
            params, model_state = params.params, params.model_state
        params, model_state = jax.tree.map(jax.numpy.asarray, (params, model_state))
        return self._merge(params, model_state, self.frozen)

    def loss_fn(
        self,
        params: PyTree,
        batch: PyTree,
        key: Any,
        model_state: PyTree = None,
        frozen: PyTree = None,
    ) -> Output:
        """The loss in training mode, with the module's random streams drawn from `key`."""
        from flax import nnx

        model = self._merge(params, model_state, frozen)
        model.train()
        keys = nnx.state(model, nnx.RngKey)
        leaves, structure = jax.tree.flatten(keys)
        fresh = [
            jax.random.split(jax.random.fold_in(key, i), x.shape) for i, x in enumerate(leaves)
        ]
        nnx.update(model, jax.tree.unflatten(structure, fresh))
        output = self._call(model, batch, key)
        changed = nnx.to_pure_dict(nnx.state(model, *self._filters)[-1]) if model_state else None
        return Output(output.loss, output.weight, output.metrics, changed)

    def eval_fn(
        self,
        params: PyTree,
        batch: PyTree,
        key: Any,
        model_state: PyTree = None,
        frozen: PyTree = None,
    ) -> Output:
        """The loss without dropout, on the running statistics."""
        model = self._merge(params, model_state, frozen)
        model.eval()
        return self._call(model, batch, None)

    def _call(self, model: Any, batch: PyTree, key: Any) -> Output:
        result = self._loss(model, batch, key=key) if self._takes_key else self._loss(model, batch)
        return result if isinstance(result, Output) else Output(result)

    def _merge(self, params: PyTree, model_state: PyTree, frozen: PyTree) -> Any:
        from flax import nnx

        params_like, streams, frozen_like, state_like = self._states
        states = [
            jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(values))
            for like, values in (
                (params_like, params),
                (streams, streams),
                (frozen_like, frozen),
                (state_like, model_state),
            )
        ]
        return nnx.merge(self._graph, *states)


def from_nnx(model: Any, loss: Callable[..., Any], wrt: Any = None) -> NnxAdapter:
    """Adapts a flax NNX module, which is left unchanged.

    `loss(model, batch)` returns a scalar mean or a `jd.Output`, and gets `key=` too if it has such
    a parameter. `wrt` is the filter for what to train: `nnx.Param` by default.

        adapter = jd.from_nnx(model, loss)
        trainer = adapter.trainer(optax.adamw(1e-3), training=...)
        trainer.fit(data)
        trained = adapter.module(trainer)
    """
    return NnxAdapter(model, loss, wrt)
