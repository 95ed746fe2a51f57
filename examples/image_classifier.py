"""A convolutional net with BatchNorm on Fashion-MNIST, with 4-bit gradients.

python examples/image_classifier.py --simulate 2 --epochs 1
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

Batch = dict[str, Any]


class ConvNet(nn.Module):
    """Two strided convolutions with BatchNorm, then two dense layers."""

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = images[..., None] / 255
        for channels in (32, 64):
            x = nn.Conv(channels, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(x))


MODEL = ConvNet()


def score(logits: jax.Array, labels: jax.Array, model_state: Any = None) -> jd.Output:
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    accuracy = jnp.mean(logits.argmax(-1) == labels)
    return jd.Output(loss, metrics={"accuracy": accuracy}, model_state=model_state)


def loss_fn(params: Any, batch: Batch, key: jax.Array, model_state: Any) -> jd.Output:
    """Normalises by this device's examples. The trainer averages the new running statistics."""
    logits, model_state = MODEL.apply(
        {"params": params, **model_state},
        batch["image"],
        train=True,
        rngs={"dropout": key},
        mutable=["batch_stats"],
    )
    return score(logits, batch["label"], model_state)


def eval_fn(params: Any, batch: Batch, key: None, model_state: Any) -> jd.Output:
    """Normalises by the running statistics, and leaves them as they are."""
    logits = MODEL.apply({"params": params, **model_state}, batch["image"], train=False)
    return score(logits, batch["label"])


def read_idx(path: Path) -> np.ndarray:
    """A gzipped IDX file of bytes: a 4-byte tag ending in the rank, the shape, then the data."""
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_split(folder: Path, name: str, limit: int | None) -> Batch:
    return {
        "image": read_idx(folder / f"{name}-images-idx3-ubyte.gz")[:limit],
        "label": read_idx(folder / f"{name}-labels-idx1-ubyte.gz")[:limit].astype(np.int32),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="a folder with the four *-ubyte.gz files (default: %(default)s)",
    )
    parser.add_argument("--limit", type=int, metavar="N", help="use N images of each split")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128, help="over all devices")
    parser.add_argument("--output", type=Path, help="a folder for checkpoints and history")
    parser.add_argument("--simulate", type=int, metavar="N", help="run on N CPU devices")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"{args.data} is not a folder: install dataset-fashion-mnist or pass --data")
    return args


def main() -> None:
    args = parse_arguments()
    if args.simulate:
        jd.simulate_devices(args.simulate)
    jd.initialize()

    train, val = (read_split(args.data, name, args.limit) for name in ("train", "t10k"))
    variables = jax.jit(MODEL.init, static_argnums=2)(jax.random.key(0), train["image"][:1], False)
    trainer = jd.Trainer(
        loss_fn,
        variables["params"],
        optax.adamw,
        learning_rate=2e-3,
        model_state={"batch_stats": variables["batch_stats"]},
        eval_fn=eval_fn,
        config=jd.DistributedConfig(gradient_compression=jd.Quantize(bits=4)),
        training=jd.TrainingParams(
            epochs=args.epochs,
            batch_size=args.batch_size,
            lr_scheduler="cosine",
            warmup_steps=10,
            best_metric="accuracy",
            best_mode="max",
            output_dir=args.output,
        ),
    )
    history = trainer.fit(train, val)

    if jax.process_index() == 0:
        for row in history:
            if "validation" in row:
                print(f"step {row['step']}: accuracy {row['validation']['accuracy']:.4f}")
        print(trainer.get_training_stats())


if __name__ == "__main__":
    main()
