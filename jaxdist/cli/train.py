"""`jaxdist train` and `jaxdist advise`: a built-in model, as a config file describes it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdist as jd
from jaxdist.cli import datasets
from jaxdist.cli.builders import build_model, build_optimizer, model_options, option_types
from jaxdist.cli.config_file import read_config
from jaxdist.cli.models import Transformer
from jaxdist.settings import validate
from jaxdist.training.keeper import Resume
from jaxdist.training.loader import require_divisible
from jaxdist.training.soundness import refuse_unsound


class Task(NamedTuple):
    """What a config file describes. `arguments` are those that a trainer and the advisor share."""

    arguments: dict[str, Any]
    train: Any
    val: Any
    sample: Any
    tags: dict[str, Any]


def run_training(path: Path, overrides: Sequence[str], resume: Resume) -> str:
    """Trains, and returns a summary."""
    task = _prepare(path, overrides)
    trainer = jd.Trainer(**task.arguments, donate=True, tags=task.tags)
    last = trainer.fit(task.train, task.val, resume=resume)[-1]
    return _summary(last, trainer.get_training_stats(), trainer.training.output_dir)


def run_advisor(path: Path, overrides: Sequence[str], **cluster: Any) -> str:
    """Ranks the methods for the file's model, on its first batch."""
    task = _prepare(path, overrides)
    size = task.arguments["training"].batch_size
    batch = jax.tree.map(lambda x: x[np.arange(size) % len(x)], task.sample)
    advice = jd.advise(**task.arguments, batch=batch, **cluster)
    chosen, usual = advice.config.to_dict(), jd.DistributedConfig().to_dict()
    section = json.dumps({name: x for name, x in chosen.items() if x != usual[name]})
    return f"{advice}\n\nOr in a YAML file:\n\n    config: {section}"


def _prepare(path: Path, overrides: Sequence[str]) -> Task:
    """Every setting and file is checked before anything compiles."""
    sections = read_config(path, overrides)
    training = jd.TrainingParams(**sections["training"])
    config = jd.DistributedConfig(**sections["config"])
    where = datasets.DataSettings(**sections["data"])
    kind, options = model_options(sections["model"], training.mode)
    optimizer, rate = build_optimizer(sections["optimizer"])
    refuse_unsound(config, training, validation=bool(where.val or where.val_fraction))
    if training.batch_size is None:
        raise ValueError("The config needs training.batch_size.")
    if training.checkpoints and kind is not Transformer:
        raise ValueError(
            "training.checkpoints recomputes layers, and only the transformer has them."
        )

    context = options.get("context", Transformer.context) if kind is Transformer else None
    training, train, val = _load_data(training, where, path.parent, context)
    everything = [
        data
        for data in (train, val, *(s.data for s in training.curriculum or ()))
        if data is not None
    ]
    model = build_model(kind, options, training.mode, everything)

    def apply(params: Any, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        if kind is not Transformer:  # bytes are pixels
            x = x / 255 if x.dtype == jnp.uint8 else x.astype(jnp.float32)
        return model.apply(params, x, key)

    jd.initialize(training.distributed)
    mesh = jd.make_mesh(config.node_size, num_devices=config.num_devices)
    require_divisible(training.batch_size or 0, mesh.size, training)
    sample = (
        jnp.zeros((1, context), jnp.int32)
        if context
        else jnp.zeros((1, *everything[0]["x"].shape[1:]))
    )
    params = jax.jit(model.init)(jax.random.key(training.seed), sample)
    arguments = {
        "loss_fn": jd.make_loss(apply, training.mode),
        "params": params,
        "optimizer": optimizer,
        "config": config,
        "training": training,
        "learning_rate": rate,
    }
    tags = {f"model.{name}": getattr(model, name) for name in option_types(kind)}
    return Task(arguments, train, val, everything[0], tags)


def _load_data(
    training: "jd.TrainingParams", where: datasets.DataSettings, folder: Path, context: int | None
) -> tuple["jd.TrainingParams", Any, Any]:
    """The training parameters with the curriculum's files loaded, and the two data sets."""

    def load(files: Any) -> Any:
        return (
            None
            if files is None
            else datasets.load(validate("data", files, datasets.Files), where, folder, context)
        )

    if where.train is None and not training.curriculum:
        raise ValueError("The config needs data.train.")
    if where.val_fraction and (where.val or where.train is None):
        raise ValueError(
            "data.val_fraction splits data.train, and cannot be combined with data.val."
        )
    train, val = load(where.train), load(where.val)
    if where.val_fraction:
        train, val = datasets.hold_out(train, where.val_fraction)
    if training.curriculum:
        training = training.replace(
            curriculum=[s.replace(data=load(s.data)) for s in training.curriculum]
        )
    return training, train, val


def _summary(last: dict[str, Any], stats: "jd.TrainingStats", folder: str | None) -> str:
    def show(values: dict[str, float]) -> str:
        return ", ".join(f"{name} {value:.5g}" for name, value in values.items())

    lines = [f"Step {last['step']}: {show({'loss': last['loss'], **last['metrics']})}"]
    if "validation" in last:
        lines.append(f"Validation: {show(last['validation'])}")
    lines.append(
        f"Sent {stats.wire_bytes / 1e6:.1f} MB; "
        f"the payload was {stats.compression_ratio:.1%} of exact training's."
    )
    lines.append(f"Saved in {folder}" if folder else "Nothing was saved: set training.output_dir.")
    return "\n".join(lines)
