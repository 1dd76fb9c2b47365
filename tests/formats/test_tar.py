import asyncio
import gc
import gzip
import subprocess
import tarfile

import pytest
import torch
import webdataset
from helpers import check_strictly, keys, noise, shard_bytes, tar_bytes, write_shards
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_files import CHUNK_SIZES, CODECS, flipped, in_chunks, seeded, tar_with_links

import asyncpipe as ap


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
    assert check_strictly(lambda on: pipe, executors=["inline"]) == [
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
    samples = check_strictly(lambda on: ap.files(tmp_path).read_tar(), executors=["inline"])
    assert keys(samples) == [f"0-{n}" for n in range(5)]


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_shard_is_an_error_wherever_it_is_cut(read, codec):
    data = CODECS[codec](shard_bytes(0, 3)[: 14 * 512])
    assert len(read(data)) == 3
    for size in {*range(0, len(data), 256 if codec == "plain" else 41), len(data) - 1}:
        with pytest.raises(ap.FormatError, match=r"Can't read .*/shard\. "):
            read(data[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (flipped(shard_bytes(0, 3), 2048), "header at byte 2048 is damaged"),
        (flipped(gzip.compress(shard_bytes(0, 3)), -6), "gzip stream is damaged"),
        (b"<html>" * 200, "not a tar archive: it starts b'<html>"),
        (shard_bytes(0, 1) + shard_bytes(1, 1), "after the archive's end marker"),
        (tar_bytes([("a.jpg", b"1"), ("a.JPG", b"2")]), "field 'jpg' again"),
        (tar_with_links(("a.jpg", tarfile.SYMTYPE, "b" * 200)), "'a.jpg' at byte 0 is a link"),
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
        return " ".join(keys(check_strictly(lambda on: pipe, executors=["inline"])))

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
    assert sorted(keys(check_strictly(build))) == whole


@pytest.mark.slow
@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_any_samples_survive_any_chunk_borders(read, dialect):
    stems = st.text("aé日 -", min_size=1, max_size=25 if dialect == tarfile.USTAR_FORMAT else 200)
    fields = st.dictionaries(st.sampled_from(["a", "b.c"]), st.binary(max_size=700), min_size=1)

    @seeded
    @given(st.dictionaries(stems, fields, max_size=4), CHUNK_SIZES)
    def check(samples, sizes):
        members = [
            (f"{k}.{f}", data) for k, sample in samples.items() for f, data in sample.items()
        ]
        with in_chunks([size * 7 for size in sizes]):
            got = read(tar_bytes(members, format=dialect))
        assert got == [{"__key__": key, **sample} for key, sample in samples.items()]

    check()


@pytest.mark.parametrize("codec", CODECS)
def test_any_truncation_raises(file_of, codec):
    @seeded
    @given(st.lists(st.integers(0, 1200), max_size=3), st.floats(0, 1, exclude_max=True), st.data())
    def check(sizes, share, draws):
        whole = tar_bytes([(f"{n}.bin", noise(size)) for n, size in enumerate(sizes)])
        end = 1024 + sum(512 + size + -size % 512 for size in sizes)
        data = CODECS[codec](whole[:end])
        step = draws.draw(st.sampled_from([1, 512]))  # Also exactly between two members.
        source = file_of(data[: int(len(data) * share) // step * step])
        for reader in (source.read_tar, source.read_archive):
            with pytest.raises(ap.FormatError, match=r"/file\. .*(byte \d+|\d+ bytes)"):
                list(reader())

    check()


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # webdataset leaves its files open.
@pytest.mark.parametrize("maker", ["ustar", "gnu", "pax", "webdataset"])
def test_other_tools_shards_read_as_webdataset_reads_them(tmp_path, maker):
    samples = {f"v1.2/{'ü' * 40}/{name}": name.encode() for name in ("a", "b b", "日本")}
    if maker != "ustar":
        samples["deep/" * 60 + "z"] = b""
    path = str(tmp_path / "0.tar")
    if maker == "webdataset":
        with webdataset.TarWriter(path) as writer:
            for key, data in samples.items():
                writer.write({"__key__": key, "seg.png": data, "cls": 7})
    else:
        for key, data in samples.items():
            (tmp_path / "in" / key).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / f"{key}.seg.png").write_bytes(data)
            (tmp_path / "in" / f"{key}.cls").write_text("7")
        command = [
            "tar",
            f"--format={maker}",
            "--sort=name",
            "-cf",
            path,
            "-C",
            tmp_path / "in",
            ".",
        ]
        subprocess.run(command, check=True)
    theirs = list(webdataset.WebDataset(path, shardshuffle=False))
    for sample in theirs:
        sample.pop("__local_path__", None)
    assert list(ap.files(path).read_tar()) == theirs
    assert len(theirs) == len(samples)
    gc.collect()


def test_a_bad_sample_is_skipped_by_itself_and_resumes(file_of):
    data = tar_with_links(
        *[("a.x", b"a"), ("twice.x", b"1"), ("twice.x", b"2"), ("twice.y", b"3"), ("b.x", b"b")],
        *[("link.x", tarfile.SYMTYPE, "a.x"), ("huge.x", bytes(3000)), ("c.x", b"c")],
        *[("sum.x", bytes(1500)), ("sum.y", bytes(1500)), ("a.y", b"apart"), ("d.x", b"d")],
    )
    errors = []
    pipe = file_of(data, max_record_bytes=2000).read_tar(on_error=errors.append)
    loader = pipe.loader()
    assert keys(loader) == ["a", "b", "c", "d"]
    assert loader.stats()["read_tar"].skipped == 5
    words = ["again", "is a link", "over the limit", "over the limit", "not adjacent"]
    assert all(word in str(error) for word, error in zip(words, errors, strict=True))
    for stage in (pipe, pipe.shuffle(2)):
        assert len(check_strictly(lambda on, stage=stage: stage, executors=["inline"])) == 4


def test_members_sorted_by_extension_are_reported_however_far_apart(file_of):
    members = [(f"{n}.{field}", b"") for field in ("jpg", "cls") for n in range(5000)]
    with pytest.raises(ap.FormatError, match=r"sample '0' are not adjacent: \['cls'\]"):
        list(file_of(tar_bytes(members)).read_tar())


def test_whole_samples_may_share_a_key(read):
    assert keys(read(tar_bytes([("a.x", b""), ("b.x", b""), ("a.x", b"")]))) == ["a", "b", "a"]


def test_a_huge_member_is_refused_at_its_header_unless_it_is_not_wanted(file_of):
    header = tarfile.TarInfo("a.mp4")
    header.size = 1 << 40
    with pytest.raises(
        ap.FormatError, match=r"'a.mp4' at byte 0 is over the limit of 1,073,741,824"
    ):
        list(file_of(header.tobuf()).read_tar())
    shard = file_of(tar_bytes([("a.mp4", bytes(99)), ("a.cls", b"1")]), max_record_bytes=9)
    assert [sample["cls"] for sample in shard.read_tar(fields=["cls"])] == [b"1"]
