"""`write_tokens`: its bytes, its dtypes, and what a reader can meet while it publishes."""

import os
import tracemalloc
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from stores import on, writable
from token_files import documents, lists, megatron, put

import asyncpipe as ap

DOCUMENTS = documents(25)


def write(items, pattern, **options):
    return ap.run(ap.source(items).write_tokens(pattern, **options))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_public_sample_is_written_again_byte_for_byte(samples, tmp_path):
    name = "ag_news_prompt_targets_document.bin"
    for dtype in ("int32", None):
        ap.run(ap.tokens(samples / "tokens").write_tokens(tmp_path / name, dtype=dtype))
        assert contents(tmp_path) | {"LICENSE": 0} == contents(samples / "tokens") | {"LICENSE": 0}


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64", "uint16"])
@pytest.mark.parametrize("items", [DOCUMENTS, [[]], []], ids=len)
def test_the_layout(tmp_path, dtype, items):
    (file,) = write(items, tmp_path / "a.bin", dtype=dtype)
    assert contents(tmp_path) == megatron(items, dtype)
    assert (file.url, file.size) == (str(tmp_path / "a.bin"), len(contents(tmp_path)["a.bin"]))
    assert lists(ap.tokens(file.url)) == items


@pytest.mark.parametrize(
    ("item", "field"),
    [
        ((1, 2), None),
        (range(1, 3), None),
        ([np.uint64(1), np.int8(2)], None),
        (np.array([1, 9, 2], ">u8")[::2], None),
        (torch.tensor([1, 2]), None),
        ({"input_ids": [1, 2], "text": "a"}, None),
        (UserDict(input_ids=[1, 2]), None),
        ({"ids": [1, 2]}, "ids"),
        (SimpleNamespace(ids=[1, 2]), "ids"),
        (([1, 2], "label"), 0),
    ],
)
def test_what_a_document_may_be(tmp_path, item, field):
    write([item], tmp_path / "a.bin", field=field)
    assert contents(tmp_path) == megatron([[1, 2]])


@pytest.mark.parametrize(
    ("item", "dtype", "message"),
    [
        ([65_536], "uint16", "65536 does not fit in uint16"),
        (np.array([5, -1]), "uint16", "-1 does not fit in uint16"),
        ([2**31], "int32", "does not fit in int32"),
        ([-1, 2**63], None, "does not fit in int64"),
        (np.array([2**63], "u8"), None, "does not fit in int64"),
        ([1.0], None, "not float64"),
        (torch.ones(2), None, "not float32"),
        ([1, True], None, "not bool"),
        (np.ones(2, bool), None, "not bool"),
        ([1, None], None, "not object"),
        ("text", None, "Tokenize it first"),
        (b"text", None, "Tokenize it first"),
        (["a", "b"], None, "not str"),
        ([[1], [2, 3]], None, r"unbatch\(\)"),
        (np.ones((1, 2), int), None, r"unbatch\(\)"),
        ([torch.tensor([1]), torch.tensor([2, 3])], None, r"unbatch\(\)"),
        (7, None, "for each document"),
        ({1, 2}, None, "for each document"),
        ({"text": "a"}, None, "no field 'input_ids'"),
    ],
)
def test_what_is_refused(tmp_path, item, dtype, message):
    with pytest.raises(ap.StageError, match=f"'write_tokens' failed on item 1: .*{message}"):
        write([[1], item], tmp_path / "a.bin", dtype=dtype)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a", {}, "must end in .bin"),
        ("a.bin.gz", {}, "must end in .bin"),
        ("a.bin", {"max_count": 2}, "shard's number"),
        ("a.bin", {"dtype": "uint32"}, "has no uint32"),
        ("a.bin", {"dtype": float}, "Tokens are integers"),
        ("a.bin", {"field": ["a"]}, "field must be"),
    ],
)
def test_wrong_arguments(tmp_path, name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ap.source([[1]]).write_tokens(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("late", "dtype"),
    [
        ([[65_535]], "uint16"),
        ([[65_536]], "int32"),
        ([[-100]], "int32"),
        ([[-1], [2**31]], "int64"),
    ],
)
def test_a_large_token_that_comes_late_widens_its_shard(tmp_path, caplog, late, dtype):
    items = [*DOCUMENTS, list(range(60_000)) * 5, *late, [1]]
    write(items, tmp_path / "a.bin")
    assert contents(tmp_path) == megatron(items, dtype)
    assert not caplog.text


def test_a_large_token_in_a_later_shard_widens_the_rest_and_warns(tmp_path, caplog):
    items = [[1], [2], [3], [70_000], [4]]
    write(items, tmp_path / "%d.bin", max_count=2)
    wide = megatron(items[2:4], "int32", name=1) | megatron(items[4:], "int32", name=2)
    assert contents(tmp_path) == megatron(items[:2], name=0) | wide
    assert "1.bin on, the shards are int32" in caplog.text
    assert lists(ap.tokens(tmp_path)) == items


def test_max_bytes_holds_when_a_shard_would_widen(tmp_path):
    items = [[1] * 4, [2] * 4, [3] * 4, [70_000], [4] * 3, [5] * 9]
    files = write(items, tmp_path / "%d.bin", max_bytes=16)
    assert [file.size for file in files] == [16, 8, 16, 36]
    assert lists(ap.tokens(tmp_path)) == items


def test_a_document_that_an_int32_cannot_count_is_several_sequences(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncpipe.formats.tokens.writing._LONGEST_SEQUENCE", 2)
    write(items := [[1, 2, 3, 4, 5], [], [6, 7, 8, 9]], tmp_path / "a.bin")
    sequences = [[1, 2], [3, 4], [5], [], [6, 7], [8, 9]]
    assert contents(tmp_path) == megatron(sequences, boundaries=[0, 3, 4, 6])
    assert lists(ap.tokens(tmp_path)) == items


@pytest.mark.slow
def test_an_index_that_is_written_in_several_parts(tmp_path):
    write(items := documents(270_000, longest=3), tmp_path / "a.bin")
    assert contents(tmp_path) == megatron(items)


def test_memory_does_not_grow_with_a_shard(tmp_path):
    pipe = ap.source(range(65_200, 65_600)).map(lambda token: np.full(100_000, token))
    tracemalloc.start()
    try:
        (file,) = ap.run(pipe.write_tokens(tmp_path / "a.bin"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.size / 8


@on("local", "memory", "moto-obstore", "minio-s3fs", "gcs", "azure", quick=["local", "memory"])
def test_shards_are_written_and_replaced(store):
    pattern, storage = f"{store.root}/%02d.bin", writable(store)
    assert len(write(DOCUMENTS, pattern, max_count=10, storage=storage)) == 3
    assert lists(ap.tokens(f"{store.root}/", storage=storage)) == DOCUMENTS
    with pytest.raises(ap.StorageError, match="overwrite=True"):
        write([[1]], pattern, storage=storage)
    write([[2]] * 3, pattern, max_count=1, storage=storage)  # It is sure to replace them all.
    write([[1]], pattern, overwrite=True, storage=storage)
    assert store.names("") == ["00.bin", "00.idx"]
    assert lists(ap.tokens(f"{store.root}/00", storage=storage)) == [[1]]
    write([[3, 4]], f"{store.root}/00.bin", storage=storage)  # A single pair needs no overwrite.
    assert lists(ap.tokens(f"{store.root}/*", storage=storage)) == [[3, 4]]


def test_each_rank_writes_its_share(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        ap.run(ap.source(DOCUMENTS).shard().write_tokens(tmp_path / "{rank}-%d.bin", max_count=9))
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.delenv("RANK")
    assert lists(ap.tokens(tmp_path)) == DOCUMENTS[::2] + DOCUMENTS[1::2]
    write([[1]], tmp_path / "{rank}-%d.bin", overwrite=True)
    assert contents(tmp_path) == megatron([[1]], name="0-0")


def test_an_idx_that_a_kill_has_left_counts_as_an_earlier_write(tmp_path):
    put(tmp_path, {"7.idx": b""})
    with pytest.raises(ap.StorageError, match=r"7\.idx is there"):
        write([[1]], tmp_path / "%d.bin")


def test_shards_may_not_replace_their_own_input(tmp_path):
    put(tmp_path, pair := megatron(DOCUMENTS, name=0))
    with pytest.raises(ap.StorageError, match="is an input"):
        ap.run(ap.tokens(tmp_path).write_tokens(tmp_path / "%d.bin", overwrite=True))
    assert contents(tmp_path) == pair


@pytest.mark.parametrize("name", ["0.bin", "%d.bin"])
def test_a_failed_write_leaves_the_old_pair(tmp_path, name):
    put(tmp_path, pair := megatron(DOCUMENTS, name=0))
    with pytest.raises(ap.StageError):
        write([[1], [2], "x"], tmp_path / name, overwrite=True)
    assert contents(tmp_path) == pair


@pytest.mark.parametrize("name", ["0.bin", "%d.bin"])
@pytest.mark.parametrize("replaces", [False, True])
def test_at_no_moment_is_a_bin_without_its_own_idx(tmp_path, monkeypatch, name, replaces):
    """Both pairs have the same sizes, so a reader could not tell a mix of them."""
    old, new = megatron([[1], [2, 3]], name=0), megatron([[4, 5], [6]], name=0)
    put(tmp_path, old if replaces else {})
    moments = []

    def watched(call):
        def change(*args, **options):
            call(*args, **options)
            moments.append({k: data for k, data in contents(tmp_path).items() if k[0] != "."})

        return change

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(os, "unlink", watched(os.unlink))
        write([[4, 5], [6]], tmp_path / name, overwrite=True)
    assert contents(tmp_path) == moments[-1] == new
    assert all(files in (old, new) or "0.bin" not in files for files in moments)


@pytest.mark.parametrize("error", [TimeoutError, PermissionError])
def test_a_bin_that_fails_to_publish_is_tried_again_or_takes_its_idx_along(
    tmp_path, monkeypatch, error
):
    errors, replace = [error()], os.replace

    def failing_once(source, target):
        if target.endswith("1.bin") and errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing_once)
    expected = megatron([[1]], name=0)
    if error is TimeoutError:
        write([[1], [2]], tmp_path / "%d.bin", max_count=1)
        expected |= megatron([[2]], name=1)
    else:
        with pytest.raises(ap.StorageError, match=r"Could not write .*1\.bin"):
            write([[1], [2]], tmp_path / "%d.bin", max_count=1)
    assert contents(tmp_path) == expected
