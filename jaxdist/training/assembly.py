"""Builds a run from what the user gave: every check first, then the copies to the devices."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist.checkpoint.identity import describe_tree, probe
from jaxdist.cluster.job import require_same
from jaxdist.compression.plan import compression_plan
from jaxdist.compression.reduction import ReductionState
from jaxdist.mesh import make_mesh
from jaxdist.monitor.monitor import Monitor
from jaxdist.optim.scheduled import Scheduled
from jaxdist.optim.schedules import Schedule
from jaxdist.training import weights
from jaxdist.training.blueprint import Blueprint
from jaxdist.training.compiler import Compiler
from jaxdist.training.config import DistributedConfig
from jaxdist.training.objective import Objective
from jaxdist.training.params import TrainingParams
from jaxdist.training.run import Run
from jaxdist.trees import PyTree, is_float, shape_of
from jaxdist.tuning.plan import STEPS_AHEAD, Layout, Plan

logger = logging.getLogger("jaxdist")

# What may change without making it another run.
_FREE_CONFIG = (
    "num_devices",
    "local_group_size",
    "communication_timeout_ms",
    "bandwidth_monitor_interval",
    "auto_tuning",
)
_FREE_TRAINING = (
    "epochs",
    "max_steps",
    "output_dir",
    "distributed",
    "save_interval",
    "profile_interval",
    "save_steps",
    "save_seconds",
    "adaptive_saves",
    "max_checkpoints",
)


class Assembly:
    """The parts of a trainer that follow from its settings and its model's shapes."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        trees: tuple[PyTree, PyTree, PyTree],
        optimizer: Any,
        learning_rate: Any,
        config: DistributedConfig,
        training: TrainingParams,
    ) -> None:
        """`trees` are the parameters, the model's state and the frozen arrays."""
        params, model_state, frozen = trees
        self.config, self.training = config, training
        self.compiler = Compiler(
            make_mesh(config.node_size, num_devices=config.num_devices), training.deterministic
        )
        trained, static = weights.separate(params, floats_only=True)
        weights.check_params(params, trained)
        weights.check_model_state(model_state)
        fixed, static_frozen = weights.separate(frozen, floats_only=False)
        self._trees = trained, model_state, fixed
        self._like = jax.tree.map(self._master, trained), jax.tree.map(shape_of, model_state)
        self.objective = Objective(
            loss_fn,
            static,
            None if frozen is None else static_frozen,
            training.gradient_accumulation or 1,
            training.mixed_precision,
            training.checkpoints,
        )
        schedule = Schedule(
            training.lr_scheduler, training.scheduler_params or {}, training.warmup_steps
        )
        self.optimizer = Scheduled(optimizer, learning_rate, schedule, training.grad_clip)
        self.plan = compression_plan(self._like[0], config.compressor)
        if config.compressor and self.plan.ratio > 0.75:
            logger.warning(
                "%s shrinks almost nothing of this model: it would send %.0f%% of the bytes. See "
                "jd.compression_plan(params, compressor).",
                config.compressor,
                100 * self.plan.ratio,
            )
        self._refuse_wrapped_optimizer()
        self.blueprint = Blueprint(self.objective, self.optimizer, config, training, self._like)
        # Until a batch has been seen and planned for, the state takes as little room as it can.
        tight = config.memory and config.can_shard and self.compiler.mesh.shape["local"] > 1
        self._first_plan = Plan(layout=Layout(shard_optimizer_state=True) if tight else None)
        self._engine = self.blueprint.planned(self._first_plan).engine(self.compiler)
        self._frozen_digest: str | None = None

    def start(self, donate: bool) -> Run:
        """Copies the trees to the devices."""
        mesh, (params, model_state, frozen) = self.compiler.mesh, self._trees
        del self._trees
        params, digest = weights.to_devices(params, mesh, like=self._like[0], donate=donate)
        model_state, state_digest = weights.to_devices(model_state, mesh)
        frozen, frozen_digest = weights.to_devices(frozen, mesh)
        self._frozen_digest = None if frozen is None else frozen_digest
        require_same(
            {
                "settings: give each the same DistributedConfig and TrainingParams": self._settings(
                    ("distributed",)
                ),
                "starting parameters: initialise them from the same seed": digest,
                "model_state: initialise it from the same seed": state_digest,
                "frozen arrays: load the same ones": frozen_digest,
            }
        )
        config = self.config
        monitor = Monitor(
            mesh, self.compiler.launches, config.bandwidth_monitor_interval, STEPS_AHEAD
        )
        monitor.exact_bytes = self.plan.exact_bytes
        state = self._engine.init(params, model_state)
        run = Run(
            self._engine,
            monitor,
            self.optimizer.schedule,
            state,
            frozen,
            config.communication_timeout_ms,
        )
        run.progress.plan = self._first_plan
        run.progress.length = self.training.max_steps
        return run

    def identity(self) -> dict[str, Any]:
        """What a folder must agree with to hold this run."""
        params, model_state = self._like
        identity = self._settings(_FREE_CONFIG + _FREE_TRAINING) | {
            "model": describe_tree(params),
            "model_state": describe_tree(model_state),
            "frozen": self._frozen_digest,
            "optimizer": probe(self.optimizer.unscheduled(), params),
        }
        diloco = self.config.local_steps
        if diloco and diloco.outer_optimizer:
            identity["outer optimizer"] = probe(diloco.outer_optimizer, params)
        if diloco and callable(diloco.every):
            identity["periods of local_steps"] = [
                diloco.period(diloco.start_step + 2**i - 1) for i in range(21)
            ]
        return identity

    def _settings(self, ignored: tuple[str, ...]) -> dict[str, Any]:
        parts = {"config": self.config.to_dict(), "training": self.training.to_dict()}
        return {
            name: {k: v for k, v in part.items() if k not in ignored}
            for name, part in parts.items()
        }

    def _master(self, leaf: Any) -> jax.ShapeDtypeStruct:
        like = shape_of(leaf)
        widened = self.training.mixed_precision and is_float(like) and like.dtype.itemsize < 4
        return like.update(dtype=jnp.dtype(jnp.float32)) if widened else like

    def _refuse_wrapped_optimizer(self) -> None:
        nodes = jax.tree.leaves(
            jax.eval_shape(self.optimizer.init, self._like[0]),
            is_leaf=lambda x: isinstance(x, ReductionState),
        )
        if any(isinstance(node, ReductionState) for node in nodes):
            raise ValueError(
                "The trainer reduces gradients itself: pass the optimizer without jd.distributed, "
                "and the compressor in DistributedConfig."
            )
