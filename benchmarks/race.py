"""Time to exact training's quality on two hosts, beside PyTorch DDP: python -m benchmarks.race

Contenders take turns, once for each seed. Pass an earlier `--results` file to go on with it. A
contender is `torch METHOD`, or `jax METHOD`, or `jax@PYTHON METHOD` for another environment.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.network import ROOT, run_hosts
from benchmarks.race_tasks import TASKS, write_data

REFERENCE = "reference"  # exact training without a limit on the link, for its quality alone
TORCH = ["alone", "exact", "fp16", *(f"powersgd {rank}" for rank in (4, 8, 12, 16))]
TORCH += [f"average {period}" for period in (4, 8, 12, 16)]
CONTENDERS = [*(f"torch {method}" for method in TORCH), "jax alone", "jax slow_link()"]


def run(task: str, contender: str, seed: int, folder: str) -> dict[str, Any]:
    host, _, method = ("jax exact" if contender == REFERENCE else contender).partition(" ")
    host, _, python = host.partition("@")
    arguments = ["-m", f"benchmarks.race_{host}", task, method, str(seed), folder]
    rate = None if contender == REFERENCE else TASKS[task].rate
    return run_hosts(arguments, rate=rate, python=python or sys.executable)[0][0]


def table(runs: list[dict[str, Any]]) -> str:
    lines = [
        "| Task | Contender | Seconds, by seed | Worse than exact, by seed | Reached | MB sent |"
    ]
    lines.append("|---|---|---|---|--:|--:|")
    exact = {(r["task"], r["seed"]): r for r in runs if r["contender"] == REFERENCE}
    for task, contender in sorted({(r["task"], r["contender"]) for r in runs}):
        own = [r for r in runs if (r["task"], r["contender"]) == (task, contender)]
        score, scale = TASKS[task].score, 100 if TASKS[task].score == "error" else 1
        base = 0 if contender == REFERENCE else 1
        gaps = [scale * (r[score] - base * exact[task, r["seed"]][score]) for r in own]
        times, each = (
            ", ".join(f"{r['seconds']:.1f}" for r in own),
            ", ".join(f"{x:.3f}" for x in gaps),
        )
        reached = "yes" if base * statistics.mean(gaps) <= scale * TASKS[task].tolerance else "no"
        figures = f"{times} | {each} | {reached} | {own[0]['bytes'] / 1e6:.0f}"
        lines.append(f"| {task} | {contender} | {figures} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--results", type=Path, default=Path(time.strftime("runs/race-%F-%H%M.jsonl"))
    )
    parser.add_argument("--newest", help="a Python with the newest jax, to race as well")
    options = parser.parse_args()
    options.contenders += [f"jax@{options.newest} slow_link()"] if options.newest else []
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    runs = list(map(json.loads, options.results.read_text().splitlines()))
    for task, seed in ((task, seed) for task in options.tasks for seed in options.seeds):
        done = {r["contender"] for r in runs if (r["task"], r["seed"]) == (task, seed)}
        with tempfile.TemporaryDirectory() as folder:
            write_data(task, Path(folder))
            command = ["-m", "benchmarks.race_jax", task, "weights", str(seed), folder]
            subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
            for name in dict.fromkeys(n for n in [REFERENCE, *options.contenders] if n not in done):
                runs.append(
                    {"task": task, "seed": seed, "contender": name} | run(task, name, seed, folder)
                )
                with options.results.open("a") as file:
                    print(json.dumps(runs[-1]), file=file)
    print(table(runs))


if __name__ == "__main__":
    main()
