"""Reading, on every kind of store."""

import asyncio
import gzip
import io
import itertools
import pickle
import ssl
import threading
import time
import traceback
import zipfile
import zlib

import fsspec
import numpy as np
import pytest
import trustme
import zstandard
from fsspec.asyn import AsyncFileSystem
from helpers import (
    check_strictly,
    collect,
    keys,
    noise,
    plain,
    record,
    run_script,
    shard_bytes,
    tar_bytes,
)
from PIL import Image
from servers import Server
from stores import ALL, HTTP_AND_S3, on

import asyncpipe as ap


@on(*ALL, quick=["local", "memory", "http", "minio-obstore"])
def test_a_missing_object_is_an_error_that_quotes_it(store):
    store.put(**{"0.tar": shard_bytes(0, 1)})
    for read in (ap.Pipeline.read_bytes, ap.Pipeline.read_tar):
        with pytest.raises(ap.StorageError, match=r"Could not read .*/data/1.tar: ") as caught:
            list(read(store.files("{0..1}.tar")))
        assert (caught.value.stage, caught.value.origin.index) == (read.__name__, 1)
        assert isinstance(caught.value.__cause__, FileNotFoundError)


def test_read_bytes(store):
    objects = {"empty": b"", "large": bytes(range(256)) * 9000, "with space é": b"\x1f\x8b\x08"}
    store.put(**objects)
    pipe = store.files("{empty,large,with space é}").read_bytes()
    assert list(pipe) == asyncio.run(pipe.to_list()) == list(objects.values())
    assert sorted(pipe.shuffle()) == sorted(objects.values())


@on(
    "local",
    "memory",
    "http",
    "moto-obstore",
    "minio-s3fs",
    "gcs",
    "azure",
    quick=["local", "http", "gcs"],
)
def test_shards_stream_and_resume(store):
    store.put(**{f"{n}.tar": shard_bytes(n, 3) for n in range(3)})
    samples = check_strictly(
        lambda on: store.files("{0..2}.tar").shuffle().read_tar(), executors=["inline"]
    )
    assert sorted(keys(samples)) == [f"{s}-{n}" for s in range(3) for n in range(3)]


@on(*ALL, quick=["local", "http", "minio-obstore"])
@pytest.mark.parametrize("count", [5, 0], ids=["same size", "shorter than the position"])
def test_a_shard_replaced_before_a_resume_is_refused_even_when_skipping(store, count):
    store.put(**{"0.tar": shard_bytes(0, 5, 9000)})
    loader = store.files("0.tar").read_tar(on_error="skip").loader()
    state = record(loader)[2][2]
    time.sleep(0.02)  # A local file's version is its modification time, which moves in ticks.
    store.put(**{"0.tar": shard_bytes(1, count, 9000)})
    loader.load_state_dict(state)
    with pytest.raises(ap.StateError, match="has changed since"):
        list(loader)


@on("local", "http", "moto-obstore", quick=["http"])
def test_images_in_shards_become_training_batches(store):
    def png(shade):
        Image.new("L", (40, 40), shade).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def decode(sample):
        return np.asarray(Image.open(io.BytesIO(sample["png"]))), int(sample["cls"])

    for shard in range(4):
        shades = range(50 * shard, 50 * shard + 50)
        fields = [[(f"{n}.png", png(n)), (f"{n}.cls", b"%d" % n)] for n in shades]
        store.put(**{f"train-{shard:04}.tar": tar_bytes(m for pair in fields for m in pair)})
    samples = store.files("train-{0000..0003}.tar").shuffle().read_tar().shuffle(2000)
    pipe = samples.map(decode, executor="process").batch(64).collate()

    with pipe.to_torch() as dataset:
        batches = list(dataset)
    assert plain(asyncio.run(collect(pipe.loader()))) == plain(batches)
    assert sorted(n for _, labels in batches for n in labels.tolist()) == list(range(200))
    assert all((images == labels[:, None, None]).all() for images, labels in batches)


def test_read_bytes_of_a_field_takes_paths_and_can_skip(tmp_path):
    (tmp_path / "a").write_bytes(b"A")
    rows = [{"file": tmp_path / name, "n": n} for n, name in enumerate("aba")]
    pipe = ap.source(rows).read_bytes(field="file", on_error="skip")
    assert check_strictly(lambda on: on.map(pipe, dict)) == [{"file": b"A", "n": n} for n in (0, 2)]


def test_a_reader_given_something_else_says_what_it_takes():
    for pipe in (ap.source([3]).read_bytes(), ap.source([3]).read_tar()):
        with pytest.raises(ap.StageError, match="paths or URLs, not int"):
            list(pipe)


def test_a_chained_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("0.tar", shard_bytes(0, 2))
    assert keys(ap.files(f"zip://*.tar::{tmp_path}/all.zip").read_tar()) == ["0-0", "0-1"]


def test_connections_are_kept_between_epochs(server):
    pipe = ap.files(server.put("a", b"A")).read_bytes()

    async def three_epochs():
        async with pipe.loader() as loader:
            return [item for _ in range(3) async for item in loader]

    with pipe.loader() as loader:
        assert [item for _ in range(3) for item in loader] == asyncio.run(three_epochs())
    assert (len(server.requests), server.connections) == (6, 2)


def test_a_shard_stored_with_a_content_encoding_resumes(server):
    server.headers["Content-Encoding"] = "gzip"
    files = ap.files(server.put("0.tar", gzip.compress(shard_bytes(0, 4))))
    assert len(check_strictly(lambda on: files.read_tar(), executors=["inline"])) == 4
    assert list(files.read_bytes()) == [shard_bytes(0, 4)]


def test_options_reach_the_server(server):
    storage = ap.Storage({"headers": {"Authorization": "Bearer hush"}})
    assert list(ap.source([server.put("a", b"A")]).read_bytes(storage=storage)) == [b"A"]
    assert server.requests[0][1]["Authorization"] == "Bearer hush"
    assert "hush" not in repr(storage)


def test_a_presigned_url_is_sent_as_it_is_and_never_shown(server):
    url = server.put("0.tar", shard_bytes(0, 3))
    query = "?X-Amz-Signature=hush%2F%7e"
    pipe = ap.files(url + query).read_tar()
    samples, _, states = record(pipe.loader())
    assert server.requests[0][0] == "/0.tar" + query

    signed_again = ap.files(url + "?X-Amz-Signature=other").read_tar().loader()
    signed_again.load_state_dict(states[1])
    assert list(signed_again) == samples[1:]

    server.statuses["/0.tar"] = 403
    with pytest.raises(ap.StorageError, match="HTTP 403") as caught:
        list(pipe)
    shown = samples, states, pipe, list(ap.files(url + query)), caught.value.origin
    assert "hush" not in repr(shown) + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("encoding", "encode"), [("deflate", zlib.compress), ("utf-8", bytes)], ids=["known", "bogus"]
)
def test_read_bytes_undoes_a_content_encoding_after_a_cut(server, encoding, encode):
    server.headers["Content-Encoding"] = encoding
    server.cut_after["/a"] = 60_000
    assert list(ap.files(server.put("a", encode(noise(100_000)))).read_bytes()) == [noise(100_000)]


@pytest.mark.parametrize(("target", "sent"), [("/b?s=a%2Fb%7E%2A",) * 2, ("/b c", "/b%20c")])
def test_a_redirect_is_followed_as_it_was_written(server, target, sent):
    server.fail_next((302, {"Location": target}), (200, {}, b"B"))
    assert ap.run(ap.read(f"{server.url}/a")) == b"B"
    assert server.requests[1].path == sent


def test_https_checks_the_certificate():
    authority = trustme.CA()
    tls, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(trusting)
    with Server(tls=tls) as server:
        url = server.put("a", b"A")
        assert list(ap.files(url, storage=ap.Storage({"ssl": trusting})).read_bytes()) == [b"A"]
        loader = ap.files(url).read_bytes().loader()
        with pytest.raises(ap.StorageError, match="certificate verify failed"):
            list(loader)
        assert loader.stats()["read_bytes"].retries == 0


@on(*ALL, quick=["local", "memory", "http", "minio-obstore", "minio-s3fs"])
def test_read_gives_slices(store):
    data = noise(1000)
    store.put(a=data, empty=b"")
    spans = [(None, None), (0, 1), (10, 20), (990, None), (None, 5), (990, 5000), (7, 7), (9, 3)]
    spans += [(-8, None), (-5000, -990), (5, -5), (1000, None), (2000, 3000)]

    async def slices(name):
        url = f"{store.root}/{name}"
        return [await ap.read(url, *span, storage=store.storage()) for span in spans]

    got, of_nothing = ap.source(["a", "empty"]).map(slices)
    assert got == [data[start:end] for start, end in spans]
    assert set(of_nothing) == {b""}


def test_read_uses_the_loaders_connections_and_counters(server):
    url = server.put("a", b"A")
    server.fail_next(503)

    async def fetch(_):
        return await ap.read(url, storage=ap.Storage({"headers": {"Made": "anew"}}))

    with ap.source(range(5)).map(fetch, concurrency=1).loader() as loader:
        assert list(loader) == list(loader) == [b"A"] * 5
        assert (server.connections, loader.stats()["map(fetch)"].retries) == (1, 1)


def test_read_works_outside_a_pipeline_and_after_one(server, tmp_path):
    url = server.put("a", b"ABC")
    assert asyncio.run(ap.read(ap.File(url), 1)) == b"BC"
    with pytest.raises(ap.StorageError, match=r"^Could not read .*/none: .*No such file"):
        ap.run(ap.read(tmp_path / "none"))

    async def outlive_the_pass():
        over = asyncio.Event()

        async def later():
            await over.wait()
            return await ap.read(url)

        async def start(_):
            return [asyncio.create_task(later())]

        [[task]] = await ap.source([0]).map(start).to_list()
        over.set()
        return await task

    assert asyncio.run(outlive_the_pass()) == b"ABC"


@on(*HTTP_AND_S3, quick=["http", "minio-obstore"])
def test_small_objects_take_one_request_each_with_hundreds_in_flight(store):
    store.put(a=b"A")
    together, arrivals = threading.Barrier(200, timeout=20), itertools.count()
    store.server.fault = lambda request: (next(arrivals) < 200 and together.wait() and None) or None
    urls = [f"{store.root}/a"] * 512
    pipe = ap.source(urls).read_bytes(storage=store.storage(hedge=False, retries=0, timeout=60))
    assert list(pipe) == [b"A"] * 512
    assert len(store.server.requests) == 512
    assert store.server.connections < 400


@on("gcs", "azure", quick=["azure"])
def test_small_objects_in_other_clouds_take_one_request_each(store):
    store.put(a=b"A", b=b"B")
    assert list(store.files("{a,b}").read_bytes()) == [b"A", b"B"]
    assert len(store.server.requests) == 2


@on("moto-obstore", "moto-s3fs", "gcs", "azure", quick=["moto-obstore"])
def test_a_script_that_stops_early_exits_quietly(store, tmp_path):
    store.put(**{"0.tar": shard_bytes(0, 50, 100_000)})
    source = f"""
        import sys
        if {store.kind.endswith("s3fs")}:
            sys.modules["obstore"] = None
        urls = ["{store.root}/0.tar"] * 20
        samples = iter(ap.files(urls, storage=ap.Storage({store.options})).read_tar(interleave=4))
        print(next(samples)["__key__"])
    """
    assert run_script(tmp_path, source) == "0-0\n"


@pytest.mark.slow
@on("moto-s3fs", "gcs", "azure")
def test_no_other_thread_closes_connections_at_exit_even_if_the_loop_is_held(store, tmp_path):
    store.put(**{"0.tar": shard_bytes(0, 2, 10)})
    source = f"""
        import asyncio, sys, threading, time
        import aiohttp

        def close(connector, *args, real=aiohttp.BaseConnector._close, **kwargs):
            if threading.current_thread().name != "asyncpipe":
                print("closed from", threading.current_thread().name)
            return real(connector, *args, **kwargs)

        sys.modules["obstore"] = None
        aiohttp.BaseConnector._close = close
        files = ap.files("{store.root}/0.tar", storage=ap.Storage({store.options}))
        loops = iter(files.read_tar().map(lambda _: asyncio.get_running_loop()))
        held = threading.Event()
        next(loops).call_soon_threadsafe(lambda: (held.set(), time.sleep(60)))
        print(held.wait(30))
    """
    assert run_script(tmp_path, source) == "True\n"


def test_an_async_filesystem_runs_on_the_loop_and_a_blocking_one_does_not():
    class Async(AsyncFileSystem):
        async def _cat_file(self, path, start=None, end=None):
            return threading.current_thread().name.encode()

    class Blocking(fsspec.AbstractFileSystem):
        def cat_file(self, path, start=None, end=None):
            return threading.current_thread().name.encode()

    fsspec.register_implementation("mineasync", Async, clobber=True)
    fsspec.register_implementation("mineblocking", Blocking, clobber=True)
    pipe = ap.source(["mineasync://a", "mineblocking://a"]).read_bytes()
    assert asyncio.run(pipe.to_list()) == [b"MainThread", b"asyncpipe"]


def test_a_chain_over_an_async_filesystem(server, tmp_path):
    url = server.put("0.tar", shard_bytes(0, 2))
    storage = ap.Storage({"simplecache": {"cache_storage": str(tmp_path)}})
    files = ap.files(f"simplecache::{url}", storage=storage)
    assert keys(files.read_tar()) == ["0-0", "0-1"]
    assert list(files.read_bytes()) == [shard_bytes(0, 2)]


def test_an_unknown_scheme_and_a_missing_package_are_named():
    with pytest.raises(ap.StorageError, match="Protocol not known: nonesuch"):
        list(ap.files("nonesuch://a/*"))
    with pytest.raises(ap.StorageError, match="pip install ocifs"):
        list(ap.files("oci://a/*"))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"retries": -1}, ValueError, "retries must be at least 0"),
        ({"timeout": 0}, ValueError, "timeout must be more than 0"),
        ({"hedge": "yes"}, TypeError, "hedge must be a number"),
        ({"cache": True}, TypeError, "cache must be the path of a folder"),
        ({"cache": "s3://bucket"}, ValueError, "on this machine"),
        ({"cache": "c", "cache_bytes": "1G"}, TypeError, "cache_bytes must be an integer"),
        ({"cache_bytes": 1}, ValueError, "give its folder"),
    ],
)
def test_wrong_storage_settings(settings, error, message):
    with pytest.raises(error, match=message):
        ap.Storage(**settings)


def test_a_storage_survives_pickling_and_shows_its_settings():
    storage = ap.Storage({"secret": "hush"}, retries=3)
    assert pickle.loads(pickle.dumps(storage)) == storage != ap.Storage({"secret": "hush"})
    assert repr(storage) == "Storage(options={'secret': '...'}, retries=3)"


def test_a_zstd_content_encoding_must_be_whole(server):
    server.headers["Content-Encoding"] = "zstd"
    frames = zstandard.compress(noise(400_000)) * 2
    assert ap.run(ap.files(server.put("a", frames)).read_bytes().to_list()) == [noise(400_000) * 2]
    with pytest.raises(ap.FormatError, match="cut short"):
        list(ap.files(server.put("b", frames[:-1000])).read_bytes())
