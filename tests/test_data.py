"""Every kind of data: its order, its last short batch, and its resume."""

import collections
import itertools
import tracemalloc

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdist as jd
from jaxdist.training.shuffle import shuffled
from jaxdist.training.sources import source_of
from tests.helpers import (
    assert_close,
    counting_compiles,
    examples,
    loss,
    mlp,
    on_one_device,
    rows,
    trainer_for,
)
from tests.test_resume import Stop, stop_at

COUNT = 21
IDS = np.arange(COUNT, dtype=np.int32)
EXAMPLES = [{"id": i} for i in IDS]


def recorder(**settings):
    """A trainer whose history shows the examples of each step."""

    def function(params, batch, key):
        shares = (batch["id"][:, None] == jnp.arange(200)).mean(0)
        return jd.Output(params**2, metrics={f"{i:03}": shares[i] for i in (*IDS, 100)})

    return trainer_for(function, params=np.float32(1), **settings)


def seen(history):
    return [[int(name) for name, share in row["metrics"].items() if share] for row in history]


class Source:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return EXAMPLES[index]


def stream(position):
    return ({"id": IDS[start : start + 8]} for start in range(8 * position, COUNT, 8))


class Reshuffling:
    """Its order depends on how often it was read, and it reuses its buffer."""

    def __init__(self):
        self.random, self.buffer = np.random.default_rng(0), np.zeros(8, np.int32)

    def __iter__(self):
        for part in np.split(self.random.permutation(IDS), [8, 16]):
            self.buffer[: len(part)] = part
            yield {"id": self.buffer[: len(part)]}


def memmap(folder):
    np.save(folder / "ids.npy", IDS)
    return {"id": np.load(folder / "ids.npy", mmap_mode="r")}


def data_loader(**options):
    import torch

    torch.seed()
    if options.pop("own_generator", False):
        options["generator"] = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(EXAMPLES, batch_size=8, shuffle=True, **options)


KINDS = {
    "arrays": lambda _: {"id": jnp.asarray(IDS)},
    "memmap": memmap,
    "source": lambda _: Source(),
    "list of examples": lambda _: EXAMPLES,
    "grain examples": lambda _: grain.MapDataset.source(EXAMPLES),
    "grain batches": lambda _: grain.MapDataset.source(EXAMPLES).shuffle(1).batch(8),
    "grain iterator": lambda _: grain.MapDataset.source(EXAMPLES).shuffle(1).to_iter_dataset(),
    "stream": lambda _: stream,
    "iterable": lambda _: Reshuffling(),
}
SLOW_KINDS = {
    "DataLoader": lambda _: data_loader(),
    "seeded DataLoader": lambda _: data_loader(own_generator=True),
}


@pytest.mark.parametrize(
    "kind", [*KINDS, *(pytest.param(k, marks=pytest.mark.slow) for k in SLOW_KINDS)]
)
def test_each_epoch_has_every_example_once_and_resumes_in_the_middle(kind, tmp_path):
    def make():
        return (KINDS | SLOW_KINDS)[kind](tmp_path)

    unbroken = recorder(batch_size=8, epochs=2)
    expected = seen(unbroken.fit(make()))
    assert list(map(len, expected)) == [8, 8, 5] * 2
    assert (
        sorted(itertools.chain(*expected[:3]))
        == sorted(itertools.chain(*expected[3:]))
        == list(IDS)
    )
    shares = unbroken.evaluate(make())
    assert_close(np.array([shares[f"{i:03}"] for i in IDS]), np.full(COUNT, 1 / COUNT))
    with pytest.raises(Stop):
        recorder(batch_size=8, epochs=2, output_dir=tmp_path / "run").fit(make(), hooks=stop_at(4))
    assert (
        seen(recorder(batch_size=8, epochs=2, output_dir=tmp_path / "run").fit(make())) == expected
    )


def test_the_order_follows_the_seed_and_the_epoch():
    def order(**settings):
        return seen(recorder(batch_size=8, epochs=2, **settings).fit({"id": IDS[:16]}))

    first, second = order(seed=0), order(seed=1)
    assert len({str(epoch) for epoch in (first[:2], first[2:], second[:2], second[2:])}) == 4
    assert order(shuffle=False) == [list(range(8)), list(range(8, 16))] * 2


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(count=st.integers(1, 5000), seed=st.integers(0, 2**62))
def test_shuffling_is_a_permutation(count, seed):
    assert (np.sort(shuffled(np.arange(count), count, seed)) == np.arange(count)).all()


def test_shuffling_is_even():
    firsts = collections.Counter(shuffled(np.arange(1), 10, seed)[0] for seed in range(1000))
    assert min(firsts.values()) > 70 and len(firsts) == 10


@pytest.mark.parametrize("count", [26, 31, 47])
def test_a_short_last_batch_has_its_true_weight_and_costs_one_compile(count):
    data, optimizer = examples(count), optax.sgd(0.1)
    trainer = trainer_for(
        optimizer=optimizer, batch_size=24, epochs=2, shuffle=False, gradient_accumulation=2
    )
    with counting_compiles() as compiles:
        history = trainer.fit(data)
    steps = [rows(data, 0, 24), rows(data, 24, count)] * 2
    assert_close(
        (trainer.params, [row["loss"] for row in history]),
        on_one_device(loss, mlp(), optimizer, steps),
    )
    assert len(compiles) == 2


@pytest.mark.parametrize(("epochs", "max_steps"), [(1, 5), (9, 3)])
def test_max_steps_overrides_epochs(epochs, max_steps):
    assert (
        len(trainer_for(batch_size=8, epochs=epochs, max_steps=max_steps).fit(examples(16)))
        == max_steps
    )


def test_a_source_of_more_than_two_billion_rows():
    asked = []

    class Huge:
        def __len__(self):
            return 2**40

        def __getitem__(self, index):
            asked.append(index)
            return {"id": index % COUNT}

    recorder(batch_size=8, max_steps=2).fit(Huge())
    assert len(set(asked)) == len(asked) and 2**31 < max(asked) < 2**40


def test_a_memmap_is_not_copied(tmp_path):
    data = {
        k: np.lib.format.open_memmap(tmp_path / k, "w+", "f", (10**7, n))
        for k, n in (("x", 12), ("y", 9))
    }
    trainer = trainer_for(batch_size=8, max_steps=3)
    trainer.step(examples(8))
    tracemalloc.start()
    trainer.fit(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_a_generator_is_one_epoch_and_survives_an_interruption(caplog):
    trainer, batches = recorder(), stream(0)
    with pytest.raises(Stop):
        trainer.fit(batches, hooks=stop_at(1, save=False))
    assert list(itertools.chain(*seen(trainer.fit(batches)))) == list(IDS)
    assert "ran out after step 3" in caplog.text


def test_a_curriculum_changes_the_source_at_each_boundary_and_resumes(tmp_path):
    sets = {"easy": {"id": IDS[:8]}, "hard": {"id": np.full(12, 100)}}
    stages = [
        jd.Stage(data="easy", until_step=3),
        {"data": "hard", "until_step": 5},
        jd.Stage(data="easy"),
    ]
    settings = {
        "curriculum": stages,
        "batch_size": 4,
        "epochs": 1,
        "shuffle": False,
        "output_dir": tmp_path,
    }
    with pytest.raises(Stop):
        recorder(**settings).fit(sets, hooks=stop_at(3))
    low, high = [0, 1, 2, 3], [4, 5, 6, 7]
    assert seen(recorder(**settings).fit(sets)) == [low, high, low, [100], [100], low, high]
    first = [jd.Stage(data=sets["hard"], until_step=1)]
    assert seen(recorder(curriculum=first, batch_size=8, epochs=1).fit(sets["easy"])) == [
        [100],
        low + high,
    ]


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, (examples(8),), "batch_size"),
        ({"batch_size": 4}, (rows(examples(8), 0, 0),), "empty"),
        ({"batch_size": 4}, ([],), "empty"),
        ({}, (iter([]), examples(8)), "empty"),
        ({"batch_size": 4}, (examples(8), rows(examples(8), 0, 0)), "empty"),
        ({"batch_size": 4}, (examples(8) | {"y": np.zeros((9, 9))},), "x has 8, y has 9"),
        ({"batch_size": 4}, ([{"x": np.zeros(n)} for n in range(4)],), "'x' has shapes.*pad"),
        ({"batch_size": 4}, ([{"x": 1, "text": "a"}] * 4,), "'text'"),
        ({"batch_size": 4}, ("train.txt",), "Cannot read data from 'train.txt'"),
        ({"batch_size": 4}, (examples(8), iter([examples(8)])), "only once"),
        (
            {"batch_size": 4},
            (examples(8), grain.MapDataset.source(EXAMPLES).repeat().batch(4)),
            "never ends",
        ),
        ({"batch_size": 4, "patience": 2}, (examples(8),), "patience=2.*val=None"),
        ({"batch_size": 4, "lr_scheduler": "plateau"}, (examples(8),), "plateau.*val=None"),
        (
            {"batch_size": 4, "best_metric": "lose"},
            (examples(8), examples(8)),
            "'lose'. Did you mean 'loss'",
        ),
        ({"curriculum": [{"data": "eazy"}]}, ({"easy": examples(8)},), "Did you mean 'easy'"),
    ],
)
def test_bad_data_is_refused_before_anything_compiles(settings, arguments, message):
    trainer = trainer_for(**settings)
    with counting_compiles() as compiles, pytest.raises(ValueError, match=message):
        trainer.fit(*arguments)
    assert not compiles


def test_a_hooks_own_steps_lose_no_batch():
    own = jd.every(
        1, lambda trainer, result: result.step == 1 and trainer.step({"id": np.full(8, 100)})
    )
    history = recorder(epochs=1).fit(stream(0), hooks=[own])
    assert sorted(itertools.chain(*seen(history))) == [*IDS, 100]


def test_lists_of_rows_of_batches_and_of_two_columns():
    def shapes(data):
        source = source_of(data, 8, 0, shuffle=False, own_share=False)
        return [
            jax.tree.map(np.shape, rows.take(np.arange(rows.count)))
            for rows, _ in source.read(0, 0)
        ]

    assert shapes([np.zeros(8)] * 10) == [(8, 8), (2, 8)]
    assert shapes([{"x": np.zeros((8, 3))}] * 2) == [{"x": (8, 3)}] * 2
    assert shapes([np.zeros((9, 3))] * 2) == [[(8, 3)] * 2, [(1, 3)] * 2]
