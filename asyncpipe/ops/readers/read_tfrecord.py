"""The reader of TFRecord files."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.formats.plain import Peekable
from asyncpipe.formats.records import BadRecord
from asyncpipe.formats.signatures import SIGNATURE_BYTES
from asyncpipe.formats.tf_example import ExampleParser, FeatureType
from asyncpipe.formats.tfrecord import FrameParser, PlainRecords, TfrecordFraming
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.ops.readers.read_archives import limit_of
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File

_START = (0, "", False)


class ReadTfrecord(Interleave[Any]):
    """A bookmark is `(offset, version, compressed)`."""

    parse: bool
    features: tuple[FeatureType, ...] | None

    @property
    def signature(self) -> str:
        features = self.features and {each.name: str(each) for each in self.features}
        features = features and dict(sorted(features.items()))
        return f"read_tfrecord(parse={self.parse}, features={features}, interleave={self.width})"

    def converter(self) -> Callable[[bytes | BadRecord, int], Any]:
        """A function that gives the record or a `BadRecord`, from its data and its offset."""
        if not self.parse:
            return lambda data, offset: data
        parse = ExampleParser(self.features).parse
        return lambda data, offset: parse(data, offset) if type(data) is bytes else data

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[Any]:
        offset, version, compressed = bookmark or _START
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        convert = await ctx.threads.run(self.converter)  # It may have to import protobuf.
        plain, framing = PlainRecords(stream, compressed), TfrecordFraming()
        frames = FrameParser(framing, offset, limit_of(file))
        async with aclosing(plain.chunks(offset)) as raw:
            chunks = Peekable(raw)
            if bookmark is None:
                framing.check_start(await chunks.peek(SIGNATURE_BYTES))
            async for chunk in chunks:
                for data in frames.feed(chunk):
                    after = frames.offset, stream.version, plain.compressed
                    yield convert(data, frames.start), after, stream.version
        frames.close()
