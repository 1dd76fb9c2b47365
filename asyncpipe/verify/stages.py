"""All that the checker knows of the library's insides. The rest of it uses the public API."""

import inspect
import io
import pickle
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import cloudpickle

from asyncpipe.arguments import MisuseError, body_of
from asyncpipe.distributed.banding import skips_may_differ
from asyncpipe.engine.dealing import ALONE
from asyncpipe.engine.items import Origin, describe
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import FileUse, Flow, Runs, Traits
from asyncpipe.errors import Error, StateError, WorkerError
from asyncpipe.ops.batch.batching import TimedBatch
from asyncpipe.ops.transform.apply import Apply
from asyncpipe.ops.transform.expand import NESTED_SKIPS
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.pipeline import Pipeline
from asyncpipe.plan.sharding import with_shards
from asyncpipe.runtime.iterator import Pass, PassHooks
from asyncpipe.runtime.loader import Loader

# How two of the library's warnings begin.
GLOBAL_DRAWS = "Stage '.*' draws from the global generator"
SLOW_CALLS = "Stage '.*' holds the event loop"

_DEPENDS_ON_NEIGHBOURS = (Flow.BATCH, Flow.SLICE, Flow.ZIP, Flow.REGROUP, Flow.UNKNOWN)
_CONCURRENCY = {"thread": 3, "process": 2}
_MAX_COPY_BYTES = 1 << 20
_SHARED_ARRAY_BYTES = 1 << 16
_NEVER_S = 1e6


def name_of(pipe: Pipeline[Any]) -> str:
    """Of its last stage."""
    return pipe._stage.name


def input_names(pipe: Pipeline[Any]) -> list[str]:
    return [stage.name for stage in pipe._stage.inputs]


def up_to(pipe: Pipeline[Any], name: str) -> Pipeline[Any]:
    return Pipeline(next(stage for stage in pipe._stage.chain() if stage.name == name))


def kind_of(pipe: Pipeline[Any]) -> str:
    """What its last stage is: a "reader", an "operator" of the user's, or "other"."""
    if FileUse.READS_RECORDS in pipe._stage.traits.files:
        return "reader"
    return "operator" if isinstance(pipe._stage, Apply) else "other"


def uses_workers(pipe: Pipeline[Any]) -> bool:
    return any(stage.traits.runs is Runs.PROCESS for stage in pipe._stage.chain())


def _is_timed(last: Stage[Any]) -> bool:
    return any(stage.traits.timed for stage in last.chain())


def endless_stage(pipe: Pipeline[Any]) -> str | None:
    """The name of one that is sure to keep the epoch from ending."""
    stage = pipe._stage.endless_stage(read_whole=True)
    return None if stage is None else stage.name


class _WithSources(PassHooks):
    def receive(self, value: Any, origin: Origin) -> tuple[Any, str]:
        described = describe(origin)
        return value, str(described) if described.url else ""


def with_sources(loader: Loader[Any]) -> Iterator[tuple[Any, str]]:
    """A pass that gives with each item the file and record that it came from, if any."""
    return Pass(loader._runner, _WithSources())


def keeps_batches_on_another_world(pipe: Pipeline[Any], states: list[Any]) -> bool:
    """Where a stage may skip, the new ranks divide the samples and make batches of their own."""
    return not skips_may_differ(pipe._stage, nested=NESTED_SKIPS in str(states))


def is_refusal(error: Exception) -> bool:
    """Whether it says that the pipeline can never change its world size within an epoch."""
    return isinstance(error, StateError) and "another world size" in str(error)


def alike_on_any_world(pipe: Pipeline[Any]) -> list[str]:
    """The last stages before each rank starts to group or count its own items, as in `batch`."""
    names = {stage.name for stage in pipe._stage.chain()}
    lasts = _last_unaffected(with_shards(pipe._stage), lambda traits: traits.divides)
    # The stage above stands for a shard that the planner has added.
    return [(last if last.name in names else last.inputs[0]).name for last in lasts]


def alike_in_any_order(pipe: Pipeline[Any]) -> list[str]:
    """The last stages at which timing decides the order of the items, but not which there are."""
    lasts = _last_unaffected(pipe._stage, lambda traits: traits.timed)
    return [last.name for last in lasts if _is_timed(last)]


def _last_unaffected(last: Stage[Any], starts: Callable[[Traits], bool]) -> list[Stage[Any]]:
    """On each path from a source, the stage before the first affected one, or else `last`.

    From a stage that `starts` on, any stage whose items depend on their neighbours is affected.
    """
    started: set[Stage[Any]] = set()
    lasts: dict[Stage[Any], list[Stage[Any]]] = {}
    for stage in last.chain():
        above = [each for part in stage.inputs for each in lasts[part]]
        if starts(stage.traits) or not started.isdisjoint(stage.inputs):
            started.add(stage)
        affected = stage in started and stage.traits.flow in _DEPENDS_ON_NEIGHBOURS
        lasts[stage] = above if affected or above != list(stage.inputs) else [stage]
    return lasts[last]


def _rewritten(pipe: Pipeline[Any], change: Callable[[Stage[Any]], Stage[Any]]) -> Pipeline[Any]:
    def rewrite(stage: Stage[Any]) -> Stage[Any]:
        return change(stage.on_inputs(rewrite))

    return Pipeline(rewrite(pipe._stage))


def without_timing(pipe: Pipeline[Any]) -> Pipeline[Any]:
    """With `ordered=False` keeping the order, and `max_wait` never running out."""

    def change(stage: Stage[Any]) -> Stage[Any]:
        if isinstance(stage, TimedBatch):  # It keeps its signature, and what it refuses.
            return replace(stage, max_wait=_NEVER_S)
        return stage.for_rank(ALONE, among=1) if stage.traits.timed else stage

    return _rewritten(pipe, change) if _is_timed(pipe._stage) else pipe


def movable(pipe: Pipeline[Any], executor: str) -> set[str]:
    """The stages that run a plain function elsewhere, and may be able to run it on `executor`."""

    def can_move(stage: Map[Any]) -> bool:
        if is_async(stage.fn) or (stage.timeout and "inline" in (executor, stage.executor)):
            return False
        # A generator that `flat_map` reads lazily can't leave the loop, since it may be endless.
        lazy = not getattr(stage.fn, "eager", True)
        return not (lazy and _is_generator(getattr(stage.fn, "fn", None)))

    maps = (stage for stage in pipe._stage.chain() if isinstance(stage, Map))
    return {stage.name for stage in maps if stage.executor != executor and can_move(stage)}


def _is_generator(fn: Any) -> bool:
    return inspect.isgeneratorfunction(body_of(fn)) or inspect.isasyncgenfunction(body_of(fn))


def moved(pipe: Pipeline[Any], names: Collection[str], executor: str) -> Pipeline[Any]:
    def change(stage: Stage[Any]) -> Stage[Any]:
        if not isinstance(stage, Map) or stage.name not in names:
            return stage
        concurrency = _CONCURRENCY.get(executor)
        if concurrency and stage.concurrency == 1:  # The function may not be thread-safe.
            concurrency = 1
        on_error = stage.on_error if stage.on_error == "raise" else _skip_unless_misplaced
        return replace(stage, executor=executor, concurrency=concurrency, on_error=on_error)

    return _rewritten(pipe, change)


def is_misplaced(error: BaseException | None) -> bool:
    """Whether it says that a function can't run on its executor, whatever the sample.

    The function, its input or its result can't be pickled, it returns an awaitable, or it draws
    from a global generator, which only a worker seeds. The checker makes that warning an error.
    """
    if not isinstance(error, Error):
        return False
    cause = error.__cause__
    draws = isinstance(cause, Warning) and "global generator" in str(cause)
    return isinstance(error, WorkerError) or isinstance(cause, MisuseError) or draws


def _skip_unless_misplaced(error: Error) -> None:
    if is_misplaced(error):
        raise error


def copier(pipe: Pipeline[Any]) -> Callable[[], Pipeline[Any]]:
    """Makes copies of the pipeline as it is now, such as a restarted job would build.

    A copy lacks what later runs leave on an operator or in a closure. A pipeline that can't be
    pickled, or is slow to, stands in for its own copies.
    """
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if file.tell() > _MAX_COPY_BYTES:
                raise OverflowError
            # Loading a class by value would replace the methods of the user's own class.
            if not isinstance(value, (type, Executor, Pipeline)):
                size = getattr(value, "nbytes", None)
                if not isinstance(size, int) or size < _SHARED_ARRAY_BYTES:
                    return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    def copy() -> Pipeline[Any]:
        return Pipeline(Unpickler(io.BytesIO(file.getvalue())).load()[-1])

    file = io.BytesIO()
    try:
        Pickler(file).dump(list(pipe._stage.chain()))  # Sources first, so as not to recurse.
        copy()
    except Exception:
        return lambda: pipe
    return copy
