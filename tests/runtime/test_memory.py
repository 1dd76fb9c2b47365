"""Promise 4: look-ahead is bounded in items and in bytes."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import logging
import weakref
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_files import arrow_bytes
from helpers import eventually, noise, run_script, settle, tar_bytes
from PIL import Image
from sample_files import CODECS
from stores import slow_but

import asyncpipe as ap

MB = 1 << 20


async def stall(pipe, measure, **options):
    async with pipe.loader(**options) as loader:
        items = aiter(loader)
        await anext(items)
        return await settle(measure)


ENDLESS = [
    "ap.source(map(big, itertools.count())).prefetch(1000)",
    "ap.source(itertools.count()).map(abig, concurrency=200)",
    "ap.source(itertools.count()).map(big, executor='thread', concurrency=30).prefetch(1000)",
    "ap.source(itertools.count()).map(big, executor='process', concurrency=2).prefetch(1000)",
    "ap.source(map(big, itertools.count())).map(lambda x: x, executor='process')",
]


@pytest.mark.parametrize("pipe", slow_but(ENDLESS, ENDLESS[1::2]))
def test_a_stalled_consumer_of_endless_4_mb_items_stays_near_the_budget(tmp_path, pipe):
    program = f"""
        import itertools, time
        import numpy as np, psutil

        def big(n):
            return np.full(4 << 20, n % 255, np.uint8)

        async def abig(n):
            return big(n)

        def shared_by_workers():
            children = psutil.Process().children(recursive=True)
            return sum(child.memory_info().rss - (60 << 20) for child in children)

        list(ap.source([1]))
        before = psutil.Process().memory_info().rss
        with {pipe}.loader(memory=64 << 20) as loader:
            items = iter(loader)
            for _ in range(5):
                next(items)
            time.sleep(1.5)
            grown = psutil.Process().memory_info().rss - before
            print((grown + max(0, shared_by_workers())) >> 20)
    """
    assert int(run_script(tmp_path, program)) < 64 * 2


@dataclass
class Wrapped:
    payload: object


class Slotted:
    __slots__ = ("__payload", "unset")

    def __init__(self):
        self.__payload = bytes(MB)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(MB),
        lambda: {"a": [np.zeros(MB // 2, np.uint8), (bytearray(MB // 2),)]},
        lambda: Wrapped(np.zeros(MB, np.uint8)),
        Slotted,
        lambda: Image.new("L", (1024, 1024)),
        lambda: [bytes(1024) for _ in range(1024)],
    ],
)
def test_the_budget_sees_into_items(make):
    made = []
    pipe = ap.source(range(10**9)).map(lambda n: made.append(n) or make()).prefetch(1000)
    assert 8 <= asyncio.run(stall(pipe, lambda: len(made), memory=10 * MB)) <= 12


@pytest.mark.parametrize(("limit", "ahead"), [({"items": 5}, 5), ({"bytes": 3 * MB}, 3)])
def test_prefetch_keeps_to_its_own_limits(limit, ahead):
    made = []
    pipe = ap.source(range(10**9)).map(lambda n: made.append(n) or bytes(MB)).prefetch(**limit)
    assert asyncio.run(stall(pipe, lambda: len(made))) == 1 + ahead


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_a_slow_consumer_stops_the_reading_of_small_items(executor):
    read = itertools.count()
    latest = [0]
    source = ap.source(latest.__setitem__(0, n) or n for n in read)
    pipe = source.map(abs, executor=executor, concurrency=2)
    assert asyncio.run(stall(pipe, lambda: latest[0])) < 1000


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_the_budget_holds_when_small_items_give_way_to_large_ones(tmp_path, executor, ordered):
    def make(n):
        if n >= 2000:
            (tmp_path / str(n)).touch()
        return n, bytes(4 * MB if n >= 2000 else 1)

    async def main():
        pipe = ap.source(range(2100)).map(make, executor=executor, concurrency=2, ordered=ordered)
        got = []
        async with pipe.loader(memory=32 * MB) as loader:
            async for n, _ in loader:
                if len(got) == 1990:
                    assert await settle(lambda: len(list(tmp_path.iterdir()))) <= 20
                got.append(n)
        assert (got if ordered else sorted(got)) == list(range(2100))

    asyncio.run(main())


def test_listed_sizes_keep_large_files_from_being_read_all_at_once(tmp_path):
    for n in range(400):
        with open(tmp_path / f"{n:03}", "wb") as file:
            file.truncate(4 * MB if n >= 300 else 1)

    async def main():
        async with ap.files(tmp_path).read_bytes().loader(memory=32 * MB) as loader:
            items = aiter(loader)
            for _ in range(300):
                await anext(items)
            return await settle(lambda: loader.stats()["read_bytes"].items)

    assert asyncio.run(main()) <= 310


def test_items_larger_than_the_budget_still_flow():
    async def grow(n):
        return bytes(MB)

    pipe = ap.source(range(20)).map(grow).map(bytes, executor="thread").prefetch(4).batch(3)
    assert sum(map(len, pipe.loader(memory=100))) == 20


def test_a_shard_is_streamed_and_never_held_whole(server):
    url = server.put("big.tar", tar_bytes((f"{n}.bin", bytes(MB // 4)) for n in range(400)))
    assert (
        asyncio.run(stall(ap.files(url).read_tar(), lambda: server.sent, memory=8 * MB)) < 30 * MB
    )


def test_delivered_items_are_let_go():
    alive = weakref.WeakSet()

    class Sample:
        def __init__(self, n):
            alive.add(self)

    pipe = ap.source(range(5000)).map(Sample, executor="thread", concurrency=1).shuffle(50)
    assert max(len(alive) for _ in pipe) < 700


@pytest.mark.parametrize("ordered", [True, False])
def test_results_are_let_go_after_a_burst_of_calls(ordered):
    alive, contexts = weakref.WeakSet(), []

    class Sample:
        def __init__(self):
            alive.add(self)

    async def fetch(n):
        contexts.append(contextvars.copy_context())  # As a pooled connection keeps its opener's.
        await asyncio.sleep(0.01)
        return Sample()

    pipe = ap.source(range(500)).map(fetch, concurrency=100, ordered=ordered)
    assert sum(1 for _ in pipe) == 500
    gc.collect()
    assert not alive


ALIVE = weakref.WeakSet()


class Tracked:
    def __init__(self, n):
        self.n = n
        ALIVE.add(self)

    def checked(self):
        if self.n == 39:
            raise KeyError(self.n)
        return self

    async def awaited(self):
        await asyncio.sleep(0)
        return self.checked()


FAILING = {
    "inline": lambda pipe, mode: pipe.map(Tracked.checked, on_error=mode),
    "thread": lambda pipe, mode: pipe.map(Tracked.checked, executor="thread", on_error=mode),
    "process": lambda pipe, mode: pipe.map(Tracked.checked, executor="process", on_error=mode),
    "async": lambda pipe, mode: pipe.map(Tracked.awaited, on_error=mode),
    "retried": lambda pipe, mode: pipe.map(Tracked.checked, retries=1, on_error=mode),
    "generator": lambda pipe, mode: pipe.flat_map(
        lambda sample: (each.checked() for each in [sample]), on_error=mode
    ),
}


@pytest.mark.parametrize("mode", ["skip", "raise"])
@pytest.mark.parametrize("name", [*FAILING, "line", "file"])
def test_an_error_keeps_no_samples_waiting_for_the_collector(name, mode, tmp_path, caplog):
    (tmp_path / "a").write_text("1\n" * 30 + "{\n" * (name == "line"))
    if name in FAILING:
        pipe = FAILING[name](ap.source(range(40)).map(Tracked), mode)
    else:
        pipe = ap.source([tmp_path / "a", tmp_path / "gone"]).read_jsonl(on_error=mode).map(Tracked)
    caplog.set_level(logging.ERROR, "asyncpipe")  # A record would keep its error's sample.
    gc.collect()
    gc.disable()
    try:
        with pipe.shuffle(10).batch(2).map(len, executor="thread").loader() as loader:
            with pytest.raises(ap.Error) if mode == "raise" else contextlib.nullcontext():
                assert sum(loader) >= 30
            eventually(lambda: not ALIVE, 5)
    finally:
        gc.enable()


def peak_growth(folder, pipes):
    """How far the process's peak memory rises, in MB, with each pipeline that is read."""
    program = f"""
        def peak():
            with open("/proc/self/status") as status:
                return int(status.read().partition("VmHWM:")[2].split()[0]) >> 10
        for pipe in {pipes}:
            before = peak()
            print(sum(1 for _ in pipe), peak() - before)
    """
    return [tuple(map(int, line.split())) for line in run_script(folder, program).splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_but(["tar", "jsonl", "parquet", "arrow"], ["parquet"]))
def test_peak_memory_is_flat_in_a_files_length(tmp_path, kind):
    for name, count in (("short", 3000), ("long", 30_000)):
        texts = ({"txt": noise(4000, n).hex()} for n in range(count))
        if kind == "parquet":
            with pq.ParquetWriter(tmp_path / name, pa.schema({"txt": pa.string()})) as writer:
                while group := list(itertools.islice(texts, 500)):
                    writer.write_table(pa.Table.from_pylist(group))
        elif kind == "arrow":
            (tmp_path / name).write_bytes(arrow_bytes(list(texts), batch_rows=500))
        else:
            ap.run(getattr(ap.source(texts), f"write_{kind}")(tmp_path / name))
    pipes = f"[ap.files(name).read_{kind}() for name in ('short', 'long')]"
    (short, _), (long, growth) = peak_growth(tmp_path, pipes)
    assert (short, long) == (3000, 30_000)
    assert growth < 40  # The long one has 216 MB more.


@pytest.mark.parametrize("codec", slow_but(["gzip", "zstd", "bz2", "xz"], ["zstd"]))
def test_an_endless_line_is_refused_before_it_is_held(tmp_path, codec):
    frames = 1 if codec == "zstd" else 20
    (tmp_path / "a").write_bytes(CODECS[codec](b"a" * (400 * MB // frames)) * frames)
    pipes = "[ap.files('a').read_lines(on_error=lambda error: None)]"
    ((count, growth),) = peak_growth(tmp_path, pipes)
    assert count == 0
    assert growth < 64 + 40
