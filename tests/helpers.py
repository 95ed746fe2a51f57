"""Small models, and one-device references that share no code with the library."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxdist as jd

AXES = ("node", "local")


def mesh_of(devices, local=None):
    return jd.make_mesh(local, num_devices=devices)


def on_devices(function, mesh, *arguments, check_vma=True):
    """Runs `function` on each device's row of the arguments, and stacks what each returns."""

    def run(*rows):
        result = function(*jax.tree.map(lambda x: x[0], rows))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result)

    each = P(mesh.axis_names)
    mapped = jax.shard_map(run, mesh=mesh, in_specs=each, out_specs=each, check_vma=check_vma)
    return jax.device_get(jax.jit(mapped)(*arguments))


def assert_close(actual, expected, rtol=2e-5, atol=2e-6):
    def check(a, b):
        assert np.shape(a) == np.shape(b)
        wide = np.complex128 if np.iscomplexobj(b) else float
        np.testing.assert_allclose(np.asarray(a, wide), np.asarray(b, wide), rtol=rtol, atol=atol)

    jax.tree.map(check, actual, expected)


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def differs(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any(not np.allclose(a, b, rtol=1e-5, atol=1e-7) for a, b in pairs)


def assert_replicated(tree):
    for leaf in jax.tree.leaves(tree):
        assert len({np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}) == 1


def mlp(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"w1": (12, 32), "b1": (32,), "w2": (32, 9)}
    return {k: (0.3 * random.standard_normal(s)).astype("f") for k, s in shapes.items()}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss(params, batch, key=None):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)


def deep(width):
    random = np.random.default_rng(0)
    shapes = [(12, width), *[(width, width)] * 5, (width, 9)]
    return [(random.standard_normal(s) / s[0] ** 0.5).astype("f") for s in shapes]


def deep_loss(params, batch, key=None):
    x = batch["x"]
    for layer in params:
        x = jnp.tanh(x @ layer)
    return jnp.mean((x - batch["y"]) ** 2)


def examples(count, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, 12)).astype("f")
    return {"x": x, "y": np.sin(x[:, :9] + x[:, 3:])}


def batches(count, size=24):
    return [examples(size, seed) for seed in range(count)]


def rows(batch, start, stop):
    return jax.tree.map(lambda x: x[start:stop], batch)


def on_one_device(function, params, optimizer, steps):
    """Plain JAX training. Returns the parameters and each step's loss."""

    @jax.jit
    def step(params, state, batch):
        value, grads = jax.value_and_grad(function)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for batch in steps:
        params, state, value = step(params, state, batch)
        losses.append(float(value))
    return params, losses


def trainer_for(function=loss, optimizer=None, params=None, *, devices=4, **settings):
    """A trainer; each setting goes to the config, the training parameters or the trainer."""

    def taken(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return {name: settings.pop(name) for name in names if name in settings}

    config = jd.DistributedConfig(num_devices=devices, **taken(jd.DistributedConfig))
    training = jd.TrainingParams(**taken(jd.TrainingParams))
    params = mlp() if params is None else params
    return jd.Trainer(function, params, optimizer or optax.adam(1e-2), config, training, **settings)


def snapshot(trainer):
    return jax.tree.map(np.array, trainer.state)


@contextlib.contextmanager
def counting_compiles():
    compiles = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compiles.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def primitives(jaxpr):
    """Every equation of a traced program, nested ones too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from primitives(inner)


def step_program(trainer, batch):
    """The traced program of a trainer that synchronises at every step."""
    from jaxdist.training.batches import rows_of

    run, placed = trainer._run, trainer._loader.load(rows_of(batch)).batch
    return run.engine.program.jitted.trace(run.state, run.frozen, placed, run.current_knobs())
