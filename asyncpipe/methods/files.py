"""The methods of `Pipeline` that read, decode and write files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from asyncpipe import arguments
from asyncpipe.decoders._fields import Decode, Decoders
from asyncpipe.engine.skips import OnError
from asyncpipe.engine.stage import Stage
from asyncpipe.formats.csv_layout import CsvOptions
from asyncpipe.formats.records import Member
from asyncpipe.formats.writers import JsonlEncoder, TarEncoder
from asyncpipe.methods.base import Methods, T_co
from asyncpipe.ops.readers.download import Download, Downloader, Extract
from asyncpipe.ops.readers.read_archives import ReadArchive, ReadTar
from asyncpipe.ops.readers.read_bytes import BytesReader, ReadBytes
from asyncpipe.ops.readers.read_parquet import ReadParquet
from asyncpipe.ops.readers.read_text import ReadCsv, ReadJsonl, ReadLines
from asyncpipe.ops.transform.map_options import MapOptions, check_map
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.write import Encoder, Write
from asyncpipe.storage.file import DEFAULT_STORAGE, File, Storage, check_storage
from asyncpipe.storage.freshness import Checksum
from asyncpipe.storage.shard_names import NUMBER, RANK
from asyncpipe.storage.urls import normalise

if TYPE_CHECKING:
    from asyncpipe.pipeline import Pipeline

_DOWNLOAD_CONCURRENCY = 16
_SHUFFLED_INTERLEAVE = 8
_SHARD_BYTES = 10**9


class ReadOptions(TypedDict, total=False):
    concurrency: int | None
    on_error: OnError
    storage: Storage | None


class FileMethods(Methods[T_co]):
    """Readers of many records take `interleave`, the number of files that take turns: by default
    1, or 8 once the files are shuffled."""

    @overload
    def read_bytes(
        self, *, field: None = None, **options: Unpack[ReadOptions]
    ) -> Pipeline[bytes]: ...
    @overload
    def read_bytes(self, *, field: str | int, **options: Unpack[ReadOptions]) -> Pipeline[Any]: ...
    def read_bytes(
        self,
        *,
        field: str | int | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[Any]:
        """Each file's bytes. With `field`, that field of each sample is replaced by its bytes."""
        check_storage(storage)
        read = BytesReader(storage)
        options = check_map(read, field=field, on_error=on_error, concurrency=concurrency)
        return self._then(ReadBytes(self._stage, read, **options), "read_bytes")

    def download(
        self,
        dir: str | os.PathLike[str],
        *,
        checksum: str | Mapping[str, str] | None = None,
        extract: bool = False,
        end_marker: bool = True,
        progress: bool | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[File]:
        """A copy of each file below `dir`, fetched by one process, and again if it changes.

        `checksum` is `"sha256:..."`, or a dict of such by file name or URL. With `extract`, an
        archive gives the files in it. `progress` shows a bar: by default, on a terminal.
        `end_marker` is as in `read_tar`.
        """
        check_storage(storage)
        checksums: Checksum | dict[str, Checksum] | None = None
        if isinstance(checksum, Mapping):
            checksums = {os.fspath(key): Checksum.parse(text) for key, text in checksum.items()}
        elif checksum is not None:
            checksums = Checksum.parse(checksum)
        fetch = Downloader(arguments.local_folder("dir", dir), checksums, progress, storage)
        concurrency = _DOWNLOAD_CONCURRENCY if concurrency is None else concurrency
        options = check_map(fetch, on_error=on_error, concurrency=concurrency)
        copies = self._then(Download(self._stage, fetch, **options), "download")
        if not extract:
            return copies
        return copies._then(Extract(copies._stage, 1, None, on_error, bool(end_marker)), "extract")

    def read_tar(
        self,
        *,
        fields: Iterable[str] | None = None,
        end_marker: bool = True,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[dict[str, Any]]:
        """WebDataset samples: dicts of bytes by extension, with `__key__` and `__url__`.

        `end_marker=False` reads a tar that lacks one. A cut between two members then goes
        unnoticed.
        """
        wanted = arguments.names("fields", fields, "extensions like ['jpg']", may_be_empty=True)
        kept = None if wanted is None else frozenset(f.lower().removeprefix(".") for f in wanted)
        stage = ReadTar(*self._turns(interleave, storage, on_error), kept, bool(end_marker))
        return self._then(stage, "read_tar")

    def read_archive(
        self,
        *,
        match: str | Iterable[str] | None = None,
        end_marker: bool = True,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[Member]:
        """The files in each tar or zip. `match` is one or more globs, whose `*` crosses folders.

        `end_marker` is as in `read_tar`.
        """
        globs = arguments.names(
            "match", [match] if isinstance(match, str) else match, "globs like ['*.jpg']"
        )
        stage = ReadArchive(*self._turns(interleave, storage, on_error), globs, bool(end_marker))
        return self._then(stage, "read_archive")

    def read_lines(
        self,
        *,
        encoding: str | None = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[str]:
        """Each line without its ending, blank ones too."""
        stage = ReadLines(*self._turns(interleave, storage, on_error), arguments.encoding(encoding))
        return self._then(stage, "read_lines")

    def read_jsonl(
        self,
        *,
        encoding: str | None = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[Any]:
        """The JSON value on each line that is not blank."""
        stage = ReadJsonl(*self._turns(interleave, storage, on_error), arguments.encoding(encoding))
        return self._then(stage, "read_jsonl")

    def read_csv(
        self,
        *,
        delimiter: str | None = None,
        columns: Iterable[str] | None = None,
        encoding: str | None = None,
        skip_lines: int | None = None,
        names: Iterable[str] | None = None,
        quoted: bool | None = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[dict[str, str]]:
        """Each row as a dict of text, with only `columns` if they are given.

        The delimiter and the `skip_lines` above the header are worked out for each file. `names`
        stand in for a header. `quoted=False` makes a quote an ordinary sign, and `True` trusts
        quotes even where they join lines of a TSV that could be rows of their own.
        """
        if delimiter is not None and not isinstance(delimiter, str):
            raise TypeError(f"delimiter must be a character, not {delimiter!r}.")
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
            raise ValueError(f"delimiter must be one character, such as ';', not {delimiter!r}.")
        options = CsvOptions(
            delimiter,
            arguments.names("columns", columns, "names like ['path', 'label']"),
            arguments.names("names", names, "names like ['path', 'label']"),
            None if skip_lines is None else arguments.integer("skip_lines", skip_lines, minimum=0),
            None if quoted is None else bool(quoted),
        )
        turns = self._turns(interleave, storage, on_error)
        return self._then(ReadCsv(*turns, arguments.encoding(encoding), options), "read_csv")

    def read_parquet(
        self,
        *,
        columns: Iterable[str] | None = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[dict[str, Any]]:
        """Each row as a dict. Only `columns` are fetched, if they are given."""
        chosen = arguments.names("columns", columns, "names like ['text']")
        stage = ReadParquet(*self._turns(interleave, storage, on_error), chosen)
        return self._then(stage, "read_parquet")

    def decode(
        self,
        decoders: Decoders = None,
        *,
        field: str | int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[Any]:
        """Each field's bytes as a value, by its extension. It runs in processes by default.

        `decoders` maps a field, an extension, `"image"` or `"audio"` to a function of bytes, or to
        None to leave them. One function takes every field that is bytes, or the one `field`.
        Lists and nested dicts are decoded too, and a decoder that finds no bytes is an error.
        """
        if options.get("batch_size") is not None:
            raise ValueError("decode() takes no batch_size. Small samples travel in chunks anyway.")
        name = options.pop("name", None)
        fn = Decode(decoders, field, self._max_record_bytes())
        checked = check_map(fn, **{"executor": "process", **options})  # type: ignore[arg-type]
        return self._then(Map(self._stage, fn, label="decode", **checked), "decode", name)

    def write_tar(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_count: int | None = None,
        max_bytes: int | None = None,
        overwrite: bool = False,
        storage: Storage | None = None,
    ) -> Coroutine[Any, Any, list[File]]:
        """Write epoch 0 as WebDataset shards, named like `"out/train-%06d.tar"`, and return them.

        A shard ends at `max_count` samples or `max_bytes`, which is 1 GB if neither is given.
        Shards of an earlier write that could be left over are an error. With `overwrite`, they
        are removed once all the new ones are whole.
        """
        return self._write(
            TarEncoder, "write_tar", pattern, max_count, max_bytes, overwrite, storage
        )

    def write_jsonl(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_count: int | None = None,
        max_bytes: int | None = None,
        overwrite: bool = False,
        storage: Storage | None = None,
    ) -> Coroutine[Any, Any, list[File]]:
        """As `write_tar`, with each item as a line of JSON."""
        return self._write(
            JsonlEncoder, "write_jsonl", pattern, max_count, max_bytes, overwrite, storage
        )

    def _write(
        self,
        encoder: Callable[[], Encoder],
        name: str,
        pattern: Any,
        max_count: int | None,
        max_bytes: int | None,
        overwrite: bool,
        storage: Storage | None,
    ) -> Coroutine[Any, Any, list[File]]:
        check_storage(storage)
        if not isinstance(pattern, (str, os.PathLike)):
            raise TypeError(f"{name}() takes a path or a URL, not {type(pattern).__name__}.")
        url = normalise(pattern)
        max_count = arguments.positive_or_none("max_count", max_count)
        max_bytes = arguments.positive_or_none("max_bytes", max_bytes)
        if (places := len(NUMBER.findall(url))) == 1:
            max_bytes = max_bytes or (None if max_count else _SHARD_BYTES)
        elif (
            places
            or max_count
            or max_bytes
            or re.search(r"%\d+d\b", url)
            or url.endswith("/")
            or {*"*{"} & {*url.replace(RANK, "").rpartition("/")[2]}
        ):
            raise ValueError(
                "The name needs one place for the shard's number, such as %06d or {:06d}."
            )
        storage = storage or DEFAULT_STORAGE
        stage = Write(self._stage, encoder, url, max_count, max_bytes, storage, bool(overwrite))
        return self._then(stage, name).to_list()

    def _turns(
        self, interleave: int | None, storage: Storage | None, on_error: OnError
    ) -> tuple[Stage[Any], int, Storage | None, OnError]:
        """The arguments that every reader of many records begins with."""
        check_storage(storage)
        arguments.error_policy(on_error)
        width = arguments.positive_or_none("interleave", interleave)
        width = width or (_SHUFFLED_INTERLEAVE if self._shuffled() else 1)
        return self._stage, width, storage, on_error

    def _max_record_bytes(self) -> int | None:
        """The limit of the nearest storage that the data came through."""
        holders = (getattr(stage, "fn", stage) for stage in reversed([*self._stage.chain()]))
        storages = (getattr(holder, "storage", None) for holder in holders)
        return next((s.max_record_bytes for s in storages if isinstance(s, Storage)), None)
