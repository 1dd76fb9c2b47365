"""What the stages that give a new order each epoch share."""

from collections.abc import Hashable
from dataclasses import KW_ONLY
from typing import Any, TypeGuard

from asyncpipe.engine.items import T
from asyncpipe.engine.randomness import derive
from asyncpipe.engine.rewind import Lap
from asyncpipe.engine.stage import Stage


class Seeded(Stage[T]):
    _: KW_ONLY
    seed: int | None = None  # The user's. With one, the order does not depend on the stage's place.
    # Makes shuffles of different sources independent, though their stages have the same number.
    # It is set when pipelines are combined.
    salt: int = 0

    def order_key(self, ctx: Lap) -> int:
        """The number from which its order in this epoch and lap is derived."""
        if ctx.in_format_2_epoch:
            return derive(*ctx.key, self.number)
        if self.seed is None:
            return derive(*ctx.key, self.number, *([-self.salt] if self.salt else []))
        laps = list(ctx.lap_numbers)
        while laps and not laps[-1]:  # The first lap has the order that it would without `repeat`.
            laps.pop()
        return derive(derive(self.seed), ctx.seed, ctx.epoch, *laps)

    @property
    def order_id(self) -> Hashable:
        """Equal for two shuffles of one pipeline if they give the same order."""
        return self.signature, *(() if self.seed is not None else (self.number, self.salt))


def is_shuffle(stage: Stage[Any]) -> TypeGuard[Seeded[Any]]:
    """A `DistributedSampler` does not count, since it has a seed of its own."""
    return isinstance(stage, Seeded) and stage.traits.shuffles and not stage.traits.divides


def shuffles_in(last: Stage[Any]) -> dict[Hashable, Seeded[Any]]:
    return {stage.order_id: stage for stage in last.chain() if is_shuffle(stage)}
