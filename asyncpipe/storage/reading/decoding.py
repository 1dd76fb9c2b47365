"""Streams an object's content, undoing its Content-Encoding if it has one."""

from collections.abc import Callable
from contextlib import aclosing

from asyncpipe.storage.backends.base import CHUNK_BYTES, Chunks
from asyncpipe.storage.backends.content_encoding import ContentDecoder, codings, should_decode
from asyncpipe.storage.reading.transfer import VersionedObject

# Fixed steps bound each call's output, and a damaged object gives the same bytes on every run.
_STEP_BYTES = 16 << 10
_ZSTD_STEP_BYTES = 4 << 10  # zstd can expand 32,000 times, and gzip only 1,000.
_HEAD_BYTES = 160 << 10  # Holds the first block of any zstd frame.


async def content(
    obj: VersionedObject, stored: Callable[[int, int | None], Chunks], start: int, end: int | None
) -> Chunks:
    """`[start:end]` of the content. Only a reply shows if it is encoded, and sets `obj.decoded`."""
    span = (0, None) if obj.decoded else (start, end)
    async with aclosing(stored(*span)) as raw:
        head = await anext(raw, b"")
        names = codings(obj.info.encoding) if obj.info is not None else []
        if names and obj.decoded is None and span == (0, None):
            while len(head) < _HEAD_BYTES and (more := await anext(raw, b"")):
                head += more
            obj.decoded = await obj.ctx.threads.run(should_decode, head, names, obj.file.url)
        if not names or obj.decoded is False:
            while head:
                yield head
                head = await anext(raw, b"")
            return
        if span == (0, None):
            pieces, at = raw, 0
            for name in names:
                pieces, head = _decoded(obj, name, head, pieces), b""
            async with aclosing(pieces):
                async for piece in pieces:
                    if wanted := piece[max(0, start - at) : None if end is None else end - at]:
                        yield wanted
                    at += len(piece)
                    if end is not None and at >= end:
                        break
            return
    # A range of an encoded object is useless, so start again from byte 0.
    if obj.decoded is None:
        async with aclosing(content(obj, stored, 0, None)) as probe:
            await anext(probe, b"")
    async with aclosing(content(obj, stored, start, end)) as chunks:
        async for chunk in chunks:
            yield chunk


async def _decoded(obj: VersionedObject, coding: str, head: bytes, rest: Chunks) -> Chunks:
    decoder = ContentDecoder(coding, obj.file.url)
    step = _ZSTD_STEP_BYTES if coding == "zstd" else _STEP_BYTES
    obj.ctx.hold("decoder", _HEAD_BYTES)
    async with aclosing(rest):
        while head := head or await anext(rest, b""):
            while len(head) < step and (more := await anext(rest, b"")):
                head += more
            usable = len(head) - len(head) % step or len(head)
            for at in range(0, usable, step):
                plain = await obj.ctx.threads.run(decoder.feed, head[at : at + step])
                for cut in range(0, len(plain), CHUNK_BYTES):
                    yield plain[cut : cut + CHUNK_BYTES]
            head = head[usable:]
    decoder.end()
