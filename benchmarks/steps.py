"""Step times on two hosts behind a rate limit, beside PyTorch DDP: python -m benchmarks.steps"""

import argparse
import collections
import importlib.metadata
import statistics
import sys
from typing import Any

from benchmarks.network import run_hosts

MATCHED = ["exact", "fp16", "powersgd"]
TORCH = ["alone", "powersgd", *(f"{m} {mb}" for m in MATCHED[:2] for mb in (0.5, 2, 25))]
OURS = ["alone", *(f"{via}:{m}" for m in MATCHED for via in ("trainer", "distributed"))]
METHODS = [
    "exact",
    "Quantize()",
    "OneBit()",
    "TopK()",
    "PowerSGD()",
    "RandomK()",
    "AdaptiveTopK()",
    "DiLoCo()",
    "async_param_updates",
    "slow_link()",
    "Ring()",
    "Tree()",
    "Pipelined()",
]


def measure(
    model: str, jobs: list[tuple[str, list[str]]], rate: str, rounds: int
) -> dict[tuple[str, str], Any]:
    """Each contender's median over rounds. The jobs take turns, each as fresh processes."""
    results = collections.defaultdict(list)
    for host, contenders in jobs * rounds:
        framework, _, python = host.partition("@")
        arguments = ["-m", f"benchmarks.{framework}_host", model, *contenders]
        for result in run_hosts(arguments, rate=rate, python=python or sys.executable)[0]:
            results[host, result.pop("name")].append(result)
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in results.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", action="store_true", help="time every method, on the MLP")
    parser.add_argument("--models", nargs="+", default=["mlp", "transformer"])
    parser.add_argument("--rate", default="1gbit", help="as tc writes it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--newest", help="a Python with the newest jax, to time as well")
    options = parser.parse_args()
    jobs = [("torch", TORCH), ("jax", OURS), ("jax", ["jit"])]
    if options.newest:
        jobs.append((f"jax@{options.newest}", ["alone", *(f"trainer:{m}" for m in MATCHED)]))
    if options.methods:
        jobs = [
            ("torch", ["alone", "fp16"]),
            ("jax", ["alone", *(f"trainer:{m}" for m in METHODS)]),
        ]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    print(f"Two hosts at {options.rate}; {versions}\n")
    print("| Model | Contender | ms a step | Of that, synchronising | MB sent | First step, s |")
    print("|---|---|--:|--:|--:|--:|")
    for model in ["mlp"] if options.methods else options.models:
        results = measure(model, jobs, options.rate, options.rounds)
        for (host, name), result in results.items():
            alone = results[host, "alone"]["ms"]
            print(
                f"| {model} | {host} {name} | {result['ms']:.1f} | {result['ms'] - alone:.1f} | "
                f"{result['bytes'] / 1e6:.2f} | {result['first']:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
