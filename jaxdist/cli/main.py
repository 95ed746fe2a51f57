"""The `jaxdist` command."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import jax
import typer

from jaxdist.mesh import simulate_devices

app = typer.Typer(
    help="Data-parallel training in JAX for hosts joined by a slow link. Try `jaxdist demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Bad input gets its message and no traceback."""
    try:
        yield
    except ValueError as error:
        if (
            jax.distributed.is_initialized()
        ):  # the job's exception hook also ends its other processes
            raise
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


@app.command()
def demo(
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 1200,
    runs: Annotated[Path, typer.Option(help="Each run gets a new folder in this one.")] = Path(
        "runs"
    ),
) -> None:
    """Train a small language model with compression, on simulated devices, in under a minute."""
    from jaxdist.cli.demo import run_demo

    with _plain_errors():
        print(run_demo(steps, runs))


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML or TOML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Changes to it, such as training.epochs=3.")
    ] = None,
    simulate: Annotated[
        int | None, typer.Option(help="Run on this many simulated CPU devices.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Resume although settings have changed.")
    ] = False,
) -> None:
    """Train a built-in model as a config file says. Run it again to resume.

    \b
    A config for images in an .npz file with the arrays x and y:
      model: {name: conv}              # mlp, conv or transformer
      data: {train: images.npz, val_fraction: 0.1}
      optimizer: {name: adamw, lr: 1e-3}
      training: {mode: classification, batch_size: 64, epochs: 3, output_dir: runs/a}
      config: {gradient_compression: {type: Quantize, bits: 4}}   # optional

    \b
    For a language model on a text file, or on tokens in a .npy or .bin file:
      model: {name: transformer, width: 128, layers: 2, context: 64}
      data: {train: book.txt}
      training: {mode: causal_lm, batch_size: 32, max_steps: 1000}

    \b
    `training` takes the fields of jd.TrainingParams, and `config` those of jd.DistributedConfig.
    Optimizers: adam, adamw, sgd, rmsprop, adagrad, lamb, each with optax's keys.
    On several hosts, start it on each with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set.
    """
    from jaxdist.cli.train import run_training

    with _plain_errors():
        if simulate is not None:
            simulate_devices(simulate)
        summary = run_training(config, overrides or [], "force" if force else "auto")
    if jax.process_index() == 0:
        print(summary)
