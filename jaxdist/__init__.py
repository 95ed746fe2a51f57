"""Data-parallel training in JAX for hosts joined by a slow link."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxdist import testing
from jaxdist.cluster.preemption import Preempted
from jaxdist.cluster.spec import ClusterSpec
from jaxdist.cluster.startup import initialize
from jaxdist.collectives.all_reduce import all_reduce
from jaxdist.collectives.hierarchical import Hierarchical
from jaxdist.collectives.pipelined import Pipelined
from jaxdist.collectives.ring import Ring
from jaxdist.collectives.strategy import AllReduce, Strategy
from jaxdist.collectives.tree import Tree
from jaxdist.collectives.wire import Wire
from jaxdist.compression.adaptive_top_k import AdaptiveTopK
from jaxdist.compression.codec import Codec
from jaxdist.compression.compressor import Compressor
from jaxdist.compression.half import Half
from jaxdist.compression.one_bit import OneBit
from jaxdist.compression.plan import compression_plan
from jaxdist.compression.power_sgd import PowerSGD
from jaxdist.compression.quantize import Quantize
from jaxdist.compression.random_k import RandomK
from jaxdist.compression.selective import Selective
from jaxdist.compression.top_k import TopK
from jaxdist.mesh import make_mesh, simulate_devices
from jaxdist.optim.diloco import DiLoCo
from jaxdist.optim.value_and_grad import value_and_grad
from jaxdist.optim.wrapper import distributed, local, shard_state, unshard_state

if TYPE_CHECKING:
    from jaxdist import memory
    from jaxdist.checkpoint.history import read_history
    from jaxdist.checkpoint.manager import CheckpointInfo, SmartCheckpointManager
    from jaxdist.checkpoint.store import DamagedCheckpointError
    from jaxdist.checkpoint.weights import export_safetensors, load_weights
    from jaxdist.dashboard.page import report
    from jaxdist.monitor.patterns import CommunicationHotspot, CommunicationPatterns
    from jaxdist.monitor.stats import Bottleneck, Profile, TrainingStats
    from jaxdist.monitor.telemetry import GpuTelemetrySample
    from jaxdist.training.advisor import advise
    from jaxdist.training.config import DistributedConfig
    from jaxdist.training.gradient_trainer import GradientTrainer, TrainingStepResult
    from jaxdist.training.hooks import TensorBoard, Trace, every, log_to
    from jaxdist.training.journal import NonFiniteError, StepResult
    from jaxdist.training.losses import make_loss
    from jaxdist.training.nnx import from_nnx
    from jaxdist.training.output import Output
    from jaxdist.training.params import Stage, TrainingParams
    from jaxdist.training.sequential import sequential
    from jaxdist.training.trainer import Trainer
    from jaxdist.tuning.advice import Advice
    from jaxdist.tuning.autoscaler import AutoScaler, ScalingDecision, Workload
    from jaxdist.tuning.batching import DynamicBatching
    from jaxdist.tuning.plan import Plan
    from jaxdist.tuning.providers import LocalProvider, NodeProvider

# Imported on first use: the optax wrapper needs only jax and optax loaded.
_LAZY = {
    "Advice": "tuning.advice",
    "advise": "training.advisor",
    "report": "dashboard.page",
    "Plan": "tuning.plan",
    "DynamicBatching": "tuning.batching",
    "Trace": "training.hooks",
    "TensorBoard": "training.hooks",
    "log_to": "training.hooks",
    "CommunicationHotspot": "monitor.patterns",
    "CommunicationPatterns": "monitor.patterns",
    "Profile": "monitor.stats",
    "Bottleneck": "monitor.stats",
    "GpuTelemetrySample": "monitor.telemetry",
    "TrainingStepResult": "training.gradient_trainer",
    "GradientTrainer": "training.gradient_trainer",
    "LocalProvider": "tuning.providers",
    "NodeProvider": "tuning.providers",
    "Workload": "tuning.autoscaler",
    "ScalingDecision": "tuning.autoscaler",
    "AutoScaler": "tuning.autoscaler",
    "DamagedCheckpointError": "checkpoint.store",
    "CheckpointInfo": "checkpoint.manager",
    "SmartCheckpointManager": "checkpoint.manager",
    "read_history": "checkpoint.history",
    "export_safetensors": "checkpoint.weights",
    "load_weights": "checkpoint.weights",
    "TrainingStats": "monitor.stats",
    "DistributedConfig": "training.config",
    "every": "training.hooks",
    "NonFiniteError": "training.journal",
    "StepResult": "training.journal",
    "make_loss": "training.losses",
    "from_nnx": "training.nnx",
    "Output": "training.output",
    "Stage": "training.params",
    "TrainingParams": "training.params",
    "sequential": "training.sequential",
    "Trainer": "training.trainer",
}

__all__ = [
    "AdaptiveTopK",
    "Advice",
    "AllReduce",
    "AutoScaler",
    "Bottleneck",
    "CheckpointInfo",
    "ClusterSpec",
    "Codec",
    "CommunicationHotspot",
    "CommunicationPatterns",
    "Compressor",
    "DamagedCheckpointError",
    "DiLoCo",
    "DistributedConfig",
    "DynamicBatching",
    "GpuTelemetrySample",
    "GradientTrainer",
    "Half",
    "Hierarchical",
    "LocalProvider",
    "NodeProvider",
    "NonFiniteError",
    "OneBit",
    "Output",
    "Pipelined",
    "Plan",
    "PowerSGD",
    "Preempted",
    "Profile",
    "Quantize",
    "RandomK",
    "Ring",
    "ScalingDecision",
    "Selective",
    "SmartCheckpointManager",
    "Stage",
    "StepResult",
    "Strategy",
    "TensorBoard",
    "TopK",
    "Trace",
    "Trainer",
    "TrainingParams",
    "TrainingStats",
    "TrainingStepResult",
    "Tree",
    "Wire",
    "Workload",
    "advise",
    "all_reduce",
    "compression_plan",
    "distributed",
    "every",
    "export_safetensors",
    "from_nnx",
    "initialize",
    "load_weights",
    "local",
    "log_to",
    "make_loss",
    "make_mesh",
    "memory",
    "read_history",
    "report",
    "sequential",
    "shard_state",
    "simulate_devices",
    "testing",
    "unshard_state",
    "value_and_grad",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("jaxdist")
    if name == "memory":
        return importlib.import_module("jaxdist.memory")
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxdist' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxdist.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
