"""Step times on two hosts behind a rate limit, beside PyTorch DDP: python -m benchmarks.steps"""

import argparse
import collections
import importlib.metadata
import statistics
from typing import Any

from benchmarks.network import run_hosts

TORCH = ["alone", "exact", "fp16", "powersgd"]
OURS = ["alone", *(f"{via}:{m}" for m in TORCH[1:] for via in ("trainer", "distributed"))]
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
) -> dict[str, Any]:
    """Each contender's median over rounds. The jobs take turns, each as fresh processes."""
    results = collections.defaultdict(list)
    for _ in range(rounds):
        for host, contenders in jobs:
            for result in run_hosts(
                ["-m", f"benchmarks.{host}_host", model, *contenders], rate=rate
            )[0]:
                results[result.pop("name")].append(result)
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
    options = parser.parse_args()
    jobs = [("torch", TORCH), ("jax", OURS), ("jax", ["jit"])]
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
        for name, result in results.items():
            alone = results["torch alone" if name.startswith("torch") else "alone"]
            print(
                f"| {model} | {name} | {result['ms']:.1f} | {result['ms'] - alone['ms']:.1f} | "
                f"{result['bytes'] / 1e6:.2f} | {result['first']:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
