"""How the ranks of a plain loader notice that they divide different data.

Such a loader may run on only some ranks, so none waits for another. Each writes the inputs that
it has found to the job's store, and raises if another rank has written something else there.
"""

import os
import sys
import zlib
from collections import Counter
from contextlib import suppress
from traceback import walk_stack

from asyncpipe.distributed.channel import StoreConnection
from asyncpipe.distributed.disagreement import difference
from asyncpipe.engine.context import Context, shared_inputs
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe
from asyncpipe.errors import RankError

_made: Counter[int] = Counter()


def name_on_every_rank() -> str:
    """Names a new loader by its call stack, and by how many loaders that stack has made."""
    calls = [(frame.f_code.co_qualname, line) for frame, line in walk_stack(sys._getframe(1))]
    site = zlib.crc32(repr(calls).encode())
    _made[site] += 1
    return f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{site:08x}/{_made[site]}"


class CompareRanks(Probe[T]):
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
