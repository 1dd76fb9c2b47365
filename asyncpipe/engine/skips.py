"""Applies `on_error`, and remembers skips so that a replay can repeat them.

A failure may not recur when a buffer rereads its window after a resume, which would shift every
later sample. So a stage logs its skips, and marks each cursor with the log's length. A buffer saves
the entries between the marks at the two ends of its window. The marks themselves are not saved,
since `on_error` may change between a save and a resume.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any, Literal, TypeAlias, cast

from asyncpipe.engine.context import Context, Failures
from asyncpipe.engine.cursors import AfterEnd, CursorWithSkips, logs_marked_in
from asyncpipe.engine.items import Cursor, Origin, identity
from asyncpipe.engine.log import logger
from asyncpipe.engine.outages import HostCensus, OutageWatch, is_systemic
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import FileUse
from asyncpipe.errors import Error, StageError

OnError: TypeAlias = Literal["raise", "skip"] | Callable[[Error], object]

_ALL_FAILED = 10  # With fewer, an epoch may be all bad samples by chance.
_CENSUS_ITEMS = 4096


class Skipper:
    """The error policy of one stage, or of several that are fused, for one run of it.

    The stage sets `in_a_row` to 0 at each success, and calls `finish` when its input has ended.
    """

    def __init__(
        self, ctx: Context, stages: Sequence[Stage[Any]], on_error: OnError, shards: bool = False
    ) -> None:
        """`shards` says that each input gives many samples."""
        self.ctx = ctx
        self._stages = {stage.name: stage for stage in stages}
        self._name = stages[-1].name
        self._on_error = on_error
        self._shards = shards
        self._failures = Failures()  # Includes those in pipelines that a `flat_map` runs.
        self._own_failures = 0
        self.log = ctx.skip_log(self._name, create=True)
        self.in_a_row: int | None = None  # The failures since the last success, once there is one.
        # A nested pipeline may read just one link, so it shares the outer stage's watch.
        outer = cast(Skipper | None, ctx.memo.outer)
        self._outers: list[Skipper] = [] if outer is None else [outer, *outer._outers]
        self.watch: OutageWatch | None = None
        if outer is not None:
            self.watch = outer.watch
        elif ctx.max_skips is not None and (shards or on_error != "raise"):
            # A weak reference, since the context holds the watch.
            self.watch = OutageWatch(partial(_take_census, weakref.proxy(ctx), stages[-1]))
            if on_error != "raise":
                ctx.watches[id(ctx.stats[self._name])] = self.watch

    async def skip_or_raise(
        self, error: Error, stage: str, origin: Origin, whole_file: bool = False
    ) -> None:
        if self._on_error == "raise" or is_systemic(error):
            try:
                raise error
            finally:
                del error  # Or it would be in a cycle with its traceback, and all stages' buffers.
        self._own_failures += 1
        if self.in_a_row is not None:
            self.in_a_row += 1
        in_a_row = self.in_a_row or self._own_failures
        if self.watch is not None:
            await self.watch.raise_if_outage(error, self._shards, in_a_row > 1)
        if self.ctx.max_skips is not None and in_a_row >= self.ctx.max_skips:
            error.args = (
                f"{error.args[0]}\nThat makes {in_a_row} failures in a row, which looks like "
                "an outage and not like bad samples. To go on regardless, raise the loader's "
                "max_skips=, or set it to None.",
            )
            raise error
        *_, outermost = self, *self._outers
        outermost._failures.add(1, str(error))
        if not callable(self._on_error):
            logger.warning("Skipped. %s", error)
            # Their frames refer to them, and to samples that would then wait for the collector.
            for each in filter(None, (error, error.__cause__)):
                each.__traceback__ = each.__context__ = None
        elif inspect.isawaitable(handled := self._on_error(error)):
            await handled
        self._record(stage, origin, whole_file)

    def skips_again(self, origin: Origin, whole_file: bool = False) -> bool:
        """Whether the saved pass skipped this sample here. If so, it is counted again."""
        for name, stage in self._stages.items():
            if (stage.number, *identity(origin)) in self.ctx.skip_again:
                self._record(name, origin, whole_file)
                return True
        return False

    def mark(self, cursor: Cursor) -> Cursor:
        return CursorWithSkips(cursor, self.log, len(self.log)) if self.log else cursor

    async def finish(self, from_start: bool) -> None:
        """Raises if what has been skipped turns out to be an outage, or all that there was."""
        failures = self._failures
        if self.watch is None or not failures.count or self.ctx.drain.asked:
            return
        await self.watch.finish(from_start, self.in_a_row != 0)
        failures.all_failed = from_start and self.in_a_row is None
        if failures.all_failed and failures.count >= _ALL_FAILED:
            raise _all_failed_error(failures, f"Stage '{self._name}'")
        self.ctx.failures.add(failures.count, failures.latest)
        self.ctx.failures.all_failed |= failures.all_failed

    def _record(self, name: str, origin: Origin, whole_file: bool) -> None:
        stage = self._stages[name]
        self.log.append((stage.number, *identity(origin)))
        for skipper in (self, *self._outers):
            stats = skipper.ctx.stats[name if skipper is self else skipper._name]
            stats.skipped += 1
            stats.skipped_files += whole_file or FileUse.READS_WHOLE in stage.traits.files


def final_marks(ctx: Context, ended: Stage[Any]) -> tuple[CursorWithSkips, ...]:
    """For each stage that has skipped anything, from this one up."""
    logs = (ctx.skip_log(stage.name) for stage in ended.chain())
    return tuple(CursorWithSkips(None, log, len(log)) for log in logs if log)


def at_end(ctx: Context, ended: Stage[Any], last: Cursor) -> Cursor:
    """Its last cursor, for an output that is made once its end is known.

    What it skipped after its last item is then part of that output's history too.
    """
    if not (marks := final_marks(ctx, ended)):
        return last
    marked = logs_marked_in(last)
    starts = (mark._replace(length=0) for mark in marks if id(mark.log) not in marked)
    return AfterEnd(last, (*starts, *marks))


def refuse_empty_epoch(ctx: Context) -> None:
    """Raises for an empty epoch whose failures were spread over several stages or laps."""
    if ctx.failures.all_failed and ctx.failures.count >= _ALL_FAILED and not ctx.drain.asked:
        raise _all_failed_error(ctx.failures, "The pipeline")


def _all_failed_error(failures: Failures, who: str) -> Error:
    return StageError(
        f"{who} had {failures.count} failures and no success in this epoch, which looks like a bug "
        "or an outage and not like bad samples. To go on regardless, pass max_skips=None to the "
        f"loader. The last one was: {failures.latest}"
    )


async def _take_census(ctx: Context, stage: Stage[Any]) -> HostCensus:
    """Samples the lists that the stage's input comes from."""
    census, ctx, indexes = HostCensus(), ctx.untracked(ctx.rank_info), []
    for source in _lists_above(stage):
        with suppress(Error):  # The pass will raise it, if it reads this source at all.
            indexes.append(await source.index(ctx))
    stride = 1 + sum(index.size for index in indexes) // _CENSUS_ITEMS
    random = Random(0)  # A fixed stride could miss hosts that alternate in the list.
    for index in indexes:
        for first in range(0, index.size if index.fetch else 0, stride):
            count = min(stride, index.size - first)
            census.add(index.fetch(first + random.randrange(count))[0], count)
            if ctx.pacer.due():
                await ctx.pacer.pause()
    return census


def _lists_above(stage: Stage[Any]) -> list[Any]:
    """The indexed sources of its items, or none if some items come from elsewhere."""
    lists, left = [], list(stage.inputs)
    while left:
        above = left.pop()
        if not above.inputs and above.indexed:
            lists.append(above)
        elif above.inputs and (above.traits.keeps_values or above.traits.maps):
            left += above.inputs
        else:
            return []
    return lists
