"""The row groups that a reader of columns has open: fetched and decoded ahead, and taken by row."""

import zlib
from collections.abc import Awaitable, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.tasks import Scope
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Item, Items, Origin
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import FormatError, UsageError
from asyncpipe.formats.columns import OBJECTS, ColumnConverter, Columns, Nulls
from asyncpipe.formats.records import in_file
from asyncpipe.storage.file import File

_MOST_THREADS = 8


def arrow_threads(ctx: Context) -> Threads:
    """No more than the cores: each thread keeps memory of its own, and competes for the GIL."""
    resources = ctx.outermost.resources
    return resources.get("arrow", lambda: Threads(min(machine.cores(), _MOST_THREADS)))


@dataclass(frozen=True)
class ArrowRows:
    """Rows `start` to `stop` of a row group, which as a rule has not been fetched yet."""

    file: File
    group: int
    first_row: int  # The group's, in the file.
    start: int
    stop: int
    size: int  # About how many bytes `fetch` holds.
    # Gives the whole group as Arrow record batches, each decoded by a blocking `next`. Their sizes
    # must follow from the file alone, since they decide which rows are lost with a damaged one.
    fetch: Callable[[], Awaitable[Iterator[Any]]]
    kind: str = "Row group"  # What its format calls it.
    nbytes: int = 0  # What has been fetched of it, for `estimate_size`.


class OpenGroup:
    """A task decodes it, one piece ahead of the piece that is being taken."""

    def __init__(
        self,
        ctx: Context,
        stats: StageCounters,
        scope: Scope,
        item: Item[ArrowRows],
        row: int,
        nulls: Nulls,
    ) -> None:
        self._rows, (self.before, self.after), origin = item
        self.file, self.nbytes = self._rows.file, self._rows.size
        self.number: int = self.before[1]  # Among the groups that this reader is given.
        self.row = row  # The next to be taken.
        self.forms: dict[tuple[str, ...], str] = {}  # Known once a row has been taken.
        self.origin: Origin = (*origin[:-1], self._rows.first_row)
        self._piece: Columns = {}
        self._piece_start = self._piece_end = self.row
        self._pieces: Queue[Any] = Queue(1, 1 << 62, stats)
        self._cancel = scope.spawn(self._pieces.fill_and_end, self._decoded(ctx, self.row, nulls))

    @property
    def ended(self) -> bool:
        return self.row == self._rows.stop

    async def take(self, most: int) -> tuple[Columns, int]:
        """At least one row, and their number."""
        if self.row == self._piece_end:
            self._piece = {}
            await self._pieces.wait()
            item = self._pieces.pop()
            assert item is not None
            self._piece, self._piece_end = item[0]
            self._piece_start = self.row
        start, count = self.row - self._piece_start, min(most, self._piece_end - self.row)
        self.row += count
        return {path: column[start : start + count] for path, column in self._piece.items()}, count

    def close(self) -> None:
        self.row, self._piece = self._rows.stop, {}
        self._cancel()

    async def _decoded(self, ctx: Context, row: int, nulls: Nulls) -> Items[tuple[Columns, int]]:
        try:
            pieces = self._converted(await self._rows.fetch(), row, nulls)
            while row < self._rows.stop:
                piece, row = await arrow_threads(ctx).run(next, pieces)
                if row == self._rows.stop:
                    pieces.close()  # Frees the stored bytes while the last piece waits.
                yield (piece, row), None, ()
                del piece
        except FormatError as error:
            error.args = in_file(self.origin[0], error.args[0]).args
            raise

    def _converted(
        self, batches: Iterator[Any], row: int, nulls: Nulls
    ) -> Generator[tuple[Columns, int], None, None]:
        """Each piece from `row` on, with the row after it."""
        convert, end = None, 0
        for batch in batches:
            start, end = end, end + len(batch)
            if end > row:
                convert = convert or ColumnConverter(batch.schema, nulls)
                self.forms, stop = convert.forms, min(end, self._rows.stop)
                try:
                    piece = convert(batch.slice(row - start, stop - row))
                except convert.errors as error:
                    raise FormatError(
                        f"{self._rows.kind} {self._rows.group} holds a bad value ({error})."
                    ) from error
                yield piece, (row := stop)
                del piece


class FormCheck:
    """Refuses a group whose columns differ from those before it. A cursor holds `checksum`."""

    def __init__(self, checksum: int | None) -> None:
        self.checksum = checksum
        self._first: tuple[dict[tuple[str, ...], str], str] | None = None

    def check(self, group: OpenGroup) -> None:
        if self._first is not None and group.forms == self._first[0]:
            return
        checksum = zlib.crc32(ascii(sorted(group.forms.items())).encode())
        if self._first is None and self.checksum in (None, checksum):
            self.checksum, self._first = checksum, (group.forms, group.origin[0])
            return
        how = "Its columns differ from those of the batches before the resume"
        if self._first is not None:
            (forms, url), own = self._first, group.forms
            path = next(path for path in forms | own if forms.get(path) != own.get(path))
            here, there = (each.get(path, "missing") for each in (own, forms))
            how = f"The column {'.'.join(path)!r} is {here} in this file, but {there} in {url}"
            if OBJECTS in (here, there) and "missing" not in (here, there):
                how += (
                    ". A column that is null in every row is often saved with no type, and then "
                    "reads as objects: save such a file again with a schema"
                )
        raise UsageError(
            f"{how}. A batch may have rows of several files, so they must agree. Name those that "
            "do with columns=, or read each kind of file with a pipeline of its own."
        )
