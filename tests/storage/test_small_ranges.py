"""Small ranges are read by the minimal client, which must act as the full one."""

import asyncio
import gzip
import random

import pytest
from servers import CUT, RESET, STALL, STALL_IN_BODY, Server
from stores import on, s3_client

import asyncpipe as ap
from asyncpipe.engine.context import current_pass
from asyncpipe.sources import running_stats
from asyncpipe.storage.backends.small_objects import SmallObjectClient, SmallRangeClient
from asyncpipe.storage.client import Stream

DATA = random.Random(0).randbytes(3 << 20)
SPANS = [(1000 * n, 1000 * n + 100 + n) for n in range(1, 61)]
LATE = 20  # The index of the span that gets the fault.


def read_ranges(store, spans=SPANS, name="a", concurrency=1, **settings):
    """The bytes of each span, or its error, all read through one stream."""
    url = name if "://" in name else f"{store.root}/{name}"
    file = ap.File(url, storage=store.storage(**{"hedge": False, **settings}))

    async def read_all(file):
        stream, slots = (
            Stream(current_pass.get(), running_stats(), file),
            asyncio.Semaphore(concurrency),
        )

        async def read(span):
            async with slots:
                return await stream.read_range(*span)

        await stream.read(0, 1)
        return await asyncio.gather(*map(read, spans), return_exceptions=True)

    with ap.source([file]).map(read_all).loader(host="here") as loader:
        return next(iter(loader))


def parts(spans=SPANS, data=DATA):
    return [data[start:end] for start, end in spans]


def is_late(request):
    return request.headers.get("Range", "").startswith(f"bytes={SPANS[LATE][0]}-")


def at_late(*faults):
    left = list(reversed(faults))
    return lambda request: left.pop() if left and is_late(request) else None


@pytest.fixture
def small_replies(monkeypatch):
    """What the minimal client made of each range."""
    replies, get_range = [], SmallRangeClient.get_range

    async def noting(self, *request):
        replies.append(reply := await get_range(self, *request))
        return reply

    monkeypatch.setattr(SmallRangeClient, "get_range", noting)
    return replies


@on("http", "minio-obstore", "moto-obstore")
def test_it_takes_every_read_of_a_first_burst(store, small_replies):
    store.put(a=DATA)
    assert read_ranges(store, concurrency=len(SPANS)) == parts()
    assert sorted(small_replies) == sorted(parts())
    assert len(store.server.requests) == 1 + len(SPANS)


@on("local", "memory", "http", "minio-obstore", "moto-s3fs")
def test_empty_large_and_overhanging_ranges(store, small_replies):
    store.put(a=DATA)
    size = len(DATA)
    small = [(0, 1), (size - 1, size), (5, 5 + (1 << 20))]
    spans = [(7, 7), (5, 6 + (1 << 20)), (size - 5, size + 5), (size, size + 5), *small]
    assert read_ranges(store, spans) == parts(spans)
    assert small_replies == (parts(small) if store.kind in ("http", "minio-obstore") else [])


@on("minio-obstore")
def test_a_real_store_takes_its_signatures_and_presigned_links(store, small_replies):
    name = "a b+c=é&%20~*'()"
    store.put(**{name: DATA})
    assert read_ranges(store, name=name) == parts()
    with s3_client(store.server.url) as s3:
        names = {"Bucket": store.root.split("/")[2], "Key": f"data/{name}"}
        link = s3.generate_presigned_url("get_object", names)
    store.options = {}
    assert read_ranges(store, name=link) == parts()
    assert small_replies == parts() * 2


@on("http")
def test_requests_are_those_that_the_full_client_makes(store, small_replies):
    store.put(a=DATA)
    store.options = {"headers": {"X-Key": "dummy"}}
    url = f"{store.root}/a?x=a%2Fb".replace("://", "://user:dummy@")
    assert read_ranges(store, [(0, 1)], url) == small_replies == [DATA[:1]]
    full, small = store.server.requests
    assert (small.path, sorted(small.headers.items())) == (full.path, sorted(full.headers.items()))


@on("http")
@pytest.mark.parametrize("concurrency", [1, 16])
def test_an_expired_link_is_named(store, small_replies, concurrency):
    store.put(a=DATA)
    store.server.fault = lambda request: 403 if len(store.server.requests) > LATE else None
    results = read_ranges(store, name="a?sig=dummy", concurrency=concurrency)
    assert "Sign it for longer" in str(results[-1])
    assert any(small_replies)
    assert all("Range" in request.headers for request in store.server.requests)


@on("http", "minio-obstore")
@pytest.mark.parametrize("other", [DATA[::-1], DATA + b"more", b"short"], ids=len)
def test_an_object_that_is_replaced_between_reads(store, small_replies, other):
    store.put(a=DATA)
    store.server.fault = lambda request: store.put(a=other) if is_late(request) else None
    results = read_ranges(store, SPANS[: LATE + 5])
    assert results[:LATE] == parts()[:LATE]
    assert all("was replaced while" in str(error) for error in results[LATE:])
    assert small_replies[LATE:] == [None]


@on("http")
def test_a_deleted_object_does_not_cost_two_requests_for_each_read(store):
    store.put(a=DATA)
    store.server.fault = lambda request: store.server.objects.clear() if is_late(request) else None
    errors = read_ranges(store)[LATE:]
    assert {type(error.__cause__) for error in errors} == {FileNotFoundError}
    assert len(store.server.requests) == 2 + len(SPANS)


@on("http", "moto-obstore")
def test_a_server_that_starts_to_ignore_ranges(store, small_replies):
    store.put(a=DATA[:100_000])

    def fault(request):
        store.server.honours_ranges &= not is_late(request)

    store.server.fault = fault
    assert read_ranges(store) == parts()
    assert small_replies[LATE:] == [None]


START, END = SPANS[LATE]
RIGHT = f"bytes {START}-{END - 1}/{len(DATA)}"


@on("http")
@pytest.mark.parametrize(
    ("status", "headers", "length"),
    [
        (206, {"Content-Range": f"bytes {START + 1}-{END}/{len(DATA)}"}, END - START),
        (206, {"Content-Range": f"bytes {START}-{END - 1}/{len(DATA) + 1}"}, END - START),
        (206, {"Content-Range": f"bytes {START}-{END - 1}/*"}, END - START),
        (206, {"Content-Range": None}, END - START),
        (206, {"ETag": '"TAG"'}, END - START),
        (206, {"ETag": None}, END - START),
        (206, {"etag": '"other"'}, END - START),
        (206, {"Content-Encoding": "gzip"}, END - START),
        (206, {"Content-Length": None}, END - START),
        (206, {"Set-Cookie": "a=b"}, END - START),
        (206, {"RateLimit": '"api";r=9;t=9'}, END - START),
        (206, {}, END - START - 1),
        (200, {}, END - START),
        (302, {"Location": "/data/a"}, 0),
        (416, {}, 0),
    ],
    ids=str,
)
def test_any_other_reply_is_left_to_the_full_client(store, small_replies, status, headers, length):
    store.put(a=DATA)
    store.server.headers["ETag"] = '"tag"'
    headers = {"ETag": '"tag"', "Content-Range": RIGHT, **headers}
    store.server.fault = at_late((status, headers, bytes(length)))
    assert read_ranges(store, retries=0) == parts()
    assert small_replies[LATE:] == [None]


@on("http")
def test_it_takes_over_again_after_a_bad_reply(store, small_replies):
    store.put(a=DATA)
    store.server.fault = at_late(416)
    assert read_ranges(store, SPANS * 6) == parts() * 6
    assert small_replies[-len(SPANS) :] == parts()


@on("http")
@pytest.mark.parametrize(
    "headers",
    [
        {"ETag": None},
        {"ETag": None, "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"},
        {"RateLimit": '"api";r=9;t=9'},
        {"Set-Cookie": "a=b"},
    ],
    ids=str,
)
def test_sites_that_it_is_not_tried_on(store, small_replies, headers):
    store.put(a=DATA)
    store.server.headers |= headers
    url = f"{store.root}/a".replace("127.0.0.1", "localhost")  # An address can't set cookies.
    assert read_ranges(store, name=url) == parts()
    assert not small_replies


@on("http")
def test_a_redirected_object(store, small_replies):
    with Server() as target:
        store.server.statuses["/data/a"] = 302, {"Location": target.put("b", DATA)}
        assert read_ranges(store) == parts()
    assert len(store.server.requests) == 1
    assert not small_replies


@on("http", "moto-obstore")
def test_an_encoded_object(store, small_replies):
    store.put_encoded("a", gzip.compress(DATA[:100_000]))
    assert read_ranges(store, SPANS[:8], concurrency=8) == parts()[:8]
    assert not small_replies


@on("http")
def test_the_disk_cache_is_used(store, tmp_path):
    store.put(a=DATA)
    assert read_ranges(store, cache=tmp_path) == parts()
    store.server.requests.clear()
    assert read_ranges(store, cache=tmp_path) == parts()
    assert [request.method for request in store.server.requests] == ["HEAD"]


@on("http", "minio-obstore")
def test_faults_at_random(store, small_replies):
    store.put(a=DATA)
    made = store.server.fail_at_random(0.15)
    assert read_ranges(store, SPANS * 3, concurrency=16, timeout=1, hedge=True) == parts() * 3
    assert len(made) > 10
    assert any(small_replies)


@on("http")
@pytest.mark.parametrize(
    ("fault", "settings"),
    [(503, {}), (CUT, {}), (RESET, {}), (STALL_IN_BODY, {"hedge": 1.0, "timeout": 600})],
)
def test_a_passing_fault_does_not_turn_it_off(store, small_replies, fault, settings):
    store.put(a=DATA)
    store.server.fault = at_late(fault)
    assert read_ranges(store, **settings) == parts()
    assert small_replies[-30:] == parts()[-30:]


@on("http")
def test_a_stalled_read_is_left_to_the_full_client(store):
    store.put(a=DATA)
    store.server.fault = at_late(STALL)
    assert read_ranges(store, timeout=0.5) == parts()


@on("http", "moto-obstore")
def test_each_of_many_reads_has_its_own_count_of_tries(store):
    store.put(a=DATA)
    store.server.fault = lambda request: 500 if len(store.server.requests) > 1 else None
    errors = read_ranges(store, SPANS[:16], concurrency=16, retries=2)
    assert all("after 3 tries: HTTP 500" in str(error) for error in errors)
    assert len(store.server.requests) == 1 + 16 * 3


@on("http", "moto-obstore")
def test_ranges_and_whole_objects_do_not_affect_each_other(store, small_replies, monkeypatch):
    store.put(big=DATA, small=b"small")
    whole, get = [], SmallObjectClient.get
    monkeypatch.setattr(SmallObjectClient, "get", lambda *call: whole.append(1) or get(*call))

    async def read(_):
        def stream(name):
            file = ap.File(f"{store.root}/{name}", storage=store.storage(hedge=False))
            return Stream(current_pass.get(), running_stats(), file)

        for _ in range(20):
            await (first := stream("big")).first_bytes(1)
            assert await stream("small").read_all() == b"small"
        assert len(whole) == 20 - 16
        await stream("big").read_all()
        later = stream("big")
        later.info, later.size, later.version = first.info, first.size, first.version
        return await later.read_range(5, 9)

    with ap.source([0]).map(read).loader(host="here") as loader:
        assert list(loader) == small_replies == [DATA[5:9]]
