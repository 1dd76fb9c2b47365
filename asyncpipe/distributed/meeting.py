"""What a pass needs from the other ranks. `adapters.channel` provides it."""

from typing import Protocol

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Items


class Meeting(Protocol):
    """All ranks' passes over one epoch. Each rank makes the same calls, `report` aside."""

    # A deferred meeting is held after the first item has been given. So a rank can peek at the
    # dataset alone, and is not kept waiting while the others wait for it in a collective.
    deferred: bool  # From the outset, as after such a peek.

    async def wanted(self) -> None:
        """Wait, for a while at most, until the consumer asks for its second item."""

    async def arrive(self, ctx: Context, may_defer: bool) -> bool:
        """Wait for the others, and check that they run the same plan from the same place.

        False means that all ranks defer the meeting, and are to arrive again.
        """

    async def set_out(self, ctx: Context, empty: bool) -> list[bool]:
        """Check that all have found the same inputs, and learn which have nothing to give."""

    async def compare_late(self, inputs: list[tuple[str, str]]) -> None:
        """Raise if another rank has found something else under these names. It waits for none."""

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
