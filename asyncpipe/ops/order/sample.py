"""An indexed pipeline in a sampler's order, or by random draws."""

import copy
import operator
import random
import sys
import zlib
from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from asyncpipe import arguments
from asyncpipe.bridge.pools.process_pool import pool_for
from asyncpipe.bridge.shipping.packing import remote_job
from asyncpipe.engine.context import Context, input_key
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.items import T, locate
from asyncpipe.engine.mapping.steps import Failure, Job, Step
from asyncpipe.engine.randomness import Positions, derive, hash64
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.engine.traits import Flow, Order, Traits
from asyncpipe.errors import StateError
from asyncpipe.ops.indexed import Index, View
from asyncpipe.ops.seeded import Seeded


def cumulative_weights(weights: Any) -> Positions:
    try:
        values = np.array(weights.tolist() if hasattr(weights, "tolist") else list(weights), float)
    except (TypeError, ValueError):
        raise TypeError("weights must be a list of numbers, one for each item.") from None
    if values.ndim != 1 or not (np.isfinite(values) & (values >= 0)).all() or not values.any():
        raise ValueError("weights must be a flat list of numbers, none negative and not all zero.")
    totals = values.cumsum()
    return np.asarray(totals / totals[-1])


class Draws(View[T], Seeded[T]):
    """Random draws with replacement. Each is a hash of its position, so none has to be stored."""

    totals: Positions | None  # The cumulative weights, up to 1.
    count: int | None
    traits = Traits(Flow.SLICE, Order.SHUFFLED, keeps_values=True)

    @property
    def signature(self) -> str:
        weights = None if self.totals is None else f"{zlib.crc32(self.totals.tobytes()):08x}"
        return f"sample(weights={weights}, count={self.count})"

    def length(self, query: LengthQuery) -> int | None:
        return self.upstream.length(query) if self.count is None else self.count

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        key, totals = self.order_key(ctx), self.totals
        if (totals is not None and len(totals) != index.size) or (self.count and not index.size):
            what = "draws are asked for" if totals is None else f"there are {len(totals)} weights"
            raise locate(ValueError(f"{what}, but the input has {index.size} items"), self.name)

        def draw(positions: Positions) -> Positions:
            hashes = hash64(key, positions)
            if totals is None:
                return hashes % np.uint64(index.size)
            return np.asarray(np.searchsorted(totals, (hashes >> 11) / 2**53, "right"), np.uint64)

        return index.through(index.size if self.count is None else self.count, draw, draws=True)


class Sampled(View[T], Seeded[T]):
    """Items in the order of a user's sampler, which is listed at the start of each epoch."""

    sampler: Iterable[int]
    count: int | None

    resume_cost = "lists the sampler's indices again"

    @property
    def signature(self) -> str:
        return f"sample({type(self.sampler).__name__}, count={self.count})"

    @property
    def traits(self) -> Traits:
        flow = Flow.SHARD if hasattr(self.sampler, "num_replicas") else Flow.SLICE
        order = Order.VARIES if _is_fixed(self.sampler) else Order.SHUFFLED
        return Traits(flow, order, keeps_values=True)

    @property
    def is_torchs(self) -> bool:
        return type(self.sampler).__module__.startswith("torch.utils.data.")

    def why_not_divisible(self, rank_info: RankInfo) -> str | None:
        if not self.traits.divides:
            return None
        sampler: Any = self.sampler
        rank = getattr(sampler, "rank", None)
        own = RankInfo(rank_info.rank if rank is None else rank, sampler.num_replicas)
        if own == rank_info:
            return None
        return f"its sampler is {own}, but this is {rank_info}. Pass the sampler's ranks as group="

    def for_rank(self, rank_info: RankInfo, among: int) -> Stage[T]:
        """With the `DistributedSampler` of that rank. Its saved checksum verifies the order."""
        if not self.traits.divides:
            return self
        own: Any = self.sampler
        kind = getattr(sys.modules.get("torch.utils.data"), "DistributedSampler", None)
        if kind is None or not isinstance(own, kind):
            raise StateError(
                f"What another world's {type(own).__name__} gave can't be worked out. Resume on "
                "the same world size, or use a DistributedSampler or shard()."
            )
        other = copy.copy(own)
        kind.__init__(other, own.dataset, *rank_info[::-1], own.shuffle, own.seed, own.drop_last)
        return replace(self, sampler=other)

    def length(self, query: LengthQuery) -> int | None:
        if not isinstance(self.sampler, Sized):
            return None
        return min(len(self.sampler), sys.maxsize if self.count is None else self.count)

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        seed = self.order_key(ctx)
        epoch = ctx.key[1] if not ctx.laps else seed % 2**31
        step = Step(self.name, self.number, partial(_indices, self.sampler, self.count))
        job, run = Job((step,)), None
        if self.traits.shuffles and not self.is_torchs:
            # It may use the global generators, and we seed those only in a worker. The name has
            # the rank, since `for_rank` gives each its own sampler.
            remote = remote_job(ctx, f"{self.name} on {ctx.rank_info}", job)
            run = partial(pool_for(ctx.resources, self.name, 1).run, remote)
        task = [((seed, epoch), ("", "", 0 if ctx.in_format_2_epoch else self.salt, 0))]
        (order,) = (await ctx.threads.run(run or job.run, ctx.key, task)).outcomes
        if type(order) is Failure:
            raise locate(order.error, self.name)
        if len(order) and not 0 <= order.min() <= order.max() < index.size:
            wrong = order.min() if order.min() < 0 else order.max()
            error = IndexError(f"the sampler gave {wrong}, but the input has {index.size} items")
            raise locate(error, self.name)
        if not ctx.laps:
            self._check_order(ctx, f"the sampler's order {zlib.crc32(order.tobytes()):08x}")
        return index.through(len(order), order.astype(np.uint64).__getitem__, draws=True)

    def _check_order(self, ctx: Context, summary: str) -> None:
        """A sampler may depend on more than its seed, so a state holds a checksum of its order.

        Only this epoch's is kept, or states would grow with each epoch.
        """
        prefix = f"{input_key(self.input, self.number, self.divided)} in "
        key = f"{prefix}{list(ctx.key)}"
        for inputs in (ctx.memo.found, ctx.memo.expected):
            for other in [name for name in inputs if name.startswith(prefix) and name != key]:
                del inputs[other]
        ctx.memo.check_input(key, summary)


def _is_fixed(sampler: Any) -> bool:
    is_list = hasattr(sampler, "tolist") or isinstance(sampler, Sequence)
    return is_list or type(sampler).__name__ == "SequentialSampler"


def _indices(sampler: Any, count: int | None, keys: tuple[int, int]) -> Positions:
    """The sampler's indices for this epoch, with each generator that it holds seeded anew."""
    seed, epoch = keys
    if not _is_fixed(sampler):
        sampler = copy.copy(sampler)  # The user's own is left as it is.
    if hasattr(sampler, "set_epoch"):
        arguments.plain_result("a sampler's set_epoch", sampler.set_epoch(epoch))
    torch = sys.modules.get("torch")
    for name, given in list(getattr(sampler, "__dict__", {}).items()):
        unset = name == "generator" and given is None
        if torch is not None and (unset or isinstance(given, torch.Generator)):
            own = 0 if given is None else given.initial_seed()
            setattr(sampler, name, torch.Generator().manual_seed(derive(seed, own) % 2**63))
        elif isinstance(given, (random.Random, np.random.Generator, np.random.RandomState)):
            own = derive(seed, int(copy.deepcopy(given).random() * 2**53)) % 2**32
            make = np.random.default_rng if isinstance(given, np.random.Generator) else type(given)
            setattr(sampler, name, make(own))
    indices = sampler.tolist() if hasattr(sampler, "tolist") else sampler
    try:
        return np.fromiter(map(operator.index, islice(indices, count)), np.int64)
    except TypeError as error:
        raise TypeError(
            f"a sampler gives single indices; put batch() after it ({error})"
        ) from error
