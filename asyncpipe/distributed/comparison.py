"""How ranks notice that they differ, and the errors that say in what and how to fix it."""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import zip_longest
from traceback import walk_stack
from typing import Any

from asyncpipe.distributed.channel import StoreConnection
from asyncpipe.engine.context import Context, shared_inputs
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe
from asyncpipe.errors import RankError

_FIXES = {
    "hf://": (
        "The repository changed while they were starting. Start again, or name a commit in the "
        "URL, after its @."
    ),
    "seed": "Give every rank the same seed: each still gets its own samples and augmentations.",
    "epoch": (
        "Each loop counts as an epoch, even a peek with next(iter(dataset)). Start as many loops, "
        "and load a state or call set_epoch(), on every rank alike."
    ),
    "step": "Save every rank's state at one step, or load the list of them all.",
    "(its items": (
        "Every rank must have the same items in the same order: sort what glob, os.listdir or a "
        "set gives, and seed what shuffles or makes it. Where a rank has data of its own, pass "
        "shard=False. If the items differ only in form, pass verify=False to ap.source()."
    ),
    "(its first": (
        "Each rank keeps only its share of an iterable, so one that divides itself by rank, or has "
        "another order on each, would lose data. Have it give all the data in one order, or pass "
        "shard=False to to_torch(). If the items differ only in form, as by augmentation, pass "
        "verify=False to ap.source()."
    ),
}
SAME_DATASET = (
    "Every rank must build the same dataset, and loop over its datasets in the same order. Where a "
    "rank has data of its own, or loops alone, pass shard=False."
)

_made: Counter[int] = Counter()


def require_agreement(by_rank: Iterable[Mapping[str, Any]]) -> None:
    """Compares all ranks' values by name. A rank may lack one, for an input not yet opened."""
    seen: dict[str, tuple[int, Any]] = {}
    for rank, values in enumerate(by_rank):
        for name, value in values.items():
            first, theirs = seen.setdefault(name, (rank, value))
            if theirs == value:
                continue
            if name == "plan":
                stages = enumerate(zip_longest(theirs, value, fillvalue="nothing"), 1)
                name, theirs, value = next((f"stage {n}", a, b) for n, (a, b) in stages if a != b)
            raise RankError(difference(name, (first, theirs), (rank, value)))


def difference(name: str, one: tuple[int, Any], other: tuple[int, Any]) -> str:
    """`one` and `other` are each a rank and its value."""
    fix = next((fix for key, fix in _FIXES.items() if key in name), SAME_DATASET)
    return (
        f"The ranks differ in {name}: rank {one[0]} has {one[1]}, but rank {other[0]} has "
        f"{other[1]}. {fix}"
    )


def name_on_every_rank() -> str:
    """Names a new loader by its call stack, and by how many loaders that stack has made."""
    calls = [(frame.f_code.co_qualname, line) for frame, line in walk_stack(sys._getframe(1))]
    site = zlib.crc32(repr(calls).encode())
    _made[site] += 1
    return f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{site:08x}/{_made[site]}"


class CompareRanks(Probe[T]):
    """For a plain loader, which may run on only some ranks, so that none can wait for another.

    Each writes the inputs that it has found to the store, and raises if another's are there.
    """

    link: StoreConnection
    loader: str

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        # The seed must match only if it decides the order before the data is divided.
        shards = [stage for stage in self.chain() if stage.traits.divides]
        above = (s for shard in shards for part in shard.inputs for s in part.chain())
        shuffled = any(stage.traits.varies for stage in above)
        notes = {"seed": str(ctx.key[0])} if shuffled else {}
        found, commits, known = ctx.memo.found, ctx.memo.commits, -1
        compared: set[str] = set()
        async for item in ctx.input(cursor):
            if len(found) + len(commits) != known:
                known, inputs = len(found) + len(commits), shared_inputs(found) | commits
                notes |= {f"input {key}": what for key, what in inputs.items()}
                new = {name: what for name, what in notes.items() if name not in compared}
                compared.update(new)
                await ctx.threads.run(self._compare, new, ctx.key[1])
            yield item

    def _compare(self, notes: dict[str, str], epoch: int) -> None:
        with suppress(RuntimeError):  # The rank that hosts the store may have finished and gone.
            store = self.link.connect()
            for name, what in notes.items():
                key = f"{self.link.prefix}/{self.loader}/{epoch}/{name}"
                if (first := self.link.first_value(store, key, what))[1] != what:
                    raise RankError(difference(name, first, (self.link.member, what)))
