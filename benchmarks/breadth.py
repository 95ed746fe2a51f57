"""Every interface on unlike models and device counts: python -m benchmarks.breadth [ROW...]

A row is `MODEL INTERFACE METHOD DEVICES`, and runs in a fresh process, on simulated devices.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxdist as jd
from benchmarks import tuning
from benchmarks.jax_host import COMPRESSORS, CONFIGS
from benchmarks.measuring import seconds
from jaxdist.cluster.tuning import tune_cpu_process

OPTIMIZER = optax.adamw(1e-5)
INTERFACES = ("shard_map", "pmap", "value_and_grad", "gradients", "trainer", "command")
WAYS = ("jit exact", "trainer exact", "trainer Quantize()", "trainer slow_link()")
ROWS = [
    "convnet jit exact 2",
    *(f"convnet {via} Quantize() 2" for via in INTERFACES),
    *(f"convnet trainer {method} {n}" for method in ("exact", "slow_link()") for n in (2, 8, 64)),
    *(
        f"{m} {way} 2"
        for m in ("leaves250", "leaves1000", "embedding", "distilgpt2")
        for way in WAYS
    ),
]


def problem(name: str, devices: int) -> tuple[Callable[..., Any], Any, Any]:
    random = np.random.default_rng(0)
    if name == "convnet":
        loss, params, batch = tuning.problem(name, 128)
        return lambda params, batch, key=None: loss(params, batch, None).loss, params, batch
    tokens = random.integers(50_000, size=(devices, 33), dtype=np.int32)
    if name.startswith("leaves"):
        shapes = [(32, 48), (48,), (48, 32), (32,)]
        params = [
            [0.05 * random.standard_normal(shape, np.float32) for shape in shapes]
            for _ in range(int(name.removeprefix("leaves")) // 4)
        ]

        def loss(params: Any, x: Any, key: Any = None) -> Any:
            for up, inner, down, outer in params:
                x = jnp.tanh(jnp.tanh(x @ up + inner) @ down + outer + x)
            return jnp.square(x).mean()

        return loss, params, random.standard_normal((8 * devices, 32), np.float32)
    if name == "embedding":
        table = random.standard_normal((50_000, 1024), np.float32)
        return lambda w, x, key=None: jnp.sin(w[x]).mean(), table, tokens
    from examples import gpt2  # it downloads the weights

    config, params = gpt2.load("distilbert/distilgpt2")
    language = jd.make_loss(lambda params, x: gpt2.apply(config, params, x), "causal_lm")
    return lambda params, x, key=None: language(params, x, None).loss, params, tokens


def make_step(interface: str, method: str, loss: Any, params: Any, batch: Any) -> Callable[[], Any]:
    mesh, compressor = jd.make_mesh(), COMPRESSORS.get(method)
    axes, carried = mesh.axis_names, [jd.shard_state(params, mesh)[0]]
    placed = jax.device_put(batch, jax.NamedSharding(mesh, P(axes)))
    if interface == "gradients":
        trainer = jd.GradientTrainer(CONFIGS[method], OPTIMIZER)
        trainer.register_model(params)
        own = lambda *both: jax.tree.map(lambda x: x[None], jax.grad(loss)(*both))  # noqa: E731
        each = jax.jit(
            jax.shard_map(
                own, mesh=mesh, in_specs=(P(), P(axes)), out_specs=P(axes), check_vma=False
            )
        )

        def two_calls() -> None:
            trainer.train_step(each(carried[0], placed))
            carried[0] = jax.block_until_ready(trainer.apply_reduced_gradients(carried[0])[0])

        return two_calls
    wrapped = interface in ("shard_map", "pmap")
    tx = (
        jd.distributed(OPTIMIZER, "i" if interface == "pmap" else axes, compressor)
        if wrapped
        else OPTIMIZER
    )
    reduced = jd.value_and_grad(loss, mesh, axes, compressor)

    def update(params: Any, state: Any, reduction: Any, batch: Any) -> Any:
        if reduction is None:
            grads = jax.grad(loss)(
                jd.local(params, axes) if interface == "shard_map" else params, batch
            )
        else:
            _, grads, reduction = reduced(params, reduction, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, reduction

    if interface == "pmap":
        carried = [jax.tree.map(lambda x: np.stack([x] * mesh.size), params)]
        carried += [jax.pmap(tx.init)(carried[0]), None]
        placed = jax.tree.map(lambda x: x.reshape(mesh.size, -1, *x.shape[1:]), batch)
        program = jax.pmap(update, "i", donate_argnums=(0, 1))
    else:
        state, specs = jd.shard_state(tx.init(params), mesh)
        carried += [state, reduced.init(carried[0]) if interface == "value_and_grad" else None]
        if wrapped:
            update = jax.shard_map(
                update, mesh=mesh, in_specs=(P(), specs, P(), P(axes)), out_specs=(P(), specs, P())
            )
        program = jax.jit(update, donate_argnums=(0, 1, 2))

    def step() -> None:
        carried[:] = jax.block_until_ready(program(*carried, placed))

    return step


def on_the_command_line(method: str, devices: str, folder: Path) -> str:
    """`jaxdist train` and `jaxdist report`, from the start of Python. Only for the convnet."""
    x, y = problem("convnet", int(devices))[2]
    np.savez(folder / "data.npz", x=np.tile(x, (100, 1, 1)), y=np.tile(y, 100))
    training = {"mode": "classification", "batch_size": len(x), "epochs": 1}
    config = {
        "model": {"name": "conv", "hidden": 256},
        "data": {"train": "data.npz"},
        "training": training | {"output_dir": str(folder / "run")},
        "config": {"gradient_compression": COMPRESSORS[method].to_dict()},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    run = lambda *words: subprocess.check_output([sys.executable, "-m", "jaxdist", *words])  # noqa: E731
    whole = seconds(lambda: run("train", folder / "run.yaml", "--simulate", devices))
    ends = [row["seconds"] for row in jd.read_history(folder / "run")]
    step, report = (ends[90] - ends[10]) / 80, seconds(lambda: run("report", folder / "run"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    return f"{whole - 100 * step:.1f} | {step * 1e3:.0f} | {peak:.0f} | report: {report:.1f}"


def measure(model: str, interface: str, method: str, devices: str, folder: Path) -> str:
    if interface == "command":
        return on_the_command_line(method, devices, folder)
    tune_cpu_process()
    jd.simulate_devices(int(devices))
    loss, params, batch = problem(model, int(devices))
    start, files = time.perf_counter(), ""
    if interface == "trainer":
        training = jd.TrainingParams(output_dir=str(folder))
        trainer = jd.Trainer(loss, params, OPTIMIZER, CONFIGS[method], training)
        step = lambda: jax.block_until_ready((trainer.step(batch).loss, trainer.state))  # noqa: E731
    else:
        step = make_step(interface, method, loss, params, batch)
    count = 6 if method == "slow_link()" or model == "convnet" else 2
    seconds(step, count)
    first = time.perf_counter() - start
    later = statistics.median(seconds(step, count) for _ in range(3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    if interface == "trainer" and method == "exact":
        saves = [(step(), seconds(trainer.save))[1] for _ in range(2)]
        files = f"{saves[0]:.1f}; {saves[1]:.1f}; {seconds(trainer.restore):.1f}"
    return f"{first - count * later:.1f} | {later * 1e3:.0f} | {peak:.0f} | {files}"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(*sys.argv[2:], Path(scratch)))
        sys.exit()
    for code in ("import jax, optax", "import jaxdist", "import jaxdist; jaxdist.Trainer"):
        took = min(seconds(lambda: subprocess.run([sys.executable, "-c", code])) for _ in range(3))  # noqa: B023
        print(f"`{code}`: {took:.2f} s")
    print("\n| Model | Interface | Method | Devices | Start, s | ms | Peak MB | Saves; restore |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for row in sys.argv[1:] or ROWS:
        command = [sys.executable, "-m", "benchmarks.breadth", "--one", *row.split()]
        figures = subprocess.check_output(command, text=True).strip()
        print(f"| {' | '.join(row.split())} | {figures} |", flush=True)
