"""Promise 6: an error names the stage and the sample, and nothing ends early in silence."""

import asyncio
import pickle
import sys

import pytest
import uvloop
from helpers import EXECUTORS, On, write_shards

import asyncpipe as ap


def until_error(pipe, kind):
    got = []
    with pytest.raises(kind) as caught:
        got.extend(pipe)
    return got, caught.value


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_error_comes_in_its_turn_with_stage_sample_and_cause(executor):
    pipe = On(executor).map(ap.source(range(100, 400)), lambda x: x + 1)
    pipe = On(executor).map(pipe, lambda x: 1 // (x - 351) * 0 + x, name="invert")
    got, error = until_error(pipe.prefetch(8), ap.StageError)
    assert got == list(range(101, 351))
    assert (error.stage, error.origin.index, error.item) == ("invert", 250, 351)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert str(error).startswith("Stage 'invert' failed on item 250: ZeroDivisionError")


def test_an_error_in_a_fused_batch_names_the_shard_and_the_record(tmp_path):
    write_shards(tmp_path, [9, 9])

    def decode(sample):
        return 1 / (sample["__key__"] != "1-4")

    pipe = ap.files(tmp_path).shuffle().read_tar().shuffle(5).map(decode, executor="process")
    _, error = until_error(pipe.batch(4).collate(), ap.StageError)
    assert error.stage == "map(decode)"
    assert (error.origin.url, error.origin.index, error.origin.record) == (
        f"{tmp_path}/1.tar",
        1,
        4,
    )
    assert f"record 4 of {tmp_path}/1.tar" in str(error)
    assert "'1-4'" in str(error)
    assert "in decode" in error.__cause__.__notes__[0]
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.origin) == (str(error), error.origin)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "kind", [StopIteration, StopAsyncIteration, SystemExit, asyncio.CancelledError]
)
def test_exceptions_that_look_like_endings_are_errors(executor, kind):
    def stop(value):
        if value == 2:
            raise kind
        return value

    got, error = until_error(On(executor).map(ap.source(range(5)), stop), ap.StageError)
    assert (got, error.item) == ([0, 1], 2)


@pytest.mark.parametrize("kind", [OSError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("flavour", ["thread", "inline", "async"])
def test_a_failing_source_is_named_after_its_items(flavour, kind):
    def items():
        yield from range(3)
        raise kind("gone")

    async def async_items():
        for item in items():
            yield item

    source = ap.source(async_items) if flavour == "async" else ap.source(items, executor=flavour)
    got, error = until_error(source.map(abs, executor="thread"), ap.StageError)
    assert (got, error.stage, error.origin.index) == ([0, 1, 2], "source", 3)
    assert isinstance(error.__cause__, kind)


def test_a_failed_pass_never_looks_finished():
    items = iter(ap.source([0]).map(lambda x: 1 / x).loader())
    with pytest.raises(ap.StageError):
        next(items)
    with pytest.raises(ap.Error, match="already failed"):
        next(items)


def test_a_pass_that_was_replaced_or_closed_says_so():
    loader = ap.source(range(9)).loader()
    old, new = iter(loader), iter(loader)
    assert next(old) == next(new) == 0
    with pytest.raises(ap.Error, match="ended by a new loop"):
        next(old)
    loader.close()
    for items in (new, loader):
        with pytest.raises(ap.Error, match="closed"):
            list(items)


def test_a_pass_whose_loop_has_ended_says_so():
    items = aiter(ap.source(range(10**6)).loader())

    async def read(count):
        for _ in range(count):
            await anext(items)

    asyncio.run(read(1))
    with pytest.raises(ap.Error, match="cancelled from outside"):
        asyncio.run(read(10**6))


def test_a_sync_pipeline_inside_an_inline_function_does_not_deadlock():
    assert list(ap.source(range(4)).map(lambda n: sum(ap.source(range(n))))) == [0, 0, 1, 3]


def test_a_second_bare_loop_over_a_shuffled_pipeline_warns():
    pipe = ap.source(range(9)).shuffle()
    first = list(pipe)
    with pytest.warns(UserWarning, match="same order"):
        assert list(pipe) == first


async def fetch(value):
    return value


PIPE = ap.source(range(3))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: PIPE.batch(0), ValueError, "size must be at least 1"),
        (lambda: PIPE.batch(2.5), TypeError, "size must be an integer"),
        (lambda: PIPE.take(-1), ValueError, "at least 0"),
        (lambda: PIPE.map("f"), TypeError, "must be a function"),
        (lambda: PIPE.map(abs, executor="gpu"), ValueError, "'inline', 'thread', 'process'"),
        (lambda: PIPE.map(fetch, executor="process"), ValueError, "runs on the loop"),
        (lambda: PIPE.map(abs, concurrency=0), ValueError, "concurrency"),
        (lambda: PIPE.filter(abs, on_error="ignore"), ValueError, "'raise', 'skip'"),
        (lambda: PIPE.filter(abs, workers=2), TypeError, "workers"),
        (lambda: PIPE.filter(abs).shuffle(), ValueError, r"'filter\(abs\)'.*shuffle\(1000\)"),
        (lambda: PIPE.shuffle(True), TypeError, "integer"),
        (lambda: PIPE.collate(to="jax"), ValueError, "'torch', 'numpy'"),
        (lambda: PIPE.prefetch(bytes=0), ValueError, "bytes"),
        (lambda: PIPE.read_tar(fields="jpg"), TypeError, "list of extensions"),
        (lambda: PIPE.read_bytes(storage={"anon": True}), TypeError, r"ap.Storage\(options\)"),
        (lambda: PIPE.loader(seed=None), TypeError, "seed"),
        (lambda: PIPE.loader(memory="1GB"), TypeError, "memory"),
        (lambda: PIPE.loader().set_epoch(-1), ValueError, "epoch"),
        (lambda: PIPE.loader().load_state_dict("state.json"), TypeError, "dict"),
        (lambda: ap.source("data/"), TypeError, r"ap.files\(\)"),
        (lambda: ap.source({1, 2}), TypeError, "sorted"),
        (lambda: ap.source({"a": 1}), TypeError, "items"),
        (lambda: ap.source(sys), TypeError, "not module"),
        (lambda: ap.source(iter([]), executor="process"), ValueError, r"map\(\) after it"),
        (lambda: ap.files([]), ValueError, "empty"),
        (lambda: ap.files([3]), TypeError, "paths and URLs"),
        (lambda: ap.run(PIPE.to_list), TypeError, "awaitable"),
    ],
)
def test_a_wrong_argument_fails_at_the_call(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: pipe.decode(batch_size=2), "no batch_size"),
        (lambda pipe: pipe.filter(bool, workers=2), "no option workers=.*concurrency"),
    ],
)
def test_what_could_never_work_is_refused_at_the_call(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(ap.source([0]))


def test_a_key_that_is_missing_shows_the_fields_that_are_there():
    with pytest.raises(ap.StageError, match=r"no field 'b', only \['a'\]"):
        list(ap.source([{"a": 1}]).bucket("b", size=1))


def test_a_close_that_lands_as_the_first_pass_starts_ends_it(monkeypatch):
    def close_first(make=uvloop.new_event_loop):
        loader.close()  # As a signal handler might.
        return make()

    loader = ap.source(range(100)).loader()
    monkeypatch.setattr(uvloop, "new_event_loop", close_first)
    with pytest.raises(ap.Error, match="The loader is closed"):
        next(iter(loader))


def test_an_iterator_that_is_closed_before_it_starts_stays_closed():
    loader = ap.source([0]).loader()
    (items := iter(loader)).close()
    with pytest.raises(ap.Error, match="has been closed"):
        next(items)
    assert loader.epoch == 0
