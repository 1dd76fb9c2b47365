import asyncio
import functools
import threading
from collections import namedtuple
from dataclasses import dataclass

import pytest
from helpers import check_strictly

import asyncpipe as ap

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Point:
    x: int
    y: int


def test_map_and_filter():
    def build(on):
        return on.map(on.filter(ap.source(range(20)), lambda x: x % 3), str)

    assert check_strictly(build) == [str(x) for x in range(20) if x % 3]


@pytest.mark.parametrize(
    ("sample", "field", "expected"),
    [
        ({"x": -1, "y": -2}, "x", {"x": 1, "y": -2}),
        ((-1, -2), 1, (-1, 2)),
        ([-1, -2], 0, [1, -2]),
        (Pair(-1, -2), "y", Pair(-1, 2)),
        (Point(-1, -2), "x", Point(1, -2)),
    ],
)
def test_field_replaces_one_part_of_a_copy(sample, field, expected):
    before = repr(sample)
    (result,) = ap.source([sample]).map(abs, field=field)
    assert (result, type(result), repr(sample)) == (expected, type(expected), before)


def test_filter_by_field_keeps_whole_samples_and_a_missing_field_is_named():
    source = ap.source([{"x": 0}, {"x": 1}])
    assert list(source.filter(bool, field="x")) == [{"x": 1}]
    with pytest.raises(ap.StageError, match=r"no field 'y', only \['x'\]"):
        list(source.map(abs, field="y"))


class Meeting:
    """An async callable that returns only once `size` calls are in flight together."""

    def __init__(self, size):
        self.barrier = asyncio.Barrier(size)
        self.running = self.most = 0

    async def __call__(self, value):
        self.running += 1
        self.most = max(self.most, self.running)
        await self.barrier.wait()
        self.running -= 1
        return value


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, lambda f: lambda x: f(x)])
def test_async_calls_reach_their_concurrency_and_no_more(wrap):
    meeting = Meeting(25)
    assert list(ap.source(range(100)).map(wrap(meeting), concurrency=25)) == list(range(100))
    assert meeting.most == 25


def test_a_function_that_returns_a_future_is_called_once_and_awaited():
    calls = []

    def later(x):
        calls.append(x)
        return asyncio.get_running_loop().run_in_executor(None, lambda: x % 2)

    assert (list(ap.source(range(6)).filter(later)), calls) == ([1, 3, 5], list(range(6)))


def test_threads_run_side_by_side():
    barrier = threading.Barrier(4, timeout=20)
    pipe = ap.source(range(4)).map(lambda x: barrier.wait(), executor="thread", concurrency=4)
    assert sorted(pipe) == [0, 1, 2, 3]


def test_one_slow_item_does_not_idle_the_rest():
    far_ahead = asyncio.Event()

    async def first_waits(value):
        if value == 0:
            await far_ahead.wait()
        if value == 12:
            far_ahead.set()
        return value

    assert list(ap.source(range(30)).map(first_waits, concurrency=2)) == list(range(30))


def test_hundreds_of_calls_go_on_for_several_turns_behind_a_slow_one():
    far_ahead, result = asyncio.Event(), bytes(100_000)

    async def first_waits(value):
        if value == 1000:
            far_ahead.set()
        await (asyncio.sleep(0) if value else far_ahead.wait())
        return result

    pipe = ap.source(range(1100)).map(first_waits, concurrency=256, timeout=20)
    assert len(list(pipe.loader(memory=1 << 30))) == 1100


def test_unordered_items_pass_one_that_is_stuck():
    released = threading.Event()
    pipe = ap.source(range(300)).map(
        lambda x: x or released.wait(20) * 0, executor="thread", concurrency=2, ordered=False
    )
    got = []
    for item in pipe:
        got.append(item)
        if len(got) == 299:
            released.set()
    assert got == [*range(1, 300), 0]


def test_a_coroutine_off_the_loop_is_an_error_that_says_so():
    with pytest.raises(ap.StageError, match="leave executor= out"):
        list(ap.source([0]).map(lambda x: asyncio.sleep(x), executor="thread"))


@pytest.mark.parametrize("count", [0, 5, 99])
@pytest.mark.parametrize("indexed", [True, False])
def test_take(indexed, count):
    def build(on):
        return on.map(ap.source(range(8) if indexed else lambda: range(8)), str).take(count)

    items = check_strictly(build, executors=("inline", "thread"))
    assert items == [str(n) for n in range(8)][:count]


def test_take_of_an_indexed_pipeline_computes_only_what_it_gives():
    seen = []
    pipe = ap.source(range(1000)).map(lambda x: seen.append(x) or x, executor="thread")
    assert sorted(pipe.prefetch().shuffle().take(5).shuffle()) == sorted(seen)


@pytest.mark.parametrize("drop_last", [False, True])
def test_batch_and_prefetch(drop_last):
    def build(on):
        return on.map(
            ap.source(range(7)).prefetch(2).batch(3, drop_last=drop_last), list
        ).prefetch()

    assert check_strictly(build) == [[0, 1, 2], [3, 4, 5], [6]][: 3 - drop_last]
