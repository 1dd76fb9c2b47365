"""Where a pipeline's data is divided among ranks. docs/ranks.md has the table."""

import re
from dataclasses import replace
from typing import Any

from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.items import T
from asyncpipe.engine.stage import Stage, StageNames
from asyncpipe.engine.traits import FileUse, Flow, Resume, Skips, Traits
from asyncpipe.errors import PlacementError
from asyncpipe.ops.order.shard import Shard, ShardIndexed

# Each rank can run these on its own share, and together they make what one rank would.
_DIVISIBLE = (
    *(Flow.ONE_TO_ONE, Flow.FILTER, Flow.SPLIT, Flow.EXPAND),
    *(Flow.REORDER, Flow.MERGE, Flow.STORE, Flow.BATCH),
)
# These treat a file alike on every rank that has it, so ranks can share one that is left over.
_PASS_FILES_ON = (Flow.ONE_TO_ONE, Flow.FILTER, Flow.SPLIT, Flow.REORDER, Flow.MERGE)


def with_shards(stage: Stage[T]) -> Stage[T]:
    """With a shard between every source and the end, where the user has not marked one."""
    return _with_readers(_settled(_placed(stage), 0, StageNames(stage.chain())))


def require_divisible(sharded: Stage[Any], rank_info: RankInfo) -> None:
    for stage in sharded.chain():
        if problem := stage.why_not_divisible(rank_info):
            raise PlacementError(f"This pipeline can't be divided as it is: {problem}.")


def division(sharded: Stage[Any]) -> str:
    """Where the shards are. Ranks and their states must agree on this, as on the signatures."""
    places = []
    for stage in sharded.chain():
        if isinstance(stage, Shard):
            above = stage.upstream
            while stage.indexed and above.traits.one_to_one:
                (above,) = above.inputs
            how = " by hash" * stage.by_origin
            places.append(f"after stage {above.number + 1} of input {above.input}{how}")
    return " and ".join(places) or "by the sampler"


def places_in(division: str | None) -> dict[tuple[int, int], bool]:
    """Whether each shard goes by hash, by the input and the number of the stage above it."""
    found = re.findall(r"after stage (\d+) of input (\d+)( by hash)?", division or "")
    return {(int(input), int(number) - 1): bool(by_hash) for number, input, by_hash in found}


def _placed(stage: Stage[T]) -> Stage[T]:
    """Starts above the first batch, or else at the end, and moves the shard up from there."""
    traits = stage.traits
    if traits.divides:
        return stage
    if traits.flow is Flow.UNKNOWN and not stage.divided:
        return Shard(stage)
    further_up = [part.divided or part.has_batches for part in stage.inputs]
    if not any(further_up):
        return stage.on_inputs(_moved_up) if traits.batches else _moved_up(stage)
    pairs = traits.flow is Flow.ZIP and not all(part.divided for part in stage.inputs)
    if (all(further_up) and not pairs) or traits.flow is Flow.MERGE:
        return stage.on_inputs(_placed)
    if stage.divided:
        return Shard(stage, problem=f"each input of '{stage.name}' needs a shard(), or else none")
    return _moved_up(stage)


def _moved_up(stage: Stage[T]) -> Stage[T]:
    """With a shard as near its sources as it can be, so that each rank does the least work."""
    if stage.indexed:
        return ShardIndexed(stage)
    if (flow := stage.traits.flow) in _DIVISIBLE:
        return stage.on_inputs(_moved_up)
    if flow in (Flow.SOURCE, Flow.UNKNOWN):
        return Shard(stage)
    problem = f"several ranks need a shard() of your own, above or below '{stage.name}'"
    return Shard(stage, problem=problem)


def _settled(stage: Stage[T], turn: int | None, names: StageNames) -> Stage[T]:
    """Fills in each shard's fields. `turn` is the rank that gets its first item."""
    if not isinstance(stage, Shard):
        flow = stage.traits.flow
        turn = None if flow is Flow.ZIP else turn  # Its inputs must be dealt alike.
        turns = (
            None if turn is None else turn + n * (flow is Flow.MERGE) for n in stage.input_slots
        )
        return stage.on_inputs(lambda part: _settled(part, next(turns), names))
    name = stage.name or names.unique("shard")
    by_origin = not stage.indexed and any(_may_differ(each.traits) for each in stage.chain())
    problem = stage.problem or (None if stage.indexed else _problem_above(stage))
    stage = replace(stage, name=name, turn=turn or 0, paired=turn is None)
    stage = replace(stage, by_origin=by_origin, problem=problem)
    stage = replace(stage, number=stage.upstream.number, input=stage.upstream.input)
    return _ordered_where_grouped(stage, False) if by_origin else stage


def _may_differ(traits: Traits) -> bool:
    """Whether two ranks that run the stage may get other outputs, or another order."""
    return traits.timed or traits.skips is Skips.ON_ERROR


def _can_be_ordered(traits: Traits) -> bool:
    """`ordered=False` allows the input's order too. Leaving out `max_wait` would change batches."""
    return traits.timed and not traits.batches


def _ordered_where_grouped(stage: Stage[T], grouped: bool) -> Stage[T]:
    """Every rank must make the same groups, so the maps above one have to keep their order."""
    grouped = grouped or stage.traits.regroups
    stage = stage.on_inputs(lambda part: _ordered_where_grouped(part, grouped))
    return stage.for_rank(ALONE, among=1) if grouped and _can_be_ordered(stage.traits) else stage


def _problem_above(shard: Stage[Any]) -> str | None:
    for stage in shard.chain():
        if stage.traits.resume is Resume.NEVER:
            return (
                f"each rank has its own queue in '{stage.name}', and would drop the other ranks' "
                "part of it. Pass shard=False to to_torch(), or no rank to loader()"
            )
        for above in stage.chain() if stage.traits.regroups else ():
            skips = above.traits.skips is Skips.ON_ERROR
            if skips or (above.traits.timed and not _can_be_ordered(above.traits)):
                return (
                    f"'{above.name}' may {'skip' if skips else 'group'} other items on each rank, "
                    f"so ranks would not agree on what '{stage.name}' makes. Put shard() above "
                    f"'{stage.name}'"
                )
    return None


def _with_readers(stage: Stage[T]) -> Stage[T]:
    """Tells each shard of files which reader will divide the records of those left over."""
    if FileUse.READS_RECORDS in (files := stage.traits.files):
        name, past_extract = stage.name, FileUse.GIVES not in files
        stage = stage.on_inputs(lambda above: _striped_by(name, above, past_extract))
    return stage.on_inputs(_with_readers)


def _striped_by(reader: str, stage: Stage[Any], past_extract: bool) -> Stage[Any]:
    """An archive may hold a single file, so the reader after an extraction divides in its place."""
    if isinstance(stage, Shard):
        return replace(stage, reader=stage.reader or reader)
    if past_extract and stage.traits.files == FileUse.READS_RECORDS | FileUse.GIVES:
        return stage.on_inputs(lambda above: _striped_by(reader, above, False))
    if stage.traits.flow in _PASS_FILES_ON:
        return stage.on_inputs(lambda above: _striped_by(reader, above, past_extract))
    return stage
