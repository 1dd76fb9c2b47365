"""sample, split, skip, repeat, select, expect and indexing."""

import asyncio
import os
import random
import typing
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import check_strictly, record
from torch.utils import data

import asyncpipe as ap

TEN = ap.source(range(10))


def draw(item):
    return item, int(ap.rng().integers(10**9))


class HoldsAGenerator:
    def __init__(self):
        self.dice = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.dice.permutation(10))


class UsesGlobalRandom:
    def set_epoch(self, epoch):
        pass

    def __iter__(self):
        return iter(random.sample(range(10), 10))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [
        data.RandomSampler(range(10)),
        data.RandomSampler(range(10), generator=torch.Generator().manual_seed(1)),
        data.SubsetRandomSampler(range(10)),
        data.WeightedRandomSampler([1] * 10, 10, replacement=False),
        data.DistributedSampler(range(10), num_replicas=1, rank=0),
        UsesGlobalRandom(),
        HoldsAGenerator(),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_a_sampler_is_seeded_by_the_epoch_and_not_by_the_process(sampler):
    before = torch.get_rng_state(), random.getstate()
    pipe = TEN.sample(sampler)
    with pipe.loader() as loader:
        first, (second, _, states) = list(loader), record(loader)
        state = states[4]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert (torch.equal(torch.get_rng_state(), before[0]), random.getstate()) == (True, before[1])
    torch.rand(1)
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        assert list(loader) == second[4:]


def test_a_sample_drawn_twice_is_augmented_differently():
    items = check_strictly(lambda on: on.map(TEN, draw).sample(np.array([3, 3, 1])).shuffle())
    assert sorted(item for item, _ in items) == [1, 3, 3]
    assert len({number for _, number in items}) == 3


def test_a_state_is_refused_by_another_order_or_key():
    rows = ap.source([{"a": n, "b": -n % 5} for n in range(10)])
    for saved, changed in [
        (TEN.sample([0, 1, 2]), TEN.sample([9, 8, 7])),
        (rows.bucket("a", size=2), rows.bucket("b", size=2)),
        (TEN.join({0: 0}, key=int, missing="none"), TEN.join({}, key=int, missing="none")),
    ]:
        with pytest.raises(ap.StateError):
            resumed(changed, record(saved.loader())[2][1])


def resumed(pipe, state):
    (loader := pipe.loader()).load_state_dict(state)
    return list(loader)


def test_weighted_draws():
    pipe = ap.source(["a", "b", "c"]).sample(weights=torch.tensor([1, 0, 3]), count=8000)
    counts = Counter(pipe)
    assert (len(pipe.loader()), counts["b"]) == (8000, 0)
    assert counts["c"] / counts["a"] == pytest.approx(3, rel=0.1)
    assert len(check_strictly(lambda on: on.map(TEN, draw).sample(count=5))) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [10]}, "gave 10, but the input has 10 items"),
        ({"sampler": [-1]}, "gave -1"),
        ({"sampler": [[0, 1]]}, "single indices"),
        ({"weights": [1, 2]}, "2 weights, but the input has 10"),
    ],
)
def test_a_sampler_that_does_not_fit(options, message):
    with pytest.raises(ap.StageError, match=message):
        list(TEN.sample(**options))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("key", [None, str])
def test_parts_are_disjoint_and_the_same_in_every_epoch(key, shuffled):
    source = ap.source(range(1000))
    parts = (source.shuffle() if shuffled else source).split(
        {"a": 0.7, "b": 0.2, "c": 0.1}, key=key
    )
    found = {name: sorted(part.loader(seed=1)) for name, part in parts.items()}
    assert sorted(n for part in found.values() for n in part) == list(range(1000))
    sizes = [len(part) for part in found.values()]
    assert sizes == pytest.approx([700, 200, 100], abs=50 if key or shuffled else 0)
    with parts["b"].loader(seed=2) as loader:
        assert sorted(loader) == sorted(loader) == found["b"]
    assert sorted(ap.concat(*parts.values())) == list(range(1000))
    assert len(check_strictly(lambda on: parts["c"].take(3), executors=["inline"])) == 3


def test_a_key_keeps_its_part_as_data_is_added():
    def val(count, seed=0):
        rows = [{"user": (np.int64(n % 500), "x")} for n in range(count)]
        part = ap.source(rows).split({"train": 0.9, "val": 0.1}, key="user", seed=seed)["val"]
        return {row["user"][0] for row in part}

    assert val(200) == {user for user in val(1000) if user < 200} != val(200, seed=1)


def test_parts_do_not_depend_on_a_seeded_order_above():
    numbers = ap.source(range(200))
    for pipe in (
        ap.mix([numbers, ap.source(range(200, 300))]).materialize(),
        ap.source([0]).flat_map(lambda _: numbers.shuffle()),
        ap.zip(numbers, numbers).shuffle(),
    ):
        val = pipe.split({"train": 0.8, "val": 0.2})["val"]
        assert sorted(val) == sorted(val.loader(seed=1)) != []


def test_a_split_that_would_leak_is_refused():
    for pipe in (TEN.shuffle().batch(2), ap.zip(TEN, TEN.shuffle())):
        with pytest.raises(ValueError, match="Split before shuffling, or give key="):
            pipe.split({"a": 0.5, "b": 0.5})
    with pytest.raises(ValueError, match=r"add up to 1, not 1\.1"):
        TEN.split({"a": 0.9, "b": 0.2})


def test_skip():
    assert check_strictly(lambda on: on.map(TEN, abs).skip(7)) == [7, 8, 9]
    assert check_strictly(lambda on: on.filter(TEN, abs).skip(7)) == [8, 9]
    assert (list(TEN.skip(11)), len(TEN.skip(4).loader())) == ([], 6)


def test_each_lap_is_shuffled_and_augmented_anew():
    items = check_strictly(lambda on: on.map(ap.source(range(6)).shuffle(), draw).repeat(2))
    order = [item for item, _ in items]
    assert sorted(order[:6]) == sorted(order[6:]) == list(range(6))
    assert order[:6] != order[6:]
    assert len({number for _, number in items}) == 12
    assert len(set(ap.source([0]).repeat(2).repeat(2).map(draw))) == 4


def test_repeat_without_end_or_without_items():
    assert check_strictly(lambda on: on.map(ap.source([1, 2]), abs).repeat().take(5)) == [
        1,
        2,
    ] * 2 + [1]
    assert (list(TEN.repeat(0)), len(TEN.repeat(3).loader())) == ([], 30)
    with pytest.raises(ap.StageError, match="no items"):
        list(ap.source([]).repeat())


def test_indexing_gives_epoch_0():
    pipe = TEN.map(draw).shuffle()
    assert [pipe[n] for n in range(-10, 10)] == list(pipe) * 2
    with pytest.raises(IndexError, match="no item 10"):
        pipe[10]
    with pytest.raises(TypeError, match=r"'filter\(abs\)' does not give"):
        TEN.filter(abs).map(abs)[0]


def test_select():
    rows = ap.source([{"a": 1, "b": 2, "c": 3}])
    assert list(rows.select("c", "a")[0].items()) == [("c", 3), ("a", 1)]
    assert ap.source([(1, 2, 3)]).select(2, 0)[0] == (3, 1)
    with pytest.raises(ap.StageError, match="no field 'd'"):
        list(rows.select("d"))


SAMPLE = {"image": np.zeros((2, 5, 3), np.uint8), "label": 1, "box": {"xy": torch.zeros(2)}}


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_expect_awaits_an_async_test(wrapped, debug):
    async def is_even(n):
        await asyncio.sleep(0)
        return n % 2 == 0

    test = (lambda n: is_even(n)) if wrapped else is_even
    source, spec = ap.source([{"a": n, "b": n // 2} for n in range(6)]), {"a": test, "b": test}
    kept = source.expect(spec, on_error="skip").loader(debug=debug)
    assert [sample["a"] for sample in kept] == [0, 4]
    assert source.expect(spec)[4] == {"a": 4, "b": 2}
    with pytest.raises(ap.StageError, match=r"item 1.*the item\['a'\] fails"):
        list(source.expect(spec).loader(debug=debug))


def test_expect_passes_what_fits():
    spec = {"image": (np.ndarray, np.uint8, (None, -1, 3)), "label": (str, int)}
    spec |= {"box": {"xy": (torch.float32, "float32", (2,))}}
    assert ap.source([SAMPLE]).expect(spec).expect(dict)[0] is SAMPLE


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"mask": object}, "no field 'mask'"),
        ({"label": str | float}, r"\['label'\] is int, not str \| float"),
        ({"image": (None, 3)}, r"\['image'\] has the shape \(2, 5, 3\), not \(None, 3\)"),
        ({"box": {"xy": np.int64}}, r"\['box'\]\['xy'\] is float32, not int64"),
        ({"label": lambda n: n > 1}, "fails <lambda>: 1"),
    ],
)
def test_expect_names_what_does_not(spec, message):
    with pytest.raises(ap.StageError, match=f"'expect' failed on item 0: .*{message}"):
        list(ap.source([SAMPLE]).expect(spec))


@pytest.mark.parametrize(
    ("spec", "fits", "does_not"),
    [
        (list[int], [1], "abc"),
        (list[int] | None, None, "abc"),
        (typing.Optional[int], 1, "abc"),  # noqa: UP045
        (typing.Annotated[int, "a count"], 1, "abc"),
        ((str, os.PathLike), "a", 1),
    ],
)
def test_expect_takes_types_however_they_are_spelt(spec, fits, does_not):
    assert list(ap.source([fits]).expect(spec)) == [fits]
    with pytest.raises(ap.StageError, match="the item is"):
        list(ap.source([does_not]).expect(spec))
