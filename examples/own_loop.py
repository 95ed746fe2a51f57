"""Your own `shard_map` loop, exact inside a node and compressed by PowerSGD between nodes.

python examples/own_loop.py --simulate 4 --node-size 2
"""

import argparse
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import NamedSharding, P

import jaxdist as jd

Params = list[dict[str, jax.Array]]
Batch = tuple[jax.Array, jax.Array]
WIDTHS = (32, 128, 128, 8)


def init(key: jax.Array) -> Params:
    shapes = list(itertools.pairwise(WIDTHS))
    return [
        {"kernel": jax.random.normal(own, shape) * shape[0] ** -0.5, "bias": jnp.zeros(shape[1])}
        for own, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def loss_fn(params: Params, batch: Batch) -> jax.Array:
    x, y = batch
    *hidden, last = params
    for layer in hidden:
        x = jax.nn.gelu(x @ layer["kernel"] + layer["bias"])
    return jnp.mean((x @ last["kernel"] + last["bias"] - y) ** 2)


def make_batch(seed: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A synthetic regression problem. Every process makes the same global batch."""
    x = np.random.default_rng(seed).standard_normal((size, WIDTHS[0]), np.float32)
    return x, np.sin(x.reshape(size, WIDTHS[-1], -1).mean(-1) * 2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=256, help="over all devices")
    parser.add_argument("--rank", type=int, default=4, help="PowerSGD's rank")
    parser.add_argument("--node-size", type=int, help="devices per node (default: a host's)")
    parser.add_argument("--simulate", type=int, metavar="N", help="run on N CPU devices")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.simulate:
        jd.simulate_devices(args.simulate)
    jd.initialize()
    mesh = jd.make_mesh(local_group_size=args.node_size)
    axes = mesh.axis_names
    leader = jax.process_index() == 0

    compressor = jd.PowerSGD(rank=args.rank)
    # jd.distributed goes outermost, so that clipping sees the mean gradient.
    tx = jd.distributed(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3)),
        axis_name=axes,
        compressor=compressor,
        strategy=jd.Hierarchical(),
    )
    params = init(jax.random.key(0))
    # Each device keeps its own residual, so part of the optimizer's state is sharded.
    opt_state, specs = jd.shard_state(tx.init(params), mesh)
    params = jax.device_put(params, NamedSharding(mesh, P()))
    if leader:
        print(f"mesh: {dict(mesh.shape)}\n{jd.compression_plan(params, compressor)}")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), specs, P(axes)), out_specs=(P(), specs, P()))
    def step(params: Params, opt_state: Any, batch: Batch) -> tuple[Params, Any, jax.Array]:
        # jd.local keeps JAX from summing the gradient: tx.update does that, compressed.
        loss, grads = jax.value_and_grad(loss_fn)(jd.local(params, axes), batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, jax.lax.pmean(loss, axes)

    for number in range(1, args.steps + 1):
        batch = jax.device_put(make_batch(number, args.batch_size), NamedSharding(mesh, P(axes)))
        params, opt_state, loss = step(params, opt_state, batch)
        # An unbounded queue of steps holds every batch, and can deadlock simulated devices.
        loss.block_until_ready()
        if leader and (number in (1, args.steps) or number % 100 == 0):
            print(f"step {number}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
