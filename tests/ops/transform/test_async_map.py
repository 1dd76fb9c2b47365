"""An async map keeps its promises while its calls are inline, in tasks, and between the two."""

import asyncio
import contextlib
import time
import traceback
from unittest import mock

import anyio
import pytest
from helpers import settle

import asyncpipe as ap

any_concurrency = pytest.mark.parametrize("concurrency", [None, 1, 8])


def waits_from(first, fn):
    async def call(value):
        if abs(value) >= first:
            await asyncio.sleep(0)
        return fn(value)

    return call


@pytest.mark.parametrize("concurrency", [1, 8, 100])
def test_the_first_call_that_waits_counts_toward_the_concurrency(concurrency):
    barrier, running, most = asyncio.Barrier(concurrency), 0, 0

    async def call(n):
        nonlocal running, most
        most = max(most, running := running + 1)
        if n >= 200:
            await barrier.wait()
        running -= 1
        return n

    assert list(ap.source(range(1000)).map(call, concurrency=concurrency)) == list(range(1000))
    assert most == concurrency


def test_every_slot_is_used_when_quick_calls_turn_slow():
    barrier = asyncio.Barrier(8)

    async def call(n):
        await (asyncio.sleep(0) if n < 2000 else barrier.wait())
        return n

    assert list(ap.source(range(2080)).map(call, concurrency=8)) == list(range(2080))


@any_concurrency
def test_fields_filters_and_resumes_are_the_same_on_both_sides_of_the_first_wait(concurrency):
    pipe = ap.source([{"n": -n} for n in range(12)])
    pipe = pipe.map(waits_from(5, abs), field="n", concurrency=concurrency)
    pipe = pipe.filter(waits_from(7, lambda n: n % 3), field="n", concurrency=concurrency)
    assert ap.testing.check_pipeline(pipe) == [{"n": n} for n in range(12) if n % 3]


@any_concurrency
def test_errors_keep_their_place_and_are_counted(concurrency):
    def fails_on_thirds(n):
        return n // bool(n % 3)

    events = []
    pipe = ap.source(range(12)).map(
        waits_from(6, fails_on_thirds),
        concurrency=concurrency,
        on_error=lambda error: events.append(-error.origin.index),
        name="thirds",
    )
    with pipe.map(events.append).loader() as loader:
        list(loader)
        stats = loader.stats()["thirds"]
    assert events == [n if n % 3 else -n for n in range(12)]
    assert (stats.items, stats.skipped) == (8, 4)


def test_a_handler_may_clear_the_frames_of_an_error():
    def clear(error):
        traceback.clear_frames(error.__cause__.__traceback__)

    pipe = ap.source([1, 0, 2, 0, 4, 0]).map(waits_from(4, lambda n: 4 // n), on_error=clear)
    assert list(pipe) == [4, 2, 1]


@any_concurrency
def test_cancel_scopes_and_task_groups_work_in_every_call(concurrency):
    async def call(n):
        task = asyncio.current_task()
        if n >= 3:
            with anyio.move_on_after(0.001):
                async with asyncio.TaskGroup() as group:
                    group.create_task(asyncio.Event().wait())
        return asyncio.current_task() is task

    assert list(ap.source(range(20)).map(call, concurrency=concurrency)) == [True] * 20


@any_concurrency
def test_a_failure_in_a_calls_task_group_does_not_end_the_pass(concurrency):
    async def fails():
        raise KeyError

    async def call(n):
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(fails())
        return n

    assert list(ap.source(range(20)).map(call, concurrency=concurrency)) == list(range(20))


@any_concurrency
def test_a_first_call_that_swallows_its_cancellation_hands_nothing_on(concurrency):
    waiting, later = asyncio.Event(), []

    async def stubborn(n):
        waiting.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return n

    async def main():
        pipe = ap.source(range(50)).map(stubborn, concurrency=concurrency).map(later.append)
        async with pipe.loader() as loader:
            first = asyncio.ensure_future(anext(aiter(loader)))
            await waiting.wait()
            first.cancel()
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    assert later == []


@any_concurrency
def test_a_task_that_outlives_its_call_keeps_that_calls_random_numbers(concurrency):
    async def main():
        released = asyncio.Event()

        async def draw():
            await released.wait()
            return ap.rng().random()

        starts = waits_from(10, lambda _: [asyncio.create_task(draw())])
        tasks = await ap.source(range(30)).map(starts, concurrency=concurrency).to_list()
        released.set()
        return [await task for (task,) in tasks]

    assert asyncio.run(main()) == list(ap.source(range(30)).map(lambda _: ap.rng().random()))


@pytest.mark.parametrize("debug", [False, True])
def test_later_stages_do_not_see_a_calls_random_numbers(debug):
    async def draws(items):
        async for _ in items:
            yield ap.rng().random()

    pipes = (ap.source(range(6)).map(fn).pipe(draws) for fn in (abs, waits_from(3, abs)))
    plain, awaited = (list(pipe.loader(debug=debug)) for pipe in pipes)
    assert awaited == plain


def test_a_function_that_is_only_marked_as_async_is_awaited():
    class Marked(mock.AsyncMock):
        def __call__(self, n):
            return n if n < 2 else asyncio.ensure_future(asyncio.sleep(0, -n))

    assert list(ap.source(range(4)).map(Marked(), concurrency=2)) == [0, 1, -2, -3]


def test_runners_whose_calls_never_wait_give_the_loop_turns():
    turned, seen = [], []

    async def call(n):
        if n == 100:  # A full queue of inputs lets one runner go on with no other reason to stop.
            asyncio.get_running_loop().call_soon(turned.append, None)
            time.sleep(0.003)
        seen.append(bool(turned))
        return n

    pipe = ap.source(range(200)).map(call, concurrency=1, retries=1)
    assert asyncio.run(pipe.to_list()) == list(range(200))
    assert seen.index(True) == 101


def test_a_stalled_consumer_stops_the_reading_for_quick_calls():
    read = []

    async def main():
        pipe = ap.source(range(10**9)).map(lambda n: read.append(n) or n)
        async with pipe.map(waits_from(0, abs), concurrency=4).prefetch(1).loader() as loader:
            items = aiter(loader)
            for _ in range(2000):
                await anext(items)
            return await settle(lambda: len(read))

    look_ahead, waiting = 8 * 4, 4 + 64
    assert asyncio.run(main()) <= 2000 + 1 + look_ahead + waiting


def test_slow_calls_take_only_the_next_round_from_a_queue():
    async def main():
        queue = asyncio.Queue()
        for n in range(100):
            queue.put_nowait(n)

        async def stuck(_):
            await asyncio.Event().wait()

        async with ap.source(queue).map(stuck, concurrency=4).loader() as loader:
            first = asyncio.ensure_future(anext(aiter(loader)))
            while queue.qsize() == 100:
                await asyncio.sleep(0.01)
            left = await settle(queue.qsize)
            first.cancel()
        return left

    assert asyncio.run(main()) == 100 - 2 * 4
