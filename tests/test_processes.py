"""Real processes on loopback, started from torchrun's variables."""

import sys

import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.helpers import (
    AXES,
    assert_close,
    batches,
    examples,
    loss,
    mesh_of,
    mlp,
    on_one_device,
    trainer_for,
)
from tests.processes import free_port, reported, running
from tests.test_distributed import train


def job(*arguments):
    """Runs `tests.jobs` as two processes of two devices, and returns what each reported."""
    first = reported(2, *arguments)
    return [
        jax.tree.map(np.array, result, is_leaf=lambda x: isinstance(x, list)) for result in first
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_compression": jd.PowerSGD(2), "sync_strategy": jd.Hierarchical()},
        {"gradient_compression": jd.Quantize(8), "async_param_updates": True},
    ],
    ids=["powersgd", "delayed"],
)
def test_two_hosts_train_and_resume_as_simulated_nodes_do(settings, tmp_path):
    config = jd.DistributedConfig(**settings).to_json()
    job("train", tmp_path / "hosts", config, 1)
    (result,) = job("train", tmp_path / "hosts", config, 2)
    for epochs in (1, 2):
        simulated = trainer_for(
            batch_size=8, epochs=epochs, local_group_size=2, output_dir=tmp_path / "one", **settings
        )
        history = simulated.fit(examples(27), examples(11, 1))
    assert result["mesh"].tolist() == [2, 2]
    assert_close(
        (result["params"], result["validation"]),
        (simulated.params, history[-1]["validation"]["loss"]),
        atol=1e-3,
    )
    assert [row["wire_bytes"] for row in jd.read_history(tmp_path / "hosts")] == [
        row["wire_bytes"] for row in history
    ]


@pytest.mark.slow
def test_each_process_can_pass_its_share_and_unequal_shares_end_together():
    (result,) = job("shares")
    assert result["steps"] == 10
    params = on_one_device(loss, mlp(), optax.sgd(0.1), batches(10))[0]
    assert_close(
        (result["params"], result["validation"]),
        (params, np.mean([loss(params, b) for b in batches(2)])),
    )


@pytest.mark.slow
def test_processes_that_disagree_all_get_an_error():
    errors = {str(result["name"]): str(result["error"]) for result in job("disagreements")}
    assert "starting parameters" in errors["params"] and "settings" in errors["settings"]
    assert all(
        "per_process_batches" in errors[name] for name in ("arrays", "stream", "step", "shares")
    )
    assert all("unequal amounts" in errors[name] for name in ("sizes", "evaluation"))


@pytest.mark.slow
def test_an_own_loop_on_two_hosts():
    (result,) = job("own_loop")
    tx = jd.distributed(optax.sgd(0.1), AXES, jd.PowerSGD(2), jd.Hierarchical())
    params, state = train(tx, mesh_of(4, 2), batches(2))
    assert_close(
        result, {"params": params, "residual": np.mean(state.reduction.residual.value["w1"], 0)}
    )


@pytest.mark.slow
def test_the_gradient_trainer_and_the_tuners_on_two_hosts(tmp_path):
    (result,) = job("gradients_and_uneven_work", tmp_path)
    expected = on_one_device(loss, mlp(), optax.sgd(0.1), batches(2))[0]
    assert_close((result["params"], result["uneven"]), (expected, expected))
    assert result["sizes"].tolist() == [2, 4, 8, 10, 8, 8, 4, 4] and result["chosen"] == 8


def test_training_params_can_name_the_job():
    script = """
import sys, optax, jaxdist as jd
from tests.helpers import examples, loss, mlp
job = {"world_size": 2, "rank": int(sys.argv[1]), "coordinator_addr": sys.argv[2], "backend": "cpu"}
trainer = jd.Trainer(loss, mlp(), optax.sgd(0.1), training=jd.TrainingParams(distributed=job))
print("LOSS", trainer.mesh.shape["node"], trainer.step(examples(48)).loss)
"""
    command, address = [sys.executable, "-c", script], f"localhost:{free_port()}"
    with running([*command, 0, address]) as first, running([*command, 1, address]) as second:
        for process in (first, second):
            output, errors = process.communicate(timeout=120)
            assert process.returncode == 0, errors
            nodes, value = output.partition("LOSS")[2].split()
            assert nodes == "2"
            assert_close(float(value), loss(mlp(), examples(48)))


def test_a_backend_that_jax_does_not_run_on_is_refused():
    jax.devices()
    before = jax.config.jax_platforms
    try:
        with pytest.raises(ValueError, match="backend='tpu', but JAX already runs on cpu"):
            jd.initialize({"backend": "tpu"})
    finally:
        jax.config.update("jax_platforms", before)
