from collections import Counter

import numpy as np
import pytest
from helpers import check_strictly

import asyncpipe as ap


@pytest.mark.parametrize("size", [1, 2, 100, 4096, 4097, 8192, 30_001])
def test_a_full_shuffle_is_a_new_permutation_each_epoch(size):
    loader = ap.source(range(size)).shuffle().loader()
    first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(size))
    if size > 2:
        limit = 4 / size**0.5
        assert abs(np.corrcoef(first, range(size))[0, 1]) < limit
        assert abs(np.corrcoef(first, second)[0, 1]) < limit
        assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < limit


def test_a_full_shuffle_of_a_huge_source_starts_at_once():
    items = list(ap.source(range(10**15)).shuffle().take(1000))
    assert len(set(items)) == 1000
    assert 0.45e15 < np.mean(items) < 0.55e15


@pytest.mark.parametrize("buffer", [None, 4, 10])
def test_every_order_is_as_likely_when_everything_fits(buffer):
    loader = ap.source(range(4)).shuffle(buffer).loader()
    counts = Counter(tuple(iter(loader)) for _ in range(1200))
    assert len(counts) == 24
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 50  # Chi-square, p = 0.001.


def test_a_buffer_holds_about_its_size_and_no_item_waits_long():
    read = []
    pipe = ap.source(range(20_000)).map(lambda x: read.append(x) or x).shuffle(500)
    seen = list(pipe.map(lambda x: (x, len(read))))
    steady = [(step, x, count) for step, (x, count) in enumerate(seen) if count < 20_000]
    assert all(400 < count - step < 600 for step, _, count in steady)
    assert max(count - x for _, x, count in steady) <= 3 * 500
    assert np.std([x - step for step, x, _ in steady]) > 250


@pytest.mark.parametrize("buffer", [None, 1, 5, 30, 99])
def test_shuffles_resume(buffer):
    def build(on):
        return on.map(ap.source(range(30)), lambda x: (x, ap.rng().random())).shuffle(buffer)

    items = check_strictly(build, executors=("inline", "async"))
    assert sorted(x for x, _ in items) == list(range(30))


def test_a_buffer_of_batches_and_a_buffer_of_a_buffer_resume():
    def build(on):
        return on.map(ap.source(lambda: range(40)).shuffle(4).batch(2).shuffle(3), list)

    assert sorted(x for batch in check_strictly(build) for x in batch) == list(range(40))


def test_a_resume_rereads_at_most_three_buffers():
    read = []
    pipe = ap.source(range(10_000)).map(lambda x: read.append(x) or x).shuffle(100)
    loader = pipe.map(lambda x: len(read)).loader()
    items = iter(loader)
    for _ in range(9000):
        next(items)
    loader.close()
    read.clear()
    resumed = pipe.map(lambda x: len(read)).loader()
    resumed.load_state_dict(loader.state_dict())
    assert 100 <= next(iter(resumed)) <= 300
