"""What monitoring costs, and how right it is: python -m benchmarks.monitoring [PART...]

The parts are `overhead`, `cost`, `gradients` and `report`.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from jax import P

import jaxdist as jd
from benchmarks import jax_host
from benchmarks.measuring import seconds
from benchmarks.network import report, run_hosts, set_rate
from benchmarks.trainer import OPTIMIZER, problem
from jaxdist.checkpoint.history import encode
from jaxdist.cluster.tuning import tune_cpu_process


def overhead_on_a_host() -> None:
    """The monitor's figure, beside the one from timing the step without communication."""
    jd.initialize()
    loss, params, batch = jax_host.workload("transformer")
    for method in ("exact", "Quantize()"):
        config = jax_host.CONFIGS[method].replace(bandwidth_monitor_interval=10**6)
        trainer = jd.Trainer(loss, params, OPTIMIZER, config)
        step = lambda trainer=trainer: trainer.step(batch).loss  # noqa: E731
        set_rate(None)
        seconds(step, 6)
        # Compressing is no communication, so a compressor's baseline is the link without a limit.
        baseline = step if config.compressor else jax_host.make_step("transformer", "alone")
        seconds(baseline, 2)
        without = seconds(baseline, 20)
        for rate in ("1gbit", "100mbit"):
            set_rate(rate)
            trainer.monitor.forget_steps()
            whole = seconds(step, 8)
            trainer.monitor.measure_link()
            stats = trainer.get_training_stats()
            timed, said = 1 - without / whole, stats.communication_overhead
            report(row=f"| {method} | {rate} | {timed:.0%} | {said:.0%} | {stats.link_mb_s:.1f} |")


def overhead() -> None:
    print("| Method | Link | By timing | communication_overhead | link_mb_s |")
    print("|---|---|--:|--:|--:|")
    for result in run_hosts(["-m", "benchmarks.monitoring", "overhead_on_a_host"])[0]:
        print(result["row"])


def cost() -> None:
    """The calls that a step makes of the monitor, and a measurement of the link."""
    loss, params, data = problem((64,), 8)
    trainer = jd.Trainer(loss, params, OPTIMIZER)
    for _ in range(10):
        trainer.step(data)
    monitor, timeline = trainer.monitor, trainer.monitor.timeline

    def account() -> None:
        for activity in ("input", "devices", "devices"):
            with timeline.doing(activity):
                pass
        monitor.launched(8, False)

    trainer.communication_patterns()
    a_step, link = seconds(account, 20_000), seconds(monitor.measure_link, 20)
    print(
        f"Monitoring takes {a_step * 1e6:.0f} us a step, and {link * 1e3:.1f} ms every 100 steps."
    )


def gradients() -> None:
    """`GradientTrainer`'s two calls, in turns with one program through `jd.distributed`."""
    mesh = jd.make_mesh()
    for hidden in ((256,), (2048, 2048, 1024)):
        params = jd.shard_state(problem(hidden, 1)[1], mesh)[0]
        rows = jax.NamedSharding(mesh, P(mesh.axis_names))
        given = jax.tree.map(lambda x: jax.device_put(np.stack([x] * mesh.size), rows), params)  # noqa: B023
        for compressor in (None, jd.PowerSGD(4), jd.Quantize()):
            contenders = _gradient_steps(mesh, params, given, compressor)
            times = np.median([[seconds(step, 8) for step in contenders] for _ in range(7)], 0)
            print(f"{hidden}, {compressor}: {times[0] * 1e3:.2f} ms against {times[1] * 1e3:.2f}")


def _gradient_steps(
    mesh: jax.sharding.Mesh, params: object, given: object, compressor: object
) -> list:
    trainer = jd.GradientTrainer(jd.DistributedConfig(gradient_compression=compressor), OPTIMIZER)
    trainer.register_model(params)
    tx = jd.distributed(OPTIMIZER, mesh.axis_names, compressor)
    state, specs = jd.shard_state(tx.init(params), mesh)
    carried = [state]

    @jax.jit(donate_argnums=1)
    @jax.shard_map(mesh=mesh, in_specs=(P(), specs, P(mesh.axis_names)), out_specs=(P(), specs))
    def update(params: object, state: object, grads: object) -> object:
        updates, state = tx.update(jax.tree.map(lambda x: x[0], grads), state, params)
        return optax.apply_updates(params, updates), state

    def two_calls() -> None:
        trainer.train_step(given)
        jax.block_until_ready(trainer.apply_reduced_gradients(params))

    def one_program() -> None:
        carried[0] = jax.block_until_ready(update(params, carried[0], given))[1]

    return [two_calls, one_program]


def report_of_a_long_run() -> None:
    random = np.random.default_rng(0).random
    rows = (
        {
            "step": i,
            "seconds": i / 7,
            "wire_bytes": 999 * i,
            "loss": random(),
            "grad_norm": random(),
        }
        | {"learning_rate": random(), "metrics": {"accuracy": random()}}
        for i in range(1, 1_000_001)
    )
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "metrics.jsonl").write_bytes(encode(rows))
        times = [seconds(lambda: jd.report(folder).save(f"{folder}/a.html"), 1) for _ in range(3)]
        size = (Path(folder) / "a.html").stat().st_size
    print(
        f"A million steps' report takes {statistics.median(times):.1f} s and {size / 1e6:.1f} MB."
    )


if __name__ == "__main__":
    parts = {
        "overhead": overhead,
        "cost": cost,
        "gradients": gradients,
        "report": report_of_a_long_run,
    }
    if sys.argv[1:] == ["overhead_on_a_host"]:
        overhead_on_a_host()
    else:
        tune_cpu_process()
        jd.simulate_devices(2)
        for name in sys.argv[1:] or parts:
            parts[name]()
