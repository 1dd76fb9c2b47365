"""Decodes and validates Arrow record batches, in any order. Every call here blocks."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.engine.extras import need
from asyncpipe.errors import Error, FormatError, MissingPackageError
from asyncpipe.formats.arrow.messages import MARKER, V5, IpcMessage, MessageHeader
from asyncpipe.formats.arrow.sizes import Sizes, row_sizes, slice_ends
from asyncpipe.formats.columns import NEEDS_PANDAS
from asyncpipe.formats.partition_columns import PartitionColumns
from asyncpipe.formats.records import MAX_INFLATED_BYTES, MAX_MEMBER_BYTES
from asyncpipe.formats.row_groups import MAX_INFLATION, ROW_COPIES, DecodeLimits, GroupRows
from asyncpipe.storage.partitions import Partition

# The most rows and bytes in a slice. Making Python objects holds the GIL, so those are short.
_FOR_ROWS, _FOR_COLUMNS = (256, 256 << 10), (1 << 16, 4 << 20)


class FetchedBatch(NamedTuple):
    number: int
    message: IpcMessage
    # By id: the message that sets a dictionary, and then those that add to it.
    dictionaries: Mapping[int, Sequence[IpcMessage]]

    @property
    def name(self) -> str:
        return f"Record batch {self.number}, at byte {self.message.header.start},"


def too_large_batch(what: str, limit: int) -> str:
    return (
        f"{what} is over the limit of {limit:,} bytes. Write the file in smaller record batches, "
        "read fewer columns=, or raise the limit: storage=ap.Storage(max_record_bytes=...)."
    )


class _MessageFeed:
    """The file that pyarrow reads. It has only the messages that it is given, and copies none."""

    closed = False

    def __init__(self) -> None:
        self._parts: deque[memoryview] = deque()

    def add(self, header: MessageHeader, body: memoryview) -> None:
        prefix = MARKER + len(header.data).to_bytes(4, "little")
        self._parts += (memoryview(prefix), memoryview(header.data), body)

    def read_buffer(self, count: int) -> memoryview:
        while self._parts and not len(self._parts[0]):
            self._parts.popleft()
        part = self._parts.popleft() if self._parts else memoryview(b"")
        if len(part) > count:
            self._parts.appendleft(part[count:])
        return part[:count]

    def read(self, count: int) -> bytes:
        return bytes(self.read_buffer(count))

    def close(self) -> None:
        """It holds nothing open."""


class _StreamDecoder:
    """pyarrow's reader of a stream. It is given only the dictionaries that it lacks."""

    def __init__(self, arrow: Any, schema: MessageHeader, fields: list[int] | None) -> None:
        self._arrow, self._feed = arrow, _MessageFeed()
        self._feed.add(schema, memoryview(b""))
        options = arrow.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        self.reader = arrow.ipc.open_stream(arrow.PythonFile(self._feed, "r"), options=options)
        self._has: dict[int, Sequence[IpcMessage]] = {}

    def decode(self, fetched: FetchedBatch) -> Any:
        """Later additions to a dictionary stay in place if the batch does not point into them.
        Or else each batch of a shuffled stream would need all the earlier ones again."""
        batch = self._read(fetched, keeps_later=True)
        wanted = fetched.dictionaries
        if all(len(self._has[id]) == len(messages) for id, messages in wanted.items()):
            return batch
        # pyarrow does not say which id an array has. Its dictionary's length narrows that down.
        bounds: dict[int, int] = {}
        for id, messages in wanted.items():
            length, own = _entries_in(self._has[id]), _entries_in(messages)
            bounds[length] = min(own, bounds.get(length, own))
        for array in (each for column in batch.columns for each in self._coded_in(column)):
            indices = array.indices.drop_null().to_numpy()
            if len(indices) and indices.max() >= bounds.get(len(array.dictionary), 0):
                return self._read(fetched, keeps_later=False)
        return batch

    def _coded_in(self, array: Any) -> Iterator[Any]:
        arrow, array = self._arrow, getattr(array, "storage", array)
        if isinstance(array, arrow.DictionaryArray):
            yield array
            yield from self._coded_in(array.dictionary)
        elif isinstance(array, (arrow.StructArray, arrow.UnionArray)):
            for number in range(array.type.num_fields):
                yield from self._coded_in(array.field(number))
        elif array.type.num_fields:
            yield from self._coded_in(array.values)

    def _read(self, fetched: FetchedBatch, keeps_later: bool) -> Any:
        """pyarrow's reader checks no buffer, and bad offsets would crash whatever follows them."""
        new: list[IpcMessage] = []
        for id, messages in fetched.dictionaries.items():
            has = self._has.get(id, ())
            is_same = bool(has) and has[0].header.start == messages[0].header.start
            kept = len(has) if is_same and (keeps_later or len(has) <= len(messages)) else 0
            if kept < len(messages):
                new += messages[kept:]
                self._has[id] = messages
        for message in (*sorted(new, key=lambda each: each.header.start), fetched.message):
            self._feed.add(message.header, message.body)
        batch = self.reader.read_next_batch()
        batch.validate(full=bool(new) or not self._has)
        for column in batch.columns if self._has and not new else ():
            if isinstance(column, self._arrow.DictionaryArray):  # Its entries have been checked.
                column.indices.validate(full=True)
                self._arrow.DictionaryArray.from_arrays(column.indices, column.dictionary)
            else:
                column.validate(full=True)
        return batch


class BatchDecoder:
    """For one file. Several threads may use it at once."""

    def __init__(
        self,
        schema: MessageHeader,
        columns: Sequence[str] | None,
        partition: Partition,
        max_bytes: int | None,
        memory: int,
        open_files: int,
    ) -> None:
        """The arguments are as for `ParquetReader`."""
        self._arrow = need("pyarrow", "Arrow")
        self._schema = schema
        self._user_limit, self.limit = max_bytes or 0, max_bytes or MAX_MEMBER_BYTES
        self._memory = max(memory, MAX_INFLATED_BYTES) // open_files
        self._idle: list[_StreamDecoder] = []
        with _as_damage("Its schema"):
            fields = list(_StreamDecoder(self._arrow, schema, None).reader.schema)
            names = [field.name for field in fields]
            self._layouts = [self._layout_of(field.type) for field in fields]
            self._partition = PartitionColumns(partition, names, columns)
            self._parts = None if columns is None else self._parts_for(columns, fields)
            chosen = [
                n for n, name in enumerate(names) if self._parts is None or name in self._parts
            ]
            self._refuse_repeats([fields[n] for n in chosen])
        self._fields = None if len(chosen) == len(fields) else chosen
        self.reads_all = self._fields is None

    def buffers_needed(self, header: MessageHeader) -> np.ndarray[Any, Any] | None:
        """A flag for each buffer of a record batch, or None for all. It is quick."""
        if self._fields is None:
            return None
        views = iter(header.view_buffers)
        counts = [own + sum(next(views, 0) for _ in range(n)) for own, n in self._layouts]
        if sum(counts) != len(header.buffers) or min(counts) < 0:
            return None  # Then pyarrow says what is wrong.
        chosen = np.zeros(len(counts), bool)
        chosen[self._fields] = True
        return chosen.repeat(counts)

    def rows(self, fetched: FetchedBatch, skip: int) -> Iterator[Iterable[dict[str, Any]]]:
        """The rows after the first `skip`, a few at a time."""
        for batch in self._slices(fetched, skip, *_FOR_ROWS):
            yield self._as_dicts(fetched.name, batch)

    def record_batches(self, fetched: FetchedBatch) -> Iterator[Any]:
        """Slices whose sizes follow from the file alone."""
        return map(self._partition.add_to_batch, self._slices(fetched, 0, *_FOR_COLUMNS))

    def whole(self, fetched: FetchedBatch) -> GroupRows:
        batch, sizes = self._decode(fetched)
        table, name = self._arrow.table(batch), fetched.name
        if np.sum(np.broadcast_to(sizes, len(batch))) <= self.limit:
            table = self._without_views(table)
        return GroupRows(table, lambda rows: self._as_dicts(name, rows))

    def _slices(self, fetched: FetchedBatch, start: int, *most: int) -> Iterator[Any]:
        batch, sizes = self._decode(fetched)
        for end in slice_ends(sizes, len(batch), *most):
            if end > start:
                yield batch.slice(start, end - start)
                start = end

    def _decode(self, fetched: FetchedBatch) -> tuple[Any, Sizes]:
        dictionaries = (each for messages in fetched.dictionaries.values() for each in messages)
        messages, rows = [fetched.message, *dictionaries], fetched.message.header.rows
        stored = sum(len(each.body) for each in messages)
        # A column of nulls has no bytes, however long it is.
        inflated = max(rows // 8, sum(each.inflated_bytes for each in messages))
        if inflated > self.limit:
            raise FormatError(too_large_batch(f"{fetched.name} once inflated,", self.limit))
        allowed = max(MAX_INFLATION * stored, self._user_limit)
        room, room_for_a_row = (max(allowed, self._memory // n) for n in (1, ROW_COPIES))
        DecodeLimits(self.limit, room, room).check(f"Record batch {fetched.number}", inflated)
        with _as_damage(fetched.name):
            batch = self._chosen_columns(fetched)
            sizes = row_sizes(self._arrow, batch)
        limits = DecodeLimits(max(self.limit, MAX_MEMBER_BYTES), room_for_a_row, room_for_a_row)
        limits.check(f"A row in record batch {fetched.number}", int(np.max(sizes)))
        return batch, sizes

    def _chosen_columns(self, fetched: FetchedBatch) -> Any:
        arrow = self._arrow
        if self._fields == []:  # pyarrow would take that for all.
            return arrow.record_batch([arrow.nulls(fetched.message.header.rows)], [""]).select([])
        try:
            decoder = self._idle.pop()
        except IndexError:
            decoder = _StreamDecoder(arrow, self._schema, self._fields)
        batch = decoder.decode(fetched)
        self._idle.append(decoder)  # Not after an error, which leaves its state unknown.
        if not self._parts:
            return batch
        arrays = [self._pruned(batch.column(name), part) for name, part in self._parts.items()]
        return arrow.record_batch(arrays, list(self._parts))

    def _as_dicts(self, name: str, batch: Any) -> Iterable[dict[str, Any]]:
        """If Python can't hold a value, such as the year 10000, the rows before it come first."""
        try:
            with _as_damage(name):
                return self._partition.add_to_rows(batch)
        except FormatError:
            if len(batch) == 1:
                raise
        return (row for n in range(len(batch)) for row in self._as_dicts(name, batch.slice(n, 1)))

    def _parts_for(self, columns: Sequence[str], fields: list[Any]) -> dict[str, Any]:
        """The chosen columns, each with None for all of it, or else its chosen fields likewise."""
        parts: dict[str, Any] = {}
        for name in (name for name in columns if name not in self._partition.values):
            if (path := self._path_to(name, fields)) is None:
                there = [*(field.name for field in fields), *self._partition.offered]
                raise FormatError(f"It has no column {name!r}. Its columns are {there}.")
            within = parts
            for key in path[:-1]:
                within = {} if within.get(key, {}) is None else within.setdefault(key, {})
            within[path[-1]] = None
        return parts

    def _path_to(self, name: str, fields: Iterable[Any]) -> list[str] | None:
        for field in sorted(fields, key=lambda field: field.name != name):
            if field.name == name:
                return [name]
            kind, rest = _stored_as(field.type), name.removeprefix(f"{field.name}.")
            is_within = rest != name and self._arrow.types.is_struct(kind)
            if is_within and (path := self._path_to(rest, kind)):
                return [field.name, *path]
        return None

    def _pruned(self, array: Any, part: dict[str, Any] | None) -> Any:
        if part is None:
            return array
        array = getattr(array, "storage", array)
        names = [field.name for field in array.type if field.name in part]
        fields = [self._pruned(array.field(name), part[name]) for name in names]
        return self._arrow.StructArray.from_arrays(fields, names, mask=array.is_null())

    def _refuse_repeats(self, fields: list[Any]) -> None:
        """Reading each name also shows one that is not UTF-8."""
        for name, count in Counter(field.name for field in fields).items():
            if count > 1:
                raise FormatError(
                    f"It has {count} columns named {name!r}, and a dict can hold only one. Rename "
                    "them, or leave them out with columns=."
                )
        for kind in (_stored_as(field.type) for field in fields):
            if self._arrow.types.is_struct(kind):
                self._refuse_repeats(list(kind))

    def _layout_of(self, kind: Any) -> tuple[int, int]:
        """How many buffers a column always has, and how many of its parts have any number more."""
        types, kind = self._arrow.types, _stored_as(kind)
        own = kind.num_buffers
        if types.is_null(kind) or types.is_run_end_encoded(kind):
            own = 0
        elif types.is_union(kind) and self._schema.version >= V5:
            own -= 1
        inner = [self._layout_of(kind.field(n).type) for n in range(kind.num_fields)]
        is_view = str(kind) in ("string_view", "binary_view")
        return own + sum(n for n, _ in inner), is_view + sum(n for _, n in inner)

    def _without_views(self, table: Any) -> Any:
        """Arrow can't `take` rows of string views, which are what Polars writes."""
        arrow = self._arrow

        def plain(field: Any) -> Any:
            kind = field.type
            if str(kind) in ("string_view", "binary_view"):
                kind = arrow.type_for_alias(f"large_{str(kind).removesuffix('_view')}")
            elif arrow.types.is_struct(kind):
                kind = arrow.struct(map(plain, kind))
            elif arrow.types.is_large_list(kind):
                kind = arrow.large_list(plain(kind.value_field))
            elif arrow.types.is_list(kind):
                kind = arrow.list_(plain(kind.value_field))
            return field.with_type(kind)

        for number, field in enumerate(table.schema):
            if (other := plain(field)).type != field.type:
                table = table.set_column(number, other, table.column(number).cast(other.type))
        return table


def _entries_in(messages: Sequence[IpcMessage]) -> int:
    return sum(each.header.rows for each in messages)


def _stored_as(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


@contextmanager
def _as_damage(what: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # An extension type's own code may raise anything.
        if "install pandas" in str(error):
            raise MissingPackageError(NEEDS_PANDAS) from None
        raise FormatError(f"{what} can't be read ({str(error).strip()}).") from error
