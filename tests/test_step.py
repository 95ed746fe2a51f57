"""`Trainer.step`, against one-device JAX on the whole batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from tests.helpers import (
    AXES,
    assert_close,
    assert_replicated,
    assert_same,
    batches,
    counting_compiles,
    differs,
    examples,
    loss,
    mlp,
    on_one_device,
    predict,
    rows,
    snapshot,
    step_program,
    trainer_for,
)

SGD = optax.sgd(0.1, momentum=0.9)


def check_against_one_device(trainer, function, optimizer, steps, params=None, **tolerance):
    losses = [trainer.step(batch).loss for batch in steps]
    expected = on_one_device(function, params or mlp(), optimizer, steps)
    assert_close((trainer.params, losses), expected, **tolerance)
    assert_replicated(trainer.state.params)


@pytest.mark.parametrize("strategy", [jd.AllReduce(), jd.Hierarchical()], ids=str)
@pytest.mark.parametrize(("devices", "local"), [(1, 1), (2, 1), (3, 3), (6, 2), (8, 4), (12, 4)])
def test_exact_training_equals_one_device(strategy, devices, local):
    params = mlp() | {
        "gain": np.float32(1),
        "empty": np.zeros((0, 2), "f"),
        "shift": np.zeros(9, jnp.bfloat16),
    }

    def function(params, batch, key=None):
        return (
            params["gain"] * loss(params, batch)
            + params["empty"].sum()
            + params["shift"].astype("f").sum() / 64
        )

    trainer = trainer_for(
        function, SGD, params, devices=devices, local_group_size=local, sync_strategy=strategy
    )
    check_against_one_device(trainer, function, SGD, batches(3), params)
    assert trainer.params["shift"].dtype == jnp.bfloat16
    assert trainer.get_training_stats().compression_ratio == 1


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def awkward_loss(params, batch, key=None):
    def add(total, row):
        value = loss(jax.tree.map(halve_gradient, params), row)
        return total + lax.cond(row["x"][0] > 0, lambda: value, lambda: 0.0), None

    return lax.scan(add, 0.0, batch)[0] / len(batch["x"])


def test_a_loss_with_scan_cond_and_custom_vjp_runs_unchanged():
    steps = [*batches(2), examples(7)]
    check_against_one_device(trainer_for(awkward_loss, SGD), awkward_loss, SGD, steps)


def test_a_pmean_left_in_the_loss_changes_nothing():
    trainer = trainer_for(lambda *a: lax.pmean(loss(*a), AXES), SGD, local_group_size=2)
    check_against_one_device(trainer, loss, SGD, [*batches(2), examples(7)])
    assert_close(trainer.evaluate(examples(7))["loss"], loss(trainer.params, examples(7)))


def masked(params, batch, key=None):
    """Its mean, and so its gradient, is NaN where no item is valid."""
    error, valid = predict(params, batch["x"]) - batch["y"], batch["valid"]
    mae = (jnp.abs(error) * valid).sum() / valid.sum()
    return jd.Output(
        (error**2 * valid).sum() / valid.sum(), weight=valid.sum(), metrics={"mae": mae}
    )


def ragged(count, seed=0):
    valid = np.arange(9) < np.random.default_rng(seed).integers(1, 10, (count, 1))
    valid[: count // 3] = False  # whole devices and micro-batches
    return examples(count, seed) | {"valid": valid}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation": 3},
        {"gradient_accumulation": 2, "devices": 6, "local_group_size": 3},
        {"gradient_compression": jd.Selective(jd.PowerSGD(1), start_step=9)},
    ],
    ids=str,
)
def test_any_split_weighs_by_valid_items(settings):
    trainer, steps = trainer_for(masked, SGD, **settings), [ragged(24), ragged(23, 1), ragged(3, 2)]
    check_against_one_device(trainer, lambda p, b: masked(p, b).loss, SGD, steps)
    expected = masked(trainer.params, steps[1])
    assert_close(trainer.evaluate(steps[1]), {"loss": expected.loss, **expected.metrics})
    assert_close(trainer.step(steps[1]).metrics, expected.metrics)


def test_a_batch_without_weight_changes_nothing():
    trainer = trainer_for(masked, gradient_compression=jd.OneBit())
    trainer.step(ragged(24))
    before = snapshot(trainer)
    assert trainer.step(ragged(24) | {"valid": np.zeros((24, 9), bool)}).skipped
    assert_same(snapshot(trainer)[1:], before[1:])


def test_a_light_step_does_not_magnify_the_residual():
    def move(scale):
        def function(params, batch, key):
            return jd.Output(loss(params, batch), weight=batch["weight"].sum())

        trainer = trainer_for(function, SGD, gradient_compression=jd.PowerSGD(1))
        for batch, weight in zip(batches(2), (1, scale), strict=True):
            trainer.step(batch | {"weight": np.full(24, weight, "f")})
        return trainer.params

    assert_close(move(1e-3), move(1), atol=1e-5)


def with_state(params, batch, key, model_state):
    state = {
        "mean": 0.9 * model_state["mean"] + 0.1 * batch["x"].mean(0),
        "seen": model_state["seen"] + 1,
    }
    return jd.Output(loss(params, batch), metrics={"odd": jnp.nan}, model_state=state)


STATE = {"mean": np.zeros(12, "f"), "seen": np.int32(2**25)}


def test_model_state_is_averaged_and_a_bad_metric_skips_nothing():
    trainer, (batch,) = (
        trainer_for(with_state, model_state=STATE, gradient_accumulation=2),
        batches(1),
    )
    result = trainer.step(batch)
    assert np.isnan(result.metrics["odd"]) and not result.skipped
    assert_close(trainer.model_state["mean"], 0.1 * batch["x"].mean(0))
    assert trainer.model_state["seen"] == 2**25 + 1
    assert_replicated(trainer.state.model_state)
    with pytest.raises(ValueError, match="eval_fn"):
        trainer.evaluate(batch)


@pytest.mark.parametrize(
    "compressor",
    [None, jd.PowerSGD(2), jd.Quantize(), jd.OneBit(), jd.RandomK(on="gradient")],
    ids=str,
)
def test_one_bad_value_on_one_device_costs_exactly_one_step(compressor):
    trainer = trainer_for(
        with_state, model_state=STATE, gradient_compression=compressor, ema_decay=0.5, grad_clip=1
    )
    trainer.step(examples(24))
    for step, bad in enumerate((np.nan, np.inf), 2):
        before, batch = snapshot(trainer), examples(24, 1)
        batch["y"][-1, 0] = bad
        result = trainer.step(batch)
        assert (result.step, result.skipped) == (step, True)
        assert_same(snapshot(trainer)[1:], before[1:])
    assert not trainer.step(examples(24)).skipped
    assert differs(trainer.params, before.params)
    assert trainer.get_training_stats().skipped_steps == 2


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_compression": jd.OneBit()}, {"local_steps": jd.DiLoCo(2)}], ids=str
)
def test_steps_that_keep_failing_stop_the_run_and_name_the_leaf(settings):
    def function(params, batch, key):
        return loss(params, batch) + jnp.sqrt(0 * params["w2"][0, 0])

    trainer = trainer_for(function, batch_size=24, max_steps=100, grad_clip=1, **settings)
    with pytest.raises(jd.NonFiniteError, match="gradient of 'w2'"):
        trainer.fit(examples(48))
    assert_same(trainer.params, mlp())


def test_clipping_and_accumulation_use_the_reduced_gradient_and_one_all_reduce():
    trainer = trainer_for(masked, SGD, grad_clip=0.1, gradient_accumulation=3)
    text = step_program(trainer, ragged(24)).lower().compile().as_text()
    assert len(re.findall(r" all-reduce(-start)?\(", text)) == 1
    clipped, steps = (
        optax.chain(optax.clip_by_global_norm(0.1), SGD),
        [ragged(24, 1), ragged(24, 2)],
    )
    check_against_one_device(trainer, lambda p, b: masked(p, b).loss, clipped, steps)
    norm = optax.tree.norm(jax.grad(lambda p: masked(p, steps[0]).loss)(trainer.params))
    assert_close(trainer.step(steps[0]).grad_norm, norm)


def test_power_sgd_takes_two_collectives_and_reports_the_plans_bytes():
    trainer = trainer_for(gradient_compression=jd.PowerSGD(2), devices=2)
    assert step_program(trainer, examples(24)).lower().as_text().count("all_reduce") == 2
    trainer.step(examples(24))
    stats = trainer.get_training_stats()
    assert stats.compression_ratio == (2 * (12 + 32) + 2 * (32 + 9) + 32) / (12 * 32 + 32 * 9 + 32)
    assert stats.wire_bytes == 4 * (202 + 1 + 2)  # with the loss and two flags
    assert jd.TrainingStats.from_json(stats.to_json()) == stats


def test_keys_differ_between_devices_micro_batches_steps_and_seeds():
    def function(params, batch, key):  # the gradient keeps each row's random number
        return (params[batch] * jax.random.uniform(key)).mean()

    def draws(seed):
        trainer = trainer_for(
            function, optax.sgd(8), np.zeros(16, "f"), gradient_accumulation=2, seed=seed
        )
        trainer.step(np.arange(8))
        trainer.step(np.arange(8, 16))
        return trainer.params.tolist()

    assert len({*draws(0), *draws(1)}) == 32
    assert draws(0) == draws(0)


def test_it_compiles_once_per_batch_shape():
    trainer = trainer_for(
        gradient_compression=jd.PowerSGD(2), lr_scheduler="cosine", max_steps=9, ema_decay=0.9
    )
    with counting_compiles() as compiles:
        for batch in [*batches(3), examples(7), examples(24), examples(7)]:
            assert trainer.step(batch).loss > 0
        assert differs(trainer.params, mlp())
    assert len(compiles) == 2


def test_it_copies_what_it_is_given_and_what_it_gives():
    tied = jnp.asarray(mlp()["b1"])
    params = jax.tree.map(jnp.asarray, mlp()) | {"b1": tied, "twin": tied}
    trainer, buffer = trainer_for(optimizer=SGD, params=params), examples(24)
    early = trainer.params
    for batch in batches(6):
        jax.tree.map(np.copyto, buffer, batch)
        trainer.step(buffer)
    assert_same(early, params)
    assert_close(trainer.params, on_one_device(loss, params, SGD, batches(6))[0])


def test_donate_takes_over_the_parameters_but_not_on_bad_input():
    params = jax.tree.map(jnp.asarray, mlp())
    with pytest.raises(ValueError, match="batch_size=10"):
        trainer_for(params=params, donate=True, batch_size=10)
    assert_same(params, mlp())
    trainer = trainer_for(optimizer=SGD, params=params, donate=True)
    assert all(leaf.is_deleted() for leaf in params.values())
    check_against_one_device(trainer, loss, SGD, batches(2))


def test_frozen_arrays_are_neither_trained_sent_nor_compiled_in():
    def function(params, batch, key, frozen):
        return loss(params | {"w1": frozen["w1"][:12]}, batch)

    frozen = {"w1": np.tile(mlp()["w1"], (2000, 1))}
    params = {name: mlp()[name] for name in ("b1", "w2")}
    trainer = trainer_for(function, SGD, params, frozen=frozen, devices=2)
    assert len(step_program(trainer, examples(24)).lower().as_text()) < 10**5
    check_against_one_device(
        trainer, lambda p, b: function(p, b, None, frozen), SGD, batches(2), params
    )
    assert trainer.get_training_stats().wire_bytes == 2 * 4 * (32 + 32 * 9 + 1)


def test_the_moving_average():
    trainer, expected = trainer_for(ema_decay=0.9), mlp()
    for batch in batches(3):
        trainer.step(batch)
        expected = jax.tree.map(lambda e, p: 0.9 * e + 0.1 * p, expected, trainer.params)
    assert_close(trainer.ema_params, expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.polyak_sgd(),
        optax.lbfgs(),
        optax.adam(1e-2, mu_dtype=jnp.bfloat16),
        optax.noisy_sgd(0.1, key=0),
    ],
    ids=["needs the loss", "line search", "own dtype", "own key"],
)
def test_any_optax_optimizer(optimizer, tmp_path):
    trainer, params = trainer_for(optimizer=optimizer, output_dir=tmp_path), mlp()

    @jax.jit
    def step(params, state, batch):
        value, grad = jax.value_and_grad(loss)(params, batch)
        extra = {"value": value, "grad": grad, "value_fn": lambda p: loss(p, batch)}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in batches(2):
        trainer.step(batch)
        trainer.save()
        trainer.restore()
        params, state = step(params, state, batch)
    assert_close(trainer.params, params, atol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(1e-2),
        optax.lamb(1e-2),
        optax.contrib.muon(1e-2),
        optax.masked(optax.adam(1e-2), {"w1": True, "b1": False, "w2": True}),
    ],
    ids=["adamw", "lamb", "muon", "masked"],
)
def test_a_sharded_optimizer_gives_the_same_parameters_in_a_share_of_the_memory(optimizer):
    trainer = trainer_for(
        optimizer=optimizer, devices=8, local_group_size=4, shard_optimizer_state=True
    )
    check_against_one_device(trainer, loss, optimizer, batches(3), atol=2e-5)
    arrays = [x for x in jax.tree.leaves(trainer.state.sync.optimizer) if x.size > 3]
    assert (
        4 * sum(x.addressable_data(0).nbytes for x in arrays) == sum(x.nbytes for x in arrays) > 0
    )


def test_deterministic_runs_are_identical_and_ask_xla_for_it(monkeypatch):
    options, jit = [], jax.jit
    monkeypatch.setattr(
        jax, "jit", lambda f, **k: options.append(k.get("compiler_options")) or jit(f, **k)
    )

    def run():
        trainer = trainer_for(
            deterministic=True, gradient_compression=jd.RandomK(), batch_size=8, epochs=2
        )
        return [row["loss"] for row in trainer.fit(examples(16))], trainer.params

    assert_same(run(), run())
    assert any(option and option["xla_gpu_exclude_nondeterministic_ops"] for option in options)


@pytest.mark.parametrize(
    ("settings", "batch", "message"),
    [
        ({}, examples(10), "10 examples does not divide among 4 devices.*8 or 12"),
        ({}, examples(8) | {"y": np.zeros((7, 9))}, "x has 8, y has 7"),
        ({}, rows(examples(8), 0, 0), "empty"),
        ({}, examples(8) | {"text": ["a"] * 8}, "'text'.*tokenise"),
        ({}, examples(8) | {"id": np.full(8, 2**40)}, "'id'.*do not fit int32"),
        (
            {"function": lambda p, b, k: predict(p, b["x"])},
            examples(8),
            r"scalar, not shape \(2, 9\)",
        ),
        ({"function": lambda p, b, k: (loss(p, b), {})}, examples(8), r"not tuple.*jd\.Output"),
        (
            {"function": lambda p, b, k, model_state: loss(p, b), "model_state": STATE},
            examples(8),
            "model_state 'mean'",
        ),
        ({"checkpoints": 2}, examples(8), r"jd\.sequential"),
        ({"lr_scheduler": "linear"}, examples(8), "max_steps"),
    ],
)
def test_a_bad_step_is_refused_before_it_compiles_and_loses_nothing(settings, batch, message):
    trainer = trainer_for(**settings)
    with counting_compiles() as compiles, pytest.raises(ValueError, match=message):
        trainer.step(batch)
    assert not compiles
    assert_same(trainer.params, mlp())


@pytest.mark.parametrize("compressor", [None, jd.Quantize(8)])
def test_more_leaves_of_the_same_shapes_need_no_more_kernels(compressor):
    def function(params, batch, key):
        return loss(params[0], batch) + sum(x.mean() for x in params[1:])

    def kernels(count):
        params = [mlp(), *[np.ones((16, 32), "f"), np.ones(32, "f")] * count]
        trainer = trainer_for(function, params=params, devices=2, gradient_compression=compressor)
        text = step_program(trainer, examples(8)).lower().compile().as_text()
        bodies = re.findall(r"^%(?:fused|wrapped)\S* .*?^}", text, re.S | re.M)
        return len({re.sub(r"%[\w.-]+|param_[\d.]+|, metadata=.*", "", body) for body in bodies})

    assert 10 < kernels(20) < kernels(4) + 16


def test_a_bad_step_of_very_many_leaves_changes_nothing():
    def function(params, batch, key=None):
        return jnp.sin(jnp.stack(params) * batch["x"].mean(0)).mean()

    params, (good, bad) = [np.ones(12, "f")] * 130, batches(2)
    bad["x"][0] = np.nan
    trainer = trainer_for(function, optax.sgd(0.1, 0.9), params, devices=1)
    assert [trainer.step(batch).skipped for batch in (good, bad, good)] == [False, True, False]
    assert_close(
        trainer.params, on_one_device(function, params, optax.sgd(0.1, 0.9), [good] * 2)[0]
    )
