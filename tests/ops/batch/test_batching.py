"""unbatch, bucket, pack, map_each, map(batch_size=), padding, and summarize."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import ROOT, check_strictly, plain

import asyncpipe as ap

SEQUENCES = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9, 10], [11, 12]]


def draw(item):
    return item, int(ap.rng().integers(10**9))


def test_unbatch_gives_the_samples_back_with_their_origins():
    source = ap.source(range(5))
    assert check_strictly(lambda on: on.map(source, abs).batch(2).unbatch()) == list(range(5))
    with pytest.raises(ap.StageError, match="on item 3: Zero"):
        list(source.batch(2).unbatch().map(lambda n: 1 / (n - 3)))
    pairs = [(1, "a"), (2, "b"), (3, "c")]
    assert list(ap.source(pairs).batch(3).collate(to="numpy").unbatch()) == pairs
    columns = ap.source([{"a": np.arange(2), "b": {"c": ["x", "y"]}}])
    assert list(columns.unbatch()) == [{"a": 0, "b": {"c": "x"}}, {"a": 1, "b": {"c": "y"}}]
    with pytest.raises(ap.StageError, match="differ in length"):
        list(ap.source([{"a": [1], "b": []}]).unbatch())


@pytest.mark.parametrize(
    "options", [{"size": 3}, {"max_tokens": 12}, {"size": 2, "max_tokens": 12}]
)
def test_bucket(options):
    words = ["x" * n for n in (1, 9, 2, 8, 3, 30, 1, 7, 4, 2, 5)]
    batches = check_strictly(
        lambda on: on.map(ap.source(words), str).bucket(len, buffer=5, **options)
    )
    assert sorted(word for batch in batches for word in batch) == sorted(words)
    for batch in batches:
        assert len(batch) <= options.get("size", 99)
        assert len(batch) == 1 or len(batch) * len(batch[-1]) <= options.get("max_tokens", 999)


def test_buckets_waste_little_and_come_in_a_new_order_each_epoch():
    rows = [{"n": n} for n in np.random.default_rng(0).integers(1, 1000, 2000)]
    with ap.source(rows).bucket("n", size=10).loader() as loader:
        first, second = list(loader), list(loader)
        assert len(first) == len(loader) == 200
    assert sum(10 * batch[-1]["n"] for batch in first) < 1.02 * sum(row["n"] for row in rows)
    assert first != second
    with pytest.raises(ap.StageError, match=r"not '1.5'. Convert it with float\(\)"):
        list(ap.source([{"n": "1.5"}]).bucket("n", size=1))


@pytest.mark.parametrize(
    ("options", "rows", "skipped"),
    [
        ({}, [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]], 1),
        ({"pad": -1}, [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, -1, -1, -1]], 0),
        (
            {"pad": 0, "overflow": "truncate"},
            [[1, 2, 3, 4, 0], [5, 6, 7, 8, 9], [11, 12, 0, 0, 0]],
            0,
        ),
        ({"pad": 0, "overflow": "skip"}, [[1, 2, 3, 4, 0], [11, 12, 0, 0, 0]], 1),
    ],
)
def test_pack(options, rows, skipped):
    got = check_strictly(lambda on: on.map(ap.source(SEQUENCES), list).pack(5, **options))
    assert [row["input_ids"].tolist() for row in got] == rows
    loader = ap.source(SEQUENCES).pack(5, **options).loader()
    assert (len(list(loader)), loader.stats()["pack"].skipped) == (len(rows), skipped)


def test_packed_fields_positions_and_segments():
    samples = [{"x": np.array(s, np.uint16), "y": s, "other": 0} for s in SEQUENCES[:3]]
    (row,) = ap.source(samples).pack(6, fields=["x", "y"], pad={"x": 0, "y": -100})
    expected = {"x": [1, 2, 3, 4, 0, 0], "y": [1, 2, 3, 4, -100, -100]}
    expected |= {"position_ids": [0, 1, 2, 0, 0, 0], "segment_ids": [1, 1, 1, 2, 0, 0]}
    assert plain(row) == plain({name: np.array(values) for name, values in expected.items()})
    with pytest.raises(ap.StageError, match=r"on item 3: .*6 tokens don't fit a row of 5"):
        list(ap.source(SEQUENCES).pack(5, overflow="raise", pad=0))
    with pytest.raises(ap.StageError, match="sequences of numbers"):
        list(ap.source(["text"]).pack(5))


def test_map_each_is_the_same_on_every_executor():
    async def later(n):
        return draw(n)

    def build(on):
        batches = ap.source([{"n": n} for n in range(5)]).batch(2)
        if on.executor == "async":
            return batches.map_each(later, field="n")
        return batches.map_each(draw, field="n", executor=on.executor)

    samples = [sample["n"] for batch in check_strictly(build) for sample in batch]
    assert [n for n, _ in samples] == list(range(5))
    assert len({number for _, number in samples}) == 5


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_map_each_names_the_sample(executor):
    with pytest.raises(ap.StageError, match=r"'map_each\(int\)' failed on item 1: ValueError"):
        list(ap.source(["1", "x"]).batch(2).map_each(int, executor=executor))


def test_batch_size_maps_lists_and_stays_indexed():
    def build(on):
        return on.map(ap.source(range(7)), lambda ns: [-n for n in ns], batch_size=3).shuffle()

    assert sorted(check_strictly(build)) == list(range(-6, 1))
    sizes = ap.source([{"n": 0}] * 7).map(lambda ns: [len(ns)] * len(ns), field="n", batch_size=3)
    assert [sample["n"] for sample in sizes] == [3] * 6 + [1]
    assert list(ap.source(range(5)).filter(lambda ns: np.array(ns) > 2, batch_size=2)) == [3, 4]


def test_batch_size_blames_and_skips_only_the_bad_sample():
    def invert(numbers):
        return [1 / n for n in numbers]

    source = ap.source([1, 2, 0, 4, 5])
    with pytest.raises(ap.StageError, match="on item 2: Zero"):
        list(source.map(invert, batch_size=4))
    got = check_strictly(lambda on: on.map(source, invert, batch_size=4, on_error="skip"))
    assert got == [1, 0.5, 0.25, 0.2]
    with pytest.raises(ap.StageError, match="a list of 4 gave 1 results"):
        list(source.map(lambda numbers: [0], batch_size=4))
    with pytest.raises(ap.StageError, match="is for one sample"):
        list(source.map(lambda numbers: ap.rng().random(len(numbers)), batch_size=4))


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_padding_with_lengths(make):
    samples = [{"ids": make(ids), "n": 1, "s": "x"} for ids in ([1, 2, 3], [4])]

    def build(on):
        return on.map(ap.source(samples), dict).batch(2).collate(pad=-1, lengths=True)

    (batch,) = check_strictly(build, executors=["inline", "process"])
    expected = {"ids": [[1, 2, 3], [4, -1, -1]], "ids_lengths": [3, 1], "n": [1, 1]}
    assert plain(batch) == plain(
        {k: torch.tensor(v) for k, v in expected.items()} | {"s": ["x"] * 2}
    )


def test_padding_of_bare_arrays_and_of_chosen_fields():
    def collated(samples, **options):
        return next(iter(ap.source(samples).batch(9).collate(to="numpy", **options)))

    padded, lengths = collated([np.ones((1, 2)), np.ones((2, 1))], pad=0, lengths=True)
    assert (padded.tolist(), lengths.tolist()) == ([[[1, 1], [0, 0]], [[1, 0], [1, 0]]], [1, 2])
    assert plain(collated([[], [7]], pad=0)) == plain(np.array([[0], [7]]))
    pairs = [{"x": [1], "y": [1, 2]}, {"x": [1, 2], "y": [1]}]
    assert collated(pairs, pad={"x": 0, "y": -100})["y"].tolist() == [[1, 2], [1, -100]]
    with pytest.raises(ap.StageError, match=r"\['y'\] has length 2 .* pass pad="):
        collated(pairs, pad={"x": 0})
    with pytest.raises(ap.StageError, match="uint8, which can't hold pad=-1"):
        collated([np.zeros(1, np.uint8)], pad=-1)


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_a_batch_that_cannot_be_collated_names_the_field_the_shapes_and_the_samples(executor):
    pipe = ap.source([2, 2, 2, 3]).map(lambda n: {"x": np.zeros(n)}, executor=executor)
    message = r"\['x'\] has shape \(2,\) .* \(item 2\), but \(3,\) .* \(item 3\)"
    with pytest.raises(ap.StageError, match=message):
        list(pipe.batch(2).collate())


def test_summarize():
    images = [np.random.default_rng(n).integers(0, 256, (n + 1, 4, 3), np.uint8) for n in range(5)]
    samples = [
        {"image": image, "meta": {"label": n % 2, "kind": "ab"[n > 0]}, "raw": b"", "__key__": ""}
        for n, image in enumerate(images)
    ]
    found = ap.run(ap.source(samples).summarize(axis=-1))
    assert list(found) == ["image", "meta.label", "meta.kind"]
    pixels, image = np.concatenate(images).reshape(-1, 3), found["image"]
    assert image.count == len(pixels)
    for name in ("mean", "std", "min", "max"):
        assert getattr(image, name) == pytest.approx(getattr(pixels, name)(0))
    assert (found["meta.label"].counts, found["meta.label"].mean) == ({0: 3, 1: 2}, 0.4)
    assert found["meta.kind"] == ap.Summary(5, counts={"b": 4, "a": 1})
    pairs = ap.source([(torch.ones(2, dtype=torch.bfloat16), [1, 2])])
    assert {k: v.mean for k, v in ap.run(pairs.summarize()).items()} == {0: 1, 1: 1.5}


def test_summarize_is_stable_beside_a_large_mean():
    (found,) = ap.run(ap.source([1e9 + n % 2 for n in range(1000)]).summarize()).values()
    assert (found.mean, found.std) == (pytest.approx(1e9 + 0.5, abs=1e-4), pytest.approx(0.5))


@pytest.mark.parametrize(
    "between",
    [
        lambda pipe: pipe.take(1),
        lambda pipe: pipe.shuffle(5).repeat(1).prefetch(),
        lambda pipe: pipe.filter(len).expect(list).materialize().shuffle(),
        lambda pipe: ap.mix([ap.concat(pipe, pipe.skip(1))]),
    ],
)
def test_unbatch_undoes_a_collate_that_is_further_up(between):
    pairs = [(n, 10 * n) for n in range(3)]
    assert list(between(ap.source(pairs).batch(3).collate(to="numpy")).unbatch()) == pairs


def test_unbatch_undoes_the_collation_of_dataclasses():
    @dataclass(frozen=True)
    class Row:
        number: int
        text: str

    rows = [Row(1, "a"), Row(2, "b")]
    assert list(ap.source(rows).batch(2).collate(to="numpy").unbatch()) == rows


@pytest.mark.parametrize(
    "padded",
    [
        lambda pipe, pad: pipe.batch(2).collate(pad=pad),
        lambda pipe, pad: pipe.map(torch.tensor, field="mask").batch(2).collate(pad=pad),
        lambda pipe, pad: pipe.pack(4, fields=["mask"], pad=pad),
    ],
)
def test_a_mask_is_not_padded_with_a_token(padded):
    masks = ap.source([{"mask": [True, False]}, {"mask": [False]}])
    with pytest.raises(ap.StageError, match="booleans, which can't hold pad=-100"):
        list(padded(masks, -100))
    assert [int(each["mask"].sum()) for each in padded(masks, {"mask": 0})] == [1]


def test_a_mask_that_needs_no_padding_takes_any_pad():
    masks = ap.source([[True, False]] * 2)
    assert next(iter(masks.batch(2).collate(pad=-100))).tolist() == [[True, False]] * 2
    assert next(iter(masks.pack(4, pad=-100)))["input_ids"].tolist() == [True, False] * 2


def test_numbers_are_not_collated_into_text():
    with pytest.raises(ap.StageError, match=r"type number in .* but text"):
        list(ap.source([1, "x"]).batch(2).collate(to="numpy"))


def test_ragged_lists_of_arrays_are_not_told_to_pass_the_pad_they_passed():
    with pytest.raises(ap.StageError, match="make it one array"):
        list(ap.source([[np.ones(1)] * n for n in (1, 2)]).batch(2).collate(pad=0))


def test_a_stored_state_of_unbatch_resumes_unless_it_counted_fields():
    def resumed(samples, state):
        loader = ap.source(samples).batch(4).collate(to="numpy").take(3).unbatch().loader()
        if state is None:
            next(iter(loader))
            return resumed(samples, json.loads(json.dumps(loader.state_dict())))
        loader.load_state_dict(state)
        return list(loader)

    stored = json.loads((ROOT / "tests/fixtures/unbatch.json").read_text())
    dicts, tuples = [{"n": n} for n in range(12)], [(n, -n) for n in range(12)]
    assert resumed(dicts, stored["dicts"]) == dicts[1:]
    assert resumed(tuples, None) == tuples[1:]
    assert resumed(list("abcdefghijkl"), stored["dicts"]) == list("bcdefghijkl")
    with pytest.raises(ap.StateError, match="counts the fields"):
        resumed(tuples, stored["tuples"])


def test_a_bucket_key_that_has_to_be_awaited_is_refused():
    async def later(n):
        return n

    with pytest.raises(TypeError, match="plain function"):
        ap.source([1]).bucket(later, size=1)
    with pytest.raises(ap.StageError, match="never be awaited"):
        list(ap.source([1]).bucket(lambda n: later(n), size=1))
