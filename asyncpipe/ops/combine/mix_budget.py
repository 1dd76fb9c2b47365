"""Whether the inputs of a `mix` are so many that they have to share."""

from typing import Any, TypeGuard

from asyncpipe.engine import machine
from asyncpipe.engine.context import Context
from asyncpipe.engine.crowd import FEW, MixBudget, keepable_files
from asyncpipe.engine.mapping.tuning import FIRST_LIMIT
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Runs
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.transform.expand import Flatten
from asyncpipe.ops.transform.mapping import Map

_OPEN_FILE_BYTES = 2 << 20  # Its chunks and its connection's buffers.


def crowd_for(mix: Stage[Any], ctx: Context) -> MixBudget | None:
    stages = list(mix.chain())
    memory = ctx.share * max(1, sum(stage.traits.looks_ahead for stage in stages))
    files = sum(stage.open_files for stage in stages if isinstance(stage, Interleave))
    files += sum(isinstance(stage, Flatten) for stage in stages)  # It may run a reader.
    calls = sum(s.concurrency or FIRST_LIMIT for s in stages if _waits(s))
    tight = files > keepable_files() or (files > FEW and files * _OPEN_FILE_BYTES > memory)
    if tight or calls > machine.open_files() // 2 or sum(not s.inputs for s in stages) > FEW:
        return MixBudget(mix.name, memory, tight)
    return None


def _waits(stage: Stage[Any]) -> TypeGuard[Map[Any]]:
    return stage.traits.runs is Runs.ASYNC
