"""Hugging Face's `IterableDataset` as a source."""

import json
from itertools import islice

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from helpers import ROOT, record

import asyncpipe as ap

SIZE = 60


def stream(size=SIZE):
    return datasets.Dataset.from_dict({"i": range(size)}).to_iterable_dataset(num_shards=4)


def shuffled():
    return stream().shuffle(seed=1, buffer_size=10)


def numbers(source):
    return ap.source(source).map(lambda row: int(row["i"]))


def in_epoch(dataset, epoch):
    dataset.set_epoch(epoch)
    return [row["i"] for row in dataset]


def resumed(pipe, state):
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        return list(loader)


DATASETS = {
    "plain": stream,
    "shuffled": shuffled,
    "batched map": lambda: (
        stream().map(lambda rows: {"i": rows["i"][::-1] * 2}, batched=True, batch_size=7).take(70)
    ),
    "Arrow map": lambda: (
        stream().with_format("arrow").map(lambda t: t, batched=True, batch_size=7).with_format()
    ),
    "filtered": lambda: stream().skip(3).filter(lambda row: row["i"] % 3),
    "interleaved": lambda: datasets.interleave_datasets(
        [stream(), stream().skip(30)], [0.7, 0.3], seed=0
    ),
    "split": lambda: split_dataset_by_node(stream(), 1, 3),
}


@pytest.mark.parametrize("every", [17, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_a_resume_is_exact(make, every):
    with numbers(make()).loader() as loader:
        loader.set_epoch(1)
        items, _, states = record(loader)
    pipe = numbers(make())
    for step in range(1, len(states), every):
        assert resumed(pipe, states[step]) == items[step:], step


def test_a_dataset_without_a_buffer_is_not_replayed():
    made = []

    def build():
        return numbers(stream(1200).map(lambda row: made.append(0) or row))

    with build().loader() as loader:
        list(islice(loader, 1190))
    made.clear()
    assert resumed(build(), loader.state_dict()) == list(range(1190, 1200))
    assert len(made) < 100


def test_each_epoch_is_the_datasets_own_of_that_number():
    expected = [in_epoch(shuffled(), epoch) for epoch in range(3)]
    dataset = shuffled()
    for pipe in (numbers(dataset), numbers(shuffled), ap.source(dataset["i"])):
        with pipe.loader() as loader:
            assert [list(loader) for _ in expected] == expected
    laps = list(numbers(dataset).repeat(2))
    assert laps[:SIZE] == expected[0] != laps[SIZE:]
    dataset.set_epoch(2)
    assert list(numbers(dataset)) == expected[2]


def test_a_dataset_that_is_not_shuffled_keeps_its_order():
    with numbers(stream()).loader() as loader:
        assert list(loader) == list(loader) == list(range(SIZE))


def test_one_dataset_can_be_read_twice_at_once():
    pipe = numbers(stream())
    assert list(ap.zip(pipe, pipe)) == [(n, n) for n in range(SIZE)]


@pytest.mark.parametrize(
    "part", [lambda p: p.skip(9), lambda p: p.split({"a": 0.5, "b": 0.5})["a"]]
)
def test_parts_by_position_never_leak_into_each_other(part):
    with part(numbers(shuffled())).loader() as loader:
        list(loader)
        with pytest.raises(ap.StageError, match="shuffled anew"):
            list(loader)


def on_rank(source, rank, world_size=2):
    return numbers(source).to_torch(rank=rank, world_size=world_size, uneven="allow")


def test_a_dataset_that_is_split_by_node_is_not_divided_again():
    parts = [split_dataset_by_node(shuffled(), rank, 2) for rank in range(2)]
    loaders = [on_rank(part, rank) for rank, part in enumerate(parts)]
    runs = [record(loader) for loader in loaders]
    assert [run[0] for run in runs] == [in_epoch(part, 0) for part in parts]
    states = [run[2][7] for run in runs]
    loaders[1].load_state_dict(states)
    assert list(loaders[1]) == runs[1][0][7:]

    larger = on_rank(split_dataset_by_node(shuffled(), 0, 4), 0, 4)
    larger.load_state_dict(states)
    with pytest.raises(ap.StateError, match="another world size"):
        list(larger)
    with pytest.raises(ap.RankError, match="split for rank 0 of 2"):
        list(on_rank(parts[0], 1))
    with pytest.raises(ap.RankError, match="shard=False"):
        list(on_rank(lambda: parts[0], 0))
    nested = ap.source([0, 1]).flat_map(lambda _: parts[0], on_error="skip")
    with pytest.raises(ap.StageError, match="dividing it again"):
        list(nested.to_torch(rank=0, world_size=2, uneven="allow"))
    with pytest.raises(ValueError, match="divided once"):
        numbers(parts[0]).shard()


@pytest.mark.parametrize("name", ["plain", "shuffled"])
def test_a_state_of_format_2_finishes_its_epoch_in_the_old_order(name):
    state = json.loads((ROOT / "tests/fixtures/state-2-streams.json").read_text())[name]
    assert (state["epoch"], state["delivered"]) == (1, 25)
    with numbers(DATASETS[name]()).loader() as loader:
        loader.load_state_dict(state)
        assert list(loader) == in_epoch(DATASETS[name](), 0)[25:]
