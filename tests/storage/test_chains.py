"""The members of `zip://` and `tar://` chains cost in proportion to their number."""

import gzip
import os
import tarfile
import tempfile
import zipfile
from collections import Counter

import psutil
import pytest
from fsspec.archive import AbstractArchiveFileSystem
from helpers import check_strictly, keys, noise, shard_bytes, tar_bytes
from sample_files import zip_bytes
from stores import on

import asyncpipe as ap

PACK = {
    "a.zip": zip_bytes,
    "a.tar": tar_bytes,
    "a.tar.gz": lambda members: gzip.compress(tar_bytes(members), 1),
}
each_archive = pytest.mark.parametrize("name", PACK)


def members(count, size=100, seed=0):
    return [(f"{n % 20:02}/{n:04}.bin", noise(size, seed + n)) for n in range(count)]


def chain(name, folder, pattern="**/*.bin"):
    return f"{name.split('.')[1]}://{pattern}::{folder}/{name}"


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that go through a whole archive."""
    counts = Counter()

    def count(kind, name):
        def counted(*args, real=getattr(kind, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return real(*args, **kwargs)

        monkeypatch.setattr(kind, name, counted)

    count(zipfile.ZipFile, "_RealGetContents")
    count(tarfile.TarFile, "__init__")
    count(tarfile.TarFile, "_getmember")
    count(gzip._GzipReader, "_rewind")
    count(AbstractArchiveFileSystem, "ls")
    return counts


@each_archive
@pytest.mark.parametrize("read", [ap.Pipeline.read_bytes, ap.Pipeline.read_lines])
def test_an_archive_is_gone_through_once(tmp_path, name, read, calls):
    lines = [(member, data.hex().encode()) for member, data in members(100)]
    (tmp_path / name).write_bytes(PACK[name](lines))
    calls.clear()
    found = list(read(ap.files(chain(name, tmp_path)).shuffle()))
    assert sorted(map(os.fsencode, found)) == sorted(data for _, data in lines)
    assert calls.total() <= (3 if name.endswith("gz") else 1), calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "name"),
    [("http", "a.zip"), ("azure", "a.zip"), ("minio-s3fs", "a.tar"), ("gcs", "a.tar.gz")],
    indirect=["store"],
)
def test_a_remote_archive_is_not_fetched_for_each_member(store, name):
    packed = sorted(members(30, 300_000))
    store.put(**{name: (data := PACK[name](packed))})
    storage = ap.Storage({store.root.partition(":")[0]: store.options})
    pipe = ap.files(chain(name, store.root), storage=storage).read_bytes(concurrency=1)
    assert list(pipe) == [data for _, data in packed]
    assert store.server.sent < 2.5 * len(data)  # A tar is read for its index first.
    assert (
        sum("Range" in r.headers or "x-ms-range" in r.headers for r in store.server.requests) < 25
    )


def test_a_cache_in_the_chain_spares_the_store(server, tmp_path):
    url = server.put("a.zip", zip_bytes(members(40)))
    storage = ap.Storage({"simplecache": {"cache_storage": str(tmp_path)}})
    assert len(list(ap.files(f"zip://**::simplecache::{url}", storage=storage).read_bytes())) == 40
    assert len(server.requests) < 5


@on("local", "http")
@each_archive
def test_an_archive_that_is_replaced_between_epochs_is_read_anew(store, name):
    store.put(**{name: PACK[name](members(3))})
    with ap.files(chain(name, store.root)).read_bytes().loader() as loader:
        assert list(loader) == [data for _, data in members(3)]
        store.put(**{name: PACK[name](members(3, 9000, seed=7))})
        assert list(loader) == [data for _, data in members(3, 9000, seed=7)]


@each_archive
def test_shards_in_an_archive_take_turns_and_resume(tmp_path, name):
    shards = [(f"{n}.bin", shard_bytes(n, 2, 20_000)) for n in range(3)]
    (tmp_path / name).write_bytes(PACK[name](shards))
    pipe = ap.files(chain(name, tmp_path)).read_tar(interleave=3)
    samples = check_strictly(lambda on: pipe, executors=["inline"])
    assert keys(samples) == [f"{shard}-{n}" for n in range(2) for shard in range(3)]


def test_an_archive_in_an_archive_and_one_given_as_an_option(tmp_path):
    (tmp_path / "a.zip").write_bytes(inner := zip_bytes(members(3)))
    (tmp_path / "a.tar").write_bytes(tar_bytes([("b.zip", inner)]))
    expected = [data for _, data in members(3)]
    assert list(ap.files(f"zip://**::tar://b.zip::{tmp_path}/a.tar").read_bytes()) == expected
    storage = ap.Storage({"fo": str(tmp_path / "a.zip")})
    assert list(ap.files("zip://**", storage=storage).read_bytes()) == expected


@each_archive
def test_a_missing_member_is_skipped_without_reading_the_index_again(tmp_path, name, calls):
    (tmp_path / name).write_bytes(PACK[name]([("a", b"A")]))
    calls.clear()
    urls = [chain(name, tmp_path, member) for member in "aba"]
    assert list(ap.source(urls).read_bytes(on_error="skip")) == [b"A"] * 2
    assert calls["_RealGetContents"] + calls["__init__"] == 1


def test_only_so_many_archives_stay_open_and_none_after_the_loader(tmp_path):
    def still_open():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    for n in range(80):
        (tmp_path / f"{n}.tar").write_bytes(tar_bytes([("a", b"A")]))
    with ap.source([f"tar://a::{tmp_path}/{n}.tar" for n in range(80)]).read_bytes().loader() as it:
        assert list(it) == [b"A"] * 80
        assert still_open() <= 64
    assert still_open() == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a full device")
def test_no_room_to_inflate_a_tar_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "a.tar.gz").write_bytes(PACK["a.tar.gz"](members(2)))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(ap.StorageError, match="Set TMPDIR"):
        list(ap.files(chain("a.tar.gz", tmp_path)).read_bytes())
