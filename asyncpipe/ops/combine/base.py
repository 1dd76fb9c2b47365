"""What the stages that read several inputs share."""

from dataclasses import replace
from typing import Any, Self

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow
from asyncpipe.ops.indexed import Indexed, size_of


class Combine(Stage[T]):
    parts: tuple[Stage[Any], ...]

    @property
    def inputs(self) -> tuple[Stage[Any], ...]:
        return self.parts

    def with_inputs(self, inputs: tuple[Stage[Any], ...]) -> Self:
        return replace(self, parts=inputs)

    async def list_inputs(self, ctx: Context) -> None:
        """List every input now, so that a state can check those that have not been reached yet."""
        for stage in self.parts:
            while isinstance(stage, UnaryStage) and not isinstance(stage, Indexed):
                if stage.traits.flow is Flow.STORE:  # A full cache must open without its source.
                    break
                stage = stage.upstream
            if isinstance(stage, Indexed):
                await size_of(stage, ctx)
            elif isinstance(stage, Combine):
                await stage.list_inputs(ctx)

    def lengths(self, query: LengthQuery) -> list[int] | None:
        lengths = [length for part in self.parts if (length := part.length(query)) is not None]
        return lengths if len(lengths) == len(self.parts) else None

    def endless_stage(self, read_whole: bool) -> Stage[Any] | None:
        found = [part.endless_stage(read_whole) for part in self.parts]
        if len(found) > 1:
            # Count only inputs that are sure never to end. A queue may be shut down, and unless
            # the output is read whole, a later `take` may stop before it reaches that input.
            found = [each if read_whole and each and each.inputs else None for each in found]
        found = [each for number, each in enumerate(found) if self.reads_input(number)]
        stops_with_one = self.traits.flow is not Flow.MERGE
        return None if stops_with_one and None in found else next(filter(None, found), None)

    def reads_input(self, number: int) -> bool:
        return True
