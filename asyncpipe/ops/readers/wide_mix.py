"""Reading one file of a wide `mix`, where most files spend most of their time waiting."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Any

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.log import logger
from asyncpipe.engine.mix_budget import ReaderMemory
from asyncpipe.engine.sizes import estimate_size
from asyncpipe.errors import StateError
from asyncpipe.formats.records import BadRecord
from asyncpipe.storage.faults import replaced
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import redact

RECORDS_AHEAD = 1024
_REREADS_TO_WARN = 3


async def read_within_budget(
    ctx: Context,
    records_of: Callable[[Context, File, Any], AsyncGenerator[Any, None]],
    file: File,
    bookmark: Any,
    into: Queue[Any],
    wanted: asyncio.Event,
    files: int,
) -> None:
    """Fills `into` from one of an input's open `files`. `wanted` is set when `into` is empty.

    A waiting reader holds memory, such as a decompressor or a row group. If the mix has no room
    for that, the reader is closed, and later reopened at its bookmark as it would be on a resume.
    """
    assert ctx.input_budget is not None
    mix_budget, reader_memory = ctx.input_budget.mix_budget, ReaderMemory(ctx.input_budget, files)
    ctx = ctx.for_file(reader_memory) if mix_budget.reads_in_pieces else ctx
    rereads, record_bytes = 0, mix_budget.record_bytes
    while True:
        # If even one record is over this file's budget, read nothing until it is needed.
        if record_bytes > reader_memory.memory and not into.starved():
            wanted.clear()
            await wanted.wait()
        record_bytes = 0
        try:
            async with (
                AsyncExitStack() as permit,
                aclosing(records_of(ctx, file, bookmark)) as records,
            ):
                if rereads:  # Few files may reopen at once. The permit is released before a wait.
                    await permit.enter_async_context(mix_budget.rereads)
                async for record, bookmark, version in records:
                    has_room = into.put((record, bookmark, (version,)))
                    has_bookmark = bookmark is not None and type(record) is not BadRecord
                    if not has_room and mix_budget.reads_in_pieces:
                        mix_budget.record_bytes = record_bytes = estimate_size(record)
                    reader_memory.gave_record = True
                    del record
                    if not has_room or len(into) >= ctx.scaled(RECORDS_AHEAD):
                        fits = record_bytes <= reader_memory.memory and reader_memory.may_stay()
                        if not fits and not has_room and has_bookmark and reader_memory.reopens:
                            break
                        if fits or not has_room:
                            await permit.aclose()
                            await (into.wait_until_empty() if has_room else into.wait_for_room())
                    if ctx.pacer.due():
                        await ctx.pacer.pause()
                else:
                    return
        except StateError:
            if rereads:
                raise replaced(redact(file.url)) from None
            raise
        finally:
            reader_memory.release()
        await into.wait_until_empty()
        if (rereads := rereads + 1) == _REREADS_TO_WARN and ctx.memo.first_time(mix_budget.name):
            logger.warning(
                "'%s' has too little memory to keep all its files open, and rereads parts of them, "
                "which is slow. Raise the loader's memory=, or give mix() fewer inputs.",
                mix_budget.name,
            )
