"""Does each default keep exact training's quality? Four replicas, AdamW with clipping, 1,800 steps.

python -m benchmarks.quality [--tasks code] [--methods 'TopK()'] [--seeds 0 1 2]

Each run is appended to a file and not repeated, so the benchmark can be stopped and run again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxdist as jd
from benchmarks import datasets
from jaxdist.cli.models import ConvNet, Transformer
from jaxdist.cluster.tuning import tune_cpu_process

REPLICAS, STEPS = 4, 1800
SLOW_LINK = jd.DistributedConfig.slow_link()
METHODS = {
    "exact": jd.DistributedConfig(),
    "one replica alone": jd.DistributedConfig(num_devices=1),
    **{
        f"{kind.__name__}()": jd.DistributedConfig(gradient_compression=kind())
        for kind in (jd.Quantize, jd.OneBit, jd.TopK, jd.PowerSGD, jd.RandomK, jd.AdaptiveTopK)
    },
    "True": jd.DistributedConfig(gradient_compression=True),
    "DiLoCo()": jd.DistributedConfig(local_steps=jd.DiLoCo()),
    "async_param_updates": jd.DistributedConfig(async_param_updates=True),
    "slow_link()": SLOW_LINK,
    **{
        f"slow_link() every {n}": SLOW_LINK.replace(local_steps=jd.DiLoCo(n, gain=True))
        for n in (4, 8, 12)
    },
}


def train(task: str, config: jd.DistributedConfig, seed: int) -> dict[str, Any]:
    """One run through bare `Trainer.step`, so that no method learns the run's length."""
    if task == "images":
        (data, validation), model, mode, rows = (
            datasets.fashion_mnist(),
            ConvNet(10, (16, 32)),
            "classification",
            16,
        )
    else:
        data, validation = {"code": datasets.source_code, "prose": datasets.prose}[task]()
        model, mode, rows = Transformer(width=96), "causal_lm", 6
    sample = data["x"][:1] if task == "images" else data[:1, :-1]
    trainer = jd.Trainer(
        jd.make_loss(model.apply, mode),
        jax.jit(model.init)(jax.random.key(seed), sample),
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, 50, STEPS, 2e-4)),
        config,
        jd.TrainingParams(grad_clip=1.0, seed=seed),
    )
    random, count = np.random.default_rng(seed), len(jax.tree.leaves(data)[0])
    for _ in range(STEPS):
        chosen = random.integers(count, size=REPLICAS * rows)[: trainer.mesh.size * rows]
        trainer.step(jax.tree.map(lambda x, chosen=chosen: x[chosen], data))
    trainer.flush()
    stats = trainer.get_training_stats()
    return trainer.evaluate(validation) | {
        "ratio": stats.compression_ratio,
        "wire": stats.wire_bytes,
    }


def read(path: Path) -> dict[tuple[str, str, int], dict[str, Any]]:
    runs = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {(run["task"], run["method"], run["seed"]): run for run in runs}


def table(runs: dict[tuple[str, str, int], dict[str, Any]]) -> str:
    lines = ["| Task | Method | Fewer payload bytes | Fewer wire bytes | Above exact, by seed |"]
    lines.append("|---|---|---|---|---|")
    for task, method in sorted({key[:2] for key in runs}):
        seeds = sorted(
            s for t, m, s in runs if (t, m) == (task, method) and (t, "exact", s) in runs
        )
        pairs = [(runs[task, method, seed], runs[task, "exact", seed]) for seed in seeds]
        if pairs:
            run, exact = pairs[0]
            gaps = [
                f"{a['loss']:.3f}" if a is b else f"{a['loss'] - b['loss']:+.3f}" for a, b in pairs
            ]
            fewer = (
                f"{1 / run['ratio']:.1f} | {exact['wire'] / run['wire']:.1f}"
                if run["wire"]
                else " | "
            )
            lines.append(f"| {task} | {method} | {fewer} | {', '.join(gaps)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["code", "prose", "images"])
    parser.add_argument(
        "--methods", nargs="+", default=list(METHODS), help="names, or configs as JSON"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path("runs/quality.jsonl"))
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    tune_cpu_process()
    jd.simulate_devices(REPLICAS)
    for key in ((t, m, s) for s in options.seeds for t in options.tasks for m in options.methods):
        if key not in read(options.results):
            task, method, seed = key
            config = METHODS.get(method) or jd.DistributedConfig.from_json(method)
            run = {"task": task, "method": method, "seed": seed} | train(task, config, seed)
            with options.results.open("a") as file:
                print(json.dumps(run), file=file)
    print(table(read(options.results)))


if __name__ == "__main__":
    main()
