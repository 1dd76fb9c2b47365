"""What a pass needs from the other ranks. `adapters.channel` provides it."""

from typing import Protocol

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Items


class Meeting(Protocol):
    """All ranks' passes over one epoch. Each rank makes the same calls, `report` aside."""

    # Whether the first item is given before the ranks meet. A rank that has just peeked at the
    # dataset alone would otherwise wait here, while the others wait for it in their first step.
    deferred: bool

    async def wanted(self) -> None:
        """Wait, for a short while at most, until the consumer asks for its second item."""

    async def arrive(self, ctx: Context) -> None:
        """Wait for the others, and check that they run the same plan from the same place."""

    async def set_out(self, ctx: Context, empty: bool) -> list[bool]:
        """Check that all have found the same inputs, and learn which have nothing to give."""

    def hold_every_pass(self) -> None:
        """Have later passes meet too."""

    async def least(self, ctx: Context, count: int) -> int:
        """The smallest of all ranks' counts."""

    def report(self, ctx: Context, steps: int) -> None:
        """Say how many steps this rank has so far, without waiting."""

    def longest(self, ctx: Context) -> Items[int]:
        """Say that this rank has ended, and give the most steps of any, until all have ended."""

    def close(self) -> None:
        """Tell any rank that is waiting for this one that it will not come."""
