"""Warnings for uses that are legal, but usually mistakes."""

import sys
import warnings
from collections.abc import Hashable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Literal

from asyncpipe.distributed.ranks import Ranks
from asyncpipe.engine.bytecode import instructions, line_of, running_at
from asyncpipe.engine.context import current_pass
from asyncpipe.engine.stage import Stage
from asyncpipe.ops.sources import hf_streams
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.sources.queue_source import queues_in

Use = Literal["loop", "peek", "call"]  # As in `for`, `next(iter(pipe))` and `list(pipe)`.

_IN_A_CALL = {"PRECALL", "CALL", "CALL_KW", "KW_NAMES", "LOAD_CONST"}
_MOST_LOOPS = 1000

_loops: dict[Hashable, int] = {}  # How often each `for` statement has begun with each pipeline.


def warn_if_ranks_repeat_data(last: Stage[Any]) -> None:
    """Warn if this is one of several ranks, although the loader does not divide the data."""
    ranks = Ranks().found()[1] or 1
    nested = current_pass.get(None) is not None or "asyncpipe_worker" in sys._xoptions
    if ranks == 1 or nested or last.divided or queues_in(last):
        return
    _warn(
        f"This job has {ranks} ranks, but a plain loader() gives every rank all the data, in the "
        "same order. To divide it, use to_torch() or add shard(). If this is meant, or each rank "
        "has data of its own, pass world_size=1 to loader()."
    )


def warn_if_epoch_repeats(last: Stage[Any], loops_before: int) -> None:
    """Warn at the second loop over a shuffled pipeline with no loader, which repeats the order."""
    stages = list(last.chain())
    if not any(map(_shuffles, stages)):
        return
    if not loops_before and use() == "loop":
        caller = _caller()[0]
        # `for batch in data.shuffle().batch(8)` makes a new pipeline each time, so count by line.
        plan = tuple(stage.signature if stage.inputs else stage.token for stage in stages)
        key = caller.f_code, caller.f_lineno, plan
        loops_before = _loops.pop(key, 0)
        _loops[key] = loops_before + 1
        for old in list(_loops)[:-_MOST_LOOPS]:
            _loops.pop(old, None)
    if loops_before == 1:
        _warn(
            "Each loop over a pipeline is epoch 0, so this one has the same order as the last. "
            "For a new order each time, loop over one `loader = pipe.loader()`."
        )


def use() -> Use:
    """How the user's code is iterating, judged from the bytecode that called `iter()`."""
    caller = _caller()[0]
    return _use_at(caller.f_code, caller.f_lasti)


@lru_cache(maxsize=256)
def _use_at(code: CodeType, offset: int) -> Use:
    running, ops = running_at(code, offset), instructions(code)
    # Look past enclosing calls, so that `for i, x in enumerate(pipe)` is a loop too.
    after = (each for each in ops[ops.index(running) :] if each.opname not in _IN_A_CALL)
    if next(after).opname in ("GET_ITER", "GET_AITER"):
        return "loop"
    on_line = (each for each in ops if line_of(each) == line_of(running))
    return "peek" if any(each.argval in ("next", "anext") for each in on_line) else "call"


def _shuffles(stage: Stage[Any]) -> bool:
    if isinstance(stage, IterableSource) and hf_streams.is_shuffled(stage.source):
        return not hf_streams.dataset_of(stage.source).epoch  # If not 0, the user sets the epoch.
    return stage.traits.shuffles


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=_caller()[1])


def _caller() -> tuple[FrameType, int]:
    """The first frame outside this package, and its stack level for the function that asks."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("asyncpipe."):
        frame, level = frame.f_back, level + 1
    return frame, level
