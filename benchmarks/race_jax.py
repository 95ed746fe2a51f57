"""One host of jaxdist in a race: python -m benchmarks.race_jax TASK METHOD SEED FOLDER

The method `weights` writes the starting weights, which both frameworks read.
"""

import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdist as jd
import jaxdist.training.trainer  # not on the clock
from benchmarks import race_tasks, workloads
from benchmarks.network import report, sent_bytes
from jaxdist.cli.models import MLP, ConvNet, Transformer
from jaxdist.cluster.job import this_job
from jaxdist.cluster.tuning import tune_cpu_process
from jaxdist.trees import named_leaves

MODELS = {
    "language": Transformer(**race_tasks.TRANSFORMER),
    "fashion": MLP(10, workloads.MLP_WIDTHS[1:-1]),
    "convnet": ConvNet(10, race_tasks.CHANNELS, race_tasks.HIDDEN),
}


def race(name: str, method: str, seed: int, folder: Path) -> None:
    task, model, weights = race_tasks.TASKS[name], MODELS[name], folder / "weights.npz"
    x, y, *held_out = race_tasks.read_data(folder)
    if method == "weights":
        np.savez(weights, **dict(named_leaves(jax.jit(model.init)(jax.random.key(seed), x[:1]))))
        return
    if method == "alone":
        os.environ["WORLD_SIZE"] = "1"
        tune_cpu_process()
    jd.initialize()
    shapes = jax.tree.structure(jax.eval_shape(model.init, jax.random.key(0), x[:1]))
    params = jax.tree.unflatten(shapes, list(np.load(weights).values()))
    order = race_tasks.order(task, len(x), seed)[:, : task.rows_per_host * jax.process_count()]
    config = jd.DistributedConfig.slow_link() if method == "slow_link()" else jd.DistributedConfig()
    rates = jax.numpy.asarray(race_tasks.rates(task))
    this_job().gather(None)

    start, before = time.perf_counter(), sent_bytes()
    trainer = jd.Trainer(
        lambda params, batch, key: optax.softmax_cross_entropy_with_integer_labels(
            model.apply(params, batch[0]), batch[1]
        ).mean(),
        params,
        optax.adamw(lambda count: rates[count], weight_decay=race_tasks.WEIGHT_DECAY),
        config,
        jd.TrainingParams(grad_clip=task.clip),
    )
    losses = [trainer.step((x[rows], y[rows])).loss for rows in order]
    trainer.flush()
    params = trainer.params
    seconds, sent = time.perf_counter() - start, sent_bytes() - before
    scores = race_tasks.scores(np.asarray(jax.jit(model.apply)(params, held_out[0])), held_out[1])
    report(seconds=seconds, bytes=sent, first_loss=losses[0], **scores)


if __name__ == "__main__":
    race(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
