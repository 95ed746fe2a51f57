"""What the processes of other tests run: python -m tests.jobs DEVICES NAME ARGUMENT..."""

import os
import sys
import time

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

import jaxdist as jd
from benchmarks.network import report, sent_bytes, sent_bytes_by_host, set_rate
from jaxdist.cluster.job import this_job
from tests.helpers import AXES, batches, deep, deep_loss, examples, loss, mlp, rows, trainer_for


def plain(tree):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), tree)


def train(folder, config, epochs):
    config = jd.DistributedConfig.from_json(config)
    training = jd.TrainingParams(batch_size=8, epochs=int(epochs), output_dir=folder or None)
    trainer = jd.Trainer(loss, mlp(), optax.adam(1e-2), config, training)
    history = trainer.fit(examples(27), examples(11, 1))
    report(
        params=plain(trainer.params),
        validation=history[-1]["validation"]["loss"],
        mesh=trainer.mesh.devices.shape,
    )


def overlap(folder):
    """Evaluation, saves, measurements and a hook's own collective come between the steps."""

    def hook(trainer, result):
        assert multihost_utils.process_allgather(result.step).tolist() == [result.step] * 2

    def fit(name, epochs):
        settings = {"batch_size": 8, "shuffle": False, "bandwidth_monitor_interval": 3}
        settings |= {"epochs": epochs, "eval_interval": 2, "output_dir": f"{folder}/{name}"}
        trainer = trainer_for(deep_loss, optax.sgd(0.01), deep(512), devices=None, **settings)
        losses = [row["loss"] for row in trainer.fit(examples(40), examples(8, 1), [hook])]
        return trainer._run.engine._overlap._cut_steps, losses

    (cut_step, losses), _, (_, resumed) = fit("a", 2), fit("b", 1), fit("b", 2)
    sends = sum(part.sends for one in cut_step.values() for part in one.early)
    report(losses=losses, resumed=resumed, sends=sends)


def shares():
    """Each process passes its own half; then one has a batch more than the other."""
    rank = jax.process_index()
    own = [rows(batch, 12 * rank, 12 * rank + 12) for batch in batches(11)]
    trainer = trainer_for(
        optimizer=optax.sgd(0.1), devices=None, epochs=1, per_process_batches=True
    )
    trainer.step(own[0])
    steps = len(trainer.fit(iter(own[1 : 10 + rank])))
    report(params=plain(trainer.params), steps=steps, validation=trainer.evaluate(own[:2])["loss"])


def disagreements():
    rank = jax.process_index()

    def make(**settings):
        return trainer_for(devices=None, **settings)

    own = make(per_process_batches=True, batch_size=8)
    attempts = {
        "params": lambda: make(params=mlp(rank)),
        "settings": lambda: make(seed=rank),
        "arrays": lambda: make(batch_size=8).fit(examples(16, rank)),
        "stream": lambda: make().fit([examples(8, rank)]),
        "step": lambda: make().step(examples(8, rank)),
        "shares": lambda: own.fit(examples(16 + rank)),
        "sizes": lambda: own.fit(iter([examples(4 + 2 * rank)])),
        "evaluation": lambda: own.evaluate(iter([examples(4)] * (1 + rank))),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except ValueError as error:
            report(name=name, error=str(error))


def own_loop():
    from tests.test_distributed import train

    tx = jd.distributed(optax.sgd(0.1), AXES, jd.PowerSGD(2), jd.Hierarchical())
    params, state = train(tx, jd.make_mesh(), batches(2))
    report(
        params=plain(params), residual=plain(jd.unshard_state(state).reduction.residual.value["w1"])
    )


WIDE_BATCH = np.random.default_rng(0).standard_normal((8, 600), "f")


def wide_trainer(config, pause=0, **training):
    """A step that sends 2.5 MB if it is exact, and whose computing takes at least `pause`."""

    def function(params, x, key):
        if pause:
            jax.debug.callback(lambda: time.sleep(pause))
        return jax.numpy.sin(x @ params["w"] + params["b"] + np.arange(1024)).mean()

    params = {"w": np.zeros((600, 1024), "f"), "b": np.zeros(1024, "f")}
    return jd.Trainer(function, params, optax.sgd(0.1), config, jd.TrainingParams(**training))


def count_traffic(*strategies):
    for strategy in strategies:
        trainer, counts = wide_trainer(jd.DistributedConfig(sync_strategy=strategy)), []
        for steps in (2, 6):
            for _ in range(steps):
                trainer.step(WIDE_BATCH)
            patterns = trainer.communication_patterns()
            this_job().gather(None)
            time.sleep(0.3)  # for the last acknowledgements
            counts.append(sent_bytes_by_host())
            this_job().gather(None)
        ours = {
            h.target_node: 1e6 * h.traffic_volume / patterns.gradient_sync_frequency
            for h in patterns.hotspots
            if h.source_node == jax.process_index()
        }
        hosts = range(jax.process_count())
        kernel = [(counts[1].get(host, 0) - counts[0].get(host, 0)) / 6 for host in hosts]
        report(ours=[ours.get(host, 0) for host in hosts], kernel=kernel)


def plant_faults(folder):
    slow = 0.5 * jax.process_index()

    def stream(pause):
        return lambda position: (time.sleep(pause) or WIDE_BATCH for _ in range(99))

    faults = {
        "none": {},
        "loader": {"train": stream(0.6)},
        "process": {"hooks": [lambda *_: time.sleep(slow)]},
        "device": {"pause": 0.2 + slow, "profile_interval": 12},
        "link": {"rate": "30mbit"},
    }
    for name, fault in faults.items():
        set_rate(fault.pop("rate", None))
        train, hooks = fault.pop("train", stream(0)), fault.pop("hooks", [])
        settings = {"pause": 0.2, "max_steps": 12, "output_dir": f"{folder}/{name}"} | fault
        trainer = wide_trainer(jd.DistributedConfig(), **settings)
        trainer.fit(train, hooks=hooks, progress=False)
        report(name=name, found=[b.to_dict() for b in trainer.get_training_stats().bottlenecks])


def change_the_link():
    settings = {"adaptive_communication": True, "bandwidth_monitor_interval": 4}
    trainer = wide_trainer(jd.DistributedConfig(sync_strategy=jd.Tree(), **settings))
    exact, strategies, rates = wide_trainer(jd.DistributedConfig()), [], []
    for rate in ("400mbit", "50mbit"):
        set_rate(rate)
        for _ in range(4):
            assert trainer.step(WIDE_BATCH).loss < 9 and exact.step(WIDE_BATCH).loss < 9
            strategies.append(repr(trainer.plan.strategy))
        rates.append(trainer.get_training_stats().link_mb_s)
    error = float(np.abs(trainer.params["w"] - exact.params["w"]).max())
    report(strategies=strategies, rates=rates, error=error)


def gradients_and_uneven_work(folder):
    """Each process gives the gradients, and the telemetry, of its own two devices."""
    from tests.test_gradient_trainer import gradients

    rank, params = jax.process_index(), mlp()
    trainer = jd.GradientTrainer(jd.DistributedConfig(auto_tuning=True), optax.sgd(0.1))
    trainer.register_model(params)
    for batch in batches(2):
        own = rows(gradients(jax.device_get(params), batch, (2, 4, 8, 10)), 2 * rank, 2 * rank + 2)
        trainer.train_step(own, [(2, 4), (8, 10)][rank])
        params, _ = trainer.apply_reduced_gradients(params)
    manager = jd.SmartCheckpointManager(folder)
    manager.create_checkpoint(2, trainer.state)
    trainer.state = manager.load_checkpoint(like=trainer.state).state
    rule = jd.DynamicBatching(adjustment_frequency=1)
    uneven = trainer_for(
        optimizer=optax.sgd(0.1), devices=None, dynamic_batching=rule, memory=jd.memory.Static(99)
    )
    for device in jax.local_devices():
        uneven.record_gpu_telemetry(device.id, jd.GpuTelemetrySample([0.45, 0.9][rank]))
    for batch in batches(2):
        uneven.step(batch)
    tried = []
    trainer.optimize_hyperparameters(lambda o: tried.append(o) or rank - len(tried), n_trials=9)
    report(
        params=plain(params),
        uneven=plain(uneven.params),
        sizes=[*trainer.batch_sizes, *uneven.get_training_stats().batch_sizes],
        chosen=tried.index(trainer.optimizer),
    )


def count_bytes(*configs):
    for config in configs:
        trainer = wide_trainer(jd.DistributedConfig.from_json(config))
        counts = []
        for steps in (2, 6):
            for _ in range(steps):
                trainer.step(WIDE_BATCH)
            trainer.flush()
            reported = trainer.get_training_stats().wire_bytes
            this_job().gather(None)  # a host can finish while its last bytes are still queued
            counts.append((reported, sent_bytes()))
            this_job().gather(None)
        report(reported=(counts[1][0] - counts[0][0]) / 6, kernel=(counts[1][1] - counts[0][1]) / 6)


if __name__ == "__main__":
    devices, name, *arguments = sys.argv[1:]
    jd.simulate_devices(int(devices))
    jd.initialize()
    jd.initialize()
    assert jax.process_count() == int(os.environ.get("WORLD_SIZE", 1))
    globals()[name](*arguments)
