"""Folders, globs and lists, on every kind of store."""

import os
import re
import zipfile
from urllib.parse import parse_qs

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import run_script
from servers import CUT, RESET, STALL
from stores import ALL, HTTP_AND_S3, S3, on

import asyncpipe as ap


def on_each(*kinds):
    """s3fs makes the listings of every kind of S3, so the quick run needs only one of them."""
    others = set(S3) - {"moto-obstore"}
    return on(*(pytest.param(k, marks=pytest.mark.slow) if k in others else k for k in kinds))


@on_each(*ALL)
def test_folders_globs_and_braces(store):
    names = ["b.tar", "a.tar", "c.txt", "sub/d.tar", "sub/deep/e.tar", "sub.x/f", "09.x", "10.x"]
    store.put(**dict.fromkeys(names, b"123"))
    expected = {
        "*.tar": ["a.tar", "b.tar"],
        "**/*.tar": ["a.tar", "b.tar", "sub/d.tar", "sub/deep/e.tar"],
        "*": ["09.x", "10.x", "a.tar", "b.tar", "c.txt"],
        "": sorted(names),
        "s*/*": ["sub.x/f", "sub/d.tar"],
        "s*/": ["sub.x/f", "sub/d.tar", "sub/deep/e.tar"],
        "su*/**/": ["sub.x/f", "sub/d.tar", "sub/deep/e.tar"],
        "*/deep/*": ["sub/deep/e.tar"],
        "su*/**/e.*": ["sub/deep/e.tar"],
        "*.x": ["09.x", "10.x"],
        "{09..10}.x": ["09.x", "10.x"],
        "{b,a}.tar": ["b.tar", "a.tar"],
        "c.txt": ["c.txt"],
    }
    if store.kind != "http":
        expected |= {"sub": ["sub/d.tar", "sub/deep/e.tar"], "[ac].t??": ["a.tar", "c.txt"]}
        assert {file.size for p in ("*", "c.txt") for file in store.files(p)} == {3}
    assert {pattern: store.names(pattern) for pattern in expected} == expected


@on_each(*ALL)
@pytest.mark.parametrize("pattern", ["*.zip", "none/*", "none/"])
def test_no_match_is_an_error_that_quotes_the_pattern(store, pattern):
    store.put(a=b"")
    with pytest.raises(ap.StorageError, match=f"No files match '.*/data/{re.escape(pattern)}'"):
        list(store.files(pattern))


@on_each("local", "memory", "gcs", "azure", *S3)
def test_odd_names_are_listed_and_read(store):
    names = sorted(["a b+c.x", "é%20.x", "run[1].x", "a&b=c.x"])
    store.put(**{name: name.encode() for name in names})
    assert [data.decode() for data in store.files("*.x").read_bytes()] == store.names("") == names
    assert list(store.files("run[1].x").read_bytes()) == [b"run[1].x"]


@on("moto-obstore", "moto-s3fs")
def test_folder_markers_are_not_files(store):
    store.put(**{"": b"", "sub/": b"", "sub/a": b"A"})
    assert store.names("") == store.names("*/*") == ["sub/a"]


@pytest.mark.slow
@on("minio-obstore", "azure")
def test_a_long_listing_comes_in_pages(store):
    names = [f"{n:04}" for n in range(1050 if store.kind != "azure" else 520)]
    store.put(**dict.fromkeys(names, b""))
    assert store.names("*") == names
    assert len(store.server.requests) == 2


def test_gcs_pages_are_followed(server):
    """The emulator gives everything at once."""
    first = b'{"items": [{"name": "a", "size": "1"}], "nextPageToken": "more"}'
    second = b'{"items": [{"name": "b", "size": "2"}]}'
    server.fault = lambda request: (200, {}, second if "pageToken=more" in request.path else first)
    storage = ap.Storage({"endpoint_url": server.url, "token": "anon", "project": "dummy"})
    found = [(file.url, file.size) for file in ap.files("gs://bucket/*", storage=storage)]
    assert found == [("gs://bucket/a", 1), ("gs://bucket/b", 2)]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_million_paths_cost_tens_of_megabytes(server, tmp_path):
    def page(request):
        number = int(parse_qs(request.path.partition("?")[2]).get("continuation-token", [0])[0])
        folder = f"imagenet/train/n{number:08}/n{number:08}"
        entries = (f"<Key>{folder}_{n:05}.JPEG</Key><Size>9</Size>" for n in range(1000))
        xml = "".join(f"<Contents>{entry}</Contents>" for entry in entries)
        xml += f"<IsTruncated>{str(number < 999).lower()}</IsTruncated>"
        xml += f"<NextContinuationToken>{number + 1}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{xml}</ListBucketResult>".encode()

    server.fault = page
    source = f"""
        import resource
        storage = ap.Storage({{"endpoint_url": "{server.url}"}})
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        ap.run(ap.read("s3://bucket/imports-the-clients", storage=storage))
        before = peak()
        count = len(ap.files("s3://bucket/imagenet/train/", storage=storage).loader())
        print(count, peak() - before)
    """
    count, megabytes = map(int, run_script(tmp_path, source).split())
    assert count == 1_000_000
    assert megabytes < 90


@on_each(*HTTP_AND_S3)
def test_a_listing_outlasts_faults_on_any_page(store):
    store.put(**{"a": b"", "sub/b": b""})
    store.server.fail_next(503, RESET, None, CUT, STALL)
    loader = store.files("*/*", timeout=0.5).loader()
    assert [file.url for file in loader] == [f"{store.root}/sub/b"]
    assert loader.stats()["files"].retries >= 3


@on_each(*S3)
def test_a_size_look_up_outlasts_faults(store):
    store.put(a=b"123")
    store.server.fail_next(None, 503, RESET, STALL)
    assert [file.size for file in store.files("a", timeout=0.5)] == [3]


@on_each(*HTTP_AND_S3)
@pytest.mark.parametrize("fault", [503, RESET])
def test_a_folder_that_fails_is_never_taken_for_an_empty_one(store, fault):
    store.put(**{"one/a": b"", "two/b": b""})
    store.server.fault = lambda request: fault if "two" in request.path else None
    with pytest.raises(ap.StorageError, match=r"Could not list .*\*/\* after 2 tries"):
        store.names("*/*", retries=1)


def test_a_linked_folder_that_is_missing_is_an_error(server):
    for name in ("data/a", "data/sub/b"):
        server.put(name, b"")
    server.statuses["/data/sub/"] = 404
    with pytest.raises(ap.StorageError, match=r"Could not list .* 404"):
        list(ap.files(f"{server.url}/data/"))


def test_a_filesystem_that_fails_in_a_subfolder_is_tried_again():
    class Flaky(MemoryFileSystem):
        failures = iter([OSError("the link is down")])

        def ls(self, path, **options):
            if path.endswith("sub") and (error := next(self.failures, None)):
                raise error
            return super().ls(path, **options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky://"))

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky().pipe({"/flaky/a": b"A", "/flaky/sub/b": b"B"})
    assert list(ap.files("flaky://flaky/").read_bytes()) == [b"A", b"B"]


def test_listed_urls_keep_the_host_that_the_pattern_names():
    class Hosted(MemoryFileSystem):
        def __init__(self, host):
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("hosted://box"))

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": path.split("/")[2]}

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    Hosted("box").pipe("/hosted/sub/a", b"A")
    assert list(ap.files("hosted://box/hosted/**")) == [ap.File("hosted://box/hosted/sub/a")]


def test_a_glob_inside_a_chain(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("a.txt", "sub/b.txt", "sub/c.bin"):
            archive.writestr(name, name)
    files = ap.files(f"zip://**/*.txt::{tmp_path}/all.zip")
    assert list(files.read_bytes()) == [b"a.txt", b"sub/b.txt"]


def test_a_glob_at_the_root_of_a_wrapper(tmp_path):
    (tmp_path / "a.tar").write_bytes(b"A")
    options = {"path": str(tmp_path), "fs": fsspec.filesystem("file")}
    assert list(ap.files(f"dir://*.tar::file://{tmp_path}").read_bytes()) == [b"A"]
    assert list(ap.files("dir://*.tar", storage=ap.Storage(options)).read_bytes()) == [b"A"]


def test_a_local_glob_passes_over_hidden_names_and_circles(tmp_path):
    for name in ("a", ".b", ".git/c", "sub/d"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/up").symlink_to("..")
    assert [file.url for file in ap.files(tmp_path / "**")] == [
        f"{tmp_path}/a",
        f"{tmp_path}/sub/d",
    ]
    assert list(ap.files(tmp_path / ".*")) == [ap.File(f"{tmp_path}/.b")]


def test_a_local_glob_reports_a_folder_that_it_cannot_read(tmp_path, monkeypatch):
    for name in ("open", "shut"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").touch()

    def scandir(path, real=os.scandir):  # Root may read any folder, whatever its mode.
        if str(path).endswith("shut"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(ap.StorageError, match=r"Permission denied.*shut"):
        list(ap.files(tmp_path / "*/*"))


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


def test_a_loader_lists_once(tmp_path):
    (tmp_path / "a").touch()
    loader = ap.files(tmp_path).loader()
    first = list(loader)
    (tmp_path / "b").touch()
    assert list(loader) == first == [ap.File(f"{tmp_path}/a")]


def test_a_brace_range_makes_no_request(server):
    assert len(list(ap.files(server.url + "/{0000..0999}.tar"))) == 1000
    assert server.requests == []
