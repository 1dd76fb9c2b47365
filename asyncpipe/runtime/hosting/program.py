"""Pickles a pipeline for a host.

The functions of process stages are pickled for the workers, as they are without a host, which
passes those bytes on. So a host that has no other code of the user's to run imports none of it.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.bridge.shipping.packing import Packer, pickles_of, remote_job
from asyncpipe.bridge.shipping.payload import Payload
from asyncpipe.bridge.shipping.snapshot import Host
from asyncpipe.bridge.transport.references import References
from asyncpipe.bridge.transport.serialization import (
    RequestPickler,
    dump_request,
    joined,
)
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import locate
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.traits import Flow, Runs
from asyncpipe.errors import WorkerError
from asyncpipe.ops.batch.batching import Batch
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.readers.decode import DecodeCheck
from asyncpipe.ops.sources.sequence import DatasetIndices, SequenceSource
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.runtime.gates import EpochGate
from asyncpipe.runtime.hosting.messages import PartKey, Parts, in_workers

_SMALL = (type(None), bool, int, float, str, bytes, range)


class Program(NamedTuple):
    """All that a host needs for one pass, but for the stages of each feed."""

    name: str
    payloads: dict[str, Payload]
    values: dict[PartKey, Any]
    seals: bool


def for_host(
    stage: Stage[Any],
    seals: bool,
    size: Callable[[Stage[Any], Any], int],
    packed: Callable[[Map[Any]], object] = lambda stage: None,
) -> Stage[Any]:
    """The stages as a host runs them. `packed` is given each whose job is pickled apart.

    With `seals`, the results of the last workers pass through the host unread.
    """

    def rewritten(stage: Stage[Any], unread: bool, cached: bool) -> Stage[Any]:
        # A cache's key is made from the functions and data above it, so the host needs them whole.
        above_cache = cached or (stage.traits.flow is Flow.STORE and not stage.indexed)
        above_unread = unread and _hands_on(stage)
        stage = stage.on_inputs(lambda part: rewritten(part, above_unread, above_cache))
        if isinstance(stage, SequenceSource):  # Its items are checked in the caller's process.
            stage = replace(stage, check=None)
            if isinstance(stage.items, DatasetIndices) and not cached:
                return replace(stage, items=range(size(stage, stage.items)), slow_len=False)
        if isinstance(stage, DecodeCheck):
            return replace(stage, decode=stage.decode.for_surveys())
        if not isinstance(stage, Map):
            return stage
        # A sample that can't be unpickled must be skipped by its stage, if that may skip.
        may_skip = stage.on_error != "raise" and stage.traits.runs is Runs.PROCESS
        stage = replace(stage, unread=unread and not stage.batch_size and not may_skip)
        if stage.traits.runs is not Runs.PROCESS or cached:
            return stage
        packed(stage)
        *fused, last = (s if s.traits.files else replace(s, fn=in_workers) for s in stage.steps)
        # A fused step's own inputs are never opened, and hold the functions above it.
        fused = [replace(each, upstream=stage.upstream, fused=()) for each in fused]
        return replace(last, fused=tuple(fused))

    return rewritten(stage, seals, False)


def _hands_on(stage: Stage[Any]) -> bool:
    """Whether it passes its inputs' values on without a look at them."""
    traits = stage.traits
    if isinstance(stage, (Batch, Zip, Probe)):
        return isinstance(stage, (Batch, Zip, EpochGate))
    blind = traits.keeps_values and not traits.by_value and traits.runs is Runs.NOTHING
    has_function = any(callable(value) for _, value in own_fields(stage))
    return blind and traits.flow is not Flow.STORE and not has_function


def own_fields(stage: Stage[Any]) -> Iterator[tuple[str, Any]]:
    """Those that are neither small nor other stages."""
    for field in fields(stage):
        value = getattr(stage, field.name)
        if type(value) not in _SMALL and field.name not in ("upstream", "parts", "fused"):
            yield field.name, value


def values_of(last: Stage[Any]) -> dict[PartKey, Any]:
    steps = (step for stage in last.chain() for step in stage.steps)
    return {(step.name, name): value for step in steps for name, value in own_fields(step)}


def size_of_dataset(stage: Stage[Any], indices: Any) -> int:
    try:
        return len(indices)
    except Exception as error:
        raise locate(error, stage.name) from error


def pack(root: Context, whole: Stage[Any], seals: bool, host: Host, parts: Parts) -> Program:
    """Blocks. `parts` has all but the values."""
    payloads: dict[str, Payload] = {}

    def packed(stage: Map[Any]) -> None:
        payloads[stage.name] = remote_job(root, stage.name, stage.job(root), host=host).payload()

    values = values_of(for_host(whole, seals, lambda *_: 0, packed))
    name = f"parts of {whole.name}"
    packer = root.resources.get(name, lambda: Packer(name, host))
    with packer.lock:
        parts = parts._replace(values=values)
        payloads[name] = packer.pack(parts, pickles_of(root, host), False, _not_picklable)
    return Program(name, payloads, values, seals)


def _not_picklable(parts: Parts, cause: Exception, changed: bool, same_host: bool) -> WorkerError:
    dump = partial(dump_request, same_host=same_host)
    found = (
        (stage, culprit([(name, value)], dump)) for (stage, name), value in parts.values.items()
    )
    stage, what = next((pair for pair in found if pair[1]), (None, f"{cause}."))
    error = WorkerError(
        f"It can't be pickled for a host: {what} Create that object inside the function or with "
        'ap.per_worker, give ap.source() a function that makes an iterator, or pass host="here".'
    )
    error.stage = stage
    return error


def dump_stages(last: Stage[Any], program: Program, same_machine: bool) -> bytes:
    """Blocks, since it may ask a dataset for its length."""
    keys = {id(value): key for key, value in program.values.items()}
    pickler = _StagePickler(None, References() if same_machine else None)
    pickler.keys = keys
    # Sources first, so that a long pipeline does not recurse.
    return joined(pickler.request([*for_host(last, program.seals, size_of_dataset).chain()]))


class _StagePickler(RequestPickler):
    keys: dict[int, PartKey]

    def persistent_id(self, value: Any) -> PartKey | None:
        return self.keys.get(id(value))
