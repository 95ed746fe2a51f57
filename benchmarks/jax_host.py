"""One host of JAX: python -m benchmarks.jax_host MODEL CONTENDER...

A contender is `alone` (a one-device `jit` step), `jit` (sharded inputs, without jaxdist's process
settings if it is the only one), or `trainer:METHOD` or `distributed:METHOD`.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import P
from jax.sharding import NamedSharding

import jaxdist as jd
from benchmarks import workloads
from jaxdist.cli.models import MLP, Transformer

COMPRESSORS = {
    "exact": None,
    "fp16": jd.Half(),
    "powersgd": jd.PowerSGD(rank=4),
    **{
        f"{kind.__name__}()": kind()
        for kind in (jd.Quantize, jd.OneBit, jd.TopK, jd.PowerSGD, jd.RandomK, jd.AdaptiveTopK)
    },
}
MEAN_ROUND = jd.DiLoCo(every=6, gain=True)  # the tuned period's mean over 1,800 steps
CONFIGS = {
    name: jd.DistributedConfig(gradient_compression=c) for name, c in COMPRESSORS.items()
} | {
    "DiLoCo()": jd.DistributedConfig(local_steps=MEAN_ROUND),
    "async_param_updates": jd.DistributedConfig(async_param_updates=True),
    "slow_link()": jd.DistributedConfig.slow_link(local_steps=MEAN_ROUND),
    **{
        f"{kind.__name__}()": jd.DistributedConfig(sync_strategy=kind())
        for kind in (jd.Ring, jd.Tree, jd.Pipelined)
    },
}


@functools.cache
def workload(name: str) -> tuple[Callable[..., jax.Array], Any, Any]:
    widths = workloads.MLP_WIDTHS
    model = MLP(widths[-1], widths[1:-1]) if name == "mlp" else Transformer(**workloads.TRANSFORMER)
    batch = workloads.batch(name, jax.process_count())

    def loss(params: Any, batch: Any, key: Any = None) -> jax.Array:
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss, jax.device_get(jax.jit(model.init)(jax.random.key(0), batch[0])), batch


def make_step(name: str, contender: str) -> Callable[[], float]:
    interface, _, method = contender.partition(":")
    loss, params, batch = workload(name)
    tx = optax.adamw(workloads.LEARNING_RATE)
    if interface == "trainer":
        trainer = jd.Trainer(loss, params, tx, CONFIGS[method])
        return lambda: trainer.step(batch).loss

    mesh, axes = jd.make_mesh(), ("node", "local")
    share = jax.tree.map(
        lambda x: x.reshape(mesh.size, -1, *x.shape[1:])[jax.process_index()], batch
    )
    if interface == "distributed":
        tx = jd.distributed(tx, axes, COMPRESSORS[method])

    def update(params: Any, state: Any, batch: Any) -> Any:
        own = jd.local(params, axes) if method else params
        value, grads = jax.value_and_grad(loss)(own, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value[None]

    if interface == "alone":
        carried, place = jax.device_put([params, tx.init(params)]), lambda: share
    else:
        state, specs = jd.shard_state(tx.init(params), mesh)
        carried = [jd.shard_state(params, mesh)[0], state]
        place = lambda: jax.make_array_from_process_local_data(NamedSharding(mesh, P(axes)), share)  # noqa: E731
    if interface == "distributed":
        update = jax.shard_map(
            update, mesh=mesh, in_specs=(P(), specs, P(axes)), out_specs=(P(), specs, P(axes))
        )
    program = jax.jit(update, donate_argnums=(0, 1))

    def step() -> float:
        *carried[:], value = program(*carried, place())
        return value.addressable_data(0).item()

    return step


if __name__ == "__main__":
    model, *contenders = sys.argv[1:]
    if contenders == ["jit"]:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(
            address,
            int(os.environ["WORLD_SIZE"]),
            int(os.environ["RANK"]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    else:
        jd.initialize()
    workloads.time_in_turn({contender: make_step(model, contender) for contender in contenders})
