"""The stage that runs DALI: in the trainer's process, after the ranks have evened out their steps.

A batch keeps its cursor and its origin through it, so the state knows nothing of DALI.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from asyncpipe.adapters import gpu
from asyncpipe.adapters.dali.columns import (
    RowError,
    columns_of,
    tensors_of,
    values_of,
    with_outputs,
)
from asyncpipe.adapters.dali.graph import BuiltGraph, DaliGraph, Name, nvidia_dali
from asyncpipe.adapters.dali.rows import UnskippableError, origin_without_row, without_row
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, Origin, is_batch, locate
from asyncpipe.engine.randomness import sample_seed
from asyncpipe.engine.skips import OnError, Skipper
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.errors import Error
from asyncpipe.ops.batch.batching import Batches
from asyncpipe.ops.batch.bucket import Bucket
from asyncpipe.ops.batch.gather import handed_over
from asyncpipe.ops.order.prefetch import Prefetch

_STAGE_NUMBER = -1  # In the seeds. No stage of a pipeline has it.
_MOST_RESERVED = 4096  # DALI allocates for its largest batch, so a larger one has to come first.


@dataclass(frozen=True)
class DaliStep:
    """What a torch dataset is given. See `LastStep`."""

    graph: DaliGraph
    ragged: frozenset[Name]
    batch_size: int  # A guess.
    on_error: OnError
    name: str = "dali"

    def extend(self, plan: Prefetch[Any], device: torch.device | None, ahead: int) -> Prefetch[Any]:
        cuda = device if device is not None and device.type == "cuda" else None
        return Prefetch(RunDali(plan, self, cuda, name=self.name), ahead, None, name=self.name)


def is_uncollated(stage: Stage[Any]) -> bool:
    """Whether its items are lists of samples, in which a position is not a field."""
    if isinstance(stage, (Batches, Bucket)):
        return True
    return stage.traits.keeps_values and any(map(is_uncollated, stage.inputs))


def batch_size_of(stage: Stage[Any]) -> int:
    """So that DALI is set up alike, even if a resume's first batch is a short one."""
    sizes = (each.size for each in stage.chain() if isinstance(each, Batches))
    return max((size for size in sizes if size <= _MOST_RESERVED), default=1)


class RunDali(Probe[Any]):
    step: DaliStep
    device: torch.device | None

    traits = Traits(Flow.ONE_TO_ONE)
    remedy = 'which runs DALI: decode with device="mixed", or raise num_threads='

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        thread = ctx.resources.get("thread of DALI", lambda: Threads(1))
        feeder = DaliFeeder(self.step, self.device)
        skipper = Skipper(ctx, [self], self.step.on_error)
        try:
            async for batch, position, origin in ctx.input(cursor):
                started, seed = perf_counter(), sample_seed(ctx.key, _STAGE_NUMBER, origin)
                batch = handed_over(batch)
                while True:
                    try:
                        result = await thread.run(feeder.process, batch, seed)
                        break
                    except RowError as failure:
                        batch, origin = await self._skip(skipper, failure, batch, origin)
                    except Exception as error:
                        raise locate(error, self.name, origin, batch) from error
                skipper.in_a_row = 0
                ctx.stats[self.name].busy_s += perf_counter() - started
                yield result, position, origin
        finally:
            await thread.finish(feeder.close)

    async def _skip(
        self, skipper: Skipper, failure: RowError, batch: Any, origin: Origin
    ) -> tuple[Any, Origin]:
        """The batch without the sample that failed, if `on_error` allows that."""
        fields, error = self.step.graph.fields, self._in_row(failure, batch, origin)
        if self.step.on_error == "raise":
            raise error from error.__cause__
        count = len(values_of(batch, fields[0]))
        try:
            rest = without_row(batch, fields, failure.row, count)
        except UnskippableError as reason:
            advice = f"It can't be skipped, since {reason}. filter() it out before batch()."
            error.args = (f"{error.args[0]}\n{advice}",)
            raise error from error.__cause__
        await skipper.skip_or_raise(error, self.name, origin)
        return rest, origin_without_row(origin, failure.row, count)

    def _in_row(self, failure: RowError, batch: Any, origin: Origin) -> Error:
        row, fields = failure.row, self.step.graph.fields
        columns = {each: values_of(batch, each) for each in fields}
        count = len(columns[fields[0]])
        if isinstance(batch, Mapping) and isinstance(batch.get("__key__"), (list, tuple)):
            columns["__key__"] = batch["__key__"]
        sample = {name: column[row] for name, column in columns.items() if len(column) == count}
        own = origin[row] if is_batch(origin) and len(origin) == count else origin
        error = locate(failure.error, self.name, own, sample.get(None, sample))
        if own is origin:
            error.args = (f"In row {row}: {error.args[0]}",)
        return error


class DaliFeeder:
    """One pass's DALI pipeline, so each epoch calls the graph anew and sees what has changed."""

    def __init__(self, step: DaliStep, device: torch.device | None) -> None:
        self._step = step
        self._device = device
        self._built: BuiltGraph | None = None
        self._lock = threading.RLock()  # Once the loader is closed, `close` gets another thread.

    def process(self, batch: Any, seed: int) -> Any:
        fields, results = self._step.graph.fields, {}
        columns = columns_of(batch, fields)
        with self._lock:
            for name, output in self._run(columns, seed).items():
                on_gpu = isinstance(output, nvidia_dali.tensors.TensorListGPU)
                device = self._device if on_gpu else None
                results[name] = tensors_of(output, name, name in self._step.ragged, device)
        return with_outputs(batch, fields, results)

    def close(self) -> None:
        with self._lock:
            built, self._built = self._built, None
            if built is not None:
                built.close()

    def _run(self, columns: list[list[Any]], seed: int) -> dict[Name, Any]:
        count = len(columns[0])
        built = self._for_size(count)
        try:
            return built.run(columns, seed)
        except Exception:
            # DALI does not always say which sample it failed on, so try each alone.
            self.close()
            built = self._for_size(1)
            for row in range(count):
                try:
                    built.run([column[row : row + 1] for column in columns], seed)
                except Exception as error:
                    self.close()
                    raise RowError(row, error) from None
            raise

    def _for_size(self, count: int) -> BuiltGraph:
        if self._built is None or self._built.size < count:
            size = self._step.batch_size if self._built is None else 2 * self._built.size
            self.close()
            if self._device is not None:
                torch.cuda.set_device(self._device)
                gpu.ignore_graph_captures()
            index = None if self._device is None else self._device.index
            self._built = BuiltGraph(self._step.graph, max(size, count), index)
        return self._built
