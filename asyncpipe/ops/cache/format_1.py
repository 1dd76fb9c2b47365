"""Finds the cache entries that release 0.1.0 wrote, by computing their names as it did.

Those names did not cover the code of functions. No result here may change, or old entries would no
longer be found, so this module tests stages' classes as that release did.
"""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeGuard

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.ops.batch.batching import Batch
from asyncpipe.ops.batch.collate import Collate
from asyncpipe.ops.batch.collator import Collator
from asyncpipe.ops.batch.pack import Pack
from asyncpipe.ops.cache.base import CacheSettings
from asyncpipe.ops.cache.key import unfused
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.order.shard import share_made
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.readers.local_paths import source_of
from asyncpipe.ops.readers.read_bytes import ReadBytes
from asyncpipe.ops.readers.read_parquet import ReadParquet
from asyncpipe.ops.sources.files import Files, FileSource
from asyncpipe.ops.sources.image_folder import ImageFolder
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.sources.nested import is_nested
from asyncpipe.ops.sources.sequence import SequenceSource
from asyncpipe.ops.transform.expand import Expand
from asyncpipe.ops.transform.join import Join
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.transform.pipe import Pipe
from asyncpipe.storage.listing import Listing
from asyncpipe.storage.secrets import address

_NAME = re.compile(r"[0-9a-f]{24}\.items")
_MAX_DEPTH = 6


def format_1_path(cache: CacheSettings[Any], ctx: Context, names: list[str]) -> str | None:
    """The path of this cache's entry, if it is among the `names` in its folder."""
    if any(map(_NAME.fullmatch, names)):
        with suppress(Exception):  # Then the release could not have cached this pipeline either.
            if (name := _name(cache, ctx)) in names:
                return os.path.join(cache.folder, name)
    return None


def _name(cache: CacheSettings[Any], ctx: Context) -> str:
    stages = (stage for stage in _as_fused_then(cache.upstream) if stage.signature)
    plan = [(stage.signature, stage.name, stage.input, _contents(stage)) for stage in stages]
    key = repr((plan, cache.version, ctx.key[0], share_made(cache, ctx))).encode()
    return f"{blake2(key, size=12).hexdigest()}.items"


async def gave_other_items(cache: CacheSettings[Any], ctx: Context) -> bool:
    """Whether the old entry has samples from hidden files, or lacks partition columns."""
    stages = list(cache.chain())
    all_columns = any(isinstance(s, ReadParquet) and s.columns is None for s in stages)
    for source in stages if cache.check_files else ():
        if isinstance(source, FileSource):
            now = ctx.memo.listings[source.name]
            if all_columns and now[0].partition is not None:
                return True
            then = await source.list_with(ctx, source.storage, format_2=True)
            hidden = await ctx.threads.run(then.beyond, now)
            if await ctx.threads.run(_any_has_data, then, hidden):
                return True
    return False


def lacks_origins(cache: CacheSettings[Any]) -> str | None:
    """The name of a stage above it whose items the release could not trace to their records."""
    for stage in cache.chain():
        if isinstance(stage, (Pack, Pipe, Expand)) or stage.traits.flow is Flow.ZIP:
            return stage.name
        if isinstance(stage, IterableSource) and is_nested(stage.source):
            return stage.name
        reads = isinstance(stage, Interleave)
        if reads and any(each.traits.flow is Flow.EXPAND for each in stage.inputs[0].chain()):
            return stage.name
    return None


def _any_has_data(listing: Listing, urls: set[str]) -> bool:
    return any(file.size != 0 for file in listing if file.url in urls)


def _as_fused_then(last: Stage[Any]) -> list[Stage[Any]]:
    """The stages that the release's planner did not fuse into a later one. Only they counted."""
    tasks: list[list[Stage[Any]]] = []
    for stage in (each for each in unfused(last) if not isinstance(each, Probe)):
        above = [task[-1] for task in tasks[-2:]] if stage.inputs else []
        if isinstance(stage, Collate):
            fuses = isinstance(above[-1], Batch) and not is_async(stage.fn) and _in_worker(above[0])
            if fuses and all(each.traits.one_to_one for each in tasks[-2]):
                del tasks[-2]
        elif _in_worker(stage) and _joins(above[-1], stage):
            tasks[-1].append(stage)
            continue
        tasks.append([stage])
    return [task[-1] for task in tasks]


def _in_worker(stage: Stage[Any]) -> TypeGuard[Map[Any]]:
    if not isinstance(stage, Map) or isinstance(stage, Collate):
        return False
    return stage.executor == "process" and stage.ordered and stage.simply_called


def _joins(first: Stage[Any], second: Map[Any]) -> bool:
    if isinstance(first, ReadBytes) and not isinstance(source_of(first.upstream), FileSource):
        return False
    if isinstance(first, ReadBytes) and first.executor != "process":
        first = first.as_step_of(second) or first
    if not _in_worker(first):
        return False
    return (first.concurrency, first.on_error) == (second.concurrency, second.on_error)


def _contents(stage: Stage[Any]) -> object:
    if isinstance(stage, Files):
        return [address(pattern, stage.storage, as_released=True) for pattern in stage.patterns]
    if isinstance(stage, ImageFolder):
        return address(stage.root, stage.storage, as_released=True)
    if isinstance(stage, SequenceSource):
        return len(stage.items), _shallow(getattr(stage.items, "dataset", stage.items))
    if isinstance(stage, IterableSource):
        return _shallow(stage.source)
    if isinstance(stage, Pack):
        return repr(stage.pad)
    if isinstance(stage, Collate) and isinstance(fn := stage.fn, Collator):
        if type(fn) is not Collator:  # It has options that the release lacked.
            return repr(fn)
        return f"Collator(to={fn.to!r}, deferred=False, pad={fn.pad!r}, lengths={fn.lengths!r})"
    if isinstance(stage, Sampled) and not stage.traits.shuffles:
        return zlib.crc32(np.array(list(map(int, stage.sampler))[: stage.count], "i8").tobytes())
    if isinstance(stage, Join):
        if isinstance(table := stage.table._source, Mapping):
            return _shallow(table)
        return [(each.signature, _contents(each)) for each in table._stage.chain()]
    return None


def _shallow(value: Any, depth: int = _MAX_DEPTH) -> int:
    """A checksum of plain data, or of a function's or object's name, strings, paths and flags.

    An object's numbers and lists are left out, since they may be counters that change with use.
    """
    parts: list[Any]
    if isinstance(value, (str, bytes, int, float, range, os.PathLike, type(None))):
        return zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode())
    if hasattr(value, "tobytes") and not getattr(getattr(value, "dtype", None), "hasobject", False):
        return zlib.crc32(value.tobytes())
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, (list, tuple)) or hasattr(value, "tolist"):
        parts = [value.tolist()] if hasattr(value, "tolist") else list(value)
    elif isinstance(value, partial):
        parts = [value.func, _settings([*value.args, *value.keywords.values()])]
    elif isinstance(value, MethodType):
        parts = [value.__name__, value.__self__]
    elif isinstance(value, FunctionType):
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__name__, code.co_names, _settings([*code.co_consts, *cells])]
    else:
        name = getattr(value, "__name__", None) or type(value).__name__
        attributes = getattr(value, "__dict__", {}).values()
        parts = [name, getattr(value, "url", None), _settings(attributes)]
    crc = 0
    for part in parts if depth else ():
        crc = zlib.crc32(_shallow(part, depth - 1).to_bytes(4), crc)
    return crc


def _settings(values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, (str, bool, os.PathLike))]
