"""Hidden files in an epoch that began in state format 2, when a folder's listing had them.

That epoch's cursors, shuffles and shards count them, so it is finished with them in their places.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeAlias

from asyncpipe.engine.context import Context
from asyncpipe.engine.skips import OnError
from asyncpipe.errors import FormatError
from asyncpipe.formats.records import Bad
from asyncpipe.storage.file import File

_Records: TypeAlias = AsyncGenerator[tuple[Any, Any, str], None]
_Reader: TypeAlias = Callable[[Context, File, Any], _Records]


def hidden_urls(ctx: Context) -> set[str]:
    """Those of this pass that later epochs will leave out."""
    return ctx.once("hidden files", set)


def sparing_hidden(reader: _Reader, on_error: OnError) -> _Reader:
    """Has a hidden file end where it would have ended the pass, which no state can lie beyond."""

    async def until_a_fault(records: _Records) -> _Records:
        with suppress(FormatError):
            async with aclosing(records):
                async for record in records:
                    if type(record[0]) is Bad:
                        return
                    yield record

    def read(ctx: Context, file: File, place: Any) -> _Records:
        records = reader(ctx, file, place)
        return until_a_fault(records) if file.url in hidden_urls(ctx) else records

    return read if on_error == "raise" else reader
