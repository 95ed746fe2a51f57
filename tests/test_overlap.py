"""A step that is cut into parts gives what one program would."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxdist as jd
from jaxdist.collectives import wire
from jaxdist.monitor.programs import Program
from jaxdist.training import blueprint, cutting
from jaxdist.training.jaxprs import communicates, evaluate, is_product
from tests.helpers import (
    AXES,
    assert_close,
    assert_replicated,
    assert_same,
    batches,
    counting_compiles,
    deep,
    deep_loss,
    examples,
    mesh_of,
    on_one_device,
    snapshot,
    trainer_for,
)
from tests.processes import reported


@pytest.fixture
def cut_trainer(monkeypatch):
    """Makes a trainer that cuts even a small step on simulated devices."""
    monkeypatch.setattr(cutting, "WORTH_CUTTING", 1)
    monkeypatch.setattr(wire, "_LEAST_BUCKET_BYTES", 1)

    def make(function=deep_loss, optimizer=None, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(blueprint, "overlap_pays", lambda *_: True)
            return trainer_for(function, optimizer, deep(32), devices=2, **settings)

    return make


def early_parts(trainer):
    return next(iter(trainer._run.engine._overlap._cut_steps.values())).early


def test_it_trains_as_one_device_does_and_sends_before_the_backward_pass_ends(cut_trainer):
    trainer, steps = cut_trainer(), [*batches(2), examples(7), examples(24, 9)]
    losses = [trainer.step(batch).loss for batch in steps[:-1]]
    with counting_compiles() as compiles:
        losses.append(trainer.step(steps[-1]).loss)
    expected = on_one_device(deep_loss, deep(32), optax.adam(1e-2), steps)
    assert_close((trainer.params, losses), expected, atol=2e-5)
    assert_replicated(trainer.state)
    assert not compiles
    first, sends, second, *_ = early_parts(trainer)
    assert sends.sends and not first.sends and any(map(is_product, second.equations))


def test_on_one_core_the_first_send_is_launched_before_the_next_part(cut_trainer, monkeypatch):
    monkeypatch.setattr("jaxdist.training.overlap.has_one_core", lambda: True)
    trainer, launched, launch = cut_trainer(), [], Program.__call__

    def late_sender(program, *arguments):
        sends = threading.current_thread() is not threading.main_thread()
        time.sleep(0.05 * sends)
        launched.append(sends)
        return launch(program, *arguments)

    trainer.step(examples(24))
    monkeypatch.setattr(Program, "__call__", late_sender)
    trainer.step(examples(24))
    assert launched[:3] == [False, True, False]


@pytest.mark.parametrize(
    ("megabytes", "lengths"),
    [
        ([1] * 10, [3, 4, 3]),
        ([0, 8, 16, 6], [2, 1, 1]),
        ([9, 1], [1, 1]),
        ([1, 9], [2]),
        ([9], [1]),
    ],
    ids=str,
)
def test_groups_end_near_their_shares_and_little_is_not_sent_early(megabytes, lengths):
    groups = cutting._groups(list(range(len(megabytes))), [n << 20 for n in megabytes])
    assert [group.bit_count() for group in groups] == lengths


def with_statistics(params, batch, key, model_state):
    mean = lax.pmean(batch["x"].mean(0), AXES)
    dropped = (batch["x"] - mean) * jax.random.bernoulli(key, 0.9, batch["x"].shape)
    value = deep_loss(params, batch | {"x": dropped})
    metrics = lax.pmean({"a": batch["y"].mean(), "b": batch["y"].max()}, AXES)
    return jd.Output(value, weight=(batch["x"] > 0).sum(), metrics=metrics, model_state=mean)


@pytest.mark.parametrize(
    ("settings", "is_cut"),
    [
        ({"function": with_statistics, "model_state": np.zeros(12, "f")}, True),
        (
            {"gradient_compression": jd.RandomK(0.5, on="gradient"), "gradient_accumulation": 2},
            True,
        ),
        ({"gradient_compression": jd.Half(), "shard_optimizer_state": True}, True),
        ({"sync_strategy": jd.Ring()}, False),
        ({"gradient_compression": jd.PowerSGD(2)}, False),
    ],
    ids=["statistics", "accumulated", "half", "ring", "powersgd"],
)
def test_it_agrees_with_one_program_and_skips_a_bad_step(cut_trainer, settings, is_cut):
    settings = {"function": deep_loss, "optimizer": optax.sgd(0.1, 0.9)} | settings
    cut, whole = cut_trainer(**settings), trainer_for(params=deep(32), devices=2, **settings)
    for trainer in (cut, whole):
        for batch in batches(3):
            trainer.step(batch)
    assert bool(early_parts(cut)) == is_cut
    assert_close(*[(t.params, t.step(examples(24)).metrics) for t in (cut, whole)], atol=1e-4)
    counted = [t.get_training_stats().wire_bytes for t in (cut, whole)]
    assert counted[0] == pytest.approx(counted[1], rel=0.01)
    assert cut.communication_patterns().gradient_sync_frequency > 0

    before, bad = snapshot(cut), examples(24)
    bad["y"][-1, 0] = np.nan
    assert cut.step(bad).skipped
    assert_same((cut.params, cut.state.sync), (before.params, before.sync))


def test_a_step_on_the_update_or_under_a_memory_plan_stays_one_program(cut_trainer):
    for settings in ({"gradient_compression": jd.TopK()}, {"memory": jd.memory.Static(99)}):
        assert cut_trainer(**settings)._run.engine._overlap is None


def test_the_monitor_counts_the_collectives_of_every_part(cut_trainer):
    trainer = cut_trainer()
    for batch in batches(3):
        trainer.step(batch)
    patterns, sends = trainer.communication_patterns(), sum(s.sends for s in early_parts(trainer))
    assert sends == 3
    assert patterns.allreduce_frequency == pytest.approx(sends * patterns.gradient_sync_frequency)


def test_it_follows_settings_that_hold_in_the_calling_thread_alone(monkeypatch, cut_trainer):
    traces = []

    def function(params, batch, key=None):
        traces.append(jax.config.jax_default_matmul_precision)
        return deep_loss(params, batch)

    monkeypatch.setattr(blueprint, "overlap_pays", lambda *_: True)
    with jax.enable_x64():
        params, sgd = [x.astype(float) for x in deep(32)], optax.sgd(0.1)
        trainer = trainer_for(function, sgd, params, devices=2)
        for batch, precision in zip(batches(3), (None, None, "highest"), strict=True):
            with jax.default_matmul_precision(precision):
                trainer.step(batch)
        assert early_parts(trainer) and traces == [None, "highest"]
        expected = on_one_device(deep_loss, params, sgd, batches(3))[0]
        assert_close(trainer.params, expected, rtol=1e-12, atol=1e-13)


def test_a_callback_in_the_loss_runs_once_on_each_device(cut_trainer):
    calls = []

    def noisy(params, batch, key):
        jax.debug.callback(lambda: calls.append(1))
        return deep_loss(params, batch)

    assert np.isfinite(cut_trainer(noisy).step(examples(24)).loss)
    jax.effects_barrier()
    assert len(calls) == 2


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_of_any_program_give_its_results_and_never_communicate_at_once(seed, monkeypatch):
    monkeypatch.setattr(cutting, "WORTH_CUTTING", 1)
    random = np.random.default_rng(seed)
    operations = [
        lambda a, b: a @ b / 4,
        lambda a, b: jnp.sin(a + b),
        lambda a, b: a.T,
        lambda a, b: a * np.arange(4.0, dtype="f") / 3,
        lambda a, b: jnp.ones((4, 4)),
        lambda a, b: lax.cond(a.sum() > 0, lambda: a, lambda: -b),
    ]

    def program(*values):
        values = list(values)
        for kind, *pair in random.integers(1000, size=(30, 3)):
            values.append(operations[kind % 6](*(values[i % len(values)] for i in pair)))
            if kind % 50 == 0:
                values[-1] = lax.psum(values[-1], "node")
        sums = [lax.psum(values[i], "node") for i in random.integers(len(values), size=6)]
        return [*(jnp.cos(x) for x in sums), values[-1], values[0], 1.0]

    def compare(*given):
        traced = jax.make_jaxpr(program)(*given)
        jaxpr = traced.jaxpr
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *given], strict=True))
        handed, cut = dict(known), cutting.cut(jaxpr)
        for part in cut:
            own = {v: handed[v] for v in [*jaxpr.constvars, *part.inputs]}
            results = evaluate(part.equations, own, part.outputs)
            if part is not cut[-1]:
                handed.update(zip(part.outputs, results, strict=True))
        assert all(part.sends or not communicates(part.equations) for part in cut[1:])
        return results, jax.extend.core.jaxpr_as_fun(traced)(*given)

    mapped = jax.shard_map(
        compare, mesh=mesh_of(2, 1), in_specs=P(), out_specs=P(), check_vma=False
    )
    assert_close(*jax.jit(mapped)(*random.standard_normal((2, 4, 4), np.float32)))


def test_two_hosts_overlap_by_default_and_resume_exactly(tmp_path):
    (first,) = reported(1, "overlap", tmp_path)
    assert first["resumed"] == first["losses"] and first["sends"] == 3
    data = examples(40)
    steps = [jax.tree.map(lambda x, i=i: x[i : i + 8], data) for i in range(0, 40, 8)] * 2
    assert_close(first["losses"], on_one_device(deep_loss, deep(512), optax.sgd(0.01), steps)[1])
