"""Checkpoints: exact resume, and a folder that is never overwritten."""

import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist.checkpoint.identity import differences, probe
from tests.helpers import (
    assert_close,
    assert_same,
    batches,
    differs,
    examples,
    loss,
    mlp,
    predict,
    snapshot,
    trainer_for,
)

DATA = examples(56)


class Stop(Exception):
    pass


def stop_at(step, save=True):
    def hook(trainer, result):
        if result.step == step:
            if save:
                trainer.save()
            raise Stop

    return [hook]


def noisy(params, batch, key):
    return loss(
        params, batch | {"x": batch["x"] * jax.random.bernoulli(key, 0.9, batch["x"].shape)}
    )


def without_time(history):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in history]


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.parametrize(
    "settings",
    [
        {
            "gradient_compression": jd.PowerSGD(2),
            "sync_strategy": jd.Hierarchical(),
            "local_group_size": 2,
        },
        {
            "gradient_compression": jd.RandomK(),
            "mixed_precision": "fp16",
            "ema_decay": 0.9,
            "lr_scheduler": "cosine",
        },
        {
            "gradient_compression": jd.OneBit(),
            "local_steps": jd.DiLoCo(3, optax.sgd(0.7, 0.9), 1, 2),
        },
        {"gradient_compression": jd.Quantize(), "async_param_updates": True},
        {"local_steps": jd.DiLoCo(2), "async_param_updates": True, "local_group_size": 2},
        {"shard_optimizer_state": True},
    ],
    ids=["powersgd", "fp16", "diloco", "delayed", "overlapped rounds", "sharded"],
)
def test_a_resumed_run_is_bit_identical(settings, tmp_path):
    def make(**more):
        return trainer_for(noisy, batch_size=8, epochs=2, **settings, **more)

    unbroken = make()
    expected = unbroken.fit(DATA)
    with pytest.raises(Stop):
        make(output_dir=tmp_path).fit(DATA, hooks=stop_at(9))
    resumed, steps = make(output_dir=tmp_path), []
    history = resumed.fit(DATA, hooks=[lambda trainer, result: steps.append(result.step)])
    assert steps == list(range(10, 15))
    assert_same(snapshot(resumed), snapshot(unbroken))
    assert without_time(history) == without_time(expected)
    assert jd.read_history(tmp_path) == history
    assert (np.diff([row["seconds"] for row in history]) > 0).all()


def test_steps_after_the_last_save_are_redone_and_recorded_once(tmp_path):
    first = trainer_for(batch_size=8, epochs=2, output_dir=tmp_path)
    with pytest.raises(Stop):
        first.fit(DATA, hooks=stop_at(10, save=False))
    assert len(jd.read_history(tmp_path)) == 10
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "lo')
    trainer_for(batch_size=8, epochs=3, output_dir=tmp_path).fit(DATA)
    assert [row["step"] for row in jd.read_history(tmp_path)] == list(range(1, 22))
    assert len(first.fit(DATA)) == 21  # it catches up with the folder, and does not write over it


def test_a_finished_run_trains_no_more_and_relative_folders_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = trainer_for(batch_size=8, epochs=1, output_dir="runs/a")
    history = first.fit(DATA)
    before = contents(tmp_path)
    again = trainer_for(batch_size=8, epochs=1, output_dir="runs/a")
    assert again.fit(DATA) == history
    assert_same(again.params, first.params)
    assert contents(tmp_path) == before


def test_ctrl_c_loses_nothing_and_leaves_no_handler(request):
    # A background job starts with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupting(position):
        for number, batch in enumerate(batches(8)[position:], position):
            if number == 4 and not position:
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    handler, trainer, unbroken = (
        signal.getsignal(signal.SIGINT),
        trainer_for(epochs=1),
        trainer_for(epochs=1),
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(interrupting)
    assert signal.getsignal(signal.SIGINT) is handler
    assert without_time(trainer.fit(interrupting)) == without_time(unbroken.fit(batches(8)))


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_compression": jd.OneBit()},
        *(
            pytest.param({"gradient_compression": kind()}, marks=pytest.mark.slow)
            for kind in (jd.Half, jd.TopK, jd.RandomK, jd.AdaptiveTopK)
        ),
        {"gradient_compression": jd.PowerSGD(1), "shard_optimizer_state": True},
        {"gradient_compression": jd.Quantize(2), "local_steps": jd.DiLoCo(2)},
    ],
    ids=str,
)
def test_another_device_count_keeps_the_mean_of_what_devices_hold(settings, tmp_path):
    old = trainer_for(output_dir=tmp_path, **settings)
    for batch in batches(3):
        old.step(batch)
    old.save()
    new = trainer_for(output_dir=tmp_path, devices=6, local_group_size=2, **settings)
    assert new.restore() == 3
    for before, after in zip(
        jax.tree.leaves(snapshot(old)), jax.tree.leaves(snapshot(new)), strict=True
    ):
        assert_close(
            *((after, before) if before.shape == after.shape else (after.mean(0), before.mean(0)))
        )
    assert new.step(examples(24)).step == 4


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    trainer_for(optimizer=optax.adamw(1e-2), batch_size=8, epochs=1, output_dir=folder).fit(DATA)
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "training.seed was 42 and is now 1"),
        ({"batch_size": 4}, "batch_size was 8 and is now 4"),
        (
            {"gradient_compression": jd.PowerSGD(2)},
            r"gradient_compression was None and is now PowerSGD\(rank=2\)",
        ),
        ({"params": mlp() | {"b1": np.zeros(1, "f")}}, r"model.b1 was 'float32\[32\]'"),
        ({"optimizer": optax.adamw(1.1e-2)}, "optimizer"),
        ({"optimizer": optax.adamw(1e-2, b2=0.99)}, "optimizer"),
        ({"optimizer": optax.adamw(1e-2, weight_decay=0)}, "optimizer"),
        (
            {"optimizer": optax.adamw(optax.piecewise_constant_schedule(1e-2, {5000: 0.1}))},
            "optimizer",
        ),
        ({"data": batches(8, 8)}, "positions was 'in examples'"),
        ({"tags": {"heads": 4}}, "tags.heads was None"),
        ({"data": examples(56, 1)}, "data.training.content"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(finished, change, message):
    settings = {"optimizer": optax.adamw(1e-2), "batch_size": 8, "epochs": 2, "data": DATA} | change
    before, data = contents(finished), settings.pop("data")
    with pytest.raises(ValueError, match=f'(?s)another run.*{message}.*resume="force"'):
        trainer_for(output_dir=finished, **settings).fit(data)
    assert contents(finished) == before


def test_force_goes_on_from_the_weights_with_new_settings(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "run")
    settings = {"batch_size": 8, "output_dir": tmp_path / "run", "local_steps": jd.DiLoCo(2)}
    history = trainer_for(optimizer=optax.sgd(0.0), epochs=2, **settings).fit(DATA, resume="force")
    assert len(history) == 14
    assert_same(jd.load_weights(tmp_path / "run"), jd.load_weights(finished))
    assert trainer_for(optimizer=optax.sgd(0.0), **settings).restore() == 14


def test_saving_over_a_run_that_was_not_restored_is_refused(finished):
    trainer, before = (
        trainer_for(optimizer=optax.adamw(1e-2), batch_size=8, output_dir=finished),
        contents(finished),
    )
    trainer.step(examples(8))
    with pytest.raises(ValueError, match=r"restore\(\) first"):
        trainer.save()
    assert contents(finished) == before


def test_a_strangers_history_and_a_second_job_are_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine\n")
    with pytest.raises(ValueError, match="belongs to something else"):
        trainer_for(batch_size=8, output_dir=tmp_path).fit(DATA)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine\n"

    def second_job(trainer, result):
        trainer_for(batch_size=8, output_dir=tmp_path / "b").fit(DATA)

    with pytest.raises(ValueError, match="another job"):
        trainer_for(batch_size=8, output_dir=tmp_path / "b").fit(DATA, hooks=[second_job])


def test_frozen_arrays_are_saved_once_and_another_is_noticed(tmp_path):
    def make(frozen):
        function = lambda params, batch, key, frozen: loss(params, batch) * frozen.mean()  # noqa: E731
        return trainer_for(function, frozen=frozen, batch_size=8, epochs=3, output_dir=tmp_path)

    frozen = np.random.default_rng(0).random(250_000, "f")
    make(frozen).fit(DATA)
    saved = [content for path, content in contents(tmp_path).items() if path.suffix != ".html"]
    assert 0.8e6 < sum(map(len, saved)) < 1.3e6
    with pytest.raises(ValueError, match="frozen was"):
        make(frozen[::-1]).fit(DATA)


def test_a_named_schedule_stretches_and_says_so(tmp_path, caplog):
    settings = {
        "optimizer": optax.sgd,
        "learning_rate": 0.1,
        "lr_scheduler": "linear",
        "batch_size": 8,
    }
    trainer_for(epochs=1, output_dir=tmp_path, **settings).fit(DATA)
    history = trainer_for(epochs=2, output_dir=tmp_path, **settings).fit(DATA)
    assert history[7]["learning_rate"] == pytest.approx(0.05)
    assert "stretches from 7 steps to 14" in caplog.text


def test_weights_come_back_as_numpy_trees_and_export(tmp_path):
    from safetensors.numpy import load_file

    params = {
        "net": mlp(),
        "more": [(np.ones((2, 3), jax.numpy.bfloat16), None), {3: np.zeros((0, 2), "f")}],
    }
    trainer = trainer_for(
        lambda p, b, k: loss(p["net"], b), params=params, output_dir=tmp_path, ema_decay=0.5
    )
    trainer.step(examples(8))
    trainer.save()
    weights, model_state = jd.load_weights(tmp_path, step=1)
    assert model_state is None
    assert jax.tree.structure(weights) == jax.tree.structure(params)
    assert all(type(x) is np.ndarray for x in jax.tree.leaves(weights))
    assert_same(weights, trainer.params)
    assert_same(jd.load_weights(tmp_path, ema=True)[0], trainer.ema_params)
    with pytest.raises(ValueError, match=r"step=5 is not saved.*\[1\]"):
        jd.load_weights(tmp_path, step=5)
    jd.export_safetensors({"net": {"w": weights["net"]["w1"].T}}, tmp_path / "w.safetensors")
    assert_same(load_file(tmp_path / "w.safetensors"), {"net.w": weights["net"]["w1"].T})


def test_history_is_strict_json_even_with_a_nan(tmp_path):
    data = examples(16)
    data["y"][0] = np.nan
    trainer_for(batch_size=8, epochs=1, shuffle=False, output_dir=tmp_path).fit(data)
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    first, second = jd.read_history(tmp_path)
    assert np.isnan(first["loss"]) and first["skipped"] and second["loss"] > 0


def format_1_trainer(folder, epochs):
    return trainer_for(
        gradient_compression=jd.PowerSGD(2),
        devices=2,
        batch_size=8,
        epochs=epochs,
        output_dir=folder,
    )


def test_a_stored_run_of_format_1_resumes(tmp_path):
    """The folder is `format_1_trainer(folder, 1).fit(DATA)`. It must never be written again."""
    shutil.copytree(Path(__file__).parent / "data" / "format_1", tmp_path / "run")
    resumed, unbroken = format_1_trainer(tmp_path / "run", 2), format_1_trainer(None, 2)
    assert differs(jd.load_weights(tmp_path / "run")[0], mlp())
    history = resumed.fit(DATA)
    assert history[:7] == jd.read_history(Path(__file__).parent / "data" / "format_1")
    unbroken.fit(DATA)
    assert_close(resumed.params, unbroken.params, atol=1e-4)


def test_a_later_format_is_refused(finished, monkeypatch):
    monkeypatch.setattr("jaxdist.checkpoint.store.FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="format version 1"):
        jd.load_weights(finished)


def test_a_strangers_run_json_is_refused(tmp_path):
    (tmp_path / "run.json").write_text("[1]")
    with pytest.raises(ValueError, match="belongs to something else"):
        trainer_for(batch_size=8, output_dir=tmp_path).fit(DATA)
    assert (tmp_path / "run.json").read_text() == "[1]"


def test_other_validation_data_needs_force_and_starts_the_best_afresh(tmp_path):
    def fit(epochs, val, **options):
        return trainer_for(batch_size=56, devices=2, epochs=epochs, output_dir=tmp_path).fit(
            DATA, val, **options
        )

    fit(1, DATA)
    harder = DATA | {"y": -9 * np.asarray(predict(mlp(), DATA["x"]))}
    with pytest.raises(ValueError, match=r"data\.validation"):
        fit(2, harder)
    fit(2, harder, resume="force")
    assert_same(jd.load_weights(tmp_path, "best"), jd.load_weights(tmp_path, 2))


def test_weights_that_the_optimizer_made_nan_are_never_saved(tmp_path):
    optimizer = optax.scale_by_schedule(lambda count: jax.numpy.where(count < 1, -0.1, np.nan))
    settings = {"batch_size": 56, "max_checkpoints": 1, "output_dir": tmp_path}
    with pytest.raises(jd.NonFiniteError, match="'b1' holds NaN at step 2"):
        trainer_for(optimizer=optimizer, **settings).fit(DATA)
    assert np.isfinite(jd.load_weights(tmp_path, 1)[0]["b1"]).all()


def test_the_rate_of_an_accumulating_optimizer_is_noticed():
    slow, fast = (
        probe(optax.MultiSteps(optax.sgd(r), 16).gradient_transformation(), mlp())
        for r in (0.1, 0.2)
    )
    assert list(differences(slow, fast))
