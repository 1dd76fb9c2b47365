"""The stages that make local copies of files, and unpack them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.steps import Step
from asyncpipe.engine.traits import FileUse
from asyncpipe.errors import StateError, StorageError
from asyncpipe.formats.extraction import is_packed
from asyncpipe.observe.progress import BytesBar
from asyncpipe.ops.readers.extracted import check_released_folder, extracted
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.storage.client import Stream
from asyncpipe.storage.download import download, path_for
from asyncpipe.storage.download.freshness import Checksum
from asyncpipe.storage.download.metadata import VERSION, read_metadata
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.listing import Listing, listing_of
from asyncpipe.storage.urls import name_of, redact


@dataclass(frozen=True, repr=False)
class Downloader:
    """`download`'s function, which is given its context when a pass starts."""

    folder: str
    checksums: Checksum | Mapping[str, Checksum] | None
    progress: bool | None = field(compare=False)
    storage: Storage | None
    ctx: Context | None = None
    stage: str = ""

    async def __call__(self, value: Any) -> File:
        ctx = self.ctx
        assert ctx is not None
        file = as_file(value, self.storage)
        bar = ctx.once(("bar", self.stage), partial(BytesBar, ctx, self.stage, self.progress))
        stream = Stream(ctx, ctx.stats[self.stage], file)
        stream.cached = False  # It would be on disk twice.
        path = path_for(self.folder, file)
        copy = await download(stream, path, self._checksum(file), bar.advance)
        copy.partition = file.partition
        return copy

    def _checksum(self, file: File) -> Checksum | None:
        if not isinstance(self.checksums, Mapping):
            return self.checksums
        for key in (file.url, redact(file.url), name_of(file.url)):
            if key in self.checksums:
                return self.checksums[key]
        raise StorageError(f"checksum= has no entry for {name_of(file.url)!r}, or for its URL.")


class Download(Map[File]):
    fn: Downloader

    remedy = "which waits for storage: raise its concurrency=, or download beforehand"
    signature = "download"
    file_use = FileUse.READS_WHOLE | FileUse.GIVES

    @property
    def storage(self) -> Storage | None:
        return self.fn.storage

    def step(self, ctx: Context, in_worker: bool) -> Step:
        return Step(self.name, self.number, replace(self.fn, ctx=ctx, stage=self.name))


class Extract(Interleave[File]):
    """The files in each local archive, sorted. A file that is no archive is passed on."""

    end_marker: bool = True

    signature = "extract"
    file_use = FileUse.READS_RECORDS | FileUse.GIVES

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[File]:
        if not await ctx.threads.run(is_packed, file.url):
            yield file, None, ""
            return
        try:
            if not ctx.in_format_2_epoch:  # That epoch has counted the files as they are.
                await check_released_folder(ctx.threads, file.url)
            folder = await extracted(ctx.threads, file.url, self.end_marker)
            # A hidden file such as `.data.gz` was asked for by name, so its content is kept.
            hidden = ctx.in_format_2_epoch or os.path.basename(file.url).startswith(".")
            members = await ctx.threads.run(_list, folder, hidden)
        except OSError as error:
            raise StorageError(f"Could not extract {file.url}: {error}.") from error
        version = f"{file.size}:{len(members)}"
        # A newer archive may have the same size and count, so its ETag or date is saved too.
        fetched = (await ctx.threads.run(read_metadata, file.url, VERSION) or "").split()[-1:]
        start, saved, *saved_fetched = bookmark or (0, version)
        if saved != version or len({*fetched, *saved_fetched}) > 1:
            raise StateError(
                f"{folder} has changed since the state was saved. If its archive has not, delete "
                "it to extract it again. Otherwise start without the state and call set_epoch()."
            )
        for number in range(start, len(members)):
            yield members[number], (number + 1, version, *fetched), version


def _list(folder: str, hidden: bool) -> Listing:
    # Links to folders are not followed, or their files would come twice.
    walk = os.walk(folder, onerror=_raise)
    paths = (os.path.join(top, name) for top, _, names in walk for name in names)
    return listing_of(folder, ((path, os.path.getsize(path)) for path in paths), hidden)


def _raise(error: OSError) -> None:
    raise error
