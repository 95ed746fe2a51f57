"""On the accelerators that JAX finds, under `make gpu`; else on simulated devices."""

import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from benchmarks.codecs import COMPRESSORS
from tests.helpers import (
    assert_close,
    assert_same,
    batches,
    examples,
    loss,
    mlp,
    on_one_device,
    trainer_for,
)

pytestmark = pytest.mark.slow
ON_EVERY_DEVICE = {"devices": None, "batch_size": 8 * jax.device_count()}


@pytest.mark.parametrize("compressor", COMPRESSORS.values(), ids=COMPRESSORS)
def test_each_compressor_keeps_its_law(compressor):
    assert jd.testing.check_compressor(compressor, [(256, 512), (33, 17)]).relative_error < 1.2


def test_the_trainer_agrees_with_a_cpu():
    trainer, steps = (
        trainer_for(optimizer=optax.sgd(0.1), **ON_EVERY_DEVICE),
        batches(5, ON_EVERY_DEVICE["batch_size"]),
    )
    with jax.default_matmul_precision("highest"):
        for batch in steps:
            trainer.step(batch)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(
            trainer.params, on_one_device(loss, mlp(), optax.sgd(0.1), steps)[0], atol=1e-5
        )


def test_a_deterministic_run_is_profiled_planned_and_resumed_exactly(tmp_path):
    def fit(epochs, name):
        settings = {"deterministic": True, "profile_interval": 3, "memory": jd.memory.Static(999)}
        trainer = trainer_for(
            gradient_compression=jd.OneBit(),
            epochs=epochs,
            output_dir=tmp_path / name,
            **settings,
            **ON_EVERY_DEVICE,
        )
        trainer.fit(examples(2 * ON_EVERY_DEVICE["batch_size"]))
        return trainer

    fit(1, "a")
    resumed = fit(2, "a")
    assert_same(resumed.params, fit(2, "b").params)
    stats = resumed.get_training_stats()
    assert bool(stats.memory_usage) == (jax.default_backend() != "cpu")
    assert np.isfinite(stats.profile.compute)
