"""Every program, as an accelerator would get it, lowers for CUDA and TPU without the hardware."""

import jax
import numpy as np
import optax
import pytest
from jax import P

import jaxdist as jd
from benchmarks.codecs import COMPRESSORS
from jaxdist.monitor.programs import Program
from tests.helpers import AXES, examples, loss, mesh_of, mlp, trainer_for

NODES = {"local_group_size": 2, "sync_strategy": jd.Hierarchical()}
SETTINGS = {
    "exact": {"shard_optimizer_state": True, "grad_clip": 1.0, "ema_decay": 0.9},
    "fp16": {"mixed_precision": "fp16", "gradient_accumulation": 2},
    "TopK(ratio)": {"gradient_compression": jd.Selective(jd.TopK(0.1), start_step=2)},
    "slow_link()": NODES | {"gradient_compression": jd.OneBit(), "local_steps": jd.DiLoCo()},
    "delayed": {"async_param_updates": True},
    **{name: NODES | {"gradient_compression": c} for name, c in COMPRESSORS.items()},
    **{
        kind.__name__: {"sync_strategy": kind(), "gradient_compression": jd.Quantize()}
        for kind in (jd.Ring, jd.Tree, jd.Pipelined)
    },
}


def export(jitted, *arguments):
    return jax.export.export(jitted, platforms=("cuda", "tpu"))(*arguments).mlir_module()


def has_collective(text):
    return any(name in text for name in ("all_reduce", "all_gather", "collective_permute"))


@pytest.fixture(autouse=True)
def exported(monkeypatch):
    """The trainers' programs are exported, and give zeros instead of running."""
    texts = []

    def launch(program, *arguments):
        texts.append(export(program.jitted, *arguments))
        results = program.jitted.eval_shape(*arguments)
        return jax.tree.map(
            lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), results
        )

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(Program, "__call__", launch)
    return texts


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_the_trainer(settings, exported):
    trainer = trainer_for(**settings)
    if trainer.config.async_param_updates:
        trainer._run.engine.sends_from_thread = False
        trainer.step(examples(24))
    trainer.step(examples(24))
    trainer.flush()
    assert any(map(has_collective, exported))


def test_the_gradient_trainer(exported):
    config = jd.DistributedConfig(num_devices=4, gradient_compression=jd.Quantize())
    trainer = jd.GradientTrainer(config, optax.adam(1e-3))
    trainer.register_model(mlp())
    trainer.train_step(jax.tree.map(lambda x: np.stack([x] * 4), mlp()))
    trainer.apply_reduced_gradients(mlp())
    assert list(map(has_collective, exported)) == [True, False]


def test_own_steps():
    mesh, params = mesh_of(4, 2), mlp()
    tx = jd.distributed(optax.adam(1e-3), AXES, jd.PowerSGD(2), jd.Hierarchical())
    state, specs = jd.shard_state(tx.init(params), mesh)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), specs, P(AXES)), out_specs=(P(), specs))
    def step(params, state, batch):
        return tx.update(jax.grad(loss)(jd.local(params, AXES), batch), state, params)

    assert has_collective(export(step, params, state, examples(24)))
    reduced = jd.value_and_grad(loss, mesh, AXES, jd.Half())
    assert has_collective(export(jax.jit(reduced), params, reduced.init(params), examples(24)))
