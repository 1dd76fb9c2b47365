"""A dataset's `__getitems__`."""

import random

import numpy as np
import pytest
import torch
from helpers import plain
from torch.utils.data import Dataset, StackDataset, Subset

import asyncpipe as ap


class Plain(Dataset):
    def __init__(self, make=int):
        self.make = make

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return self.make(index)


class Bulk(Plain):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


class Telling(Plain):
    """Each sample is its index, and how many were read with it."""

    def __getitem__(self, index):
        return index, 1

    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


def batches(dataset, size=4, **options):
    pipe = ap.source(dataset, **options).shuffle().batch(size).collate(to="numpy")
    return list(pipe.loader(seed=0))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda d: Subset(d, range(22))])
def test_a_batch_is_read_in_one_call(wrap):
    indices, sizes = map(np.concatenate, zip(*batches(wrap(Telling())), strict=True))
    assert indices.tolist() == np.concatenate(batches(Plain())).tolist()
    assert sizes.tolist() == [4] * 20 + [2] * 2


def test_chunks_whose_size_depends_on_timing_are_never_read_in_bulk():
    assert list(ap.source(Telling(), concurrency=1)) == [(index, 1) for index in range(22)]


def test_both_methods_are_those_of_one_copy_of_the_dataset():
    class Counting(Plain):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            return self.calls

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    counts = np.concatenate(batches(Counting(), 21, concurrency=1))
    assert counts.tolist() == list(range(1, 23))


DRAWS = {
    "random": lambda _: random.random(),
    "numpy": lambda _: np.random.rand(),
    "torch": lambda _: torch.rand(1).item(),
    "ap.rng": lambda _: ap.rng().random(),
    "now and then": lambda index: random.random() if index % 9 == 0 else 0.0,
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_do_not_depend_on_the_batch(name):
    assert plain(batches(Bulk(DRAWS[name]))) == plain(batches(Plain(DRAWS[name])))


def test_an_error_names_its_sample_and_a_skip_takes_no_other():
    dataset = Bulk(lambda index: index // (index != 13))
    with pytest.raises(ap.StageError, match="ZeroDivisionError") as caught:
        batches(dataset)
    assert caught.value.origin.index == 13
    assert list(ap.source(dataset, on_error="skip")) == [n for n in range(22) if n != 13]


class Negated(Bulk):
    def __getitem__(self, index):
        return -super().__getitem__(index)


class Forwarding:
    def __init__(self):
        self.inner = Bulk()

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return -self.inner[index]

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "inner"), name)


@pytest.mark.parametrize("make", [Negated, Forwarding, lambda: Subset(Negated(), range(22))])
def test_a_getitem_that_it_would_bypass_is_used(make):
    assert plain(batches(make())) == plain(batches(Plain(lambda index: -index)))


def test_a_stack_of_datasets():
    assert {*batches(StackDataset(a=Telling(), b=Bulk()))[0]["a"][1]} == {4}
    stacked = batches(StackDataset(Bulk(), Negated()))
    assert all((first == -second).all() for first, second in stacked)


class Collated(Plain):
    def __getitem__(self, index):
        return index, index + 100

    def __getitems__(self, indices):
        return self.make([np.array(indices), np.array(indices) + 100])


@pytest.mark.parametrize("form", [list, tuple, lambda fields: dict(enumerate(fields))])
@pytest.mark.parametrize("size", [2, 4])
def test_a_collated_batch_is_not_taken_for_samples(form, size):
    expected = batches(Plain(lambda index: (index, index + 100)), size)
    assert plain(batches(Collated(form), size)) == plain(expected)


def test_a_dataset_that_has_no_getitem_of_its_own():
    class OnlyBulk(Dataset):
        def __len__(self):
            return 22

        def __getitems__(self, indices):
            return list(indices)

    assert plain(batches(OnlyBulk())) == plain(batches(Plain()))


def test_a_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"a": range(22), "b": [[n, -n] for n in range(22)]})
    for size in 2, 5:
        assert plain(batches(table, size)) == plain(batches(table.to_list(), size))
    ids = [2**24 + n for n in range(7)]
    with_null = datasets.Dataset.from_dict({"id": [*ids, None]}).with_format("numpy")
    (batch,) = ap.source(with_null).batch(8).collate(list)
    assert [int(sample["id"]) for sample in batch[:7]] == ids
