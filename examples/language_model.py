"""A byte-level language model from scratch, configured for a slow link.

    python examples/language_model.py --simulate 2 --output runs/language_model

Run it again, with more `--steps` or after an interruption, and it resumes from `--output`.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxdist as jd
from jaxdist.cli.models import Transformer
from jaxdist.cli.text import generate, standard_library, windows


def report(trainer: jd.Trainer, result: jd.StepResult) -> None:
    """A hook. Every process calls it, so only the first one prints."""
    if jax.process_index() == 0:
        print(f"step {result.step}: loss {result.loss:.4f}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file (default: Python's standard library)")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=32, help="over all devices")
    parser.add_argument("--context", type=int, default=64, help="bytes per example")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--report-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--prompt", default="def ", help="how the sample starts")
    parser.add_argument("--output", type=Path, default="runs/language_model")
    parser.add_argument("--simulate", type=int, metavar="N", help="run on N CPU devices")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.simulate:
        jd.simulate_devices(args.simulate)
    jd.initialize()

    text = np.memmap(args.text, np.uint8, mode="r") if args.text else standard_library()
    rows = windows(text, args.context)
    held_out = min(256, max(1, len(rows) // 10))
    train, val = rows[:-held_out], rows[-held_out:]

    model = Transformer(context=args.context, width=args.width, layers=args.layers)

    def apply(params: Any, tokens: jax.Array) -> jax.Array:
        return model.apply({"params": params}, tokens)

    trainer = jd.Trainer(
        jd.make_loss(apply, "causal_lm"),
        jax.jit(model.init)(jax.random.key(0), np.zeros((1, args.context), np.int32))["params"],
        optax.adamw,
        learning_rate=3e-3,
        config=jd.DistributedConfig.slow_link(),
        training=jd.TrainingParams(
            max_steps=args.steps,
            batch_size=args.batch_size,
            warmup_steps=20,
            grad_clip=1.0,
            eval_interval=500,
            output_dir=args.output,
        ),
    )
    history = trainer.fit(train, val, hooks=[jd.every(args.report_every, report)], progress=False)

    params = jax.device_get(trainer.params)
    if jax.process_index() == 0:
        print(f"validation loss: {history[-1]['validation']['loss']:.4f} nats per byte")
        print(trainer.get_training_stats())
        sample = generate(apply, params, args.prompt.encode(), length=200, context=args.context)
        print(f"sample:\n{sample.decode(errors='replace')}")


if __name__ == "__main__":
    main()
