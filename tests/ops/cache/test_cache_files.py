"""A cache follows the files that it was made from, and opens without them."""

import os
import shutil

import pytest
from servers import RESET
from stores import on

import asyncpipe as ap

SLOW_STORES = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("minio-s3fs", "azure")]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def rewrite(path, text):
    """With the same size, and a date that differs however coarse the clock is."""
    date = path.stat().st_mtime_ns
    path.write_text(text)
    os.utime(path, ns=(date, date + 10**9))


@on("local", "memory", "http", "moto-obstore", "gcs", *SLOW_STORES)
def test_a_new_or_changed_file_is_noticed_on_every_store(store, cache):
    store.put(a=b"1\n", b=b"2\n")
    pipe = store.files("*").read_jsonl().cache(cache)
    with pipe.loader() as loader:
        assert list(loader) == list(loader) == [1, 2]
        store.put(b=b"3\n")
        assert list(loader) == [1, 3]
    store.put(c=b"4\n")
    assert list(pipe) == [1, 3, 4]
    if store.server is not None:
        store.server.requests.clear()
    assert list(pipe) == [1, 3, 4]
    assert len(os.listdir(cache)) == 3
    if store.server is not None:  # Versions come with a listing, or by a HEAD.
        methods = [request.method for request in store.server.requests]
        assert methods == (["GET", *["HEAD"] * 3] if store.kind == "http" else ["GET", "GET"])


def read(path):
    with open(path) as file:
        return file.read().encode()


@pytest.mark.parametrize(
    "build",
    [
        lambda path: ap.source([path]).read_bytes(),
        lambda path: ap.source([str(path)]).map(read),
        lambda path: ap.source([ap.File(str(path))]).map(lambda file: read(file.url)),
        lambda path: ap.source(lambda: [read(path)]),
        lambda path: ap.source([path.parent]).map(lambda top: top / "a").read_bytes(),
        lambda path: (
            ap.source([path.parent])
            .map(lambda top: {"x": top / "a"})
            .read_bytes(field="x")
            .map(lambda row: row["x"])
        ),
        lambda path: (
            ap.source([path.parent])
            .map(lambda top: top / "a")
            .read_bytes()
            .cache(path.parent / "inner")
        ),
        lambda path: ap.files(path).download(path.parent / "copies").read_bytes(),
        lambda path: ap.concat(ap.source([]), ap.files(path).read_bytes()),
    ],
)
def test_a_file_is_followed_however_it_is_named(tmp_path, cache, build):
    (path := tmp_path / "a").write_text("1")
    assert list(build(path)) == list(build(path).cache(cache)) == [b"1"]
    assert list(build(path).cache(cache)) == [b"1"]
    rewrite(path, "2")
    assert list(build(path).cache(cache)) == [b"2"]
    assert len(os.listdir(cache)) == 2


class InFolder:
    def __init__(self, root, names):
        self.root, self.names = root, names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return read(self.root / self.names[index])


def test_files_that_code_finds_by_a_folder_or_a_glob_are_followed(tmp_path, cache):
    (root := tmp_path / "data").mkdir()
    (root / "a.txt").write_text("1")
    dataset = ap.source(InFolder(root, ["a.txt"]), executor="inline").cache(cache)
    globbed = ap.source(lambda: sorted(root.glob("*.txt"))).map(read).cache(cache)
    assert list(dataset) == list(globbed) == [b"1"]
    rewrite(root / "a.txt", "2")
    assert list(dataset) == list(globbed) == [b"2"]
    (root / "b.txt").write_text("3")
    assert (list(dataset), list(globbed)) == ([b"2"], [b"2", b"3"])
    assert len(os.listdir(cache)) == 5


@pytest.mark.parametrize(
    "build",
    [
        lambda top: ap.source(lambda: [read(top / name) for name in sorted(os.listdir(top))]),
        lambda top: ap.source(lambda: sorted(map(read, top.iterdir()))),
        lambda top: ap.source(lambda: sorted(map(read, top.glob("*")))),
        lambda top: ap.source(lambda: map(read, top.parent.rglob("*.txt"))),
        lambda top: ap.source([0]).map(lambda n: read(f"{top}/{n}.txt")),
        lambda top: ap.files(top / "*.jpg").map(lambda file: read(file.url[:-4] + ".txt")),
        lambda top: ap.source([top / "0.jpg"]).map(lambda path: read(path.with_suffix(".txt"))),
    ],
)
def test_files_whose_paths_a_function_works_out_are_followed(tmp_path, cache, build):
    (top := tmp_path / "data").mkdir()
    for name in ("0.jpg", "0.txt"):
        (top / name).write_text("1")
    for text in "23":
        rewrite(top / "0.txt", text)
        assert list(build(top).cache(cache)) == list(build(top).cache(cache)) == list(build(top))
    assert len(os.listdir(cache)) == 2


def test_a_file_that_a_function_looks_for_counts_once_it_is_there(tmp_path, cache):
    path = tmp_path / "overrides.json"
    pipe = ap.source([b"0"]).map(lambda x: read(path) if path.exists() else x).cache(cache)
    assert list(pipe) == list(pipe) == [b"0"]
    path.write_text("1")
    assert list(pipe) == list(pipe) == [b"1"]
    assert len(os.listdir(cache)) == 2


def test_a_joins_table_and_an_image_folder_are_followed(tmp_path, cache):
    (tmp_path / "images/cat").mkdir(parents=True)
    (image := tmp_path / "images/cat/a.jpg").write_text("1")
    (table := tmp_path / "table.jsonl").write_text("[0, 1]\n")

    def run():
        images = ap.image_folder(tmp_path / "images").read_bytes(field="image")
        pipe = images.join(ap.files(tmp_path / "*.jsonl").read_jsonl(), key="label", into="x")
        return [(row["image"], row["x"]) for row in pipe.cache(cache)]

    assert run() == [(b"1", 1)]
    rewrite(image, "2")
    assert run() == [(b"2", 1)]
    rewrite(table, "[0, 2]\n")
    assert run() == [(b"2", 2)]


def test_links_are_followed_and_their_signatures_are_not_stored(server, cache):
    def run(signature):
        urls = [server.put("list", f"{server.url}/a\n".encode()) + f"?sig={signature}"]
        return list(ap.files(urls).read_lines().read_bytes().cache(cache))

    server.put("a", b"1")
    assert run("hush-1") == run("hush-2") == [b"1"]
    assert len(os.listdir(cache)) == 1
    server.put("a", b"2")
    assert run("hush-3") == [b"2"]


@pytest.mark.parametrize("pattern", ["data/*", "data/{a,b}"])
@pytest.mark.parametrize("fault", [503, 403, RESET])
def test_a_warm_cache_opens_without_its_store(server, cache, pattern, fault):
    def build(fn=bytes):
        files = ap.files(f"{server.url}/{pattern}", storage=ap.Storage(retries=0))
        return files.read_bytes().map(fn).cache(cache)

    for data in (b"old", b"new"):
        server.put("data/a", data), server.put("data/b", b"b")
        assert list(build()) == [data, b"b"]
    server.fault = lambda request: fault
    with pytest.warns(RuntimeWarning, match="may be out of date.*Could not"):
        assert list(build().loader()) == [b"new", b"b"]
    with pytest.raises(ap.StorageError):  # Other code's items are never given.
        list(build(len))


def test_a_change_counts_although_another_store_is_down(server, tmp_path, cache):
    (path := tmp_path / "a").write_text("1")
    far = ap.files(server.put("b", b"b"), storage=ap.Storage(retries=0))
    pipe = ap.concat(ap.files(path), far).read_bytes().cache(cache)
    list(pipe)
    server.fault = lambda request: 503
    rewrite(path, "2")
    with pytest.raises(ap.StorageError):
        list(pipe)


def test_a_warm_cache_opens_when_its_folder_of_files_is_gone(tmp_path, cache):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text("1")
    pipe = ap.files(tmp_path / "data/*").read_jsonl().cache(cache)
    list(pipe)
    shutil.rmtree(tmp_path / "data")
    with pytest.warns(RuntimeWarning, match="No files match"):
        assert list(pipe) == [1]


def test_an_object_without_a_version_needs_one(server, cache):
    server.headers["ETag"] = None
    pipe = ap.files(server.put("a", b"1")).read_bytes()
    with pytest.raises(ap.Error, match=r"/a has no ETag or date.* version="):
        list(pipe.cache(cache))
    assert list(pipe.cache(cache, version=1)) == [b"1"]
    server.put("a", b"longer")
    assert list(pipe.cache(cache, version=1)) == [b"longer"]


def test_files_may_be_left_unchecked(server, cache):
    pipe = ap.files(server.put("a", b"1")).read_bytes()
    list(pipe.cache(cache, check_files=False))
    server.put("a", b"2")
    server.requests.clear()
    assert (list(pipe.cache(cache, check_files=False)), server.requests) == ([b"1"], [])
    assert list(pipe.cache(cache)) == [b"2"]
