"""The trainer for callers who compute their own gradients, against NumPy and one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.helpers import (
    AXES,
    assert_close,
    assert_same,
    batches,
    counting_compiles,
    loss,
    mesh_of,
    mlp,
    on_one_device,
    rows,
)
from tests.test_distributed import train

gradient = jax.jit(jax.grad(loss))


def make(optimizer=None, params=None, checkpoints=None, **settings):
    config = jd.DistributedConfig(**{"num_devices": 4} | settings)
    trainer = jd.GradientTrainer(config, optimizer or optax.adam(1e-2), checkpoints)
    trainer.register_model(mlp() if params is None else params)
    return trainer


def gradients(params, batch, sizes=(6, 6, 6, 6)):
    ends = np.cumsum(sizes)
    own = [gradient(params, rows(batch, end - n, end)) for n, end in zip(sizes, ends, strict=True)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *own)


def run(trainer, steps, params=None, sizes=(6, 6, 6, 6)):
    params = mlp() if params is None else params
    for batch in steps:
        trainer.train_step(gradients(jax.device_get(params), batch, sizes), sizes)
        params, count = trainer.apply_reduced_gradients(params)
        assert count == 3
    return params


@pytest.mark.parametrize(
    "settings", [{}, {"shard_optimizer_state": True, "sync_strategy": "Tree"}], ids=str
)
def test_uneven_weighted_gradients_train_as_one_device_does(settings):
    trainer = make(optax.lamb(1e-2), **settings)
    params = run(trainer, batches(3), sizes=(2, 10, 0, 12))
    assert_close(params, on_one_device(loss, mlp(), optax.lamb(1e-2), batches(3))[0])
    stats = trainer.get_training_stats()
    assert (stats.total_steps, stats.batch_sizes, stats.compression_ratio) == (3, (2, 10, 0, 12), 1)
    sharded = not optax.tree.get(trainer.state.optimizer, "mu")["w1"].is_fully_replicated
    assert sharded == bool(settings)


@pytest.mark.parametrize("compressor", [jd.PowerSGD(2), jd.TopK(ratio=0.1, on="gradient")], ids=str)
def test_it_reduces_as_the_optax_wrapper_does(compressor):
    trainer = make(
        optax.sgd(0.1),
        gradient_compression=compressor,
        sync_strategy="Hierarchical",
        local_group_size=2,
    )
    tx = jd.distributed(optax.sgd(0.1), AXES, compressor, jd.Hierarchical())
    assert_close(run(trainer, batches(3)), train(tx, mesh_of(4, 2), batches(3))[0], atol=1e-5)
    with counting_compiles() as compiles:
        result = trainer.train_step(gradients(mlp(), batches(1)[0]), (6, 6, 6, 6))
    assert not compiles and result.step == 4 and result.step_time > 0
    assert result.compression_ratio == jd.compression_plan(mlp(), compressor).ratio
    assert jd.TrainingStepResult.from_json(result.to_json()) == result


def test_the_mean_is_kept_until_it_is_taken_or_applied_and_nothing_is_donated():
    params = jax.device_put(mlp() | {"count": 3})
    trainer, given = make(params=params), jax.device_put(gradients(mlp(), batches(1)[0]))
    assert trainer.reduced_gradients is None and not trainer.checkpoint_due()
    trainer.train_step(given)
    assert_close(
        trainer.take_reduced_gradients(), jax.tree.map(lambda x: x.mean(0), given) | {"count": None}
    )
    assert trainer.take_reduced_gradients() is None
    trainer.train_step(given)
    kept, state = trainer.reduced_gradients, trainer.state
    updated, count = trainer.apply_reduced_gradients(params | {"other": "text"})
    assert (count, updated["count"], updated["other"]) == (3, 3, "text")
    with pytest.raises(ValueError, match="applied or taken"):
        trainer.apply_reduced_gradients(params)
    assert not any(x.is_deleted() for x in jax.tree.leaves((params, given, kept, state[:2])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w2": np.zeros((4, 32, 8), "f")}, r"'w2' is float32\[4, 32, 8\].*\[4, 32, 9\]"),
        ({"b1": np.zeros(32, "f")}, "'b1'.*a row for each device"),
        ({"b1": np.zeros((4, 32), "i")}, "'b1' is int32"),
        ({"b1": None}, "'b1' is registered"),
        ({"b2": np.zeros(4, "f")}, "'b2', which is no registered"),
    ],
)
def test_other_gradients_are_refused_by_name_and_change_nothing(change, message):
    trainer = make()
    with counting_compiles() as compiles, pytest.raises(ValueError, match=message):
        trainer.train_step(jax.tree.map(lambda x: np.stack([x] * 4), mlp()) | change)
    assert not compiles and trainer.get_training_stats().total_steps == 0


def test_applying_is_all_or_nothing():
    trainer, given = make(gradient_compression=jd.OneBit()), gradients(mlp(), batches(1)[0])
    for weights in ([1, 1, 1], [1, 1, 1, -1], [1, 1, 1, np.nan]):
        with pytest.raises(ValueError, match="weights="):
            trainer.train_step(given, weights)
    trainer.train_step(given)
    with pytest.raises(ValueError, match="'w2' is registered and has a gradient, but params lacks"):
        trainer.apply_reduced_gradients({name: mlp()[name] for name in ("w1", "b1")})
    params, count = trainer.apply_reduced_gradients(mlp())
    before, given["w1"][2, 0, 0] = trainer.state, np.inf
    assert count == 3 and trainer.train_step(given).metrics["skipped"]
    assert trainer.apply_reduced_gradients(params) == (params, 0)
    assert_same(trainer.state.optimizer, before.optimizer)
    assert_same(trainer.state.reduction.residual, before.reduction.residual)


def test_its_state_resumes_through_a_manager_on_other_devices_too(tmp_path):
    manager, settings = (
        jd.SmartCheckpointManager(tmp_path, save_steps=2),
        {"gradient_compression": jd.OneBit()},
    )
    first, params, due = make(checkpoints=manager, **settings), mlp(), []
    for batch in batches(2):
        params = run(first, [batch], params)
        due.append(first.checkpoint_due())
    assert due == [False, True]
    manager.create_checkpoint(2, (params, first.state))
    second, other = make(**settings), make(num_devices=2, **settings)
    loaded, second.state = manager.load_checkpoint(like=(params, second.state)).state
    with pytest.raises(ValueError, match="like=trainer"):
        other.state = second.state
    other.state = manager.load_checkpoint(like=(mlp(), other.state)).state[1]
    assert_close(*(t.state.reduction.residual.value["w1"].mean(0) for t in (first, other)))
    assert_same(run(second, batches(2), loaded), run(first, batches(2), params))
    assert second.get_training_stats().total_steps == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"local_steps": jd.DiLoCo()},
        {"async_param_updates": True},
        {"gradient_compression": jd.OneBit(on="update")},
        {"memory": jd.memory.Static(100)},
    ],
    ids=str,
)
def test_what_needs_the_parameters_is_refused(settings):
    with pytest.raises(ValueError, match="GradientTrainer"):
        make(**settings)


def test_batch_sizes_follow_telemetry():
    trainer = make(dynamic_batching=jd.DynamicBatching(adjustment_frequency=1, min_batch_size=4))
    given, adjusted = gradients(mlp(), batches(1)[0]), []
    for device in range(4):
        trainer.record_gpu_telemetry(device, jd.GpuTelemetrySample(1 if device == 2 else 0.2))
        adjusted.append(trainer.train_step(given, [7] * 4).batch_size_adjusted)
    assert adjusted == [False, False, False, True] and trainer.batch_sizes == (8, 8, 4, 8)
    assert not trainer.train_step(given, trainer.batch_sizes).batch_size_adjusted  # old samples
    for device in range(4):
        trainer.record_gpu_telemetry(device, jd.GpuTelemetrySample(0.1 + device / 5))
    for weights in ([3, 2, 2, 0], [0.5] * 4, None):  # no whole batch
        assert not trainer.train_step(given, weights).batch_size_adjusted
    assert trainer.batch_sizes == (8, 8, 4, 8)
    assert [trainer.train_step(given, [9] * 4).batch_size_adjusted for _ in "ab"] == [False, True]
    assert sum(trainer.batch_sizes) == 36


def test_the_search_beats_a_bad_rate_survives_failures_and_repeats():
    def search(seed):
        scores = []

        def trial(optimizer):
            scores.append(None)
            if len(scores) == 2:
                raise MemoryError
            scores[-1] = on_one_device(loss, mlp(), optimizer, batches(15))[1][-1]
            return scores[-1] if scores[-1] < 9 else np.nan

        trainer = make(optax.sgd(3e-3), auto_tuning=True)
        best = trainer.optimize_hyperparameters(trial, n_trials=9, seed=seed)
        assert best is trainer.optimizer
        return scores, trainer

    scores, trainer = search(0)
    np.testing.assert_equal(search(0)[0], scores)
    assert not all(score < 9 for score in scores[2:])
    resumed = make(optax.sgd(3e-3))
    resumed.state = trainer.state
    for each in (trainer, resumed):
        assert loss(run(each, batches(15)), batches(1)[0]) < 0.3 * scores[0]


def test_the_search_takes_a_space_and_needs_its_switch_and_a_trial():
    optimizer = optax.sgd(0.1)
    assert make(optimizer).optimize_hyperparameters(lambda _: 1 / 0) is optimizer
    trainer = make(optimizer, auto_tuning=True)
    with pytest.raises(ValueError, match="needs a trial"):
        trainer.optimize_hyperparameters()
    with pytest.raises(ValueError, match="All 2 trials"):
        trainer.optimize_hyperparameters(lambda _: jnp.nan, n_trials=2)
    kinds = {"sgd": optimizer, "adam": optax.adam(1e-2)}
    best = trainer.optimize_hyperparameters(
        lambda chosen: chosen is optimizer,
        space=lambda choice: kinds[choice.suggest_categorical("kind", list(kinds))],
        n_trials=6,
    )
    assert best is kinds["adam"]
    with pytest.raises(ValueError, match="register_model"):
        run(trainer, batches(1))
    trainer.register_model(mlp())
    with pytest.raises(ValueError, match="different searches"):
        make(best).state = trainer.state
    assert_close(run(trainer, batches(2)), on_one_device(loss, mlp(), best, batches(2))[0])


def test_without_a_manager_a_checkpoint_is_due_every_thousand_steps():
    trainer, due = jd.GradientTrainer(jd.DistributedConfig(num_devices=1), optax.sgd(0.1)), []
    trainer.register_model(np.ones(3, "f"))
    for _ in range(1001):
        step = trainer.train_step(np.ones((1, 3), "f")).step
        due += [step] * trainer.checkpoint_due()
    assert due == [1000]


def test_it_switches_to_a_faster_strategy_and_a_copy_of_its_state_keeps_that(monkeypatch):
    seconds = {jd.AllReduce(): 2.0, jd.Ring(): 1.0}
    monkeypatch.setattr("jaxdist.tuning.communication.time_strategies", lambda *_: seconds)
    trainer, copy = (make(adaptive_communication=True, bandwidth_monitor_interval=3) for _ in "ab")
    params = run(trainer, batches(6)[:2])
    assert not trainer.communication_patterns().p2p_frequency
    params = run(trainer, batches(6)[2:], params)
    assert trainer.plan.strategy == jd.Ring() and trainer.communication_patterns().p2p_frequency
    assert_close(params, on_one_device(loss, mlp(), optax.adam(1e-2), batches(6))[0])
    copy.state = trainer.state
    assert_same(run(copy, batches(1), params), run(trainer, batches(1), params))
    assert copy.communication_patterns().p2p_frequency
