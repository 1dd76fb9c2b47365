import asyncio
import dataclasses
import datetime
import gc
import gzip
import os
import subprocess
from functools import partial

import fsspec
import numpy as np
import pytest
import torch
import webdataset
from fsspec.implementations.memory import MemoryFileSystem
from helpers import eventually, noise, plain, script
from hypothesis import given
from hypothesis import strategies as st
from sample_files import seeded
from stores import on, writable

import asyncpipe as ap

SAMPLES = [{"__key__": f"v1.2/{'é' * 60}{n}", "bin": noise(999, n), "cls": b"1"} for n in range(5)]


def without_urls(samples):
    return [{k: v for k, v in s.items() if k not in ("__url__", "__local_path__")} for s in samples]


def rows_in(folder):
    return list(ap.files(folder).read_jsonl())


@pytest.mark.slow
@on("local", "memory", "moto-obstore", "minio-s3fs", "gcs", "azure")
def test_shards_roll_over_by_count_on_every_store(store):
    storage = writable(store)
    pipe = ap.source(SAMPLES)
    files = ap.run(pipe.write_tar(f"{store.root}/s-%03d.tar", max_count=2, storage=storage))
    assert store.names("") == ["s-000.tar", "s-001.tar", "s-002.tar"]
    assert [file.size for file in files] == [len(data) for data in ap.source(files).read_bytes()]
    assert without_urls(store.files("*").read_tar()) == SAMPLES

    shorter = partial(pipe.skip(2).write_tar, f"{store.root}/s-%03d.tar", max_count=2)
    with pytest.raises(ap.StorageError, match=r"s-000.tar and 2 more .* overwrite=True"):
        ap.run(shorter(storage=storage))
    files = ap.run(shorter(storage=storage, overwrite=True))
    assert store.names("") == ["s-000.tar", "s-001.tar"]
    assert without_urls(ap.source(files).read_tar()) == SAMPLES[2:]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # webdataset leaves its files open.
@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.tar.bz2", "a.tar.xz"])
def test_webdataset_and_gnu_tar_read_ours(tmp_path, name):
    (file,) = ap.run(ap.source(SAMPLES).write_tar(tmp_path / name))
    assert without_urls(webdataset.WebDataset(file.url, shardshuffle=False)) == SAMPLES
    listed = subprocess.run(["tar", "-tf", file.url], capture_output=True, check=True)
    assert (len(listed.stdout.splitlines()), listed.stderr) == (10, b"")
    gc.collect()


def test_any_items_roll_over_by_size_and_read_back(tmp_path_factory):
    @seeded
    @given(st.lists(st.text(max_size=30), max_size=20), st.integers(1, 60))
    def check(texts, most):
        folder = tmp_path_factory.mktemp("out")
        files = ap.run(ap.source(texts).write_jsonl(folder / "{:02d}.jsonl", max_bytes=most))
        shards = [list(ap.source([file]).read_jsonl()) for file in files]
        assert [text for shard in shards for text in shard] == texts
        assert all(f.size <= most or len(s) == 1 for f, s in zip(files, shards, strict=True))
        assert sorted(os.listdir(folder)) == [f"{n:02}.jsonl" for n in range(len(files))]

    check()


def test_a_tar_stays_within_its_size(tmp_path):
    files = ap.run(
        ap.source([{"bin": bytes(1024)}] * 700).write_tar(tmp_path / "%d", max_bytes=99_999)
    )
    assert [file.size for file in files[:-1]] == [1024 + 64 * 1536] * 10
    assert [s["__key__"] for s in ap.source(files).read_tar()] == [f"{n:09}" for n in range(700)]


def test_values_are_encoded_by_extension(tmp_path):
    image = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
    sample = {"__key__": "k", "cls": 3, "txt": "é", "json": {"a": [None]}, "txt.zst": "z"}
    sample |= {"png": image, "npy": image, "npz": {"a": image}}
    extra = {"cls": torch.tensor(3), "wav": (np.zeros(9), 8000), "__url__": "dropped"}
    files = ap.run(ap.source([sample | extra]).write_tar(tmp_path / "a.tar.zst"))
    (back,) = without_urls(ap.source(files).read_tar().decode(executor="inline"))
    assert plain(tuple(back.pop("wav"))) == plain((np.zeros(9, np.float32), 8000))
    assert plain(back) == plain(sample)


def test_members_and_json_of_common_types(tmp_path):
    files = ap.run(ap.source([ap.Member("a/README", b"A", "")]).write_tar(tmp_path / "a.tar"))
    assert list(ap.source(files).read_archive()) == [ap.Member("a/README", b"A", files[0].url)]

    point = dataclasses.make_dataclass("Point", ["x"])(np.float32(0.5))
    items = [point, torch.arange(2), datetime.date(2020, 1, 2), "\ud800\n", 2**70]
    files = ap.run(ap.source(items).write_jsonl(tmp_path / "a.jsonl.gz"))
    assert list(ap.source(files).read_jsonl()) == [{"x": 0.5}, [0, 1], "2020-01-02", *items[3:]]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"__key__": "a.b", "txt": ""}, "hold a dot"),
        ({"__key__": "2", "txt": ""}, "would merge"),
        ({"__key__": "k"}, "needs fields"),
        ({"TXT": "", "txt": ""}, "differ in more than case"),
        ({"label": 1}, "'label' is int"),
        ({"npy": np.array([{}])}, "allow_pickle"),
        (b"bare", "takes dicts"),
    ],
)
def test_a_bad_item_is_named_and_only_whole_shards_are_left(tmp_path, bad, message):
    items = [*({"__key__": n, "txt": ""} for n in range(3)), bad]
    with pytest.raises(ap.StageError, match=f"'write_tar' failed on item 3: .*{message}"):
        ap.run(ap.source(items).write_tar(tmp_path / "%d.tar", max_count=2))
    assert os.listdir(tmp_path) == ["0.tar"]


def test_shards_that_were_complete_before_an_upstream_error_are_kept(tmp_path):
    with pytest.raises(ap.StageError, match="ZeroDivisionError"):
        ap.run(
            ap.source([1] * 5 + [0]).map(lambda n: 1 / n).write_jsonl(tmp_path / "%d", max_count=2)
        )
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_cancelling_leaves_the_older_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("older")

    async def endless():
        while True:
            yield "x" * 9999
            await asyncio.sleep(0)

    async def main():
        writing = asyncio.create_task(ap.source(endless).write_jsonl(tmp_path / "a"))
        while len(os.listdir(tmp_path)) < 2:
            await asyncio.sleep(0.01)
        writing.cancel()
        await asyncio.wait([writing])

    asyncio.run(main())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_a_killed_writer_leaves_no_shard_that_a_glob_takes(tmp_path):
    source = f"""
        import itertools
        numbers = ap.source(itertools.count())
        ap.run(numbers.write_jsonl("{tmp_path}/out/%06d.jsonl", max_count=5000))
    """
    with subprocess.Popen(script(tmp_path, source)) as process:
        eventually((tmp_path / "out/000002.jsonl").exists)
        process.kill()
    numbers = list(ap.files(tmp_path / "out/*").read_jsonl())
    assert numbers == list(range(len(numbers)))
    assert len(numbers) % 5000 == 0


def test_an_upload_that_fails_half_way_is_hidden_and_made_again():
    class Shaky(MemoryFileSystem):
        seen = None

        def put_file(self, local, path, **options):
            if Shaky.seen is None:
                self.pipe_file(path, b"half")
                Shaky.seen = self.exists("/shaky/a")
                raise ConnectionResetError
            super().put_file(local, path, **options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("shaky://"))

    fsspec.register_implementation("shaky", Shaky, clobber=True)
    ap.run(ap.source([1]).write_jsonl("shaky://shaky/a"))
    assert (Shaky.seen, Shaky().cat("/shaky/*")) == (False, {"/shaky/a": b"1\n"})


def test_nothing_to_write_and_shards_from_before(tmp_path):
    assert ap.run(ap.source([]).write_tar(tmp_path / "%d")) == []
    assert list(ap.source(ap.run(ap.source([]).write_tar(tmp_path / "a"))).read_tar()) == []
    ap.run(ap.source([1, 2]).write_jsonl(tmp_path / "%d", max_count=1))
    with pytest.raises(ap.StorageError, match="there from an earlier write"):
        ap.run(ap.source([]).write_jsonl(tmp_path / "%d", max_count=1))
    assert ap.run(ap.source([]).write_jsonl(tmp_path / "%d", overwrite=True)) == []
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("names", ["%d.jsonl", "run[1]/{:03d}", "%02d/part.jsonl", "{rank}%02d"])
def test_an_earlier_write_is_refused_or_replaced(tmp_path, names):
    calls = []
    ap.run(ap.source(range(5)).write_jsonl(tmp_path / names, max_count=1))
    stream = ap.source(lambda: [7, 8]).map(lambda n: calls.append(n) or n)
    with pytest.raises(ap.StorageError, match="and 4 more are there from an earlier write"):
        ap.run(stream.write_jsonl(tmp_path / names, max_count=1))
    assert (calls, rows_in(tmp_path)) == ([], [0, 1, 2, 3, 4])
    ap.run(stream.write_jsonl(tmp_path / names, max_count=1, overwrite=True))
    assert rows_in(tmp_path) == [7, 8]


def test_shards_after_a_gap_or_of_another_width_count_and_other_files_do_not(tmp_path):
    for name in ("s-7.jsonl", "s-notes.jsonl", "t-00.jsonl"):
        (tmp_path / name).write_text("0\n")
    with pytest.raises(ap.StorageError, match=r"s-7.jsonl is there"):
        ap.run(ap.source(range(9)).write_jsonl(tmp_path / "s-%02d.jsonl", max_count=1))
    ap.run(ap.source([1]).write_jsonl(tmp_path / "s-%02d.jsonl", overwrite=True))
    assert sorted(os.listdir(tmp_path)) == ["s-00.jsonl", "s-notes.jsonl", "t-00.jsonl"]


def test_a_write_that_is_sure_to_replace_every_shard_goes_ahead(tmp_path):
    for rows in ([1, 2, 3], [4, 5, 6], [7, 8, 9, 10, 11]):
        ap.run(ap.source(rows).write_jsonl(tmp_path / "%d", max_count=2))
        assert rows_in(tmp_path) == rows


@on("local", "memory")
def test_a_failed_overwrite_leaves_the_earlier_write_whole(store):
    def fail_late(n):
        if n == 4:
            seen.extend(store.files("").read_jsonl())
            raise ValueError
        return -n

    seen, pattern = [], f"{store.root}/%d"
    ap.run(ap.source(range(9)).write_jsonl(pattern, max_count=1))
    pipe = ap.source(range(9)).map(fail_late, executor="thread", concurrency=1)
    with pytest.raises(ap.StageError):
        ap.run(pipe.write_jsonl(pattern, max_count=1, overwrite=True))
    assert seen == list(store.files("").read_jsonl()) == list(range(9))
    fs, path = fsspec.core.url_to_fs(store.root)
    assert len(fs.ls(path)) == 9


def test_a_store_that_may_not_be_listed_is_asked_name_by_name():
    class Unlisted(MemoryFileSystem):
        def ls(self, path, **options):
            raise PermissionError(path)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("unlisted://"))

    fsspec.register_implementation("unlisted", Unlisted, clobber=True)
    ap.run(ap.source([1, 2]).write_jsonl("unlisted://unlisted/%d", max_count=1))
    with pytest.raises(ap.StorageError, match="and 1 more are there"):
        ap.run(ap.source([3]).write_jsonl("unlisted://unlisted/%d", max_count=1))


def test_a_listing_passes_over_what_a_killed_writer_left(tmp_path):
    (tmp_path / "0").write_text("1\n")
    (tmp_path / ".asyncpipe-0123456789abcdef.part").write_text("2\n")
    assert rows_in(tmp_path) == [1]


@pytest.mark.parametrize("names", ["{rank}-%d", "{rank}/%d", "{rank}"])
def test_ranks_replace_their_own_shards_and_those_of_ranks_that_are_gone(
    tmp_path, monkeypatch, names
):
    def write(rows, rank, world_size, **options):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        count = 1 if "%d" in names else None
        ap.run(ap.source(rows).shard().write_jsonl(tmp_path / names, max_count=count, **options))

    for rank in range(3):
        write(range(9), rank, 3)
    for rank in range(2):
        with pytest.raises(ap.StorageError, match="earlier write"):
            write(range(10, 13), rank, 2)
    for rank in (1, 0):
        write(range(10, 13), rank, 2, overwrite=True)
    assert rows_in(tmp_path) == [10, 12, 11]


def test_shards_may_not_replace_the_inputs(tmp_path):
    ap.run(ap.source(range(6)).write_jsonl(tmp_path / "%d", max_count=3))
    pipe = ap.files(tmp_path).read_jsonl()
    with pytest.raises(ap.StorageError, match="is an input of this pipeline"):
        ap.run(pipe.write_jsonl(tmp_path / "%d", max_count=2))
    assert list(pipe) == list(range(6))


def test_an_inflated_field_is_compressed_again(tmp_path):
    pipe = ap.source([{"nii.gz": gzip.compress(b"scan")}]).decode(executor="inline")
    (sample,) = ap.source(ap.run(pipe.write_tar(tmp_path / "a"))).read_tar()
    assert gzip.decompress(sample["nii.gz"]) == b"scan"


def test_wrong_names_and_places(tmp_path):
    for name, options in [
        ("a.tar", {"max_count": 9}),
        ("out/", {}),
        ("{a}/%d", {}),
        ("%5d.tar", {}),
        ("{00..99}.tar", {}),
    ]:
        with pytest.raises(ValueError, match="place for the shard's number"):
            ap.source([]).write_tar(name, **options)
    (tmp_path / "file").touch()
    with pytest.raises(ap.StorageError, match=r"Could not write .*/file/a"):
        ap.run(ap.source([1]).write_jsonl(tmp_path / "file/a"))


@pytest.mark.parametrize("key", ["file", "allow_pickle"])
def test_an_npz_key_that_numpy_takes_for_its_own(tmp_path, key):
    with pytest.raises(ap.StageError, match=f"named '{key}'; rename it"):
        ap.run(ap.source([{"npz": {key: [1]}}]).write_tar(tmp_path / "%d.tar"))
