"""`fit`: schedules, evaluation, the best model, early stopping, hooks and progress."""

import io
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.helpers import assert_close, assert_same, examples, trainer_for
from tests.test_resume import Stop, stop_at

ROWS = np.zeros((4, 1), "f")


def descending(**settings):
    """The gradient is always 1, so the parameter is minus the sum of the rates so far."""
    settings = {
        "optimizer": optax.sgd,
        "learning_rate": 0.1,
        "batch_size": 4,
        "devices": 2,
    } | settings
    return trainer_for(
        lambda params, batch, key: params + batch.sum(), params=np.float32(0), **settings
    )


def rates(**settings):
    trainer, positions = descending(**settings), [0.0]
    history = trainer.fit(
        ROWS, hooks=[lambda trainer, result: positions.append(float(trainer.params))]
    )
    if "learning_rate" in history[0]:
        assert_close(np.array([row["learning_rate"] for row in history]), -np.diff(positions))
    return -np.diff(positions)


def test_warm_up_comes_before_the_schedule_for_ready_optimizers_and_factories():
    expected = 0.1 * np.array([1 / 3, 2 / 3, 1, 1, 0.75, 0.5, 0.25])
    settings = {"max_steps": 7, "warmup_steps": 3, "lr_scheduler": "linear"}
    assert_close(rates(**settings), expected)
    assert_close(rates(optimizer=optax.sgd(0.1), learning_rate=None, **settings), expected)
    assert_close(rates(optimizer=optax.inject_hyperparams(optax.sgd), **settings), expected)


def test_constant_rates_and_optax_schedules():
    assert_close(rates(max_steps=2, lr_scheduler="constant"), np.array([0.1, 0.1]))
    assert_close(
        rates(max_steps=3, learning_rate=optax.linear_schedule(0.3, 0.1, 2)),
        np.array([0.3, 0.2, 0.1]),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "torch_name", "torch_options"),
    [
        ("cosine", {}, "CosineAnnealingLR", {"T_max": 30}),
        (
            "cosine",
            {"t_max": 11, "eta_min": 0.01},
            "CosineAnnealingLR",
            {"T_max": 11, "eta_min": 0.01},
        ),
        ("step", {"step_size": 7, "gamma": 0.5}, "StepLR", None),
        ("exponential", {"gamma": 0.9}, "ExponentialLR", None),
        ("one_cycle", {"max_lr": 0.4}, "OneCycleLR", None),
        (
            "one_cycle",
            {
                "max_lr": 0.2,
                "pct_start": 0.45,
                "anneal_strategy": "linear",
                "div_factor": 5,
                "final_div_factor": 10,
            },
            "OneCycleLR",
            None,
        ),
    ],
)
def test_schedules_equal_pytorchs(name, options, torch_name, torch_options):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, momentum=0.9)
    length = {"total_steps": 30} if name == "one_cycle" else {}
    scheduler = getattr(torch.optim.lr_scheduler, torch_name)(
        optimizer, **(torch_options or options), **length
    )
    history = descending(max_steps=30, lr_scheduler=name, scheduler_params=options).fit(ROWS)
    for row in history:
        assert row["learning_rate"] == pytest.approx(
            optimizer.param_groups[0]["lr"], rel=1e-4, abs=1e-9
        )
        optimizer.step()
        scheduler.step()


def scripted(values, **settings):
    """A trainer whose evaluation after step `n` gives `values[n]`."""

    def function(params, batch, key, model_state):
        return jd.Output(params + batch.sum(), model_state=model_state + 1)

    def evaluation(params, batch, key, model_state):
        assert key is None
        value = jnp.array(values, "f")[model_state]
        return jd.Output(value, metrics={"score": -value})

    settings = {
        "learning_rate": 1.0,
        "batch_size": 4,
        "epochs": len(values) - 1,
        "devices": 2,
    } | settings
    return trainer_for(
        function, optax.sgd, np.float32(0), model_state=np.int32(0), eval_fn=evaluation, **settings
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_equals_pytorchs(mode):
    import torch

    values = np.random.default_rng(0).standard_normal(60).cumsum().astype("f") / 10 + 1
    options = {"mode": mode, "factor": 0.2, "patience": 2, "threshold": 0.05}
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
    for row in scripted(values, lr_scheduler="plateau", scheduler_params=options).fit(ROWS, ROWS):
        assert row["learning_rate"] == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-6)
        scheduler.step(values[row["step"]])
    assert optimizer.param_groups[0]["lr"] < 0.01


def saved(folder):
    return sorted(int(path.name.partition("-")[0]) for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("watch", [{}, {"best_metric": "score", "best_mode": "max"}], ids=str)
def test_the_best_is_kept_beside_the_newest_and_nan_ranks_last(watch, tmp_path):
    history = scripted(
        [np.nan, 3, 1, np.nan, 2, 4], output_dir=tmp_path, max_checkpoints=2, **watch
    ).fit(ROWS, ROWS)
    assert saved(tmp_path) == [2, 4, 5]
    assert jd.load_weights(tmp_path, step="best") == (-2, 2)
    assert jd.load_weights(tmp_path, step="latest") == (-5, 5)
    assert (
        history[1]["validation"]
        == jd.read_history(tmp_path)[1]["validation"]
        == {"loss": 1, "score": -1}
    )


def test_the_starting_weights_count_and_patience_and_plateau_survive_a_resume(tmp_path):
    def make():
        options = {"lr_scheduler": "plateau", "scheduler_params": {"patience": 0, "factor": 0.5}}
        return scripted([1, 2, 3, 4, 5, 0, 0], patience=4, output_dir=tmp_path, **options)

    with pytest.raises(Stop):
        make().fit(ROWS, ROWS, hooks=stop_at(2))
    for _ in range(2):
        assert [row["learning_rate"] for row in make().fit(ROWS, ROWS)] == [1, 1, 0.5, 0.25]
    assert jd.load_weights(tmp_path) == (0, 0)


def test_save_interval_and_eval_interval(tmp_path):
    def evaluated(**settings):
        history = scripted(range(11), epochs=5, save_interval=2, **settings).fit(
            np.zeros((8, 1)), ROWS
        )
        return [row["step"] for row in history if "validation" in row]

    assert evaluated(output_dir=tmp_path, max_checkpoints=0) == [4, 8, 10]
    assert saved(tmp_path) == [0, 4, 8, 10]
    assert evaluated(eval_interval=3) == [3, 6, 9, 10]


def test_hooks_and_nothing_on_stdout_or_disk(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trainer, calls = trainer_for(batch_size=8, epochs=3), []
    history = trainer.fit(
        examples(16), hooks=[jd.every(2, lambda t, result: calls.append((t, result.loss)))]
    )
    assert calls == [(trainer, row["loss"]) for row in history[1::2]]
    printed = capsys.readouterr()
    assert (printed.out, list(tmp_path.iterdir())) == ("", [])
    assert "step 6/6" in printed.err and "\r" not in printed.err


def test_a_terminal_gets_a_bar_unless_progress_is_off(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    descending(max_steps=3).fit(ROWS, progress=False)
    assert_same(sys.stderr.getvalue(), "")
    descending(max_steps=3).fit(ROWS)
    assert "\r100%" in sys.stderr.getvalue()
