"""One loader's host: starts it, replaces it, and brings its stats, logs and warnings home."""

import logging
import os
import threading
import time
import warnings
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from asyncpipe.bridge.shipping.payload import Payload
from asyncpipe.bridge.transport.exceptions import try_load
from asyncpipe.engine.items import Origin
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import WorkerError
from asyncpipe.observe.progress import DrawnBytes
from asyncpipe.runtime.hosting.link import FeedEnd, HostKind, HostLostError, Link
from asyncpipe.runtime.hosting.messages import (
    TOTALS,
    BarStep,
    Caution,
    FeedRequest,
    HostReport,
    LogLine,
    News,
    QueueView,
    Span,
)

_ANSWER_SECONDS = 1.0  # `stats()` then shows the last report.


class Host:
    """One host, with what it has been sent and what it has reported."""

    def __init__(self, link: Link, stats: defaultdict[str, StageCounters]) -> None:
        self.link = link
        self.has_delivered = False  # An item, to any feed.
        self.listings: dict[str, Any] = {}  # The caller's copies of those that it has.
        self._payloads: dict[str, Payload] = {}
        self._sending = threading.Lock()
        self._stats = stats
        self._report = HostReport(-1, {})
        self._reporting = threading.RLock()
        self._queues: list[_ReportedQueue] = []
        self._bars: dict[str, DrawnBytes] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._payloads)

    def open(self, feed: FeedEnd, request: FeedRequest) -> None:
        """Sends only the payloads and listings that it lacks. Blocks."""
        with self._sending:
            listings = dict.fromkeys(self.listings.keys() - request.listings.keys())
            for key, listing in request.listings.items():
                if self.listings.get(key) is not listing:
                    listings[key] = listing
            payloads = {name: self._unsent(name, each) for name, each in request.payloads.items()}
            self.listings = dict(request.listings)
            feed.open(replace(request, payloads=payloads, listings=listings))

    def publish(self, news: News) -> None:
        """Counts, logs and warns as if the stages ran in this process."""
        if news.report is not None:
            with self._reporting:
                self._count(news.report)
        for event in news.events:
            if type(event) is LogLine:
                _log(event)
            elif type(event) is Caution:
                category = try_load(event.category) or UserWarning
                is_plain = category.__str__ is BaseException.__str__
                message = category.__new__(category, event.text) if is_plain else event.text
                # Not `warn`, since the host has applied this process's filters.
                warnings.showwarning(message, category, event.filename, event.line)
            elif type(event) is BarStep:
                self._draw(event)
            elif type(event) is Span and (trace := self._stats[event.stage].trace) is not None:
                shift = time.perf_counter() - time.time()
                trace(event.lane, event.start + shift, event.end + shift)

    def close_bars(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()

    def _draw(self, step: BarStep) -> None:
        if step.progress is not None:
            if step.label not in self._bars:
                self._bars[step.label] = DrawnBytes(step.label)
            self._bars[step.label].show(*step.progress)
        elif (bar := self._bars.pop(step.label, None)) is not None:
            bar.close()

    def _unsent(self, name: str, payload: Payload | None) -> Payload | None:
        assert payload is not None
        old, self._payloads[name] = self._payloads.get(name), payload
        if old is payload:
            return None
        return payload._replace(job=b"") if old and old.version == payload.version else payload

    def _count(self, report: HostReport) -> None:
        if report.number <= self._report.number:
            return
        before, self._report, self._queues = self._report.stages, report, []
        for name, stage in report.stages.items():
            counters = self._stats[name]
            earlier = before[name].totals if name in before else (0,) * len(TOTALS)
            for field, now, then in zip(TOTALS, stage.totals, earlier, strict=True):
                setattr(counters, field, getattr(counters, field) + now - then)
            self._queues += (queues := list(map(_ReportedQueue, stage.queues)))
            # A stage that has had a queue keeps a dead reference, as it does when it runs here.
            counters.queues = list(map(weakref.ref, queues)) or counters.queues
            counters.inline_call = stage.inline_call
            counters.awaited_generator = stage.awaited_generator
            counters.inputs = {key: given.copy for key, given in stage.inputs.items()}


class HostSession:
    """A resource of the loader."""

    def __init__(self, kind: HostKind, stats: defaultdict[str, StageCounters]) -> None:
        self._kind = kind
        self._stats = stats
        self._host: Host | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._pid = os.getpid()

    def host(self) -> Host:
        """The running host, or a new one. Blocks."""
        with self._lock:
            if self._host is None and not self._closed:
                self._host = Host(self._kind.start(), self._stats)
            if self._host is None or self._closed:  # `close` takes no lock, and `join` follows it.
                raise WorkerError("The loader is closed.")
            return self._host

    def start_early(self) -> None:
        """A process starts in a few milliseconds, and imports while the pass gets ready."""
        if self._kind.same_machine and self._host is None:
            with suppress(WorkerError):  # The pass will get it too.
                self.host()

    def dismiss(self) -> None:
        """End a host that was started for nothing, as the pipeline runs here. Blocks."""
        with self._lock:
            if (host := self._host) is not None and not host.is_used:
                self._host = None
                host.link.join(time.monotonic())

    def discard(self, host: Host, error: HostLostError) -> str | None:
        """Why it ended, or None if another feed has dealt with that. Blocks."""
        with self._lock:
            if self._host is not host or self._closed:
                return None
            self._host = None
            return host.link.cause_of_death(error)

    def refresh(self) -> None:
        """Bring the stats up to date."""
        if (host := self._host) is None or self._closed or self._pid != os.getpid():
            return
        if (news := host.link.news(_ANSWER_SECONDS)) is not None:
            host.publish(news)

    def close(self) -> None:
        self._closed = True
        if (host := self._host) is not None:
            host.link.close()

    def join(self, deadline: float) -> None:
        with self._lock:
            host, self._host = self._host, None
        if host is not None:
            host.link.join(deadline)
            if host.link.last_news is not None:
                host.publish(host.link.last_news)


class _ReportedQueue:
    def __init__(self, view: QueueView) -> None:
        self._view = view

    def __len__(self) -> int:
        return self._view.length

    def fullness(self) -> float:
        return self._view.fullness

    def starved(self) -> bool:
        return self._view.starved

    def under_way(self) -> tuple[Origin, int] | None:
        return self._view.under_way


def log_levels() -> dict[str, int]:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: level for name, each in loggers if (level := getattr(each, "level", 0))}
    return levels | {"": logging.root.level}


def warning_filters() -> list[tuple[Any, ...]]:
    return [
        (action, text, (kind.__module__, kind.__qualname__), module, line)
        for action, text, kind, module, line in warnings.filters
        if isinstance(kind, type)
    ]


def _log(line: LogLine) -> None:
    record = logging.makeLogRecord(line.record)
    vars(record).update({name: try_load(each) for name, each in line.pickled.items()})
    if line.handled_by is None:
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    elif (parent := logging.getLogger(line.handled_by).parent) and parent.hasHandlers():
        parent.callHandlers(record)
