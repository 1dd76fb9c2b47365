"""What the stages that give a new order each epoch share."""

from dataclasses import dataclass
from typing import TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.randomness import derive
from asyncpipe.engine.stage import Stage

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Seeded(Stage[T]):
    seed: int | None = None  # The user's. Then the order does not depend on where the stage is.
    salt: int = 0  # Set as pipelines are combined, to tell it from others of the same number.

    def order_key(self, ctx: Context) -> int:
        if ctx.format > 2 and self.seed is not None:
            laps = list(ctx.lap_numbers)
            while laps and not laps[-1]:  # The first lap is as if there were no `repeat`.
                laps.pop()
            return derive(derive(self.seed), *ctx.key[:2], *laps)
        salt = (-self.salt,) if self.salt and ctx.format > 2 else ()
        return derive(*ctx.key, self.number, *salt)
