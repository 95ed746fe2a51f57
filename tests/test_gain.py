"""Tuned recipes keep exact training's step size, where a replica's own Adam would shorten it."""

import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist.optim.gain import gain_limit, rank_leaves
from tests.helpers import mlp, trainer_for


def distance(optimizer, noise, **settings):
    """How far 60 steps move, on a constant gradient with noise of each device's own."""
    params, random = np.zeros((32, 64), "f"), np.random.default_rng(0)
    trainer = trainer_for(lambda p, batch, key: (p * batch).sum(), optimizer, params, **settings)
    for _ in range(60):
        trainer.step(1 + noise * random.standard_normal((4, 32, 64), "f"))
    trainer.flush()
    return -float(trainer.params.mean())


@pytest.mark.parametrize(
    ("tuned", "plain"),
    [
        ({"gradient_compression": jd.OneBit()}, {"gradient_compression": jd.OneBit(gain=False)}),
        ({"local_steps": jd.DiLoCo()}, {"local_steps": jd.DiLoCo(2)}),
        (
            {"async_param_updates": True},
            {"async_param_updates": True, "local_steps": jd.DiLoCo(gain=False)},
        ),
    ],
    ids=["on the update", "local steps", "delayed"],
)
def test_the_gain_restores_adams_progress_under_noise_and_only_there(tuned, plain):
    adam = optax.adam(0.01)
    exact = distance(adam, 10)
    assert distance(adam, 10, **plain) == pytest.approx(exact / 2, rel=0.15)
    assert distance(adam, 10, **tuned) == pytest.approx(exact, rel=0.15)
    assert distance(adam, 0, **tuned) == pytest.approx(0.6, rel=0.01)


@pytest.mark.parametrize(
    ("optimizer", "limit"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9)), 1),
        (optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)), 1),
        (optax.set_to_zero(), 1),
        (optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, 1000, 5000), weight_decay=0.1), 2),
        (optax.adam(optax.cosine_decay_schedule(1e-3, 50)), 2),
        (optax.lion(1e-4), 2),
    ],
    ids=["sgd", "decayed sgd", "frozen", "adamw", "short adam", "lion"],
)
def test_only_optimizers_that_ignore_the_gradients_size_get_a_gain(optimizer, limit):
    assert gain_limit(optimizer, mlp(), rank_leaves(optimizer, mlp())) == limit


def test_the_limit_is_that_of_the_largest_leaves_on_which_the_gain_is_measured():
    params = {f"w{size}": np.ones((size, 2), "f") for size in range(1, 9)}
    for large, small, limit in (("adam", "sgd", 2), ("sgd", "adam", 1)):
        labels = {name: large if len(x) > 4 else small for name, x in params.items()}
        optimizer = optax.partition({"adam": optax.adam(1e-3), "sgd": optax.sgd(10.0)}, labels)
        assert gain_limit(optimizer, params, rank_leaves(optimizer, params)) == limit


@pytest.mark.parametrize("frozen", [optax.set_to_zero(), optax.adamw(0.0)], ids=["off", "rate 0"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: optax.chain(optax.clip_by_global_norm(1.0), inner),
        lambda inner: optax.apply_if_finite(inner, 5),
        lambda inner: optax.MultiSteps(inner, 2).gradient_transformation(),
    ],
    ids=["clipped", "if finite", "accumulated"],
)
def test_a_frozen_leaf_is_ranked_last_inside_any_wrapper(wrap, frozen):
    params = {"a": np.zeros(8, "f"), "b": np.zeros(64, "f"), "c": np.zeros(16, "f")}
    inner = optax.partition({0: optax.adam(0.01), 1: frozen}, {"a": 0, "b": 1, "c": 0})
    assert rank_leaves(wrap(inner), params) == [2, 0, 1]
    assert gain_limit(wrap(inner), params, [2, 0, 1]) == 2


@pytest.mark.parametrize(
    "tuned",
    [{"gradient_compression": jd.OneBit()}, {"local_steps": jd.DiLoCo(fragments=3)}],
    ids=["on the update", "fragments"],
)
def test_a_head_gets_its_gain_beside_larger_leaves_that_the_optimizer_freezes(tuned):
    params = {"head": np.zeros((32, 64), "f"), "backbone": [np.zeros((64, 64), "f")] * 4}
    rules = {"head": optax.adam(0.01), "backbone": optax.set_to_zero()}
    optimizer = optax.partition(rules, {name: name for name in params})
    trainer = trainer_for(
        lambda p, batch, key: (p["head"] * batch).sum(), optimizer, params, **tuned
    )
    random = np.random.default_rng(0)
    for _ in range(60):
        trainer.step(1 + 10 * random.standard_normal((4, 32, 64), "f"))
    trainer.flush()
    moved = -float(trainer.params["head"].mean())
    assert moved == pytest.approx(distance(rules["head"], 10), rel=0.15)


def test_a_tree_with_no_real_leaf_gets_no_gain():
    tx = jd.distributed(optax.adam(0.01), "i", jd.OneBit())
    assert optax.tree.get(tx.init(np.zeros((8, 4), np.complex64)), "gain_limit") == 1
