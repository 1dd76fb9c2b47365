"""A store that fails loses nothing, and one that stays down says so."""

import asyncio
import gzip
import threading
import time
from email.utils import formatdate

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import check_strictly, keys, noise, shard_bytes
from servers import CUT, FAULTS, RESET, STALL, STALL_IN_BODY
from stores import HTTP_AND_S3, REMOTE, on, slow_but

import asyncpipe as ap


@on(*HTTP_AND_S3, quick=["http", "minio-obstore"])
def test_with_one_request_in_five_failing_every_sample_arrives_once_and_in_order(store):
    shards = {f"{n:02}.tar": shard_bytes(n, 8, 20_000) for n in range(40)}
    shards["40.tar"] = shard_bytes(40, 8, 4_000_000)
    store.put(**shards)
    made = store.server.fail_at_random(0.2)
    files = store.files("*.tar", timeout=0.5)

    samples = list(files.read_tar())
    assert keys(samples) == [f"{shard}-{n}" for shard in range(41) for n in range(8)]
    assert samples[-1]["bin"] in shards["40.tar"]
    assert list(files.read_bytes()) == list(shards.values())
    assert set(made) == set(FAULTS)


@on("gcs", "azure")
@pytest.mark.parametrize("fault", slow_but(FAULTS, [503]))
def test_other_clouds_outlast_each_fault(store, fault):
    store.put(a=noise(100_000))
    store.server.fail_next(fault)
    assert store.read("a", timeout=0.5) == noise(100_000)


@on(*HTTP_AND_S3, quick=["http"])
@pytest.mark.parametrize("fault", [503, RESET, STALL])
def test_a_store_that_stays_down_gives_the_url_and_the_tries(store, fault):
    store.server.fault = lambda request: fault
    loader = ap.source([f"{store.root}/a"]).read_tar(storage=store.storage(retries=2, timeout=0.5))
    with pytest.raises(ap.StorageError, match=f"read {store.root}/a after 3 tries: "):
        list(loader)
    # aiohttp itself sends a request again when its connection is reset.
    assert len(store.server.requests) == 3 or fault == RESET


@pytest.mark.slow
def test_nothing_listening_is_an_error_and_a_long_outage_is_logged(server, caplog):
    url = server.put("a", b"A")
    server.fail_next(*[503] * 6)
    assert list(ap.files(url).read_bytes()) == [b"A"]
    assert f"Still trying. Could not read {url} in 6 tries: HTTP 503" in caplog.text
    server.__exit__()
    with pytest.raises(ap.StorageError, match=r"after 1 try: .*Cannot connect"):
        ap.run(ap.read(url, storage=ap.Storage(retries=0)))


@on(*REMOTE, quick=["http", "minio-obstore", "minio-s3fs"])
@pytest.mark.parametrize("status", [403, 404])
def test_missing_and_forbidden_objects_fail_at_once(store, status):
    store.server.fault = lambda request: status
    loader = store.files("{a,a}").take(1).read_bytes().loader()
    with pytest.raises(ap.StorageError, match=r"Could not read \S+/a: "):
        list(loader)
    assert loader.stats()["read_bytes"].retries == 0
    assert len(store.server.requests) == 1 or store.kind in ("gcs", "azure")


@on(*HTTP_AND_S3, quick=["http", "minio-s3fs"])
@pytest.mark.parametrize("fault", [CUT, STALL_IN_BODY])
def test_a_broken_body_goes_on_from_its_offset(store, fault):
    store.put(a=(data := noise(4_000_000)))
    store.server.fail_next(fault)
    assert store.read("a", timeout=0.5) == data
    start = int(store.server.requests[-1].headers["Range"].removeprefix("bytes=").rstrip("-"))
    assert 0 < start <= len(data) // 2


@on(*HTTP_AND_S3, quick=["http"])
def test_retry_after_is_waited_for(store):
    store.put(a=b"A")
    store.server.fail_next((429, {"Retry-After": 1}), (503, {"Retry-After": 2}))
    assert store.read("a") == b"A"
    first, second, third = (request.time for request in store.server.requests)
    assert second - first >= 1
    assert third - second >= 2


@pytest.mark.parametrize("value", ["soon", "-5", "inf", "Fri, 31 Dec 1999 23:59:59 GMT"])
def test_a_senseless_retry_after_is_no_obstacle(server, value):
    server.fail_next((503, {"Retry-After": value}))
    assert ap.run(ap.read(server.put("a", b"A"))) == b"A"


def test_retry_after_may_be_a_date(server):
    due = int(time.time()) + 2
    server.fail_next((503, {"Retry-After": formatdate(due, usegmt=True)}))
    assert ap.run(ap.read(server.put("a", b"A"))) == b"A"
    assert time.time() >= due


def test_a_slow_body_is_not_a_stalled_one(server):
    server.bytes_per_second = 1_000_000
    storage = ap.Storage(timeout=1, retries=0)
    assert ap.run(ap.read(server.put("a", bytes(1_500_000)), storage=storage)) == bytes(1_500_000)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_progress_renews_the_tries(server, compress):
    url = server.put("0.tar", compress(shard_bytes(0, 40, 50_000)))
    pipe = ap.files(url, storage=ap.Storage(retries=2)).read_tar()
    expected = list(pipe)
    server.cut_after["/0.tar"] = 300_001
    loader = pipe.loader()
    assert list(loader) == expected
    assert loader.stats()["read_tar"].retries >= 6


def test_a_body_that_never_gets_further_is_an_error(server):
    url = server.put("0.tar", shard_bytes(0, 40))
    server.cut_after["/0.tar"] = 20_000
    server.honours_ranges = False
    for read in (ap.Pipeline.read_bytes, ap.Pipeline.read_tar):
        with pytest.raises(ap.StorageError, match=r"0\.tar after 3 tries"):
            list(read(ap.files(url, storage=ap.Storage(retries=2))))


def test_a_server_that_ignores_ranges_still_resumes_exactly(server):
    server.honours_ranges = False
    pipe = ap.files(server.put("0.tar", shard_bytes(0, 4, 300_000))).read_tar()
    assert len(check_strictly(lambda on: pipe, executors=["inline"])) == 4


def test_a_chain_that_calls_a_fault_not_found_is_tried_again(server):
    url = server.put("0.tar", shard_bytes(0, 2))
    server.fail_next(503, 503)
    assert keys(ap.source([f"simplecache::{url}"]).read_tar()) == ["0-0", "0-1"]


def test_a_blocking_filesystem_that_fails_and_hangs():
    released = threading.Event()

    class Hanging(MemoryFileSystem):
        calls = 0

        def cat_file(self, path, **span):
            Hanging.calls += 1
            if Hanging.calls == 1:
                raise ConnectionResetError
            return b"A" if Hanging.calls > 2 else released.wait()

    fsspec.register_implementation("hanging", Hanging, clobber=True)
    try:
        pipe = ap.source(["hanging://a"]).read_bytes(storage=ap.Storage(timeout=0.5))
        assert next(iter(pipe.loader())) == b"A"
    finally:
        released.set()


@on(*HTTP_AND_S3, quick=["http", "minio-obstore"])
@pytest.mark.parametrize("fault", [STALL, STALL_IN_BODY])
def test_a_hedge_rescues_a_request_that_would_never_end(store, fault):
    store.put(a=b"A", slow=b"S")
    faults = [fault]
    store.server.fault = lambda request: faults.pop() if "slow" in request.path and faults else None
    urls = [f"{store.root}/{name}" for name in ["slow"] + ["a"] * 99]
    storage = store.storage(timeout=1000, retries=0)
    assert list(ap.source(urls).read_bytes(concurrency=16, storage=storage)) == [b"S"] + [b"A"] * 99


def test_a_hedge_that_would_never_end_is_rescued_too(server):
    faults = [STALL, STALL]
    server.fault = lambda request: faults.pop() if "slow" in request.path and faults else None
    urls = [server.put("slow", b"S")] + [server.put("a", b"A")] * 199
    # With a learned delay, a busy machine's slow answers could use up the budget for hedges first.
    storage = ap.Storage(timeout=1000, retries=0, hedge=1.0)
    assert next(iter(ap.source(urls).read_bytes(concurrency=32, storage=storage))) == b"S"
    assert sum("slow" in request.path for request in server.requests) == 3


@pytest.mark.parametrize(("hedge", "extra"), [(0.001, range(1, 21)), (False, [0])])
def test_hedges_add_at_most_one_request_in_twenty(server, hedge, extra):
    server.fault = lambda request: time.sleep(0.05)
    pipe = ap.source([server.put("a", b"A")] * 400)
    assert len(list(pipe.read_bytes(concurrency=32, storage=ap.Storage(hedge=hedge)))) == 400
    assert len(server.requests) - 400 in extra


def test_a_caller_that_holds_the_loop_causes_no_retries(server):
    server.fault = lambda request: time.sleep(0.2)
    storage = ap.Storage(timeout=1, retries=0)

    async def hold_it():
        reading = asyncio.create_task(ap.read(server.put("a", b"A"), storage=storage))
        while not server.requests:
            await asyncio.sleep(0.001)
        time.sleep(1.5)
        return await reading

    assert asyncio.run(hold_it()) == b"A"
