"""One contract over every compressor, strategy and interface."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxdist as jd
from tests.helpers import AXES, assert_close, assert_same, mesh_of


@dataclasses.dataclass(frozen=True)
class Dither(jd.Codec):
    """Right only if `decode` gets the key that `encode` had."""

    def encode(self, x, key):
        scale = jnp.abs(x).max() / 100
        codes = x / jnp.where(scale > 0, scale, 1) * jax.random.rademacher(key, x.shape)
        return jnp.round(codes).astype(jnp.int8), scale

    def decode(self, payload, like, key):
        return payload[0] * payload[1] * jax.random.rademacher(key, like.shape)


COMPRESSORS = [
    None,
    jd.Half(),
    jd.Half("bfloat16"),
    jd.Quantize(3),
    jd.OneBit(),
    jd.TopK(0.05),
    jd.TopK(k=7),
    jd.TopK(),
    jd.RandomK(0.3),
    jd.RandomK(),
    jd.PowerSGD(2),
    jd.AdaptiveTopK(0.02, 0.08),
    jd.Selective(jd.Quantize(8), start_step=1),
    Dither(),
]
STRATEGIES = [jd.AllReduce(), jd.Hierarchical(), jd.Ring(), jd.Tree(), jd.Pipelined()]
MESHES = [(3, 1), (6, 3), (12, 4), (6, 2)]
SHAPES = {"matrix": (23, 37), "bf16": (23, 37), "vector": (5,), "scalar": (), "empty": (0, 4)}
UNUSED_ROWS = [0, 7, 8, 22]


def cases():
    """Every combination. The quick suite takes two for each compressor, in rotation."""
    for i, compressor in enumerate(COMPRESSORS):
        for j, strategy in enumerate(STRATEGIES):
            for k, interface in enumerate(["shard_map", "pmap"]):
                quick = j == (i + 2 * k + 1) % len(STRATEGIES)
                yield pytest.param(
                    compressor,
                    strategy,
                    interface,
                    MESHES[(i + j + k) % len(MESHES)],
                    id=f"{compressor}-{type(strategy).__name__}-{interface}",
                    marks=() if quick else pytest.mark.slow,
                )


def stepper(compressor, strategy, interface, devices, local):
    """Returns the first state, and `(grads, state) -> (each device's update, state)`."""
    params = {
        name: jnp.zeros(shape, "bfloat16" if name == "bf16" else "f")
        for name, shape in SHAPES.items()
    }
    if interface == "pmap":
        strategy = jd.Hierarchical(local) if strategy == jd.Hierarchical() else strategy
        tx = jd.distributed(optax.identity(), "i", compressor, strategy)
        state = jax.tree.map(lambda x: np.stack([x] * devices), jax.jit(tx.init)(params))
        return state, jax.pmap(tx.update, "i", devices=jax.devices()[:devices])
    mesh, tx = mesh_of(devices, local), jd.distributed(optax.identity(), AXES, compressor, strategy)
    state, specs = jd.shard_state(jax.jit(tx.init)(params), mesh)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(AXES), specs), out_specs=(P(), specs))
    def update(grads, state):
        return tx.update(jax.tree.map(lambda x: x[0], grads), state)

    def step(grads, state):
        updates, state = update(grads, state)
        return jax.tree.map(
            lambda x: np.stack([s.data for s in x.addressable_shards]), updates
        ), state

    return state, step


def gradients(devices, scale, seed):
    random = np.random.default_rng(seed)
    grads = {
        k: np.float32(scale) * random.standard_normal((devices, *s), "f") for k, s in SHAPES.items()
    }
    grads["matrix"][:, UNUSED_ROWS] = 0
    return grads | {"bf16": grads["bf16"].astype(jnp.bfloat16)}


def residual(state, name):
    held = state.reduction.residual.value
    return np.asarray(held[name], float) if held and held[name] is not None else 0


@pytest.mark.parametrize(("compressor", "strategy", "interface", "layout"), list(cases()))
def test_contract(compressor, strategy, interface, layout):
    first, step = stepper(compressor, strategy, interface, *layout)
    draw = functools.partial(gradients, layout[0])
    for scale in (1e-30, 1e35, 1.0):
        state = first
        for seed, size in enumerate([0, scale, scale, scale]):
            grads, before = draw(size, seed), state
            updates, state = step(grads, state)
            for name, update in jax.device_get(updates).items():
                assert update.dtype == grads[name].dtype
                assert (update == update[0]).all(), "replicas differ"
                sent = grads[name].astype(float) + residual(before, name) - residual(state, name)
                tolerance = (2e-2 if name == "bf16" else 2e-5) * size
                assert_close(update[0], sent.mean(0), rtol=0, atol=tolerance)
            matrix = np.asarray(updates["matrix"][0], float)
            assert not matrix[UNUSED_ROWS].any(), "rows without a gradient drift"
            if seed == 1:  # right after a zero gradient
                assert np.vdot(matrix, grads["matrix"].astype(float).mean(0)) > 0
    assert np.any(residual(state, "matrix")) == (compressor is not None)

    for bad in (np.nan, np.inf):
        grads = draw(1.0, 9)
        grads["matrix"][-1, 3, 5] = bad
        updates, after = step(grads, state)
        assert not np.isfinite(updates["matrix"]).all(axis=(1, 2)).any(), "hidden from a device"
        assert_same(after.reduction[1:], state.reduction[1:])


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=str)
def test_json_round_trip(compressor):
    config = jd.DistributedConfig(gradient_compression=compressor, sync_strategy=jd.Pipelined(3))
    again = jd.DistributedConfig.from_json(config.to_json())
    assert (again, hash(again), repr(again)) == (config, hash(config), repr(config))
