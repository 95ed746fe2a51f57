"""Fine-tunes a pretrained GPT-2, in full or with LoRA.

    python examples/finetune_gpt2.py full --output runs/gpt2_full
    python examples/finetune_gpt2.py lora --output runs/gpt2_lora

`--output` becomes a model folder, which `--model` and the `transformers` library both load.
"""

import argparse
import functools
import shutil
from pathlib import Path

import gpt2
import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import jaxdist as jd
from jaxdist.cli.text import standard_library, windows


def full_trainer(
    config: gpt2.Config, params: gpt2.Params, training: jd.TrainingParams, args: argparse.Namespace
) -> jd.Trainer:
    """Trains every weight. Nearly all are in large matrices, which PowerSGD shrinks most."""
    return jd.Trainer(
        jd.make_loss(functools.partial(gpt2.apply, config), "causal_lm"),
        params,
        optax.adamw,
        learning_rate=args.learning_rate or 1e-4,
        config=jd.DistributedConfig(gradient_compression=jd.PowerSGD(rank=args.rank)),
        training=training,
        donate=True,  # the trainer takes `params` over, and keeps no second copy
    )


def lora_trainer(
    config: gpt2.Config, params: gpt2.Params, training: jd.TrainingParams, args: argparse.Namespace
) -> jd.Trainer:
    """Trains only adapters. PowerSGD cannot shrink what has a low rank already; Quantize can."""

    def apply(adapters: list[gpt2.Params], tokens: jax.Array, frozen: gpt2.Params) -> jax.Array:
        return gpt2.apply(config, gpt2.attach(frozen, adapters), tokens)

    return jd.Trainer(
        jd.make_loss(apply, "causal_lm"),
        gpt2.init_adapters(params, args.rank, jax.random.key(0)),
        optax.adamw,
        learning_rate=args.learning_rate or 1e-3,
        config=jd.DistributedConfig(gradient_compression=jd.Quantize(bits=4)),
        training=training,
        frozen=params,  # never differentiated or sent
    )


def read_tokens(model: str, path: Path | None) -> np.ndarray:
    raw = path.read_bytes() if path else standard_library(1 << 20).tobytes()
    tokenizer = Tokenizer.from_file(str(gpt2.find(model, "tokenizer.json")))
    return np.array(tokenizer.encode(raw.decode(errors="replace")).ids, np.int32)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("method", choices=["full", "lora"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--text", type=Path, help="a file (default: Python's standard library)")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8, help="over all devices")
    parser.add_argument("--context", type=int, default=128, help="tokens per example")
    parser.add_argument("--held-out", type=int, default=32, help="examples kept for validation")
    parser.add_argument("--rank", type=int, default=8, help="PowerSGD's rank, or the adapters'")
    parser.add_argument("--learning-rate", type=float, help="default: 1e-4 full, 1e-3 lora")
    parser.add_argument("--checkpoints", type=int, metavar="N", help="recompute in N segments")
    parser.add_argument("--output", type=Path, default="runs/gpt2", help="a folder for the model")
    parser.add_argument("--simulate", type=int, metavar="N", help="run on N CPU devices")
    args = parser.parse_args()
    if args.output.resolve() == Path(args.model).resolve():
        parser.error("--output would overwrite --model: choose another folder")
    return args


def main() -> None:
    args = parse_arguments()
    if args.simulate:
        jd.simulate_devices(args.simulate)
    jd.initialize()

    rows = windows(read_tokens(args.model, args.text), args.context)
    train, val = rows[: -args.held_out], rows[-args.held_out :]
    training = jd.TrainingParams(
        max_steps=args.steps,
        batch_size=args.batch_size,
        lr_scheduler="linear",
        warmup_steps=args.steps // 10,
        grad_clip=1.0,
        checkpoints=args.checkpoints,
    )
    config, pretrained = gpt2.load(args.model)
    if args.method == "full":
        trainer = full_trainer(config, pretrained, training, args)
        del pretrained  # donated
    else:
        trainer = lora_trainer(config, pretrained, training, args)

    before = trainer.evaluate(val)["loss"]
    trainer.fit(train)
    after = trainer.evaluate(val)["loss"]

    trained = jax.device_get(trainer.params)
    if jax.process_index() == 0:
        print(f"validation loss: {before:.4f} before, {after:.4f} after")
        print(trainer.get_training_stats())
        if args.method == "lora":
            jd.export_safetensors({"h": trained}, args.output / "adapters.safetensors")
            trained = gpt2.merge(pretrained, trained)
        jd.export_safetensors({"transformer": trained}, args.output / "model.safetensors")
        for name in ("config.json", "tokenizer.json"):
            shutil.copyfile(gpt2.find(args.model, name), args.output / name)


if __name__ == "__main__":
    main()
