"""Where indexes are kept, when they are built, and by whom."""

import json
import os
import shutil
import struct
import subprocess
import sys
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from helpers import eventually, noise, script, shard_bytes, tar_bytes
from indexing import FORMATS, contents, framed, kept, parquet_bytes, served, stream_of
from sample_files import zip_bytes
from servers import Server
from stores import on, writable

import asyncpipe as ap
from asyncpipe.cli import main
from asyncpipe.ops.records import folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def scans(server):
    """How often each file's start was read, which only a scan does here."""
    return Counter(r.path for r in server.requests if r.headers.get("Range") == "bytes=0-16383")


@pytest.mark.parametrize("format", FORMATS)
def test_only_a_changed_file_is_indexed_again(tmp_path, cache, format):
    stream = stream_of(tmp_path, format)
    data = kept(tmp_path / "data")
    with stream.index().loader() as loader:
        assert list(loader) == list(stream)
        first = kept(cache)
        assert (len(first), kept(tmp_path / "data")) == (3, data)
        assert list(stream.index()) == list(stream)
        assert kept(cache) == first
        name, longer = contents(format, [8]).popitem()
        (tmp_path / "data" / name).write_bytes(longer)
        with pytest.raises(ap.StorageError, match=r"17 records.*now finds 18.*a new loader"):
            list(loader)
    assert list(stream.index()) == list(stream)
    assert len(kept(cache).items() - first.items()) == 1


def test_a_loader_keeps_to_the_records_that_it_began_with(server):
    """Or a rank that misses a file would shuffle other positions than the rest."""
    stream = served(server, "jsonl", [3, 3], on_error=id)
    with stream.index().loader() as loader:
        records = list(loader)
        server.headers["ETag"] = '"uploaded again"'
        assert list(loader) == records
        server.statuses["/1.jsonl"] = 404
        with pytest.raises(ap.StorageError, match="has changed or is gone"):
            list(loader)


def test_a_state_from_before_a_fault_is_checked_too(file_of):
    with file_of(b"1\n2\n3\nbad\n").read_jsonl().index().loader() as loader:
        next(iter(loader))
        state, rest = loader.state_dict(), []
        loader.load_state_dict(state)
        with pytest.raises(ap.FormatError, match="Line 4"):
            rest.extend(iter(loader))
    assert rest == [2, 3]
    with file_of(b"7\n8\n9\n").read_jsonl().index().loader() as loader:
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError):
            list(loader)


def test_indexes_beside_the_data_are_not_taken_for_data(tmp_path):
    stream = stream_of(tmp_path, "jsonl")
    assert list(stream.index(tmp_path / "data")) == list(stream.index(tmp_path / "data"))
    assert (len(kept(tmp_path / "data")), len(list(stream))) == (6, 17)


def test_other_options_and_functions_have_indexes_of_their_own(file_of):
    files = file_of(b"a;b\n1;2\n3;4\n")
    for options in ({}, {"columns": ["b"]}, {"names": ["x", "y"]}, {"delimiter": ","}):
        assert list(files.read_csv(**options).index()) == list(files.read_csv(**options))

    def every(step):
        async def read(stream, position):
            for at in range(position or 0, await stream.size(), step):
                yield await stream.read(at, at + step), at + step

        return files.read_records(read).index()

    assert [len(every(step).loader()) for step in (4, 6, 4)] == [3, 2, 3]


def test_a_function_that_cannot_be_fingerprinted_keeps_no_index(file_of, cache):
    held = (n for n in range(9))

    async def read(stream, position):
        async for pair in framed(stream, held and position):
            yield pair

    with pytest.warns(RuntimeWarning, match="anew for each loader"):
        assert len(list(file_of(contents("records", [3])["0.rec"]).read_records(read).index())) == 3
    assert not kept(cache)


def test_a_store_without_versions_is_indexed_by_each_loader(server, cache):
    server.headers["ETag"] = None
    for data in (b"a\nbc\n", b"ab\nc\n"):
        with ap.files(server.put("a", data)).read_lines().index().loader() as loader:
            with pytest.warns(RuntimeWarning, match="no ETag or date"):
                assert list(loader) == data.decode().split()
            assert list(loader) == data.decode().split()
    assert (kept(cache), scans(server)) == ({}, {"/a": 2})


def test_a_folder_that_cannot_be_written(tmp_path, cache):
    stream = stream_of(tmp_path, "tar")
    cache.write_text("not a folder")
    with pytest.warns(RuntimeWarning, match="can't be kept in"):
        assert list(stream.index()) == list(stream)
    with pytest.raises(ap.StorageError, match=r"Give index\(\) another dir"):
        list(stream.index(cache))


def test_the_stored_form(file_of, cache):
    """Later releases must open this, or build another under another version."""
    list(file_of(b"1\nbad\n\n22\n").read_jsonl(on_error=id).index())
    (path,) = kept(cache)
    data = path.read_bytes()
    size, crc, magic = struct.unpack("<QI8s", data[-20:])
    assert (path.parent.name, magic) == ("asyncpipe-index-1", b"APINDEX1")
    entries = [(0, 0, 2, zlib.crc32(b"1\n")), (7, 0, 3, zlib.crc32(b"22\n"))]
    assert list(struct.iter_unpack("<IHIIx", data[: -20 - size])) == entries
    assert sum(data[:15]) % 256 == sum(data[15:30]) % 256 == 255
    assert zlib.crc32(footer := data[-20 - size : -20]) == crc
    assert (json.loads(footer)["count"], json.loads(footer)["bad"][0][0]) == (2, 1)


@pytest.mark.parametrize("format", FORMATS)
def test_at_most_16_bytes_a_record(tmp_path, cache, format):
    assert len(stream_of(tmp_path, format, [1000]).index().loader()) == 1000
    assert sum(path.stat().st_size for path in kept(cache)) <= 16_000


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_index_gives_no_wrong_record(tmp_path, cache, format):
    stream = stream_of(tmp_path, format, [5])
    records = list(stream.index())
    (path,) = kept(cache)
    whole = path.read_bytes()
    for at in (*range(15, 30), len(whole) - 30, len(whole) - 19, len(whole) - 1):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            found = list(stream.index())
        except ap.StorageError as error:
            assert "has been discarded" in str(error)  # noqa: PT017
            found = list(stream.index())
        assert found == records
    for cut in (whole[:-1], whole[15:], b""):
        path.write_bytes(cut)
        assert list(stream.index()) == records


def test_a_change_that_keeps_the_size_and_date_is_noticed(file_of, tmp_path):
    pipe = file_of(b"a\nbc\n").read_lines().index()
    list(pipe)
    before = os.stat(tmp_path / "file")
    (tmp_path / "file").write_bytes(b"ab\nc\n")
    os.utime(tmp_path / "file", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ap.StorageError, match="does not fit its index"):
        list(pipe)
    assert list(pipe) == ["ab", "c"]


@on("local", "http", "moto-obstore")
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_file_that_is_replaced_within_an_epoch(store, on_error):
    store.put(**{"a.tar": shard_bytes(0, 300, 3000)})
    pipe = store.files("a.tar").read_tar(on_error=on_error).index().shuffle()
    with pipe.loader(memory=100_000) as loader:
        next(items := iter(loader))
        store.put(**{"a.tar": shard_bytes(1, 300, 3000)})
        with pytest.raises(ap.StorageError, match="was replaced"):
            list(items)


def test_a_state_fits_a_copy_and_no_other_data(tmp_path):
    stream = stream_of(tmp_path, "tar")
    with stream.index().shuffle().loader() as loader:
        next(items := iter(loader))
        state, rest = loader.state_dict(), list(items)
    os.utime(tmp_path / "data/0.tar", (1, 1))
    with stream.index(tmp_path / "elsewhere").shuffle().loader() as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest
        (tmp_path / "data/0.tar").write_bytes(shard_bytes(5, 7))
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match="17 records in 3 files"):
            list(loader)


@on("memory", "moto-obstore", "minio-s3fs", "gcs", "azure", quick=["memory", "moto-obstore"])
def test_indexes_on_a_store_serve_other_machines(store, server, cache):
    stream = served(server, "jsonl", [900, 900])
    pipe = stream.index(f"{store.root}/indexes", storage=writable(store))
    records = list(pipe)
    shutil.rmtree(cache)
    assert list(pipe) == records == list(stream)
    assert set(scans(server).values()) == {1}
    assert len(store.names("indexes/asyncpipe-index-1/*")) == 2


def test_the_datas_headers_go_to_no_other_host(server):
    files = ap.files(server.put("a", b"1\n"), storage=ap.Storage({"headers": {"X-Key": "secret"}}))
    with Server() as other, pytest.raises(ap.StorageError, match="Could not keep an index"):
        list(files.read_lines().index(other.url))
    assert other.requests
    assert not any("X-Key" in request.headers for request in other.requests)


@pytest.mark.parametrize("place", ["local", "store"])
def test_ranks_share_the_work(server, tmp_path, monkeypatch, place):
    stream, begun = served(server, "jsonl", [900] * 6), threading.Barrier(6, timeout=60)
    if place == "store":  # As on several machines, where no lock is shared.
        monkeypatch.setattr("asyncpipe.storage.drafts.try_lock", lambda descriptor: True)
    pipe = stream.index(tmp_path / "i" if place == "local" else f"memory://{tmp_path.name}")

    def hold(request):
        """Each rank's two files are under way before any ends, and the first file ends last."""
        if request.headers.get("Range") == "bytes=0-16383":
            begun.wait()
            time.sleep(0.3 * (request.path == "/0.jsonl"))

    def share(rank):
        with pipe.shuffle().loader(rank=rank, world_size=3) as loader:
            return [row["id"] for row in iter(loader)]

    server.fault = hold
    with ThreadPoolExecutor(3) as ranks:
        shares = list(ranks.map(share, range(3)))
    assert (len({id for each in shares for id in each}), *map(len, shares)) == (5400, *[1800] * 3)
    assert set(scans(server).values()) == {1}


def test_the_claim_of_a_dead_process_runs_out(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(folder, "_ABANDONED_SECONDS", 0.2)
    stream, fs = stream_of(tmp_path, "tar", [3]), fsspec.filesystem("memory")
    records = list(pipe := stream.index(f"memory://{tmp_path.name}"))
    (path,) = fs.find(tmp_path.name)
    fs.mv(path, f"{path}.claim")
    assert (list(pipe), fs.find(tmp_path.name)) == (records, [path])


def test_a_killed_build_keeps_the_files_that_it_finished(server, tmp_path, cache):
    stream, release = served(server, "jsonl", [9000] * 3), threading.Event()

    def hold(request):
        if request.path == "/1.jsonl" and "Range" not in request.headers:
            release.wait(60)

    server.fault = hold
    command = [sys.executable, "-m", "asyncpipe", "index", f"{server.url}/{{0..2}}.jsonl"]
    with subprocess.Popen(command) as build:
        eventually(lambda: len(list(cache.glob("*/*/" + "?" * 32))) == 2)
        build.kill()
    release.set()
    assert list(stream.index()) == list(stream)
    assert scans(server) == {"/0.jsonl": 1, "/1.jsonl": 2, "/2.jsonl": 1}
    assert len([path for path in kept(cache) if path.suffix != ".lock"]) == 3


@pytest.mark.parametrize("format", ["tar", "zip", "parquet"])
def test_a_build_leaves_the_payloads(server, format):
    members = [
        (f"{n}.{f}", noise(size, n)) for n in range(200) for f, size in [("a", 99_000), ("b", 9)]
    ]
    write = {"tar": tar_bytes, "zip": zip_bytes}.get(format)
    data = write(members) if write else parquet_bytes([{"a": m[1]} for m in members], 50)
    pipe = FORMATS[format][2](ap.files(server.put(f"a.{format}", data))).index()
    assert len(pipe.loader()) == (200 if format == "tar" else 400)
    assert server.sent < 0.15 * len(data)


def test_a_bar_is_shown_while_building(tmp_path, capsys):
    pipe = stream_of(tmp_path, "jsonl").index(progress=True)
    list(pipe)
    assert "Indexing for read_jsonl: 100%" in capsys.readouterr().err
    list(pipe)
    assert not capsys.readouterr().err


def test_the_command_builds_what_a_pipeline_uses(tmp_path, capsys):
    streams = [stream_of(tmp_path, f) for f in ("tar", "zip", "jsonl", "lines", "csv", "parquet")]
    (tmp_path / "data/README").write_text("about")
    assert main(["index", str(tmp_path / "data"), "--dir", str(tmp_path / "i")]) == 0
    out = capsys.readouterr().out
    assert "Indexed 17 records in 3 files for read_tar()." in out
    assert "Left out 1 file of no known format" in out
    built = kept(tmp_path / "i")
    for format in ("tar", "zip", "jsonl", "lines", "csv", "parquet"):
        extension, _, read = FORMATS[format]
        list(read(ap.files(tmp_path / f"data/*.{extension}")).index(tmp_path / "i"))
    assert (len(built), kept(tmp_path / "i")) == (3 * len(streams), built)


def test_the_commands_options_and_errors(tmp_path, cache, capsys):
    (tmp_path / "a").write_bytes(shard_bytes(0, 4)[:5000])
    assert main(["index", str(tmp_path / "a")]) == 1
    assert "Add --format" in capsys.readouterr().err
    command = ["index", str(tmp_path / "a"), "--format", "tar", "--fields", "cls"]
    assert main([*command, "--match", "*"]) == 1
    assert "--match is for archive files" in capsys.readouterr().err
    assert main(command) == 1
    assert "cut short" in capsys.readouterr().err
    assert main([*command, "--skip"]) == 0
    built = kept(cache)
    list(ap.files(tmp_path / "a").read_tar(fields=["cls"], on_error=id).index())
    assert (len(built), kept(cache)) == (1, built)


def test_many_files_need_few_descriptors(tmp_path):
    for n in range(600):
        (tmp_path / f"{n}.txt").write_text(f"{n}\n" * 3)
    source = f"""
        import resource, asyncpipe as ap
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        pipe = ap.files({str(tmp_path / "*.txt")!r}).read_lines().index().shuffle()
        assert sorted(map(int, pipe)) == sorted([*range(600)] * 3)
    """
    subprocess.run(script(tmp_path, source), check=True)
