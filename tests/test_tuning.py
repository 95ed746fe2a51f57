"""Memory plans, dynamic batching, adaptive strategies and the advisor."""

import logging
import math
import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies

import jaxdist as jd
from benchmarks.network import ROOT, results_in
from jaxdist.memory import Adaptive, Balanced, Dynamic, Elastic, Priority, Reading, Static
from jaxdist.tuning import communication
from tests.helpers import (
    assert_close,
    assert_same,
    batches,
    counting_compiles,
    examples,
    loss,
    mlp,
    on_one_device,
    snapshot,
    step_program,
    trainer_for,
)

Sample = jd.GpuTelemetrySample
LAYERS = np.random.default_rng(0).standard_normal((9, 16, 16), "f") / 4
ROWS = np.random.default_rng(1).standard_normal((32, 512, 16), "f")


def deep(params, batch, key=None):
    return jnp.mean(jd.sequential(lambda w, x: jnp.sin(x @ w), params, batch) ** 2)


@pytest.fixture(scope="module")
def expected():
    return on_one_device(deep, LAYERS, optax.sgd(1.0), [ROWS] * 4)[0]


def planned(memory, steps=1, usage=None, **settings):
    """A trainer of two nodes after some steps, with this share of each node's memory in use."""
    settings = {"devices": 2, "local_group_size": 1, "bandwidth_monitor_interval": 2} | settings
    trainer = trainer_for(deep, optax.sgd(1.0), LAYERS, memory=memory, **settings)
    for step in range(steps):
        for device, share in enumerate(usage if usage and step else ()):
            trainer.record_gpu_telemetry(device, Sample(memory_usage=share))
        trainer.step(ROWS)
    return trainer


@pytest.fixture
def node_of_20_mb(monkeypatch):
    monkeypatch.setattr("jaxdist.training.budgeting._host_megabytes", lambda: 40)


def test_a_budget_is_kept_with_the_same_gradient_and_an_impossible_one_names_the_least(expected):
    with pytest.raises(ValueError, match=r"0\.5 MB a node.*would is \d+ MB") as refused:
        planned(Static(0.5))
    least, layouts = int(re.search(r"(\d+) MB\.$", str(refused.value))[1]), []
    for budget in (100, 6, least):
        trainer = planned(Static(budget), 4)
        assert_close(trainer.params, expected)
        assert trainer.plan.planned_mb <= budget
        layouts.append((trainer.plan.layout.micro_batches, trainer.plan.layout.recompute))
    assert layouts[0] == (1, False) and layouts[1] == (4, False) and layouts[2][1]
    assert trainer.plan.steps_ahead < 4
    assert trainer.evaluate(ROWS)["loss"] == pytest.approx(float(deep(expected, ROWS)), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "usage", "acted"),
    [
        (Static(16), (1, 1), lambda p: p.budget_mb == 16 and p.layout.micro_batches == 1),
        (Elastic(0.5, 9), None, lambda p: 0.5 < p.planned_mb < 2 and p.layout.recompute),
        (Dynamic(0.8, 1), (1, 1), lambda p: p.layout.micro_batches > 1 and not p.batch_sizes),
        (Balanced(0.1), (0.9, 0.6), lambda p: p.batch_sizes[0] < p.batch_sizes[1]),
        (Balanced(0.4), (0.9, 0.6), lambda p: p.layout.micro_batches == 1 and not p.batch_sizes),
        (Adaptive(1, 2), (0.25, 0.25), lambda p: p.budget_mb == pytest.approx(5.5, rel=0.01)),
        (
            Priority({"activations": 1, "prefetch": 3}),
            None,
            lambda p: p.layout.micro_batches > 1 and p.steps_ahead == 4 and not p.background_saves,
        ),
        (
            Priority({"activations": 99, "checkpoint": 1}),
            None,
            lambda p: p.layout.micro_batches == 1 and not p.steps_ahead and p.background_saves,
        ),
    ],
    ids=lambda x: type(x).__name__,
)
def test_each_strategy_acts_its_own_way_on_the_same_gradient(
    memory, usage, acted, expected, node_of_20_mb
):
    trainer = planned(memory, 4, usage)
    assert acted(trainer.plan), trainer.plan
    assert_close(trainer.params, expected)
    assert jd.DistributedConfig.from_json(trainer.config.to_json()) == trainer.config


def test_the_moving_budgets_move_by_their_factors():
    reading = Reading(1000, (0.9, 0.5), peak=0.5, planned_mb=600, budget_mb=800)
    assert Dynamic(0.8, 0.1).budget(reading).mb == pytest.approx(800 + 0.1 * (500 - 800))
    assert Adaptive(0.5).budget(reading).mb == pytest.approx((800 + 550) / 2)
    assert Balanced(0.3).budget(reading).mb == pytest.approx(600 - 100)
    assert Balanced(0.1).budget(reading._replace(utilization=(0.1, 0.3))).mb > 1000
    assert Balanced(0.1).budget(reading._replace(utilization=(0.3, 0.3))).node_costs == (1, 1)
    assert Dynamic(0.7).budget(Reading(1000)).mb == 700


def test_a_tight_budget_shards_the_optimizer_but_never_splits_batch_statistics():
    params = {"w": np.ones((1000, 250), "f")}

    def make(budget, **more):
        def function(params, batch, key, **state):
            return jd.Output(jnp.sin(batch @ params["w"]).mean(), **state)

        trainer = trainer_for(function, params=params, memory=Static(budget), **more)
        trainer.step(np.ones((64, 1000), "f"))
        return trainer

    roomy = make(999)
    tight = make(roomy.plan.planned_mb - 1)
    assert not roomy.plan.layout.shard_optimizer_state and tight.plan.layout.shard_optimizer_state
    assert_close(tight.params, roomy.params)
    with pytest.raises(ValueError, match="No plan fits"):
        trainer_for(
            lambda p, b, k, model_state: jd.Output(
                jnp.sin(jnp.sin(b @ p[0]) @ p[1]).mean(), model_state=model_state
            ),
            params=LAYERS,
            model_state=0.0,
            devices=1,
            memory=Static(2),
        ).step(ROWS)


def test_dynamic_batching_keeps_the_gradient_compiles_once_and_survives_a_resume(tmp_path):
    def make():
        rule = jd.DynamicBatching(adjustment_frequency=2, max_batch_size=9)
        return trainer_for(optimizer=optax.sgd(0.1), dynamic_batching=rule, output_dir=tmp_path)

    trainer, sizes, steps = make(), [], [*batches(8), examples(7)]
    busy = {0: [0.9, 0.45, 0.45], 2: [0.9, 0.45, 0.45, 0.45], 4: [0.2, 0.9, 0.9, 0.9]}
    with counting_compiles() as compiles:
        for number, batch in enumerate(steps[:8]):
            for device, share in enumerate(busy.get(number, ())):
                trainer.record_gpu_telemetry(device, Sample(share))
            trainer.step(batch)
            sizes.append(trainer.get_training_stats().batch_sizes)
    assert sizes[::2] == [(6, 6, 6, 6), (6, 6, 6, 6), (3, 7, 7, 7), (9, 5, 5, 5)]
    assert compiles.count("jit(run)") == 2
    trainer.save()
    resumed = make()
    resumed.restore()
    for each in (trainer, resumed):
        each.step(steps[0])
        assert each.get_training_stats().batch_sizes == (9, 5, 5, 5)
        each.step(steps[8])
    assert_same(snapshot(resumed), snapshot(trainer))
    assert_close(
        trainer.params,
        on_one_device(loss, mlp(), optax.sgd(0.1), [*steps[:8], steps[0], steps[8]])[0],
    )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    busy=strategies.lists(strategies.floats(0.01, 1), min_size=2, max_size=9),
    units=strategies.integers(1, 8),
    unit=strategies.integers(1, 5),
    slack=strategies.integers(0, 9),
)
def test_new_batch_sizes_keep_the_total_and_the_limits_and_are_faster(busy, units, unit, slack):
    even = units * unit
    rule = jd.DynamicBatching(min_batch_size=max(even - slack, 1), max_batch_size=even + slack)
    if chosen := rule.rebalance([even] * len(busy), busy, unit):
        sizes = np.array(chosen[0])
        assert sizes.sum() == even * len(busy) and not (sizes % unit).any()
        assert rule.min_batch_size <= sizes.min() and sizes.max() <= rule.max_batch_size
        assert (sizes * busy).max() < even * max(busy) and min(busy) < 0.85


def test_uneven_work_is_refused_for_a_loss_with_a_collective():
    trainer = trainer_for(
        lambda params, batch, key: jax.lax.pmean(loss(params, batch), ("node", "local")),
        dynamic_batching=jd.DynamicBatching(),
    )
    with counting_compiles() as compiles, pytest.raises(ValueError, match="contains a collective"):
        trainer.step(examples(24))
    assert not compiles


def test_a_strategy_is_switched_for_a_clear_gain_rarely_and_stays_after_a_resume(
    tmp_path, monkeypatch, caplog
):
    link = {"seconds": 1.0, "AllReduce": 1.19, "Ring": 1.0}
    monkeypatch.setattr("jaxdist.monitor.link.Link.replay", lambda *_: link["seconds"])
    timed = communication.time_strategies
    monkeypatch.setattr(
        communication,
        "time_strategies",
        lambda *a: {s: link.get(type(s).__name__, 9) for s in timed(*a)},
    )

    def make():
        settings = {"adaptive_communication": True, "bandwidth_monitor_interval": 5}
        return trainer_for(optimizer=optax.sgd(0.05), output_dir=tmp_path, **settings)

    trainer, used = make(), {}
    changes = {6: {"seconds": 2.0, "AllReduce": 1.2}, 12: {"seconds": 4.0, "Tree": 0.5}}
    with caplog.at_level(logging.INFO, "jaxdist"):
        for number, batch in enumerate(batches(62), 1):
            link |= changes.get(number, {})
            trainer.step(batch)
            used.setdefault(trainer.plan.strategy, number)
    assert used == {None: 1, jd.Ring(): 10, jd.Tree(): 60} and "Ring() summed in" in caplog.text
    assert_close(trainer.params, on_one_device(loss, mlp(), optax.sgd(0.05), batches(62))[0])
    trainer.save()
    resumed = make()
    resumed.restore()
    resumed.step(examples(24))
    assert resumed.plan == trainer.plan and resumed.communication_patterns().p2p_frequency


def test_a_memory_plan_survives_a_resume(tmp_path):
    first = planned(Static(6), 2, output_dir=tmp_path)
    first.save()
    second = planned(Static(6), 0, output_dir=tmp_path)
    with counting_compiles() as compiles:
        second.restore()
        second.step(ROWS)
    first.step(ROWS)
    assert second.plan == first.plan and compiles.count("jit(run)") == 1
    assert_same(second.params, first.params)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Priority({"activations": -1}), "priority_weights"),
        (lambda: Priority({"activations": 1, "prefech": 1}), "'prefech'. Did you mean 'prefetch'"),
        (lambda: Priority({"prefetch": 1}), "'activations'"),
        (lambda: Dynamic(80), "target_utilization=80"),
        (lambda: Balanced(-0.1), "rebalance_threshold"),
        (lambda: Adaptive(2), "learning_rate=2"),
        (lambda: Static(math.nan), "allocation_per_node_mb"),
        (lambda: Elastic(1, -1), "max_overflow_mb"),
        (
            lambda: jd.DynamicBatching(min_batch_size=9, max_batch_size=8),
            "min_batch_size=9 is above",
        ),
        (lambda: jd.DynamicBatching(target_utilization=1.5), "target_utilization"),
        (lambda: trainer_for(memory=Static(9), checkpoints=2), "memory cannot.*checkpoints"),
        (lambda: trainer_for(memory=Static(9), gradient_accumulation=2), "memory cannot.*accum"),
        (lambda: trainer_for(memory=Dynamic(), deterministic=True), "Dynamic.*deterministic"),
        (lambda: trainer_for(adaptive_communication=True, deterministic=True), "deterministic"),
        (
            lambda: trainer_for(adaptive_communication=True, gradient_compression=True),
            "adaptive.*compression",
        ),
        (lambda: trainer_for(dynamic_batching={}, local_steps={}), "dynamic_batching.*local_steps"),
        (
            lambda: trainer_for(dynamic_batching={"min_batch_size": 7}).step(examples(24)),
            "6 examples",
        ),
        (lambda: jd.advise(loss, mlp(), optax.sgd(1), examples(24), hosts=4), "needs link_mbit_s"),
        (
            lambda: jd.advise(loss, mlp(), optax.sgd(1), examples(24), link_mbit_s=0),
            "link_mbit_s=0",
        ),
    ],
)
def test_refused_by_name(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_the_advisor_predicts_the_bytes_that_a_real_mesh_sends():
    def function(params, batch, key):
        return jnp.sin(batch @ params).mean()

    params, batch = jnp.ones((512, 512)) / 512, np.random.default_rng(0).random((12, 512), "f")
    own = {"ours": jd.DistributedConfig.slow_link(local_steps=jd.DiLoCo(4))}
    options = {"config": jd.DistributedConfig(num_devices=1), "candidates": own, "hosts": 6}
    advice = jd.advise(function, params, optax.adam(0.1), batch[:2], link_mbit_s=1, **options)
    assert [c.name for c in advice.candidates] == ["ours", "Half()", "exact"]
    assert "PREDICTION" in repr(advice) and advice.config == own["ours"] == eval(advice.best.code)
    assert jd.Advice.from_json(advice.to_json()) == advice and (params == 1 / 512).all()
    for candidate in advice.candidates:
        config = candidate.config.replace(num_devices=6, local_group_size=1)
        trainer = jd.Trainer(function, params, optax.adam(0.1), config)
        for _ in range(4):
            trainer.step(batch)
        assert candidate.wire_bytes == pytest.approx(
            trainer.get_training_stats().wire_bytes / 4, abs=1
        )
    assert advice["exact"].communication_time == pytest.approx(
        4 * 512**2 * 10 / 6 / 125e3, rel=0.01
    )


def test_the_advisor_says_when_compression_would_not_pay():
    def slow(params, batch, key):
        jax.debug.callback(lambda: time.sleep(0.5))
        return loss(params, batch)

    one = jd.DistributedConfig(num_devices=1)
    advice = jd.advise(slow, mlp(), optax.sgd(1), examples(8), config=one, candidates={})
    assert (
        advice.config == one and "Compression would not pay" in str(advice) and not advice.predicted
    )


@pytest.mark.slow
def test_a_job_that_a_real_memory_cap_stops_runs_with_a_budget():
    def run(budget):
        command = [sys.executable, "-m", "benchmarks.tuning", "on_a_host", "step_within", "huge"]
        return subprocess.run([*command, budget, "900"], cwd=ROOT, capture_output=True, text=True)

    unplanned, planned = run(""), run("250")
    assert unplanned.returncode and "Out of memory" in unplanned.stderr
    assert planned.returncode == 0, planned.stderr
    assert results_in(planned.stdout)[0]["planned"] <= 250


@pytest.mark.slow
def test_a_batch_of_a_new_shape_is_planned_for():
    trainer = planned(Static(6), 0)
    trainer.step(ROWS[:, :8])
    assert trainer.plan.layout.micro_batches == 1
    for batch in (ROWS, ROWS[:31]):
        trainer.step(batch)
        needed = step_program(trainer, batch).lower().compile().memory_analysis()
        assert needed.temp_size_in_bytes + needed.argument_size_in_bytes < 6e6


def test_thresholds_and_gaps_change_decisions():
    busy, load = [0.5, 1.0], jd.Workload(nodes=4, utilization=0.7)
    assert jd.DynamicBatching().rebalance([6, 6], busy, 1)[0] == [8, 4]
    assert jd.DynamicBatching(target_utilization=0.4).rebalance([6, 6], busy, 1) is None
    eager = jd.AutoScaler(scale_up_threshold=0.65)
    scalers = [jd.AutoScaler(), eager, jd.AutoScaler(scale_down_threshold=0.75)]
    assert [scaler.decide(load).nodes for scaler in scalers] == [4, 5, 3]
    assert [eager.replace(cooldown_seconds=s).decide(load, 20).nodes for s in (10, 30)] == [5, 4]


def test_the_trainer_searches_only_with_auto_tuning():
    def trial(optimizer):
        return abs(float(optimizer.update(1.0, optimizer.init(0.0))[0]) + 1)

    slow = optax.sgd(0.1)
    assert trainer_for(optimizer=slow).optimize_hyperparameters(trial) is slow
    tuned = trainer_for(optimizer=slow, auto_tuning=True)
    assert trial(tuned.optimize_hyperparameters(trial, n_trials=3)) < 1e-6
    with pytest.raises(ValueError, match="needs a trial"):
        tuned.optimize_hyperparameters()
