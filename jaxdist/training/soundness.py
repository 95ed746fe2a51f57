"""The one place that refuses combinations of options."""

from typing import TYPE_CHECKING

from jaxdist.collectives.pipelined import Pipelined

if TYPE_CHECKING:
    from jaxdist.training.config import DistributedConfig
    from jaxdist.training.params import TrainingParams


def refuse_unsound(
    config: "DistributedConfig",
    training: "TrainingParams | None" = None,
    *,
    validation: bool = True,
) -> None:
    """Raises `ValueError`, naming both options, for a pair that cannot work or would do nothing.

    Args:
        validation: whether the run has validation data, where that is known.
    """
    compressor, strategy = config.compressor, config.sync_strategy
    depth = (strategy.depth or config.pipeline_depth) if isinstance(strategy, Pipelined) else 2
    sharded, own_optimizer = (
        config.shard_optimizer_state,
        "each replica needs its own whole optimizer",
    )
    rules = [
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
            sharded and compressor is not None and compressor.acts_on == "update",
            "shard_optimizer_state",
            f"gradient_compression={compressor}, which acts on='update'",
            own_optimizer,
        )
    )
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
