"""The stages at which data is divided among ranks. For a single rank they change nothing."""

from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import ALONE, RankInfo, Stripe, deal
from asyncpipe.engine.items import Cursor, Item, Items, T, identity
from asyncpipe.engine.randomness import Positions, derive
from asyncpipe.engine.rewind import CannotRewindError, Rewind
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.engine.used import Used
from asyncpipe.ops.indexed import Block, Index, Indexed, Picks, View

_COUNTED = "<rounds>"  # Begins a cursor that has this rank's count of items, and then the input's.


def _is_counted(cursor: Cursor) -> bool:
    return type(cursor) is tuple and cursor[:1] == (_COUNTED,)


def stripes_for(reader: str, ctx: Context) -> dict[tuple[int, ...], Stripe]:
    """The stripe of records that this reader is to give of each leftover file, by its identity."""
    return ctx.once(("stripes", reader), dict)


def share_made(last: Stage[Any], ctx: Context) -> str:
    """Describes which part of the data comes out of this stage on this rank, for a cache's key."""
    shards = [stage for stage in last.chain() if isinstance(stage, Shard)]
    if ctx.rank_info == ALONE or not shards:
        return str(ALONE)
    return f"{ctx.rank_info} {[(s.upstream.name, s.turn, s.reader, s.by_origin) for s in shards]}"


class Shard(UnaryStage[T]):
    """Gives each rank an item in turn. plan/sharding.py sets the fields."""

    turn: int = 0  # The rank that is first, so that many short inputs don't all favour rank 0.
    reader: str | None = None  # If the items are files, the stage that splits those left over.
    by_origin: bool = False  # Divide by a hash instead, since ranks may see different sequences.
    paired: bool = False  # Whether a `zip` needs it to deal as the other inputs' shards do.
    problem: str | None = None  # Why data can't be divided here.
    is_users: bool = field(default=False, compare=False)  # The planner's lie above any filter.
    traits = Traits(Flow.SHARD, keeps_values=True)
    signature = None

    @property
    def graph_line(self) -> str:
        return f"shard  [{self.problem}]" if self.problem else "shard"

    def why_not_divisible(self, rank_info: RankInfo) -> str | None:
        return self.problem

    def passes_cursor(self, world_size: int) -> bool:
        return not self.indexed and (self.by_origin or world_size == 1)

    def input_cursor(self, cursor: Cursor) -> Cursor:
        if self.indexed or self.reader is not None:
            return None if self.indexed else cursor[0]
        return cursor[2] if _is_counted(cursor) else cursor

    @property
    def counts_turns(self) -> bool:
        return self.is_users and not (self.indexed or self.by_origin or self.reader)

    @property
    def rewinds(self) -> bool:
        return self.counts_turns

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        if cursor is not None and not _is_counted(cursor):
            raise CannotRewindError(
                f"the state does not say how many items each rank has taken at '{self.name}'. It "
                "is from an earlier release, or that stage was indexed"
            )
        _, rounds, position = cursor or (_COUNTED, 0, None)
        return _COUNTED, 0, back.in_turns(self.turn, rounds, position, used)

    def why_input_is_fixed(self, world_size: int) -> str | None:
        groups = any(stage.traits.regroups for stage in self.chain())
        if world_size == 1 or self.indexed or self.counts_turns or (self.by_origin and not groups):
            return None
        return "the ranks divide whole files or batches there, and would no longer agree on them"

    def length(self, query: LengthQuery) -> int | None:
        rank, world_size = self._counted_from_turn(query.rank_info)
        length = query.undivided(self.upstream)
        if length is None or (self.by_origin and world_size > 1):
            return None
        return len(range(rank, length, world_size))

    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        if self.by_origin:
            return self._hashed(ctx, cursor)
        if self.reader is None or ctx.rank_info.world_size == 1:
            return self._in_turn(ctx, cursor)
        return self._files_in_turn(ctx, cursor)

    def _counted_from_turn(self, rank_info: RankInfo) -> RankInfo:
        return RankInfo((rank_info.rank - self.turn) % rank_info.world_size, rank_info.world_size)

    async def _in_turn(self, ctx: Context, cursor: Cursor) -> Items[T]:
        rank, world_size = self._counted_from_turn(ctx.rank_info)
        if cursor is None and world_size > 1 and self.counts_turns:
            cursor = _COUNTED, 0, None
        rounds, cursor = cursor[1:] if _is_counted(cursor) else (None, cursor)
        to_pass = rank if cursor is None or rounds == 0 else world_size - 1
        ctx = ctx if rounds is None else ctx.begin_tracing()
        async for item in ctx.open(self.upstream, cursor):
            if not to_pass and rounds is not None:
                yield item[0], (_COUNTED, rounds := rounds + 1, item[1]), item[2]
            elif not to_pass:
                yield item
            to_pass = (to_pass - 1) % world_size

    async def _hashed(self, ctx: Context, cursor: Cursor) -> Items[T]:
        rank, world_size = ctx.rank_info
        async for item in ctx.input(cursor):
            if world_size == 1 or derive(*identity(item[2])) % world_size == rank:
                yield item

    async def _files_in_turn(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """One file of each full round of `world_size` files, and then its stripes of the rest.

        The cursor is the input's after the last full round, and the count of stripes given since.
        """
        assert self.reader is not None
        rank_info, (start, given) = self._counted_from_turn(ctx.rank_info), cursor or (None, 0)
        files: list[Item[Any]] = []
        async for item in ctx.input(start):
            files.append(item)
            if len(files) == rank_info.world_size:
                (value, _, origin), start, files = files[rank_info.rank], item[1], []
                yield value, (start, 0), origin
        for number, (which, stripe) in enumerate(deal(len(files), rank_info)[1], 1):
            value, _, origin = files[which]
            stripes_for(self.reader, ctx)[identity(origin)] = stripe
            if number > given and not ctx.drain.asked:
                yield value, (start, number), origin


class ShardIndexed(View[T], Shard[T]):
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        rank, world_size = rank_info = self._counted_from_turn(ctx.rank_info)
        if self.reader is None:
            size = len(range(rank, index.size, world_size))
            if index.share is not None and not self.paired:
                each, more = divmod(index.size, world_size)
                return index.share(rank * each + min(rank, more), size)
            clusters = () if self.paired else index.clusters
            return index.through(size, partial(_dealt, rank_info, np.array(clusters, np.int64)))
        whole, striped = deal(index.size, rank_info)
        leftovers = np.array([number for number, _ in striped], np.uint64)
        files = _BuiltIndex(index, name=f"input of {self.name}")
        picks = Picks(lambda: iter([Block(leftovers)]))
        origins = [origin async for _, _, origin in files.open(ctx, picks)]
        for origin, (_, stripe) in zip(origins, striped, strict=False):
            stripes_for(self.reader, ctx)[identity(origin)] = stripe

        def own(at: Positions) -> Positions:
            numbers: Positions = at * np.uint64(world_size) + np.uint64(rank)
            beyond = at >= len(whole)
            numbers[beyond] = leftovers[at[beyond] - np.uint64(len(whole))]
            return numbers

        return index.through(len(whole) + len(striped), own)


def _dealt(rank_info: RankInfo, clusters: Positions, at: Positions) -> Positions:
    """The positions of a rank's items: every so many, but in a cluster as many in a row."""
    rank, world_size = rank_info
    positions = at.astype(np.int64) * world_size + rank
    if len(clusters):
        starts, ends = clusters[
            np.maximum(0, clusters[:, 0].searchsorted(positions, "right") - 1)
        ].T

        def of_earlier_ranks(before: Positions) -> Positions:
            return np.asarray(before // world_size * rank + np.minimum(before % world_size, rank))

        first = starts + of_earlier_ranks(ends) - of_earlier_ranks(starts)
        inside = (starts <= positions) & (positions < ends)
        positions = np.where(inside, first + (positions - starts) // world_size, positions)
    return positions.astype(np.uint64)


class _BuiltIndex(Indexed[T]):
    """Reads an index that is built already. Opening its own stage would build it again."""

    built: Index[T]
    signature = None

    async def index(self, ctx: Context) -> Index[T]:
        return self.built
