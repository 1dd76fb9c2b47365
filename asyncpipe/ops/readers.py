"""The stages that turn files into bytes or samples."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.concurrent_map import claim
from asyncpipe.engine.context import Context
from asyncpipe.engine.steps import Step
from asyncpipe.errors import FormatError
from asyncpipe.formats.compression import Decompressed
from asyncpipe.formats.samples import Sample, SampleParser
from asyncpipe.ops.interleave import Interleave, Place
from asyncpipe.ops.mapping import Map
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.urls import redact


@dataclass(frozen=True)
class BytesReader:
    """`read_bytes`'s function, which is given its context when a pass starts."""

    storage: Storage | None
    ctx: Context | None = None
    stage: str = ""

    async def __call__(self, value: Any) -> bytes:
        assert self.ctx is not None
        stream = Stream(self.ctx, self.ctx.stats[self.stage], as_file(value, self.storage))
        return await stream.read_all(claim)


@dataclass(frozen=True, eq=False)
class ReadBytes(Map[Any]):
    fn: BytesReader

    @property
    def signature(self) -> str:
        return f"read_bytes(field={self.field!r})"

    def weigh_input(self, value: Any) -> int:
        """A listed size counts from the start, so that large files are not all read at once."""
        parts = value.values() if isinstance(value, dict) else (value,)
        listed = sum(part.size or 0 for part in parts if isinstance(part, File))
        return super().weigh_input(value) + listed

    def step(self, ctx: Context, in_worker: bool) -> Step:
        return Step(
            self.name, self.number, BytesReader(self.fn.storage, ctx, self.name), self.field
        )


@dataclass(frozen=True, eq=False)
class ReadTar(Interleave[Sample]):
    fields: frozenset[str] | None

    @property
    def signature(self) -> str:
        fields = None if self.fields is None else sorted(self.fields)
        return f"read_tar(fields={fields}, interleave={self.width})"

    async def records(
        self, ctx: Context, file: File, place: Place
    ) -> AsyncGenerator[tuple[Sample, Place, str], None]:
        offset, version, compressed = place or (0, "", False)
        url = redact(file.url)
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        plain = Decompressed(stream, ctx.threads, compressed)
        parser = SampleParser(url, offset, self.fields)
        try:
            async with aclosing(plain.chunks(offset)) as chunks:
                async for chunk in chunks:
                    for sample, offset in parser.feed(chunk):
                        yield sample, (offset, stream.version, plain.compressed), stream.version
            for sample in parser.close():
                yield sample, None, stream.version
        except FormatError as error:
            error.args = (f"Can't read {url}. {error.args[0]}",)
            raise
