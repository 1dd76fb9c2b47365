"""Collects a host's log records, warnings and spans, and its stats, for the caller's process."""

import logging
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

from asyncpipe.bridge.transport.serialization import try_dump
from asyncpipe.engine.stats import StageCounters
from asyncpipe.observe.progress import BytesBar
from asyncpipe.runtime.hosting.messages import (
    TOTALS,
    BarStep,
    Caution,
    Event,
    HostReport,
    LogLine,
    QueueView,
    Span,
    StageReport,
)

_PLAIN = (type(None), bool, int, float, str, bytes)


class Outbox(logging.Handler):
    """There is one in a host. It takes over the root logger, warnings and progress bars."""

    def __init__(self, stats: Mapping[str, StageCounters]) -> None:
        super().__init__()
        self.is_urgent = False  # Whether it holds something that should not wait for an item.
        self._stats = stats
        self._events: deque[Event] = deque()
        self._numbers = count()
        self._levels: dict[str, int] = {}
        logging.root.addHandler(self)
        warnings.showwarning = self._warn
        BytesBar.drawn_by = partial(_SentBar, self._add)

    def begin_pass(self, levels: dict[str, int], filters: list[tuple[Any, ...]]) -> None:
        for name, level in (dict.fromkeys(self._levels, logging.NOTSET) | levels).items():
            logging.getLogger(name).setLevel(level)
        self._levels = levels
        # The caller's filters apply here, so that a warning that is an error fails its own sample.
        named = [(how, text, _NamedCategory(kind), *rest) for how, text, kind, *rest in filters]
        warnings.filters[:] = named  # type: ignore[index]
        warnings.simplefilter("ignore", ResourceWarning)  # Its open files are its own concern.

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = record.getMessage()
        except Exception:
            self.handleError(record)
            return
        every = vars(record) | {"msg": text, "args": None, "exc_info": None}
        fields = {name: each for name, each in every.items() if type(each) in _PLAIN}
        pickled = {name: try_dump(each) for name, each in every.items() if name not in fields}
        if record.exc_info and record.exc_info[0] and not record.exc_text:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        handled_by, logger = None, logging.getLogger(record.name)
        while logger.parent is not None:
            if any(type(each) is not logging.NullHandler for each in logger.handlers):
                handled_by = logger.name
            logger = logger.parent
        self._add(LogLine(fields, pickled, handled_by))

    def add_span(self, stage: str, lane: int, start: float, end: float) -> None:
        shift = time.time() - time.perf_counter()
        self._events.append(Span(stage, lane, start + shift, end + shift))

    def events(self) -> list[Event]:
        self.is_urgent, events = False, []
        while True:
            try:
                events.append(self._events.popleft())
            except IndexError:
                return events

    def report(self) -> HostReport:
        with self.lock:  # type: ignore[union-attr]
            stages = {name: _report_of(each) for name, each in dict(self._stats).items()}
            return HostReport(next(self._numbers), stages)

    def _warn(
        self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        self._add(Caution(str(message), try_dump(category), filename, lineno))

    def _add(self, event: Event) -> None:
        self._events.append(event)
        self.is_urgent = True


class _NamedCategory:
    """Matches a category and its subclasses by name, so that its module need not be imported."""

    def __init__(self, name: tuple[str, str]) -> None:
        self._name = name

    def __subclasscheck__(self, kind: type) -> bool:
        return any((each.__module__, each.__qualname__) == self._name for each in kind.__mro__)


class _SentBar:
    def __init__(self, add: Callable[[Event], None], label: str) -> None:
        self._add, self._label = add, label
        self._shown: tuple[int, int] | None = None

    def show(self, done: int, total: int) -> None:
        if (done, total) != self._shown:
            self._shown = done, total
            self._add(BarStep(self._label, self._shown))

    def close(self) -> None:
        self._add(BarStep(self._label, None))


def _report_of(counters: StageCounters) -> StageReport:
    queues = [
        QueueView(len(queue), queue.fullness(), queue.starved(), queue.under_way())
        for queue in counters.watched()
    ]
    totals = tuple(getattr(counters, name) for name in TOTALS)
    inputs = {key: given() for key, given in counters.inputs.items()}
    return StageReport(totals, queues, counters.inline_call, counters.awaited_generator, inputs)
