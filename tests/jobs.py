"""What the processes of other tests run: python -m tests.jobs DEVICES NAME ARGUMENT..."""

import os
import sys

import jax
import numpy as np
import optax

import jaxdist as jd
from benchmarks.network import report, sent_bytes
from jaxdist.cluster.job import this_job
from tests.helpers import AXES, batches, examples, loss, mlp, rows, trainer_for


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


def count_bytes(*configs):
    params = {"w": np.zeros((600, 1024), "f"), "b": np.zeros(1024, "f")}
    batch = np.random.default_rng(0).standard_normal((8, 600), "f")
    for config in configs:
        trainer = jd.Trainer(
            lambda p, x, key: jax.numpy.sin(x @ p["w"] + p["b"] + np.arange(1024)).mean(),
            params,
            optax.sgd(0.1),
            jd.DistributedConfig.from_json(config),
        )
        counts = []
        for steps in (2, 6):
            for _ in range(steps):
                trainer.step(batch)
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
