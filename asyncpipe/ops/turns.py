"""Reading one file of a wide `mix`, where most files spend most of their time waiting."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.crowd import Holding
from asyncpipe.engine.queue import Queue
from asyncpipe.errors import StateError
from asyncpipe.formats.records import Bad
from asyncpipe.storage.faults import replaced
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import redact

RECORDS_AHEAD = 1024
_REREADS_TO_WARN = 3

logger = logging.getLogger("asyncpipe")


async def read_in_turns(
    ctx: Context,
    records_of: Callable[[Context, File, Any], AsyncGenerator[Any, None]],
    file: File,
    place: Any,
    into: Queue[Any],
    files: int,
) -> None:
    """Fills `into` from one of an input's open `files`.

    If there is no room for what its reader holds, such as a decompressor or a row group, it is
    closed while it waits, and then opened again at its place, as a resume would open it.
    """
    assert ctx.seat is not None
    crowd, holding = ctx.seat.crowd, Holding(ctx.seat, files)
    ctx = ctx.for_file(holding) if crowd.tight else ctx
    rereads = 0
    while True:
        try:
            async with AsyncExitStack() as turn, aclosing(records_of(ctx, file, place)) as records:
                if rereads:
                    await turn.enter_async_context(crowd.rereads)
                async for record, place, version in records:
                    has_room = into.put((record, place, (version,)))
                    can_leave = place is not None and type(record) is not Bad
                    del record
                    if has_room and len(into) < ctx.scaled(RECORDS_AHEAD):
                        pass
                    elif holding.may_stay() or not (has_room or can_leave):
                        await turn.aclose()
                        await (into.wait_until_empty() if has_room else into.wait_for_room())
                    elif not has_room:
                        break
                    if ctx.pacer.due():
                        await ctx.pacer.pause()
                else:
                    return
        except StateError:
            if rereads:
                raise replaced(redact(file.url)) from None
            raise
        finally:
            holding.release()
        await into.wait_until_empty()
        if (rereads := rereads + 1) == _REREADS_TO_WARN and crowd.name not in ctx.memo.warned:
            ctx.memo.warned.add(crowd.name)
            logger.warning(
                "'%s' has too little memory to keep all its files open, and rereads parts of them, "
                "which is slow. Raise the loader's memory=, or give mix() fewer inputs.",
                crowd.name,
            )
