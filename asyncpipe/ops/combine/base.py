"""What the stages that read several inputs share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow
from asyncpipe.ops.indexed import Indexed, size_of

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Combine(Stage[T]):
    parts: tuple[Stage[Any], ...]

    @property
    def inputs(self) -> tuple[Stage[Any], ...]:
        return self.parts

    def with_inputs(self, inputs: tuple[Stage[Any], ...]) -> Self:
        return replace(self, parts=inputs)

    async def survey(self, ctx: Context) -> None:
        """Lists every input now, so a state covers them all, however far each has been read."""
        for stage in self.parts:
            # A warm cache must open without its source.
            while isinstance(stage, UnaryStage) and not isinstance(stage, Indexed):
                if stage.traits.flow is Flow.STORE:
                    break
                stage = stage.upstream
            if isinstance(stage, Indexed):
                await size_of(stage, ctx)
            elif isinstance(stage, Combine):
                await stage.survey(ctx)

    def lengths(self, query: LengthQuery) -> list[int] | None:
        lengths = [length for part in self.parts if (length := part.length(query)) is not None]
        return lengths if len(lengths) == len(self.parts) else None

    def endless_stage(self, read_whole: bool) -> Stage[Any] | None:
        found = [part.endless_stage(read_whole) for part in self.parts]
        if len(found) > 1:
            # Only what is sure to hang counts: a queue may be shut down, and a later `take` may
            # end what is not read whole.
            found = [each if read_whole and each and each.inputs else None for each in found]
        found = [each for each, read in zip(found, self.parts_read, strict=True) if read]
        stops_with_one = self.traits.flow is not Flow.MERGE
        return None if stops_with_one and None in found else next(filter(None, found), None)

    @property
    def parts_read(self) -> Sequence[float]:
        """For each input, 0 if it is never read."""
        return [1] * len(self.parts)
