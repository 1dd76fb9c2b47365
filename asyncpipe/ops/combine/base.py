"""What the stages that read several inputs share."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.ops.cache import CacheStage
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
            while len(stage.inputs) == 1 and not isinstance(stage, (Indexed, CacheStage, Combine)):
                stage = stage.inputs[0]
            if isinstance(stage, Indexed):
                await size_of(stage, ctx)
            elif isinstance(stage, Combine):
                await stage.survey(ctx)

    def lengths(self, count: LengthQuery) -> list[int] | None:
        lengths = [length for part in self.parts if (length := part.length(count)) is not None]
        return lengths if len(lengths) == len(self.parts) else None
