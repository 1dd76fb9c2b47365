"""A user's own format gets what the built-in readers have."""

import asyncio
import gzip
import random

import pytest
from helpers import noise, record
from stores import ALL, on

import asyncpipe as ap


def encode(records):
    return b"".join(len(each).to_bytes(4, "little") + each for each in records)


def some(count, file=0, size=10):
    return [b"%d-%d " % (file, n) + noise(n % 3 * size, n) for n in range(count)]


async def by_reads(stream, position):
    at = position or 0
    while header := await stream.read(at, at + 4):
        end = at + 4 + int.from_bytes(header, "little")
        yield await stream.read(at + 4, end), end
        at = end


async def by_size(stream, position):
    at = position or 0
    while at < await stream.size():
        end = at + 4 + int.from_bytes(await stream.read(at, at + 4), "little")
        yield await stream.read(at + 4, end), end
        at = end


async def by_chunks(stream, position):
    at, held = position["offset"] if position else 0, b""
    async for chunk in stream.chunks(at):
        held += chunk
        while len(held) >= (end := 4 + int.from_bytes(held[:4], "little")):
            value, held, at = held[4:end], held[end:], at + end
            yield value, {"offset": at, "unused": [1, (2.5, None)]}


READERS = [by_reads, by_size, by_chunks]


def resumes_exactly(pipe):
    with pipe.loader() as loader:
        items, _, states = record(loader)
        for step, state in enumerate(states):
            loader.load_state_dict(state)
            assert list(loader) == items[step:]
    return items


@on(*ALL, quick=["local", "http"])
@pytest.mark.parametrize("reader", READERS)
def test_it_reads_and_resumes_on_every_store(store, reader):
    packed = gzip.compress(encode(some(3, 1)))
    store.put(**{"a.bin": encode(some(4)), "b.bin.gz": packed, "c.bin": b""})
    assert resumes_exactly(store.files("*.bin*").read_records(reader)) == some(4) + some(3, 1)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ["no ranges", "encoded"])
def test_a_server_need_not_serve_ranges_of_the_content(server, reader, kind):
    data = encode(some(6, size=50_000))
    if kind == "encoded":
        server.headers["Content-Encoding"], data = "gzip", gzip.compress(data)
    server.honours_ranges = kind != "no ranges"
    pipe = ap.files(server.put("a.bin", data)).read_records(reader)
    assert resumes_exactly(pipe) == some(6, size=50_000)


def test_first_bytes_that_look_compressed_are_left_alone(file_of):
    records = [bytes(0x088B1F)]
    assert encode(records).startswith(b"\x1f\x8b\x08")
    assert list(file_of(encode(records)).read_records(by_reads)) == records


def test_many_small_reads_share_a_request(server):
    pipe = ap.files(server.put("a.bin", encode(some(3000)))).read_records(by_reads)
    assert list(pipe) == some(3000)
    assert len(server.requests) <= 2


@pytest.mark.parametrize("reader", READERS)
def test_a_resume_seeks(server, reader):
    records = some(60, size=10_000)
    with ap.files(server.put("a.bin", encode(records))).read_records(reader).loader() as loader:
        loader.load_state_dict(record(loader)[2][55])
        before = server.sent
        assert list(loader) == records[55:]
    assert server.sent - before < len(encode(records)) / 5


def test_faults_are_retried(server):
    urls = [server.put(f"{n}.bin", encode(some(20, n, 5000))) for n in range(8)]
    faults = server.fail_at_random(0.3)
    files = ap.files(urls, storage=ap.Storage(timeout=0.5))
    assert list(files.read_records(by_reads)) == [r for n in range(8) for r in some(20, n, 5000)]
    assert faults


def test_the_cache_serves_a_second_pass(server, tmp_path):
    url = server.put("a.bin", encode(some(50, size=5000)))
    pipe = ap.files(url, storage=ap.Storage(cache=tmp_path)).read_records(by_reads)
    first, before = list(pipe), server.sent
    assert list(pipe) == first == some(50, size=5000)
    assert server.sent - before < 100


def test_files_take_turns(tmp_path):
    for n in range(2):
        (tmp_path / f"{n}.bin").write_bytes(encode(some(3, n)))
    items = resumes_exactly(ap.files(tmp_path).read_records(by_reads, interleave=2))
    assert items == [each for pair in zip(some(3, 0), some(3, 1), strict=True) for each in pair]


def test_more_ranks_than_files_share_them_evenly(tmp_path):
    for n in range(2):
        (tmp_path / f"{n}.bin").write_bytes(encode(some(25, n)))
    pipe = ap.files(tmp_path).read_records(by_reads)
    shares = [list(pipe.loader(rank=rank, world_size=5)) for rank in range(5)]
    assert list(map(len, shares)) == [10] * 5
    assert sorted(each for share in shares for each in share) == sorted(some(25) + some(25, 1))


@pytest.mark.parametrize("name", ["a.bin", "a.bin.gz"])
@pytest.mark.parametrize("remote", [False, True])
def test_reads_in_any_order_are_slices(file_of, server, name, remote):
    data, dice = noise(2_500_000), random.Random(0)
    spans, at = [], 0
    for _ in range(25):
        at = max(0, dice.choice([at, at + 9, at - 9, at + 1_200_000, dice.randrange(2_600_000)]))
        spans.append((at, at := at + dice.choice([0, 1, 100, 70_000, 400_000])))

    async def slices(stream, position):
        for number, span in enumerate(spans):
            yield await stream.read(*span), [number]
        yield await asyncio.gather(*(stream.read(*span) for span in spans[:6])), "all"
        yield await stream.size(), "size"

    stored = gzip.compress(data, 1) if name.endswith("gz") else data
    files = ap.files(server.put(name, stored)) if remote else file_of(stored, name)
    expected = [data[start:end] for start, end in spans]
    assert list(files.read_records(slices)) == [*expected, expected[:6], len(data)]


@pytest.mark.parametrize("reader", [by_reads, by_size])
@pytest.mark.parametrize("lost", [1, 24, 26])
def test_a_cut_record_is_an_error_even_if_the_function_does_not_check(file_of, reader, lost):
    pipe = file_of(encode(some(3))[:-lost]).read_records(reader)
    with pytest.raises(ap.FormatError, match="cut off") as caught:
        list(pipe)
    assert caught.value.origin.record == 2


def test_a_record_over_the_limit_is_refused(file_of):
    pipe = file_of(encode([bytes(2000)]), max_record_bytes=1000).read_records(by_reads)
    with pytest.raises(ap.FormatError, match="max_record_bytes"):
        list(pipe)


def test_a_resume_notices_a_changed_file(server):
    with ap.files(server.put("a", encode(some(9)))).read_records(by_reads).loader() as loader:
        loader.load_state_dict(record(loader)[2][3])
        server.put("a", encode(some(9, 1)))
        with pytest.raises(ap.StateError):
            list(loader)


def test_an_error_names_the_file_or_skips_its_rest(tmp_path):
    async def fussy(stream, position):
        async for value, after in by_reads(stream, position):
            if value.startswith(b"0-2"):
                raise ValueError("no")
            yield value, after

    for n in range(2):
        (tmp_path / f"{n}.bin").write_bytes(encode(some(4, n)))
    with pytest.raises(ap.StageError, match=r"read_records\(fussy\)") as caught:
        list(ap.files(tmp_path).read_records(fussy))
    assert caught.value.origin.url.endswith("0.bin")
    assert isinstance(caught.value.__cause__, ValueError)
    skipping = ap.files(tmp_path).read_records(fussy, on_error="skip")
    assert resumes_exactly(skipping) == some(2) + some(4, 1)


@pytest.mark.parametrize(
    ("yielded", "message"),
    [
        ([b"a"], "must yield"),
        ([(b"a", None)], "may be None"),
        ([(b"a", b"bytes")], "JSON"),
        ([(b"a", 1), (b"b", 1)], "would repeat"),
    ],
)
def test_a_wrong_yield_is_never_skipped(file_of, yielded, message):
    async def wrong(stream, position):
        for each in yielded:
            yield each

    with pytest.raises(ap.Error, match=message):
        list(file_of(b"ab").read_records(wrong, on_error="skip"))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("reaction", ["return", "yield", "raise"])
def test_it_cannot_hide_a_failed_read(tmp_path, reader, reaction):
    async def careless(stream, position):
        try:
            async for pair in reader(stream, position):
                yield pair
        except Exception as error:
            if reaction == "raise":
                raise ValueError("not my format") from error
            if reaction == "yield":
                yield b"the rest", "end"

    (tmp_path / "cut.gz").write_bytes(gzip.compress(encode(some(9)))[:-15])
    for name, error in [("cut.gz", ap.FormatError), ("missing", ap.StorageError)]:
        got = []
        with pytest.raises(error, match=name):
            got.extend(ap.source([str(tmp_path / name)]).read_records(careless))
        assert b"the rest" not in got


def test_a_read_that_was_not_awaited_is_no_record(file_of):
    async def hasty(stream, position):
        yield stream.read(0, 1), 1

    with pytest.raises(ap.Error, match="yield await"):
        list(file_of(b"a").read_records(hasty))


def test_the_function_must_be_an_async_generator(file_of):
    def plain(stream, position):
        yield b"a", 1

    async def coroutine(stream, position):
        return []

    for fn in (plain, coroutine):
        with pytest.raises(ap.Error, match="async generator"):
            list(file_of(b"a").read_records(fn))
    with pytest.raises(TypeError):
        file_of(b"a").read_records("tar")
