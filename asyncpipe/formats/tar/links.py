"""Reads a tar's members, and gives each hard link the bytes of the earlier member that it names.

Nothing marks a member as the target of a later link, and keeping all members would slow every
archive. So at the first link the reader scans ahead to learn which names are linked to, and scans
again from the start to collect those members. From then on it keeps only the members so named.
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
from asyncpipe.formats.tar.parser import TarEntry, TarParser
from asyncpipe.storage.urls import is_local

# A target's bytes, their range in the spool file, or the reason why it can't be read. None if the
# target is itself a link, to a member that was not kept.
LinkTarget: TypeAlias = bytes | range | str | None

_AHEAD_BYTES = 256 << 20
_GROWTH = 8  # Each scan goes this many times further than the last, so the total cost is linear.
_MEMORY_BYTES = 1 << 20  # Targets beyond this go to a temporary file, the spool.
_NAME_BYTES = 200  # An estimate of the memory for each target's name.
_REPACK = "Pack the archive again with `tar --hard-dereference`"
NO_TARGET = f"No earlier member has that name. {_REPACK}."


class TarReader:
    """If `refusal` is set, no link is resolved: each becomes a bad record with that reason."""

    def __init__(
        self, plain: Plain, limit: int, wants: Callable[[str], bool] | None, refusal: str
    ) -> None:
        self._plain = plain
        self._ctx = plain.stream.ctx
        self._limit = limit
        self._wants = wants
        self._refusal = refusal
        self._targets: dict[str, LinkTarget] = {}
        self._in_memory = 0
        self._spool: io.BufferedRandom | None = None
        self._has_chains = False

    async def read(
        self, chunks: AsyncIterator[bytes], offset: int, end_marker: bool
    ) -> AsyncGenerator[TarEntry, None]:
        """`chunks` are the plain bytes from `offset` on. A generator of them is closed."""
        parser = TarParser(offset, self._limit, self._wants)
        try:
            async for chunk in chunks:
                for entry in parser.feed(chunk):
                    if entry.target is not None or self._targets:
                        await self._resolve(entry)
                        if self._targets:
                            parser.wants = lambda n: self._is_wanted(n) or self._is_target(n)
                    yield entry
            parser.close(end_marker)
        finally:
            self._clear()
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def _resolve(self, entry: TarEntry) -> None:
        wanted = self._is_wanted(entry.name)
        if entry.target is not None and wanted:
            found = await self._find(entry, normalised(entry.target))
            if isinstance(found, str):
                entry.problem = link_problem(entry, found)
            elif isinstance(found, range):
                entry.data = await self._ctx.threads.run(_read_range, self._spool, found)
            else:
                entry.data = found
        await self._keep(entry)
        if not wanted:
            entry.data = entry.problem = None
        if self._refusal:
            entry.target = None

    async def _find(self, link: TarEntry, target: str) -> LinkTarget:
        stream = self._plain.stream
        if self._refusal:
            return self._refusal
        if is_local(stream.file.url) and stream.size is None:
            return f"A pipe can't be read again for it. {_REPACK}, or save it as a file."
        if target not in self._targets:
            await self._collect_targets(link, target)
        if self._targets[target] is None:  # A link to a link, which few tools write.
            self._has_chains = True
            await self._collect_targets(link, target)
        return self._targets[target]

    async def _collect_targets(self, link: TarEntry, target: str) -> None:
        """Finds the targets of this link and the following ones, and keeps those already passed."""
        self._clear()
        self._targets[target] = NO_TARGET
        start, end = 0 if self._has_chains else link.start, max(_AHEAD_BYTES, _GROWTH * link.end)
        with suppress(FormatError):  # It is reported when the reader gets there.
            async with aclosing(self._scan(start, end, lambda name: False)) as entries:
                async for entry in entries:
                    if entry.target is not None and (
                        self._has_chains or self._is_wanted(entry.name)
                    ):
                        self._targets[normalised(entry.target)] = NO_TARGET
        async with aclosing(self._scan(0, link.start, self._is_target)) as entries:
            async for entry in entries:
                await self._keep(entry)
        self._ctx.hold("links", _MEMORY_BYTES + _NAME_BYTES * len(self._targets))

    async def _scan(
        self, start: int, end: int, wants: Callable[[str], bool]
    ) -> AsyncGenerator[TarEntry, None]:
        parser, pacer = TarParser(start, self._limit, wants), self._ctx.pacer
        async with aclosing(self._plain.chunks(start)) as chunks:
            async for chunk in chunks:
                for entry in parser.feed(chunk[: end - start]):
                    yield entry
                    if pacer.due():
                        await pacer.pause()
                if (start := start + len(chunk)) >= end:
                    return

    async def _keep(self, entry: TarEntry) -> None:
        if (name := normalised(entry.name)) not in self._targets:
            return
        if entry.target is not None:
            self._targets[name] = self._targets.get(normalised(entry.target))
        elif entry.data is None:
            self._targets[name] = entry.problem
        elif self._in_memory + len(entry.data) <= _MEMORY_BYTES:
            self._in_memory += len(entry.data)
            self._targets[name] = entry.data
        else:
            try:
                self._spool = self._spool or await self._ctx.threads.open(tempfile.TemporaryFile)
                self._targets[name] = await self._ctx.threads.run(_append, self._spool, entry.data)
            except OSError as error:
                raise StorageError(
                    f"Could not keep {entry.name!r} for the links to it: {error.strerror}. Set "
                    "TMPDIR to a folder with more room."
                ) from error

    def _clear(self) -> None:
        spool, self._spool, self._targets, self._in_memory = self._spool, None, {}, 0
        if spool is not None:
            with suppress(OSError):  # A failed flush does not matter: the data is being discarded.
                spool.close()

    def _is_wanted(self, name: str) -> bool:
        return self._wants is None or self._wants(name)

    def _is_target(self, name: str) -> bool:
        return normalised(name) in self._targets


def link_problem(link: TarEntry, reason: str) -> str:
    return f"The member {link.name!r} at byte {link.start} is a link to {link.target!r}. {reason}"


def normalised(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _append(spool: IO[bytes], data: bytes) -> range:
    start = spool.seek(0, os.SEEK_END)
    spool.write(data)
    spool.flush()
    return range(start, start + len(data))


def _read_range(spool: IO[bytes] | None, span: range) -> bytes:
    assert spool is not None
    spool.seek(span.start)
    return spool.read(len(span))
