"""`on_error="skip"` is for bad data: an outage raises, and a resume after it loses nothing."""

import contextlib
import errno
import io
import json
import socket

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_files import arrow_bytes
from helpers import tar_bytes, through_json
from servers import RESET, Server
from stores import REMOTE, on

import asyncpipe as ap

NO_RETRIES = ap.Storage(retries=0)
SKIP = {"on_error": "skip"}
OUTAGE = "looks like an outage or refused credentials"
NO_SUCCESS = "failures and no success"


def lines(numbers):
    return b"".join(b"%d\n" % n for n in numbers)


def tar(numbers):
    return tar_bytes((f"{n}.cls", b"%d" % n) for n in numbers)


def parquet(numbers):
    pq.write_table(pa.table({"n": list(numbers)}), file := io.BytesIO())
    return file.getvalue()


def ints(data):
    return [int(word) for word in data.split()]


async def read_ints(file):
    return ints(await ap.read(file))


async def generate_ints(file):
    for number in await read_ints(file):
        yield number


async def read_and_wrap(file):
    try:
        return await read_ints(file)
    except ap.StorageError as error:
        raise RuntimeError("my own") from error


# How a file of numbers is written, and how the files' numbers are read with skipping.
WAYS = {
    "lines": (lines, lambda files, _: files.read_lines(**SKIP).map(int)),
    "jsonl": (lines, lambda files, _: files.read_jsonl(interleave=4, **SKIP)),
    "csv": (
        lambda numbers: b"n\n" + lines(numbers),
        lambda files, _: files.read_csv(**SKIP).map(lambda row: int(row["n"])),
    ),
    "tar": (tar, lambda files, _: files.read_tar(**SKIP).shuffle(7).map(lambda s: int(s["cls"]))),
    "archive": (tar, lambda files, _: files.read_archive(**SKIP).map(lambda m: int(m.data))),
    "arrow": (
        lambda numbers: arrow_bytes([{"n": n} for n in numbers]),
        lambda files, _: files.read_arrow(**SKIP).map(lambda row: row["n"]),
    ),
    "parquet": (parquet, lambda files, _: files.read_parquet(**SKIP).map(lambda row: row["n"])),
    "bytes": (lines, lambda files, _: files.read_bytes(**SKIP).flat_map(ints)),
    "download": (lines, lambda files, folder: files.download(folder, **SKIP).read_jsonl()),
    "function": (lines, lambda files, _: files.map(read_ints, **SKIP).unbatch()),
    "wrapped": (lines, lambda files, _: files.flat_map(read_and_wrap, **SKIP)),
    "generator": (lines, lambda files, _: files.flat_map(generate_ints, **SKIP)),
    "nested": (
        lines,
        lambda files, _: files.flat_map(lambda f: ap.source([f]).read_jsonl(), **SKIP),
    ),
    "nested skip": (
        lines,
        lambda files, _: files.flat_map(lambda f: ap.source([f]).read_jsonl(**SKIP)),
    ),
    "callback": (lines, lambda files, _: files.read_jsonl(on_error=lambda error: None)),
}


def shards(server, count, write=lines):
    """Each holds three numbers, and together they count from 0."""
    return [server.put(f"{n}", write(range(3 * n, 3 * n + 3))) for n in range(count)]


def until_it_raises(pipe, match=OUTAGE):
    items = []
    with pipe.loader() as loader:
        with pytest.raises(ap.Error, match=match):
            items.extend(loader)
        return items, through_json(loader.state_dict())


def the_rest(pipe, state):
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        return list(loader)


def read_with_counts(pipe, **options):
    with pipe.loader(**options) as loader:
        items, stages = list(loader), loader.stats().values()
    return items, sum(s.skipped for s in stages), sum(s.skipped_files for s in stages)


@contextlib.contextmanager
def dead_hosts(count):
    """Ports that are bound, so that nobody else takes them, and refuse connections."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        yield [f"http://127.0.0.1:{each.getsockname()[1]}" for each in sockets]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("fault", "first"), [(403, 5), (503, 16), (RESET, 0)])
def test_an_outage_raises_and_a_resume_loses_nothing(server, tmp_path, way, fault, first):
    write, read = WAYS[way]
    pipe = read(ap.files(shards(server, 20, write), storage=NO_RETRIES), tmp_path)
    server.statuses.update({f"/{n}": fault for n in range(first, 20)})
    items, state = until_it_raises(pipe)
    server.statuses.clear()
    assert sorted(items + the_rest(pipe, state)) == list(range(60))


@pytest.mark.slow
@on(*REMOTE, quick=["http", "minio-obstore", "minio-s3fs"])
@pytest.mark.parametrize("way", ["jsonl", "bytes"])
def test_credentials_that_expire_raise_on_every_store(store, way):
    store.put(**{f"{n:02}": lines(range(3 * n, 3 * n + 3)) for n in range(12)})
    pipe, expired = WAYS[way][1](store.files("{00..11}", retries=0), None), []

    def expire(request):
        expired.extend([True] * request.path.partition("?")[0].endswith("09"))
        return 403 if expired else None

    store.server.fault = expire
    items, state = until_it_raises(pipe)
    store.server.fault = lambda request: None
    assert sorted(items + the_rest(pipe, state)) == list(range(36))


@pytest.mark.parametrize("way", ["lines", "bytes", "nested"])
@pytest.mark.parametrize("first", [0, 4, 29])
def test_an_outage_raises_where_urls_come_from_a_stream(server, way, first):
    urls = shards(server, 30)
    files = ap.source(lambda: (ap.File(url, storage=NO_RETRIES) for url in urls))
    pipe, down = WAYS[way][1](files, None), [True] * (first == 0)

    def go_down(request):
        down.extend([True] * (request.path == f"/{first}"))
        return 503 if down else None

    server.fault = go_down
    items, state = until_it_raises(pipe)
    server.fault = lambda request: None
    assert items + the_rest(pipe, state) == list(range(90))


def test_an_outage_in_a_shards_middle_raises(server):
    pipe = ap.files([server.put("a", lines(range(50_000)))], storage=NO_RETRIES).read_jsonl(**SKIP)
    server.cut_after["/a"] = 100_000
    items, state = until_it_raises(pipe)
    server.cut_after.clear()
    assert items + the_rest(pipe, state) == list(range(50_000))


def test_an_outage_of_one_of_two_stores_raises(server):
    with Server() as other:
        urls = [
            url for pair in zip(shards(server, 8), shards(other, 8), strict=True) for url in pair
        ]
        other.fault = lambda request: 401
        assert until_it_raises(ap.files(urls).read_bytes(**SKIP))[0] == [lines(range(3))]


def test_an_outage_raises_where_a_worker_reads(server):
    pipe = ap.source(shards(server, 30)).map(
        lambda url: ap.run(ap.read(url)), executor="process", concurrency=1, **SKIP
    )
    server.statuses.update({f"/{n}": 403 for n in range(5, 30)})
    assert len(until_it_raises(pipe)[0]) == 5


@pytest.mark.parametrize("way", ["lines", "bytes", "download", "function", "generator", "nested"])
@pytest.mark.parametrize("source", [ap.source, lambda links: ap.source(lambda: iter(links))])
def test_among_many_hosts_a_dead_one_or_a_refused_link_is_one_skip(tmp_path, way, source):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server()) for _ in range(4)]
        dead = [f"{host}/0" for host in stack.enter_context(dead_hosts(4))]
        servers[1].statuses["/0"], servers[2].statuses["/0"] = 403, 503
        urls = [*dead[:2], *(shards(server, 1)[0] for server in servers), *dead[2:]]
        links = [ap.File(url, storage=NO_RETRIES) for url in urls]
        items, skipped, _ = read_with_counts(WAYS[way][1](source(links), tmp_path))
    assert (items, skipped) == ([0, 1, 2] * 2, 6)


def test_a_host_with_one_shard_among_three_hosts_is_a_link():
    with Server() as first, Server() as second, dead_hosts(1) as (dead,):
        urls = [*shards(first, 1), f"{dead}/0", *shards(second, 1)]
        pipe = ap.files(urls, storage=NO_RETRIES).read_jsonl(interleave=1, **SKIP)
        assert read_with_counts(pipe) == ([0, 1, 2] * 2, 1, 1)


@pytest.mark.parametrize("fault", [403, 500])
def test_single_objects_that_fail_on_a_store_that_serves_the_rest_are_skipped(server, fault):
    pipe = ap.files(shards(server, 12), storage=NO_RETRIES).read_bytes(**SKIP).map(ints)
    server.statuses.update({f"/{n}": fault for n in (0, 4, 5, 11)})
    with pipe.loader() as loader:
        states = [(item[0] // 3, loader.state_dict()) for item in loader]
    assert [number for number, _ in states] == [1, 2, 3, 6, 7, 8, 9, 10]
    assert the_rest(pipe, states[-1][1]) == []


@pytest.mark.parametrize("way", WAYS)
def test_missing_files_are_bad_data(server, tmp_path, way):
    write, read = WAYS[way]
    urls = shards(server, 6, write)
    server.statuses.update({"/0": 404, "/4": 410, "/5": 404})
    items, skipped, _ = read_with_counts(read(ap.files(urls), tmp_path))
    assert (sorted(items), skipped) == (list(range(3, 12)), 3)


@pytest.mark.parametrize("way", ["lines", "bytes", "nested skip"])
def test_max_skips_none_skips_an_outage_too(server, way):
    pipe = WAYS[way][1](ap.files(shards(server, 12)), None)
    server.fault = lambda request: 403
    assert read_with_counts(pipe, max_skips=None) == ([], 12, 12)


def test_stats_tell_lost_files_from_lost_records(server, tmp_path):
    urls = [server.put("a", b"1\n{\n2\n{\n"), f"{server.url}/missing", server.put("b", b"3\n")]
    files = ap.files(urls)
    assert read_with_counts(files.read_jsonl(**SKIP)) == ([1, 2, 3], 3, 1)
    assert read_with_counts(WAYS["nested skip"][1](files, None)) == ([1, 2, 3], 3, 1)
    assert read_with_counts(files.read_bytes(**SKIP).map(int, **SKIP)) == ([3], 2, 1)
    assert read_with_counts(files.download(tmp_path, **SKIP))[1:] == (1, 1)
    with files.read_jsonl(**SKIP).loader() as loader:
        list(loader)
        assert "skipped_files" in str(loader.stats())
        stages = json.loads(json.dumps(loader.stats().to_dict()))["stages"]
        assert stages["read_jsonl"]["skipped_files"] == 1


def test_a_nested_pipelines_skip_counts_before_the_item_after_it():
    inner = ap.source([1, 0, 1] + [1] * 1000).map(lambda n: 1 // n, **SKIP)
    with ap.source([0]).flat_map(lambda _: inner).loader() as loader:
        items = iter(loader)
        assert [next(items), next(items)] == [1, 1]
        assert sum(stage.skipped for stage in loader.stats().values()) == 1


def failing(count, **options):
    return ap.source([0] * count).map(lambda n: 1 // n, **SKIP, **options)


def missing(count):
    return ap.source([f"/no/such/file/{n}" for n in range(count)])


ONLY_FAILURES = {
    "map": failing,
    "thread": lambda n: failing(n, executor="thread").batch(2),
    "reader": lambda n: missing(n).read_lines(**SKIP),
    "bytes": lambda n: missing(n).read_bytes(**SKIP),
    "nested": lambda n: missing(n).flat_map(lambda f: ap.source([f]).read_lines(**SKIP)),
    "laps": lambda n: failing(1).repeat(n),
    "inputs": lambda n: ap.mix([failing(1)] * n),
    "stages": lambda n: ap.concat(failing(n - 3), ap.source([0] * 3)).map(lambda n: 1 // n, **SKIP),
}


@pytest.mark.parametrize("kind", ONLY_FAILURES)
def test_an_epoch_of_ten_failures_and_no_success_raises(kind):
    with pytest.raises(ap.StageError, match=f"10 {NO_SUCCESS}.*max_skips=None.*failed on"):
        list(ONLY_FAILURES[kind](10))
    assert list(ONLY_FAILURES[kind](9)) == []
    assert list(ONLY_FAILURES[kind](10).loader(max_skips=None)) == []


def test_a_file_of_nothing_but_bad_records_raises(file_of):
    with pytest.raises(ap.StageError, match=NO_SUCCESS):
        list(file_of(b"{\n" * 10).read_jsonl(**SKIP))


def test_an_input_that_is_lost_whole_raises_though_others_are_read():
    with pytest.raises(ap.StageError, match=NO_SUCCESS):
        list(ap.mix([ap.source(range(50)), failing(10)]))


def test_one_success_is_enough_even_if_it_is_filtered_out_or_came_before_a_resume():
    source = ap.source([1] + [0] * 20)
    assert list(source.filter(lambda n: 1 // n > 1, **SKIP)) == []
    for pipe in source.map(lambda n: 1 // n, **SKIP), ap.concat(source.take(1), *[failing(1)] * 12):
        with pipe.loader() as loader:
            states = [loader.state_dict() for _ in loader]
        assert [the_rest(pipe, state) for state in states] == [[]]


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENOSPC])
def test_a_lack_of_descriptors_or_disk_space_is_never_skipped(number):
    def exhaust(n):
        if n:
            raise OSError(number, "used up")

    with pytest.raises(ap.StageError, match="used up"):
        list(ap.source([0, 1, 0]).map(exhaust, **SKIP))
