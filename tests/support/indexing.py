"""What the tests of `index()` share."""

import io
import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
from arrow_files import arrow_bytes
from helpers import shard_bytes
from sample_files import zip_bytes
from tfrecords import example, tfrecord_bytes

import asyncpipe as ap


async def framed(stream, position):
    """Each record has its length in front."""
    position = position or 0
    while head := await stream.read(position, position + 4):
        end = position + 4 + int.from_bytes(head, "little")
        yield await stream.read(position + 4, end), end
        position = end


def parquet_bytes(rows, group_rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), group_rows, **options)
    return file.getvalue()


def rows_of(shard, count, size=10):
    return [{"id": f"{shard}-{n}", "text": f"é{n:0{size}}"} for n in range(count)]


def _texts(shard, count, size):
    return [json.dumps(row, ensure_ascii=False).encode() for row in rows_of(shard, count, size)]


def _csv(shard, count, size):
    lines = [f'{row["id"]},"{row["text"]}\nmore"\r\n' for row in rows_of(shard, count, size)]
    return "".join(["id,text\r\n", *lines]).encode()


# Each format's extension, writer and reader.
FORMATS = {
    "tar": ("tar", shard_bytes, ap.Pipeline.read_tar),
    "archive": ("tar", shard_bytes, lambda files, **o: files.read_archive(match="*.bin", **o)),
    "zip": (
        "zip",
        lambda *what: zip_bytes((f"{n}.json", text) for n, text in enumerate(_texts(*what))),
        ap.Pipeline.read_archive,
    ),
    "jsonl": ("jsonl", lambda *what: b"\n".join(_texts(*what)), ap.Pipeline.read_jsonl),
    "json": ("json", lambda *what: b"[%s]\n" % b",\n ".join(_texts(*what)), ap.Pipeline.read_json),
    "tfrecord": (
        "tfrecord",
        lambda *what: tfrecord_bytes(example(text=[text]) for text in _texts(*what)),
        ap.Pipeline.read_tfrecord,
    ),
    "lines": ("txt", lambda *what: b"\r\n".join(_texts(*what)), ap.Pipeline.read_lines),
    "csv": ("csv", _csv, ap.Pipeline.read_csv),
    "parquet": (
        "parquet",
        lambda *what: parquet_bytes(rows_of(*what), 4),
        ap.Pipeline.read_parquet,
    ),
    "arrow": (
        "arrow",
        lambda *what: arrow_bytes(rows_of(*what), "stream", 4),
        ap.Pipeline.read_arrow,
    ),
    "records": (
        "rec",
        lambda *what: b"".join(struct.pack("<I", len(text)) + text for text in _texts(*what)),
        lambda files, **options: files.read_records(framed, **options),
    ),
}


def contents(format, counts, size=10):
    extension, write, _ = FORMATS[format]
    return {f"{n}.{extension}": write(n, count, size) for n, count in enumerate(counts)}


def stream_of(folder, format, counts=(7, 1, 9), size=10, **options):
    (folder / "data").mkdir(exist_ok=True)
    for name, data in contents(format, counts, size).items():
        (folder / "data" / name).write_bytes(data)
    return FORMATS[format][2](ap.files(folder / "data"), **options)


def served(server, format, counts, size=10, **options):
    urls = [server.put(name, data) for name, data in contents(format, counts, size).items()]
    return FORMATS[format][2](ap.files(urls, storage=ap.Storage(hedge=False)), **options)


def kept(folder):
    """Each index there, with what would change if it were written again."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def outcome(pipe, **options):
    """The items, the error that ends them, and the counts of skips."""
    items, error = [], None
    with pipe.loader(**options) as loader:
        try:
            for item in iter(loader):
                items.append(item)
        except ap.Error as raised:
            error = type(raised), str(raised), raised.origin
        stats = loader.stats().values()
    return items, error, [(s.skipped, s.skipped_files) for s in stats if s.skipped and not error]


def require_same(read, folder, **options):
    """`read(on_error=)` must act alike with an index: when it raises or skips, new or kept."""
    for _ in ("built", "kept"):
        expected = outcome(read(on_error="raise"), **options)
        found = outcome(read(on_error="raise").index(folder), **options)
        assert found == expected, (found, expected)
        theirs, ours = [], []
        skipping = outcome(read(on_error=theirs.append), **options)
        found = outcome(read(on_error=ours.append).index(folder), **options)
        assert found == skipping, (found, skipping)
        assert [(type(e), str(e)) for e in ours] == [(type(e), str(e)) for e in theirs]
    return skipping[0], theirs
