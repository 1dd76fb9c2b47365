"""Reads for a wide `mix`, which has too many files to keep a descriptor open for each."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from asyncpipe.engine.mix_budget import ReaderMemory
from asyncpipe.storage.backends.base import Chunks
from asyncpipe.storage.reading.ranges import Claim
from asyncpipe.storage.reading.signed_links import CONNECTION_BYTES
from asyncpipe.storage.reading.transfer import OVERLAP_BYTES, VersionedObject
from asyncpipe.storage.urls import is_local

_FIRST_BYTES = 64 << 10


async def in_pieces(
    obj: VersionedObject,
    reader_memory: ReaderMemory,
    start: int,
    end: int | None,
    fetch: Callable[[int, int | None], Chunks],
) -> Chunks:
    """Makes one request a piece. Pieces grow to what `reader_memory` allows, or a record needs."""
    mix_budget, position, size, tail = reader_memory.mix_budget, start, _FIRST_BYTES // 2, b""
    is_a_pipe = is_local(obj.file.url) and not obj.file.size and (await obj.look_up()).size is None
    # A signed link may expire between pieces, so keep it open if the budget allows.
    may_stay = (
        obj.is_signed and mix_budget.spare_files > 0 and mix_budget.spare_bytes >= CONNECTION_BYTES
    )
    while not (is_a_pipe or may_stay) and (obj.seeks or not mix_budget.spare_files):
        size = max(
            min(2 * size, reader_memory.piece_bytes), 0 if position else reader_memory.head_bytes
        )
        reader_memory.gave_record = False
        stop = position - position % size + size
        stop = min(stop, end or stop, obj.size or stop)
        if position >= stop:
            return
        async with mix_budget.reads, aclosing(fetch(position - len(tail), stop)) as chunks:
            piece = b"".join([chunk async for chunk in chunks])
        if not piece.startswith(tail):
            raise obj.changed()
        piece, last = piece[len(tail) :], len(piece) - len(tail) < stop - position
        if obj.info is not None and not obj.info.has_version:
            tail = (tail + piece)[-OVERLAP_BYTES:]
        position, reader_memory.sizes["piece"] = position + len(piece), len(piece)
        if piece:
            yield piece
        if last:
            return
    # A pipe, a signed link or a server without ranges can't be reopened cheaply, so it stays open.
    reader_memory.sizes.pop("piece", None)
    reader_memory.reopens = not is_a_pipe
    mix_budget.spare_files -= 1
    mix_budget.spare_bytes -= may_stay * CONNECTION_BYTES
    try:
        async with aclosing(fetch(position, end)) as chunks:
            async for chunk in chunks:
                yield chunk
    finally:
        mix_budget.spare_files += 1
        mix_budget.spare_bytes += may_stay * CONNECTION_BYTES


async def gated(
    gate: asyncio.Semaphore, fetch: Callable[[Claim | None], Chunks], claim: Claim | None
) -> Chunks:
    """Holds a slot of `gate`, except while waiting for memory that other reads must free."""
    held: bool = await gate.acquire()

    def release(hang_up: Callable[[], None]) -> None:
        nonlocal held
        hang_up()
        held = False
        gate.release()

    async def claim_outside(size: int, hang_up: Callable[[], None]) -> None:
        nonlocal held
        assert claim is not None
        await claim(size, partial(release, hang_up))
        held = held or await gate.acquire()

    try:
        async with aclosing(fetch(claim and claim_outside)) as chunks:
            async for chunk in chunks:
                yield chunk
    finally:
        if held:
            gate.release()
