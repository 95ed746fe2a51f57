"""The `jaxdist` command."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import jax
import typer

from jaxdist.cluster.launcher import Launcher
from jaxdist.cluster.preemption import PREEMPTED_STATUS, Preempted
from jaxdist.mesh import simulate_devices

app = typer.Typer(
    help="Data-parallel training in JAX for hosts joined by a slow link. Try `jaxdist demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


ConfigFile = Annotated[Path, typer.Argument(help="A YAML or TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Changes to it, such as training.epochs=3.")
]
Simulate = Annotated[int | None, typer.Option(help="Run on this many simulated CPU devices.")]


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Bad input gets its message and no traceback."""
    try:
        yield
    except Preempted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(PREEMPTED_STATUS) from None
    except (ValueError, OSError, ImportError) as error:
        if jax.distributed.is_initialized():  # the job's hook then ends its other processes too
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
    config: ConfigFile,
    overrides: Overrides = None,
    simulate: Simulate = None,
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
    For several processes: jaxdist launch -n 2 -m jaxdist train CONFIG, or torchrun, mpirun or srun.
    """
    from jaxdist.cli.train import run_training

    with _plain_errors():
        if simulate is not None:
            simulate_devices(simulate)
        summary = run_training(config, overrides or [], "force" if force else "auto")
    if jax.process_index() == 0:
        print(summary)


@app.command()
def advise(
    config: ConfigFile,
    overrides: Overrides = None,
    simulate: Simulate = None,
    hosts: Annotated[int | None, typer.Option(help="Predict for so many hosts like this.")] = None,
    link_mbit_s: Annotated[float | None, typer.Option(help="Predict for such a link.")] = None,
    latency_ms: Annotated[float, typer.Option(help="That link's delay.")] = 0.1,
) -> None:
    """Rank the methods for a config's model on this link, and say if compression pays.

    Start it on every host, as you would `jaxdist train`. Or predict from one machine:
    jaxdist advise run.yaml --hosts 8 --link-mbit-s 1000
    """
    from jaxdist.cli.train import run_advisor

    with _plain_errors():
        if simulate is not None:
            simulate_devices(simulate)
        cluster = {"hosts": hosts, "link_mbit_s": link_mbit_s, "latency_ms": latency_ms}
        text = run_advisor(config, overrides or [], **cluster)
    if jax.process_index() == 0:
        print(text)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Each is a run's output_dir.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", help="By default report.html, in the run's folder if it is one."
        ),
    ] = None,
) -> None:
    """Write one HTML page about live, finished or crashed runs. It needs no network."""
    from jaxdist.dashboard import page

    with _plain_errors():
        folder = runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()
        print(page.report(*runs).save(output or folder / page.FILE_NAME))


@app.command(context_settings={"allow_interspersed_args": False})
def launch(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it.")] = None,
    processes: Annotated[int, typer.Option("-n", "--processes", min=1, help="How many.")] = 1,
    module: Annotated[bool, typer.Option("-m", help="Run SCRIPT as python -m does.")] = False,
    devices: Annotated[
        int | None,
        typer.Option(min=1, help="GPUs, or else simulated devices, for each. By default one."),
    ] = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="After failures.")] = 3,
    min_processes: Annotated[
        int | None, typer.Option(min=1, help="Restart with one fewer each time, down to this.")
    ] = None,
    grace_seconds: Annotated[
        float, typer.Option(min=0, help="How long they get to save after a signal.")
    ] = 600.0,
) -> None:
    """Run a script as several processes on this machine, and restart it after a failure.

    The script calls jd.initialize() first. With an output_dir, a restart resumes from the last
    checkpoint. Signals are passed on: on SIGTERM all save the same step and exit with status 143.
    """
    with _plain_errors():
        if not (module or Path(script).is_file()):
            raise ValueError(f"There is no file {script}. For a module, pass -m.")
        command = [sys.executable, *["-m"] * module, script, *(arguments or [])]
        launcher = Launcher(command, processes, devices, max_restarts, min_processes, grace_seconds)
        status = launcher.run()
    raise typer.Exit(status)
