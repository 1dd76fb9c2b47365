"""The stages that give several items for one: `unbatch`, and the second half of `flat_map`."""

import inspect
from abc import abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sized,
)
from contextlib import aclosing
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial, reduce
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe.bridge.shipping import own_generators
from asyncpipe.bridge.worker import seeding
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import CU_SEQLENS, MAX_SEQLEN, Field, get_field, with_field
from asyncpipe.engine.items import (
    Cursor,
    Items,
    Origin,
    PackedOrigin,
    checksum,
    child,
    identity,
    in_any_input,
    locate,
    origins_within,
    stamped,
    version_of,
)
from asyncpipe.engine.lineage import NestedLineage
from asyncpipe.engine.mapping.draws import global_rng_check
from asyncpipe.engine.mapping.steps import Failure, awaited, is_async, is_interruption
from asyncpipe.engine.randomness import current_call, sample_seed
from asyncpipe.engine.replay import Replay, WindowReader, bounds, other_samples, window
from asyncpipe.engine.rewind import Rewind
from asyncpipe.engine.skips import OnError, Skipper
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.tracking import Tracker
from asyncpipe.engine.traits import Flow, Resume, Runs, Skips, Traits
from asyncpipe.engine.used import Used
from asyncpipe.errors import Error, FormatError, StateError, StorageError, UsageError
from asyncpipe.ops.sources.hf_streams import share_of
from asyncpipe.ops.sources.queue_source import refuse_nested
from asyncpipe.ops.sources.tables import by_row
from asyncpipe.ops.stamp import with_stamps

# This key is among a state's inputs once `flat_map` has run a pipeline that may skip. A change of
# world size must know, and can't tell from the plan.
NESTED_SKIPS = "own nested skips"

_END = object()
_EXPANDS = Traits(Flow.EXPAND, resume=Resume.REREADS)
_TOO_FEW = "The state was saved after {} items of one input of '{stage}', which now gives only {}."


class Expand(UnaryStage[Any]):
    """Gives the "children" of each input. A resume makes one input again, and passes over some.

    The cursor has that input's window, the count of its children given, and a `mark` or checksum.
    """

    on_error: OnError = field(default="raise", kw_only=True)

    resume_cost = "makes one input again"

    @abstractmethod
    def children(
        self, ctx: Context, value: Any, origin: Origin, skipper: Skipper
    ) -> AsyncGenerator[Any, None]:
        """Each child, with its origin."""

    @property
    def mark(self) -> tuple[str, ...]:
        """Ends the cursor if release 0.1.0 counted other children, so its states are refused."""
        return ()

    def has_own_sources(self, value: Any) -> bool:
        """Whether its children come from other sources, which a resume checks by a checksum."""
        return False

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        saved, given, *saved_mark = cursor or (None, 0)
        mark: tuple[Any, ...] = self.mark
        stats, skipper = ctx.stats[self.name], Skipper(ctx, [self], self.on_error, shards=True)
        too_few, pacer = partial(_TOO_FEW.format, stage=self.name), ctx.pacer
        journal, read = ctx.journal, bounds(saved)[1]
        inputs = ctx.closing(WindowReader(self, ctx, saved).items())
        async for value, points, origin in inputs:
            checked = self.has_own_sources(value) and not ctx.in_format_2_epoch
            if given and not checked and tuple(saved_mark) != mark and _is_fields(value):
                raise StateError(
                    f"The state counts the fields of a batch of '{self.name}', and not its "
                    "samples. Start without the state, and call set_epoch()."
                )
            replay = None
            if given or checked:
                saved_crc = (*saved_mark, -1)[0] if checked else None
                replay = Replay(given, saved_crc, other_samples(self.name), too_few)
            count, held, end = 0, window(*points), mark
            children = self.children(ctx, value, origin, skipper)
            if (used := ctx.used_part_of(origin)) is not None:
                children = _unused(ctx, children, used)
            async with aclosing(children):
                while not (ctx.skip_again and skipper.skips_again(child(origin, count))):
                    try:
                        stats.awaited_generator = origin
                        sample, own = await children.__anext__()
                    except StopAsyncIteration:
                        break
                    except BaseException as error:
                        if is_interruption(error):
                            raise
                        located = self._located(error, value, origin)
                        of_file = isinstance(located, (StorageError, FormatError))
                        rest = child(origin, count)
                        try:
                            await skipper.skip_or_raise(located, self.name, rest, of_file)
                        finally:
                            del located  # Its traceback refers to this frame.
                        break
                    finally:
                        stats.awaited_generator = None
                    count += 1
                    if replay is not None:
                        replay.advance(checksum(own, replay.crc) if checked else 0)
                        end = (replay.crc,) if checked else mark
                    if count > given:
                        skipper.in_a_row, position = 0, (held, count, *end)
                        if journal is not None:
                            journal.note(held[1] - read)
                            read = held[1]
                        yield sample, skipper.mark(position) if skipper.log else position, own
                    elif perf_counter() > pacer.deadline:
                        await pacer.pause()
            if replay is not None:
                replay.finish()
            given = 0
        await skipper.finish(from_start=cursor is None)

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        """A note is how many inputs it has read since the output before."""
        saved, count, *_ = cursor or (None, 0)
        inputs, latest = Used(), bounds(saved)[1] - 1
        if count:
            inputs.within(latest).add_span(0, count)
        for how, read in zip(used, back.notes(), strict=False):
            if read:
                if inputs.within(latest).spans == [(0, count)]:
                    inputs.add(latest)
                latest, count = latest + read, 0
            inputs.within(latest).add(count, how)
            count += 1
        return back.window(saved, inputs), 0

    def _located(self, error: BaseException, value: Any, origin: Origin) -> Error:
        return locate(error, self.name, origin, value)


async def _unused(
    ctx: Context, children: AsyncGenerator[Any, None], used: Used
) -> AsyncGenerator[Any, None]:
    """The children that had not been delivered when the pipeline changed."""
    number = 0
    async with aclosing(children):
        async for pair in children:
            if isinstance(how := used.at(number), Used):
                ctx.partly_used[identity(pair[1])] = how
            if how is not True:
                yield pair
            number += 1


class Unbatch(Expand):
    collated: bool  # Then a list of arrays is the fields of a tuple, and not samples.
    from_afar: bool = field(default=False, compare=False)  # Other stages follow the `collate`.

    signature = "unbatch"
    traits = _EXPANDS

    @property
    def mark(self) -> tuple[str, ...]:
        return ("samples",) if self.collated and self.from_afar else ()

    def tracker(self) -> Tracker:
        return Tracker(lambda batch: None if self.collated else batch)

    async def children(
        self, ctx: Context, value: Any, origin: Origin, skipper: Skipper
    ) -> AsyncGenerator[Any, None]:
        samples = _rows(value, self.collated)
        for pair in zip(samples, origins_within(origin, len(samples)), strict=True):
            yield pair


def _is_fields(collated: Any) -> bool:
    """Whether it is the columns of tuple samples. Collated strings are a list too, but of rows."""
    return isinstance(collated, (list, tuple)) and not isinstance(collated[0], (str, bytes))


def _rows(batch: Any, collated: bool) -> list[Any]:
    if collated and _is_fields(batch):
        return list(zip(*(_rows(column, True) for column in batch), strict=True))
    if isinstance(batch, Mapping):
        if CU_SEQLENS in batch and type(batch.get(MAX_SEQLEN)) is int:
            batch = {name: batch[name] for name in batch if name not in (CU_SEQLENS, MAX_SEQLEN)}
        columns = {name: _rows(column, collated) for name, column in batch.items()}
        if len(set(map(len, columns.values()))) > 1:
            sizes = {name: len(column) for name, column in columns.items()}
            raise ValueError(f"the batch's fields differ in length: {sizes}")
        values = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in values]
    if is_dataclass(batch) and not isinstance(batch, Sized):
        rows = _rows({each.name: getattr(batch, each.name) for each in fields(batch)}, collated)
        return [
            reduce(lambda made, pair: with_field(made, *pair), row.items(), batch) for row in rows
        ]
    if isinstance(batch, (str, bytes)) or not isinstance(batch, Sized):
        raise TypeError(
            f"unbatch() takes lists, arrays or dicts of them, not {type(batch).__name__}"
        )
    return list(_iterable(batch))


def _iterable(values: Any) -> Any:
    """By row, for a data frame or an Arrow table, whose own iteration goes by column."""
    return by_row(values) if hasattr(type(values), "columns") else values


def _is_pipeline(children: Any) -> bool:
    return isinstance(getattr(children, "_stage", None), Stage) and hasattr(children, "loader")


class Expansion(NamedTuple):
    """What `flat_map`'s function gave for `item`, which is kept only if a field is replaced."""

    item: Any
    children: Any
    call: Any  # For `ap.rng()` in a generator, whose body runs later.
    failure: Failure | None = None  # What an eager generator raised after these children.


@dataclass(frozen=True)
class _Children:
    fn: Callable[[Any], Any]
    eager: bool = field(compare=False)  # Whether a generator runs to its end within the call.
    retried: bool = field(compare=False)  # Then its failure fails the call, which is made again.
    field: Field | None

    def __call__(self, item: Any) -> Any:
        children = self.fn(item if self.field is None else get_field(item, self.field))
        if inspect.isawaitable(children) or (self.eager and inspect.isasyncgen(children)):
            return self._later(item, children)
        return self._expansion(item, children)

    async def _later(self, item: Any, children: Any) -> Expansion:
        if inspect.isawaitable(children):
            children = await children
        if self.eager and inspect.isasyncgen(children):
            made = []
            try:
                async with aclosing(children):
                    async for each in children:
                        made.append(each)
            except Exception as error:
                return self._failed(item, made, error)
            children = made
        return self._expansion(item, children)

    def _expansion(self, item: Any, children: Any) -> Expansion:
        children = _iterable(children)
        wrong = isinstance(children, (str, bytes, Mapping))
        if wrong or not isinstance(children, (Iterable, AsyncIterable)):
            raise TypeError(
                f"fn must give a list, generator or pipeline, not {type(children).__name__}"
            )
        if self.eager and not isinstance(children, AsyncIterable):
            made: list[Any] = []
            try:
                made.extend(own_generators.counted(children))
            except Exception as error:
                return self._failed(item, made, error)
            children = made
        call = None if self.eager else current_call.get(None)
        return Expansion(None if self.field is None else item, children, call)

    def _failed(self, item: Any, made: list[Any], error: Exception) -> Expansion:
        if self.retried:
            raise error
        return Expansion(item, made, None, Failure("", error, None, ()))


def children_of(fn: Callable[[Any], Any], options: Mapping[str, Any]) -> Callable[[Any], Any]:
    """The function for `flat_map`'s first half, a `Map`. It gives an `Expansion` for each item.

    A generator is read lazily by `Flatten`, unless an option applies to the call as a whole.
    """
    asked = any(options[name] for name in ("concurrency", "retries", "timeout"))
    eager = asked or options["executor"] != "inline"
    if inspect.isasyncgenfunction(fn) and options["executor"] != "inline":
        raise ValueError("An async generator runs on the loop. Leave out executor=.")
    on_loop = is_async(fn) or (eager and inspect.isasyncgenfunction(fn))
    children = _Children(fn, eager, bool(options["retries"]), options["field"])
    return partial(awaited, children) if on_loop else children


class Flatten(Expand):
    field: Field | None

    remedy = "which runs one generator at a time: give flat_map concurrency= or executor="

    @property
    def traits(self) -> Traits:
        skips = Skips.NEVER if self.on_error == "raise" else Skips.ON_ERROR
        return replace(_EXPANDS, runs=Runs.GENERATOR, skips=skips, by_value=True)

    def tracker(self) -> Tracker:
        return Tracker(lambda expansion: None if expansion.failure else expansion.children)

    @property
    def signature(self) -> str:
        return f"flat_map(field={self.field!r})"

    def has_own_sources(self, value: Any) -> bool:
        return _is_pipeline(value.children)

    async def children(
        self, ctx: Context, value: Any, origin: Origin, skipper: Skipper
    ) -> AsyncGenerator[Any, None]:
        item, children, call, failure = value
        each: Any
        if type(children) in (list, tuple, range) and failure is None and self.field is None:
            for number, each in enumerate(children):  # The common case runs no code of the user's.
                yield each, child(origin, number)
            return
        call = call or [ctx.key, self.upstream.number, origin, None]
        nested = _is_pipeline(children)
        if ctx.rank_info.world_size > 1 and type(children) is not list and share_of(children):
            raise UsageError(
                "The function gave a dataset from split_dataset_by_node, and dividing it again "
                "would lose data. Leave that out, or pass shard=False to to_torch()."
            )
        if nested:
            refuse_nested(children)
            # A loader of its own, since its stages are not those that this one was planned for.
            seed = sample_seed(ctx.key, self.number, in_any_input(origin))
            if any(s.traits.skips is Skips.ON_ERROR for s in children._stage.chain()):
                ctx.memo.check_input(NESTED_SKIPS, "yes")
            stage = with_stamps(children._stage, reread=True)
            children = ctx.run_nested(stage, seed, skipper, ctx.stats[self.name])
        is_async_source = isinstance(children, AsyncIterable)
        iterator = aiter(children) if is_async_source else iter(children)
        if seeding.for_inline is not None and inspect.isgenerator(iterator):
            iterator = seeding.for_inline.continued(iterator, ctx.key, self.upstream.number, origin)
        elif isinstance(iterator, Generator):
            iterator = global_rng_check(ctx, self.upstream.name).items(iterator)
        number = 0
        try:
            while True:
                token = current_call.set(call)
                try:
                    each = await anext(iterator, _END) if is_async_source else next(iterator, _END)
                finally:
                    current_call.reset(token)
                if each is _END and failure is not None:
                    raise failure.error
                if each is _END:
                    return
                own = child(origin, number)
                if nested:  # Use its identity in that pipeline, which a shuffle does not change.
                    each, inner = each
                    own = child(origin, 0)[:-1] + identity(inner)
                    own = own if ctx.in_format_2_epoch else stamped(own, version_of(inner))
                    own = PackedOrigin(own, NestedLineage(origin, inner))
                sample = each if self.field is None else with_field(item, self.field, each)
                yield sample, own
                number += 1
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()
            elif nested or inspect.isasyncgen(iterator):
                await iterator.aclose()

    def _located(self, error: BaseException, value: Any, origin: Origin) -> Error:
        if isinstance(error, Error) and error.stage:  # From a stage of a pipeline that fn gave.
            return error
        return locate(error, self.upstream.name, origin, value.item)
