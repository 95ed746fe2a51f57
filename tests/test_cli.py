import re
import subprocess
import sys

import numpy as np
import optax
import pytest
from typer.testing import CliRunner

import jaxdist as jd
from jaxdist.cli.builders import build_optimizer
from jaxdist.cli.config_file import read_config
from jaxdist.cli.main import app
from tests.helpers import counting_compiles

YAML = """\
model: {name: mlp, hidden: [16]}
data: {train: data.npz, val_fraction: 0.25}
optimizer: {name: adam, lr: 0.03, b1: 0.8}
training: {mode: classification, batch_size: 16, epochs: 4}
config: {num_devices: 2, gradient_compression: {type: TopK, ratio: 0.5}}
"""
TOML = """\
model = {name = "mlp", hidden = [16]}
data = {train = "data.npz", val_fraction = 0.25}
optimizer = {name = "adam", lr = 3e-2, b1 = 0.8}
training = {mode = "classification", batch_size = 16, epochs = 4}
config = {num_devices = 2, gradient_compression = {type = "TopK", ratio = 0.5}}
"""


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    y = random.integers(3, size=128)
    x = (
        random.integers(60, size=(128, 6, 6)) + 150 * (np.arange(6) // 2 == y[:, None, None])
    ).astype(np.uint8)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    np.save(tmp_path / "short.npy", y[:5])
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    (tmp_path / "a.yaml").write_text(YAML)
    return tmp_path


def train(folder, *overrides):
    return CliRunner().invoke(
        app, ["train", str(folder / "a.yaml"), *overrides], catch_exceptions=False
    )


def validation(result, name):
    assert result.exit_code == 0, result.output
    return float(re.search(rf"Validation:.*{name} ([^,\s]+)", result.stdout)[1])


def test_it_trains_resumes_and_needs_force_for_a_change(folder):
    output = f"training.output_dir={folder / 'run'}"
    assert validation(train(folder, output), "accuracy") == 1
    assert "another run" in train(folder, output, "training.epochs=5", "optimizer.b1=0.9").stderr
    assert train(folder, output, "training.epochs=5", "optimizer.b1=0.9", "--force").exit_code == 0
    assert len(jd.read_history(folder / "run")) == 30


def test_a_convolutional_regression_on_npy_files(folder):
    overrides = [
        "model={name: conv, channels: [8]}",
        "data.train={x: x.npy, y: y.npy}",
        "training.mode=regression",
    ]
    assert (
        validation(
            train(
                folder, *overrides, "optimizer={name: lamb, lr: 3e-2}", "config={num_devices: 2}"
            ),
            "mae",
        )
        < 0.35
    )


LANGUAGE = [
    "model={name: transformer, width: 16, layers: 1, context: 8}",
    "training.mode=causal_lm",
    "config={num_devices: 2}",
]


@pytest.mark.slow
def test_text_however_it_was_saved_and_token_files_give_the_same_model(folder):
    text = "héllo, wörld\n" * 60
    (folder / "saved.TXT").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    np.frombuffer(text.encode(), np.uint8).astype(np.uint16).tofile(folder / "tokens.bin")
    settings = [*LANGUAGE, "training.epochs=7"]
    losses = {
        validation(train(folder, *settings, f"data.train={name}"), "loss")
        for name in ("saved.TXT", "tokens.bin")
    }
    assert len(losses) == 1 and losses.pop() < 1


def test_a_curriculum_of_files(folder):
    stages = "training.curriculum=[{data: {x: x.npy, y: y.npy}, until_step: 3}]"
    assert "Step 27:" in train(folder, stages, "config={num_devices: 2}").stdout


def test_configs_read_the_same_however_they_were_saved(folder):
    untidy = YAML.replace("0.03", "3e-2").replace("training", "Training").replace("\n", "  \r\n")
    (folder / "b.YML").write_bytes(untidy.encode("utf-8-sig"))
    (folder / "c.toml").write_bytes(TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        read_config(folder / "a.yaml")
        == read_config(folder / "b.YML")
        == read_config(folder / "c.toml")
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.epoch=3"], "'epoch'. Did you mean 'epochs'"),
        (["trainig.epochs=3"], "Did you mean 'training'"),
        (["model.hiden=[3]"], "Did you mean 'hidden'"),
        (["optimizer.name=adamm"], "Did you mean 'adam'"),
        (["optimizer.weight_decay=0.1"], "optimizer adam 'weight_decay'"),
        (["optimizer.lr=-1"], "optimizer.lr=-1"),
        (["training.epochs=many"], "epochs='many'"),
        (["training.batch_size=7"], "batch_size=7"),
        (["epochs"], "section.key=value"),
        (["model={name: mlp, name: conv}"], "name is given twice"),
        (["model.name=!!python/name:os.getcwd"], "not valid YAML"),
        (["model.name=transformer"], "causal_lm"),
        (["model.outputs=2"], "outputs=2, but the data needs 3"),
        (["data.train=missing.npz"], "missing.npz: No such file"),
        (["data.targets=labels"], "'labels'"),
        (["data.train={x: x.npy, y: short.npy}"], "x has 128, y has 5"),
        (
            ["data.train={x: x.npy, y: pickled.npy}"],
            "pickled.npy: it is not a NumPy array of numbers",
        ),
        (["data.val_fraction=0", "training.patience=1"], "patience=1"),
        ([*LANGUAGE, "data.train=short.npy"], "has 5 tokens"),
        ([*LANGUAGE, "data.train=y.npy", "model.heads=3"], "width=16 must divide"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(folder, overrides, message):
    with counting_compiles() as compiles:
        result = train(folder, *overrides)
    assert (result.exit_code, compiles) == (2, [])
    assert message in result.stderr


def test_help_shows_a_config():
    assert "optimizer: {name: adamw" in CliRunner().invoke(app, ["train", "--help"]).stdout


@pytest.mark.slow
def test_the_demo_learns_outside_the_checkout_and_runs_again(tmp_path):
    def demo(*options):
        return subprocess.check_output(
            [sys.executable, "-m", "jaxdist", "demo", *options], cwd=tmp_path, text=True
        )

    summary = demo()
    history = jd.read_history(tmp_path / "runs" / "demo-1")
    assert history[-1]["loss"] < 0.6 * history[0]["loss"]
    assert f"{history[-1]['wire_bytes'] / 1e6:.1f} MB instead of" in summary and "\ndef " in summary
    demo("--steps", "3")
    assert len(jd.read_history(tmp_path / "runs" / "demo-2")) == 3


@pytest.mark.slow
def test_the_advisors_command_gives_a_config_that_trains(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((8, 300), "f"), y=np.ones((8, 1), "f"))
    text = "model: {name: mlp, hidden: [300]}\ndata: {train: a.npz}\ntraining: {batch_size: 12}\n"
    (path := tmp_path / "a.yaml").write_text(text)
    arguments = [str(path), "--hosts", "8", "--link-mbit-s", "1", "config.num_devices=1"]
    result = CliRunner().invoke(app, ["advise", *arguments])
    assert "PREDICTION" in result.output and "Use slow_link()" in result.output, result.output
    path.write_text(text + result.output.splitlines()[-1].strip())
    assert CliRunner().invoke(app, ["train", str(path), "training.max_steps=2"]).exit_code == 0


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("sgd", {"momentum": 0.5, "nesterov": True}),
        ("rmsprop", {"decay": 0.5, "centered": True}),
        ("adagrad", {"initial_accumulator_value": 2.0}),
    ],
)
def test_an_optimizer_of_a_config_is_optax_s(name, keys):
    factory, rate = build_optimizer({"name": name, "lr": 0.1, **keys})
    optimizers = factory(rate), getattr(optax, name)(0.1, **keys), getattr(optax, name)(0.1)
    one = np.ones((), "f")
    ours, same, plain = (float(tx.update(one, tx.init(one))[0]) for tx in optimizers)
    assert ours == same != plain


def test_nesterov_without_momentum_is_refused():
    with pytest.raises(ValueError, match=r"optimizer\.momentum"):
        build_optimizer({"name": "sgd", "nesterov": True})
