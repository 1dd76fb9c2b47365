"""Where a pipeline's data is divided among ranks. docs/ranks.md has the table."""

from dataclasses import replace
from itertools import count, repeat
from typing import Any, TypeVar

from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.stage import Stage, StageNames
from asyncpipe.errors import PlacementError
from asyncpipe.ops.combine.concat import Concat
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.indexed import Permute
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.order.repeat import Repeat
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.order.shard import Shard, ShardIndexed
from asyncpipe.ops.order.shuffle import ShuffleBuffer
from asyncpipe.ops.order.split import SplitByHash, SplitIndexed
from asyncpipe.ops.order.take import Skip, Take
from asyncpipe.ops.readers.download import Extract
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.sources.queue_source import QueueSource
from asyncpipe.ops.transform.join import Join
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.transform.pipe import Pipe

T = TypeVar("T")

# These do the same with a leftover file on each rank that has it.
_PASS_FILES_ON = (Map, Permute, ShuffleBuffer, Repeat, Prefetch, Join, SplitByHash)


def with_shards(stage: Stage[T]) -> Stage[T]:
    """With a shard between every source and the end, where the user has not marked one."""
    return _with_readers(_settled(_placed(stage), 0, StageNames(stage.chain())))


def require_divisible(sharded: Stage[Any], rank_info: RankInfo) -> None:
    for stage in sharded.chain():
        if problem := _problem_of(stage, rank_info):
            raise PlacementError(f"This pipeline can't be divided as it is: {problem}.")


def division(sharded: Stage[Any]) -> str:
    """What ranks and their states must agree on, beside the stages' signatures."""
    places = []
    for stage in sharded.chain():
        if isinstance(stage, Shard):
            above = stage.upstream
            while stage.indexed and getattr(above, "one_to_one", False):
                (above,) = above.inputs
            how = " by hash" * stage.by_origin
            places.append(f"after stage {above.number + 1} of input {above.input}{how}")
    return " and ".join(places) or "by the sampler"


def _placed(stage: Stage[T]) -> Stage[T]:
    """As far up as it can go from above the first batch, or else from the end."""
    if stage.divides:
        return stage
    begun = [any(each.divides or each.batches for each in part.chain()) for part in stage.inputs]
    if not any(begun):
        return stage.on_inputs(_moved_up) if stage.batches else _moved_up(stage)
    pairs = isinstance(stage, Zip) and not all(part.divided for part in stage.inputs)
    if (all(begun) and not pairs) or _merges(stage):
        return stage.on_inputs(_placed)
    if stage.divided:
        return Shard(stage, problem=f"each input of '{stage.name}' needs a shard(), or else none")
    return _moved_up(stage)


def _moved_up(stage: Stage[T]) -> Stage[T]:
    if stage.indexed:
        return ShardIndexed(stage)
    if isinstance(stage, (Take, Skip, Zip, Pipe, Mix)) and not _merges(stage):
        problem = f"several ranks need a shard() of your own, above or below '{stage.name}'"
        return Shard(stage, problem=problem)
    return stage.on_inputs(_moved_up) if stage.inputs else Shard(stage)


def _merges(stage: Stage[Any]) -> bool:
    """Whether it gives every item of several inputs, as it is."""
    return isinstance(stage, Concat) or (isinstance(stage, Mix) and stage.stop == "all")


def _settled(stage: Stage[T], turn: int | None, names: StageNames) -> Stage[T]:
    if not isinstance(stage, Shard):
        turn = None if isinstance(stage, Zip) else turn  # Its inputs must be dealt alike.
        turns = repeat(None) if turn is None else count(turn, _merges(stage))
        return stage.on_inputs(lambda part: _settled(part, next(turns), names))
    name = stage.name or names.unique("shard")
    by_origin = not stage.indexed and _unsteady(stage) is not None
    problem = stage.problem or (None if stage.indexed else _problem_above(stage))
    return replace(stage, name=name, turn=turn or 0, by_origin=by_origin, problem=problem)


def _unsteady(last: Stage[Any]) -> Stage[Any] | None:
    """A stage whose output may differ between two ranks that run it."""
    stages = last.chain()
    return next((s for s in stages if s.timed or getattr(s, "on_error", "raise") != "raise"), None)


def _problem_of(stage: Stage[Any], rank_info: RankInfo) -> str | None:
    if isinstance(stage, Shard):
        return stage.problem
    if isinstance(stage, Sampled) and stage.divides:
        sampler: Any = stage.sampler
        rank = getattr(sampler, "rank", None)
        if (
            own := RankInfo(rank_info.rank if rank is None else rank, sampler.num_replicas)
        ) != rank_info:
            return (
                f"its sampler is {own}, but this is {rank_info}. Pass the sampler's ranks as group="
            )
    by_place = isinstance(stage, SplitByHash) and stage.key is None
    if (isinstance(stage, SplitIndexed) and stage.divided) or (
        by_place and any(above.regroups and above.divided for above in stage.chain())
    ):
        return (
            f"the parts of '{stage.name}' would change with the number of ranks. Split before "
            "batching, or give key="
        )
    return None


def _problem_above(shard: Stage[Any]) -> str | None:
    for stage in shard.chain():
        if isinstance(stage, QueueSource):
            return (
                f"each rank has its own queue in '{stage.name}', and would drop the other ranks' "
                "part of it. Pass shard=False to to_torch(), or no rank to loader()"
            )
        if stage.regroups and (culprit := _unsteady(stage)) is not None:
            return (
                f"'{culprit.name}' may skip or reorder other items on each rank, so '{stage.name}' "
                f"would make other items of them. Put shard() above '{stage.name}'"
            )
    return None


def _with_readers(stage: Stage[T]) -> Stage[T]:
    if isinstance(stage, Interleave):
        name, past_extract = stage.name, not isinstance(stage, Extract)
        stage = stage.on_inputs(lambda files: _striped_by(name, files, past_extract))
    return stage.on_inputs(_with_readers)


def _striped_by(reader: str, stage: Stage[Any], past_extract: bool) -> Stage[Any]:
    """An archive may hold a single file, so the reader after an `Extract` stripes in its place."""
    if isinstance(stage, Shard):
        return replace(stage, reader=stage.reader or reader)
    if isinstance(stage, Extract) and past_extract:
        return stage.on_inputs(lambda files: _striped_by(reader, files, False))
    if isinstance(stage, _PASS_FILES_ON) or _merges(stage):
        return stage.on_inputs(lambda files: _striped_by(reader, files, past_extract))
    return stage
