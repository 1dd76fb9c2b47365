"""The readers of tar and zip archives."""

import re
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from fnmatch import translate
from functools import cached_property, partial
from typing import Any, TypeAlias

from asyncpipe.engine.ahead import fetched_ahead
from asyncpipe.engine.context import Context
from asyncpipe.engine.log import logger
from asyncpipe.errors import FormatError
from asyncpipe.formats import zip as zips
from asyncpipe.formats.plain import Peekable, Plain
from asyncpipe.formats.records import MAX_MEMBER_BYTES, BadRecord, Member
from asyncpipe.formats.seekable import Seekable
from asyncpipe.formats.tar.links import TarReader
from asyncpipe.formats.tar.parser import BLOCK, TarEntry, is_header
from asyncpipe.formats.tar.samples import (
    MemberGroup,
    Sample,
    SampleGrouper,
    SplitDetector,
    lacks_extension,
    split_name,
)
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of, redact

MemberFilter: TypeAlias = Callable[[str], bool]

_START = (0, "", False, None)
_ZIP = "zip"
_SPANS_AHEAD = 8
_ENTRY_BYTES = 300  # An estimate of the memory for each entry of a zip's directory.


class ReadTar(Interleave[Sample]):
    """A bookmark is `(offset, version, compressed, the fields that every sample has had)`."""

    fields: frozenset[str] | None
    end_marker: bool = True

    @property
    def signature(self) -> str:
        fields = None if self.fields is None else sorted(self.fields)
        return f"read_tar(fields={fields}, interleave={self.width})"

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[Sample]:
        _, version, compressed, _ = bookmark or _START
        stream, first_passed = Stream(ctx, ctx.stats[self.name], file, version), ""

        def pass_over(name: str) -> None:
            nonlocal first_passed
            stream.stats.skip_non_sample()
            first_passed = first_passed or name

        async with aclosing(
            self.samples(Plain(stream, compressed), bookmark, pass_over)
        ) as samples:
            async for sample in samples:
                yield sample
        self.warn_of_passed(ctx, first_passed, file)

    async def samples(
        self, plain: Plain, bookmark: Bookmark, pass_over: Callable[[str], None]
    ) -> Records[Sample]:
        """`pass_over` is given the name of each member without an extension."""
        offset, _, _, common = bookmark or _START
        stream, splits = plain.stream, SplitDetector(common, from_start=bookmark is None)
        first_passed = ""

        def skip_member(name: str) -> None:
            nonlocal first_passed
            first_passed = first_passed or name
            pass_over(name)

        is_empty = bookmark is None
        async with aclosing(self._groups(plain, offset, self.fields, skip_member)) as groups:
            async for group in groups:
                is_empty = False
                if isinstance(group, BadRecord):
                    yield group, None, ""
                    continue
                if splits.needs_history(group):
                    await self._rebuild_history(splits, Plain(stream), group.start)
                if splits.is_split(group) and group.sample is not None:
                    yield _not_adjacent(group), None, ""
                elif group.sample is not None:
                    after = group.end, stream.version, plain.compressed, splits.common
                    yield group.sample, None if group.end is None else after, stream.version
        # Release 0.1.0 accepted such a file, so it must not fail an epoch resumed from there.
        if first_passed and is_empty and not stream.ctx.in_format_2_epoch:
            raise FormatError(
                f"It has no samples, only files without an extension, such as {first_passed!r}. "
                "read_tar() names a field by its extension. read_archive() gives any file."
            )

    def warn_of_passed(self, ctx: Context, name: str, file: File) -> None:
        if name and ctx.memo.first_time(f"no extension in {self.name}"):
            logger.warning(
                "Stage '%s' passes over files without an extension, such as %r in %s, and counts "
                "them as skipped in stats(). read_archive() gives them.",
                *(self.name, name, redact(file.url)),
            )

    def entries(
        self, plain: Plain, offset: int, wants: MemberFilter | None
    ) -> AsyncGenerator[TarEntry, None]:
        return _tar_reader(self, plain, wants).read(plain.chunks(offset), offset, self.end_marker)

    async def _groups(
        self,
        plain: Plain,
        offset: int,
        fields: frozenset[str] | None,
        skip_member: Callable[[str], None],
    ) -> AsyncGenerator[MemberGroup | BadRecord, None]:
        file = plain.stream.file
        grouper = SampleGrouper(redact(file.url), fields, limit_of(file))
        wants = None if fields is None else grouper.wants
        async with aclosing(self.entries(plain, offset, wants)) as entries:
            async for entry in entries:
                if (named := split_name(entry.name)) is not None:
                    for group in grouper.add(named[0], named[1], entry):
                        yield group
                elif lacks_extension(entry.name):
                    skip_member(entry.name)
        for group in grouper.close():
            yield group

    async def _rebuild_history(self, splits: SplitDetector, plain: Plain, until: int) -> None:
        splits.history = {}
        pacer = plain.stream.ctx.pacer
        async with aclosing(self._groups(plain, 0, frozenset(), lambda name: None)) as groups:
            async for group in groups:
                if isinstance(group, MemberGroup):
                    if group.start >= until:
                        return
                    splits.is_split(group)
                if pacer.due():
                    await pacer.pause()


def _tar_reader(stage: Interleave[Any], plain: Plain, wants: MemberFilter | None) -> TarReader:
    ctx, refusal = plain.stream.ctx, ""
    # Release 0.1.0 skipped links. Reading them now would shift the positions that it saved.
    if ctx.in_format_2_epoch and (
        stage.on_error != "raise" or any(skip[0] == stage.number for skip in ctx.skip_again)
    ):
        refusal = (
            'This epoch was begun by release 0.1.0 with on_error="skip", which left links out. '
            "Finish it that way. They are read from the next epoch on."
        )
    return TarReader(plain, limit_of(plain.stream.file), wants, refusal)


def _not_adjacent(group: MemberGroup) -> BadRecord:
    return BadRecord(
        f"The members of the sample {group.key!r} are not adjacent: {sorted(group.fields)} came "
        f"apart from the others, at byte {group.start}. Pack the archive again with "
        "`tar --sort=name`, or read its members one by one with read_archive()."
    )


class ReadArchive(Interleave[Member]):
    """A bookmark is `(offset, version, compressed)` for a tar, and `(index, version, "zip")`."""

    match: tuple[str, ...] | None
    end_marker: bool = True

    @property
    def signature(self) -> str:
        return f"read_archive(match={self.match and list(self.match)}, interleave={self.width})"

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[Member]:
        offset, version, kind = bookmark or (0, "", False)
        stream, url = Stream(ctx, ctx.stats[self.name], file, version), redact(file.url)
        if kind != _ZIP and (bookmark or not name_of(file.url).lower().endswith(".zip")):
            plain = Plain(stream, kind)
            async with aclosing(plain.chunks(offset)) as raw:
                chunks = Peekable(raw)
                head = b"" if bookmark else await chunks.peek(BLOCK)
                if is_header(head) or not head.startswith(zips.MAGICS):
                    tar = _tar_reader(self, plain, self.wants)
                    async with aclosing(tar.read(chunks, offset, self.end_marker)) as entries:
                        async for entry in entries:
                            if entry.problem is not None:
                                yield BadRecord(entry.problem), None, ""
                            elif entry.data is not None:
                                found = Member(relative(entry.name), entry.data, url)
                                after = entry.end, stream.version, plain.compressed
                                yield found, after, stream.version
                    return
        archive, listed = await self.zip_directory(stream)
        async with aclosing(self.zip_contents(ctx, archive, listed, offset)) as members:
            async for each, data in members:
                member = (
                    data if isinstance(data, BadRecord) else Member(relative(each.name), data, url)
                )
                yield member, (each.number + 1, stream.version, _ZIP), stream.version

    async def zip_directory(self, stream: Stream) -> tuple[Seekable, list[zips.ZipEntry]]:
        limit = limit_of(stream.file)
        archive = await Seekable.open(stream, max(limit, MAX_MEMBER_BYTES), zips.has_footer)
        read = partial(zips.read_directory, wants=self.wants, limit=limit)
        return archive, await archive.parse(read)

    async def zip_contents(
        self, ctx: Context, archive: Seekable, entries: list[zips.ZipEntry], first: int = 0
    ) -> AsyncGenerator[tuple[zips.ZipEntry, bytes | BadRecord], None]:
        spans = await ctx.threads.run(lambda: zips.spans([e for e in entries if e.number >= first]))

        async def fetch(span: list[zips.ZipEntry]) -> Iterable[bytes | BadRecord]:
            data = b"" if span[0].problem else await archive.read(span[0].start, span[-1].end)
            members = zips.unpack(span, data)
            return members if zips.is_quick(span) else await ctx.threads.run(lambda: list(members))

        def size(span: list[zips.ZipEntry]) -> int:
            return sum(entry.size + entry.packed for entry in span)

        ahead = fetched_ahead(ctx, spans, fetch, _SPANS_AHEAD, (size, self.bytes_per_file(ctx)))
        async with aclosing(ahead):
            async for span, contents in ahead:
                ctx.hold("span", len(archive.tail) + _ENTRY_BYTES * len(entries) + size(span))
                for pair in zip(span, contents, strict=True):
                    yield pair

    def wants(self, name: str) -> bool:
        name = relative(name)
        if name.rpartition("/")[2].startswith("._") or name.startswith("__MACOSX/"):
            return False
        # With a slash in front, `**/*.jpg` takes a member at the top too.
        return self._glob is None or bool(self._glob.match(name) or self._glob.match(f"/{name}"))

    @cached_property
    def _glob(self) -> re.Pattern[str] | None:
        if self.match is None:
            return None
        return re.compile("|".join(translate(relative(pattern)) for pattern in self.match))


def relative(name: str) -> str:
    return name.removeprefix("./")


def limit_of(file: File) -> int:
    return file.storage.max_record_bytes or MAX_MEMBER_BYTES
