import asyncio
import itertools
import os
import sqlite3
import threading

import numpy as np
import pytest
import torch
from helpers import check_strictly, record

import asyncpipe as ap


class Squares:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index**2, os.getpid()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(7))


async def count_async():
    for n in range(7):
        await asyncio.sleep(0)
        yield n


async def load_later():
    return range(7)


@pytest.mark.parametrize(
    "source",
    [
        range(7),
        list(range(7)),
        np.arange(7),
        torch.arange(7),
        dict.fromkeys(range(7)).keys(),
        Stream(),
        lambda: (n for n in range(7)),
        count_async,
        load_later,
    ],
)
def test_each_kind_of_source_gives_its_items_every_epoch_and_resumes(source):
    items = check_strictly(
        lambda on: on.map(ap.source(source), int), executors=("inline", "thread")
    )
    assert items == list(range(7))


def test_a_dataset_is_indexed_and_read_in_processes():
    def build(on):
        options = {} if on.executor == "process" else {"executor": on.executor}
        return ap.source(Squares(), **options).shuffle().map(lambda pair: pair[0])

    squares = check_strictly(build, executors=("inline", "thread", "process"))
    assert sorted(squares) == [n**2 for n in range(11)] != squares
    assert os.getpid() not in {pid for _, pid in ap.source(Squares())}


def test_a_datasets_error_names_the_index_before_shuffling():
    class Holed(Squares):
        def __getitem__(self, index):
            return 1 / (index - 4)

    with pytest.raises(ap.StageError, match="'source' failed on item 4"):
        list(ap.source(Holed(), executor="thread").shuffle())


def test_building_reads_nothing():
    class Untouchable:
        def __len__(self):
            raise AssertionError

        __getitem__ = __len__

    assert ap.source(Untouchable()).shuffle().batch(2).loader()
    assert ap.files("/no/such/*.tar").read_tar().loader()


@pytest.mark.parametrize("make", [lambda: iter(range(7)), count_async])
def test_a_second_pass_over_an_iterator_raises(make):
    pipe = ap.source(make())
    assert list(pipe) == list(range(7))
    with pytest.raises(ap.Error, match="makes a new iterator"):
        list(pipe)


@pytest.mark.parametrize("make", [lambda: iter(range(7)), lambda: (n for n in range(7))])
def test_a_function_that_returns_a_spent_iterator_is_not_an_empty_epoch(make):
    iterator = make()
    loader = ap.source(lambda: iterator).loader()
    assert list(loader) == list(range(7))
    with pytest.raises(ap.Error, match="makes a new iterator"):
        list(loader)


def test_a_datasets_length_is_asked_off_the_loop_and_its_error_is_named():
    class Unmeasurable(Squares):
        def __len__(self):
            asyncio.get_running_loop()

    with pytest.raises(ap.StageError, match=r"source.*no running event loop"):
        asyncio.run(ap.source(Unmeasurable()).to_list())


def test_a_generator_is_closed_when_the_pass_is_left():
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    assert list(ap.source(endless).take(3)) == [0, 1, 2]
    assert closed.wait(20)


def test_an_item_is_not_held_back_while_the_source_waits_for_the_next():
    received = threading.Event()

    def conversation():
        yield "question"
        assert received.wait(20)
        yield "answer"

    pipe = ap.source(conversation).map(str.upper, executor="process")
    assert [received.set() or item for item in pipe] == ["QUESTION", "ANSWER"]


def test_a_function_is_called_on_the_thread_that_reads_its_iterable():
    def rows():
        cursor = sqlite3.connect(":memory:").execute("select 1 union select 2")
        return itertools.chain(cursor, iter(cursor.connection.close, None))

    assert list(ap.source(rows)) == [(1,), (2,)]


def test_a_source_that_is_stuck_does_not_hold_up_the_next_pass():
    released = threading.Event()

    def one_then_stuck():
        yield 1
        released.wait()

    loader = ap.source(one_then_stuck).loader()
    assert [next(iter(loader)) for _ in range(3)] == [1, 1, 1]
    released.set()


class Counter:
    def __init__(self):
        self.next, self.made = 0, []

    def __iter__(self):
        while self.next < 9:
            self.next += 1
            self.made.append(self.next)
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def test_an_iterable_with_a_state_resumes_without_replay():
    assert check_strictly(lambda on: ap.source(Counter()), executors=["inline"]) == [*range(1, 10)]
    state = record(ap.source(Counter()).loader())[2][6]
    loader = ap.source(counter := Counter()).loader()
    loader.load_state_dict(state)
    assert list(loader) == counter.made == [7, 8, 9]


@pytest.mark.parametrize("wrap", [lambda n: (n,), lambda n: np.array([n]), lambda n: {0: n}])
def test_an_iterable_whose_state_is_not_json_resumes_by_replay(wrap):
    class Awkward(Counter):
        def state_dict(self):
            return wrap(self.next)

        def load_state_dict(self, state):
            assert type(state) is type(wrap(0))
            self.next = int(state[0])

    assert check_strictly(lambda on: ap.source(Awkward()), executors=["inline"]) == [*range(1, 10)]


def test_a_replayed_iterable_that_has_shrunk_is_refused():
    state = record(ap.source(lambda: range(9)).loader())[2][6]
    loader = ap.source(lambda: range(4)).loader()
    loader.load_state_dict(state)
    with pytest.raises(ap.StateError, match=r"after 6 items.*only 4"):
        list(loader)


def test_lengths(tmp_path):
    for n in range(5):
        (tmp_path / f"{n}.bin").touch()
    ten = ap.source(range(10))
    known = {
        10: ten.map(abs).shuffle().shuffle(3).prefetch(),
        4: ten.batch(3).collate(),
        3: ten.batch(3, drop_last=True),
        2: ten.shuffle(3).take(2),
        5: ap.files(tmp_path).read_bytes().take(99),
        0: ap.source([]).shuffle().shuffle(3).batch(2),
    }
    for length, pipe in known.items():
        assert len(pipe.loader()) == len(list(pipe)) == length
        assert pipe.loader()
    for pipe in (ten.filter(bool), ten.map(abs, on_error="skip"), ap.files(tmp_path).read_tar()):
        with pytest.raises(TypeError, match="not known"):
            len(pipe.loader())
