"""`Pipeline`: the methods that add a stage, and the ways to run the result."""

from __future__ import annotations

import math
import os
import pickle
import sys
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

import cloudpickle

from asyncpipe import arguments
from asyncpipe.decoders._choice import Decoders
from asyncpipe.decoders._fields import Decode
from asyncpipe.engine.fields import Field
from asyncpipe.engine.items import locate
from asyncpipe.engine.skips import OnError
from asyncpipe.engine.stage import Operator, Stage, StageNames
from asyncpipe.formats.columns import Nulls, checked_nulls
from asyncpipe.formats.csv.layout import CsvOptions
from asyncpipe.formats.records import Member
from asyncpipe.formats.tf_example import checked_features
from asyncpipe.formats.writers import JsonlEncoder, TarEncoder
from asyncpipe.ops.batch.batching import Batch, TimedBatch
from asyncpipe.ops.batch.bucket import Bucket
from asyncpipe.ops.batch.buffered_pack import BufferedPack
from asyncpipe.ops.batch.collate import (
    Collate,
    Pad,
    checked_pad,
    collator_for,
    is_collated,
    placement,
)
from asyncpipe.ops.batch.collator import Collator
from asyncpipe.ops.batch.pack import OVERFLOWS, Pack
from asyncpipe.ops.batch.token_fields import MADE, token_field
from asyncpipe.ops.cache.base import require_keepable
from asyncpipe.ops.cache.materialize import Materialize
from asyncpipe.ops.cache.stage import CacheStage
from asyncpipe.ops.order.block_shuffle import PermuteBlocks
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.order.repeat import Repeat
from asyncpipe.ops.order.sample import Draws, Sampled, cumulative_weights
from asyncpipe.ops.order.shard import Shard, ShardIndexed
from asyncpipe.ops.order.shuffle import Permute, ShuffleBuffer
from asyncpipe.ops.order.split import Route, RouteStage, split
from asyncpipe.ops.order.take import Pick, Skip, SkipIndexed, Take, TakeIndexed, require_fixed_cut
from asyncpipe.ops.readers.decode import gives_batches, max_record_bytes
from asyncpipe.ops.readers.download import Download, Downloader, Extract
from asyncpipe.ops.readers.fetch_clips import ClipFetcher, FetchClips
from asyncpipe.ops.readers.read_archives import ReadArchive, ReadTar
from asyncpipe.ops.readers.read_arrow import ReadArrow, ReadArrowColumns
from asyncpipe.ops.readers.read_bytes import BytesReader, ReadBytes
from asyncpipe.ops.readers.read_json import ReadJson
from asyncpipe.ops.readers.read_parquet import ReadParquet, ReadParquetColumns
from asyncpipe.ops.readers.read_records import ReadRecords, RecordStream
from asyncpipe.ops.readers.read_text import ReadCsv, ReadJsonl, ReadLines
from asyncpipe.ops.readers.read_tfrecord import ReadTfrecord
from asyncpipe.ops.records.folder import IndexOptions
from asyncpipe.ops.records.readers import indexed
from asyncpipe.ops.sources.iterables import with_fixed_iterables
from asyncpipe.ops.summary import FieldStats, Summary, field_stats
from asyncpipe.ops.tokens.write import WriteTokens, checked_options
from asyncpipe.ops.transform.apply import Apply
from asyncpipe.ops.transform.checks import Expect, selected
from asyncpipe.ops.transform.expand import Flatten, Unbatch, children_of
from asyncpipe.ops.transform.join import Join, JoinTable
from asyncpipe.ops.transform.map_each import within_batch
from asyncpipe.ops.transform.map_options import MapOptions, Placement, check_map
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.transform.pipe import Pipe
from asyncpipe.ops.write import Write, WriteRecords, shard_bytes
from asyncpipe.plan import inspection
from asyncpipe.runtime import mistakes
from asyncpipe.runtime.hosting.choice import HostChoice
from asyncpipe.runtime.hosting.link import HostKind
from asyncpipe.runtime.iterator import Pass
from asyncpipe.runtime.loader import Loader
from asyncpipe.runtime.runner import plain_runner
from asyncpipe.storage.download.freshness import Checksum
from asyncpipe.storage.file import DEFAULT_STORAGE, File, Storage, check_storage
from asyncpipe.storage.urls import normalise

if TYPE_CHECKING:
    import torch

    from asyncpipe.adapters.torch.dataset import TorchDataset

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

_DOWNLOAD_CONCURRENCY = 16
_SHUFFLED_INTERLEAVE = 8
_SHUFFLED_GROUPS = 4
_PREFETCH_ITEMS = 16
_BUCKET_BUFFER = 1024
_BUCKET_BATCHES = 16
_ENCODERS: dict[str, Any] = {"write_tar": TarEncoder, "write_jsonl": JsonlEncoder}


class ReadOptions(TypedDict, total=False):
    concurrency: int | None
    on_error: OnError
    storage: Storage | None


class LoaderOptions(TypedDict, total=False):
    seed: int
    rank: int | None
    world_size: int | None
    memory: int | None
    max_skips: int | None
    progress: bool
    debug: bool
    warn_after: float | None
    trace: str | os.PathLike[str] | None
    head_start: bool
    host: Literal["auto", "here", "process"] | HostKind


class Pipeline(Generic[T_co]):
    """An immutable, lazy, picklable description of a stream. Made by `ap.source` or `ap.files`.

    Readers of many records take `interleave`, the number of files that take turns: by default 1,
    or 8 once the files are shuffled.
    """

    def __init__(self, stage: Stage[T_co]) -> None:
        self._stage = stage
        self._loops = 0
        self._cut_by: str | None = None  # Which of `take` and `skip` has been called on it.

    # Reading, decoding and writing files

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
        stage = ReadTar(*self._reading(interleave, storage, on_error), kept, bool(end_marker))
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
        given = [match] if isinstance(match, str) else match
        globs = arguments.names("match", given, "globs like ['*.jpg']")
        stage = ReadArchive(*self._reading(interleave, storage, on_error), globs, bool(end_marker))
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
        reading = self._reading(interleave, storage, on_error)
        return self._then(ReadLines(*reading, arguments.encoding(encoding)), "read_lines")

    def read_jsonl(
        self,
        *,
        encoding: str | None = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[Any]:
        """The JSON value on each line that is not blank."""
        reading = self._reading(interleave, storage, on_error)
        return self._then(ReadJsonl(*reading, arguments.encoding(encoding)), "read_jsonl")

    def read_json(
        self,
        *,
        encoding: str | None = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[Any]:
        """The elements of each file's JSON array, streamed. Any other file gives its one value."""
        reading = self._reading(interleave, storage, on_error)
        return self._then(ReadJson(*reading, arguments.encoding(encoding)), "read_json")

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
            arguments.ordered_names("names", names, "names like ['path', 'label']"),
            None if skip_lines is None else arguments.integer("skip_lines", skip_lines, minimum=0),
            None if quoted is None else bool(quoted),
        )
        reading = self._reading(interleave, storage, on_error)
        return self._then(ReadCsv(*reading, arguments.encoding(encoding), options), "read_csv")

    def read_parquet(
        self,
        *,
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
        shuffle: int | None = None,
        nulls: Nulls = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[dict[str, Any]]:
        """Each row as a dict or, with `batch_size`, dicts of NumPy columns, which is far faster.

        Only `columns` are fetched, if they are given. `shuffle` is a buffer of so many rows, which
        is filled from `interleave` row groups at a time (4 by default), in a shuffled order.
        `nulls` is a number to put in place of nulls, or "mask" to add `<column>_is_null`, or a
        dict of those by column. Without it, a null among integers or booleans is an error.

            ap.files("table/").shuffle().read_parquet(batch_size=4096, shuffle=200_000)
        """
        reading = interleave, storage, on_error
        kinds = ReadParquet, ReadParquetColumns
        return self._table("read_parquet", kinds, columns, batch_size, shuffle, nulls, reading)

    def read_arrow(
        self,
        *,
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
        shuffle: int | None = None,
        nulls: Nulls = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[dict[str, Any]]:
        """The rows of Arrow IPC files and streams, such as `datasets.save_to_disk` writes.

        The options are those of `read_parquet`, with a record batch in place of a row group.

            ap.files("saved/train/data-*.arrow").read_arrow(columns=["text"])
        """
        reading = interleave, storage, on_error
        kinds = ReadArrow, ReadArrowColumns
        return self._table("read_arrow", kinds, columns, batch_size, shuffle, nulls, reading)

    def _table(
        self,
        name: str,
        kinds: tuple[Callable[..., Stage[Any]], Callable[..., Stage[Any]]],
        columns: Iterable[str] | None,
        batch_size: int | None,
        shuffle: int | None,
        nulls: Nulls,
        reading: tuple[int | None, Storage | None, OnError],
    ) -> Pipeline[dict[str, Any]]:
        """`kinds` are a format's stages for rows and for batches of columns."""
        interleave, storage, on_error = reading
        chosen = arguments.names("columns", columns, "names like ['text']")
        if isinstance(shuffle, bool):
            raise TypeError(
                f"shuffle is a number of rows, such as 100_000, or None: not {shuffle}."
            )
        size = arguments.positive_or_none("batch_size", batch_size)
        buffer, nulls = arguments.positive_or_none("shuffle", shuffle), checked_nulls(nulls)
        if size is not None:
            if buffer is not None and interleave is None:
                interleave = _SHUFFLED_GROUPS
            common = self._reading(interleave, storage, on_error)
            return self._then(kinds[1](*common, size, buffer, nulls, chosen), name)
        if buffer is not None:
            raise ValueError(
                "shuffle= is for batches of columns, so give batch_size= too. To shuffle rows, use "
                f"{name}().shuffle({buffer})."
            )
        if nulls is not None:
            raise ValueError(
                "nulls= is for batches of columns, so give batch_size= too. In a row, a null is "
                "None."
            )
        return self._then(kinds[0](*self._reading(interleave, storage, on_error), chosen), name)

    def read_records(
        self,
        fn: Callable[[RecordStream, Any], AsyncIterable[tuple[U, Any]]],
        *,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
        name: str | None = None,
    ) -> Pipeline[U]:
        """The records of each file, in a format of your own.

        `async def fn(stream, position)` yields `(record, position after it)`. A position is JSON
        data, such as an offset, and `fn` is given None at a file's start. `stream` has
        `await size()`, `await read(start, end)` and `chunks(start)`.
        """
        arguments.function("fn", fn, may_yield=True)
        stage: Stage[U] = ReadRecords(*self._reading(interleave, storage, on_error), fn)
        return self._then(stage, f"read_records({_name_of(fn)})", name)

    def read_tfrecord(
        self,
        *,
        parse: bool = True,
        features: Mapping[str, Any] | None = None,
        interleave: int | None = None,
        on_error: OnError = "raise",
        storage: Storage | None = None,
    ) -> Pipeline[Any]:
        """Each `tf.Example` or `SequenceExample` as a dict or, with `parse=False`, as its bytes.

        A feature is an `int64` or `float32` array or a list of bytes, even if it has one value.
        `features` names the ones to keep, each with its type: `bytes`, `str`, `int` or `float` for
        a single value, or a `list[...]` of those. Add `| None` if a record may lack it.

            ap.files("train-*").read_tfrecord(features={"image/encoded": bytes, "label": int})
        """
        if not isinstance(parse, bool):
            raise TypeError(f"parse must be True or False, not {parse!r}.")
        if features is not None and not parse:
            raise ValueError("features= is for parsed records, so leave out parse=False.")
        reading = self._reading(interleave, storage, on_error)
        return self._then(
            ReadTfrecord(*reading, parse, checked_features(features)), "read_tfrecord"
        )

    def index(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        storage: Storage | None = None,
        progress: bool | None = None,
    ) -> Pipeline[T_co]:
        """The records of the reader before it, with a length and random access.

        Each file is indexed on first use, and again if it changes. The indexes are kept in `dir`,
        a folder or a URL that `storage` reaches, or else in your cache folder. `progress` shows a
        bar while they are built: by default, on a terminal.

            ap.files("shards/*.tar").read_tar().index().shuffle()
        """
        check_storage(storage)
        if dir is not None and (not isinstance(dir, (str, os.PathLike)) or dir == ""):
            raise TypeError(f"dir must be the path or URL of a folder, not {dir!r}.")
        options = IndexOptions(None if dir is None else normalise(dir), storage, progress)
        return Pipeline(indexed(self._stage, options))

    def decode(
        self,
        decoders: Decoders = None,
        *,
        field: str | int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[Any]:
        """Each field's bytes as a value, by its extension. It runs in processes by default.

        `decoders` maps a field, an extension, `"image"`, `"audio"` or `"video"` to a function of
        bytes, or to None to leave them. One function takes every field that is bytes, or the one
        `field`. Lists and nested dicts are decoded too, and a decoder that finds no bytes is an
        error. `decoders.video`, and `decoders.audio` with a span, also take files.
        """
        if options.get("batch_size") is not None:
            raise ValueError("decode() takes no batch_size. Small samples travel in chunks anyway.")
        fn = Decode(decoders, field, max_record_bytes(self._stage), gives_batches(self._stage))
        checked = check_map(fn, **{"executor": "process", **options})
        above = self
        if fn.seeks:
            fetch = ClipFetcher(fn.for_surveys())
            above = self._then(
                FetchClips(self._stage, fetch, on_error=checked["on_error"]), "fetch_clips"
            )
        return above._then(
            Map(above._stage, fn, label="decode", draws=fn.may_draw, **checked), "decode"
        )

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
        return self._write("write_tar", pattern, max_count, max_bytes, overwrite, storage)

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
        return self._write("write_jsonl", pattern, max_count, max_bytes, overwrite, storage)

    def write_tokens(
        self,
        pattern: str | os.PathLike[str],
        *,
        field: Field | None = None,
        dtype: Any = None,
        max_count: int | None = None,
        max_bytes: int | None = None,
        overwrite: bool = False,
        storage: Storage | None = None,
    ) -> Coroutine[Any, Any, list[File]]:
        """As `write_tar`, with each item as a document in Megatron's `.bin` and `.idx`.

        An item is a list, array or tensor of integers, or has one in `field`, which for a dict is
        `"input_ids"` by default. `pattern` ends in `.bin`, and those files are returned. Without
        `dtype` it is uint16, or int32 or int64 once a token needs that. With it, a token that does
        not fit is an error.
        """
        kind = partial(WriteTokens, **checked_options(pattern, field, dtype))
        return self._write("write_tokens", pattern, max_count, max_bytes, overwrite, storage, kind)

    # Running your code on items

    @overload
    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        field: Field,
        batch_size: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[Any]: ...

    @overload
    def map(
        self,
        fn: Callable[[list[T_co]], Awaitable[Iterable[U]]],
        *,
        batch_size: int,
        **options: Unpack[MapOptions],
    ) -> Pipeline[U]: ...

    @overload
    def map(
        self,
        fn: Callable[[list[T_co]], Iterable[U]],
        *,
        batch_size: int,
        **options: Unpack[MapOptions],
    ) -> Pipeline[U]: ...

    @overload
    def map(
        self, fn: Callable[[T_co], Awaitable[U]], **options: Unpack[MapOptions]
    ) -> Pipeline[U]: ...

    @overload
    def map(self, fn: Callable[[T_co], U], **options: Unpack[MapOptions]) -> Pipeline[U]: ...

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        executor: Placement = "inline",
        concurrency: int | None = None,
        ordered: bool = True,
        field: Field | None = None,
        batch_size: int | None = None,
        on_error: OnError = "raise",
        retries: int = 0,
        timeout: float | None = None,
        rate: float | None = None,
        name: str | None = None,
    ) -> Pipeline[Any]:
        """`fn` of each item, or of its `field`.

        An async function runs concurrently on the loop. A plain one runs `"inline"`, on a
        `"thread"`, in a `"process"` or on a given pool. With `batch_size`, `fn` maps a list to an
        equally long list. `on_error` is `"raise"`, `"skip"`, or a function that is given the error
        and skips by returning. `timeout` is seconds for each try, and `rate` is calls a second.
        """
        options = check_map(fn, **_keywords(locals(), "fn"))
        return self._then(Map(self._stage, fn, **options), f"map({_name_of(fn)})")

    def filter(
        self,
        fn: Callable[[Any], object],
        *,
        field: Field | None = None,
        batch_size: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[T_co]:
        """The items for which `fn` is true. It takes `map`'s options."""
        checked = check_map(fn, field=field, batch_size=batch_size, **options)
        return self._then(Map(self._stage, fn, filters=True, **checked), f"filter({_name_of(fn)})")

    @overload
    def flat_map(
        self,
        fn: Callable[[T_co], Awaitable[Iterable[U] | AsyncIterable[U]]],
        **options: Unpack[MapOptions],
    ) -> Pipeline[U]: ...

    @overload
    def flat_map(
        self, fn: Callable[[T_co], Iterable[U] | AsyncIterable[U]], **options: Unpack[MapOptions]
    ) -> Pipeline[U]: ...

    @overload
    def flat_map(
        self, fn: Callable[[Any], Any], *, field: Field, **options: Unpack[MapOptions]
    ) -> Pipeline[Any]: ...

    def flat_map(self, fn: Callable[[Any], Any], **options: Any) -> Pipeline[Any]:
        """The items of what `fn` gives for each item: an iterable, async iterable or pipeline.

        With `field`, each of them takes that field's place in a copy of the item.
        """
        if options.get("batch_size") is not None:
            raise ValueError("flat_map() takes no batch_size. Put batch() before it.")
        checked = check_map(fn, True, **options)
        children, field = children_of(fn, checked), checked.pop("field")
        made = self._then(Map[Any](self._stage, children, **checked), f"flat_map({_name_of(fn)})")
        flatten = Flatten(made._stage, field, on_error=checked["on_error"])
        return made._then(flatten, f"items of {made._stage.name}")

    @overload
    def map_each(
        self: Pipeline[Iterable[Any]],
        fn: Callable[[Any], Any],
        *,
        field: Field,
        **options: Unpack[MapOptions],
    ) -> Pipeline[list[Any]]: ...

    @overload
    def map_each(
        self: Pipeline[Iterable[Any]],
        fn: Callable[[Any], Awaitable[U]],
        **options: Unpack[MapOptions],
    ) -> Pipeline[list[U]]: ...

    @overload
    def map_each(
        self: Pipeline[Iterable[Any]], fn: Callable[[Any], U], **options: Unpack[MapOptions]
    ) -> Pipeline[list[U]]: ...

    def map_each(self, fn: Callable[[Any], Any], **options: Any) -> Pipeline[Any]:
        """`fn` of each sample within each batch. `map`'s options count whole batches."""
        if options.get("batch_size") is not None:
            raise ValueError("map_each() takes no batch_size. For a whole batch, use map().")
        checked = check_map(fn, **options)
        each = within_batch(fn, checked.pop("field"))
        stage: Map[Any] = Map(self._stage, each, label="map_each", **checked)
        return self._then(stage, f"map_each({_name_of(fn)})")

    def pipe(
        self, fn: Callable[[AsyncIterator[T_co]], AsyncIterable[U]], *, name: str | None = None
    ) -> Pipeline[U]:
        """A stage of your own: `async def fn(items)`, which yields.

        A resume runs it again from the epoch's start. For one that goes straight on, use `apply`.
        """
        arguments.function("fn", fn, may_yield=True)
        return self._then(Pipe(self._stage, fn), f"pipe({_name_of(fn)})", name)

    def apply(self, operator: Operator[U], *, name: str | None = None) -> Pipeline[U]:
        """A resumable stage of your own: an instance of an `ap.extend.Operator`."""
        stage = Apply.of(self._stage, operator)
        return self._then(stage, f"apply({type(operator).__name__})", name)

    def select(self, *fields: Field) -> Pipeline[Any]:
        """Each item with only these fields: a tuple for positions, and otherwise a dict."""
        if not fields or not all(isinstance(field, (str, int)) for field in fields):
            raise TypeError(f'select() takes fields, as in select("jpg", "cls"), not {fields!r}.')
        stage: Map[Any] = Map(self._stage, partial(selected, fields), label=f"select{fields}")
        return self._then(stage, "select")

    def expect(self, spec: Any, *, on_error: OnError = "raise") -> Pipeline[T_co]:
        """The same items, checked against a type, dtype, shape or test, or a dict of those.

        For example `{"image": (np.uint8, (None, None, 3)), "label": int}`.
        """
        arguments.error_policy(on_error)
        stage = Map[T_co](self._stage, Expect(spec), on_error=on_error, label="expect", checks=True)
        return self._then(stage, "expect")

    def join(
        self,
        table: Mapping[Any, Any] | Pipeline[Any],
        *,
        key: Field | Callable[[Any], Any],
        merge: Callable[[Any, Any], Any] | None = None,
        into: Field | None = None,
        missing: Literal["raise", "skip", "none"] = "raise",
    ) -> Pipeline[Any]:
        """Each item with `table[key(item)]`: by `merge(item, value)`, in its field `into`, or else
        as one dict if both are dicts and as a pair if not. A table may be a pipeline of pairs."""
        if not isinstance(table, (Mapping, Pipeline)):
            raise TypeError(
                f"table must be a dict, or a pipeline of (key, value), not {type(table).__name__}."
            )
        arguments.one_of("missing", missing, ("raise", "skip", "none"))
        arguments.field("into", into)
        if merge is not None:
            arguments.function("merge", merge)
            if into is not None:
                raise ValueError("Give merge or into, not both.")
        stage = Join(self._stage, JoinTable(table), arguments.key("key", key), merge, into, missing)
        return self._then(stage, "join")

    # Choosing items, and their order

    def shuffle(
        self,
        buffer: int | None = None,
        *,
        seed: int | None = None,
        block: int | Literal["auto"] | None = None,
    ) -> Pipeline[T_co]:
        """A new order each epoch: a full permutation, or a shuffle through `buffer` items.

        `block` permutes runs of so many items, and mixes a few runs at a time, or `buffer` items.
        That takes far fewer requests after `index()`. `"auto"` is about 1 MB, or a row group.

        Shuffles of different sources are independent. Two with the same `seed` and `buffer` give
        inputs of one length the same order, which still follows the loader's seed and epoch.
        """
        seed = None if seed is None else arguments.integer("seed", seed)
        if block is not None:
            if isinstance(block, str):
                arguments.one_of("block", block, ("auto",))
            else:
                block = arguments.integer("block", block, minimum=1)
            self._require_indexed("shuffle(block=)", "Put index() after the reader.")
            mixed = arguments.positive_or_none("buffer", buffer)
            return self._then(PermuteBlocks(self._stage, block, mixed, seed=seed), "shuffle")
        if buffer is not None:
            size = arguments.integer("buffer", buffer, minimum=1)
            return self._then(ShuffleBuffer(self._stage, size, seed=seed), "shuffle")
        way_out = "Shuffle before that stage, or give a buffer size: shuffle(1000)."
        self._require_indexed("shuffle()", way_out)
        return self._then(Permute(self._stage, seed=seed), "shuffle")

    def sample(
        self,
        sampler: Iterable[int] | None = None,
        *,
        weights: Iterable[float] | None = None,
        count: int | None = None,
    ) -> Pipeline[T_co]:
        """The items at a sampler's indices, or `count` draws with replacement, by `weights`.

        A torch `Sampler` is seeded for each epoch, and `count` cuts it short.
        """
        self._require_indexed("sample()", "Sample before that stage, or materialize() first.")
        count = None if count is None else arguments.integer("count", count, minimum=0)
        if sampler is not None or weights is not None:
            self._require_allowed("sample")
        if sampler is None:
            if weights is None and count is None:
                raise TypeError("sample() needs a sampler, weights= or count=.")
            totals = None if weights is None else cumulative_weights(weights)
            return self._then(Draws(self._stage, totals, count), "sample")
        if weights is not None:
            raise ValueError("Give a sampler or weights, not both.")
        if isinstance(sampler, Iterator) or not isinstance(sampler, Iterable):
            raise TypeError(
                "sampler must give its indices anew each epoch, as a list or a torch Sampler does, "
                f"which a {type(sampler).__name__} can't."
            )
        stage: Sampled[T_co] = Sampled(self._stage, sampler, count)
        if stage.traits.divides and self._stage.divided:
            raise ValueError("This sampler divides the data among ranks, which is done already.")
        return self._then(stage, "sample")

    def split(
        self,
        fractions: Mapping[str, float],
        *,
        key: Field | Callable[[Any], Any] | None = None,
        seed: int = 0,
    ) -> dict[str, Pipeline[T_co]]:
        """Disjoint parts, the same in every epoch, such as `{"train": 0.9, "val": 0.1}`.

        Items with one `key` share a part, and stay in it as data is added. Without a key, an
        indexed pipeline that is not yet shuffled gives indexed parts of exact sizes.
        """
        if not isinstance(fractions, Mapping):
            raise TypeError(f'fractions must be like {{"train": 0.9, "val": 0.1}}: {fractions!r}.')
        shares = arguments.weights("fractions", fractions.values())
        if not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise ValueError(f"fractions must add up to 1, not {sum(shares):g}.")
        seed = arguments.integer("seed", seed)
        self._require_allowed("split" if key is None else "split by key")
        getter = None if key is None else arguments.key("key", key)
        parts = [self._then(stage, "split") for stage in split(self._stage, shares, getter, seed)]
        if key is None:
            parts = [Pipeline(with_fixed_iterables(part._stage)) for part in parts]
        return dict(zip(fractions, parts, strict=True))

    def route(self, fn: Callable[[T_co], int], n: int) -> tuple[Pipeline[T_co], ...]:
        """`n` pipelines, each of the items for which `fn` gives its number. Each reads all."""
        arguments.plain_function("fn", fn)
        count = arguments.integer("n", n, minimum=1)
        part = partial(RouteStage[T_co], self._stage, filters=True)
        stages = (part(Route(fn, k, count), label=f"route {k} of {count}") for k in range(count))
        return tuple(self._then(stage, f"route({_name_of(fn)})") for stage in stages)

    def take(self, n: int) -> Pipeline[T_co]:
        """The first `n` items."""
        count = arguments.integer("n", n, minimum=0)
        self._refuse_moving_cut("take")
        kind = TakeIndexed if self._stage.indexed else Take
        return self._then(kind(self._stage, count), "take")

    def skip(self, n: int, *, after_shuffle: bool = False) -> Pipeline[T_co]:
        """All but the first `n` items.

        After a shuffle these are other items in each epoch, so `take` and `skip` make no validation
        and training sets there: use `split`. `after_shuffle=True` says that it is meant.
        """
        count = arguments.integer("n", n, minimum=0)
        if count and not after_shuffle:
            self._refuse_moving_cut("skip")
        kind = SkipIndexed if self._stage.indexed else Skip
        return Pipeline(with_fixed_iterables(self._then(kind(self._stage, count), "skip")._stage))

    def repeat(self, times: int | None = None) -> Pipeline[T_co]:
        """So many laps, or laps without end. Each is shuffled and augmented anew."""
        times = None if times is None else arguments.integer("times", times, minimum=0)
        return self._then(Repeat(self._stage, times), "repeat")

    def shard(self) -> Pipeline[T_co]:
        """Marks where the data is divided among ranks. A single rank gets all of it."""
        if self._stage.divided:
            raise ValueError(
                "This pipeline has a shard() or a DistributedSampler already. Data is divided once."
            )
        kind = ShardIndexed if self._stage.indexed else Shard
        return self._then(kind(self._stage, is_users=True), "shard")

    def prefetch(self, items: int | None = None, *, bytes: int | None = None) -> Pipeline[T_co]:
        """Run the stages so far ahead of the rest, by up to so many items and bytes."""
        max_bytes = arguments.positive_or_none("bytes", bytes)
        max_items = arguments.positive_or_none("items", items)
        max_items = max_items or (_PREFETCH_ITEMS if max_bytes is None else sys.maxsize)
        return self._then(Prefetch(self._stage, max_items, max_bytes), "prefetch")

    def materialize(self) -> Pipeline[T_co]:
        """The items so far, made once as epoch 0 and kept in memory, and so indexed."""
        require_keepable(self._stage, "materialize()", read_whole=True)
        return self._then(Materialize(self._stage), "materialize")

    def cache(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | int | None = None,
        check_files: bool = True,
    ) -> Pipeline[T_co]:
        """The items so far, made once as epoch 0 and kept in the folder `path`.

        They are made again when the code, the data or the files above change. `version` stands for
        what can't be fingerprinted, and `check_files=False` takes the files to be unchanged.
        """
        require_keepable(self._stage, "cache()", read_whole=False)
        if not isinstance(version, (str, int, type(None))):
            raise TypeError(f"version must be a string or an integer, not {version!r}.")
        folder = arguments.local_folder("path", path)
        return self._then(CacheStage(self._stage, folder, version, bool(check_files)), "cache")

    # Batches and rows

    def batch(
        self, size: int, *, drop_last: bool = False, max_wait: float | None = None
    ) -> Pipeline[list[T_co]]:
        """Lists of `size` items. The last may be shorter, or is dropped and counted.

        With `max_wait`, a batch goes out that many seconds after its first item, full or not.
        """
        size = arguments.integer("size", size, minimum=1)
        if max_wait is None:
            return self._then(Batch(self._stage, size, bool(drop_last)), "batch")
        if drop_last:
            raise ValueError("max_wait lets any batch be short, so drop_last can't go with it.")
        wait = arguments.seconds("max_wait", max_wait)
        return self._then(TimedBatch(self._stage, size, wait), "batch")

    @overload
    def unbatch(self: Pipeline[Mapping[Any, Any]]) -> Pipeline[dict[Any, Any]]: ...

    @overload
    def unbatch(self: Pipeline[Iterable[U]]) -> Pipeline[U]: ...

    def unbatch(self) -> Pipeline[Any]:
        """The samples of each batch: a list, an array, a dict of those, or what `collate` made."""
        last = [stage for stage in self._stage.chain() if stage.signature][-1]
        stage = Unbatch(self._stage, is_collated(self._stage), not isinstance(last, Collate))
        return self._then(stage, "unbatch")

    def bucket(
        self,
        key: Field | Callable[[T_co], float],
        *,
        size: int | None = None,
        max_tokens: float | None = None,
        buffer: int | None = None,
    ) -> Pipeline[list[T_co]]:
        """Batches of like length, from `buffer` items at a time, in a shuffled order.

        A batch has at most `size` items, and its count times its longest is at most `max_tokens`.
        An item that is longer than that is a batch by itself. Lengths are what `key` gives, so have
        it round up if `collate` will pad to a multiple.
        """
        size = arguments.positive_or_none("size", size)
        most = None if max_tokens is None else arguments.positive_number("max_tokens", max_tokens)
        if size is None and most is None:
            raise TypeError("bucket() needs size= or max_tokens=.")
        pool = arguments.positive_or_none("buffer", buffer)
        pool = pool or max(_BUCKET_BUFFER, _BUCKET_BATCHES * (size or 0))
        pool += -pool % (size or 1)  # So that only the epoch's last batch is short.
        length_of = arguments.key("key", key)
        return self._then(Bucket(self._stage, length_of, size, most, pool), "bucket")

    def pack(
        self,
        length: int,
        *,
        fields: Iterable[str] | None = None,
        overflow: Literal["split", "truncate", "skip", "raise"] = "split",
        pad: Pad = None,
        buffer: int | None = None,
    ) -> Pipeline[dict[str, Any]]:
        """Sequences end to end in rows of `length`, with `position_ids` and `segment_ids`.

        It keeps `input_ids` and every field that has a number for each token, or else `fields`.
        `"split"` carries a sequence over into the next row. The other choices keep each within one
        row, and say what becomes of one that is too long. `pad` is the tokens' pad, or a dict by
        field; otherwise labels get -100 and the rest 0. Without it, a last short row is dropped
        and counted.

        With `buffer`, it holds about that many sequences, and fills each row with whole ones by
        best fit. `"split"` then cuts only a sequence that is too long, into full rows and a rest.
        A sequence is in a row within `max(2 * buffer, length)` inputs.
        """
        arguments.one_of("overflow", overflow, OVERFLOWS)
        names = arguments.names("fields", fields, "names like ['input_ids']")
        buffer = arguments.positive_or_none("buffer", buffer)
        if checked_pad(pad) is None and (buffer or overflow != "split"):
            option = f"buffer={buffer}" if buffer else f"overflow={overflow!r}"
            raise ValueError(f"{option} leaves room at the end of rows. Give pad=.")
        if isinstance(pad, Mapping):
            if (tokens := token_field(names)) not in pad:
                raise ValueError(f"pad has no value for the field {tokens!r}.")
            if names and (unknown := [name for name in pad if name not in (*names, *MADE)]):
                raise ValueError(f"pad has a value for {unknown[0]!r}, which is not in fields.")
        length = arguments.integer("length", length, minimum=1)
        settings = self._stage, length, names, overflow, pad
        stage = Pack(*settings) if buffer is None else BufferedPack(*settings, buffer=buffer)
        return self._then(stage, "pack")

    @overload
    def collate(
        self,
        fn: None = None,
        *,
        pad: Pad = None,
        pad_side: Literal["right", "left"] = "right",
        pad_to_multiple_of: int | None = None,
        lengths: bool = False,
        cu_seqlens: bool = False,
        mask_first_labels: bool | Iterable[str] | None = None,
        to: Literal["torch", "numpy"] = "torch",
        executor: Placement | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
    ) -> Pipeline[Any]: ...

    @overload
    def collate(
        self,
        fn: Callable[[T_co], U],
        *,
        executor: Placement | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
    ) -> Pipeline[U]: ...

    def collate(
        self,
        fn: Callable[[Any], Any] | None = None,
        *,
        pad: Pad = None,
        pad_side: Literal["right", "left"] = "right",
        pad_to_multiple_of: int | None = None,
        lengths: bool = False,
        cu_seqlens: bool = False,
        mask_first_labels: bool | Iterable[str] | None = None,
        to: str = "torch",
        executor: Placement | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
    ) -> Pipeline[Any]:
        """Each batch as tensors or arrays, as torch's `default_collate` makes them, or by `fn`.

        `pad` fills arrays and lists of numbers out to the largest, in every field or in those of a
        dict. Unless the dict says otherwise, labels get -100, masks get 0, and floats get 0 in
        place of the pad token of `input_ids`. `lengths` adds `<field>_lengths` to a dict, and
        elsewhere gives `(padded, lengths)`. `pad_side` and `pad_to_multiple_of` apply to the first
        axis of sequences, and not to fixed-size fields.

        For rows of `pack`, `cu_seqlens` adds that field and `max_seqlen`, as variable-length
        attention takes them. It takes no `pad_side` or `pad_to_multiple_of`. `mask_first_labels`
        sets each sequence's first label to the labels' pad: in `labels` if it is True, as it is by
        default with `cu_seqlens`, or in the fields that it names. With either option, lists of
        numbers become arrays, and packed rows lose an `attention_mask` that only marks padding.

        `fn` has `ap.rng()` for each batch. After a process `map` it runs in a worker, with the
        global generators seeded, and otherwise on a thread. `on_error` skips a whole batch.
        """
        arguments.one_of("to", to, ("torch", "numpy"))
        built_in = collator_for(
            self._stage,
            to,
            pad,
            pad_side,
            pad_to_multiple_of,
            lengths,
            cu_seqlens,
            mask_first_labels,
        )
        if fn is None:
            fn = built_in
        elif built_in != Collator(to):
            raise ValueError(
                "pad, lengths, cu_seqlens and mask_first_labels belong to the built-in collation. "
                "Leave out fn."
            )
        fuses = executor in (None, "process") and concurrency is None and on_error == "raise"
        if executor is None:
            executor, usual = placement(self._stage, fn)
            concurrency = usual if concurrency is None else concurrency
        options = check_map(fn, executor=executor, concurrency=concurrency, on_error=on_error)
        return self._then(Collate(self._stage, fn, fuses=fuses, **options), "collate")

    # Running it

    def loader(
        self,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        memory: int | None = None,
        max_skips: int | None = 100,
        progress: bool = False,
        debug: bool = False,
        warn_after: float | None = None,
        trace: str | os.PathLike[str] | None = None,
        head_start: bool = False,
        host: Literal["auto", "here", "process"] | HostKind = "auto",
    ) -> Loader[T_co]:
        """A `Loader` that runs this. `memory` is the bytes that all look-ahead may hold.

        It gives one rank's share if it is given a `rank`, or if the pipeline has a `shard()`.
        `debug` runs every function in this process, one item at a time, so `breakpoint()` works.
        A wait of `warn_after` seconds is logged, and `trace` is a file to write for Perfetto.
        `head_start` begins each next epoch as the one before it ends, so that no loop waits for it.
        `host` is where the pipeline runs: `"here"`, in a `"process"` of its own, or on a `RayHost`.
        `"auto"` means here, but `to_torch` takes a process if that can't change what happens.
        """
        return Loader(plain_runner(self._stage, **_keywords(locals())))

    def to_torch(
        self,
        *,
        device: str | int | torch.device | None = None,
        pin_memory: bool | Callable[[Any], Any] | None = None,
        prefetch: int = 2,
        transform: Callable[[Any], Any] | None = None,
        shard: bool = True,
        uneven: Literal["pad", "drop", "allow"] = "pad",
        group: torch.distributed.ProcessGroup | None = None,
        rank_timeout: float | None = None,
        **loader_options: Unpack[LoaderOptions],
    ) -> TorchDataset[Any]:
        """A loader that is also a torch `IterableDataset`, with its items on `device`.

        Each rank gets its own share of the data, and `uneven` says how they end together.
        """
        options = _keywords(locals(), "loader_options")
        from asyncpipe.adapters.torch.dataset import TorchDataset

        return TorchDataset(self._stage, **options, **loader_options)

    async def to_list(self) -> list[T_co]:
        """All of epoch 0."""
        async with self._own_loader() as loader:
            return [item async for item in loader]

    async def summarize(self, *, axis: int | None = None) -> dict[Any, Summary]:
        """Each field's figures over epoch 0, for each channel along `axis` if that is given.

        Nested fields are named `"a.b"`, a tuple's by position, and a bare value `"value"`.
        """
        axis = None if axis is None else arguments.integer("axis", axis)
        parts = self.map(partial(field_stats, axis), executor="thread", name="summarize")
        totals: dict[Any, FieldStats] = {}
        async with parts._own_loader() as loader:
            async for part in loader:
                for name, tally in part.items():
                    try:
                        if totals.setdefault(name, tally) is not tally:
                            totals[name].merge(tally, name)
                    except (TypeError, ValueError) as error:
                        raise locate(error, parts._stage.name) from error
        return {name: tally.summary() for name, tally in totals.items()}

    def graph(self, format: Literal["text", "mermaid"] = "text") -> str:
        """The stages as they will run: those that are fused, the shard's place, and their host."""
        where = HostChoice(self._stage, "auto", debug=False).describe()
        return inspection.graph(self._stage, format, f"to_torch() runs it {where}")

    def check(self) -> inspection.Check:
        """What can't be pickled, and what a resume will cost. It reads no data."""
        return inspection.check(self._stage)

    def __getitem__(self, index: int) -> T_co:
        """That item of epoch 0. Each call starts a loader, so it is for a look and not a loop."""
        position = arguments.integer("A pipeline's index", index)
        try:
            self._require_indexed("pipe[i]", "Use next(iter(pipe.skip(i))).")
        except ValueError as error:
            raise TypeError(*error.args) from None
        with self._then(Pick[T_co](self._stage, position), "index")._own_loader() as loader:
            for item in list(iter(loader)):
                return item
        raise IndexError(f"The pipeline has no item {position}.")

    def __iter__(self) -> Iterator[T_co]:
        return self._default_pass()

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self._default_pass()

    def __repr__(self) -> str:
        return f"<Pipeline {' -> '.join(stage.name for stage in self._stage.chain())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # By cloudpickle, so that plain pickle takes lambdas. Sources first, so as not to recurse.
        return _unpickle, (cloudpickle.dumps([*self._stage.chain()]),)

    def _default_pass(self) -> Pass[T_co]:
        if (use := mistakes.use()) != "peek":
            self._loops += 1
            mistakes.warn_if_epoch_repeats(self._stage, self._loops - 1)
        runner = plain_runner(self._stage, hidden=True, warn_of_ranks=use == "loop")
        return Pass(runner, owns_runner=True)

    def _own_loader(self) -> Loader[T_co]:
        """For `to_list` and its like. The user never sees it, so nothing may be left in it."""
        return Loader(plain_runner(self._stage, hidden=True, warn_of_ranks=False))

    def _then(self, stage: Stage[U], default_name: str, name: str | None = None) -> Pipeline[U]:
        wanted = arguments.stage_name(name) or stage.name or default_name
        name = StageNames(self._stage.chain()).unique(wanted)
        number = self._stage.number + (stage.signature is not None)
        return Pipeline(replace(stage, name=name, number=number, input=self._stage.input))

    def _write(
        self,
        name: str,
        pattern: Any,
        max_count: int | None,
        max_bytes: int | None,
        overwrite: bool,
        storage: Storage | None,
        kind: Callable[..., Write] | None = None,
    ) -> Coroutine[Any, Any, list[File]]:
        check_storage(storage)
        if not isinstance(pattern, (str, os.PathLike)):
            raise TypeError(f"{name}() takes a path or a URL, not {type(pattern).__name__}.")
        url = normalise(pattern)
        max_count = arguments.positive_or_none("max_count", max_count)
        max_bytes = arguments.positive_or_none("max_bytes", max_bytes)
        max_bytes = shard_bytes(url, max_count, max_bytes)
        kind = kind or partial(WriteRecords, encoder=_ENCODERS[name])
        stage = kind(
            self._stage, url, max_count, max_bytes, storage or DEFAULT_STORAGE, bool(overwrite)
        )
        return self._then(stage, name).to_list()

    def _reading(
        self, interleave: int | None, storage: Storage | None, on_error: OnError
    ) -> tuple[Stage[Any], int, Storage | None, OnError]:
        """The arguments that every reader of many records begins with."""
        check_storage(storage)
        arguments.error_policy(on_error)
        width = arguments.positive_or_none("interleave", interleave)
        shuffled = any(stage.traits.shuffles for stage in self._stage.chain())
        width = width or (_SHUFFLED_INTERLEAVE if shuffled else 1)
        return self._stage, width, storage, on_error

    def _refuse_moving_cut(self, call: str) -> None:
        require_fixed_cut(self._stage, call, has_other_part=self._cut_by not in (None, call))
        self._cut_by = call

    def _require_allowed(self, call: str) -> None:
        for stage in self._stage.chain():
            if (reason := stage.why_not_before(call)) is not None:
                raise ValueError(reason)

    def _require_indexed(self, call: str, otherwise: str) -> None:
        culprit = self._stage
        while lacking := [stage for stage in culprit.inputs if not stage.indexed]:
            culprit = lacking[0]
        if not self._stage.indexed:
            raise ValueError(
                f"{call} needs random access, which '{culprit.name}' does not give. {otherwise}"
            )


def _keywords(scope: dict[str, Any], *others: str) -> dict[str, Any]:
    """A method's options, from `locals()` on its first line. It lists them so that `help` does."""
    return {name: value for name, value in scope.items() if name not in ("self", *others)}


def _name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def _unpickle(data: bytes) -> Pipeline[Any]:
    return Pipeline(pickle.loads(data)[-1])
