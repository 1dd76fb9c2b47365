"""Hidden files in an epoch that release 0.1.0 began, whose listings included them.

That epoch's cursors, shuffles and shards count those files, so it is finished with them.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.errors import FormatError
from asyncpipe.formats.records import BadRecord


def hidden_urls(ctx: Context) -> set[str]:
    """The files of this pass that later epochs will leave out."""
    return ctx.once("hidden files", set)


async def until_damaged(records: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Ends a hidden file where the release would have raised. No saved state lies beyond that."""
    with suppress(FormatError):
        async with aclosing(records):
            async for record in records:
                if type(record[0]) is BadRecord:
                    return
                yield record
