"""A queue source loses nothing, acknowledges what it delivers, and keeps to `ahead`."""

import asyncio
import gc
import json
import threading
from contextlib import suppress

import numpy as np
import pytest

import asyncpipe as ap


def filled(count, kind=asyncio.Queue, maxsize=0):
    queue = kind(maxsize)
    for number in range(count):
        queue.put_nowait(number)
    return queue


def emptied(queue):
    items = []
    while not queue.empty():
        items.append(queue.get_nowait())
        queue.task_done()
    return items


async def turns(count=60):
    for _ in range(count):
        await asyncio.sleep(0)


async def joins(queue):
    joining = asyncio.ensure_future(queue.join())
    await turns(2)
    return not joining.cancel()


async def jitter(value):
    await turns(1 + value % 4)
    return value


async def passes_on(items):
    async for item in items:
        yield item


async def runs_of_five(items):
    """It gives a group only once it has read the first item of the next."""
    group = []
    async for item in items:
        if len(group) == 5:
            yield group
            group = []
        group.append(item)
    yield group


def numbers(value):
    """Those of the queue that are in a delivered item."""
    if isinstance(value, dict):
        return numbers(value["input_ids"])
    if isinstance(value, (list, tuple)):
        return [number for member in value for number in numbers(member)]
    return [] if isinstance(value, str) else np.ravel(value).tolist()


def odd(number):
    return number % 2


def letters():
    return ap.source(["x"]).repeat()


WHOLE = {
    "bare": lambda p: p,
    "async": lambda p: p.map(jitter),
    "thread": lambda p: p.map(abs, executor="thread").prefetch(3),
    "unordered": lambda p: p.map(jitter, ordered=False, concurrency=5),
    "process": lambda p: p.map(abs, executor="process", concurrency=1).batch(4).collate(),
    "lists": lambda p: p.map(list, batch_size=4),
    "batch": lambda p: p.map(jitter).batch(4).collate(),
    "max_wait": lambda p: p.batch(4, max_wait=0.01),
    "shuffle": lambda p: p.shuffle(9).batch(2),
    "bucket": lambda p: p.bucket(lambda n: n % 7, size=3, buffer=12),
    "unbatch": lambda p: p.batch(4).map(list).unbatch(),
    "flat_map": lambda p: p.flat_map(lambda n: [n]).batch(3),
    "pack": lambda p: p.map(lambda n: [n]).pack(4).batch(2),
    "pipe": lambda p: p.pipe(passes_on),
    "pipe that holds": lambda p: p.pipe(runs_of_five),
    "mix": lambda p: ap.mix([letters().take(300), p.map(jitter)]),
    "zip": lambda p: ap.zip(letters().batch(3), p.map(jitter), strict=False).batch(2),
    "concat": lambda p: ap.concat(letters().take(2), p),
    "join": lambda p: p.join(dict.fromkeys(range(300), "x"), key=abs),
}
DROPPING = {
    "filter": lambda p: p.filter(odd).shuffle(5),
    "unordered filter": lambda p: p.map(jitter).filter(odd, executor="thread", ordered=False),
    "skip": lambda p: p.map(lambda n: n // odd(n), on_error=lambda error: None).batch(3),
    "flat_map": lambda p: p.flat_map(lambda n: [n] * odd(n)),
    "filter of batches": lambda p: p.batch(1).filter(lambda batch: odd(*batch)),
    "join": lambda p: p.join(dict.fromkeys(range(1, 300, 2), "x"), key=abs, missing="skip"),
    "pack": lambda p: p.map(lambda n: [n] * (2 - odd(n))).pack(1, overflow="skip", pad=0),
}


async def some_steps(loader, steps):
    got = []
    async for item in loader:
        got += numbers(item)
        await turns()
        if not (steps := steps - 1):
            break
    return got


@pytest.mark.parametrize("ahead", [None, 1])
@pytest.mark.parametrize("name", WHOLE)
def test_a_break_puts_back_all_that_was_not_delivered_in_order(name, ahead):
    async def main():
        queue = filled(300)
        async with WHOLE[name](ap.source(queue, ahead=ahead)).loader() as loader:
            got = await some_steps(loader, 5) + await some_steps(loader, 6)
            assert not await joins(queue)
            assert emptied(queue) == sorted(set(range(300)) - set(got))
            assert len(got) == len(set(got))
            await turns()
            assert queue.empty()
            assert await joins(queue)

    asyncio.run(main())


@pytest.mark.parametrize("ahead", [None, 1])
@pytest.mark.parametrize("name", DROPPING)
def test_what_is_dropped_on_purpose_is_done(name, ahead):
    async def main():
        queue = filled(241)
        async with DROPPING[name](ap.source(queue, ahead=ahead)).loader() as loader:
            got = await some_steps(loader, 4)
            await loader.drain()
            got += await some_steps(loader, -1)
        assert sorted(got) == list(range(1, 241, 2))
        assert queue.empty()
        assert await joins(queue)

    asyncio.run(main())


def test_join_waits_for_delivery_but_not_for_what_is_filtered_out():
    async def main():
        queue = filled(3)
        async with ap.source(queue).map(jitter).filter(lambda n: n < 2).loader() as loader:
            items = aiter(loader)
            await anext(items)
            await turns()
            assert queue.empty()
            assert not await joins(queue)
            await anext(items)
            await queue.join()

    asyncio.run(main())


async def by_an_error(pipe, got):
    with suppress(KeyError):
        async for item in pipe:
            got.append(item)
            await turns()
            if item == 2:
                raise KeyError


async def by_a_failing_stage(pipe, got):
    with pytest.raises(ap.StageError):
        await fill(pipe.map(lambda n: 1 / (n - 3) and n).loader(), got)


async def by_a_failing_transform(pipe, got):
    with pytest.raises(ap.StageError):
        await fill(pipe.to_torch(device="cpu", transform=lambda n: 1 / (n - 3) and n), got)


async def fill(loader, got):
    async for item in loader:
        got.append(item)
        await turns()


async def by_cancelling(pipe, got):
    consumer = asyncio.create_task(fill(pipe, got))
    while len(got) < 3:
        await turns(1)
    consumer.cancel()
    await asyncio.wait([consumer])


async def by_a_new_pass(pipe, got):
    async with pipe.loader() as loader:
        passes = [aiter(loader) for _ in range(3)]
        for items in passes:
            got.append(await anext(items))
            await turns()


async def by_dropping_the_loader(pipe, got):
    items = aiter(pipe.loader())
    got += [await anext(items) for _ in range(3)]
    await turns()


async def by_closing_elsewhere(pipe, got):
    items = aiter(loader := pipe.loader())
    got += [await anext(items) for _ in range(3)]
    closer = threading.Thread(target=loader.close)
    closer.start()
    await asyncio.to_thread(closer.join)


async def by_take(pipe, got):
    got += await pipe.take(3).to_list()


@pytest.mark.parametrize(
    "leave",
    [
        by_an_error,
        by_a_failing_stage,
        by_a_failing_transform,
        by_cancelling,
        by_a_new_pass,
        by_dropping_the_loader,
        by_closing_elsewhere,
        by_take,
    ],
)
def test_every_way_out_of_the_loop_loses_nothing(leave):
    async def main():
        queue, got = filled(20), []
        await leave(ap.source(queue).map(jitter), got)
        await turns()
        assert (got, emptied(queue)) == ([0, 1, 2], list(range(3, 20)))
        assert await joins(queue)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("kind", "order"), [(asyncio.LifoQueue, range(99, -1, -1)), (asyncio.PriorityQueue, range(100))]
)
def test_other_kinds_of_queue_get_their_own_order_back(kind, order):
    async def main():
        queue = filled(100, kind)
        assert await some_steps(ap.source(queue), 3) + emptied(queue) == list(order)

    asyncio.run(main())


async def produce(queue):
    for number in range(200):
        await queue.put(number)


def test_what_finds_no_room_waits_for_the_next_pass_or_is_handed_over(caplog):
    async def main():
        queue = asyncio.Queue(4)
        producer = asyncio.create_task(produce(queue))
        loader = ap.source(queue).loader()
        assert await some_steps(loader, 5) + await some_steps(loader, 5) == list(range(10))
        producer.cancel()
        assert queue.qsize() == 4
        left = await loader.aclose()
        assert left == loader.undelivered == list(range(10, 10 + len(left))) != []
        assert emptied(queue) == list(range(left[-1] + 1, left[-1] + 5))
        assert await joins(queue)

    asyncio.run(main())
    assert caplog.text.count("loader.undelivered") == 1


@pytest.mark.parametrize("start", [lambda pipe: pipe, lambda pipe: pipe.loader()])
def test_a_loader_that_nobody_can_ask_overfills_the_queue(start):
    async def main():
        queue = asyncio.Queue(4)
        producer = asyncio.create_task(produce(queue))
        got = await some_steps(start(ap.source(queue)), 5)
        gc.collect()
        assert got + [await queue.get() for _ in range(195)] == list(range(200))
        await producer

    asyncio.run(main())


def test_an_item_goes_back_whole_until_all_that_was_made_of_it_is_delivered(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.jsonl").write_text(f"{json.dumps(number)}\n" * 3)

    async def main():
        for make in (
            lambda p: p.flat_map(lambda n: (n for _ in range(3))),
            lambda p: p.map(lambda n: [n] * 3).pack(1),
            lambda p: p.map(lambda n: tmp_path / f"{n}.jsonl").read_jsonl(),
        ):
            queue = filled(4)
            assert await some_steps(make(ap.source(queue)), 4) == [0, 0, 0, 1]
            assert emptied(queue) == [1, 2, 3]

    asyncio.run(main())


def test_a_dict_goes_back_without_what_a_map_has_set():
    async def main():
        queue = asyncio.Queue()
        for number in range(3):
            queue.put_nowait({"n": number})
        pipe = ap.source(queue).map(lambda row: row.update(n=-row["n"]) or row["n"])
        await some_steps(pipe, 1)
        assert emptied(queue) == [{"n": 1}, {"n": 2}]

    asyncio.run(main())


@pytest.mark.parametrize("ahead", [1, 2])
@pytest.mark.parametrize("max_wait", [None, 100])
def test_ahead_bounds_the_age_of_the_data(ahead, max_wait):
    step = 0

    async def stamped(number):
        began = step
        await jitter(number)
        return began

    async def main():
        nonlocal step
        pipe = ap.source(filled(999), ahead=ahead).map(stamped).batch(8, max_wait=max_wait)
        ages = []
        async for batch in pipe.take(12).to_torch(device="cpu"):
            step += 1
            ages.append(step - min(batch))
            await turns(100)
        assert max(ages) == ahead

    asyncio.run(main())


def test_one_queue_cannot_feed_two_branches():
    pipe = ap.source(asyncio.Queue())
    with pytest.raises(ValueError, match="one queue"):
        ap.zip(pipe, pipe.map(abs))
    with pytest.raises(ValueError, match="one queue in several places"):
        ap.mix(pipe.route(odd, 2)).loader()


@pytest.mark.parametrize(
    "nest",
    [
        ap.source,
        lambda inner: ap.source(lambda: inner),
        lambda inner: ap.source([0]).flat_map(lambda _: inner, on_error="skip"),
    ],
)
def test_a_queues_pipeline_inside_another_is_refused_before_it_takes_anything(nest):
    async def main():
        queue = filled(5)
        with pytest.raises(ap.StageError, match="can't run inside another"):
            await nest(ap.source(queue).take(3)).to_list()
        assert emptied(queue) == list(range(5))

    asyncio.run(main())
