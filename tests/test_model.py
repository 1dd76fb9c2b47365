"""Random chains of operators against plain lists, and the seeded orders that states rely on."""

import dataclasses
import itertools
import json
from collections import Counter

import pytest
import steering
from helpers import ROOT, On, plain, record
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_files import seeded

import asyncpipe as ap


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


async def differences(items):
    last = 0
    async for item in items:
        yield item - last
        last = item


def halve(n):
    if n % 4 == 1:
        raise ValueError(n)
    return n // 2


# Each is a pipeline of integers to another, and the same on a list. `k` is from 1 to 4.
ORDERED = {
    "map": (lambda p, k, on: on.map(p, lambda n: n + k), lambda x, k: [n + k for n in x]),
    "filter": (
        lambda p, k, on: on.filter(p, lambda n: n % 5 != k),
        lambda x, k: [n for n in x if n % 5 != k],
    ),
    "skips": (
        lambda p, k, on: on.map(p, halve, on_error=str),
        lambda x, k: [n // 2 for n in x if n % 4 != 1],
    ),
    "lists": (lambda p, k, on: on.map(p, list, batch_size=k), lambda x, k: x),
    "flat_map": (
        lambda p, k, on: p.flat_map(lambda n: [n] * (n % 3)),
        lambda x, k: [n for n in x for _ in range(n % 3)],
    ),
    "take": (lambda p, k, on: p.take(4 * k), lambda x, k: x[: 4 * k]),
    "skip": (lambda p, k, on: p.skip(k), lambda x, k: x[k:]),
    "repeat": (lambda p, k, on: p.repeat(k // 2), lambda x, k: x * (k // 2)),
    "batch": (lambda p, k, on: p.batch(k).map(sum), lambda x, k: list(map(sum, chunks(x, k)))),
    "unbatch": (
        lambda p, k, on: p.batch(k).map_each(abs).unbatch(),
        lambda x, k: list(map(abs, x)),
    ),
    "pack": (
        lambda p, k, on: (
            p.map(lambda n: [n] * (n % 3)).pack(k, pad=0).map(lambda r: int(r["input_ids"].sum()))
        ),
        lambda x, k: list(map(sum, chunks([n for n in x for _ in range(n % 3)], k))),
    ),
    "concat": (lambda p, k, on: ap.concat(p, ap.source(range(k))), lambda x, k: [*x, *range(k)]),
    "zip": (
        lambda p, k, on: ap.zip(p, p.skip(1), strict=False).map(sum),
        lambda x, k: list(map(sum, itertools.pairwise(x))),
    ),
    "pipe": (
        lambda p, k, on: p.pipe(differences),
        lambda x, k: [b - a for a, b in zip([0, *x], x, strict=False)],
    ),
    "join": (
        lambda p, k, on: p.join({0: 10, 1: 20}, key=lambda n: n % 3, missing="skip").map(sum),
        lambda x, k: [n + 10 + 10 * (n % 3) for n in x if n % 3 < 2],
    ),
    "route": (
        lambda p, k, on: p.route(lambda n: n % 2, 2)[k % 2],
        lambda x, k: [n for n in x if n % 2 == k % 2],
    ),
    "prefetch": (lambda p, k, on: p.prefetch(k), lambda x, k: x),
    "materialize": (lambda p, k, on: p.materialize(), lambda x, k: x),
}
SHUFFLING = {
    "shuffle": (lambda p, k, on: p.shuffle(k), lambda x, k: x),
    "bucket": (lambda p, k, on: p.bucket(abs, size=k, buffer=5).unbatch(), lambda x, k: x),
    "mix": (
        lambda p, k, on: ap.mix([p, ap.source(range(k)).shuffle()], [2, k]),
        lambda x, k: [*x, *range(k)],
    ),
    "split": (
        lambda p, k, on: ap.concat(*p.split({"a": 0.5, "b": 0.5}, key=int).values()),
        lambda x, k: x,
    ),
    # These don't mind what order they are given.
    **{
        name: ORDERED[name]
        for name in ("map", "filter", "skips", "lists", "flat_map", "repeat", "concat", "join")
    },
}


def steps(table):
    return st.lists(st.tuples(st.sampled_from(list(table.items())), st.integers(1, 4)), max_size=4)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("executor", "examples"),
    [("thread", 150), ("async", 100), pytest.param("process", 12, marks=pytest.mark.slow)],
)
def test_random_chains_match_plain_lists(executor, examples):
    @settings(seeded, max_examples=examples)
    @given(st.integers(0, 12), st.booleans(), steps(ORDERED), steps(SHUFFLING), st.data())
    def check(count, indexed, first, then, draws):
        def build(on):
            pipe = ap.source(range(count) if indexed else lambda: range(count))
            for (_, (add, _)), k in first + then:
                pipe = add(pipe, k, on)
            return pipe.loader(seed=count)

        expected = list(range(count))
        for (_, (_, model)), k in first + then:
            expected = model(expected, k)
        with build(On("inline")) as loader:
            items, _, states = record(loader)
        assert Counter(items) == Counter(expected) if then else items == expected

        with build(On(executor)) as loader:
            assert list(loader) == items
        for step in draws.draw(st.lists(st.integers(0, len(items)), min_size=1, max_size=3)):
            with build(On(executor)) as loader:
                loader.load_state_dict(states[step])
                assert list(loader) == items[step:]

    check()


CHAINS = st.lists(
    st.tuples(st.sampled_from([*steering.BY_DOCUMENT, "filter", "shuffle"]), st.integers(1, 4)),
    max_size=3,
).map(tuple)
RECIPES = st.builds(
    steering.Recipe,
    count=st.sampled_from([40, 12]),
    sources=st.sampled_from(["files", "list", "shuffled", "stream"]),
    within=CHAINS,
    mixes=st.sampled_from([True, True, False]),
    by_size=st.booleans(),
    after=CHAINS,
    pack=st.tuples(st.sampled_from(list(steering.PACKS)), st.integers(1, 4)),
    shuffles_rows=st.booleans(),
    batches=st.sampled_from([*steering.BATCHES, "batch"]),
)
CHANGES = {
    "weights": st.dictionaries(
        st.sampled_from(steering.CORPORA), st.integers(1, 4), min_size=1
    ).map(lambda weights: tuple(weights.items())),
    "point": st.sampled_from([None, 10, 40]),
    "moduli": st.tuples(*[st.sampled_from([2, 0, 3, 5])] * 6),
    "size": st.integers(1, 4),
    "bad_files": st.sampled_from([None, (), (1,), (0, 3)]),
}
RANKS_STEPS = st.lists(st.sampled_from([3, 1, 5, 0, 2]), min_size=1, max_size=4)
# docs/steering.md lists them.
REFUSALS = ("by a hash", "still share", "different laps", "divide whole files or batches")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("executor", "options", "examples"),
    [
        ("inline", {}, 120),
        ("async", {"head_start": True}, 25),
        ("thread", {"debug": True}, 15),
        pytest.param("inline", {"host": "process"}, 3, marks=pytest.mark.slow),
    ],
)
def test_random_chains_give_each_sample_once_through_changes(executor, options, examples, tmp_path):
    """The mix, the batch size, the filters and the world size change at random steps."""
    later = st.tuples(st.fixed_dictionaries({}, optional=CHANGES), RANKS_STEPS)
    refusals = []

    @settings(seeded, max_examples=examples)
    @given(
        RECIPES,
        st.builds(steering.Settings, **CHANGES),
        RANKS_STEPS,
        st.lists(later, min_size=1, max_size=4),
    )
    def check(recipe, first, steps, changes):
        phases = [(first, steps)]
        for change, steps in changes:
            phases.append((dataclasses.replace(phases[-1][0], **change), steps))
        if refusal := steering.check_run(recipe, phases, On(executor), tmp_path, **options):
            assert any(reason in refusal for reason in REFUSALS), refusal
            refusals.append(refusal)

    check()
    assert len(refusals) <= examples // 10


def stored_pipelines():
    """The pipelines whose orders and states are in `fixtures/state-2.json`. Neither may change."""
    numbers, stream = ap.source(range(12)), ap.source(lambda: range(12))
    halves = {"a": 0.5, "b": 0.5}
    pipes = {
        "concat": ap.concat(numbers.take(5), numbers.map(str)).shuffle(),
        "zip": ap.zip(numbers.shuffle(), stream.shuffle(3)).map(list),
        "mix": ap.mix([numbers, stream.map(str)], [1, 2]),
        "mix by size": ap.mix([numbers, stream], [1, 2], size=abs, stop="first"),
        "draws": numbers.sample(count=8),
        "weights": numbers.sample(weights=range(12), count=8),
        "split": numbers.split(halves)["b"],
        "split by place": stream.split(halves)["b"],
        "split by key": numbers.split(halves, key=str, seed=1)["b"],
        "repeat": numbers.take(4).shuffle().repeat(3),
        "bucket": stream.bucket(abs, size=2, buffer=8),
        "flat_map": numbers.take(5).flat_map(range).batch(3).unbatch().skip(1),
        "pack": numbers.map(range).pack(9).map(lambda row: row["input_ids"].tolist()),
        "pipe": numbers.materialize().pipe(differences),
    }
    return {
        name: pipe.map(lambda x: [x, int(ap.rng().bit_generator.random_raw()) % 1000])
        for name, pipe in pipes.items()
    }


@pytest.mark.filterwarnings("ignore:The inputs of 'zip' are shuffled")
@pytest.mark.parametrize("name", stored_pipelines())
def test_seeded_orders_and_stored_states_of_format_2(name):
    stored = json.loads((ROOT / "tests/fixtures/state-2.json").read_text())[name]
    with stored_pipelines()[name].loader(seed=5) as loader:
        # Only its second source has another order now.
        assert (plain(list(loader)) == stored["items"]) == (name != "zip")
        loader.load_state_dict(stored["state after two"])
        assert plain(list(loader)) == stored["items"][2:]
