"""Stats and their bottleneck, the progress bar, the log of long waits, and the trace."""

import asyncio
import json
import logging
import threading
import time
from itertools import pairwise

import pytest
from helpers import shard_bytes
from stores import slow_but

import asyncpipe as ap

DELAY = 0.04  # Far above all else that these pipelines do for an item.


def slow(value):
    time.sleep(DELAY)
    return value


def same(value):
    return value


async def slow_call(value):
    await asyncio.sleep(DELAY)
    return value


def stats_after(pipe, how, step=same):
    async def main():
        async with pipe.loader() as loader:
            async for item in loader:
                step(item)
            return loader.stats()

    if how == "async for":
        return asyncio.run(main())
    with pipe.loader() as loader:
        for item in loader:
            step(item)
        return loader.stats()


ADVICE = {
    "read_bytes": "waits for storage: raise its concurrency=",
    "parse": 'holds the event loop: give it executor="process"',
    "call": "calls are slow: raise its concurrency=",
    "decode": "keeps its workers busy",
    "augment": "keeps its workers busy",
    None: "is the consumer",
}


@pytest.mark.slow
@pytest.mark.parametrize("how", slow_but(["for", "async for"], ["for"]))
@pytest.mark.parametrize("planted", slow_but(ADVICE, ["parse", "decode", None]))
def test_a_planted_bottleneck_is_named(server, how, planted):
    def stage(name):
        return {"fn": slow if name == planted else same, "name": name}

    server.fault = lambda _: slow(None) if planted == "read_bytes" else None
    pipe = (
        ap.source([server.put("a", b"a")] * 80)
        .read_bytes(concurrency=1, storage=ap.Storage(hedge=False))
        .map(**stage("parse"))
        .map(slow_call if planted == "call" else same, name="call", concurrency=1)
        .map(**stage("decode"), executor="process", concurrency=1)
        .map(**stage("augment"), executor="process", concurrency=1)
        .batch(2)
        .collate(len)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)  # That "parse" holds the loop.
        stats = stats_after(pipe, how, same if planted else lambda item: slow(slow(item)))
    assert stats.bottleneck == planted, stats
    assert ADVICE[planted] in str(stats).splitlines()[-1]


def test_a_slow_store_under_a_reader_is_named(server):
    server.bytes_per_second = 1_000_000
    pipe = ap.files(server.put("0.tar", shard_bytes(0, 40, 50_000))).read_tar()
    stats = stats_after(pipe.map(len, executor="thread").batch(2), "for")
    assert stats.bottleneck == "read_tar"
    assert "Storage(cache=)" in stats.advice


def test_parsing_is_not_taken_for_a_slow_store(file_of):
    rows = file_of(b"%s\n" % json.dumps(list(range(2000))).encode() * 4000).read_jsonl()
    assert "parsing" in stats_after(rows.batch(100), "for").advice


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_slow_source_is_named(kind):
    async def items():
        for n in range(30):
            yield await slow_call(n)

    source = items if kind == "async" else lambda: map(slow, range(30))
    assert stats_after(ap.source(source).map(same, executor="thread"), "for").bottleneck == "source"


def numbers():
    return map(slow, range(20))


async def slow_once(n):
    await asyncio.sleep(1) if n == 20 else None


async def slow_children(n):
    yield await slow_call(n)


@pytest.mark.parametrize(
    ("pipe", "named"),
    [
        (ap.source(range(8)).map(slow_call, name="call").repeat(20), "call"),
        (ap.source(range(40)).map(slow_once, name="call"), "call"),
        (ap.concat(*[ap.source(range(9)).map(slow_call, concurrency=1, name="call")] * 4), "call"),
        (ap.source(numbers).shuffle(1000).batch(4), "source"),
        (ap.source(range(20)).flat_map(slow_children), "flat_map"),
    ],
)
def test_a_bottleneck_in_other_shapes_of_pipeline(pipe, named):
    assert named in stats_after(pipe, "for").bottleneck


def test_an_iterable_dataset_without_workers_is_named():
    import torch  # Not above, or workers would spend these short runs importing it.

    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return numbers()

    with ap.DataLoader(Numbers()) as loader:
        assert len(list(loader)) == loader.stats()["output"].items == 20
        assert "num_workers" in loader.stats().advice


def test_a_long_wait_escapes_a_files_name(tmp_path, logged, file_of):
    pipe = file_of(b"a", "\x1b[31m").map(lambda _: wait_for(tmp_path / "logged"), executor="thread")
    list(pipe.loader(warn_after=1))
    assert logged[0].endswith(r"/\x1b[31m.")


@pytest.mark.parametrize("workers", slow_but([0, 1], [0]))
def test_a_dataloader_is_told_of_num_workers(workers):
    with ap.DataLoader(range(30), num_workers=workers, collate_fn=slow) as loader:
        assert len(list(loader)) == 30
        assert "num_workers" in loader.stats().advice


def test_stats_are_plain_data_and_tell_of_full_queues():
    with ap.source(range(1000)).prefetch(10).batch(2).loader() as loader:
        assert loader.stats().advice == "No pass has begun."
        items = iter(loader)
        next(items)
        while loader.stats()["prefetch"].queued < 10:
            time.sleep(0.01)
        stats = loader.stats()
    data = json.loads(json.dumps(stats.to_dict()))
    assert data["stages"]["prefetch"]["fill"] == 1
    assert data["stages"]["batch"]["rate"] == stats["batch"].items / data["elapsed_s"]
    assert 0 < data["waited_s"] <= data["elapsed_s"]
    assert data["advice"] == str(stats).splitlines()[-1]
    assert loader.stats().elapsed_s == loader.stats().elapsed_s


def test_the_bar_counts_each_epoch_from_where_it_resumes(tmp_path, capsys):
    for n in range(7):
        (tmp_path / str(n)).touch()
    with ap.files(tmp_path).to_torch(progress=True) as dataset:
        for _ in zip(range(4), dataset, strict=False):
            state = dataset.state_dict()
        dataset.load_state_dict(state)
        assert len(list(dataset)) + len(list(dataset)) == 10
    ends = [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")[:-1]]
    assert [(end[:7], end.split("| ")[-1][:3]) for end in ends] == [
        ("epoch 0", "4/7"),
        ("epoch 0", "7/7"),
        ("epoch 1", "7/7"),
    ]


def test_the_bar_needs_no_length_and_only_rank_0_draws_it(capsys):
    pipe = ap.source(range(8)).filter(bool)
    assert len(list(pipe.loader(progress=True, rank=1, world_size=2))) == 4
    assert capsys.readouterr().err == ""
    assert len(list(pipe.loader(progress=True))) == 7
    assert "7it" in capsys.readouterr().err


@pytest.fixture
def logged(tmp_path):
    """The lines that are logged. The first of them makes the file that `stuck` waits for."""

    class Lines(logging.Handler, list):
        __hash__, __eq__ = object.__hash__, object.__eq__

        def emit(self, record):
            self.append(record.getMessage())
            (tmp_path / "logged").touch()

    logging.getLogger("asyncpipe").addHandler(lines := Lines())
    yield lines
    logging.getLogger("asyncpipe").removeHandler(lines)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("executor", "how"),
    [
        ("inline", "for"),
        pytest.param("thread", "for", marks=pytest.mark.slow),
        ("thread", "async for"),
        pytest.param("process", "for", marks=pytest.mark.slow),
    ],
)
def test_a_long_wait_is_logged_once_with_its_stage_and_sample(tmp_path, logged, executor, how):
    def stuck(n):
        if n == 0:
            wait_for(tmp_path / "logged")
            time.sleep(1.2)
        return n

    pipe = ap.source(range(3)).map(same, executor="thread").map(stuck, executor=executor)
    loader = pipe.map(slow_call).loader(warn_after=0.5)

    async def collect():
        return [item async for item in loader]

    with loader:
        assert (list(loader) if how == "for" else asyncio.run(collect())) == [0, 1, 2]
    assert list(logged) == ["No item has come for 0.5 s. Waiting for 'map(stuck)' on item 0."]


def test_a_long_wait_for_a_generator_names_its_sample(tmp_path, logged):
    async def stuck(n):
        yield n
        if n == 1:
            await asyncio.to_thread(wait_for, tmp_path / "logged")

    assert list(ap.source(range(3)).flat_map(stuck).loader(warn_after=0.5)) == [0, 1, 2]
    assert logged[-1].endswith("Waiting for 'items of flat_map(stuck)' on item 1.")


@pytest.mark.parametrize("method", ["map", "flat_map"])
def test_a_long_wait_does_not_blame_a_stage_that_is_ahead(tmp_path, logged, method):
    async def slow(n):
        await asyncio.to_thread(wait_for, tmp_path / "logged") if n == 2 else None
        return n

    async def slow_items(n):
        yield await slow(n)

    async def stuck(items):
        async for item in items:
            await asyncio.to_thread(wait_for, tmp_path / "logged")
            yield item

    above = getattr(ap.source(range(3)), method)(slow if method == "map" else slow_items)
    assert list(above.prefetch(50).pipe(stuck).loader(warn_after=0.5)) == [0, 1, 2]
    assert logged[-1].endswith("Waiting for 'pipe(stuck)'.")


def test_a_long_wait_names_the_file_and_hides_its_signature(tmp_path, logged, server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 2)) + "?signature=dummy" for n in range(2)]
    server.fault = lambda request: wait_for(tmp_path / "logged") if "1" in request.path else None
    pipe = ap.files(urls).read_tar().map(len, executor="thread")
    assert len(list(pipe.loader(warn_after=2))) == 4
    assert logged[-1].endswith(f"Waiting for 'read_tar' on {server.url}/1.tar.")


def test_the_trace_has_a_span_for_each_call_and_they_never_overlap_in_a_lane(tmp_path):
    together = threading.Barrier(3, timeout=20)
    pipe = ap.source(range(6)).map(slow, name="inline")
    pipe = pipe.map(lambda _: slow(together.wait()), executor="thread", concurrency=3, name="side")
    with pipe.loader(trace=tmp_path / "trace.json") as loader:
        assert len(list(loader)) + len(list(loader)) == 12
    events = json.loads((tmp_path / "trace.json").read_text())
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert set(names.values()) == {"inline", "side", "consumer waits"}
    lanes = {}
    for event in (event for event in events if event["ph"] == "X"):
        span = event["ts"], event["ts"] + event["dur"]
        lanes.setdefault((names[event["pid"]], event["tid"]), []).append(span)
    assert sorted(len(spans) for (name, _), spans in lanes.items() if name == "side") == [4] * 3
    assert all(a[1] <= b[0] for spans in lanes.values() for a, b in pairwise(sorted(spans)))


def test_each_rank_has_a_trace_of_its_own(tmp_path):
    for rank in range(2):
        with (
            ap.source(range(4))
            .map(slow)
            .loader(rank=rank, world_size=2, trace=tmp_path / "t.json") as loader
        ):
            list(loader)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t-0.json", "t-1.json"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"trace": "no/such/folder.json"}, "folder that exists"), ({"warn_after": 0}, "more than 0")],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        ap.source([]).loader(**options)
