"""Configs: what they accept, and what they refuse and how."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist.cluster.spec import spec_from_environment
from tests.helpers import AXES, examples, mlp, step_program, trainer_for


@pytest.mark.parametrize(
    "value",
    [
        jd.DistributedConfig.slow_link(),
        jd.DistributedConfig(
            gradient_compression=True, compression_ratio=0.03, error_correction=False
        ),
        jd.DistributedConfig(gradient_compression=jd.Selective(jd.Half(np.float16), ["*a*"], 4, 5)),
        jd.TrainingParams(
            lr_scheduler="Step",
            scheduler_params={"step_size": 3, "gamma": "1e-1"},
            curriculum=[{"data": "easy", "until_step": 4}],
            distributed={"world_size": 2, "rank": 1, "coordinator_addr": "localhost:1"},
        ),
    ],
)
def test_settings_round_trip(value):
    assert type(value).from_json(value.to_json()) == value
    assert pickle.loads(pickle.dumps(value)).replace() == copy.deepcopy(value).replace() == value


def test_json_does_not_pretend_to_hold_a_function():
    text = jd.DistributedConfig(local_steps=jd.DiLoCo(outer_optimizer=optax.sgd(1))).to_json()
    with pytest.raises(ValueError, match=r"outer_optimizer.*set it in code"):
        jd.DistributedConfig.from_json(text)


def test_true_means_top_k_at_the_ratio_and_error_correction_can_be_off():
    trainer = trainer_for(
        gradient_compression=True,
        compression_ratio=0.25,
        error_correction=False,
        devices=1,
        optimizer=optax.sgd(1),
    )
    trainer.step(examples(8))
    assert np.count_nonzero(trainer.params["w1"] != mlp()["w1"]) == 12 * 32 // 4
    assert trainer.state.sync.reduction.residual.value is None


def test_pipeline_depth_reaches_the_strategy():
    trainer = trainer_for(sync_strategy=jd.Pipelined(), pipeline_depth=5)
    assert step_program(trainer, examples(8)).lower().as_text().count("all_reduce") == 5


def test_the_trainer_says_when_almost_nothing_shrinks(caplog):
    trainer_for(
        params={"a": np.zeros((64, 4), "f"), "b": np.zeros((4, 64), "f")},
        gradient_compression=jd.PowerSGD(4),
    )
    assert "shrinks almost nothing" in caplog.text


DILOCO = jd.DiLoCo(2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"local_steps": DILOCO, "shard_optimizer_state": True},
            "shard_optimizer_state.*local_steps",
        ),
        (
            {"async_param_updates": True, "shard_optimizer_state": True},
            "shard_optimizer_state.*async_param",
        ),
        (
            {"gradient_compression": jd.OneBit(), "shard_optimizer_state": True},
            "shard_optimizer_state.*on='update'",
        ),
        ({"local_steps": DILOCO, "mixed_precision": "fp16"}, "fp16.*local_steps"),
        (
            {"local_steps": DILOCO, "gradient_compression": jd.Half(on="gradient")},
            "on='gradient'.*local_steps",
        ),
        (
            {"gradient_compression": jd.Half(), "compression_ratio": 0.1},
            "compression_ratio=0.1.*gradient_compression",
        ),
        ({"pipeline_depth": 4}, "pipeline_depth=4.*sync_strategy"),
        (
            {"sync_strategy": jd.Hierarchical(4), "local_group_size": 2},
            "local_group_size=2.*group_size=4",
        ),
        ({"local_group_size": 3}, r"local_group_size=3 does not divide the 4 devices.*\[1, 2, 4\]"),
        ({"devices": 13}, "num_devices=13, but there are 12"),
        (
            {"batch_size": 12, "gradient_accumulation": 2},
            "batch_size=12.*gradient_accumulation=2.*8 or 16",
        ),
        ({"local_steps": jd.DiLoCo(2, fragments=4)}, "fragments=4.*3 leaves"),
        ({"epochs": 0}, "epochs=0"),
        ({"epochs": True}, "epochs=True"),
        ({"batch_size": "many"}, "batch_size='many'"),
        ({"grad_clip": float("nan")}, "grad_clip=nan"),
        ({"ema_decay": 1}, "ema_decay=1"),
        ({"mixed_precision": "fp8"}, "mixed_precision='fp8'.*bf16"),
        ({"output_dir": "scheme://bucket"}, "local or mounted"),
        ({"gradient_compression": "powersdg"}, "Did you mean 'PowerSGD'"),
        ({"gradient_compression": jd.PowerSGD}, "instance of Compressor"),
        ({"lr_scheduler": "cosine", "scheduler_params": {"tmax": 3}}, "Did you mean 't_max'"),
        ({"lr_scheduler": "step"}, "step_size"),
        ({"scheduler_params": {"gamma": 0.5}}, "lr_scheduler=None"),
        ({"lr_scheduler": "cosine", "scheduler_params": {"eta_min": 1e-5}}, "eta_min.*factory"),
        ({"learning_rate": 0.1}, "learning_rate.*factory"),
        ({"optimizer": optax.adam}, "learning_rate="),
        ({"optimizer": jd.distributed(optax.sgd(1), AXES)}, "without jd.distributed"),
        (
            {"curriculum": [{"data": "a", "until_step": 5}, {"data": "b", "until_step": 5}]},
            "increase",
        ),
        ({"params": {"w": np.ones(2, complex)}}, "'w' is complex"),
        ({"params": {"w": np.ones(2, int)}}, "no floating-point array"),
        ({"model_state": {"flag": np.True_}}, "'flag' is bool"),
        ({"distributed": {"world_size": 2}}, "coordinator_addr"),
    ],
)
def test_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(**settings)


def test_a_misspelt_field_gets_the_near_one():
    with pytest.raises(ValueError, match=r"'batch_sise'. Did you mean 'batch_size'"):
        jd.TrainingParams(batch_sise=8)


TORCHRUN = {
    "RANK": "3",
    "WORLD_SIZE": "4",
    "MASTER_ADDR": "::1",
    "MASTER_PORT": "29500",
    "LOCAL_RANK": "1",
}


def test_torchruns_variables():
    assert spec_from_environment({}) == jd.ClusterSpec()
    assert spec_from_environment(TORCHRUN) == jd.ClusterSpec(4, 3, 1, "[::1]:29501")
    one_per_host = TORCHRUN | {"LOCAL_WORLD_SIZE": "1", "JAXDIST_PORT": "7"}
    assert spec_from_environment(one_per_host) == jd.ClusterSpec(4, 3, None, "[::1]:7")
    for change, message in [
        ({"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ({"RANK": "4"}, "rank=4"),
        ({"RANK": "x"}, "RANK='x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            spec_from_environment(TORCHRUN | change)


def test_start_up_calls_can_be_repeated_but_not_changed(monkeypatch):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda **arguments: calls.append(arguments))
    monkeypatch.setattr("jaxdist.cluster.startup.tune_cpu_process", lambda: None)
    jd.initialize()
    jd.simulate_devices(12)
    assert jd.make_mesh(local_group_size=4).shape == {"node": 3, "local": 4}
    assert not calls
    jd.initialize(cluster="auto")
    assert calls == [{}]
    with pytest.raises(ValueError, match="too late"):
        jd.simulate_devices(3)


def test_importing_is_light_and_every_export_exists():
    heavy = {"flax", "orbax", "pydantic", "grain", "typer"}
    code = f"import sys, jaxdist; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
    assert all(getattr(jd, name) for name in jd.__all__)
