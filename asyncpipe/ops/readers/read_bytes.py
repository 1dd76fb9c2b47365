"""The stage that turns each file into its bytes."""

from dataclasses import dataclass, replace
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.concurrent_map import reserve_result_bytes
from asyncpipe.engine.mapping.steps import Step
from asyncpipe.engine.traits import FileUse
from asyncpipe.errors import StorageError
from asyncpipe.ops.readers.local_paths import are_on_local_disks, source_of
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.reading.local_disks import read_local_file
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
        return await stream.read_all(None if self.ctx.debug else reserve_result_bytes)


class ReadBytes(Map[Any]):
    fn: BytesReader
    may_overload = False  # Storage retries already back off when a store is overloaded.
    file_use = FileUse.READS_WHOLE

    @property
    def storage(self) -> Storage | None:
        return self.fn.storage

    @property
    def signature(self) -> str:
        return f"read_bytes(field={self.field!r})"

    @property
    def remedy(self) -> str:
        more = "raise its concurrency=" if self.concurrency else "pack the files into tar shards"
        return f"which waits for storage: {more}, or keep a copy with Storage(cache=)"

    @property
    def suits_a_worker(self) -> bool:
        """Whether all that it reads is known to be on the machine's own disks."""
        return not self.concurrency and are_on_local_disks(source_of(self.upstream), self.field)

    def as_step_of(self, later: Map[Any]) -> Map[Any] | None:
        """A worker can read a local file faster than this process can send it the bytes."""
        if not self.suits_a_worker:
            return None
        in_worker = replace(self, executor="process", concurrency=later.concurrency)
        return Map.as_step_of(in_worker, later)

    def weigh_input(self, value: Any) -> int:
        """Counts a file's listed size in advance, so that large files are not all read at once."""
        if type(value) is File:
            return len(value.url) + (value.size or 0)
        parts = value.values() if isinstance(value, dict) else (value,)
        listed = sum(part.size or 0 for part in parts if isinstance(part, File))
        return super().weigh_input(value) + listed

    def step(self, ctx: Context, in_worker: bool) -> Step:
        read = read_local_file if in_worker else replace(self.fn, ctx=ctx, stage=self.name)
        return Step(self.name, self.number, read, self.field, draws=False)


async def read_slice(stream: Stream, start: int | None, end: int | None) -> bytes:
    """The content's `[start:end]`, for `ap.read`."""
    if start is None and end is None:
        return await stream.read_all()
    if min(start or 0, end or 0) < 0:
        await stream.first_bytes(1)
        if stream.decoded:
            return (await stream.read(0, None))[start:end]
        if (size := stream.size) is None:
            raise StorageError(
                f"The store gives no size for {redact(stream.file.url)}, so positions can't count "
                "from its end. Read it whole."
            )
        start, end, _ = slice(start, end).indices(size)
    if end is not None and end <= (start or 0):
        return b""
    return await stream.read(start or 0, end)
