"""What each compressor sends, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdist as jd
from jaxdist.collectives.axes import Axes
from jaxdist.collectives.meter import Meter
from jaxdist.compression.reduction import Reduction
from jaxdist.compression.selection import largest, positions
from jaxdist.compression.top_k import at_density
from tests.helpers import AXES, assert_close, assert_same, mesh_of, on_devices


def reduce(compressor, grads, *, local=None, steps=1, **options):
    """The last of `steps` means of one leaf, whose first axis is the devices, and its bytes."""
    reduction = Reduction(compressor, **options)

    def run(grad):
        def step(state, _):
            axes = Axes.of(AXES)
            reduced = reduction(grad, state, axes)
            return reduced.state, (reduced.mean, axes.meter.digits())

        return jax.lax.scan(step, reduction.init(grad), length=steps)[1]

    means, digits = on_devices(run, mesh_of(len(grads), local), grads, check_vma=False)
    return means[0, -1], Meter.read(digits[0, -1])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(actual, expected):
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


@pytest.mark.parametrize("devices", [2, 8])
@pytest.mark.parametrize("size", [6e4, 1e9, 1e-9])
def test_fp16_neither_overflows_nor_underflows(devices, size):
    grads = np.float32(size) * (1 + normal(devices, 16, 32) / 100)
    mean, sent = reduce(jd.Half(jnp.float16), grads)
    assert_close(mean, grads.astype(float).mean(0), rtol=1e-3, atol=0)
    assert sent.payload == 2 * 512 + 2


def test_fp16_keeps_rare_small_rows_beside_large_ones():
    grads = normal(2, 64, 256) * np.logspace(3, -12, 64, dtype="f")[:, None]
    assert_close(reduce(jd.Half(), grads[[0, 0]])[0], grads[0], rtol=1e-3, atol=0)


def test_bf16_is_added_in_float32():
    grads = np.broadcast_to(np.array([256] + [1] * 7, "f")[:, None, None], (8, 16, 32))
    assert (reduce(jd.Half("bf16"), grads)[0] == jnp.bfloat16(263 / 8)).all()


@pytest.mark.parametrize("bits", range(2, 9))
def test_quantize_is_really_packed_and_within_half_a_level(bits):
    grads = normal(1, 8, 256)
    mean, sent = reduce(jd.Quantize(bits), grads)
    assert sent.payload == 8 * (256 * bits // 8 + 2)
    level = np.abs(grads[0]).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    assert (np.abs(mean - grads[0]) <= 0.51 * level).all()


def test_one_bit_sends_signs_and_row_scales():
    grads = normal(2, 9, 64)
    mean, sent = reduce(jd.OneBit(), grads)
    expected = (1.4 * np.sign(grads) * np.abs(grads).mean(-1, keepdims=True)).mean(0)
    assert_close(mean, expected, atol=5e-3)
    assert sent.payload == 9 * (8 + 2)


@pytest.mark.parametrize("compressor", [jd.Quantize(), jd.OneBit()], ids=str)
@pytest.mark.parametrize("devices", [3, 12])
def test_wire_bytes_stay_under_twice_the_payload(compressor, devices):
    _, sent = reduce(compressor, normal(devices, 200, 256))
    assert sent.payload < sent.wire < 2 * sent.payload


@pytest.mark.parametrize(("compressor", "k"), [(jd.TopK(k=5), 5), (jd.TopK(0.2), 240)], ids=str)
def test_top_k_is_the_mean_of_each_devices_largest(compressor, k):
    grads = normal(3, 30, 40)
    floor = np.sort(np.abs(grads).reshape(3, -1))[:, -k, None, None]
    mean, sent = reduce(compressor, grads)
    assert_close(mean, np.where(np.abs(grads) >= floor, grads, 0).mean(0))
    assert sent.payload == 4 * k + min(4 * k, 4 * 38)


@pytest.mark.parametrize(("ratio", "group", "rtol"), [(None, 4, 2**-5), (0.1, 10, 2**-18)])
def test_the_tuned_top_k_sends_each_groups_largest(ratio, group, rtol):
    grads = normal(1, 3, group * 32)
    mean, sent = reduce(at_density(ratio) if ratio else jd.TopK(), grads)
    groups, kept = grads.reshape(3, group, 32), mean.reshape(3, group, 32) / 1.6
    assert (np.count_nonzero(kept, axis=1) == 1).all()
    assert_close(kept[kept != 0], groups[kept != 0], rtol=rtol)
    assert_close(np.abs(kept).max(1), np.abs(groups).max(1), rtol=rtol)
    assert sent.payload == 3 * 32 * (4 if ratio else 2)


def test_top_k_never_sends_more_than_exact_training():
    grads = normal(12, 30, 40)
    mean, sent = reduce(jd.TopK(0.3), grads)
    assert sent.wire <= reduce(None, grads)[1].wire + 8
    assert_close(mean, grads.mean(0))


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(size=st.integers(1, 3000), share=st.floats(0, 1), levels=st.sampled_from([1, 3, 10**6]))
def test_selection_takes_exactly_the_k_largest_even_among_ties(size, share, levels):
    x, k = np.round(normal(size, seed=size) * levels / 4), max(1, int(size * share))
    chosen = np.asarray(jax.jit(lambda x: positions(largest(x, k), k))(x))
    assert len(set(chosen)) == k
    assert_same(np.sort(np.abs(x[chosen])), np.sort(np.abs(x))[-k:])


def test_selection_from_a_sample_loses_little():
    x, k = (normal(512, 512) * np.logspace(0, 1, 512, dtype="f")).ravel(), 26000
    chosen = np.asarray(jax.jit(lambda x: positions(largest(x, k), k))(x))
    assert len(set(chosen)) == k
    assert (x[chosen] ** 2).sum() > 0.99 * np.sort(x**2)[-k:].sum()


def test_adaptive_top_k_follows_the_spread_and_not_the_scale():
    dense = normal(2, 40, 48)
    sparse = np.where(np.abs(dense) > 2.5, dense, dense / 1000)

    def density(grads):
        mean, sent = reduce(jd.AdaptiveTopK(), grads[[0, 0]])
        assert sent.payload == np.count_nonzero(mean) * (2 if np.count_nonzero(mean) > 240 else 4)
        return np.count_nonzero(mean) / mean.size

    assert [density(x) for x in (dense, 1e-20 * dense, 1e20 * sparse)] == [0.2, 0.2, 0.05]


def test_random_k_follows_the_seed_and_the_step():
    grads = 1 + np.abs(normal(3, 20, 50))
    first, sent = reduce(jd.RandomK(0.1), grads)
    assert (np.count_nonzero(first), sent.payload) == (100, 400)
    assert_close(first[first != 0], grads.mean(0)[first != 0])
    assert_same(reduce(jd.RandomK(0.1), grads)[0], first)
    for other in ({"seed": 1}, {"steps": 2}):
        assert ((reduce(jd.RandomK(0.1), grads, **other)[0] != 0) != (first != 0)).any()


@pytest.mark.parametrize("devices", [2, 3])
def test_tuned_random_k_sends_a_new_half_at_each_step_in_a_quarter_of_the_bytes(devices):
    grads = 1 + np.abs(normal(devices, 64, 128))
    first, sent = reduce(jd.RandomK(), grads)
    drawn = first != 0
    assert (drawn.sum(), sent.payload) == (first.size // 2, first.nbytes // 4)
    assert_close(first[drawn], 1.6 * grads.mean(0)[drawn], rtol=2**-7)
    for other in ({"seed": 1}, {"steps": 2}):
        again = reduce(jd.RandomK(), grads, **other)[0] != 0
        assert (again == drawn).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("ratio", [0.25, 0.3])
def test_random_k_draws_every_entry_equally_often(ratio):
    codec, x = jd.RandomK(ratio), 1 + np.abs(normal(6, 10))
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    keys = jax.random.split(jax.random.key(0), 4000)
    sent = np.asarray(
        jax.vmap(lambda k: codec.decode(codec.encode(jnp.asarray(x), k), like, k))(keys)
    )
    assert ((sent == 0) | (sent == x)).all() and ((sent != 0).sum((1, 2)) == 60 * ratio).all()
    assert np.abs((sent != 0).mean(0) - ratio).max() < 0.03


@pytest.mark.parametrize("rank", [3, 8])
def test_power_sgd_recovers_a_low_rank_mean_on_three_nodes(rank):
    left = normal(60, 3) * np.array([1, 0.1, 0.01], "f")
    grads = left @ normal(6, 3, 50, seed=1)
    mean, sent = reduce(jd.PowerSGD(rank), grads, local=2, strategy=jd.Hierarchical())
    assert error(mean, grads.mean(0)) < 1e-4
    assert sent.payload == 4 * rank * (60 + 50)


def test_warm_started_power_sgd_converges_to_the_svd():
    grads = normal(2, 40, 30) * np.logspace(0, -3, 30, dtype="f")
    u, s, vt = np.linalg.svd(grads.mean(0), full_matrices=False)
    mean, _ = reduce(jd.PowerSGD(2), grads, steps=40, error_feedback=False)
    assert error(mean, u[:, :2] * s[:2] @ vt[:2]) < 0.01


def test_stacked_layers_get_their_own_factors():
    grads = (normal(4, 32, 1) @ normal(4, 1, 48, seed=1))[None]
    assert error(reduce(jd.PowerSGD(1), grads)[0], grads[0]) < 1e-5


def test_the_plan_lists_each_leafs_method_and_bytes():
    shapes = {
        "conv": (3, 3, 16, 32),
        "embed": (100, 64),
        "heads": (64, 4, 16),
        "layers": {"b": (12, 640), "w": (12, 64, 640)},
        "norm": {"scale": (8, 640)},
        "thin": (3, 50),
        "vector": (1, 5000),
    }
    params = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, "f"), shapes, is_leaf=lambda s: type(s) is tuple
    )
    plan = jd.compression_plan(params, jd.Selective(jd.PowerSGD(4), exclude="*embed*"))
    compressed = {leaf.path: leaf.bytes // 16 for leaf in plan if leaf.method == "PowerSGD"}
    assert compressed == {"conv": 144 + 32, "heads": 256 + 16, "layers/w": 12 * (64 + 640)}
    assert all(p.bytes == 4 * np.prod(p.shape) for p in plan if p.method == "exact")
    assert "layers/w" in str(plan)
    large = jd.compression_plan(params, jd.Selective(jd.Half(), min_size=7000))
    assert [leaf.path for leaf in large if leaf.method == "Half"] == ["layers/b", "layers/w"]


def test_start_step_is_exact_first_and_counts_the_bytes_of_each_phase():
    grads, late = normal(2, 16, 64), jd.Selective(jd.OneBit(), start_step=2)
    mean, sent = reduce(late, grads, steps=2)
    assert_close(mean, grads.mean(0))
    assert sent.payload == 4096
    assert_same(reduce(late, grads, steps=3), reduce(jd.OneBit(), grads))


def test_hierarchical_is_exact_inside_a_node_and_sends_one_devices_bytes():
    grads = normal(6, 16, 64)
    mean, sent = reduce(jd.Quantize(2), grads, local=3, strategy=jd.Hierarchical())
    expected, alone = reduce(jd.Quantize(2), grads.reshape(2, 3, 16, 64).mean(1))
    assert_close(mean, expected)
    assert sent.wire == pytest.approx(alone.wire, abs=12)


def test_complex_and_integer_leaves_travel_exactly():
    for grads in (normal(2, 16, 32) * (1 + 2j), np.arange(1024, dtype="i").reshape(2, 16, 32)):
        assert_close(reduce(jd.OneBit(), grads)[0], grads.mean(0))


@dataclasses.dataclass(frozen=True)
class RowMeans(jd.Codec):
    linear = whole_leaves = True

    def encode(self, x, key):
        return x.mean(-1, keepdims=True)

    def decode(self, payload, like, key):
        return jnp.broadcast_to(payload, like.shape)


def test_check_compressor_measures_a_users_codec():
    report = jd.testing.check_compressor(RowMeans(), [(64, 100)], mesh=mesh_of(4))
    assert report.wire_bytes == 1.5 * (64 * 4 + 4)
    assert report.relative_error == pytest.approx(np.sqrt(0.99), abs=0.005)


@pytest.mark.parametrize(
    ("distort", "message"),
    [
        (lambda mean, wire: 2 * mean, "away from `means`"),
        (lambda mean, wire: mean + 1e-6 * wire.index, "devices disagree"),
        (lambda mean, wire: mean * (mean.max() / mean.max()), "not finite"),
    ],
)
def test_check_compressor_catches_a_broken_one(distort, message):
    class Broken(jd.Compressor):
        def reduce(self, leaves, state, key, wire):
            means, sent, state = RowMeans().reduce(leaves, state, key, wire)
            return [distort(mean, wire) for mean in means], sent, state

    with pytest.raises(AssertionError, match=message):
        jd.testing.check_compressor(Broken(), [(8, 9)], mesh=mesh_of(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jd.PowerSGD(rank=0), "rank=0.*at least 1"),
        (lambda: jd.PowerSGD(rank=2.5), "rank=2.5"),
        (lambda: jd.Quantize(9), "bits=9.*2 to 8"),
        (lambda: jd.Half("int8"), "float16"),
        (lambda: jd.TopK(10), "ratio=10.*fraction"),
        (lambda: jd.TopK(0.1, 5), "only one"),
        (lambda: jd.RandomK(float("nan")), "ratio=nan"),
        (lambda: jd.AdaptiveTopK(0.3, 0.2), "min_ratio"),
        (lambda: jd.OneBit(on="weights"), "'gradient' or 'update'"),
        (lambda: jd.Selective(None), "compressor=None"),
        (
            lambda: jd.compression_plan({"w": np.ones(3)}, jd.Selective(jd.Half(), ["x*"])),
            r"'x\*' matches no",
        ),
        (lambda: jd.compression_plan({}, jd.Half), "pass a compressor"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
