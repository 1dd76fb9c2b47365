"""The command that builds indexes ahead of time."""

from itertools import groupby
from typing import Any

from asyncpipe.cli.data import TEXT_READERS, counted, reader_of
from asyncpipe.cli.listing import Options, listed_files, unfinished_saves
from asyncpipe.errors import Error, escaped
from asyncpipe.sources import source
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import redact

_TAKEN_BY = {
    "encoding": TEXT_READERS,
    "fields": ("tar",),
    "match": ("archive",),
    "columns": ("parquet", "arrow", "csv"),
}


def index(
    urls: list[str],
    format: str | None,
    options: Options,
    dir: str | None,
    skip: bool,
    parse: bool,
    **given: Any,
) -> int:
    """Build the indexes that index() would, so that no job has to wait for them."""

    def reader(file: File) -> str:
        return reader_of(format, file)

    listed = sorted(listed_files(urls, options), key=reader)
    for _, problem, is_refused in unfinished_saves(urls, listed):
        if is_refused:
            raise Error(problem)
    groups = {name: list(group) for name, group in groupby(listed, reader)}
    unknown = groups.pop("bytes", [])
    if format == "bytes":
        raise Error("Whole files need no index. Give another --format.")
    for key, value in given.items():
        if value is not None and groups.keys().isdisjoint(_TAKEN_BY[key]):
            raise Error(f"--{key} is for {' or '.join(_TAKEN_BY[key])} files, and there are none.")
    if not groups:
        raise Error(f"The name of {redact(unknown[0].url)} does not tell its format. Add --format.")
    for name, group in groups.items():
        own = {key: value for key, value in given.items() if name in _TAKEN_BY[key]}
        own |= {"parse": parse} if name == "tfrecord" else {}
        read = getattr(source(group), f"read_{name}")
        pipe = read(on_error="skip" if skip else "raise", **own).index(dir)
        with pipe.loader(world_size=1) as loader:
            records = counted(len(loader), "record")
        print(f"Indexed {records} in {counted(len(group), 'file')} for read_{name}().")
    if unknown:
        example = escaped(redact(unknown[0].url))
        print(f"Left out {counted(len(unknown), 'file')} of no known format, such as {example}.")
    return 0
