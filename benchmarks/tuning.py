"""Do the tuners do what they say? python -m benchmarks.tuning [PART...]

The parts are `advisor`, `four_hosts`, `predictions`, `batching` and `memory`.
"""

import ctypes
import math
import os
import resource
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np
import optax
import psutil

import jaxdist as jd
from benchmarks import jax_host
from benchmarks.measuring import peak_growth, seconds
from benchmarks.network import report, results_in, run_hosts, set_rate
from jaxdist.cli.models import MLP, ConvNet, Transformer
from jaxdist.cluster.job import this_job
from jaxdist.cluster.tuning import tune_cpu_process
from jaxdist.monitor.sensors import BusyMeter

OPTIMIZER = optax.adamw(1e-4)
EXACT_HEAP = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed memory is returned
# Two busy threads, against XLA's two. Hashing releases the interpreter's lock.
HOG = """
import hashlib, threading
spin = lambda: hashlib.pbkdf2_hmac("sha1", b"", b"", 2**31 - 1)
threading.Thread(target=spin).start(), spin()
"""
MODULE = ["-m", "benchmarks.tuning", "on_a_host"]


def problem(name: str, rows: int) -> tuple[Any, Any, Any]:
    """A loss, parameters and a batch."""
    random = np.random.default_rng(0)
    if name == "transformer":
        model, mode = Transformer(width=128, layers=1, context=96), "causal_lm"
        batch = random.integers(256, size=(max(rows // 8, 1), 97), dtype=np.int32)
        sample = batch[:1, :-1]
    else:
        model = {"mlp": MLP(10, (1024, 512)), "convnet": ConvNet(10, (32, 64), 256)}[name]
        images = random.standard_normal((rows, 28, 28), np.float32)
        batch, mode, sample = (
            (images, random.integers(10, size=rows, dtype=np.int32)),
            "classification",
            images[:1],
        )
    params = jax.device_get(jax.jit(model.init)(jax.random.key(0), sample))
    return jd.make_loss(model.apply, mode), params, batch


def check_advice(name: str, *rates: str) -> None:
    """The advisor's figures, and then every candidate's through `Trainer.step`."""
    loss, params, batch = problem(name, 64 * jax.process_count())
    trainers: dict[str, jd.Trainer] = {}
    for rate in rates:
        set_rate(None if rate == "none" else rate)
        start = time.perf_counter()
        advice = jd.advise(loss, params, OPTIMIZER, batch)
        took, measured = time.perf_counter() - start, {}
        for candidate in advice.candidates:
            config = candidate.config.replace(bandwidth_monitor_interval=10**6)
            if config.local_steps:
                config = config.replace(local_steps=jax_host.MEAN_ROUND)
            if candidate.name not in trainers:
                trainers[candidate.name] = jd.Trainer(loss, params, OPTIMIZER, config)
                trainers[candidate.name].monitor.collective_seconds = 0.0
            step = lambda name=candidate.name: trainers[name].step(batch).loss  # noqa: E731
            length = (
                math.ceil(0.25 / candidate.step_time / 6) * 6 if candidate.step_time < 0.1 else 1
            )
            seconds(step, 2 * length)
            measured[candidate.name] = np.median([seconds(step, length) for _ in range(3)])
        errors = {c.name: c.step_time / measured[c.name] - 1 for c in advice.candidates}
        worst = max(errors, key=lambda name: abs(errors[name]))
        report(
            row=f"| {name} | {rate} | {advice.best.name} | "
            f"{measured[advice.best.name] / min(measured.values()):.2f} | "
            f"{np.median(np.abs(list(errors.values()))):.0%} | "
            f"{errors[worst]:+.0%}, {worst} | {took:.0f} |",
            detail={
                c.name: [round(c.step_time * 1e3, 1), round(measured[c.name] * 1e3, 1)]
                for c in advice.candidates
            },
        )


def advisor() -> None:
    print("| Model | Link | Choice | Its time over the fastest | Median error | Worst | Seconds |")
    print("|---|---|---|--:|--:|---|--:|")
    for name in ("mlp", "convnet", "transformer"):
        for result in run_hosts([*MODULE, "check_advice", name, "100mbit", "1gbit", "none"])[0]:
            print(result["row"], flush=True)
            print(result["detail"], file=sys.stderr)


def measure_collectives() -> None:
    loss, params, batch = problem("mlp", 64 * jax.process_count())
    advice = jd.advise(loss, params, OPTIMIZER, batch)
    report(**{candidate.name: candidate.communication_time for candidate in advice.candidates})


def four_hosts() -> None:
    """Four hosts share two cores here, so only the collectives' time is compared."""
    (measured,) = run_hosts([*MODULE, "measure_collectives"], hosts=4, rate="100mbit")[0]
    loss, params, batch = problem("mlp", 64)
    advice = jd.advise(loss, params, OPTIMIZER, batch, hosts=4, link_mbit_s=100)
    for candidate in advice.candidates:
        times = 1e3 * candidate.communication_time, 1e3 * measured[candidate.name]
        print(f"{candidate.name}: {times[0]:.1f} ms predicted, {times[1]:.1f} measured")


def predictions() -> None:
    loss, params, batch = jax_host.workload("mlp")
    for hosts in (8, 64, 1024):
        advice = jd.advise(loss, params, OPTIMIZER, batch, hosts=hosts, link_mbit_s=1000)
        print(hosts, {c.name: round(c.step_time * 1e3) for c in advice.candidates}, flush=True)


def batch_unevenly() -> None:
    """Host 1 shares its core with a busy loop. Each records its busy share as its utilization."""
    loss, params, batch = problem("mlp", 2 * 1536)
    rule = jd.DynamicBatching(adjustment_frequency=8)
    configs = [
        jd.DistributedConfig(dynamic_batching=r, gradient_compression=jd.PowerSGD(4))
        for r in (None, rule)
    ]
    trainers, meter = (
        [jd.Trainer(loss, params, OPTIMIZER, config) for config in configs],
        BusyMeter(),
    )
    for trainer in trainers:
        seconds(lambda: trainer.step(batch).loss, 2)  # noqa: B023
    unslowed = seconds(lambda: trainers[0].step(batch).loss, 10)
    with subprocess.Popen([sys.executable, "-c", HOG * jax.process_index()]) as hog:
        for _ in range(3):  # the first sample, a change, and whether it settles
            seconds(lambda: trainers[1].step(batch).loss, 1)
            meter.restart()
            seconds(lambda: trainers[1].step(batch).loss, 4)
            trainers[1].record_gpu_telemetry(
                jax.local_devices()[0], jd.GpuTelemetrySample(meter.read())
            )
            seconds(lambda: trainers[1].step(batch).loss, 3)
        times = [[seconds(lambda: t.step(batch).loss, 6) for t in trainers] for _ in range(3)]  # noqa: B023
        this_job().gather(None)
        hog.kill()
    even, uneven = np.median(times, 0)
    times = ", ".join(f"{x * 1e3:.0f}" for x in (unslowed, even, uneven))
    report(text=f"ms a step unslowed, slowed, and with {trainers[1].plan.batch_sizes}: {times}")


def batching() -> None:
    print(run_hosts([*MODULE, "batch_unevenly"])[0][0]["text"])


def step_within(name: str, budget: str, cap: str = "") -> None:
    """The process's peak in three steps, above its size once the compiler has been loaded."""
    rows = {"mlp": 32768, "convnet": 4096, "transformer": 2048, "huge": 6144}[name]
    loss, params, batch = problem("transformer" if name == "huge" else name, rows)
    jd.Trainer(loss, params, OPTIMIZER).step(jax.tree.map(lambda x: x[:1], batch)).loss  # noqa: B018
    config = jd.DistributedConfig(memory=jd.memory.Static(float(budget)) if budget else None)
    process = psutil.Process()
    before = process.memory_info()
    trainer = jd.Trainer(loss, params, OPTIMIZER, config)
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (before.data + int(cap) * 10**6,) * 2)
    assert np.isfinite(trainer.step(batch).loss)
    ctypes.CDLL(None).malloc_trim(0)  # what compiling has freed
    held = process.memory_info().rss - before.rss
    growth = peak_growth(lambda: [trainer.step(batch) for _ in range(3)][-1].loss)
    layout = trainer.plan.layout
    report(
        peak=(held + growth) / 1e6,
        planned=trainer.plan.planned_mb,
        parts=layout and layout.micro_batches,
    )


def memory() -> None:
    print("| Model | Budget, MB | Planned | Measured | Micro-batches |\n|---|--:|--:|--:|--:|")
    for name in ("mlp", "convnet", "transformer"):
        for budget in ("9999", "300"):
            command = [sys.executable, *MODULE, "step_within", name, budget]
            (found,) = results_in(subprocess.check_output(command, text=True, env=EXACT_HEAP))
            figures = " | ".join(f"{found[key]:.0f}" for key in ("planned", "peak", "parts"))
            print(f"| {name} | {budget} | {figures} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["on_a_host"]:
        jd.initialize()
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        tune_cpu_process()
        for part in sys.argv[1:] or ("advisor", "four_hosts", "predictions", "batching", "memory"):
            globals()[part]()
