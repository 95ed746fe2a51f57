"""Local steps and delayed updates, against a loop over replicas on one device."""

import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist.optim.diloco import Calendar
from tests.helpers import (
    assert_close,
    assert_replicated,
    assert_same,
    batches,
    differs,
    examples,
    loss,
    mlp,
    on_one_device,
    rows,
    snapshot,
    trainer_for,
)

INNER, OUTER = optax.adam(1e-2), optax.sgd(0.7, momentum=0.9, nesterov=True)


def combine(function, *trees):
    return jax.tree.map(function, *trees)


@jax.jit
def local_step(params, state, batch):
    updates, state = INNER.update(jax.grad(loss)(params, batch), state)
    return optax.apply_updates(params, updates), state


def reference(steps, every, outer=None, late=False):
    """Two replicas. Returns the synchronised parameters after each step."""
    outer = outer or optax.sgd(1.0)
    shared, outer_state, staged, seen = mlp(), outer.init(mlp()), None, []
    own, states = [mlp()] * 2, [INNER.init(mlp())] * 2
    for number, batch in enumerate(steps, 1):
        own, states = zip(
            *(local_step(own[i], states[i], rows(batch, 12 * i, 12 * i + 12)) for i in (0, 1)),
            strict=True,
        )
        if number % every == 0:
            if not late:
                staged = [combine(np.subtract, p, shared) for p in own]
            if staged:
                move, outer_state = outer.update(
                    combine(lambda a, b: -(a + b) / 2, *staged), outer_state
                )
                shared = combine(np.add, shared, move)
                own = [combine(lambda p, s, m: p - s + m, own[i], staged[i], move) for i in (0, 1)]
            staged = [combine(np.subtract, p, shared) for p in own]
        seen.append(shared)
    return seen


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"local_steps": jd.DiLoCo(3, OUTER), "devices": 2}, (3, OUTER)),
        (
            {
                "local_steps": jd.DiLoCo(2),
                "devices": 6,
                "local_group_size": 3,
                "sync_strategy": jd.Hierarchical(),
            },
            (2,),
        ),
        ({"local_steps": jd.DiLoCo(1), "async_param_updates": True, "devices": 2}, (1, None, True)),
        (
            {
                "local_steps": jd.DiLoCo(2, OUTER),
                "async_param_updates": True,
                "local_group_size": 2,
            },
            (2, OUTER, True),
        ),
    ],
    ids=["diloco", "nodes", "delayed", "overlapped rounds"],
)
def test_it_follows_the_reference(settings, expected):
    trainer = trainer_for(optimizer=INNER, **settings)
    for batch, shared in zip(batches(7), reference(batches(7), *expected), strict=True):
        trainer.step(batch)
        assert_close(trainer.params, shared, atol=2e-5)
    trainer.flush()
    assert_replicated(trainer.state.params)
    for name, copies in trainer.state.rounds.own.value.params.items():
        assert (np.asarray(copies) == trainer.params[name]).all()


def test_a_delayed_update_is_flushed_whole():
    delayed = trainer_for(
        optimizer=optax.sgd(0.1), async_param_updates=True, batch_size=24, epochs=1
    )
    delayed.fit(examples(24))
    assert_close(delayed.params, on_one_device(loss, mlp(), optax.sgd(0.1), [examples(24)])[0])


def test_sending_with_the_step_as_on_accelerators_changes_nothing():
    def run(with_step):
        trainer = trainer_for(async_param_updates=True, gradient_compression=jd.Quantize())
        trainer._run.engine.sends_from_thread = False if with_step else None
        for batch in batches(4):
            trainer.step(batch)
        trainer.flush()
        assert trainer._run.engine.sends_from_thread is not with_step
        return trainer.params, trainer.get_training_stats().wire_bytes

    assert_close(run(True), run(False))


def test_exact_steps_come_first_and_bytes_travel_only_at_a_sync():
    trainer = trainer_for(
        optimizer=INNER, local_steps=jd.DiLoCo(3, start_step=2), local_group_size=2, max_steps=7
    )
    checks = []
    history = trainer.fit(
        iter(batches(7)), hooks=[lambda trainer, result: checks.append(trainer.params)]
    )
    assert_close(checks[1], on_one_device(loss, mlp(), INNER, batches(2))[0])
    sent = np.diff([0] + [row["wire_bytes"] for row in history])
    assert (sent > 0).tolist() == [True, True, False, False, True, False, True]  # fit ends with one
    assert trainer.get_training_stats().compression_ratio == 4 / 7


def test_fragments_take_turns_and_each_is_sent_once_a_round():
    trainer, moved = trainer_for(local_steps=jd.DiLoCo(6, fragments=3)), []
    for batch in batches(6):
        before = trainer.params
        trainer.step(batch)
        moved.append([name for name, x in trainer.params.items() if differs(x, before[name])])
    assert moved == [[], ["w1"], [], ["w2"], [], ["b1"]]
    assert trainer.get_training_stats().compression_ratio == 1 / 6


def test_every_can_be_a_schedule_and_the_calendar_can_go_back():
    tuned = Calendar(jd.DiLoCo())
    assert [step for step in range(1, 40) if tuned.due(step)] == [*range(1, 33), 34, 36, 38]
    calendar = Calendar(jd.DiLoCo(optax.linear_schedule(1, 4, 6), start_step=1))
    for _ in range(2):
        assert [step for step in range(1, 16) if calendar.due(step)] == [3, 5, 9, 13]


@pytest.mark.parametrize(
    "settings", [{"local_steps": jd.DiLoCo(9)}, {"async_param_updates": True}], ids=str
)
def test_a_bad_value_costs_one_step_of_that_replica_alone(settings):
    trainer, batch = trainer_for(local_group_size=2, **settings), examples(24)
    before = snapshot(trainer)
    batch["y"][-1, 0] = np.inf
    assert trainer.step(batch).skipped
    after = snapshot(trainer)

    def device(state, index):
        return jax.tree.map(lambda x: x[index], (state.sync.value, state.rounds.own.value))

    for index in (2, 3):
        assert_same(device(after, index), device(before, index))
    assert differs(device(after, 0)[1], device(before, 0)[1])
    trainer.flush()
    assert all(np.isfinite(x).all() for x in trainer.params.values())


def test_model_state_is_averaged_at_a_sync():
    def function(params, batch, key, model_state):
        return jd.Output(loss(params, batch), model_state=model_state + batch["x"].mean())

    trainer = trainer_for(
        function, model_state=np.float32(0), local_steps=jd.DiLoCo(2), ema_decay=0.5
    )
    for batch in batches(3):
        trainer.step(batch)
    assert_close(trainer.model_state, sum(batch["x"].mean() for batch in batches(2)))
    assert_close(trainer.ema_params, combine(lambda a, b: (a + 3 * b) / 4, mlp(), trainer.params))


def test_what_compression_left_out_stays_in_the_replica():
    settings = {
        "optimizer": optax.sgd(0.1),
        "devices": 1,
        "local_steps": jd.DiLoCo(1),
        "gradient_compression": jd.TopK(k=3),
    }
    trainer, forgetful = trainer_for(**settings), trainer_for(error_correction=False, **settings)
    for batch in batches(3):
        trainer.step(batch)
        forgetful.step(batch)
    own = combine(lambda x: x[0], snapshot(trainer).rounds.own.value.params)
    assert_close(own, on_one_device(loss, mlp(), optax.sgd(0.1), batches(3))[0])
    assert np.count_nonzero(trainer.params["w1"] != mlp()["w1"]) <= 9
    assert_same(snapshot(forgetful).rounds.own.value.params["w1"][0], forgetful.params["w1"])


def test_an_empty_replica_keeps_its_schedule_with_the_others():
    settings = {
        "optimizer": optax.sgd,
        "learning_rate": 0.1,
        "lr_scheduler": "linear",
        "batch_size": 8,
        "epochs": 2,
    }
    history = trainer_for(local_steps=jd.DiLoCo(2), devices=2, **settings).fit(examples(9))
    assert [row["learning_rate"] for row in history] == pytest.approx([0.1, 0.075, 0.05, 0.025])


def test_patience_waits_for_a_sync_and_the_closing_one_does_not_replace_the_best(tmp_path):
    def function(params, batch, key):  # validation is best where the first sync lands
        return (params + 4) ** 2 if key is None else params + 0 * batch.sum()

    settings = {"local_steps": jd.DiLoCo(4), "patience": 2, "eval_interval": 1, "devices": 2}
    trainer = trainer_for(function, optax.sgd(1.0), np.float32(0), output_dir=tmp_path, **settings)
    assert len(trainer.fit(iter([np.zeros(2)] * 6), np.zeros(2))) == 6
    assert (jd.load_weights(tmp_path, "best")[0], trainer.params) == (-4, -6)


def test_no_transfer_runs_beside_a_step_that_has_collectives():
    trainer = trainer_for(async_param_updates=True, local_group_size=2)
    for batch in batches(2):
        trainer.step(batch)
    assert trainer._run.engine.sends_from_thread is False
