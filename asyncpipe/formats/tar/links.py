"""A tar's members, with each hard link given the bytes of the earlier member that it names.

Nothing shows that a member will be linked to, and keeping them all would cost every archive. So
the first link starts a look ahead for the names that links ask for, and a look back for those
members. They alone are kept from then on.
"""

import io
import os
import posixpath
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import IO, TypeAlias

from asyncpipe.errors import FormatError, StorageError
from asyncpipe.formats.plain import Plain
from asyncpipe.formats.tar.parser import Entry, TarParser
from asyncpipe.storage.urls import is_local

# A member's bytes, their place in the spool, or why it has none. None if it is a link to a member
# that was not kept.
Kept: TypeAlias = bytes | range | str | None

_AHEAD_BYTES = 256 << 20
_GROWTH = 8  # Each look goes so much further than the last, so their cost stays in proportion.
_MEMORY_BYTES = 1 << 20
_NAME_BYTES = 200
_REPACK = "Pack the archive again with `tar --hard-dereference`"


class Members:
    """`refusal` is a reason to take no link."""

    def __init__(
        self, plain: Plain, limit: int, wants: Callable[[str], bool] | None, refusal: str = ""
    ) -> None:
        self._plain = plain
        self._ctx = plain.stream.ctx
        self._limit = limit
        self._wants = wants
        self._refusal = refusal
        self._kept: dict[str, Kept] = {}
        self._in_memory = 0
        self._spool: io.BufferedRandom | None = None
        self._has_chains = False

    async def read(
        self, chunks: AsyncIterator[bytes], offset: int, end_marker: bool
    ) -> AsyncGenerator[Entry, None]:
        """`chunks` are the plain bytes from `offset` on."""
        parser = TarParser(offset, self._limit, self._wants)
        try:
            async for chunk in chunks:
                for entry in parser.feed(chunk):
                    if entry.target is not None or self._kept:
                        await self._settle(entry)
                        if self._kept:
                            parser.wants = self._needs
                    yield entry
            parser.close(end_marker)
        finally:
            self._forget()

    async def _settle(self, entry: Entry) -> None:
        wanted = self._is_wanted(entry.name)
        if entry.target is not None and wanted:
            found = await self._find(entry, _normal(entry.target))
            if isinstance(found, str):
                member = f"The member {entry.name!r} at byte {entry.start}"
                entry.problem = f"{member} is a link to {entry.target!r}. {found}"
            elif isinstance(found, range):
                entry.data = await self._ctx.threads.run(_read_range, self._spool, found)
            else:
                entry.data = found
        await self._keep(entry)
        if not wanted:
            entry.data = entry.problem = None
        if self._refusal:
            entry.target = None

    async def _find(self, link: Entry, target: str) -> Kept:
        stream = self._plain.stream
        if self._refusal:
            return self._refusal
        if is_local(stream.file.url) and stream.size is None:
            return f"A pipe can't be read again for it. {_REPACK}, or save it as a file."
        if target not in self._kept:
            await self._gather(link, target)
        if self._kept[target] is None:  # A link to a link, which few tools write.
            self._has_chains = True
            await self._gather(link, target)
        return self._kept[target]

    async def _gather(self, link: Entry, target: str) -> None:
        """Keeps the earlier members that this link and the next ones lead to."""
        self._forget()
        missing = f"No earlier member has that name. {_REPACK}."
        self._kept[target] = missing
        start, end = 0 if self._has_chains else link.start, max(_AHEAD_BYTES, _GROWTH * link.end)
        with suppress(FormatError):  # It is reported when the reader gets there.
            async with aclosing(self._scan(start, end, lambda name: False)) as entries:
                async for entry in entries:
                    if entry.target is not None and (
                        self._has_chains or self._is_wanted(entry.name)
                    ):
                        self._kept[_normal(entry.target)] = missing
        async with aclosing(self._scan(0, link.start, self._is_kept)) as entries:
            async for entry in entries:
                await self._keep(entry)
        self._ctx.hold("links", _MEMORY_BYTES + _NAME_BYTES * len(self._kept))

    async def _scan(
        self, start: int, end: int, wants: Callable[[str], bool]
    ) -> AsyncGenerator[Entry, None]:
        parser, pacer = TarParser(start, self._limit, wants), self._ctx.pacer
        async with aclosing(self._plain.chunks(start)) as chunks:
            async for chunk in chunks:
                for entry in parser.feed(chunk[: end - start]):
                    yield entry
                    if pacer.due():
                        await pacer.pause()
                if (start := start + len(chunk)) >= end:
                    return

    async def _keep(self, entry: Entry) -> None:
        if (name := _normal(entry.name)) not in self._kept:
            return
        if entry.target is not None:
            self._kept[name] = self._kept.get(_normal(entry.target))
        elif entry.data is None:
            self._kept[name] = entry.problem
        elif self._in_memory + len(entry.data) <= _MEMORY_BYTES:
            self._in_memory += len(entry.data)
            self._kept[name] = entry.data
        else:
            try:
                self._spool = self._spool or await self._ctx.threads.open(_new_spool)
                self._kept[name] = await self._ctx.threads.run(_append, self._spool, entry.data)
            except OSError as error:
                raise StorageError(
                    f"Could not keep {entry.name!r} for the links to it: {error.strerror}. Set "
                    "TMPDIR to a folder with more room."
                ) from error

    def _forget(self) -> None:
        spool, self._spool, self._kept, self._in_memory = self._spool, None, {}, 0
        if spool is not None:
            with suppress(OSError):  # What it could not flush is no longer wanted.
                spool.close()

    def _is_wanted(self, name: str) -> bool:
        return self._wants is None or self._wants(name)

    def _is_kept(self, name: str) -> bool:
        return _normal(name) in self._kept

    def _needs(self, name: str) -> bool:
        return self._is_wanted(name) or self._is_kept(name)


def _normal(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _new_spool() -> io.BufferedRandom:
    return tempfile.TemporaryFile(prefix="asyncpipe-")


def _append(spool: IO[bytes], data: bytes) -> range:
    start = spool.seek(0, os.SEEK_END)
    spool.write(data)
    spool.flush()
    return range(start, start + len(data))


def _read_range(spool: IO[bytes] | None, place: range) -> bytes:
    assert spool is not None
    spool.seek(place.start)
    return spool.read(len(place))
