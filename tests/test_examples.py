"""The examples, run small and as a user runs them."""

import functools
import inspect
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxdist as jd

EXAMPLES = Path(__file__).parent.parent / "examples"
MODEL = "distilbert/distilgpt2"
PROSE = (
    "The ferry left the harbour an hour late, and by the time it reached the island the last bus "
    "had gone. We walked the four miles to the village in the rain. "
)


def run(script, folder, options, devices=2):
    """What the example prints, run in `folder`."""
    command = [sys.executable, EXAMPLES / script, "--simulate", str(devices), *options.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def numbers(label, printed):
    return [float(number) for number in re.findall(label.format(r"([\d.e-]+)"), printed)]


@pytest.fixture
def gpt2():
    # Imported late, like torch below: the fast suite collects this file without their packages.
    from examples import gpt2

    return gpt2


def tokens_of(gpt2, text):
    from tokenizers import Tokenizer

    return np.array([Tokenizer.from_file(str(gpt2.find(MODEL, "tokenizer.json"))).encode(text).ids])


def jax_loss(gpt2, config, params, tokens):
    loss = jd.make_loss(functools.partial(gpt2.apply, config), "causal_lm")
    return float(jax.jit(loss)(params, tokens, None).loss)


def torch_loss(model, tokens):
    import torch
    from transformers import GPT2LMHeadModel

    reference, found = GPT2LMHeadModel.from_pretrained(model, output_loading_info=True)
    assert not found["missing_keys"]
    with torch.no_grad():
        return float(reference.eval()(torch.tensor(tokens), labels=torch.tensor(tokens)).loss)


def finetune(method, folder):
    """Trains on one passage, repeated. Returns the validation losses and the share that is sent."""
    (folder / "text.txt").write_text(PROSE * 8)
    options = "--text text.txt --steps 4 --batch-size 4 --context 16 --held-out 4 --output model"
    printed = run("finetune_gpt2.py", folder, f"{method} {options}")
    labels = "{} before", "{} after", "compression_ratio={}"
    return [numbers(label, printed)[0] for label in labels]


def test_own_loop_learns_on_two_nodes(tmp_path):
    printed = run("own_loop.py", tmp_path, "--node-size 2 --steps 150", devices=4)
    losses = numbers("loss {}", printed)
    assert "{'node': 2, 'local': 2}" in printed
    assert printed.count("PowerSGD") == 3
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.slow
def test_image_classifier_learns_and_saves_its_statistics(tmp_path):
    options = "--limit 1024 --epochs 3 --batch-size 64 --output run"
    printed = run("image_classifier.py", tmp_path, options)
    assert numbers("accuracy {}", printed)[-1] > 0.65
    assert numbers("compression_ratio={}", printed)[0] < 0.15
    rates = [row["learning_rate"] for row in jd.read_history(tmp_path / "run")]
    assert max(rates) > 5 * max(rates[0], rates[-1])
    _, model_state = jd.load_weights(tmp_path / "run")
    assert not np.allclose(model_state["batch_stats"]["BatchNorm_0"]["var"], 1, atol=0.1)


@pytest.mark.slow
def test_language_model_learns_samples_and_resumes(tmp_path):
    options = "--width 32 --layers 1 --context 32 --batch-size 16 --report-every 50 --output run"
    printed = run("language_model.py", tmp_path, f"{options} --steps 150")
    assert numbers("step {}:", printed) == [50, 100, 150]
    assert numbers("validation loss: {}", printed)[0] < 3.5  # a uniform guess gives 5.55
    assert numbers("compression_ratio={}", printed)[0] < 0.25
    sample = printed.partition("sample:\n")[2]
    assert sample.startswith("def ") and len(sample) > 150

    printed = run("language_model.py", tmp_path, f"{options} --steps 200")
    assert numbers("step {}:", printed) == [200]
    assert [row["step"] for row in jd.read_history(tmp_path / "run")] == list(range(1, 201))


@pytest.mark.slow
def test_gpt2_agrees_with_transformers_by_name_and_from_a_folder(gpt2, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(gpt2.find(MODEL, name), tmp_path / name)
    tokens = tokens_of(gpt2, PROSE + inspect.getsource(textwrap.fill))
    expected = torch_loss(MODEL, tokens)
    for model in (MODEL, str(tmp_path)):
        assert jax_loss(gpt2, *gpt2.load(model), tokens) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_full_finetuning_exports_a_model_that_transformers_loads(gpt2, tmp_path):
    before, after, sent = finetune("full", tmp_path)
    assert after < before - 0.5
    assert sent < 0.02
    tokens, folder = tokens_of(gpt2, PROSE), str(tmp_path / "model")
    loss = jax_loss(gpt2, *gpt2.load(folder), tokens)
    assert loss == pytest.approx(torch_loss(folder, tokens), abs=1e-4)
    assert loss < torch_loss(MODEL, tokens) - 0.5


@pytest.mark.slow
def test_lora_learns_and_leaves_the_backbone_unchanged(gpt2, tmp_path):
    before, after, sent = finetune("lora", tmp_path)
    assert after < before - 0.05
    assert sent < 0.15
    config, backbone = gpt2.load(MODEL)
    _, merged = gpt2.load(str(tmp_path / "model"))
    saved = load_file(tmp_path / "model" / "adapters.safetensors")
    adapters = [{name: saved[f"h.{n}.{name}"] for name in ("lora_a", "lora_b")} for n in range(6)]

    # The original backbone with the saved adapters gives the loss that the trainer last measured.
    stream = tokens_of(gpt2, PROSE * 8)[0]
    held_out = np.lib.stride_tricks.sliding_window_view(stream, 17)[::16][-4:]
    for params in (gpt2.attach(backbone, adapters), merged):
        assert jax_loss(gpt2, config, params, held_out) == pytest.approx(after, abs=2e-4)

    for old, new, adapter in zip(backbone["h"], merged["h"], adapters, strict=True):
        change = new["attn"]["c_attn"].pop("weight") - old["attn"]["c_attn"].pop("weight")
        assert change.any()
        np.testing.assert_allclose(change, adapter["lora_a"] @ adapter["lora_b"], atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, merged, backbone)
