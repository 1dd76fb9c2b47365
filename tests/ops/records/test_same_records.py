"""An index gives the records, errors and skips of the stream."""

import gzip
import io
import random
import tarfile
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import noise, shard_bytes, tar_bytes
from indexing import (
    FORMATS,
    contents,
    framed,
    outcome,
    parquet_bytes,
    require_same,
    rows_of,
    stream_of,
)
from sample_files import flipped, tar_with_links, zip_bytes
from stores import ALL, on

import asyncpipe as ap
from asyncpipe.engine import machine
from asyncpipe.ops.records import text, workers

pytestmark = pytest.mark.usefixtures("quiet")


@pytest.fixture
def quiet(caplog):
    caplog.set_level("ERROR", "asyncpipe")


@on(*ALL, quick=["local", "memory", "http", "moto-obstore"])
def test_every_format_on_every_store(store, tmp_path):
    for format, (extension, _, read) in FORMATS.items():
        store.put(**{f"{format}/{k}": v for k, v in contents(format, [5, 1, 6]).items()})
        stream = read(store.files(f"{format}/{{0..2}}.{extension}"))
        records, pipe = list(stream), stream.index(tmp_path / "index")
        assert (list(pipe), len(pipe.loader()), pipe[-2]) == (records, 12, records[-2])
        order = list(ap.source(range(12)).sample([11, 0, 5, 5, 6]))
        assert list(pipe.sample([11, 0, 5, 5, 6])) == [records[n] for n in order]


@pytest.mark.parametrize("format", FORMATS)
def test_random_damage(tmp_path, format):
    dice = random.Random(format)
    name, whole = contents(format, [9]).popitem()
    read = partial(FORMATS[format][2], ap.files([tmp_path / name, tmp_path / f"b{name}"]))
    (tmp_path / f"b{name}").write_bytes(whole)
    used = len(whole.rstrip(b"\0")) + 600
    for turn in range(12):
        at = dice.randrange(min(used, len(whole)))
        damaged = [whole[:at], flipped(whole, at), whole[:at] + b'\xff"\n' + whole[at + 3 :]]
        (tmp_path / name).write_bytes(damaged[turn % 3])
        require_same(read, tmp_path / f"index {turn}")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("data", [b"", b"\n", b"<!DOCTYPE html><html>no</html>", None])
def test_files_that_are_empty_foreign_or_missing(tmp_path, format, data):
    name, whole = contents(format, [3]).popitem()
    paths = [tmp_path / f"{n}{name}" for n in range(3)]
    for path, content in zip(paths, [whole, data, whole], strict=True):
        if content is not None:
            path.write_bytes(content)
    assert len(require_same(partial(FORMATS[format][2], ap.source(paths)), tmp_path / "i")[0]) >= 6


TEXTS = [
    "\ufeffa,b\r\n1,2\r\n\r\n,\r\n3,4",
    'A title\n\na;b\n1;2\n"x\ny";3\n4\n5;6\n\x1a',
    "sep=|\na|b\n1|2\n",
    'a\tb\n"1\t2\n3\t4"\n5\t6\n',
    "a,b\r1,2\r3,4\r",
    'a,b\n1,"' + "long\n" * 90 + '"\n2,3\n4,"open\n',
    '{"a": 1}\n\n  \n[1,\n\ufeff{"a": "\u2028"}\nnull\n' + '"%s"\n7' % ("x" * 400),
    '[\n{"a": 1},\n{"a": 2}\n]\n',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "iso2022_jp_2"])
@pytest.mark.parametrize("reader", ["read_lines", "read_jsonl", "read_csv"])
def test_text_as_people_save_it(file_of, tmp_path, reader, encoding):
    for number, content in enumerate(TEXTS):
        files = file_of(content.encode(encoding, "replace"), f"{number}", max_record_bytes=300)
        given = {"encoding": encoding} if encoding.startswith("iso") else {}
        require_same(partial(getattr(files, reader), **given), tmp_path / "index")


@pytest.mark.parametrize("reader", ["read_lines", "read_jsonl", "read_csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_that_workers_scan(file_of, tmp_path, monkeypatch, reader, encoding):
    monkeypatch.setattr(workers, "WORTH_WORKERS_BYTES", 0)
    monkeypatch.setattr(text, "_PIECE_BYTES", 701)
    monkeypatch.setattr(machine, "default_workers", lambda: 2)
    dice = random.Random(0)
    odd = ['1,"' + "2,3\n" * 300 + '"', '5,"a\nb"', "", "bad", '"\u0a00\u0100"', "8" * 3000]
    usual = "{},7".format if reader == "read_csv" else "[{}]".format
    lines = [dice.choice(odd) if n > 9 and dice.random() < 0.01 else usual(n) for n in range(4000)]
    files = file_of("\n".join(["a,b", *lines][reader != "read_csv" :]).encode(encoding))
    read, options = getattr(files, reader), {"max_skips": None}
    theirs, ours = [], []
    expected = outcome(read(on_error=theirs.append), **options)
    assert outcome(read(on_error=ours.append).index(tmp_path / "i"), **options) == expected
    assert list(map(str, ours)) == list(map(str, theirs))
    assert len(expected[0]) > 3900


LINKS = tar_with_links(
    ("a.jpg", b"photo"),
    ("a.cls", b"1"),
    ("README", b"no sample"),
    ("b.jpg", tarfile.LNKTYPE, "./a.jpg"),
    ("b.cls", b""),
    ("b.cls", tarfile.LNKTYPE, "b.cls"),
    ("c.jpg", tarfile.LNKTYPE, "b.jpg"),
    ("c.cls", tarfile.LNKTYPE, "b.cls"),
    ("d.jpg", tarfile.SYMTYPE, "a.jpg"),
    ("d.cls", b"4"),
    ("e.jpg", tarfile.LNKTYPE, "nowhere.jpg"),
    ("f.jpg", tarfile.LNKTYPE, "d.jpg"),
    ("a.jpg", b"another"),
    ("g.jpg", tarfile.LNKTYPE, "a.jpg"),
    ("h.jpg", bytes(5000)),
    ("h.cls", b"8"),
    ("i.txt", b"9"),
)
ODD_NAMES = [("ü/" * 80 + "k.JPG", b"1"), ("._x.jpg", b"2"), ("x.a", b""), ("x.a", b"3")]
TARS = [LINKS, tar_bytes(ODD_NAMES), tar_bytes(ODD_NAMES, format=tarfile.GNU_FORMAT)]
TARS += [tar_bytes([("a.x", b"1"), ("b.x", b"2"), ("a.y", b"3")]), tar_bytes([("README", b"")])]
TARS += [shard_bytes(0, 2) * 2, shard_bytes(0, 2)[: 4 * 1024]]


@pytest.mark.parametrize("number", range(len(TARS)))
def test_tars_with_links_and_oddities(file_of, tmp_path, number):
    files = file_of(TARS[number], "a.tar", max_record_bytes=4096)
    for options in ({}, {"fields": ["cls"]}, {"fields": []}, {"end_marker": False}):
        require_same(partial(files.read_tar, **options), tmp_path / "index")
    for match in (None, "[bc]*"):
        require_same(partial(files.read_archive, match=match), tmp_path / "index")


@pytest.mark.parametrize("seed", range(4))
def test_far_tars_whose_members_look_like_headers(server, tmp_path, seed):
    dice = random.Random(seed)
    inner = tar_bytes((f"in{n}.bin", bytes(30_000)) for n in range(60))
    sizes = [0, 700, 40_000, 40_000, 90_000, 300_000]
    members = [
        (
            f"{'long/' * 30 * (n % 2)}{n}.bin",
            inner if n % 37 == 20 else noise(dice.choice(sizes), n),
        )
        for n in range(150)
    ]
    whole = tar_bytes(members)
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        header = tar.getmembers()[dice.randrange(80, 140)].offset
    data = [whole, flipped(whole, header + 5), whole[: header + 2000], whole + whole][seed]
    require_same(ap.files(server.put("a.tar", data)).read_tar, tmp_path)


class Unseekable(io.BytesIO):
    def tell(self):
        raise OSError


@pytest.mark.parametrize("kind", [io.BytesIO, Unseekable])
@pytest.mark.parametrize("zip64", [False, True])
def test_a_zips_member_takes_one_request(server, tmp_path, kind, zip64):
    methods = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    with zipfile.ZipFile(file := kind(), "w") as archive:
        for n in range(16):
            info = zipfile.ZipInfo(["a\\%d", "é/%d", "./%d"][n % 3] % n)
            info.compress_type, info.create_system = methods[n % 4], 3 * (n % 2)
            with archive.open(info, "w", force_zip64=zip64) as member:
                member.write(noise(n * 9000, n))
    stream = ap.files(server.put("a.zip", file.getvalue())).read_archive()
    members = list(stream)
    assert list(pipe := stream.index(tmp_path)) == members
    server.requests.clear()
    assert list(pipe.sample(range(0, 16, 2))) == members[::2]
    assert len(server.requests) <= 1 + 8


def test_a_zip_whose_headers_differ_from_its_directory(file_of, tmp_path):
    data = zip_bytes([("a", b"one"), ("b", b"two")])
    files = file_of(b"#!/bin/sh\n" + data[:14] + bytes(12) + data[26:], "a.zip")
    assert [m.data for m in require_same(files.read_archive, tmp_path / "i")[0]] == [b"one", b"two"]


def test_parquet_columns_partitions_and_types(tmp_path):
    table = pa.table(
        {
            "kind": pa.array([f"k{n % 3}" for n in range(50)]).dictionary_encode(),
            "view": pa.array([f"v{n}" for n in range(50)], pa.string_view()),
            "nested": [{"a": [n] * (n % 3), "b": None} for n in range(50)],
        }
    )
    for year in (2023, 2024):
        (tmp_path / f"t/year={year}").mkdir(parents=True)
        pq.write_table(table, tmp_path / f"t/year={year}/0.parquet", row_group_size=16)
    for columns in (None, ["year"], ["nested.a", "year", "kind"], ["missing"]):
        read = partial(ap.files(tmp_path / "t").read_parquet, columns=columns)
        if rows := require_same(read, tmp_path / "index")[0]:
            drawn = list(read().index(tmp_path / "index").sample([99, 3, 3, 60]))
            assert drawn == [rows[n] for n in (99, 3, 3, 60)]
            assert drawn[1] is not drawn[2]


def test_a_row_group_that_is_damaged_half_way(file_of, tmp_path):
    options = {"data_page_size": 2000, "write_batch_size": 50, "write_page_checksum": True}
    data = parquet_bytes(rows_of(0, 6000, 40), 2000, use_dictionary=False, **options)
    chunk = pq.read_metadata(io.BytesIO(data)).row_group(1).column(1)
    middle = chunk.data_page_offset + chunk.total_compressed_size * 3 // 4
    read = file_of(data[:middle] + noise(400) + data[middle + 400 :], "a.parquet").read_parquet
    rows = list(read(on_error="skip"))
    assert 4000 < len(rows) < 6000
    assert list(read(on_error="skip").index(tmp_path / "index")) == rows
    with pytest.raises(ap.FormatError, match="Row group 1"):
        list(read().index(tmp_path / "index"))


def test_public_samples(samples, tmp_path):
    for pattern, reader in [("csv/*.csv", "csv"), ("parquet/*.parquet", "parquet")]:
        for file in ap.files(samples / pattern):
            stream = getattr(ap.source([file]), f"read_{reader}")()
            assert repr(outcome(stream.index(tmp_path))) == repr(outcome(stream))
    assert require_same(ap.files(samples / "webdataset/*.tar").read_tar, tmp_path)[0]


def test_a_users_positions_need_not_be_offsets(file_of, tmp_path):
    async def words(stream, position):
        at = position or {"word": 0, "seen": [None]}
        text = b"".join([chunk async for chunk in stream.chunks()])
        for number, word in list(enumerate(text.split()))[at["word"] :]:
            if word == b"boom":
                raise ValueError("no such word")
            yield word, {"word": number + 1, "seen": [1.5, "x"]}

    read = partial(file_of(b"one two three boom four").read_records, words)
    records, (error,) = require_same(read, tmp_path / "index")
    assert (records, type(error.__cause__)) == ([b"one", b"two", b"three"], ValueError)


def test_a_function_that_changes_its_mind_is_an_error(file_of, tmp_path):
    async def fickle(stream, position):
        for at in range(position or 0, 6, 2 if position else 1):
            yield at, at + (2 if position else 1)

    with pytest.raises(ap.StorageError, match="now gives another next position"):
        list(file_of(b"abcdef").read_records(fickle).index(tmp_path / "index"))


def test_random_numbers_are_those_of_the_stream(file_of, tmp_path):
    stream = file_of(b"1\nbad\n2\n3\n").read_jsonl(on_error="skip")
    draws = [
        list(p.map(lambda _: ap.rng().random())) for p in (stream, stream.index(tmp_path / "i"))
    ]
    assert draws[0] == draws[1]


def test_a_known_fault_is_raised_before_any_shuffled_item(file_of, tmp_path):
    pipe = file_of(shard_bytes(0, 9)[:9000], "a.tar").read_tar().index(tmp_path / "index")
    for use in (lambda: next(iter(pipe.shuffle())), lambda: len(pipe.loader()), lambda: pipe[0]):
        with pytest.raises(ap.FormatError, match=r"a\.tar. The archive is cut short"):
            use()


def test_skips_are_reported_once_a_pass_and_limited(file_of, tmp_path):
    errors, files = [], file_of(b"1\n" + b"bad\n" * 5 + b"2\n")
    with (
        files.read_jsonl(on_error=errors.append).index(tmp_path / "i").shuffle().loader() as loader
    ):
        assert (len(loader), errors) == (2, [])
        assert [sorted(loader), sorted(loader)] == [[1, 2]] * 2
        assert len(errors) == loader.stats()["read_jsonl"].skipped == 10
    stream = files.read_jsonl(on_error="skip")
    for folder in ("i", "new"):
        assert outcome(stream.index(tmp_path / folder), max_skips=3) == outcome(stream, max_skips=3)


def test_an_outage_is_not_skipped(server, tmp_path):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 2)) for n in range(300)]
    server.fault = lambda request: 503
    files = ap.files(urls, storage=ap.Storage(retries=0))
    with pytest.raises(ap.StorageError, match="outage"):
        list(files.read_tar(on_error="skip").index(tmp_path).shuffle())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_compressed_file_names_the_way_out(file_of, tmp_path, format, on_error):
    name, data = contents(format, [3]).popitem()
    stream = FORMATS[format][2](file_of(gzip.compress(data), f"{name}.gz"), on_error=on_error)
    with pytest.raises(ap.FormatError, match=rf"{name}\.gz.*can't seek.*Decompress.*shuffle\(1000"):
        list(stream.index(tmp_path / "index"))


def test_other_files_that_cannot_seek(server, tmp_path):
    stream = ap.files(server.put("a", gzip.compress(b"1\n2\n"))).read_lines(on_error="skip")
    server.headers["Content-Encoding"] = "gzip"
    with pytest.raises(ap.FormatError, match=r"Content-Encoding.*download\(\)"):
        list(stream.index(tmp_path))
    server.headers, server.honours_ranges = {}, False
    with pytest.raises(ap.FormatError, match=r"does not serve ranges.*download\(\)"):
        list(stream.index(tmp_path))
    with pytest.raises(ap.FormatError, match="pipe"):
        list(ap.source(["/dev/null"]).read_lines().index(tmp_path))
    copies = ap.files(server.put("b", b"1\n2\n")).download(tmp_path / "copies")
    assert copies.read_lines().index(tmp_path)[1] == "2"


def test_misuse(tmp_path):
    files = ap.files(tmp_path)
    for build, message in [
        (lambda: files.index(), "straight after read_tar.*not after 'files'"),
        (lambda: files.read_tar().decode().index(), "not after 'decode'"),
        (lambda: files.read_tar().index().index(), "already"),
        (lambda: files.shuffle().take(2).read_tar().index(), "Move 'take' after it"),
        (lambda: files.sample(count=2).read_tar().index(), "Move 'sample' after it"),
        (lambda: files.shuffle().read_tar().index().sample([0]), "goes by position"),
        (lambda: files.shuffle().read_tar().index().split({"a": 1}), "goes by position"),
        (lambda: files.shard().read_tar().index(), "Move 'shard' after it"),
        (lambda: files.repeat().read_tar().index(), "never ends"),
        (lambda: files.read_parquet(batch_size=8).index(), "Leave out batch_size="),
        (lambda: files.read_tar().shuffle(block=8), r"Put index\(\) after the reader"),
        (lambda: files.shuffle(block=0), "block"),
        (lambda: files.shuffle(block="rows"), "block"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
    with pytest.raises(TypeError, match="dir must be"):
        files.read_records(framed).index(3)
    assert "[indexed]" in stream_of(tmp_path, "tar").index().graph()
