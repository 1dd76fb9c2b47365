"""The indexed readers of tars and zips."""

import struct
import zlib
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, cast

from asyncpipe.engine.context import Context
from asyncpipe.errors import FormatError
from asyncpipe.formats import zip as zips
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.plain import Plain
from asyncpipe.formats.record_index import IndexWriter, RecordIndex, entry
from asyncpipe.formats.records import BadRecord, Member
from asyncpipe.formats.tar.headers import Extent, TarHeaders
from asyncpipe.formats.tar.parser import BLOCK, TarEntry, TarParser, is_header
from asyncpipe.formats.tar.samples import Sample, SampleGrouper, split_name
from asyncpipe.formats.zip_headers import entry_from_header, tag_of
from asyncpipe.ops.readers.read_archives import (
    MemberFilter,
    ReadArchive,
    ReadTar,
    limit_of,
    relative,
)
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.catalog import Catalog, Part
from asyncpipe.ops.records.spans import Later, MisfitError, Parse, SpanReader
from asyncpipe.ops.records.stage import refuse_compressed
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of

_LINK = struct.Struct("<QQQ")  # A hard link's header, and the start and size of its target's bytes.
_STORED_ON_THE_LOOP = 1 << 20


class IndexedTar(SpanReader[Sample], ReadTar):
    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        return lambda file: (self.signature, self.end_marker)

    def entries(
        self, plain: Plain, offset: int, wants: MemberFilter | None
    ) -> AsyncGenerator[TarEntry, None]:
        return TarHeaders(plain.stream, limit_of(plain.stream.file), self.end_marker).read(wants)

    async def scan(self, ctx: Context, scan: Scan) -> None:
        _refuse_compressed(scan)
        index, about = scan.index, scan.index.about

        def pass_over(name: str) -> None:
            about["passed"] = about.get("passed", 0) + 1
            about.setdefault("first passed", name)

        async with aclosing(self.samples(Plain(scan.stream), None, pass_over)) as samples:
            async for sample, _, _ in samples:
                if isinstance(sample, BadRecord):
                    index.add_bad(sample.reason)
                else:
                    extents = [each for each in sample.values() if type(each) is Extent]
                    _add(index, sample["__key__"], extents)
                if ctx.pacer.due():
                    await ctx.pacer.pause()

    async def report(self, ctx: Context, catalog: Catalog) -> None:
        for part in catalog.parts:
            for _ in range(part.index.about.get("passed", 0)):
                ctx.stats[self.name].skip_non_sample()
            self.warn_of_passed(ctx, part.index.about.get("first passed", ""), part.found.file)

    def parser_for(self, ctx: Context, part: Part, stream: Stream) -> Parse:
        url, limit, fields = part.origin[0], limit_of(stream.file), self.fields
        wants = None if fields is None else SampleGrouper(url, fields, limit).wants

        def sample_of(entries: list[TarEntry]) -> tuple[str, Sample]:
            sample: Sample = {}
            for each in entries:
                if (named := split_name(each.name)) is not None:
                    sample = sample or {"__key__": named[0], "__url__": url}
                    if each.data is not None:
                        sample[named[1]] = each.data
            return sample.get("__key__", ""), sample

        return partial(_parse, part.index, stream, limit, wants, sample_of)


class IndexedArchive(SpanReader[Member], ReadArchive):
    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        """To skip a zip's damaged members, the scan has to read them all."""
        options, skips = (self.signature, self.end_marker), self.on_error != "raise"
        return lambda file: (options, skips and not name_of(file.url).lower().endswith(".tar"))

    async def scan(self, ctx: Context, scan: Scan) -> None:
        _refuse_compressed(scan)
        stream, index, head = scan.stream, scan.index, scan.head[:BLOCK]
        looks_like_zip = head.startswith(zips.MAGICS) and not is_header(head)
        index.about["zip"] = looks_like_zip or name_of(stream.file.url).lower().endswith(".zip")
        if index.about["zip"]:
            await self._scan_zip(ctx, scan)
        else:
            await self._scan_tar(ctx, scan)

    async def _scan_tar(self, ctx: Context, scan: Scan) -> None:
        stream, index = scan.stream, scan.index
        headers = TarHeaders(stream, limit_of(stream.file), self.end_marker)
        async with aclosing(headers.read(self.wants)) as entries:
            async for each in entries:
                if each.problem is not None:
                    index.add_bad(each.problem)
                elif (extent := cast(Extent, each.data)).wanted:
                    _add(index, each.name, [extent])
                if ctx.pacer.due():
                    await ctx.pacer.pause()

    async def _scan_zip(self, ctx: Context, scan: Scan) -> None:
        archive, entries = await self.zip_directory(scan.stream)

        def add(each: zips.ZipEntry, problem: str | None) -> None:
            if problem is None and not 0 <= each.start <= each.end:
                raise FormatError(f"It is damaged: it points to bytes {each.start} to {each.end}.")
            if problem is None:
                scan.index.add(entry(each.start, each.end - each.start, tag_of(each)))
            else:
                scan.index.add_bad(problem)

        def add_unread() -> None:
            for each in entries:
                add(each, each.problem)

        if self.on_error == "raise":
            await ctx.threads.run(add_unread)
            return
        async with aclosing(self.zip_contents(ctx, archive, entries)) as contents:
            async for each, data in contents:
                add(each, data.reason if isinstance(data, BadRecord) else None)
                scan.index.reach(each.end)

    def parser_for(self, ctx: Context, part: Part, stream: Stream) -> Parse:
        url = part.origin[0]
        if not part.index.about["zip"]:

            def member_of(entries: list[TarEntry]) -> tuple[str, Member]:
                return entries[0].name, Member(relative(entries[0].name), entries[0].data, url)

            return partial(_parse, part.index, stream, limit_of(stream.file), None, member_of)

        def unpack(found: zips.ZipEntry, data: bytes) -> Member:
            (content,) = zips.unpack([found], data)
            if isinstance(content, BadRecord):
                raise FormatError(content.reason)
            return Member(relative(found.name), content, url)

        async def by_directory(data: bytes, start: int, tag: int) -> Member:
            """For a header that differs from the directory, as a damaged one does."""
            latest = ctx.once(("zip directory", self.name), dict[str, Any])
            if (known := latest.get(part.found.name)) is None:
                known = {(e.start, tag_of(e)): e for e in (await self.zip_directory(stream))[1]}
                latest.clear()
                latest[part.found.name] = known
            if (found := known.get((start, tag))) is None or found.end - start != len(data):
                raise MisfitError
            return await ctx.threads.run(unpack, found, data)

        def parse(data: bytes, start: int, tag: int) -> Member | Later:
            if (found := entry_from_header(data, start, tag)) is None:
                return Later(partial(by_directory, data, start, tag))
            if zips.is_quick([found]) or (not found.method and found.size < _STORED_ON_THE_LOOP):
                return unpack(found, data)
            return Later(partial(ctx.threads.run, unpack, found, data), found.size)

        return parse


def _refuse_compressed(scan: Scan) -> None:
    refuse_compressed(
        recognise(scan.head[:MAGIC_BYTES], name_of(scan.stream.file.url)) if scan.head else None,
        "Decompress it to a plain .tar, or write it again with write_tar() under such a name",
    )


def _tag(name: str, size: int, linked_at: int) -> int:
    return zlib.crc32(f"{size} {linked_at} {name}".encode(errors="surrogateescape"))


def _add(index: IndexWriter, name: str, extents: list[Extent]) -> None:
    """A record's span runs from its first wanted member to its last, or else is one header."""
    wanted = [each for each in extents if each.wanted] or extents[:1]
    for link in wanted:
        if link.linked_at is not None:
            index.add_extra(_LINK.pack(link.start, link.linked_at, link.size))
    start, size = wanted[0].start, wanted[-1].end - wanted[0].start
    index.add(entry(start, size, _tag(name, size, sum(each.linked_at or 0 for each in wanted))))
    index.reach(start + size)


def _parse(
    index: RecordIndex,
    stream: Stream,
    limit: int,
    wants: MemberFilter | None,
    make: Callable[[list[TarEntry]], tuple[str, Any]],
    data: bytes,
    start: int,
    tag: int,
) -> Any:
    """`make` gives the name that the tag covers, and the record."""
    parser = TarParser(start, limit, wants)
    try:
        entries = list(parser.feed(data))
    except FormatError:
        raise MisfitError from None
    if not entries or parser.is_within_a_member:
        raise MisfitError

    def checked(linked_at: int) -> Any:
        name, record = make(entries)
        if _tag(name, len(data), linked_at) != tag:
            raise MisfitError
        return record

    async def with_links() -> Any:
        total = 0
        for link in entries:
            if link.target and (found := await stream.ctx.threads.run(_target, index, link.start)):
                link.data = await stream.read(found[0], sum(found)) if found[1] else b""
                total += found[0]
        return checked(total)

    has_links = index.sections[1] and any(each.target is not None for each in entries)
    return Later(with_links) if has_links else checked(0)


def _target(index: RecordIndex, link: int) -> tuple[int, int] | None:
    """The start and size of the bytes that the hard link at this offset stands for. Blocks."""
    rows = range(index.sections[0], sum(index.sections), _LINK.size)
    with index.mapped() as memory:
        at = bisect_left(rows, link, key=lambda row: _LINK.unpack_from(memory, row)[0])
        found = _LINK.unpack_from(memory, rows[min(at, len(rows) - 1)])
    return (found[1], found[2]) if found[0] == link else None
