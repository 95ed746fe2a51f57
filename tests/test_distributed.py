"""`jd.distributed` and `jd.value_and_grad`, against one-device JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxdist as jd
from tests.helpers import (
    AXES,
    assert_close,
    assert_replicated,
    assert_same,
    batches,
    differs,
    loss,
    mesh_of,
    mlp,
    on_one_device,
    rows,
)

CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-2))


def train(tx, mesh, steps, *, check_vma=True, own=jd.local, state=None, params=None):
    params = params or mlp()
    state, specs = jd.shard_state(state or tx.init(params), mesh)

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(P(), specs, P(AXES)), out_specs=(P(), specs), check_vma=check_vma
    )
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(own(params, AXES), batch)
        updates, state = tx.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    params = jax.device_put(params, NamedSharding(mesh, P()))
    for batch in steps:
        params, state = jax.block_until_ready(step(params, state, batch))
    return params, state


@pytest.mark.parametrize("check_vma", [True, False])
def test_exact_equals_one_device(check_vma):
    tx = jd.distributed(CLIPPED_ADAM, axis_name=AXES, strategy=jd.Hierarchical())
    params, _ = train(tx, mesh_of(6, 2), batches(4), check_vma=check_vma)
    assert_close(params, on_one_device(loss, mlp(), CLIPPED_ADAM, batches(4))[0])
    assert_replicated(params)


def test_extra_arguments_reach_the_optimizer_and_value_is_the_mean():
    params, _ = train(jd.distributed(optax.polyak_sgd(), AXES), mesh_of(4), batches(1))
    value, grads = jax.value_and_grad(loss)(mlp(), batches(1)[0])
    rate = min(1, value / optax.tree.norm(grads) ** 2)
    assert_close(params, jax.tree.map(lambda p, g: p - rate * g, mlp(), grads))


def test_on_the_update_each_replica_clips_and_runs_its_own_optimizer():
    tx = jd.distributed(CLIPPED_ADAM, AXES, jd.Selective(jd.OneBit(on="update"), min_size=10**6))
    params, _ = train(tx, mesh_of(2), batches(3))
    expected, states = mlp(), [CLIPPED_ADAM.init(mlp())] * 2
    for batch in batches(3):
        grads = [jax.grad(loss)(expected, rows(batch, 12 * i, 12 * i + 12)) for i in (0, 1)]
        updates, states = zip(*map(CLIPPED_ADAM.update, grads, states, [expected] * 2), strict=True)
        expected = jax.tree.map(lambda p, a, b: p + (a + b) / 2, expected, *updates)
    assert_close(params, expected)


def test_error_correction_makes_up_for_what_was_not_sent():
    def final_loss(**options):
        tx = jd.distributed(optax.sgd(0.3), AXES, jd.TopK(k=2, on="gradient"), **options)
        return loss(train(tx, mesh_of(2), batches(1) * 60)[0], batches(1)[0])

    assert final_loss() < 0.7 * final_loss(error_correction=False)


def test_unshard_state_averages_the_residuals_and_moves_to_another_mesh():
    tx = jd.distributed(optax.adam(1e-2), AXES, jd.PowerSGD(1))
    params, state = train(tx, mesh_of(4), batches(2))
    view, stacked = jd.unshard_state(state), state.reduction.residual.value["w1"]
    assert jax.tree.structure(view) == jax.tree.structure(tx.init(mlp()))
    assert differs(stacked[0], stacked[1])
    assert_close(view.reduction.residual.value["w1"], np.mean(stacked, 0))
    moved, _ = train(tx, mesh_of(6, 2), batches(3)[2:], state=view, params=jax.device_get(params))
    assert_close(moved, train(tx, mesh_of(4), batches(3))[0], atol=1e-4)


def test_pmap_equals_shard_map_and_unshards():
    tx = jd.distributed(optax.adam(1e-2), "i", jd.OneBit(), jd.Hierarchical(group_size=2))

    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(jd.local(params, "i"), batch), state, params)
        return optax.apply_updates(params, updates), state

    step = jax.pmap(step, "i", devices=jax.devices()[:4])
    carried = jax.tree.map(lambda x: np.stack([x] * 4), (mlp(), tx.init(mlp())))
    for batch in batches(2):
        carried = step(*carried, jax.tree.map(lambda x: x.reshape(4, 6, -1), batch))
    meshed = jd.distributed(optax.adam(1e-2), AXES, jd.OneBit(), jd.Hierarchical())
    params, state = train(meshed, mesh_of(4, 2), batches(2))
    assert_close(jax.tree.map(lambda x: np.asarray(x)[3], carried[0]), params)
    assert_close(jd.unshard_state(carried[1]), jd.unshard_state(state))


def test_a_gradient_that_is_already_summed_is_refused():
    tx = jd.distributed(optax.sgd(0.1), AXES)
    with pytest.raises(ValueError, match=r"'b1' is already summed.*jd\.local"):
        train(tx, mesh_of(4, 2), batches(1), own=lambda params, axes: params)


def test_an_unknown_axis_is_refused():
    with pytest.raises(ValueError, match="Unknown axis 'batch'"):
        train(jd.distributed(optax.sgd(0.1), "batch"), mesh_of(2), batches(1))


SPECS = {"w1": P(None, "model"), "b1": P(), "w2": P("model", None)}


def model_parallel(kind=AxisType.Auto, specs=SPECS):
    mesh = jax.make_mesh((3, 2), ("data", "model"), (kind,) * 2, devices=jax.devices()[:6])
    return mesh, {k: jax.device_put(x, NamedSharding(mesh, specs[k])) for k, x in mlp().items()}


@pytest.mark.parametrize("strategy", [None, jd.Ring()], ids=str)
def test_value_and_grad_is_exact_and_keeps_each_leafs_sharding(strategy):
    (mesh, params), (batch,) = model_parallel(), batches(1)
    f = jd.value_and_grad(loss, mesh, axis_name="data", strategy=strategy)
    value, grads, _ = jax.jit(f)(params, f.init(params), batch)
    assert_close((value, grads), jax.value_and_grad(loss)(mlp(), batch))
    assert all(grads[k].sharding.is_equivalent_to(x.sharding, x.ndim) for k, x in params.items())


def test_value_and_grad_with_explicit_axes_and_outside_jit():
    specs = {"w1": P(), "b1": P(), "w2": P()}
    (mesh, params), (batch,) = model_parallel(AxisType.Explicit, specs), batches(1)
    f = jd.value_and_grad(loss, mesh)
    assert_close(f(params, f.init(params), batch)[:2], jax.value_and_grad(loss)(mlp(), batch))


@pytest.mark.parametrize("compressor", [jd.PowerSGD(2), jd.OneBit(), jd.TopK(0.1)], ids=str)
def test_value_and_grad_compresses_shards_without_gathering_them(compressor):
    (mesh, params), (batch,) = model_parallel(), batches(1)
    f = jd.value_and_grad(loss, mesh, compressor=compressor)
    state = f.init(params)
    step = jax.jit(f).lower(params, state, batch).compile()
    gathered = re.findall(r"f32\[([\d,]+)\]\S* all-gather", step.as_text())
    assert all(np.prod([int(n) for n in shape.split(",")]) <= 32 for shape in gathered)  # b1 alone
    exact, sent = jax.grad(loss)(mlp(), batch), []
    for _ in range(100):
        _, grads, state = step(params, state, batch)
        sent.append(jax.device_get(grads))
    assert differs(sent[0], exact)
    assert_replicated(grads["b1"])
    for name, grad in exact.items():  # error feedback sends everything in the end
        assert np.linalg.norm(np.mean([g[name] for g in sent], 0) - grad) < 0.2 * np.linalg.norm(
            grad
        )
    _, grads, after = step(params, state, batch | {"y": batch["y"] * np.float32("nan")})
    assert not jnp.isfinite(grads["w1"]).all()
    assert_same([r[1:] for r in after.reductions.value], [r[1:] for r in state.reductions.value])


def test_value_and_grad_refuses_what_it_cannot_do():
    mesh, params = model_parallel(specs=SPECS | {"w1": P("data")})
    with pytest.raises(ValueError, match=r"'w1' is sharded.*data"):
        jd.value_and_grad(loss, mesh).init(params)
    with pytest.raises(ValueError, match="on='update'"):
        jd.value_and_grad(loss, mesh, compressor=jd.OneBit(on="update"))
    with pytest.raises(ValueError, match="Unknown axis"):
        jd.value_and_grad(loss, mesh, axis_name="batch")
