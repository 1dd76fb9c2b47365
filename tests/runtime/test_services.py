"""Queues, deadlines, rates, retries, timeouts and draining."""

import asyncio
import itertools
import re
import threading
import time
from collections import Counter

import pytest
from helpers import EXECUTORS, On, check_strictly

import asyncpipe as ap


async def collect(loader):
    return [item async for item in loader]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_drain_delivers_all_that_was_put_on_the_queue(executor):
    async def main():
        queue = asyncio.Queue()
        pipe = On(executor).map(ap.source(queue), abs).shuffle(5).batch(7)
        async with pipe.loader() as loader:
            got = []

            async def consume():
                async for batch in loader:
                    got.extend(batch)

            consumer = asyncio.create_task(consume())
            for n in range(500):
                await (asyncio.sleep(0.01) if n in (0, 250) else queue.put(n))
            await loader.drain()
            assert sorted(got) == sorted(set(range(500)) - {0, 250})
            await asyncio.gather(consumer, queue.join())
            with pytest.raises(ap.StateError, match="takes from a queue"):
                loader.state_dict()

    asyncio.run(main())


def test_a_drain_ends_an_idle_pass_and_the_next_goes_on():
    async def never():
        await asyncio.Event().wait()
        yield

    async def main():
        queue = asyncio.Queue()
        for source in (never, queue):
            async with ap.source(source).loader() as loader:
                consumer = asyncio.create_task(collect(loader))
                await asyncio.sleep(0.05)
                await loader.drain()
                assert await consumer == []
        async with ap.source(queue).loader() as loader:
            for n in range(2):
                queue.put_nowait(n)
                await loader.drain()
                assert await collect(loader) == [n]

    asyncio.run(main())


@pytest.mark.parametrize(
    "source",
    [
        ap.source(range(10**6)),
        ap.source(itertools.count),
        ap.zip(ap.source(itertools.count), ap.source(range(10**6))).map(min),
        ap.concat(ap.source(range(9)), ap.source(range(9, 10**6))).repeat(),
    ],
)
def test_a_drain_from_inside_the_loop_leaves_an_exact_state(source):
    async def main():
        async with source.batch(3).loader() as loader:
            got = []
            async for batch in loader:
                got += batch
                await loader.drain()
            loader.load_state_dict(loader.state_dict())
            got += await anext(aiter(loader))
            assert got == list(range(len(got)))

    asyncio.run(main())


def test_a_drain_never_waits_for_its_own_caller():
    with ap.source(range(10**6)).loader() as loader:
        assert len([ap.run(loader.drain()) for _ in loader]) < 1000

    async def main():
        async with ap.source(range(10**6)).loader() as loader:
            items = aiter(loader)
            await asyncio.ensure_future(anext(items))
            await loader.drain()
            assert len(await collect(items)) < 1000

    asyncio.run(main())


def test_a_drained_buffer_has_no_state_and_a_drained_cache_is_not_kept(tmp_path):
    async def main():
        async with ap.source(range(10**5)).cache(tmp_path).shuffle(9).loader() as loader:
            async for _ in loader:
                await loader.drain()
            with pytest.raises(ap.StateError, match=r"before drain\(\)"):
                loader.state_dict()

    asyncio.run(main())
    assert list(tmp_path.iterdir()) == []


def test_a_drain_from_a_handler_or_straight_after_a_resume():
    async def main():
        async def stop(error):
            await loader.drain()

        pipe = ap.source(range(10**6)).map(lambda n: 1 / (n - 5), on_error=stop)
        async with pipe.loader() as loader:
            assert len(await collect(loader)) == 5
        async with ap.source(range(99)).shuffle(9).loader() as loader:
            await anext(aiter(loader))
            loader.load_state_dict(loader.state_dict())
            await loader.drain()
            assert await collect(loader) == []
        async with ap.source(range(999)).batch(7).take(99).loader() as loader:
            async for _ in loader:
                await loader.drain()
            with pytest.raises(ap.StateError):
                loader.state_dict()

    asyncio.run(main())


def test_a_queue_needs_its_own_loop():
    with pytest.raises(ap.Error, match="async for"):
        list(ap.source(asyncio.Queue()))


def test_max_wait_sends_a_short_batch_but_never_an_empty_one():
    async def main():
        queue = asyncio.Queue()
        batches = aiter(ap.source(queue).batch(3, max_wait=0.2))
        waiting = asyncio.ensure_future(anext(batches))
        await asyncio.sleep(0.5)
        for n in range(4):
            queue.put_nowait(n)
        started = time.monotonic()
        assert [await waiting, await anext(batches)] == [[0, 1, 2], [3]]
        assert time.monotonic() - started >= 0.19
        await batches.aclose()

    asyncio.run(main())
    pipe = ap.source(range(5)).batch(2, max_wait=1000)
    assert check_strictly(lambda on: on.map(pipe, sum)) == [1, 5, 4]
    got = []
    with pytest.raises(ap.StageError):
        got.extend(ap.source([1, 0]).map(lambda n: 1 // n).batch(9, max_wait=1000))
    assert got == [[1]]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_rate_holds_across_epochs(executor):
    with On(executor).map(ap.source(range(8)), abs, rate=50).loader() as loader:
        list(loader)
        started = time.monotonic()
        assert list(loader) + list(loader) == list(range(8)) * 2
    assert time.monotonic() - started >= 15 / 50 - 0.005


@pytest.mark.parametrize("executor", EXECUTORS)
def test_retries_then_dead_letters(executor, tmp_path):
    def flaky(failures):
        with open(tmp_path / str(failures), "ab") as tries:
            if tries.write(b".") and tries.tell() <= failures:
                raise ConnectionError
        return failures

    letters = []
    pipe = On(executor).map(ap.source([0, 2, 3, 1]), flaky, retries=2, on_error=letters.append)
    with pipe.loader() as loader:
        assert list(loader) == [0, 2, 1]
        assert sum(stats.retries for stats in loader.stats().values()) == 5
    assert [(letter.item, type(letter.__cause__)) for letter in letters] == [(3, ConnectionError)]


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_a_timeout_fails_only_the_call_that_hangs(executor):
    async def wait(seconds):
        return await asyncio.sleep(seconds, seconds)

    def block(seconds):
        return time.sleep(seconds) or seconds

    errors = []
    fn = wait if executor == "inline" else block
    options = {"executor": executor, "concurrency": 1, "timeout": 0.5, "on_error": errors.append}
    assert list(ap.source([0, 3, 0]).map(fn, **options)) == [0, 0]
    assert [str(error).partition(": ")[2] for error in errors] == [
        "TimeoutError: the call took over 0.5 s"
    ]


@pytest.mark.parametrize("head_start", [False, True])
def test_a_step_that_holds_the_loop_times_no_call_out(head_start):
    async def fetch(number):
        for _ in range(1 + number % 10):
            await asyncio.sleep(0.002)
        return number

    async def main():
        pipe = ap.source(range(60)).map(fetch, timeout=1, concurrency=4)
        async with pipe.loader(head_start=head_start) as loader:
            given = []
            async for number in loader:
                given.append(number)
                time.sleep(1.1 * (number == 3))
            time.sleep(1.1)
            assert given == await collect(loader) == list(range(60))

    asyncio.run(main())


def test_a_worker_stuck_in_native_code_is_ended(capfd):
    def stuck(n):
        import signal

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        time.sleep(1000)

    with pytest.raises(ap.WorkerError, match="on item 0"):
        list(ap.source([0]).map(stuck, executor="process", concurrency=1, timeout=0.1))
    assert re.search(r"Timeout .*in stuck", capfd.readouterr().err, re.DOTALL)


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_per_worker_builds_once_in_each(executor):
    import os

    handle = ap.per_worker(lambda: (os.urandom(8), threading.Lock()))

    def use(_):
        return (os.getpid(), threading.get_ident()), handle()[0]

    handle()
    with ap.source(range(200)).map(use, executor=executor, concurrency=2).loader() as loader:
        seen = set(loader) | set(loader)
    assert set(Counter(worker for worker, _ in seen).values()) == {1}
    assert len({built for _, built in seen}) == len(seen) <= 2
