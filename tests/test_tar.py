import asyncio
import bz2
import gzip
import io
import lzma
import tarfile

import pytest
import torch
from helpers import check_pipeline, keys, shard_bytes, tar_bytes, write_shards
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncpipe as ap

CODECS = {"plain": bytes, "gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "shard").write_bytes(data)
        samples = list(ap.files(tmp_path / "shard").read_tar(**options))
        assert {sample.pop("__url__") for sample in samples} <= {f"{tmp_path}/shard"}
        return samples

    return read


def test_the_public_sample_over_http_in_all_three_ways(server, samples):
    path = samples / "webdataset" / "sample.tgz"
    url = server.put("sample.tgz", path.read_bytes())
    expected = {}
    with tarfile.open(path) as tar:
        for member in tar:
            key, field = member.name.split(".")
            sample = expected.setdefault(key, {"__key__": key, "__url__": url})
            sample[field] = tar.extractfile(member).read()
    pipe = ap.files(url).read_tar()

    async def by_async_for():
        return [sample async for sample in pipe]

    assert len(expected) == 90
    assert asyncio.run(by_async_for()) == list(pipe) == list(expected.values())
    assert list(torch.utils.data.DataLoader(pipe.to_torch(), batch_size=None)) == list(pipe)


@pytest.mark.parametrize(
    ("name", "count", "field"), [("mpdata.tar", 100, "mp"), ("compressed.tar", 3, "txt.gz")]
)
def test_the_other_public_samples(samples, name, count, field):
    got = list(ap.files(samples / "webdataset" / name).read_tar())
    assert [set(sample) for sample in got] == [{"__key__", "__url__", field}] * count


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_are_keyed_as_webdataset_keys_them(tmp_path, dialect):
    long = "folder/" * 20 + "é"
    names = ["./a.JPG", "./._a.JPG", "./a.seg.png", "README", "v1.2/b.txt", "__meta__/x.y"]
    members = [(name, name.encode()) for name in [*names, f"{long}.cls", "last.cls"]]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members, format=dialect))
    pipe = ap.files(tmp_path).read_tar().map(lambda s: {k: s[k] for k in s if k != "__url__"})
    assert check_pipeline(lambda on: pipe, executors=["inline"]) == [
        {"__key__": "./a", "jpg": b"./a.JPG", "seg.png": b"./a.seg.png"},
        {"__key__": "v1.2/b", "txt": b"v1.2/b.txt"},
        {"__key__": long, "cls": f"{long}.cls".encode()},
        {"__key__": "last", "cls": b"last.cls"},
    ]


def test_members_of_any_size_cross_chunk_borders(read):
    sizes = st.sampled_from([0, 1, 511, 512, 513, 2**18 - 1024, 2**18 - 512, 2**18, 700_000])

    @settings(derandomize=True, deadline=None, max_examples=40, database=None)
    @given(
        st.lists(st.tuples(st.integers(1, 300), sizes), max_size=6),
        st.sampled_from([bytes, gzip.compress]),
    )
    def check(shapes, compress):
        members = [
            (f"{n}{'k' * length}", bytes([n + 1]) * size) for n, (length, size) in enumerate(shapes)
        ]
        data = compress(tar_bytes((f"{key}.bin", data) for key, data in members))
        assert read(data) == [{"__key__": key, "bin": data} for key, data in members]

    check()


def test_fields(read):
    assert read(shard_bytes(0, 2), fields=["cls"]) == [
        {"__key__": "0-0", "cls": b"0"},
        {"__key__": "0-1", "cls": b"1"},
    ]


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_shards_of_several_frames_are_known_by_content_and_resume(tmp_path, codec):
    data = shard_bytes(0, 5, 70_000)
    (tmp_path / "0.tar").write_bytes(CODECS[codec](data[:5000]) + CODECS[codec](data[5000:]))
    samples = check_pipeline(lambda on: ap.files(tmp_path).read_tar(), executors=["inline"])
    assert keys(samples) == [f"0-{n}" for n in range(5)]


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_shard_is_an_error_wherever_it_is_cut(read, codec):
    data = CODECS[codec](shard_bytes(0, 3)[: 14 * 512])
    assert len(read(data)) == 3
    for size in {*range(0, len(data), 256 if codec == "plain" else 41), len(data) - 1}:
        with pytest.raises(ap.FormatError, match=r"Can't read .*/shard\. "):
            read(data[:size])


def with_link():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        link = tarfile.TarInfo("a.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "b" * 200
        tar.addfile(link)
    return buffer.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (flipped(shard_bytes(0, 3), 2048), "header at byte 2048 is damaged"),
        (flipped(gzip.compress(shard_bytes(0, 3)), -6), "gzip stream is damaged"),
        (b"<html>" * 200, "not a tar archive: it starts b'<html>"),
        (shard_bytes(0, 1) + shard_bytes(1, 1), "after the archive's end marker"),
        (tar_bytes([("a.jpg", b"1"), ("a.JPG", b"2")]), "field 'jpg' again"),
        (with_link(), "'a.jpg' at byte 0 is a link"),
    ],
    ids=range(6),
)
def test_damage_is_named(read, data, message):
    with pytest.raises(ap.FormatError, match=message):
        read(data)


def test_files_take_turns_and_a_free_slot_takes_the_next_file(tmp_path):
    write_shards(tmp_path, [4, 1, 0, 2, 1])

    def order(interleave):
        pipe = ap.files(tmp_path).read_tar(interleave=interleave)
        return " ".join(keys(check_pipeline(lambda on: pipe, executors=["inline"])))

    assert order(None) == "0-0 0-1 0-2 0-3 1-0 3-0 3-1 4-0"
    assert order(2) == "0-0 1-0 0-1 3-0 0-2 3-1 0-3 4-0"
    assert order(9) == "0-0 1-0 3-0 4-0 0-1 3-1 0-2 0-3"


def test_shuffled_files_are_interleaved_eight_at_a_time(tmp_path):
    write_shards(tmp_path, [3] * 12)
    assert len({s["__url__"] for s in ap.files(tmp_path).shuffle().read_tar().take(16)}) == 8


def test_shards_named_by_a_stream_with_a_cut_one_skipped_resume(tmp_path):
    write_shards(tmp_path, [2, 4, 3, 2])
    (tmp_path / "1.tar").write_bytes(shard_bytes(1, 4)[:5200])
    paths = ap.source(lambda: sorted(tmp_path.iterdir())).shuffle(2)

    def build(on):
        return on.map(paths.read_tar(interleave=2, on_error="skip"), dict).shuffle(3)

    whole = [f"{shard}-{n}" for shard, count in enumerate([2, 2, 3, 2]) for n in range(count)]
    assert sorted(keys(check_pipeline(build))) == whole
