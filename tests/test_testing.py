"""`ap.testing.check_pipeline`: it passes what is right, and says what is wrong with the rest."""

import asyncio
import dataclasses
import itertools
import logging
import os
import pickle
import random
import re
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, eventually, run_script, write_shards

import asyncpipe as ap
from asyncpipe.testing import BrokenPromiseError, check_pipeline
from asyncpipe.verify.snapshots import first_difference, snapshot

TEN = ap.source(range(10))
STREAM = ap.source(lambda: range(10))
NO_WORKERS = {"executors": ["inline", "thread"]}
ONE_RUN = {"executors": (), "world_sizes": (), "resume": False}


def broken(pipe, **options):
    with pytest.raises(BrokenPromiseError) as caught:
        check_pipeline(pipe, **NO_WORKERS | options)
    return caught.value


def verdict(pipe, **options):
    error = broken(pipe, **options)
    return error.promise, error.index, error.stage


def draw(n):
    return n, int(ap.rng().integers(1000))


def fail_on_thirds(n):
    if n % 3 == 0:
        raise ValueError(n)
    return n


async def out_of_step(n):
    await asyncio.sleep(0.003 * (n % 3 == 0))
    return n


async def running_total(items):
    total = 0
    async for n in items:
        yield (total := total + n)


def tokens(n):
    return [n] * (n % 4 + 1)


# Our own operators, through the whole check.

BUILT_IN = {
    "empty": lambda _: ap.source([]).map(abs).batch(2),
    "one item": lambda _: ap.source([1]).map(draw),
    "equal items": lambda _: ap.source([0] * 7).shuffle(3),
    "shuffles": lambda _: TEN.shuffle().map(draw).filter(lambda pair: pair[1] % 4).shuffle(4),
    "batches": lambda _: STREAM.shuffle(4).map(draw).batch(3).collate(to="numpy"),
    "drop_last": lambda _: TEN.shuffle().batch(3, drop_last=True),
    "steps on each rank": lambda _: TEN.batch(2).shuffle(3).take(2),
    "map_each, unbatch": lambda _: TEN.batch(3).map_each(draw).unbatch(),
    "bucket": lambda _: TEN.map(tokens).bucket(len, max_tokens=6, buffer=5),
    "pack": lambda _: TEN.map(tokens).pack(4).shuffle(2).batch(2),
    "skips": lambda _: TEN.map(fail_on_thirds, on_error="skip").shuffle(3).batch(2),
    "best fit": lambda _: TEN.map(tokens).pack(4, buffer=3, pad=0).shuffle(2).batch(2),
    "skips, pack": lambda _: TEN.map(fail_on_thirds, on_error="skip").map(tokens).pack(3, pad=0),
    "flat_map": lambda _: TEN.flat_map(tokens).map(draw),
    "lazy flat_map": lambda _: TEN.flat_map(lambda n: (yield n)),
    "nested skips": lambda _: (
        TEN.take(4)
        .flat_map(lambda n: ap.source([n, n + 10]).map(fail_on_thirds, on_error="skip"))
        .batch(2)
    ),
    "repeat": lambda _: TEN.take(4).shuffle().map(draw).repeat(2),
    "endless, cut short": lambda _: TEN.shuffle().repeat().take(14).shard(),
    "concat": lambda _: ap.concat(TEN.batch(4), STREAM.map(draw).batch(3)),
    "mix": lambda _: ap.mix([TEN.shuffle(), STREAM.map(str)], [1, 2]).batch(4),
    "zip": lambda _: ap.zip(TEN, TEN.map(draw)).shuffle(),
    "zip of streams": lambda _: ap.zip(STREAM.shard(), STREAM.map(str).shard()),
    "pipe, then shard": lambda _: TEN.pipe(running_total).shard().map(draw),
    "shard, then pipe": lambda _: TEN.shard().pipe(running_total),
    "shard, then take": lambda _: TEN.shard().shuffle().take(3),
    "sample": lambda _: TEN.sample(weights=range(10), count=12).map(draw),
    "split": lambda _: STREAM.split({"a": 0.6, "b": 0.4})["a"].route(lambda n: n % 2, 2)[0],
    "join": lambda _: TEN.join(TEN.take(6).map(draw), key=int, missing="skip"),
    "materialize": lambda _: STREAM.map(draw).materialize().shuffle(),
    "cache": lambda folder: STREAM.map(draw).cache(folder / "cache").shuffle(3),
    "tar": lambda folder: ap.files(folder / "*.tar").shuffle().read_tar().shuffle(4).batch(3),
    "one tar": lambda folder: ap.files(folder / "0.tar").read_tar().decode({"bin": bytes}),
    "files": lambda folder: ap.files(folder / "*.tar").read_bytes().map(len),
    "async": lambda _: TEN.map(out_of_step).prefetch(2),
    "unordered": lambda _: TEN.map(out_of_step, ordered=False).map(draw),
    "unordered batches": lambda _: TEN.map(out_of_step, ordered=False).batch(3).map(sum),
    "max_wait": lambda _: TEN.map(out_of_step).batch(3, max_wait=0.001),
}


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(NO_WORKERS | {"world_sizes": [3]}, id="quick"),
        pytest.param({}, id="whole", marks=pytest.mark.slow),
    ],
)
def test_our_own_operators_pass(name, options, tmp_path):
    write_shards(tmp_path, [5, 0, 3, 4], size=4)
    check_pipeline(BUILT_IN[name](tmp_path), **options)


def test_it_returns_epoch_0_and_leaves_nothing_running(workers):
    pipe = TEN.shuffle().map(draw).batch(4)
    threads = threading.active_count()
    assert check_pipeline(pipe, seed=3) == list(pipe.loader(seed=3))
    assert not workers()
    eventually(lambda: threading.active_count() <= threads)


def test_a_failure_leaves_no_workers(workers):
    error = broken(TEN.map(lambda _: os.getpid()), executors=["process"])
    assert 'at item 0, with executor="process"' in str(error)
    assert not workers()


def test_it_needs_neither_pytest_nor_torch(tmp_path):
    source = """
        import sys
        from asyncpipe.testing import check_pipeline
        print(check_pipeline(ap.source(range(3)).map(lambda n: -n)))
        assert not {"pytest", "torch"} & set(sys.modules)
    """
    assert run_script(tmp_path, source) == "[0, -1, -2]\n"


def test_it_can_be_called_where_a_loop_is_running():
    async def main():
        return check_pipeline(TEN.take(4).map(out_of_step), **NO_WORKERS)

    assert asyncio.run(main()) == [0, 1, 2, 3]


def test_a_launchers_ranks_are_ignored(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert check_pipeline(TEN.shard()) == list(range(10))
    assert check_pipeline(TEN, world_sizes=(), rank=1, world_size=4) == [1, 5, 9]


def test_a_skip_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING, "asyncpipe"):
        check_pipeline(TEN.take(3).map(fail_on_thirds, on_error="skip"), **NO_WORKERS)
    assert len(caplog.messages) == 1
    assert not logging.getLogger("asyncpipe").filters


def test_a_given_pool_is_used_and_left_open():
    with ThreadPoolExecutor(2) as pool:
        assert check_pipeline(TEN.map(abs, executor=pool), **NO_WORKERS) == list(range(10))
        assert pool.submit(abs, -1).result() == 1


def test_the_users_class_is_left_as_it_was():
    class Double:
        def __call__(self, n):
            return 2 * n

    call = Double.__call__
    check_pipeline(TEN.map(Double()), **ONE_RUN)
    assert Double.__call__ is call


def test_the_length_of_a_zip_of_what_was_kept_by_chance():
    kept = TEN.filter(lambda _: ap.rng().random() < 0.6).materialize()
    check_pipeline(ap.zip(kept, kept), seed=7, **ONE_RUN)


# Functions that can't run everywhere.


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("why", ["holds a lock", "gives a lock", "gives an awaitable"])
def test_a_function_stays_where_it_can_run_and_that_is_logged(why, on_error, caplog):
    lock = threading.Lock()
    fn = {
        "holds a lock": lambda n: lock and n,
        "gives a lock": lambda n: threading.Lock(),
        "gives an awaitable": lambda n: out_of_step(n),
    }[why]
    pipe = TEN.take(3).map(fn, on_error=on_error, name="mine")
    with caplog.at_level(logging.WARNING, "asyncpipe"):
        assert len(check_pipeline(pipe, **ONE_RUN | {"executors": ["process"]})) == 3
    assert "does not check 'mine' with executor=\"process\"" in caplog.text


def test_a_worker_may_draw_from_the_generators_that_it_seeds(caplog):
    pipe = TEN.take(4).map(lambda _: random.random(), executor="process", concurrency=1)
    with caplog.at_level(logging.WARNING, "asyncpipe"):
        check_pipeline(pipe, world_sizes=())
    assert "draws from the global generator" in caplog.text


# Wrong functions.


def test_a_function_that_counts_its_calls():
    calls = itertools.count()
    error = broken(TEN.map(abs).map(lambda n: {"n": [n, next(calls)]}, name="count").batch(2))
    assert (error.promise, error.index, error.stage) == ("Same output", 0, "count")
    assert "item[0]['n'][1] is 20, not 0" in str(error)
    assert "earlier calls" in str(error)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_a_function_that_changes_the_source_in_place():
    def scale(sample):
        sample["x"] *= 2
        return sample

    error = broken(ap.source([{"x": np.ones(3)} for _ in range(3)]).map(scale))
    assert (error.promise, error.index) == ("Same output", 0)
    assert "changed after it was delivered" in str(error)


def test_a_function_that_depends_on_its_thread():
    pipe = TEN.map(lambda n: n < 6 or asyncio._get_running_loop() is None, name="where")
    assert verdict(pipe) == ("Same output", 6, "where")


def test_a_function_that_remembers_the_item_before():
    seen = []

    def add_last(n):
        seen[:] = seen[-1:] * (n > 0) + [n]
        return sum(seen)

    pipe = TEN.map(add_last)
    assert verdict(pipe, executors=()) == ("Exact resume", 2, "map(add_last)")
    assert verdict(pipe, executors=(), resume=False) == ("Each sample once", 1, "map(add_last)")
    error = broken(pipe.batch(4), executors=(), resume=False)
    assert "divided among 2 ranks, in the output of 'map(add_last)'" in str(error)


def test_a_function_that_leaves_a_task():
    tasks = []

    async def fire_and_forget(n):
        tasks.append(asyncio.create_task(asyncio.sleep(1000)))
        return n

    error = broken(ap.source([1]).map(fire_and_forget))
    assert error.promise == "A good guest"
    assert "still running: sleep" in str(error)


def test_a_source_whose_length_is_wrong():
    class Short:
        def __len__(self):
            return 5

        def __iter__(self):
            return iter(range(3))

    assert verdict(ap.source(Short()).map(abs)) == ("Each sample once", 3, "source")


def test_a_difference_in_rounding_is_called_that():
    calls = itertools.count()
    error = broken(ap.source([0]).map(lambda _: np.array([1, 1 + next(calls) * 1e-9])))
    assert "item[1] is 1.000000002, not 1.0" in str(error)
    assert "only by rounding" in str(error)


def test_an_error_of_the_first_run_is_raised_as_it_is():
    with pytest.raises(ap.StageError, match="item 0"):
        check_pipeline(TEN.map(fail_on_thirds))


# The reader and the operator of docs/extending.md, and wrong versions of them.

PAGE = (ROOT / "docs" / "extending.md").read_text()
FLAGS = re.DOTALL | re.MULTILINE


def from_the_docs(name, *changes):
    """What the page defines under this name, with each `(old, new)` replaced in its code."""
    (code,) = re.findall(rf"^(?:@dataclass\n)?(?:async def|class) {name}\b.*?\n\n\n", PAGE, FLAGS)
    for old, new in changes:
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    names = {"ap": ap, "dataclass": dataclasses.dataclass, "__name__": "the_docs", "KEPT": {}}
    exec(code, names)
    return names[name]


@pytest.fixture
def record_files(tmp_path):
    for name, count in {"a": 4, "b": 0, "c": 3}.items():
        words = [f"{name}{n}".encode() * (n + 1) for n in range(count)]
        data = b"".join(len(word).to_bytes(4, "little") + word for word in words)
        (tmp_path / f"{name}.rec").write_bytes(data)
    return ap.files(tmp_path)


def test_the_reader_and_the_operator_pass_among_other_stages(record_files):
    records = record_files.shuffle().read_records(from_the_docs("records")).shuffle(3)
    pipe = records.apply(from_the_docs("Windows")(2)).map(draw).batch(2)
    assert [len(batch) for batch in check_pipeline(pipe, **NO_WORKERS)] == [2, 2, 2]


START = "offset = position or 0"
YIELD = "yield await stream.read(start, offset), offset"
# The changes, and then the promise that breaks, the item, and words of the message.
WRONG_READERS = {
    "ignores the position": ([(START, "offset = 0")], "Exact resume", 1, "that it was at already"),
    "yields the position before the record": (
        [(YIELD, "yield await stream.read(start, offset), start - 4")],
        "Exact resume",
        1,
        "Yield the position after each record",
    ),
    "skips a header again on a resume": (
        [(START, "offset = (position or 0) + 8 * (position == 6)")],
        "Exact resume",
        1,
        "got:      b'a2a2a2', which is item 2\n  So it went ahead by 1",
    ),
    "numbers its records from the resume": (
        [
            (START, f"{START}; n = 0"),
            (YIELD, "yield (n := n + 1, await stream.read(start, offset)), offset"),
        ],
        "Exact resume",
        1,
        r"(?s)\(record 1 of .*a.rec\), after a resume at step 1.*item\[0\] is 1, not 2",
    ),
    "reads a header only at the start": (
        [
            (START, f"{START}\n    if not offset: KEPT[stream.file.url] = await stream.read(0, 5)"),
            (YIELD, "yield KEPT[stream.file.url] + await stream.read(start, offset), offset"),
        ],
        "Exact resume",
        1,
        "(?s)KeyError.*such as a header",
    ),
    "reuses its buffer": (
        [
            (START, f"{START}; buffer = bytearray()"),
            (YIELD, "buffer[:] = await stream.read(start, offset); yield buffer, offset"),
        ],
        "Same output",
        0,
        "reuses",
    ),
}


@pytest.mark.parametrize("name", WRONG_READERS)
def test_a_wrong_reader_is_caught(name, record_files):
    changes, promise, index, words = WRONG_READERS[name]
    records = record_files.read_records(from_the_docs("records", *changes), interleave=1)
    error = broken(records.map(lambda record: record).prefetch(2))
    assert (error.promise, error.index, error.stage) == (promise, index, "read_records(records)")
    assert re.search(words, str(error))


POP = "_, after, origin = held.pop(0)"
SIZE = "size: int"


def declaring(flow):
    return SIZE, f"{SIZE}\n    traits = ap.extend.Traits(ap.extend.Flow.{flow})"


WRONG_WINDOWS = {
    "yields a list that it goes on changing": (
        [("held = []", "held, window = [], []"), ("window = [value", "window[:] = [value")],
        "Same output",
        None,  # Which one has changed by then depends on timing.
        "reuse",
    ),
    "yields the last item's cursor": (
        [(POP, "_, after, origin = item; del held[0]")],
        "Exact resume",
        1,
        "went ahead by 2",
    ),
    "ignores the cursor": (
        [("ctx.input(cursor)", "ctx.input(None)")],
        "Exact resume",
        1,
        "went back by 1",
    ),
    "numbers its windows from the resume": (
        [("held = []", "held, n = [], 0"), ("yield window", "yield (n := n + 1, window)")],
        "Exact resume",
        1,
        r"item\[0\] is 1, not 2",
    ),
    "holds its items on self": (
        [("held = []", "held = vars(self).setdefault('_held', [])")],
        "Same output",
        0,
        "(?s)in a second run.*on `self`",
    ),
    "shuffles with a generator of its own": (
        [("yield window", "yield window + [__import__('uuid').uuid4()]")],
        "Same output",
        0,
        r"(?s)item\[3\].*ap.rng\(\)",
    ),
    "declares that it works on each item by itself": (
        [declaring("EXPAND")],
        "Each sample once",
        0,
        r"(?s)divided among 2 ranks.*\[0, 1, 2\], which never came.*\[0, 2, 4\].*`traits`",
    ),
}


@pytest.mark.parametrize("name", WRONG_WINDOWS)
def test_a_wrong_operator_is_caught(name):
    changes, promise, index, words = WRONG_WINDOWS[name]
    error = broken(TEN.map(abs).apply(from_the_docs("Windows", *changes)(3)).prefetch(20))
    assert (error.promise, error.stage) == (promise, "apply(Windows)")
    assert index in (None, error.index)
    assert re.search(words, str(error))


@pytest.mark.parametrize("before", [TEN, TEN.shard()], ids=["no shard", "shard"])
def test_a_wrong_declaration_is_caught_above_a_batch(before):
    pipe = before.apply(from_the_docs("Windows", declaring("EXPAND"))(2)).batch(4)
    assert verdict(pipe) == ("Each sample once", 0, "apply(Windows)")


def test_a_wrong_cursor_is_caught_behind_a_buffer():
    wrong = from_the_docs("Windows", *WRONG_WINDOWS["yields the last item's cursor"][0])
    error = broken(TEN.apply(wrong(3)).shuffle(2).batch(2))
    assert (error.promise, error.stage) == ("Exact resume", "apply(Windows)")


def test_a_cursor_that_is_wrong_only_after_a_resume():
    wrong = from_the_docs("RunningTotal", ("(after, total)", "(after, 0 if cursor else total)"))
    error = broken(TEN.apply(wrong()))
    assert (error.promise, error.index) == ("Exact resume", 2)
    assert "and another at step" in str(error)


def test_the_docs_show_the_real_message():
    wrong = from_the_docs("Windows", *WRONG_WINDOWS["yields the last item's cursor"][0])
    (shown,) = re.findall(r"^```text\n(.*?) \.\.\.\n```", PAGE, FLAGS)
    assert str(broken(ap.source(range(6)).apply(wrong(3)))).startswith(shown)


# Refusals.


@pytest.mark.parametrize(
    ("pipe", "message", "way_out"),
    [
        (STREAM.take(5), r"(?s)divided among ranks.*need a shard\(\)", {"world_sizes": ()}),
        (ap.source({1: 1, 2: 2, 3: 3}.keys()), "(?s)on another world size", {"world_sizes": ()}),
        (TEN.repeat().batch(2).take(3), "'repeat', whose epoch has no end", {"world_sizes": ()}),
        (TEN.map(out_of_step, ordered=False).shuffle(3), "(?s)resumed.*", {"resume": False}),
    ],
)
def test_what_is_refused_does_not_pass_in_silence(pipe, message, way_out):
    with pytest.raises(ValueError, match=message) as caught:
        check_pipeline(pipe, executors=())
    ((option, value),) = way_out.items()
    assert f"{option}={value}" in str(caught.value)
    check_pipeline(pipe, executors=(), **way_out)


@pytest.mark.parametrize(
    ("pipe", "problem"),
    [
        (ap.source(range(10**12)).map(time.sleep), "has 1,000,000,000,000 items"),
        (TEN.map(time.sleep).repeat().shuffle(5).batch(2), "has no end, because of 'repeat'"),
        (ap.source(asyncio.Queue()), "has no end, because of 'source'"),
        (ap.source(itertools.count), "has over 1,000 items"),
    ],
)
def test_a_long_pipeline_is_refused_at_once(pipe, problem):
    with pytest.raises(ValueError, match=f"{problem}.*max_items=1000"):
        check_pipeline(pipe)


def test_the_limit_counts_batches_and_not_their_samples():
    assert len(check_pipeline(ap.source(range(40)).batch(10), max_items=4)) == 4


def test_a_longer_epoch_is_still_resumed_at_every_step():
    last = []

    def wrong_after_a_resume_at_77(n):
        wrong, last[:] = n == 77 and last != [76], [n]
        return -1 if wrong else n

    pipe = ap.source(range(150)).map(wrong_after_a_resume_at_77)
    assert verdict(pipe, executors=())[:2] == ("Exact resume", 77)


@pytest.mark.parametrize(
    ("pipe", "options", "error", "message"),
    [
        (TEN.loader(), {}, TypeError, "takes a Pipeline, not Loader"),
        (TEN, {"executors": "thread"}, TypeError, "executors must be a list"),
        (TEN, {"executors": ["gpu"]}, ValueError, "executors must be"),
        (TEN, {"world_sizes": 2}, TypeError, "world_sizes must be a list"),
        (TEN, {"world_sizes": [0]}, ValueError, "at least 1"),
        (TEN, {"max_items": 0}, ValueError, "at least 1"),
        (TEN, {"rank": 1, "world_size": 2}, ValueError, r"world_sizes=\(\)"),
        (TEN, {"sead": 1}, TypeError, "sead"),
    ],
)
def test_wrong_arguments(pipe, options, error, message):
    with pytest.raises(error, match=message):
        check_pipeline(pipe, **options)


# What counts as the same item.


@dataclasses.dataclass
class Sample:
    pixels: np.ndarray
    loaded_at: float = dataclasses.field(default_factory=time.perf_counter, compare=False)


class Bare:
    def __init__(self, n):
        self.n, self.me = n, self


def kinds(n):
    import pandas as pd
    import pyarrow as pa
    import torch
    from PIL import Image

    nan = float("nan")
    return {
        "nan": [nan, np.float32(nan), np.array([nan, n]), torch.tensor([nan, n])],
        "large array": np.full(1 << 18, n),
        "view": np.arange(12).reshape(3, 4).T[n],
        "objects": np.array([{"n": n}, None]),
        "structured": np.array([(n, 1.0)], np.dtype("i1,f8", align=True)),
        "masked": np.ma.array([1, 2, 3], mask=np.arange(3) == n),
        "bfloat16": torch.full((2,), n, dtype=torch.bfloat16),
        "gradient": torch.tensor(float(n), requires_grad=True),
        "sparse": torch.eye(3)[n].to_sparse(),
        "image": Image.new("RGB", (3, 2), (n, 0, 0)),
        "palette": Image.new("P", (3, 2), (n, 0, 0)),
        "dataclass": Sample(np.full(2, n)),
        "bare": Bare(n),
        "set": {n, "a", (1.0, 2)},
        "ordered": OrderedDict(a=n),
        "bytes": bytes(50) + bytes([n]),
        "bytearray": bytearray([n]),
        "path": Path(str(n)),
        "decimal": Decimal(n),
        "file": ap.File(f"/{n}"),
        "frame": pd.DataFrame({"a": [n, nan], "b": ["x", None]}),
        "table": pa.table({"a": [0, 1, 2]}).slice(n, 1),
    }


def test_any_item_equals_its_copy_and_no_other(monkeypatch):
    # torch keeps each unpickled sparse tensor in this list, and a later torch.load warns of it.
    monkeypatch.setattr("torch._utils._sparse_tensors_to_validate", [])
    ones, twos, again = kinds(1), kinds(2), kinds(1)
    for name, value in ones.items():
        copies = [
            snapshot(each) for each in (value, again[name], pickle.loads(pickle.dumps(value)))
        ]
        assert len(set(copies)) == 1, name
        assert copies[0] != snapshot(twos[name]), name
        found = first_difference(copies[0], snapshot(twos[name]))
        assert found.expected != found.got, name


@pytest.mark.parametrize(
    ("expected", "got", "path"),
    [
        (1, 1.0, ""),
        (1, True, ""),
        ([1], (1,), ""),
        ([1], [1, 2], "[1]"),
        ({"a": 1}, {"b": 1}, "['a']"),
        (np.zeros(2, np.int32), np.zeros(2, np.float32), ""),
        (np.zeros((1, 2)), np.zeros((2, 1)), ""),
        ({"x": Sample(np.eye(2))}, {"x": Sample(np.ones((2, 2)))}, "['x'].pixels[0, 1]"),
        ("a" * 500, "a" * 400 + "b", "[400:]"),
    ],
)
def test_a_difference_is_found_where_it_is(expected, got, path):
    assert snapshot(expected) != snapshot(got)
    assert first_difference(snapshot(expected), snapshot(got)).path == path
