"""The one place that refuses combinations of options."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxdist.collectives.pipelined import Pipelined

if TYPE_CHECKING:
    from jaxdist.training.config import DistributedConfig
    from jaxdist.training.params import TrainingParams


def refuse_unsound(
    config: "DistributedConfig",
    training: "TrainingParams | None" = None,
    *,
    validation: bool = True,
    gradients_only: bool = False,
) -> None:
    """Raises `ValueError`, naming both options, for a pair that cannot work or would do nothing.

    Args:
        validation: whether the run has validation data, where that is known.
        gradients_only: it is for a `GradientTrainer`.
    """
    compressor, strategy = config.compressor, config.sync_strategy
    depth = (strategy.depth or config.pipeline_depth) if isinstance(strategy, Pipelined) else 2
    sharded = config.shard_optimizer_state
    own_optimizer = "each replica needs its own whole optimizer"
    rules: list[tuple[Any, str, str, str]] = [
        (
            config.ratio_is_set and config.gradient_compression is not True,
            f"compression_ratio={config.compression_ratio}",
            f"gradient_compression={config.gradient_compression}",
            "the ratio is only for gradient_compression=True",
        ),
        (
            config.pipeline_depth not in (2, depth),
            f"pipeline_depth={config.pipeline_depth}",
            f"sync_strategy={strategy}",
            "the depth is only for jd.Pipelined()",
        ),
        (
            getattr(strategy, "group_size", None) not in (None, config.node_size),
            f"local_group_size={config.local_group_size}",
            f"sync_strategy={strategy}",
            "they give different sizes for a node",
        ),
    ]
    apart = {"local_steps": config.local_steps, "async_param_updates": config.async_param_updates}
    for name in (name for name, value in apart.items() if value):
        rules += [
            (sharded, "shard_optimizer_state", name, own_optimizer),
            (config.dynamic_batching, "dynamic_batching", name, "replicas' changes weigh the same"),
            (
                compressor is not None and compressor.on == "gradient",
                "gradient_compression with on='gradient'",
                name,
                "replicas exchange parameter changes and no gradients, so leave `on` out",
            ),
            (
                training is not None and training.mixed_precision == "fp16",
                "mixed_precision='fp16'",
                name,
                "replicas cannot agree on a loss scale between exchanges, so use 'bf16'",
            ),
        ]
    rules.append(
        (
            sharded and compressor and compressor.acts_on == "update",
            "shard_optimizer_state",
            f"gradient_compression={compressor}, which acts on='update'",
            own_optimizer,
        )
    )
    rules.append(
        (
            config.adaptive_communication and compressor,
            "adaptive_communication",
            "gradient_compression",
            "a strategy can change what a compressor sees, and so the result",
        )
    )
    if gradients_only:
        unusable = apart | {
            "memory": config.memory,
            "on='update'": compressor and compressor.on == "update",
        }
        reason = "it sees only gradients, so use jd.Trainer"
        rules += [(on, name, "GradientTrainer", reason) for name, on in unusable.items()]
    if training:
        measuring = {
            "adaptive_communication": config.adaptive_communication,
            "dynamic_batching": config.dynamic_batching,
            f"memory={config.memory}": config.memory and config.memory.measures,
        }
        reason = "it follows measurements, which differ from run to run"
        rules += [
            (on and training.deterministic, name, "deterministic", reason)
            for name, on in measuring.items()
        ]
        rules += [
            (config.memory and getattr(training, name), "memory", name, "the planner chooses it")
            for name in ("gradient_accumulation", "checkpoints")
        ]
    if training and not training.output_dir:
        rules += [
            (getattr(training, name), name, "output_dir=None", "there is nowhere to save")
            for name in ("save_steps", "save_seconds", "adaptive_saves")
        ]
    if training and not validation:
        watched = {
            f"patience={training.patience}": training.patience > 0,
            "lr_scheduler='plateau'": training.lr_scheduler == "plateau",
        }
        rules += [
            (on, name, "val=None", "it watches validation data") for name, on in watched.items()
        ]
    for unsound, first, second, reason in rules:
        if unsound:
            raise ValueError(f"{first} cannot be combined with {second}: {reason}.")


def require_kind(name: str, value: object, kind: Any) -> None:
    """Refuses an argument of another class."""
    if not isinstance(value, kind):
        wanted = "a function" if kind is Callable else f"a jd.{kind.__name__}"
        raise ValueError(f"{name} must be {wanted}, not {value!r:.100}.")
