"""The stage that turns each file into its bytes."""

from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.concurrent_map import claim
from asyncpipe.engine.context import Context
from asyncpipe.engine.steps import Step
from asyncpipe.ops.mapping import Map
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File, Storage, as_file


@dataclass(frozen=True)
class BytesReader:
    """`read_bytes`'s function, which is given its context when a pass starts."""

    storage: Storage | None
    ctx: Context | None = None
    stage: str = ""

    async def __call__(self, value: Any) -> bytes:
        assert self.ctx is not None
        stream = Stream(self.ctx, self.ctx.stats[self.stage], as_file(value, self.storage))
        return await stream.read_all(None if self.ctx.debug else claim)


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
