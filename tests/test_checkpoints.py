"""The checkpoint manager alone: any tree, damage, retention and when to save."""

import collections
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxdist as jd
from jaxdist.checkpoint import store
from jaxdist.checkpoint.policy import SavePolicy, cheapest_interval
from tests.helpers import assert_same, batches, examples, loss, mesh_of, mlp, trainer_for

Manager = jd.SmartCheckpointManager


def state_at(step, size=300):
    return {"w": np.random.default_rng(step).standard_normal(size, "f"), "step": step}


def steps_in(manager):
    return [info.step for info in manager.get_checkpoint_history()]


def test_any_tree_comes_back_as_it_went_in(tmp_path):
    grid = np.arange(12).reshape(3, 4)
    dtypes = ["?", "i1", "u8", ">i4", "f2", "f8", "c16", "M8[s]", "U3", "i2,f4", jnp.bfloat16]
    tree = {
        "z": {3: [], 1: (), 2: {}},
        "keys": [{(1, "a"): 1}, {None: 2.5}, {True: "é/\n"}, {0.5: b"\xff"}, {"": 1j}],
        "a/b": collections.OrderedDict(y=None, x=2**70),
        "a": {"b": float("inf")},
        "numpy": [grid.astype(dtype) for dtype in [*dtypes, jnp.float8_e4m3fn, jnp.int4]],
        "orders": (np.asfortranarray(grid), np.zeros((0, 3), "f"), np.array(1.5), np.float16(2)),
        "jax": [jnp.ones((2, 0)), jnp.asarray(0.1), jnp.ones(3, jnp.bfloat16), jnp.int8(4)],
        "optimizer": optax.adam(0.1).init({"w": jnp.ones(2)}),
    }
    keys = [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))]
    Manager(tmp_path).create_checkpoint(3, [tree, keys], metadata={"epoch": [1]})
    step, (loaded, loaded_keys), metadata = Manager(tmp_path).load_checkpoint()
    assert (step, metadata) == (3, {"epoch": [1]})
    assert repr(loaded) == repr(tree)
    for after, before in zip(jax.tree.leaves(loaded), jax.tree.leaves(tree), strict=True):
        assert type(after) is type(before)
        assert getattr(after, "dtype", None) == getattr(before, "dtype", None)
    assert loaded["orders"][0].flags.f_contiguous
    assert all((a == b).all() for a, b in zip(loaded_keys, keys, strict=True))
    like = jax.tree.map(lambda x: x, [tree, keys])  # with its dicts sorted
    assert repr(Manager(tmp_path).load_checkpoint(like=like).state) == repr(like)


@pytest.mark.parametrize("state", [None, {}, 7, np.ones(3)], ids=repr)
def test_a_state_need_not_be_a_container(state, tmp_path):
    Manager(tmp_path).create_checkpoint(0, state)
    assert repr(Manager(tmp_path).load_checkpoint().state) == repr(state)


@pytest.mark.parametrize("leaf", [len, np.array([{}]), {1, 2}], ids=type)
def test_what_would_need_pickle_is_refused_by_name(leaf, tmp_path):
    with pytest.raises(ValueError, match=r"'a/0' is .* pickle"):
        Manager(tmp_path).create_checkpoint(0, {"a": [leaf]})
    assert Manager(tmp_path).get_latest_checkpoint() is None


def test_like_gives_shardings_and_a_misfit_is_named(tmp_path):
    def on(devices):
        return NamedSharding(mesh_of(devices), P("local"))

    manager, x = Manager(tmp_path), np.arange(24.0, dtype="f").reshape(12, 2)
    manager.create_checkpoint(1, {"x": jax.device_put(x, on(4))})
    like = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on(6))
    loaded = manager.load_checkpoint(like={"x": like}).state["x"]
    assert loaded.sharding == on(6)
    assert_same(loaded, x)
    with pytest.raises(ValueError, match=r"'x' was float32\[12, 2\] and is now float32\[2\]"):
        manager.load_checkpoint(like={"x": x[0]})
    with pytest.raises(ValueError, match="'x' is gone; 'y' was not saved"):
        manager.load_checkpoint(like={"y": x})


def damage(folder, random):
    file = random.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
    content, kind = bytearray(file.read_bytes()), random.integers(3)
    if kind == 0 or not content:
        file.unlink()
    elif kind == 1:
        file.write_bytes(content[: random.integers(len(content))])
    else:
        content[random.integers(len(content))] ^= 1 << random.integers(8)
        file.write_bytes(content)


def test_200_damaged_checkpoints_are_set_aside_and_none_loads_wrong(tmp_path, caplog):
    for step in (1, 2):
        Manager(tmp_path / "good").create_checkpoint(step, state_at(step))
    random = np.random.default_rng(0)
    for trial in range(200):
        folder = shutil.copytree(tmp_path / "good", tmp_path / str(trial))
        damage(folder / "checkpoints" / "2", random)
        assert_same(Manager(folder).load_checkpoint().state, state_at(1))
        assert sorted(os.listdir(folder / "checkpoints")) == ["1", "2.damaged-1"]
    assert caplog.text.count("set aside") == 200


def test_with_no_intact_checkpoint_a_run_never_starts_afresh(tmp_path):
    def fit():
        return trainer_for(batch_size=8, epochs=3, output_dir=tmp_path).fit(examples(16))

    expected, random = fit(), np.random.default_rng(1)
    damage(tmp_path / "checkpoints" / "6", random)
    with pytest.raises(jd.DamagedCheckpointError, match="Checkpoint 6"):
        jd.load_weights(tmp_path, 6)
    assert_same(jd.load_weights(tmp_path), jd.load_weights(tmp_path, 4))
    assert [row["loss"] for row in fit()] == [row["loss"] for row in expected]
    for name in "246":
        damage(tmp_path / "checkpoints" / name, random)
    for _ in range(2):
        with pytest.raises(jd.DamagedCheckpointError, match="Every checkpoint"):
            fit()
    assert len(jd.read_history(tmp_path)) == 6


def test_damaged_history_does_not_stop_a_run(tmp_path, caplog):
    trainer_for(batch_size=8, epochs=2, output_dir=tmp_path).fit(examples(16))
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(b"\0" + file.read_bytes())
    history = trainer_for(batch_size=8, epochs=3, output_dir=tmp_path).fit(examples(16))
    assert [row["step"] for row in history] == [2, 3, 4, 5, 6] and "lost 1 of" in caplog.text


def test_retention_keeps_the_newest_the_best_their_base_and_strangers(tmp_path):
    manager, backbone = Manager(tmp_path, max_checkpoints=2, best_mode="max"), state_at(0, 50_000)
    mine = [tmp_path / "checkpoints" / name for name in ("0/a", "99/b", "4.bak/c", "notes")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for step, metric in enumerate([1, float("nan"), 7, 2, None, 3, 4, 5], 1):
        path = manager.create_checkpoint(step, [backbone, state_at(step)], metric=metric)
        if step == 4:
            mine.append(path / "remark")
            mine[-1].write_text("mine")
    first, *later = manager.get_checkpoint_history()
    assert steps_in(manager) == [1, 3, 4, 7, 8]
    assert all(
        info.base == first.path and info.size_bytes < first.size_bytes / 10 for info in later
    )
    assert jd.CheckpointInfo.from_json(first.to_json()) == first
    assert_same(manager.load_checkpoint("best").state, [backbone, state_at(3)])
    assert all(path.read_text() == "mine" for path in mine)
    for step in (9, 10):  # the backbone changes, and the old base stays for step 4
        manager.create_checkpoint(step, [state_at(99, 50_000), state_at(step)], metric=step)
    assert [Path(i.base or "").name for i in manager.get_checkpoint_history()][-2:] == ["", "9"]
    assert_same(manager.load_checkpoint(4).state, [backbone, state_at(4)])


def test_a_damaged_base_is_not_built_on_again(tmp_path):
    manager, backbone = Manager(tmp_path), state_at(0, 50_000)
    for step in (1, 2):
        manager.create_checkpoint(step, [backbone, state_at(step)])
    max((tmp_path / "checkpoints/1").rglob("*"), key=lambda p: p.stat().st_size).write_bytes(b"x")
    with pytest.raises(jd.DamagedCheckpointError):
        manager.load_checkpoint(2)
    manager.create_checkpoint(3, [backbone, state_at(3)])
    assert_same(manager.load_checkpoint().state, [backbone, state_at(3)])


@pytest.mark.parametrize("how", ["frozen", "masked"])
def test_a_frozen_backbone_is_written_once(how, tmp_path):
    backbone = np.random.default_rng(0).standard_normal(19 * 70_400, "f")
    head = mlp() | {"more": backbone[:70_000] + 1}

    def function(params, batch, key, frozen=0):
        return loss(params, batch) + sum(
            jnp.sin(x).mean() for x in jax.tree.leaves((params, frozen))
        )

    frozen = {"backbone": True} | dict.fromkeys(head, False)
    settings = {
        "frozen": {"params": head, "frozen": backbone},
        "masked": {
            "params": head | {"backbone": backbone},
            "optimizer": optax.selective_transform(optax.adam(1e-2), freeze_mask=frozen),
        },
    }[how]
    trainer, sizes = trainer_for(function, devices=1, output_dir=tmp_path, **settings), []
    for batch in batches(3):
        trainer.step(batch)
        trainer.save()
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*")))
    assert (np.diff(sizes) < 0.2 * sizes[0]).all()
    assert_same(jd.load_weights(tmp_path)[0], trainer.params)


def test_arrays_are_compressed_only_where_that_pays(tmp_path, monkeypatch):
    chosen, write = [], store.write_arrays
    monkeypatch.setattr(store, "write_arrays", lambda *a: (chosen.append(a[2]), write(*a)))
    manager = Manager(tmp_path)
    manager.create_checkpoint(1, state_at(1, 250_000))
    manager.create_checkpoint(2, np.zeros(250_000, "f"))
    assert chosen == [False, True]
    assert manager.get_latest_checkpoint().size_bytes < 50_000


def test_saves_run_in_the_background_on_a_copy_and_none_is_dropped(tmp_path, monkeypatch):
    gate, write = threading.Event(), store.write_arrays
    monkeypatch.setattr(store, "write_arrays", lambda *a: (gate.wait(60), write(*a)))
    state = state_at(1) | {"donated": jnp.ones(4)}
    with Manager(tmp_path) as manager:
        path = manager.create_checkpoint(1, state)
        state["w"][:] = 0
        state.pop("donated").delete()
        assert not path.exists()
        gate.set()
        for step in (2, 3):
            manager.create_checkpoint(step, state_at(step))
    assert steps_in(manager) == [1, 2, 3]
    assert_same(manager.load_checkpoint(1).state, state_at(1) | {"donated": np.ones(4)})
    assert_same(manager.load_checkpoint(2).state, state_at(2))


def test_another_run_an_older_step_and_a_second_job_are_refused(tmp_path):
    Manager(tmp_path, identity={"rate": 0.1}).create_checkpoint(5, 1)
    other = Manager(tmp_path, identity={"rate": 0.2})
    for attempt in (other.load_checkpoint, lambda: other.create_checkpoint(6, 2)):
        with pytest.raises(ValueError, match=r"rate was 0\.1 and is now 0\.2"):
            attempt()
    with pytest.raises(ValueError, match="holds step 5"):
        Manager(tmp_path).create_checkpoint(4, 2)
    with Manager(tmp_path), pytest.raises(ValueError, match="another job"):
        Manager(tmp_path).create_checkpoint(6, 2)
    assert Manager(tmp_path).load_checkpoint() == (5, 1, None)


def test_sigterm_saves_and_raises_and_no_handler_stays(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(jd.Preempted, match="step 3"), Manager(tmp_path) as manager:
        for step in range(1, 9):
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
            if manager.should_checkpoint(step):
                manager.create_checkpoint(step, step)
    assert signal.getsignal(signal.SIGTERM) is before
    assert [(i.step, i.reason) for i in manager.get_checkpoint_history()] == [(3, "preemption")]


def saves_of(folder, steps, seconds_a_step, unstable=False, **settings):
    now = [0.0]
    with Manager(folder, max_checkpoints=0, clock=lambda: now[0], **settings) as manager:
        for step in range(steps + 1):
            if manager.should_checkpoint(step, unstable=unstable):
                manager.create_checkpoint(step, step)
                manager.triggers.save_cost = 2.0
            now[0] += seconds_a_step
    return [(info.step, info.reason) for info in manager.get_checkpoint_history()]


def test_steps_seconds_and_measurements_decide_when_to_save(tmp_path):
    assert saves_of(tmp_path / "a", 7, 1, save_steps=3) == [(3, "interval"), (6, "interval")]
    assert saves_of(tmp_path / "b", 7, 10, save_seconds=25) == [(3, "time"), (6, "time")]
    # The first comes at the least gap, and then they come every sqrt(2 x 2 s x 4 h) = 240 s.
    assert saves_of(tmp_path / "c", 30, 10, adaptive_saves=True) == [
        (3, "adaptive"),
        (28, "adaptive"),
    ]
    assert saves_of(tmp_path / "d", 12, 10, True, adaptive_saves=True)[1] == (9, "unstable")


def test_failures_bring_adaptive_saves_closer(tmp_path):
    for _ in range(3):
        with pytest.raises(ZeroDivisionError), Manager(tmp_path, adaptive_saves=True):
            raise ZeroDivisionError
    assert saves_of(tmp_path, 16, 10, adaptive_saves=True) == [(3, "adaptive"), (15, "adaptive")]
    assert json.loads((tmp_path / "uptime.json").read_text())["failures"] == 3


@pytest.mark.parametrize(("cost", "time_to_failure"), [(1, 1e4), (300, 3600), (900, 900)])
def test_the_interval_is_the_cheapest_under_random_failures(cost, time_to_failure):
    def slowdown(interval):  # the expected time for a unit of work, with exponential failures
        return time_to_failure * np.expm1((interval + cost) / time_to_failure) / interval

    least = slowdown(np.geomspace(1, 1e4, 5000)).min()
    assert slowdown(cheapest_interval(cost, time_to_failure)) < 1.001 * least
    assert not SavePolicy(adaptive_saves=True).due_by_clock(29, 1e-6, 1, unstable=True)


def test_the_trainers_saves_by_steps_and_seconds(tmp_path):
    def saved(name, **settings):
        trainer = trainer_for(max_steps=5, batch_size=8, output_dir=tmp_path / name, **settings)
        trainer.fit(examples(80))
        return steps_in(Manager(tmp_path / name))

    assert saved("steps", save_steps=2) == [2, 4, 5]
    assert saved("seconds", save_seconds=1e-9) == [1, 2, 3, 4, 5]
    assert saved("adaptive", adaptive_saves=True) and (tmp_path / "adaptive/uptime.json").exists()
    with pytest.raises(ValueError, match="save_steps cannot be combined with output_dir=None"):
        trainer_for(save_steps=2)


def test_an_own_loop_resumes_and_saves_on_sigterm(tmp_path):
    def run(trainer, stop):
        with trainer.checkpointing() as done:
            for step, batch in enumerate(batches(6)[done:], done + 1):
                if step == stop:
                    signal.raise_signal(signal.SIGTERM)
                trainer.step(batch)
        return trainer.params

    with pytest.raises(jd.Preempted) as stopped:
        run(trainer_for(output_dir=tmp_path / "a"), 4)
    assert stopped.value.step == 4
    resumed, unbroken = (run(trainer_for(output_dir=tmp_path / name), 0) for name in "ab")
    assert_same(resumed, unbroken)
    assert [row["step"] for row in jd.read_history(tmp_path / "a")] == [1, 2, 3, 4, 5, 6]


def test_lost_checkpoints_stop_a_new_trainer_but_not_the_one_that_has_the_state(tmp_path):
    trainer = trainer_for(batch_size=8, epochs=1, output_dir=tmp_path)
    trainer.fit(examples(16))
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(jd.DamagedCheckpointError, match="or gone"):
        trainer_for(batch_size=8, epochs=1, output_dir=tmp_path).fit(examples(16))
    assert trainer.save().exists()
    assert_same(jd.load_weights(tmp_path)[0], trainer.params)


def test_a_backup_of_the_base_brings_all_that_built_on_it_back(tmp_path):
    manager, base = Manager(tmp_path), tmp_path / "checkpoints" / "1"
    for step in (1, 2, 3):
        manager.create_checkpoint(step, [state_at(0, 50_000), state_at(step)])
    shutil.copytree(base, tmp_path / "backup")
    damage(base, np.random.default_rng(0))
    with pytest.raises(jd.DamagedCheckpointError):
        manager.load_checkpoint()
    (tmp_path / "backup").rename(base)
    assert manager.load_checkpoint().step == 3


def test_any_save_after_sigterm_is_the_last_and_a_forked_child_can_still_be_ended(tmp_path):
    code = f"""
import os, signal, jaxdist as jd
with jd.SmartCheckpointManager({str(tmp_path)!r}) as manager:
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.waitpid(child, 0)[1])
    signal.raise_signal(signal.SIGTERM)
    manager.create_checkpoint(1, 1)
    print("went on")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "15\n" and "Preempted at step 1" in done.stderr


def test_what_could_not_come_back_as_it_was_is_an_error(tmp_path):
    state = {signal.SIGINT: 1}
    Manager(tmp_path).create_checkpoint(1, state)
    with pytest.raises(ValueError, match="pass like="):
        Manager(tmp_path).load_checkpoint()
    assert Manager(tmp_path).load_checkpoint(jnp.int32(1), like=state).state == state
    with jax.enable_x64():
        Manager(tmp_path).create_checkpoint(2, jnp.array([2**40]))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        Manager(tmp_path).load_checkpoint()


@pytest.mark.parametrize(("gap", "due"), [(10, True), (30, False)])
def test_adaptive_saves_keep_their_gap(gap, due, tmp_path):
    now = [0.0]
    manager = jd.SmartCheckpointManager(
        tmp_path, adaptive_saves=True, min_gap_seconds=gap, clock=lambda: now[0]
    )
    now[0] = 20.0
    assert manager.should_checkpoint(1) == due
