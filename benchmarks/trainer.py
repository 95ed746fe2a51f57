"""The trainer beside a hand-written loop: python -m benchmarks.trainer [speed] [memory]"""

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
import optax

import jaxdist as jd
from jaxdist.cli.models import MLP
from jaxdist.cluster.tuning import tune_cpu_process
from jaxdist.training.batches import rows_of

OPTIMIZER = optax.adamw(1e-5)
ONE_DEVICE = jd.DistributedConfig(num_devices=1)


def problem(
    hidden: tuple[int, ...], rows: int, inputs: int = 784
) -> tuple[Any, Any, dict[str, np.ndarray]]:
    model, random = MLP(10, hidden), np.random.default_rng(0)
    data = {
        "x": random.standard_normal((rows, inputs), np.float32),
        "y": random.integers(10, size=rows, dtype=np.int32),
    }

    def loss(params: Any, batch: Any, key: Any = None) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            model.apply(params, batch["x"]), batch["y"]
        ).mean()

    return loss, jax.device_get(jax.jit(model.init)(jax.random.key(0), data["x"][:1])), data


def by_hand(loss: Any, params: Any) -> Callable[[Any], jax.Array]:
    """A donating `jit` step, without a finite check, a gradient norm or a history."""

    def update(params: Any, state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    program, carried = (
        jax.jit(update, donate_argnums=(0, 1)),
        jax.device_put([params, OPTIMIZER.init(params)]),
    )

    def step(batch: Any) -> jax.Array:
        *carried[:], value = program(*carried, batch)
        return value

    return step


def compare(
    name: str, steps: int, turns: int, hand: Callable[[], object], ours: Callable[[], object]
) -> None:
    """Alternates the two, and takes the median of the ratios of neighbouring turns."""
    times = []
    for _, run in itertools.product(range(turns + 2), (hand, ours)):
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start) / steps)
    first, second = times[4::2], times[5::2]
    ratio = statistics.median(b / a for a, b in zip(first, second, strict=True))
    print(
        f"| {name} | {statistics.median(first):.3f} | "
        f"{statistics.median(second):.3f} | {ratio - 1:+.1%} |",
        flush=True,
    )


class Pause(Exception):
    """Ends a turn of `fit`, which the next call takes up."""


def compare_fit(
    name: str, loss: Any, params: Any, data: Any, batches: Iterable[Any], size: int, steps: int
) -> None:
    step, endless = by_hand(loss, params), iter(batches)
    trainer = jd.Trainer(
        loss, params, OPTIMIZER, ONE_DEVICE, jd.TrainingParams(batch_size=size, max_steps=10**9)
    )

    def pause(trainer: jd.Trainer, result: jd.StepResult) -> None:
        raise Pause

    def fit() -> None:
        try:
            trainer.fit(data, hooks=[jd.every(steps, pause)], progress=False)
        except Pause:
            return

    compare(
        name,
        steps,
        20,
        lambda: jax.block_until_ready([step(b) for b in itertools.islice(endless, steps)]),
        fit,
    )


def shuffled(data: Any, size: int) -> Iterator[Any]:
    random = np.random.default_rng(0)
    while True:
        for rows in random.permutation(len(data["y"])).reshape(-1, size):
            yield {name: column[rows] for name, column in data.items()}


def speed(folder: Path) -> None:
    print("| Loop | By hand, ms a step | Trainer | Difference |\n|---|--:|--:|--:|")
    loss, params, batch = problem((2048, 2048, 1024), 256)
    step, trainer = by_hand(loss, params), jd.Trainer(loss, params, OPTIMIZER, ONE_DEVICE)
    compare(
        "`step`, reading each loss",
        1,
        100,
        lambda: float(step(batch)),
        lambda: trainer.step(batch).loss,
    )

    size = 256
    loss, params, data = problem((1024, 1024, 512), 64 * size)
    for name, column in data.items():
        np.save(folder / name, column)
    mapped = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in data}
    items = [{"x": x, "y": y} for x, y in zip(data["x"], data["y"], strict=True)]
    dataset = grain.MapDataset.source(items).shuffle(0).repeat().batch(size)

    def collated() -> Iterator[Any]:
        for batch in shuffled({"y": np.arange(len(items))}, size):
            yield {name: np.stack([items[i][name] for i in batch["y"]]) for name in data}

    kinds = {
        "arrays": (data, shuffled(data, size)),
        "a memmap": (mapped, shuffled(mapped, size)),
        "an indexable source": (items, collated()),
        "a grain dataset": (dataset, map(dataset.__getitem__, itertools.count())),
        "a stream": (lambda position: shuffled(data, size), shuffled(data, size)),
        "an iterable": (shuffled(data, size), shuffled(data, size)),
    }
    for name, (ours, hand) in kinds.items():
        compare_fit(f"`fit` on {name}", loss, params, ours, hand, size, 10)
    loss, params, data = problem((8,), 4096, inputs=8)
    compare_fit("`fit`, a tiny model", loss, params, data, shuffled(data, 8), 8, 200)


def anonymous_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1e3


def memory(folder: Path) -> None:
    loss, params, _ = problem((8,), 8, inputs=8)
    for rows, steps in ((10**7, 100_000), (10**8, 10_000)):
        shapes = {"x": ("f4", (rows, 8)), "y": ("i4", (rows,))}
        data = {
            k: np.lib.format.open_memmap(folder / f"{k}{rows}", "w+", *v) for k, v in shapes.items()
        }
        seen: list[float] = []

        def look(trainer: jd.Trainer, result: jd.StepResult, seen: list[float] = seen) -> None:
            trainer._run.journal.rows.clear()
            seen.append(anonymous_megabytes())

        trainer = jd.Trainer(
            loss, params, OPTIMIZER, ONE_DEVICE, jd.TrainingParams(batch_size=8, max_steps=steps)
        )
        trainer.fit(data, hooks=[jd.every(1000, look)], progress=False)
        print(
            f"A memmap of {rows * 36 / 1e9:.1f} GB, history aside: "
            f"{seen[1]:.0f} MB at step 2,000, {seen[-1]:.0f} MB at {steps:,}"
        )

    loss, params, batch = problem((2048, 2048, 1024), 256)
    gradient, peaks = jd.compression_plan(params, None).bytes, []
    print("\n| Compressor | Peak above the exact step's, in copies of the gradient |\n|---|--:|")
    for compressor in (
        None,
        jd.PowerSGD(4),
        jd.PowerSGD(),
        jd.Half(),
        jd.Quantize(),
        jd.OneBit(),
        jd.TopK(),
    ):
        trainer = jd.Trainer(
            loss, params, OPTIMIZER, jd.DistributedConfig(gradient_compression=compressor)
        )
        run, placed = trainer._run, trainer._loader.load(rows_of(batch)).batch
        use = (
            run.engine.program.jitted.lower(run.state, None, placed, run.current_knobs())
            .compile()
            .memory_analysis()
        )
        peaks.append(
            use.argument_size_in_bytes
            + use.output_size_in_bytes
            - use.alias_size_in_bytes
            + use.temp_size_in_bytes
        )
        print(f"| {compressor} | {(peaks[-1] - peaks[0]) / gradient:.2f} |", flush=True)


if __name__ == "__main__":
    tune_cpu_process()
    jd.simulate_devices(2)
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or ["speed", "memory"]:
            {"speed": speed, "memory": memory}[part](Path(scratch))
