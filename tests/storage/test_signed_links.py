"""A link that expires once its read has begun is read to the end, as by one plain request."""

import asyncio
import io
import tempfile
import threading
import zipfile
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_files import arrow_bytes
from helpers import eventually, noise, settle, shard_bytes
from servers import CUT

import asyncpipe as ap
from asyncpipe.storage.reading import signed_links

MB = 1 << 20
SIGNED = "?X-Amz-Signature=dummy"


def is_part(request):
    return not request.headers.get("Range", "-").endswith("-")


def expire_after(server, count, status=403):
    """Each link serves so many requests. Returns the list of those refused."""
    refused, served, lock = [], [], threading.Lock()

    def fault(request):
        with lock:
            if served.count(request.path) < count:
                return served.append(request.path)
            refused.append(request)
            return status

    server.fault = fault
    return refused


def parquet(rows):
    file = io.BytesIO()
    table = pa.table({"data": [noise(30_000, n) for n in range(rows)]})
    pq.write_table(table, file, row_group_size=2)
    return file.getvalue()


def zipped(count):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for n in range(count):
            archive.writestr(str(n), noise(MB // 2, n))
    return file.getvalue()


@pytest.mark.parametrize(
    ("way", "status"),
    [
        ("bytes", 403),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("tar", 400), ("download", 410), ("cache", 403)]
        ),
    ],
)
def test_parts_give_way_to_the_first_request(server, way, status, tmp_path):
    url = server.put("0.tar", data := shard_bytes(0, 36, MB)) + SIGNED
    refused = expire_after(server, 4, status)
    server.bytes_per_second = 40 * MB  # So that the parts overtake the first request.
    files = ap.files(url, storage=ap.Storage(cache=tmp_path if way == "cache" else None))
    if way == "tar":
        assert b"".join(sample["bin"] for sample in files.read_tar()) == noise(36 * MB)
    else:
        assert list((files.download(tmp_path) if way == "download" else files).read_bytes()) == [
            data
        ]
    assert refused or way == "tar"  # Its reader may be the slower side, and ask for no parts.


@pytest.mark.slow
def test_a_consumer_that_pauses_has_a_young_request_to_finish_on(server, monkeypatch):
    monkeypatch.setattr(signed_links, "RENEW_SECONDS", 0.05)
    url = server.put("0.tar", shard_bytes(0, 60, MB)) + SIGNED
    server.bytes_per_second = 10 * MB

    def renewals():
        return [r for r in server.requests[1:] if not is_part(r)]

    with ap.files(url).read_tar().loader(memory=48 * MB) as loader:
        samples, got = iter(loader), []
        while not renewals():
            got.append(next(samples)["bin"])
        eventually(lambda: len(renewals()) > 3)
        refused = expire_after(server, 0)
        eventually(lambda: refused)
        server.bytes_per_second = None
        got += [sample["bin"] for sample in samples]
    assert b"".join(got) == noise(60 * MB)
    assert len(refused) <= 16


@pytest.mark.slow
def test_a_read_that_waits_for_memory_keeps_its_request(server):
    contents = [b"small"] * 8 + [noise(5 * MB, n) for n in range(4)]
    urls = [server.put(str(n), data) + SIGNED for n, data in enumerate(contents)]
    expire_after(server, 1)

    async def read_late():
        async with ap.source(urls).read_bytes(concurrency=4).loader(memory=4 * MB) as loader:
            items = aiter(loader)
            got = [await anext(items)]
            await settle(lambda: server.sent)
            return got + [item async for item in items]

    assert asyncio.run(read_late()) == contents


@pytest.mark.parametrize(("served", "cached"), [(1, False), (5, False), (5, True)])
def test_formats_that_are_read_by_ranges(server, served, cached, tmp_path):
    storage = ap.Storage(cache=tmp_path if cached else None, hedge=False)
    table, archive = server.put("a", parquet(20)) + SIGNED, server.put("b.zip", zipped(24)) + SIGNED
    refused = expire_after(server, served)
    rows = ap.files(table, storage=storage).read_parquet()
    assert [row["data"] for row in rows] == [noise(30_000, n) for n in range(20)]
    members = ap.files(archive, storage=storage).read_archive()
    assert [member.data for member in members] == [noise(MB // 2, n) for n in range(24)]
    assert {request.path[:2] for request in refused} >= {"/a"}


@pytest.mark.parametrize("kind", ["stream", "file"])
@pytest.mark.parametrize("served", [1, 3])
def test_arrow_is_read_on_when_its_link_expires(server, kind, served):
    blobs = [noise(100_000, n) for n in range(40)]
    url = server.put("a", arrow_bytes(pa.table({"data": blobs}), kind, 4)) + SIGNED
    read = ap.files(url, storage=ap.Storage(hedge=False)).read_arrow
    expire_after(server, served)
    assert [row["data"] for row in read()] == blobs


def queries(seconds):
    """As each store signs a link that has so long to live."""
    now = datetime.now(UTC)
    end = now + timedelta(seconds=seconds)
    return [
        f"?X-Amz-Date={now:%Y%m%dT%H%M%SZ}&X-Amz-Expires={seconds}&X-Amz-Signature=dummy",
        f"?x-goog-date={now:%Y%m%dT%H%M%SZ}&x-goog-expires={seconds}&x-goog-signature=dummy",
        f"?se={end:%Y-%m-%dT%H%%3A%M%%3A%SZ}&sig=dummy",
        f"?se=2999-01-01&ske={end:%Y-%m-%dT%H:%M:%SZ}&sig=dummy",
        f"?Expires={int(end.timestamp())}&Signature=dummy",
    ]


def test_a_link_with_time_to_spare_costs_what_a_plain_url_does(server):
    url, costs = server.put("a", parquet(8)), set()
    for query in ["", "?download=true", *queries(3600)]:
        server.requests.clear()
        rows = ap.files(url + query, storage=ap.Storage(hedge=False)).read_parquet()
        assert len(list(rows)) == 8
        costs.add(
            tuple(sorted(r.headers["Range"] or "" for r in server.requests if r.method == "GET"))
        )
    assert len(costs) == 1


def test_a_link_near_its_end_or_with_an_unclear_one_is_held_open(server):
    url = server.put("a", data := noise(5000))
    expire_after(server, 1)
    for query in [*queries(30), f"?Expires={10**13}", "?Expires=soon", "?auth_key=dummy"]:
        assert ap.run(ap.read(url + query, -9)) == data[-9:]


@pytest.mark.slow
def test_a_request_is_opened_when_the_links_end_draws_near(server):
    url = server.put("a", parquet(60)) + queries(63)[0]
    with ap.files(url).read_parquet().loader(memory=MB) as loader:
        rows = iter(loader)
        got = [next(rows)]
        eventually(lambda: any("Range" not in request.headers for request in server.requests))
        eventually(lambda: server.sent > 60 * 30_000)
        refused = expire_after(server, 0)
        got += rows
    assert [row["data"] for row in got] == [noise(30_000, n) for n in range(60)]
    assert refused


def test_a_link_that_is_withdrawn_early_is_an_error(server):
    url = server.put("a", parquet(20)) + queries(3600)[0]
    expire_after(server, 3)
    with pytest.raises(ap.StorageError, match="expired during the read"):
        list(ap.files(url).read_parquet())


@pytest.mark.slow
@pytest.mark.parametrize("signed", [False, True])
def test_parts_renew_no_request_for_a_link_that_lasts(server, monkeypatch, signed):
    monkeypatch.setattr(signed_links, "RENEW_SECONDS", 0.01)
    url = server.put("a", data := noise(24 * MB)) + queries(3600)[0] * signed
    server.bytes_per_second = 10 * MB
    assert ap.run(ap.read(url, storage=ap.Storage(hedge=False))) == data
    assert [is_part(request) for request in server.requests].count(False) == 1


@pytest.mark.slow
def test_a_read_that_waits_for_memory_makes_way_for_the_one_before_it(server):
    contents = [b"small"] * 8 + [noise(16 * MB, n) for n in range(2)]
    urls = [server.put(str(n), data) + SIGNED for n, data in enumerate(contents)]
    busy, look_up = [], server.finish_request

    def finish_request(*connection):
        look_up(*connection)
        if threading.current_thread() in busy:
            busy.remove(threading.current_thread())

    def the_last_goes_first(request):
        if request.path.startswith("/9"):
            return busy.append(threading.current_thread())
        if request.path.startswith("/8"):
            eventually(lambda: any(r.path.startswith("/9") for r in server.requests))
            return 503 if busy else None
        return None

    server.fault, server.finish_request = the_last_goes_first, finish_request
    storage = ap.Storage(retries=6, ranges=1, hedge=False)
    pipe = ap.source(urls).read_bytes(concurrency=4, storage=storage)
    with pipe.loader(memory=4 * MB) as loader:
        assert list(loader) == contents


@pytest.mark.slow
def test_a_server_that_takes_one_request_at_a_time(server):
    url = server.put("a", data := noise(16 * MB)) + SIGNED
    server.fault = lambda request: 503 if server.requests[1:] and server.sent < len(data) else None
    assert ap.run(ap.read(url, -9)) == data[-9:]


def test_a_slice_from_the_end(server):
    url = server.put("a", noise(MB)) + SIGNED
    expire_after(server, 1)
    assert ap.run(ap.read(url, -9)) == noise(MB)[-9:]


@pytest.mark.slow
def test_nothing_is_copied_or_left_open_while_links_are_good(server, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: pytest.fail("It was copied."))
    urls = [server.put(str(n), parquet(4)) + SIGNED for n in range(3)] * 10

    async def read():
        async with ap.source(urls).read_parquet().loader() as loader:
            return [len(asyncio.all_tasks()) async for _ in loader]

    tasks = asyncio.run(read())
    assert len(tasks) == 120
    assert max(tasks) < min(tasks) + 25
    assert sum("Range" not in request.headers for request in server.requests) >= 30


@pytest.mark.slow
def test_a_wide_mix_keeps_as_many_open_as_it_has_room_for(server):
    text = b"".join(b"%999d\n" % n for n in range(200))
    urls = [server.put(str(n), text) + SIGNED for n in range(40)]
    inputs = [
        ap.files(url if n < 6 else url.removesuffix(SIGNED)).read_lines()
        for n, url in enumerate(urls)
    ]
    seen = set()
    server.fault = lambda r: 403 if r.path in seen and "?" in r.path else seen.add(r.path)
    assert len(list(ap.mix(inputs).loader(memory=64 * MB))) == 40 * 200
    assert len(server.requests) > 2 * 34  # The others were read in pieces.


@pytest.mark.parametrize("status", [400, 403, 410])
@pytest.mark.parametrize("query", [SIGNED, ""])
def test_the_error_says_that_the_link_expired(server, status, query):
    url = server.put("a", noise(MB)) + query
    server.fail_next(CUT, status)
    with pytest.raises(ap.StorageError, match=r"expired during the read.*Sign it for longer"):
        ap.run(ap.read(url))
    server.fail_next(status)
    with pytest.raises(ap.StorageError) as caught:
        ap.run(ap.read(url))
    assert ("The link has expired" in str(caught.value)) == bool(query)


def test_with_no_room_for_a_copy_the_error_is_the_links(server, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    expire_after(server, 3)
    with pytest.raises(ap.StorageError, match="expired during the read"):
        list(ap.files(server.put("a", parquet(20)) + SIGNED).read_parquet())
