"""The stage before a `decode` whose decoders seek. It fetches the remote bytes that they need."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from asyncpipe.decoders._clips import Clip, SeekingDecoder, naming
from asyncpipe.decoders._fields import Decode
from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.concurrent_map import reserve_result_bytes
from asyncpipe.engine.mapping.steps import Step
from asyncpipe.engine.traits import FileUse
from asyncpipe.errors import FormatError
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.parts import fetch_parts


@dataclass(frozen=True)
class ClipFetcher:
    """Replaces each recording in a sample with a `Clip`. It gets its context when a pass starts."""

    decode: Decode
    ctx: Context | None = None
    stage: str = ""

    async def __call__(self, sample: Any) -> Any:
        found = self.decode.clips_in(sample)
        clips = [await self._fetched(*pair) if pair[1].is_remote else pair[1] for pair in found]
        return self.decode.with_clips(sample, clips) if clips else sample

    async def _fetched(self, decoder: SeekingDecoder[Any], clip: Clip) -> Clip:
        assert self.ctx is not None
        assert isinstance(clip.recording, File)
        stream = Stream(self.ctx, self.ctx.stats[self.stage], clip.recording)
        claim = None if self.ctx.debug else reserve_result_bytes
        try:
            parts, plan = await fetch_parts(stream, partial(decoder.rehearsed, clip), claim)
        except FormatError as error:
            error.args = (naming(clip.recording, error),)
            raise
        return replace(clip, parts=parts, plan=plan)


class FetchClips(Map[Any]):
    fn: ClipFetcher
    may_overload = False  # Storage retries already back off when a store is overloaded.
    file_use = FileUse.READS_PARTS

    @property
    def signature(self) -> str:
        return "fetch_clips"

    @property
    def storage(self) -> None:
        """Each `File` has its own."""

    @property
    def remedy(self) -> str:
        return "which waits for storage: raise memory=, or keep a copy with Storage(cache=)"

    def step(self, ctx: Context, in_worker: bool) -> Step:
        fetch = replace(self.fn, ctx=ctx, stage=self.name)
        return Step(self.name, self.number, fetch, draws=False)
