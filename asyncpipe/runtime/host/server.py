"""All that a host holds for one loader, wherever it runs: its pipeline, workers and connections."""

import importlib
import pickle
import sys
import threading
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from asyncpipe.bridge.shipping import own_generators
from asyncpipe.bridge.shipping.payload import LoadFailure, Payload, worker_environment
from asyncpipe.bridge.transport import serialization
from asyncpipe.bridge.worker import seeding
from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context, Memo, Settings, io_threads
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.stage import Remembered, Stage
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.traits import Runs
from asyncpipe.errors import WorkerError
from asyncpipe.runtime.host.feed import Feed
from asyncpipe.runtime.host.outbox import Outbox
from asyncpipe.runtime.hosting.messages import FeedRequest, News, PartKey, Parts, apply_changes
from asyncpipe.runtime.run import Run
from asyncpipe.runtime.shutdown import Lifetime

# The caller's process has a queue of its own, so this one only has to fill the next message.
_READY_BATCHES, _READY_SAMPLES, _READY_BYTES = 2, 64, 16 << 20
_READY_COLUMNS = 8  # Such a batch takes less time to make than a message does.
_WOULD_REPEAT = (
    "Something that the pipeline holds has changed since the last epoch, so the host got a new "
    "copy of it. A random generator in it would start again, and repeat its numbers. Draw from "
    'ap.rng(), or pass host="here".'
)


class HostServer:
    """One thread at a time may call `open`."""

    def __init__(self) -> None:
        self.jobs: dict[str, Any] = {}  # By the payload's name, once it has been loaded here.
        self._memo = Memo()
        self._outbox = Outbox(self._memo.stats)
        self._lifetime = Lifetime(self)
        self._payloads: dict[str, Payload] = {}
        self._loaded: dict[str, int] = {}  # The version of each of `jobs`.
        self._loading = threading.RLock()
        self._remembered: dict[PartKey, Remembered] = {}

    def open(self, request: FeedRequest) -> Feed:
        """If the pipeline can't be loaded, the feed gives the error."""
        self._outbox.begin_pass(request.log_levels, request.warning_filters)
        machine.assigned_cores = request.cores or machine.assigned_cores
        self._lifetime.resources.epochs_overlap = request.epochs_overlap
        last: Stage[Any] | None = None
        try:
            last = self._load(request)
            produce: Any = partial(last.open, cursor=request.cursor)
        except Exception as error:
            produce = partial(_raise, error)
        settings = dict(request.settings)
        if request.cores is None and last is not None:  # The budget was made for another machine.
            shares = 1 + sum(stage.traits.looks_ahead for stage in last.chain())
            settings["stage_memory"] = min(
                settings["stage_memory"], machine.default_memory() // shares
            )
        ready = _READY_BATCHES if last is not None and last.has_batches else _READY_SAMPLES
        if last is not None and any(stage.traits.gives_columns for stage in last.chain()):
            ready = _READY_COLUMNS
        room = min(_READY_BYTES, -(-settings["stage_memory"] // 4))
        output: Queue[Any] = Queue(ready, room, StageCounters(), stretches=True)
        prepare = partial(_prepare, last) if last is not None and request.is_main else None
        run = Run(self._settings(request, settings, last, output), produce, output, None, prepare)
        feed = Feed(run, last, request, self._outbox)
        if request.drained:
            feed.drain()
        self._lifetime.start(run)
        return feed

    def news(self, last: bool = False) -> News:
        """Logs and warnings go with a feed's items, unless no feed is left."""
        return News(self._outbox.events() if last else [], self._outbox.report())

    def close(self) -> None:
        self._lifetime.close()

    def _load(self, request: FeedRequest) -> Stage[Any]:
        for name, payload in request.payloads.items():
            if payload is None:
                continue
            if not payload.job:
                payload = payload._replace(job=self._payloads[name].job)
            if request.cores is None:  # Another machine keeps its own folder and variables.
                payload = payload._replace(environment=worker_environment())
            self._payloads[name] = payload
            if name != request.parts:
                serialization.class_loaders[name] = cache(partial(self._apply, payload))
        if request.runs_users_code and seeding.for_inline is None:
            seeding.for_inline = seeding.InlineSeeder()
        if request.payloads[request.parts] is not None:
            self._apply(self._payloads[request.parts])
        if own_generators.has_restarted:  # A host can't count the samples of async calls.
            raise WorkerError(_WOULD_REPEAT)
        if isinstance(parts := self.jobs[request.parts], LoadFailure):
            raise WorkerError(parts.replace("A worker process", "The host", 1))
        _tell_fsspec(parts)
        for key, value in parts.values.items():
            if isinstance(value, Remembered) and value.lasts:
                parts.values[key] = self._remembered.setdefault(key, value)
        last = _load_stages(request.stages, parts.values)
        self._preload_torch(last, request)
        return last

    def _apply(self, payload: Payload) -> None:
        with self._loading:
            name = payload.stage
            is_loaded = self._loaded.get(name) == payload.version
            payload.apply(self.jobs, b"" if is_loaded else payload.job)
            self._loaded[name] = -1 if isinstance(self.jobs[name], LoadFailure) else payload.version

    def _preload_torch(self, last: Stage[Any], request: FeedRequest) -> None:
        """If workers may send tensors that it has to read, import torch while they do."""
        read = (
            s for s in last.chain() if s.traits.runs is Runs.PROCESS and not getattr(s, "unread", 0)
        )
        names = (stage.name for stage in read if stage.name in request.payloads)
        if "torch" not in sys.modules and any(self._payloads[name].needs_torch for name in names):
            io_threads(self._lifetime.resources).submit(importlib.import_module, "torch")

    def _settings(
        self,
        request: FeedRequest,
        plain: dict[str, Any],
        last: Stage[Any] | None,
        output: Queue[Any],
    ) -> Settings:
        memo = self._memo
        apply_changes(memo.listings, request.listings)
        memo.commits.update(request.commits)
        memo = replace(memo, found=dict(request.found), expected=dict(request.expected))
        if not request.counted:
            memo.stats = defaultdict(StageCounters)
        for stage in last.chain() if last is not None and request.traced else ():
            memo.stats[stage.name].trace = partial(self._outbox.add_span, stage.name)
        return Settings(
            **plain,
            on_callers_loop=False,
            resources=self._lifetime.resources,
            memo=memo,
            drain=Drain(),
            debug=False,
            in_host=True,
            starved=output.starved,
            run_nested=_run_nested,
            payloads={name: self._payloads[name] for name in request.payloads},
        )


def _load_stages(data: bytes, values: dict[PartKey, Any]) -> Stage[Any]:
    """The other end of `dump_stages`, whose module imports far more than a host needs."""

    class StageUnpickler(pickle.Unpickler):
        def persistent_load(self, key: PartKey) -> Any:
            return values[key]

    last: Stage[Any] = serialization.load_request(data, StageUnpickler)[-1]
    return last


async def _prepare(last: Stage[Any], ctx: Context) -> None:
    if seeding.for_inline is not None:  # For async functions, threads and sources.
        seeding.for_inline((*ctx.key, ctx.rank_info.rank), *seeding.BEFORE_ANY_CALL[1:])
    for stage in last.chain():
        await stage.prepare(ctx, last, False)


def _raise(error: Exception, ctx: Context) -> None:
    raise error


def _run_nested(*arguments: Any) -> Any:
    return resolve_name("asyncpipe.runtime.runner:NestedPass")(*arguments)  # Seldom needed.


def _tell_fsspec(parts: Parts) -> None:
    if parts.filesystems or parts.storage_defaults or "fsspec.config" in sys.modules:
        import fsspec.config

        fsspec.config.conf.update(parts.storage_defaults)
        for name, kind in parts.filesystems.items():
            fsspec.register_implementation(name, kind, clobber=True)
