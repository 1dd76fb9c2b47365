"""The readers of tar and zip archives."""

import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from fnmatch import translate
from functools import cached_property, partial

from asyncpipe.engine.ahead import fetched_ahead
from asyncpipe.engine.context import Context
from asyncpipe.formats import zip as zips
from asyncpipe.formats.plain import Peekable, Plain
from asyncpipe.formats.records import MAX_MEMBER_BYTES, Bad, Member
from asyncpipe.formats.samples import Adjacency, Group, Sample, SampleParser
from asyncpipe.formats.seekable import Seekable
from asyncpipe.formats.tar import BLOCK, TarParser, is_header
from asyncpipe.ops.interleave import Bookmark, Interleave, Records
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of, redact

_ZIP = "zip"
_SPANS_AHEAD = 8
_ENTRY_BYTES = 300


@dataclass(frozen=True, eq=False)
class ReadTar(Interleave[Sample]):
    """A place is `(offset, version, compressed, the fields that every sample has had)`."""

    fields: frozenset[str] | None
    end_marker: bool = True

    @property
    def signature(self) -> str:
        fields = None if self.fields is None else sorted(self.fields)
        return f"read_tar(fields={fields}, interleave={self.width})"

    async def records(self, ctx: Context, file: File, place: Bookmark) -> Records[Sample]:
        offset, version, compressed, *rest = place or (0, "", False)
        common = rest[0] if rest else None  # States of format 1 lack it.
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        plain = Plain(stream, compressed)
        adjacency = Adjacency(common, from_start=place is None)
        async with aclosing(_groups(plain, offset, self.fields)) as groups:
            async for group in groups:
                if isinstance(group, Bad):
                    yield group, None, ""
                    continue
                if adjacency.needs_history(group):
                    await _recall(adjacency, Plain(stream), group.start)
                if adjacency.is_a_piece(group) and group.sample is not None:
                    yield _not_adjacent(group), None, ""
                elif group.sample is not None:
                    after = group.end, stream.version, plain.compressed, adjacency.common
                    yield group.sample, None if group.end is None else after, stream.version


async def _groups(
    plain: Plain, offset: int, fields: frozenset[str] | None
) -> AsyncGenerator[Group | Bad, None]:
    file = plain.stream.file
    parser = SampleParser(redact(file.url), offset, fields, _limit(file))
    async with aclosing(plain.chunks(offset)) as chunks:
        async for chunk in chunks:
            for group in parser.feed(chunk):
                yield group
    for group in parser.close():
        yield group


async def _recall(adjacency: Adjacency, plain: Plain, until: int) -> None:
    adjacency.history = {}
    pacer = plain.stream.ctx.pacer
    async with aclosing(_groups(plain, 0, frozenset())) as groups:
        async for group in groups:
            if isinstance(group, Group):
                if group.start >= until:
                    return
                adjacency.is_a_piece(group)
            if pacer.due():
                await pacer.pause()


def _not_adjacent(group: Group) -> Bad:
    return Bad(
        f"The members of the sample {group.key!r} are not adjacent: {sorted(group.fields)} came "
        f"apart from the others, at byte {group.start}. Pack the archive again with "
        "`tar --sort=name`, or read its members one by one with read_archive()."
    )


@dataclass(frozen=True, eq=False)
class ReadArchive(Interleave[Member]):
    """A place is `(offset, version, compressed)` in a tar, and `(member, version, "zip")`."""

    match: tuple[str, ...] | None
    end_marker: bool = True

    @property
    def signature(self) -> str:
        return f"read_archive(match={self.match and list(self.match)}, interleave={self.width})"

    async def records(self, ctx: Context, file: File, place: Bookmark) -> Records[Member]:
        offset, version, kind = place or (0, "", False)
        stream, url = Stream(ctx, ctx.stats[self.name], file, version), redact(file.url)
        if kind != _ZIP and (place or not name_of(file.url).lower().endswith(".zip")):
            plain, parser = Plain(stream, kind), TarParser(offset, _limit(file), self._wants)
            async with aclosing(plain.chunks(offset)) as raw:
                chunks = Peekable(raw)
                head = b"" if place else await chunks.peek(BLOCK)
                if is_header(head) or not head.startswith(zips.MAGICS):
                    async for chunk in chunks:
                        for entry in parser.feed(chunk):
                            if entry.problem is not None:
                                yield Bad(entry.problem), None, ""
                            elif entry.data is not None:
                                found = Member(_tidy(entry.name), entry.data, url)
                                after = entry.end, stream.version, plain.compressed
                                yield found, after, stream.version
                    parser.close()
                    return
        async with aclosing(self._zip_members(ctx, stream, offset)) as members:
            async for member in members:
                yield member

    async def _zip_members(self, ctx: Context, stream: Stream, first: int) -> Records[Member]:
        limit, url = _limit(stream.file), redact(stream.file.url)
        archive = await Seekable.open(stream, max(limit, MAX_MEMBER_BYTES), zips.ends_well)
        entries = await archive.parse(partial(zips.read_directory, wants=self._wants, limit=limit))
        spans = await ctx.threads.run(lambda: zips.spans([e for e in entries if e.number >= first]))

        async def fetch(span: list[zips.ZipEntry]) -> Iterable[bytes | Bad]:
            data = b"" if span[0].problem else await archive.read(span[0].start, span[-1].end)
            members = zips.unpack(span, data)
            return members if zips.is_quick(span) else await ctx.threads.run(lambda: list(members))

        def size(span: list[zips.ZipEntry]) -> int:
            return sum(entry.size + entry.packed for entry in span)

        ahead = fetched_ahead(ctx, spans, fetch, _SPANS_AHEAD, (size, self.bytes_per_file(ctx)))
        async with aclosing(ahead):
            async for span, contents in ahead:
                ctx.hold("span", len(archive.tail) + _ENTRY_BYTES * len(entries) + size(span))
                for entry, data in zip(span, contents, strict=True):
                    member = data if isinstance(data, Bad) else Member(_tidy(entry.name), data, url)
                    yield member, (entry.number + 1, stream.version, _ZIP), stream.version

    def _wants(self, name: str) -> bool:
        name = _tidy(name)
        if name.rpartition("/")[2].startswith("._") or name.startswith("__MACOSX/"):
            return False
        # With a slash in front, `**/*.jpg` takes a member at the top too.
        return self._glob is None or bool(self._glob.match(name) or self._glob.match(f"/{name}"))

    @cached_property
    def _glob(self) -> re.Pattern[str] | None:
        if self.match is None:
            return None
        return re.compile("|".join(translate(_tidy(pattern)) for pattern in self.match))


def _tidy(name: str) -> str:
    return name.removeprefix("./")


def _limit(file: File) -> int:
    return file.storage.max_record_bytes or MAX_MEMBER_BYTES
