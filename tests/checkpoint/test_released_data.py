"""Caches and shards that release 0.1.0 wrote."""

import shutil

import fsspec
import pytest
from helpers import ROOT, plain
from released_data import SAMPLES, marked, pipelines, put_files

import asyncpipe as ap


@pytest.fixture
def kept(tmp_path):
    put_files()
    folder = shutil.copytree(ROOT / "tests/fixtures/kept-0.1.0", tmp_path / "kept")
    before = {path: path.read_bytes() for path in folder.glob("*versioned/*")}
    yield folder
    assert {path: path.read_bytes() for path in before} == before


def makers(pipe):
    return {mark for mark, _ in pipe}


def remove_files():
    fsspec.filesystem("memory").rm("/released", recursive=True)


@pytest.mark.parametrize("name", pipelines())
def test_an_entry_with_a_version_opens(kept, name):
    pipe = pipelines()[name]
    expected = plain([("released", item) for item in pipe])
    for _ in range(2):
        with marked(pipe, "now").cache(kept / "versioned", version=1).loader() as loader:
            assert plain(list(loader)) == expected
            assert loader.stats()["cache"].skipped == (name == "skips")


def test_after_its_first_use_it_goes_stale_like_any_other(kept):
    def cached(mark):
        return marked(pipelines()["files"], mark).cache(kept / "versioned", version=1)

    assert makers(cached("now")) == {"released"}
    assert makers(cached("edited")) == {"edited"}
    assert makers(cached("now")) == {"released"}
    put_files(second=b"4\n")
    assert list(cached("now")) == [("now", 1), ("now", 2), ("now", 4)]


@pytest.mark.parametrize(
    ("name", "data", "maker"), [("_SUCCESS", b"", "released"), (".a.jsonl", b"1\n", "now")]
)
def test_an_entry_that_may_hold_a_hidden_files_samples_is_made_again(kept, name, data, maker):
    pipe = marked(pipelines()["bytes"], "now").cache(kept / "versioned", version=1)
    fsspec.filesystem("memory").pipe(path := f"/released/rows/{name}", data)
    try:
        assert list(pipe) == [(maker, b"1\n2\n"), (maker, b"3\n")]
    finally:
        fsspec.filesystem("memory").rm(path)


@pytest.mark.parametrize("name", ["files", "list"])
def test_an_entry_without_a_version_is_made_again(kept, name, caplog):
    assert makers(marked(pipelines()[name], "now").cache(kept / "unversioned")) == {"now"}
    assert "superseded 1 entry" in caplog.text


@pytest.mark.parametrize(("folder", "version"), [("unversioned", None), ("versioned", 1)])
def test_an_entry_is_given_if_its_source_is_gone(kept, folder, version):
    remove_files()
    with pytest.warns(RuntimeWarning, match="may be out of date"):
        items = list(marked(pipelines()["files"], "now").cache(kept / folder, version=version))
    assert items == [("released", n) for n in (1, 2, 3)]


def test_a_newer_entry_comes_first_when_the_source_is_gone(kept):
    pipe = marked(pipelines()["files"], "now").cache(kept / "unversioned")
    list(pipe)
    remove_files()
    with pytest.warns(RuntimeWarning, match="may be out of date"):
        assert makers(pipe) == {"now"}


def test_an_entry_is_given_if_a_function_cannot_read_its_source(kept):
    pipe = pipelines()["list"].map(lambda item: (kept / "gone").read_bytes())
    with pytest.warns(RuntimeWarning, match="may be out of date.*FileNotFoundError"):
        assert makers(pipe.cache(kept / "unversioned")) == {"released"}


def test_shards_open_and_can_be_overwritten(kept):
    samples = ap.files(kept / "shards/*.tar.gz").read_tar().decode(executor="inline")
    assert [{key: sample[key] for key in SAMPLES[0]} for sample in samples] == SAMPLES
    rows = ap.files(kept / "shards/*.jsonl").read_jsonl()
    assert list(rows) == SAMPLES
    ap.run(ap.source([1]).write_jsonl(kept / "shards/%02d.jsonl", overwrite=True))
    assert list(rows) == [1]
