"""A user's operator resumes exactly, and is right on any number of ranks."""

import asyncio
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import record

import asyncpipe as ap
from asyncpipe.extend import Flow, Operator, Traits
from asyncpipe.ops.order.take import Skip as BuiltInSkip
from asyncpipe.ops.order.take import Take as BuiltInTake


@dataclass
class Windows(Operator):
    length: int

    async def run(self, ctx, cursor):
        held = []
        async for item in ctx.input(cursor):
            held.append(item)
            if len(held) == self.length:
                yield [value for value, _, _ in held], held[0][1], held[0][2]
                del held[0]


class Skip(Operator):
    run = BuiltInSkip.run

    def __init__(self, count):
        self.count = count


class Take(Skip):
    run = BuiltInTake.run


class RunningTotal(Operator):
    async def run(self, ctx, cursor):
        state = cursor or {"after": None, "totals": [0]}
        async for value, after, origin in ctx.input(state["after"]):
            state["after"] = after
            state["totals"][0] += np.int64(value)
            yield int(state["totals"][0]), state, origin


class Twice(Operator):
    async def run(self, ctx, cursor):
        before, given = cursor or (None, 0)
        async for value, after, origin in ctx.input(before):
            draws = ap.rng().integers(10**6, size=2).tolist()
            for copy in range(given, 2):
                yield (value, draws[copy]), (before, copy + 1), origin
            before, given = after, 0


class DeclaredTwice(Twice):
    traits = Traits(Flow.EXPAND)


class Drops(Operator):
    traits = Traits(Flow.FILTER)

    async def run(self, ctx, cursor):
        async for item in ctx.input(cursor):
            if item[0] % 3 != 1:
                yield item


class Negate(Operator):
    traits = Traits(Flow.ONE_TO_ONE)

    async def run(self, ctx, cursor):
        async for value, after, origin in ctx.input(cursor):
            yield -value, after, origin


class Pairs(Operator):
    traits = Traits(Flow.BATCH)

    async def run(self, ctx, cursor):
        held = []
        async for item in ctx.input(cursor):
            if len(held := [*held, item]) == 2:
                yield [each[0] for each in held], item[1], tuple(each[2] for each in held)
                held = []
        if held:
            yield [held[0][0]], held[0][1], (held[0][2],)


def draw(value):
    return value, int(ap.rng().integers(10**9))


def shares(pipe, world_size, states=None):
    found = []
    for rank in range(world_size):
        with pipe.loader(rank=rank, world_size=world_size) as loader:
            if states:
                loader.load_state_dict(states)
            found += list(loader)
    return found


OPERATORS = [Windows(3), Skip(3), Take(7), RunningTotal(), Twice(), DeclaredTwice(), Drops()]


@pytest.mark.parametrize("operator", [*OPERATORS, Negate()], ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("source", [range(11), lambda: iter(range(11))], ids=["list", "iterable"])
def test_it_resumes_and_is_the_same_on_any_ranks(operator, source):
    pipe = ap.source(source).apply(operator).map(draw)
    with pipe.loader() as loader:
        items, _, states = record(loader)
        for step, state in enumerate(states):
            loader.load_state_dict(state)
            rest, _, later = record(loader)
            assert (rest, later[1:]) == (items[step:], states[step + 1 :])
    assert len({number for _, number in items}) == len(items) > 5
    assert sorted(shares(pipe, 3)) == sorted(items)
    begun = [record(pipe.loader(rank=rank, world_size=2)) for rank in range(2)]
    rest = shares(pipe, 3, [each[2][1] for each in begun])
    assert sorted([each[0][0] for each in begun] + rest) == sorted(items)


def test_built_in_operators_run_unchanged_as_a_users():
    numbers = ap.source(range(10))
    assert list(numbers.apply(Skip(3)).apply(Take(4))) == [3, 4, 5, 6]
    assert sorted(shares(numbers.apply(Skip(3)), 2)) == list(range(3, 10))


def test_one_that_declares_nothing_is_not_divided_even_after_a_batch():
    pipe = ap.source(range(12)).batch(2).apply(Skip(1)).map(tuple)
    assert sorted(shares(pipe, 2)) == list(pipe) == [(n, n + 1) for n in range(2, 12, 2)]


def test_a_shard_of_the_users_divides_it():
    pipe = ap.source(range(6)).shard().apply(Windows(2))
    assert shares(pipe, 2) == [[0, 2], [2, 4], [1, 3], [3, 5]]


@pytest.mark.parametrize("operator", [Negate(), Drops(), DeclaredTwice(), Pairs()])
def test_one_that_declares_its_flow_runs_on_each_ranks_share(operator):
    seen = []
    pipe = ap.source(range(8)).map(lambda n: seen.append(n) or n).apply(operator)
    shares(pipe, 2)
    assert sorted(seen) == list(range(8))


def test_one_to_one_keeps_random_access():
    pipe = ap.source(range(9)).apply(Negate()).shuffle()
    assert list(pipe) == list(ap.source(range(9)).map(lambda n: -n).shuffle())
    assert (len(pipe.loader()), ap.source(range(9)).apply(Negate())[4]) == (9, -4)


def test_a_batch_keeps_its_samples_origins():
    drawn = ap.source(range(5)).apply(Pairs()).unbatch().map(draw)
    assert list(drawn) == list(ap.source(range(5)).batch(2).unbatch().map(draw))


def test_a_resume_rereads_only_what_was_held():
    seen = []
    with (
        ap.source(range(100)).map(lambda n: seen.append(n) or n).apply(Windows(3)).loader() as data
    ):
        data.load_state_dict(record(data)[2][90])
        seen.clear()
        assert next(iter(data)) == [90, 91, 92]
    assert seen[0] == 90


def test_a_sample_that_was_skipped_in_its_window_is_skipped_again():
    broken = {4}
    pipe = ap.source(range(8)).map(lambda n: n // (n not in broken), on_error="skip")
    with pipe.apply(Windows(3)).loader() as loader:
        items, _, states = record(loader)
        broken.clear()
        loader.load_state_dict(states[3])
        assert list(loader) == items[3:] == [[3, 5, 6], [5, 6, 7]]


def test_a_resume_refuses_other_inputs_or_settings():
    dropped = set()
    numbers = ap.source(range(9)).filter(lambda n: n not in dropped)
    state = record(numbers.apply(Windows(3)).loader())[2][3]
    with pytest.raises(ap.StateError, match="length=3"):
        numbers.apply(Windows(4)).loader().load_state_dict(state)
    dropped.add(3)
    (loader := numbers.apply(Windows(3)).loader()).load_state_dict(state)
    with pytest.raises(ap.StateError, match="other samples"):
        list(loader)


async def first_comes_last(n):
    await asyncio.sleep(0.03 * (n == 0))
    return n


def unordered():
    return ap.source(range(9)).map(first_comes_last, concurrency=4, ordered=False)


def test_an_unordered_input_cannot_be_resumed():
    with pytest.raises(ap.StateError, match="ordered=False"):
        unordered().apply(Windows(2)).loader().state_dict()


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_put_an_unordered_input_in_order_to_agree_on_the_output(world_size):
    windows = unordered().apply(Windows(2))
    assert sorted(shares(windows, world_size)) == [[n, n + 1] for n in range(8)]
    batches = unordered().batch(3).shard()
    assert sorted(shares(batches, world_size)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert len(ap.testing.check_pipeline(windows, resume=False, executors=())) == 8


def test_an_input_that_ranks_may_see_differently_is_refused():
    numbers = ap.source(range(9))
    with pytest.raises(ap.RankError, match=r"'map\(abs\)' may skip .* Put shard\(\) above"):
        shares(numbers.map(abs, on_error="skip").apply(Windows(2)), 2)
    with pytest.raises(ap.RankError, match=r"may group .* Put shard\(\) above"):
        shares(numbers.batch(2, max_wait=1).shard(), 2)


def test_its_items_are_counted_and_its_input_is_closed():
    closed = []

    async def endless():
        try:
            while True:
                yield 1
        finally:
            closed.append(True)

    with ap.source(endless).apply(Take(5), name="five").loader() as loader:
        assert (list(loader), closed, loader.stats()["five"].items) == ([1] * 5, [True], 5)


def test_it_may_read_its_input_in_a_task_of_its_own():
    class ReadsAhead(Operator):
        async def run(self, ctx, cursor):
            items = ctx.input(cursor)
            first, reading = await anext(items), asyncio.ensure_future(anext(items))
            try:
                await asyncio.sleep(0)
                yield first
            finally:
                reading.cancel()
                await asyncio.wait([reading])

    async def one_and_then_none():
        yield 1
        await asyncio.Event().wait()

    assert list(ap.source(one_and_then_none).apply(ReadsAhead()).take(1)) == [1]


def test_one_that_never_waits_leaves_the_loop_free():
    class Count(Operator):
        async def run(self, ctx, cursor):
            _, _, origin = await anext(ctx.input(None))
            while True:
                yield 0, (cursor := (cursor or 0) + 1), origin

    async def main():
        everything_dropped = ap.source([0]).apply(Count()).skip(10**12)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(everything_dropped.to_list(), 0.05)

    asyncio.run(main())


@pytest.mark.parametrize("operator", [Windows(2), Drops(), Pairs(), DeclaredTwice(), Negate()])
def test_a_queue_gets_back_what_was_not_delivered(operator):
    async def main():
        queue = asyncio.Queue()
        for number in range(20):
            queue.put_nowait(number)
        async with ap.source(queue).apply(operator).loader() as loader:
            first = await anext(aiter(loader))
        return first, [queue.get_nowait() for _ in range(queue.qsize())]

    first, left = asyncio.run(main())
    delivered = first if isinstance(first, list) else [0]
    dropped = range(1, 20, 3) if isinstance(operator, Drops) else []
    assert {*delivered, *dropped, *left} == set(range(20))
    assert left == sorted(set(left))


class LargestFirst(Operator):
    """Gives the largest of four items. The other three are in its cursor, with their origins."""

    traits = Traits(Flow.REORDER)

    async def run(self, ctx, cursor):
        start, held = cursor or (None, [])
        async for value, after, origin in ctx.input(start):
            start, held = after, sorted([*held, (value, origin)])
            if len(held) == 4:
                largest = held.pop()
                yield largest[0], (start, held), largest[1]
        while held:
            largest = held.pop()
            yield largest[0], (start, held), largest[1]


@pytest.mark.parametrize("steps", [1, 5, 20])
def test_a_queue_gets_back_what_a_reordering_one_still_held(steps):
    async def main():
        queue, got = asyncio.Queue(), []
        for number in range(20):
            queue.put_nowait(number)
        async with ap.source(queue).take(20).apply(LargestFirst()).loader() as loader:
            async for number in loader:
                got.append(number)
                if len(got) == steps:
                    break
        for _ in range(queue.qsize()):
            got.append(queue.get_nowait())
            queue.task_done()
        await asyncio.wait_for(queue.join(), 10)
        return got

    assert sorted(asyncio.run(main())) == list(range(20))


class UndeclaredLargestFirst(LargestFirst):
    traits = Traits(Flow.UNKNOWN)


class Chunks(Operator):
    async def run(self, ctx, cursor):
        held = []
        async for item in ctx.input(cursor):
            if len(held := [*held, item]) == 3:
                yield sum(each[0] for each in held), item[1], held[0][2]
                held = []


class SumsByTens(Operator):
    """It learns that a group has ended from the next one's first item, and keeps that."""

    async def run(self, ctx, cursor):
        start, total, first = cursor or (None, 0, None)
        async for value, after, origin in ctx.input(start):
            if value and value % 10 == 0:
                yield total, (after, value, None), first
                total, first = 0, None
            total, first = total + value, first or origin


@pytest.mark.parametrize(
    ("operator", "first", "done"),
    [
        (UndeclaredLargestFirst(), 3, [3]),
        (Windows(3), [0, 1, 2], [0]),
        (Chunks(), 3, [0, 1, 2]),
        (SumsByTens(), 45, range(10)),
        (RunningTotal(), 0, [0]),
    ],
)
def test_a_queue_gets_back_all_that_an_undeclared_one_still_needed(operator, first, done):
    async def main():
        queue = asyncio.Queue()
        for number in range(400):
            queue.put_nowait(number)
        async with ap.source(queue, ahead=1).apply(operator).loader() as loader:
            assert await anext(aiter(loader)) == first
        return [queue.get_nowait() for _ in range(queue.qsize())]

    left = asyncio.run(main())
    assert set(range(400)) - set(left) <= set(done)
    assert done[0] not in left or isinstance(operator, UndeclaredLargestFirst)


@pytest.mark.parametrize(
    "settings",
    [
        (np.int64(3), np.int64(4)),
        ([1, 2], [1, 3]),
        ({"a": {1, 2}}, {"a": {1}}),
        (Flow.BATCH, Flow.ZIP),
        (np.arange(1000), np.arange(1000)[::-1]),
    ],
)
@pytest.mark.parametrize("attribute", ["size", "_size", "slot"])
def test_a_state_holds_any_plain_setting(settings, attribute):
    class Configured(RunningTotal):
        __slots__ = ("slot",)

        def __init__(self, setting):
            setattr(self, attribute, setting)
            self.fn = lambda: None

    first, same, other = (
        ap.source(range(3)).apply(Configured(each)).loader() for each in (settings[0], *settings)
    )
    same.load_state_dict(state := first.state_dict())
    with pytest.raises(ap.StateError, match="another pipeline"):
        other.load_state_dict(state)


def test_a_cache_follows_its_code_and_settings(tmp_path):
    for length in (2, 3, 2):
        cached = ap.source(range(4)).apply(Windows(length)).cache(tmp_path)
        assert list(cached) == [list(range(n, n + length)) for n in range(5 - length)]


def operator_that(make, flow=Flow.UNKNOWN):
    class Wrong(Operator):
        traits = Traits(flow)

        async def run(self, ctx, cursor):
            async for item in ctx.input(cursor):
                for each in make(*item):
                    yield each

    return Wrong()


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (operator_that(lambda v, c, o: [v]), r"yields \(value, cursor, origin\)"),
        (operator_that(lambda v, c, o: [(v, None, o)]), "start it again"),
        (operator_that(lambda v, c, o: [(v, (c, {v}), o)]), "JSON"),
        (operator_that(lambda v, c, o: [(v, c, v)]), "an origin is"),
        (operator_that(lambda v, c, o: [(v, c, o)] * 2), "two items in a row"),
        (operator_that(lambda v, c, o: [(v, {"at": c}, o)] * 2, Flow.EXPAND), "two items in a row"),
        (operator_that(lambda v, c, o: [(v, c, o)] * 2, Flow.FILTER), "more than one output"),
        (operator_that(lambda v, c, o: [(v, (c, 1), o)], Flow.FILTER), "changed its cursor"),
        (operator_that(lambda v, c, o: [(v, c, o)] * v, Flow.ONE_TO_ONE), "no output"),
        (operator_that(lambda v, c, o: [(1 / v, c, o)]), "ZeroDivisionError"),
    ],
)
def test_a_mistake_names_the_stage_and_the_sample(operator, message):
    with pytest.raises(ap.StageError, match=message) as caught:
        list(ap.source(range(3)).apply(operator))
    assert (caught.value.stage, caught.value.origin.index) == ("apply(Wrong)", 0)


def test_it_cannot_hide_an_error_of_its_input():
    class Careless(Operator):
        async def run(self, ctx, cursor):
            try:
                async for item in ctx.input(cursor):
                    yield item
            except Exception:
                return

    with pytest.raises(ap.StageError) as caught:
        list(ap.source([1, 0]).map(lambda n: 1 / n, name="divide").apply(Careless()))
    assert caught.value.stage == "divide"


def test_only_an_operator_can_be_applied():
    for wrong, message in [
        (Negate, "instance"),
        (abs, r"use map\(\)"),
        (operator_that(None, Flow.SHARD), "ONE_TO_ONE"),
    ]:
        with pytest.raises(TypeError, match=message):
            ap.source([1]).apply(wrong)
