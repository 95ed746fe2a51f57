import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import jaxdist as jd
from jaxdist.collectives import packing
from jaxdist.collectives.axes import Axes
from tests.helpers import (
    AXES,
    assert_close,
    assert_same,
    counting_compiles,
    mesh_of,
    on_devices,
    primitives,
)

STRATEGIES = [jd.AllReduce(), jd.Hierarchical(), jd.Ring(), jd.Tree(), jd.Pipelined(3, 64)]
MESHES = [(1, 1), (2, 1), (3, 3), (6, 2), (8, 4), (12, 3)]


def awkward_tree(devices):
    random = np.random.default_rng(devices)

    def draw(*shape):
        return random.standard_normal((devices, *shape), np.float32)

    return {
        "odd": draw(7, 13),
        "scalar": draw(),
        "empty": draw(0, 3),
        "bf16": draw(33).astype(jnp.bfloat16),
        "f16": draw(5).astype(np.float16),
        "int": (100 * draw(3)).astype(np.int32),
        "complex": draw(2) + 1j * draw(2),
    }


def check_means(means, tree):
    for name, leaf in tree.items():
        wide = leaf.astype(complex if name == "complex" else float).mean(0)
        assert means[name].dtype == (np.float32 if name == "int" else leaf.dtype)
        assert_close(means[name][0], wide, rtol=2**-8 if "16" in name else 1e-5, atol=1e-5)
        assert (means[name] == means[name][0]).all()


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize(("devices", "local"), MESHES)
def test_every_strategy_gives_the_mean_and_is_known_to_be_replicated(strategy, devices, local):
    mesh, tree = mesh_of(devices, local), awkward_tree(devices)

    def run(tree):
        means = jd.all_reduce(tree, axis_name=AXES[::-1], strategy=strategy)
        assert not any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(means))
        wire, words = jd.Wire(strategy, AXES), tree["odd"].ravel()[: 7 * devices]
        return means, wire.gather([tree["bf16"]]), wire.all_to_all([words.reshape(devices, 7)])

    means, (gathered,), (swapped,) = on_devices(run, mesh, tree)
    check_means(means, tree)
    assert all((copy == tree["bf16"]).all() for copy in gathered)
    sent = tree["odd"].reshape(devices, -1)[:, : 7 * devices].reshape(devices, devices, 7)
    assert_same(swapped, sent.swapaxes(0, 1))


@pytest.mark.parametrize("strategy", [*STRATEGIES, jd.Hierarchical(2), jd.Hierarchical(3)], ids=str)
def test_under_pmap(strategy):
    tree = awkward_tree(6)
    means = jax.pmap(lambda t: jd.all_reduce(t, "i", strategy), "i", devices=jax.devices()[:6])(
        tree
    )
    check_means(jax.device_get(means), tree)


def test_group_size_splits_a_single_axis_under_shard_map():
    mesh, tree = jax.sharding.Mesh(jax.devices()[:6], ("data",)), awkward_tree(6)
    check_means(
        on_devices(lambda t: jd.all_reduce(t, "data", jd.Hierarchical(2)), mesh, tree), tree
    )


def test_sum_keeps_integers_and_counts_booleans():
    tree = np.full((3, 2), 2**25 + 1, np.int32), np.array([True, False, True])
    big, count = on_devices(lambda t: jd.all_reduce(t, AXES, op="sum"), mesh_of(3), tree)
    assert (big == 3 * (2**25 + 1)).all()
    assert (count == 2).all()


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_narrow_floats_are_rounded_once_and_do_not_overflow(strategy):
    bf16 = np.array([256] + [1] * 7, jnp.bfloat16)  # 256 + 1 is 256 in bfloat16
    f16 = np.full(8, 60000, np.float16)
    means = on_devices(lambda t: jd.all_reduce(t, AXES, strategy), mesh_of(8, 4), (bf16, f16))
    assert means[0][0] == jnp.bfloat16(263 / 8)
    assert means[1][0] == 60000


def test_a_ring_can_be_differentiated():
    def total(x):
        return jd.all_reduce((x**2).sum(), AXES, jd.Ring(), op="sum")

    mapped = jax.shard_map(total, mesh=mesh_of(3), in_specs=P(AXES), out_specs=P())
    assert_close(jax.jit(jax.grad(mapped))(np.arange(3.0)), 2 * np.arange(3.0))


def traced(strategy, mesh, leaves):
    meters = []

    def run(leaves):
        axes = Axes.of(AXES)
        meters.append(axes.meter)
        return jd.Wire(strategy, axes).sum(leaves)

    mapped = jax.shard_map(run, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    equations = list(primitives(jax.make_jaxpr(mapped)(leaves).jaxpr))
    return [equation.primitive.name for equation in equations], meters[0]


def test_small_leaves_share_one_collective():
    names, _ = traced(jd.AllReduce(), mesh_of(4), [np.zeros(n + 1, "f") for n in range(100)])
    assert names.count("psum") == 1


def test_a_hierarchical_node_sends_what_one_device_would():
    leaves = [np.zeros(1200, "f")]
    alone = traced(jd.AllReduce(), mesh_of(3, 1), leaves)[1].wire
    assert alone == 2 * 2 / 3 * 4800
    assert traced(jd.Hierarchical(), mesh_of(12, 4), leaves)[1].wire == pytest.approx(alone)
    assert traced(jd.AllReduce(), mesh_of(12, 4), leaves)[1].wire > 1.3 * alone


def test_tree_takes_logarithmic_rounds_and_a_rings_bytes():
    names, meter = traced(jd.Tree(), mesh_of(8), [np.zeros(800, "f")])
    assert names.count("ppermute") == 6
    assert meter.wire == traced(jd.Ring(), mesh_of(8), [np.zeros(800, "f")])[1].wire == 5600


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_pipelined_keeps_depth_chunks_in_flight(depth):
    names, _ = traced(jd.Pipelined(depth, chunk_bytes=400), mesh_of(2), [np.zeros(800, "f")])
    assert names.count("psum") == 8
    assert names.count("optimization_barrier") == 8 - depth


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(bits=st.integers(1, 8), count=st.integers(1, 300))
def test_packing_loses_nothing_and_wastes_under_a_word_a_field(bits, count):
    codes = np.random.default_rng(count).integers(2**bits, size=count, dtype=np.uint32)

    @jax.jit
    def there_and_back(codes):
        words = packing.pack(codes, bits)
        assert words.size < count * bits / 32 + bits.bit_count()
        return packing.unpack(words, bits, count)

    assert_same(there_and_back(codes), codes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jd.all_reduce(x, "data"), r"Unknown axis 'data'.*'node', 'local'"),
        (lambda x: jd.all_reduce(x, AXES, op="max"), "op='max'"),
        (lambda x: jd.all_reduce(x, AXES, strategy=jd.Ring), "pass a strategy"),
        (lambda x: jd.all_reduce(x, AXES, jd.Hierarchical(4)), r"group_size=4.*\[1, 2, 3, 6\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        on_devices(call, mesh_of(6), np.zeros((6, 4), "f"))


def test_a_reduction_outside_jit_compiles_only_once():
    mean = jax.vmap(lambda tree: jd.all_reduce(tree, "i"), axis_name="i")
    tree = [jnp.arange(8.0).reshape(2, 4)] * 2
    mean(tree)
    with counting_compiles() as compiles:
        result = mean(tree)
    assert not compiles and result[1].tolist() == [[2, 3, 4, 5]] * 2
