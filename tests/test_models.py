"""Mixed precision, recomputation, the built-in losses, and models from three libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from jaxdist.cli.models import ConvNet, Transformer
from jaxdist.optim.loss_scale import LossScale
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
    predict,
    primitives,
    step_program,
    trainer_for,
)


def nested(params, batch, key=None):
    """Products inside each construct that holds a program."""

    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
    x = jax.jit(product)(batch["x"], params["w1"])
    square = params["w2"] @ params["w2"].T / 30
    x = lax.scan(
        lambda x, _: (jax.checkpoint(lambda x: jax.nn.relu(x @ square) + x)(x), None), x, length=2
    )[0]
    x = lax.cond(x.sum() < 1e9, lambda: x @ params["w2"], lambda: x[:, :9])
    x = lax.conv(x[:, None], params["b1"][None, None, :3], (1,), "SAME")[:, 0]
    return jnp.mean((x - batch["y"]) ** 2)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", jnp.bfloat16), ("fp16", jnp.float16)])
def test_every_product_runs_in_low_precision_on_float32_weights(name, dtype):
    trainer = trainer_for(nested, optax.sgd(0.01), mixed_precision=name)
    products = [
        e
        for e in primitives(step_program(trainer, examples(24)).jaxpr.jaxpr)
        if e.primitive.name in ("dot_general", "conv_general_dilated") and e.outvars[0].aval.ndim
    ]
    assert len(products) >= 14 and all(v.aval.dtype == dtype for e in products for v in e.invars)
    losses = np.array([trainer.step(batch).loss for batch in batches(3)])
    params, expected = on_one_device(nested, mlp(), optax.sgd(0.01), batches(3))
    assert_close((trainer.params, losses), (params, np.array(expected)), rtol=2e-2, atol=1e-3)
    assert differs(losses, np.array(expected))
    assert trainer.params["w1"].dtype == np.float32


def test_mixed_precision_rounds_no_target():
    def function(params, batch, key):
        error = predict(params, 0 * batch["x"])[:, 0] * 0 + 1000 - batch["y"]
        return jnp.vdot(error, error) / len(error)

    batch = {"x": examples(8)["x"], "y": np.full(8, 1000 - 1.001, "f")}
    trainer = trainer_for(function, mixed_precision="bf16")
    assert trainer.step(batch).loss == pytest.approx((1000 - float(batch["y"][0])) ** 2, rel=1e-6)


def test_the_loss_scale_rescues_small_gradients_and_backs_off_from_large_ones():
    small = trainer_for(lambda *a: 1e-7 * loss(*a), optax.sgd(1e6), mixed_precision="fp16")
    small.step(examples(24))
    assert_close(
        small.params, on_one_device(loss, mlp(), optax.sgd(0.1), [examples(24)])[0], atol=1e-3
    )
    large = trainer_for(lambda *a: 100 * loss(*a), mixed_precision="fp16")
    results = [large.step(examples(24)) for _ in range(8)]
    skipped = sum(result.skipped for result in results)
    assert 0 < skipped < 7 and not results[-1].skipped
    assert results[-1].loss_scale == 2.0 ** (15 - skipped)
    assert LossScale(jnp.float32(8), jnp.int32(1999)).after(jnp.bool_(True)) == (16, 0)


def deep(params, batch, key=None):
    def block(layer, x, mask):
        return x + mask * jnp.tanh(jnp.tanh(x @ layer) @ layer.T)

    return jnp.mean(jd.sequential(block, params, batch, mask=np.arange(64) > 3) ** 2)


def test_recomputation_and_accumulation_lower_the_peak_and_keep_the_gradient():
    random = np.random.default_rng(0)
    params, batch = (
        random.standard_normal((14, 64, 64), "f") / 20,
        random.standard_normal((2048, 64), "f"),
    )
    expected = on_one_device(deep, params, optax.sgd(0.1), [batch])[0]

    def peak(**settings):
        trainer = trainer_for(jax.jit(deep), optax.sgd(0.1), params, devices=1, **settings)
        memory = step_program(trainer, batch).lower().compile().memory_analysis()
        trainer.step(batch)
        assert_close(trainer.params, expected)
        return memory.temp_size_in_bytes

    plain = peak()
    assert peak(checkpoints=4) < 0.55 * plain
    assert peak(gradient_accumulation=4) < 0.35 * plain


@pytest.mark.parametrize("layers", [np.arange(3), [0, 1, 2]], ids=["stacked", "list"])
def test_sequential_gives_each_layer_its_own_key(layers):
    def block(layer, x, key):
        return x.at[layer].set(jax.random.uniform(key))

    assert len(set(jd.sequential(block, layers, jnp.zeros(3), key=jax.random.key(0)).tolist())) == 3


def test_the_built_in_losses_against_numpy():
    random = np.random.default_rng(0)
    table, tokens = random.standard_normal((7, 7), "f"), random.integers(7, size=(4, 6))
    log_p = table - np.log(np.exp(table).sum(1, keepdims=True))

    def run(mode, batch, apply=lambda params, x: params[x]):
        return jax.jit(jd.make_loss(apply, mode))(table, batch, None)

    mask = random.random((4, 6)) < 0.7
    output = run("causal_lm", {"tokens": tokens, "mask": mask})
    assert_close(
        (output.loss, output.weight),
        (-log_p[tokens[:, :-1], tokens[:, 1:]][mask[:, 1:]].mean(), mask[:, 1:].sum()),
    )
    x, y = tokens[:, 0], tokens[:, 1]
    for targets in (y, y[:, None], np.eye(7)[y]):
        output = run("classification", (x, targets))
        assert_close(
            (output.loss, output.metrics["accuracy"]),
            (-log_p[x, y].mean(), np.mean(table[x].argmax(1) == y)),
        )
    assert np.isnan(run("classification", (x, y + 7)).loss)
    assert_close(
        run("regression", {"x": x, "y": y}, lambda p, x: p[x, :1]).loss,
        np.mean((table[x, 0] - y) ** 2),
    )
    with pytest.raises(ValueError, match=r"\(4, 7\), the targets \(4,\)"):
        run("regression", (x, y))


def test_linen_models_train():
    model, tokens = Transformer(16, 8, 16, dropout=0.1), np.arange(8 * 9).reshape(8, 9) % 16
    params = jax.jit(model.init)(jax.random.key(0), tokens[:, :-1])
    trainer = trainer_for(
        jd.make_loss(model.apply, "causal_lm"),
        params=params,
        checkpoints=2,
        batch_size=8,
        epochs=30,
    )
    assert trainer.fit(tokens, tokens)[-1]["validation"]["accuracy"] == 1
    images = np.zeros((2, 9, 9))
    assert jax.eval_shape(ConvNet(3).init_with_output, jax.random.key(0), images)[0].shape == (2, 3)


def test_an_equinox_module_trains_as_it_is(tmp_path):
    import equinox as eqx

    model = eqx.nn.Sequential(
        [eqx.nn.MLP(12, 9, 32, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1)]
    )

    def function(model, batch, key):
        outputs = jax.vmap(model.layers[0])(batch["x"])
        return jnp.mean(
            (model.layers[1](outputs, key=key, inference=key is None) - batch["y"]) ** 2
        )

    trainer = trainer_for(
        function, params=model, batch_size=24, max_steps=40, save_interval=99, output_dir=tmp_path
    )
    trainer.fit(examples(48))
    assert function(trainer.params, examples(48), None) < 0.5 * function(model, examples(48), None)
    loaded = jd.load_weights(tmp_path, like=model)[0]
    assert_close(function(loaded, examples(48), None), trainer.evaluate(examples(48))["loss"])


def test_an_nnx_module_with_batch_norm_dropout_and_frozen_weights(tmp_path):
    nnx = pytest.importorskip(
        "flax.nnx", reason="flax's NNX does not import on this jax", exc_type=Exception
    )
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(12, 32, rngs=rngs),
        nnx.BatchNorm(32, momentum=0.8, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(32, 9, rngs=rngs),
    )
    first = np.array(model.layers[3].kernel[...])

    def function(model, batch):
        return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)

    adapter = jd.from_nnx(model, function, wrt=nnx.All(nnx.Param, nnx.PathContains(3)))
    training = jd.TrainingParams(batch_size=48, max_steps=40, save_interval=99, output_dir=tmp_path)
    trainer = adapter.trainer(optax.adam(2e-2), jd.DistributedConfig(num_devices=2), training)
    history = trainer.fit(examples(48))
    assert history[-1]["loss"] < 0.5 * history[0]["loss"]
    assert_replicated(trainer.state.model_state)
    for trained in (adapter.module(trainer), adapter.module(*jd.load_weights(tmp_path))):
        trained.eval()
        assert_close(function(trained, examples(48)), trainer.evaluate(examples(48))["loss"])
        assert_same(trained.layers[0].kernel[...], model.layers[0].kernel[...])
        assert differs(trained.layers[1].var[...], model.layers[1].var[...])
    assert_same(model.layers[3].kernel[...], first)
    trees = {"model_state": adapter.model_state, "frozen": adapter.frozen}
    losses = [
        adapter.loss_fn(adapter.params, examples(8), jax.random.key(n), **trees).loss
        for n in (0, 0, 1)
    ]
    assert losses[0] == losses[1] != losses[2]
