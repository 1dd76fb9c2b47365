"""Listing and reading, on every kind of store."""

import asyncio
import gzip
import io
import time
import traceback
import uuid
import zipfile

import boto3
import fsspec
import numpy as np
import pytest
from helpers import check_pipeline, collect, keys, plain, record, shard_bytes, tar_bytes
from PIL import Image
from servers import RESET

import asyncpipe as ap


class Store:
    def __init__(self, root, write, storage=None):
        self.root, self.storage, self._write = root, storage, write

    def put(self, **objects):
        for name, data in objects.items():
            self._write(name, data)

    def files(self, pattern):
        return ap.files(f"{self.root}/{pattern}", storage=self.storage)

    def names(self, pattern):
        return [file.url.rpartition("/data/")[2] for file in self.files(pattern)]


@pytest.fixture(params=["local", "http", "s3", "memory"])
def store(request, tmp_path):
    unique = uuid.uuid4().hex
    if request.param == "http":
        server = request.getfixturevalue("server")
        yield Store(f"{server.url}/data", lambda name, data: server.put(f"data/{name}", data))
    elif request.param == "s3":
        endpoint = request.getfixturevalue("moto")
        s3 = boto3.client("s3", endpoint_url=endpoint)
        s3.create_bucket(Bucket=unique)
        yield Store(
            f"s3://{unique}/data",
            lambda name, data: s3.put_object(Bucket=unique, Key=f"data/{name}", Body=data),
            ap.Storage({"endpoint_url": endpoint}),
        )
        s3.close()
    else:
        root = f"{tmp_path}/data" if request.param == "local" else f"memory://{unique}/data"

        def write(name, data):
            with fsspec.open(f"{root}/{name}", "wb") as file:
                file.write(data)

        yield Store(root, write)


def test_folders_globs_and_braces(store):
    store.put(**dict.fromkeys(["b.tar", "a.tar", "c.txt", "sub/d.tar", "09.x", "10.x"], b"123"))
    assert store.names("*.tar") == ["a.tar", "b.tar"]
    assert store.names("**/*.tar") == ["a.tar", "b.tar", "sub/d.tar"]
    assert store.names("*") == ["09.x", "10.x", "a.tar", "b.tar", "c.txt"]
    assert store.names("") == [*store.names("*"), "sub/d.tar"]
    assert store.names("{09..10}.x") == ["09.x", "10.x"]
    assert store.names("{b,a}.tar") == ["b.tar", "a.tar"]
    assert store.names("c.txt") == ["c.txt"]
    if not store.root.startswith("http"):
        assert store.names("sub") == ["sub/d.tar"]
        assert {file.size for file in store.files("*")} == {3}


def test_no_match_and_a_missing_object_are_errors_that_quote_them(store):
    store.put(**{"0.tar": shard_bytes(0, 1)})
    with pytest.raises(ap.StorageError, match=r"No files match '.*/data/\*\.zip'"):
        list(store.files("*.zip"))
    for read in (ap.Pipeline.read_bytes, ap.Pipeline.read_tar):
        with pytest.raises(ap.StorageError, match=r"Could not read .*/data/1.tar") as caught:
            list(read(store.files("{0..1}.tar")))
        assert (caught.value.stage, caught.value.origin.index) == (read.__name__, 1)


def test_read_bytes(store):
    objects = {"empty": b"", "large": bytes(range(256)) * 9000, "with space é": b"\x1f\x8b\x08"}
    store.put(**objects)
    pipe = store.files("{empty,large,with space é}").read_bytes()
    assert list(pipe) == asyncio.run(pipe.to_list()) == list(objects.values())
    assert sorted(pipe.shuffle()) == sorted(objects.values())


def test_shards_stream_and_resume(store):
    store.put(**{f"{n}.tar": shard_bytes(n, 3) for n in range(3)})
    samples = check_pipeline(
        lambda on: store.files("{0..2}.tar").shuffle().read_tar(), executors=["inline"]
    )
    assert sorted(keys(samples)) == [f"{s}-{n}" for s in range(3) for n in range(3)]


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
    assert check_pipeline(lambda on: on.map(pipe, dict)) == [{"file": b"A", "n": n} for n in (0, 2)]


def test_a_reader_given_something_else_says_what_it_takes():
    for pipe in (ap.source([3]).read_bytes(), ap.source([3]).read_tar()):
        with pytest.raises(ap.StageError, match="paths or URLs, not int"):
            list(pipe)


def test_a_list_keeps_its_order_and_odd_names_are_found(tmp_path, monkeypatch):
    for name in ("b", "a[1]", "c"):
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)
    pipe = ap.files(["c", tmp_path / "a[1]", f"file://{tmp_path}/b"]).read_bytes()
    monkeypatch.chdir("/")
    assert list(pipe) == [b"c", b"a[1]", b"b"]


def test_a_glob_below_a_folder_with_brackets_in_its_name(tmp_path, monkeypatch):
    (folder := tmp_path / "run[1]").mkdir()
    (folder / "a.tar").touch()
    monkeypatch.chdir(folder)
    assert list(ap.files("*.tar")) == [ap.File(f"{folder}/a.tar")]


def test_a_chained_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("0.tar", shard_bytes(0, 2))
    assert keys(ap.files(f"zip://*.tar::{tmp_path}/all.zip").read_tar()) == ["0-0", "0-1"]


def test_a_loader_lists_once(tmp_path):
    (tmp_path / "a").touch()
    loader = ap.files(tmp_path).loader()
    first = list(loader)
    (tmp_path / "b").touch()
    assert list(loader) == first == [ap.File(f"{tmp_path}/a")]


def test_a_brace_range_makes_no_request(server):
    assert len(list(ap.files(server.url + "/{0000..0999}.tar"))) == 1000
    assert server.requests == []


def test_connections_are_kept_between_epochs(server):
    pipe = ap.files(server.put("a", b"A")).read_bytes()

    async def three_epochs():
        async with pipe.loader() as loader:
            return [item for _ in range(3) async for item in loader]

    with pipe.loader() as loader:
        assert [item for _ in range(3) for item in loader] == asyncio.run(three_epochs())
    assert (len(server.requests), server.connections) == (6, 2)


def test_a_server_that_ignores_ranges_still_resumes_exactly(server):
    server.honours_ranges = False
    pipe = ap.files(server.put("0.tar", shard_bytes(0, 4, 300_000))).read_tar()
    assert len(check_pipeline(lambda on: pipe, executors=["inline"])) == 4


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_shard_goes_on_from_where_its_connection_dropped(server, compress):
    pipe = ap.files(server.put("0.tar", compress(shard_bytes(0, 40, 50_000)))).read_tar()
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
        with pytest.raises(ap.StorageError, match=r"0\.tar"):
            list(read(ap.files(url)))


def test_a_shard_replaced_between_two_connections_is_never_blended(server):
    pipe = ap.files(server.put("0.tar", shard_bytes(0, 40, 200_000))).read_tar()
    server.cut_after["/0.tar"] = 1_000_000
    samples = iter(pipe.loader(memory=1))
    got = [next(samples)]
    server.put("0.tar", shard_bytes(1, 40, 200_000))
    with pytest.raises(ap.StorageError, match="replaced while it was being read"):
        got.extend(samples)
    assert keys(got) == [f"0-{n}" for n in range(len(got))]


def test_a_shard_stored_with_a_content_encoding_resumes(server):
    server.headers["Content-Encoding"] = "gzip"
    files = ap.files(server.put("0.tar", gzip.compress(shard_bytes(0, 4))))
    assert len(check_pipeline(lambda on: files.read_tar(), executors=["inline"])) == 4
    assert list(files.read_bytes()) == [shard_bytes(0, 4)]


@pytest.mark.parametrize("fault", [503, RESET])
def test_an_index_page_that_fails_is_not_an_empty_folder(server, fault):
    for name in ("data/a", "data/sub/b"):
        server.put(name, b"")
    server.statuses["/data/sub"] = server.statuses["/data/sub/"] = fault
    with pytest.raises(ap.StorageError, match="Could not list"):
        list(ap.files(f"{server.url}/data/"))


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
