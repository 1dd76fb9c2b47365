"""Large objects: several requests at once, in order, and of one version."""

import asyncio
import os
import threading

import pytest
from helpers import keys, noise, record, settle, shard_bytes
from servers import CUT, STALL
from stores import ALL, HTTP_AND_S3, on

import asyncpipe as ap

MB = 1 << 20


def is_part(request):
    return not request.headers.get("Range", "-").endswith("-")


@on(*ALL, quick=["local", "http", "minio-obstore"])
def test_a_large_object_arrives_whole(store):
    store.put(a=(data := noise(21 * MB + 5)))
    assert store.read("a") == data
    assert store.read("a", MB + 1, 19 * MB) == data[MB + 1 : 19 * MB]


@on(*HTTP_AND_S3, quick=["http"])
@pytest.mark.parametrize("reader", ["read_bytes", "read_tar"])
def test_several_ranges_are_in_flight_at_once(store, reader):
    store.put(**{"0.tar": (data := shard_bytes(0, 32, MB))})
    together, parts = threading.Barrier(3, timeout=30), []

    def hold_the_first_parts(request):
        if is_part(request):
            parts.append(request)
            if request in parts[:3]:
                together.wait()

    store.server.fault = hold_the_first_parts
    store.server.bytes_per_second = 30 * MB
    got = list(getattr(store.files("0.tar", timeout=60), reader)())
    assert got == [data] or b"".join(s["bin"] for s in got) == noise(32 * MB)
    assert len(parts) >= 3
    assert not together.broken


@on("http", "moto-obstore", "moto-s3fs", quick=["http"])
def test_a_server_that_ignores_ranges_is_read_over_the_first_connection(store):
    store.put(a=(data := noise(20 * MB)))
    store.server.honours_ranges = False
    assert store.read("a", retries=0) == data
    assert sum(not is_part(request) for request in store.server.requests) == 1
    assert store.read("a", 5, 9) == data[5:9]


def test_ranges_can_be_turned_off(server):
    url = server.put("a", noise(20 * MB))
    assert ap.run(ap.read(url, storage=ap.Storage(ranges=1))) == noise(20 * MB)
    assert len(server.requests) == 1


def test_states_are_the_same_with_and_without_ranges(server):
    url = server.put("0.tar", shard_bytes(0, 24, MB))
    plain = record(ap.files(url, storage=ap.Storage(ranges=1)).read_tar().loader())
    server.bytes_per_second = 30 * MB
    assert record(ap.files(url).read_tar().loader()) == plain
    assert any(map(is_part, server.requests))


def test_ranges_stay_within_the_memory_budget(server):
    url = server.put("0.tar", shard_bytes(0, 200, MB))
    server.bytes_per_second = 50 * MB

    async def stall_after_twenty():
        async with ap.files(url).read_tar().loader(memory=64 * MB) as loader:
            samples = aiter(loader)
            for _ in range(20):
                await anext(samples)
            return await settle(lambda: server.sent)

    assert asyncio.run(stall_after_twenty()) < (20 + 64 + 10) * MB
    assert any(map(is_part, server.requests))


@pytest.mark.slow
def test_large_objects_of_unlisted_size_are_not_all_held_at_once(server):
    urls = [server.put("a", bytes(30 * MB))] * 40

    async def stall_after_one():
        async with ap.source(urls).read_bytes().loader(memory=256 * MB) as loader:
            items = aiter(loader)
            await anext(items)
            made = await settle(lambda: (loader.stats()["read_bytes"].items, server.sent))
            return made[0], sum([len(item) async for item in items])

    made, rest = asyncio.run(stall_after_one())
    assert made <= 1 + 256 // 30
    assert rest == 39 * 30 * MB


@on(*HTTP_AND_S3, "gcs", "azure", quick=["http"])
@pytest.mark.parametrize("size", [20 * MB, 100], ids=["as long", "shorter"])
def test_an_object_replaced_between_two_ranges_is_an_error(store, size):
    store.put(a=noise(20 * MB))
    once = threading.Lock()
    left = [noise(size, 1)]

    def replace_it(request):
        span = request.headers.get("Range") or request.headers.get("x-ms-range") or "bytes=0-"
        with once:
            if not span.startswith("bytes=0-") and left:
                store.put(a=left.pop())

    store.server.fault = replace_it
    store.server.bytes_per_second = 8 * MB  # Or the first request may finish, on the old one.
    with pytest.raises(ap.StorageError, match="replaced while it was being read"):
        store.read("a", 0, 20 * MB)


@on("local", "memory")
def test_a_file_written_over_during_a_read_is_an_error(store):
    store.put(**{"0.tar": shard_bytes(0, 40, MB)})
    if store.kind == "local":
        os.utime(f"{store.root}/0.tar", (0, 0))
    samples = iter(store.files("0.tar").read_tar().loader(memory=1))
    got = [next(samples)]
    store.put(**{"0.tar": shard_bytes(1, 40, MB)})
    with pytest.raises(ap.StorageError, match="replaced while it was being read"):
        got.extend(samples)
    assert keys(got) == [f"0-{n}" for n in range(len(got))]


@pytest.mark.parametrize("etag", [{}, {"ETag": None}], ids=["by version", "by content"])
@pytest.mark.parametrize("honours_ranges", [True, False])
def test_an_object_replaced_between_two_connections_is_an_error(server, etag, honours_ranges):
    server.headers, server.honours_ranges = etag, honours_ranges
    url = server.put("a", noise(MB))
    server.fail_next(CUT)
    assert ap.run(ap.read(url)) == noise(MB)

    server.requests.clear()
    server.fault = lambda _: CUT if len(server.requests) == 1 else server.put("a", noise(MB, 1))[:0]
    with pytest.raises(ap.StorageError, match="replaced while it was being read"):
        ap.run(ap.read(url))


def test_an_object_without_a_version_is_not_split(server):
    server.headers["ETag"] = None
    assert ap.run(ap.read(server.put("a", noise(20 * MB)))) == noise(20 * MB)
    assert len(server.requests) == 1


def test_a_reply_without_a_length_resumes_by_range(server):
    server.headers = {"ETag": None, "Content-Length": None, "Last-Modified": "Fri, 1 Jan 2021"}
    loader = ap.files(server.put("0.tar", shard_bytes(0, 4))).read_tar().loader()
    samples, _, states = record(loader)
    loader.load_state_dict(states[2])
    assert list(loader) == samples[2:] != []


@pytest.mark.parametrize("refusal", [403, 503, STALL])
def test_refused_parts_leave_the_first_request_to_finish(server, refusal):
    url = server.put("a", noise(30 * MB))
    server.fault = lambda request: refusal if len(server.requests) > 1 else None
    assert ap.run(ap.read(url, storage=ap.Storage(retries=1000, timeout=1000))) == noise(30 * MB)


def test_a_cut_reply_without_a_length_is_not_taken_for_the_end(server):
    url = server.put("a", noise(MB))
    server.honours_ranges = False

    def cut_twice(request):
        server.headers = {"Content-Length": None} if len(server.requests) == 2 else {}
        return CUT if len(server.requests) <= 2 else None

    server.fault = cut_twice
    assert ap.run(ap.read(url)) == noise(MB)
