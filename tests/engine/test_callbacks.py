"""An option works or is refused: async callbacks, timeouts, and a tuner that repeats nothing."""

import asyncio
import operator
from collections import Counter
from functools import partial

import numpy as np
import pytest

import asyncpipe as ap

NUMBERS = ap.source([0, 1, 2])
TABLE = {0: 5, 1: 6, 2: 7}


async def total(*numbers):
    await asyncio.sleep(0)
    return sum(numbers)


class Total:
    async def __call__(self, *numbers):
        return await total(*numbers)


async def yields(*_):
    yield 1


class Yields:
    async def __call__(self, *_):
        yield 1


ASYNC = [total, Total(), partial(total, 0), partial(Total(), 0), lambda *numbers: total(*numbers)]
YIELDING = [yields, Yields(), partial(Yields(), 0)]
NEVER_AWAITED = {
    "join": lambda fn: NUMBERS.join(TABLE, key=fn, missing="skip"),
    "split": lambda fn: NUMBERS.split({"all": 1}, key=fn)["all"],
    "route": lambda fn: NUMBERS.route(fn, 3)[0],
    "mix": lambda fn: ap.mix([NUMBERS, NUMBERS], [1, 1], size=fn),
    "per_worker": lambda fn: ap.source([ap.per_worker(fn)]).map(operator.call, on_error="skip"),
    "collate_fn": lambda fn: ap.DataLoader([1], collate_fn=fn),
}


@pytest.mark.parametrize("fn", ASYNC)
def test_async_callbacks_that_are_awaited(fn):
    assert list(NUMBERS.join(TABLE, key=int, merge=fn)) == [5, 7, 9]
    assert list(NUMBERS.filter(fn)) == [1, 2]
    assert list(NUMBERS.map(fn, timeout=60)) == [0, 1, 2]
    assert list(NUMBERS.batch(3).map_each(lambda n: n and fn(n))) == [[0, 1, 2]]


@pytest.mark.parametrize("use", NEVER_AWAITED)
def test_async_callbacks_that_are_refused(use):
    for fn in [*ASYNC, *YIELDING]:
        with pytest.raises((TypeError, ap.StageError), match=r"plain|async"):
            list(NEVER_AWAITED[use](fn))


@pytest.mark.parametrize("fn", YIELDING)
def test_an_async_generator_is_refused_where_nothing_would_run_it(fn):
    for use in (
        NUMBERS.map,
        NUMBERS.filter,
        NUMBERS.batch(2).map_each,
        NUMBERS.batch(2).collate,
        lambda fn: NUMBERS.map(abs, on_error=fn),
        lambda fn: NUMBERS.join(TABLE, key=int, merge=fn),
    ):
        with pytest.raises(TypeError, match="async generator"):
            use(fn)
    assert list(NUMBERS.flat_map(fn)) == list(NUMBERS.flat_map(fn, timeout=60)) == [1, 1, 1]


def test_what_shows_only_in_a_call_is_not_skipped():
    async def forgets_to_await(n):
        return total(n)

    cases = [
        ("list of awaitables", NUMBERS.map, lambda ns: list(map(total, ns)), {"batch_size": 2}),
        ("a filter must give", NUMBERS.filter, forgets_to_await, {}),
        ("a filter must give", NUMBERS.filter, lambda n: yields(), {}),
        ("runs on the loop", NUMBERS.map, lambda n: total(n), {"executor": "thread"}),
        ("runs on the loop", NUMBERS.map, lambda n: total(n), {"executor": "process"}),
    ]
    for message, method, fn, options in cases:
        with pytest.raises(ap.StageError, match=message):
            list(method(fn, on_error="skip", **options))


def test_merge_is_checked_for_numpy_images_given_to_torchvision():
    from torchvision.transforms import v2

    images = ap.source([np.zeros((8, 8, 3), np.uint8)])
    with pytest.raises(ap.Error, match="untouched"):
        list(images.join({0: 0}, key=lambda _: 0, merge=lambda image, _: v2.Resize(4)(image)))


def test_async_parts_of_datasets_and_samplers():
    class Rows:
        def __len__(self):
            return 3

        async def __getitem__(self, n):
            return n

    class Hidden(Rows):
        def __getitem__(self, n):
            return total(n)

    class Sampler(list):
        async def set_epoch(self, epoch):
            self.reverse()

    assert list(ap.source(Rows())) == list(ap.source(Hidden(), executor="inline")) == [0, 1, 2]
    for dataset in (Rows(), Hidden()):
        with pytest.raises((TypeError, ap.StageError), match=r"ap\.source\(dataset\)"):
            list(ap.DataLoader(dataset, 2, collate_fn=list))
    with pytest.raises(TypeError, match="worker_init_fn must be a plain"):
        ap.DataLoader([0], num_workers=1, worker_init_fn=total)
    with pytest.raises(ap.StageError, match="set_epoch must give a plain"):
        list(NUMBERS.sample(Sampler([0, 1])))


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize(
    "method", ["map", "batch_size", "filter", "flat_map", "map_each", "source"]
)
def test_a_timeout_that_could_do_nothing_is_refused_after_one_call(method, debug):
    calls = []

    class Rows:
        def __len__(self):
            return 200

        def __getitem__(self, value):
            return calls.append(value) or [0]

    options = {"timeout": 60, "retries": 2, "on_error": "skip"}
    lists, fn = ap.source(range(200)).batch(1), Rows().__getitem__
    if method == "source":
        pipe = ap.source(Rows(), executor="inline", **options)
    elif method == "batch_size":
        pipe = lists.map(fn, batch_size=4, **options)
    else:
        pipe = getattr(lists, method)(fn, **options)
    with pytest.raises(ap.StageError, match=r'timeout= can.t.*executor="thread"'):
        list(pipe.loader(debug=debug))
    assert len(calls) == 1
    in_threads = NUMBERS.map(abs, executor="thread", timeout=60)
    assert list(in_threads.loader(debug=debug)) == [0, 1, 2]


def test_the_tuner_repeats_no_call_and_says_when_it_may_be_the_cause():
    calls, running, errors = Counter(), set(), []

    async def charge(n):
        calls[n] += 1
        running.add(n)
        refused = len(running) > 70
        await asyncio.sleep(0.1)
        running.remove(n)
        if refused:
            raise ConnectionRefusedError
        return n

    with ap.source(range(700)).map(charge, on_error=errors.append).loader(max_skips=None) as loader:
        given = list(loader)
        assert sorted(given + [error.item for error in errors]) == list(range(700))
        assert set(calls.values()) == {1}
        assert errors
        assert all("set concurrency=, or retries=" in str(error) for error in errors)
        assert list(loader) == list(range(700))  # It has backed off for good.
