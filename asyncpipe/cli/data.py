"""The commands that read files: `peek` and `verify`."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

from asyncpipe.decoders._fields import Decode
from asyncpipe.engine.skips import OnError
from asyncpipe.errors import Error, escaped
from asyncpipe.formats import codecs
from asyncpipe.formats.json_text import NotJsonLines
from asyncpipe.formats.records import Member
from asyncpipe.pipeline import Pipeline
from asyncpipe.sources import files, source
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.urls import name_of, redact

Options: TypeAlias = list[tuple[str, Any]]

READERS = ("tar", "archive", "jsonl", "csv", "parquet", "lines", "bytes")
_BY_EXTENSION = {
    **dict.fromkeys(["tar", "tgz", "tbz2", "txz"], "tar"),
    **dict.fromkeys(["jsonl", "ndjson"], "jsonl"),
    **dict.fromkeys(["csv", "tsv"], "csv"),
    "zip": "archive",
    "parquet": "parquet",
    "txt": "lines",
}

_PREVIEW = 60
_MAX_FIELDS = 50


def peek(
    urls: list[str],
    format: str | None,
    encoding: str | None,
    options: Options,
    decode: bool,
    count: int,
) -> int:
    """Show the first samples' fields, types and sizes."""
    shown = 0
    for file in files(urls, storage=Storage(dict(options))):
        samples = _samples([file], reader_of(format, file), encoding, "raise")
        for sample in samples.take(count - shown):
            print(escaped(f"sample {shown} (in {redact(file.url)})"))
            problem, decoded = None, sample
            try:
                if decode and not isinstance(sample, (str, list, int, float, type(None))):
                    decoded = Decode(None, None, None)(sample)
            except Error as error:
                problem = error
            print(*_sample_lines(sample, decoded), sep="\n")
            if problem is not None:
                print(escaped(f"  {problem}"))
            shown += 1
        if shown == count:
            break
    if not shown:
        print("There are no samples. For a tar that is no WebDataset shard, add --format archive.")
    return 0


def verify(
    urls: list[str], format: str | None, encoding: str | None, options: Options, decode: bool
) -> int:
    """Read and decode everything, and list the damaged files."""
    listed = list(files(urls, storage=Storage(dict(options))))
    faults: dict[str, int] = {}
    good = 0
    reader_for = partial(reader_of, format)
    for reader, grouped in groupby(sorted(listed, key=reader_for), reader_for):
        group = list(grouped)

        def note(error: Error, group: list[File] = group) -> None:
            assert error.origin is not None
            url = redact(group[error.origin.index].url)
            if url not in faults:
                print(escaped(f"{url}: {error.args[0]}{hint_for(error)}"), flush=True)
            faults[url] = faults.get(url, 0) + 1

        samples = _samples(group, reader, encoding, note)
        if decode and reader in ("tar", "archive", "parquet", "bytes"):
            check = partial(_check, Decode(None, None, None))
            samples = samples.map(check, executor="process", on_error=note)
        shown = bool(sys.stderr and sys.stderr.isatty())
        with samples.loader(max_skips=None, progress=shown) as loader:
            counts = Counter(sample["__url__"] if reader == "tar" else "" for sample in loader)
        good += counts.total()
        for url in (redact(file.url) for file in group if reader == "tar"):
            if url not in counts and url not in faults:
                print(escaped(f"Note: {url} has no WebDataset samples. Try --format archive."))
    found = "no damage"
    if faults:
        found = f"{counted(sum(faults.values()), 'fault')} in {counted(len(faults), 'file')}"
    print(f"Read {counted(good, 'good sample')} from {counted(len(listed), 'file')}: {found}.")
    return 1 if faults else 0


def hint_for(error: Error) -> str:
    """The command-line flag to use, for an error whose advice names a Python argument."""
    if isinstance(error, NotJsonLines):
        return " To read it as one JSON value here, add --format bytes."
    if "read_archive()" in str(error):
        return " Here, that is --format archive."
    return " Here, that is --encoding." if "such as encoding=" in str(error) else ""


def _check(decode: Decode, sample: Any) -> dict[str, Any]:
    """Decodes a sample and returns only its URL, so the values are not sent back by the worker."""
    decode(sample)
    return {"__url__": sample.get("__url__") if isinstance(sample, dict) else None}


def reader_of(format: str | None, file: File) -> str:
    if format:
        return format
    name = name_of(file.url).lower()
    compressed = codecs.by_name(name) is not None
    stem, _, extension = name.rpartition(".")
    if compressed and extension not in _BY_EXTENSION:
        extension = stem.rpartition(".")[2]
        if extension == "json":  # As C4's shards are named.
            return "jsonl"
    return _BY_EXTENSION.get(extension, "bytes")


def _samples(
    group: list[File], reader: str, encoding: str | None, on_error: OnError
) -> Pipeline[Any]:
    if reader != "bytes":
        text = {"encoding": encoding} if reader in ("jsonl", "csv", "lines") else {}
        records: Pipeline[Any] = getattr(source(group), f"read_{reader}")(on_error=on_error, **text)
        return records
    named = source([{"name": name_of(file.url), "data": file} for file in group])
    contents = named.read_bytes(field="data", on_error=on_error)
    # Decoders are chosen by field name, and skip names that start with "__".
    return contents.map(lambda each: {each["name"].lstrip("_"): each["data"]})


def _fields_of(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Member):
        return {"name": sample.name, "data": sample.data}
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}
    return {"value": sample}


def _sample_lines(sample: Any, decoded: Any) -> Iterator[str]:
    """Each field's name, type, size and start, or what its bytes decode to."""
    rows, values = [], _fields_of(decoded)
    fields = _fields_of(sample)
    for name, value in list(fields.items())[:_MAX_FIELDS]:
        result = values.get(name, value)
        changed = type(result) is not type(value)
        shown = f"-> {type(result).__name__} {_preview(result)}" if changed else _preview(value)
        rows.append([escaped(name)[:_PREVIEW], type(value).__name__, _size(value), escaped(shown)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
    if len(fields) > _MAX_FIELDS:
        yield f"  and {len(fields) - _MAX_FIELDS:,} more fields"


def _size(value: Any) -> str:
    units: dict[type, str] = {bytes: "byte", str: "character", list: "item", dict: "field"}
    return counted(len(value), units[type(value)]) if type(value) in units else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _preview(value: Any) -> str:
    if hasattr(value, "sample_rate"):
        return f"{_preview(value.samples)} at {value.sample_rate} Hz"
    if hasattr(value, "shape"):
        return f"{value.dtype} {value.shape}"
    text = repr(value[: 2 * _PREVIEW] if isinstance(value, (bytes, str, list)) else value)
    return text if len(text) <= _PREVIEW else f"{text[: _PREVIEW - 3]}..."
