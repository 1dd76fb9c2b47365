"""Pickles a feed's items and its error in the host, and unpickles them in the caller's process."""

import io
import pickle
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from asyncpipe.bridge.arrays import Stack
from asyncpipe.bridge.transport.exceptions import IN_WORKER, dump_exception, load_exception
from asyncpipe.bridge.transport.serialization import ReplyPickler, dump_reply, try_dump
from asyncpipe.bridge.transport.small_arrays import packed
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.engine.cursors import CursorWithSkips, PatchedTuple
from asyncpipe.engine.items import (
    Item,
    Lineage,
    Origin,
    PackedOrigin,
    RowOrigins,
    is_batch,
    locate,
    parts_of,
    without_sequences,
)
from asyncpipe.engine.journal import Journal, Key
from asyncpipe.errors import Error, WorkerError
from asyncpipe.runtime.hosting.messages import End, News

_LONGEST_CHAIN = 16
_WAY_OUT = 'Convert it in the pipeline, or pass host="here".'


class ItemWriter:
    """One for each feed. Cursors share lists that only grow, and those are sent by their growth."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._sent: dict[int, tuple[list[Any], int]] = {}  # By `id`, with how much has been sent.
        self._journals = WeakSet[Journal]()

    def message(
        self, news: News | None, items: list[Item[Any]], end: End | None
    ) -> tuple[list[Any], list[Stack], bool]:
        """The pickles' parts, the large arrays that they leave out, and whether it is the last."""
        shared: list[Stack] = []
        pickler = _MessagePickler(shared, self._sent, self._journals)
        pickler.dump(news)
        for value, cursor, origin in items:
            sizes = len(pickler.parts), len(shared)
            try:
                pickler.dump((cursor, _to_send(origin)))
                pickler.dump(packed(value))
            except Exception as error:
                del pickler.parts[sizes[0] :], shared[sizes[1] :]
                found = culprit([("item", value)], dump_reply) or f"{error}."
                problem = WorkerError(f"The item can't leave its host: {found} {_WAY_OUT}")
                end = End(dump_chain(locate(problem, self._stage, origin)))
                break
        self._sent = pickler.used if items else self._sent
        # By another pickler, since one that has failed may refer to what it never wrote.
        return [*pickler.parts, *dump_reply(end and pickle.dumps(end))], shared, end is not None


@dataclass(slots=True, eq=False)
class _PickledLineage(Lineage):
    origin: bytes

    def origins(self) -> tuple[Origin, ...]:
        return parts_of(pickle.loads(self.origin)) or ()


def _to_send(origin: Origin) -> Origin:
    """A batch's sequences stay pickled until they are read, which spares the caller's process."""
    if not isinstance(origin, tuple) or not is_batch(origin):
        return origin
    if (plain := without_sequences(origin)) is origin:
        return origin
    if type(origin) is tuple:  # A row's sequences, as a batch, read the same and pickle faster.
        origin = tuple(
            own if type(own := getattr(row, "sequences", None)) is tuple else row for row in origin
        )
    return PackedOrigin(plain, _PickledLineage(pickle.dumps(origin)))


class _MessagePickler(ReplyPickler):
    def __init__(
        self,
        shared: list[Stack],
        sent: dict[int, tuple[list[Any], int]],
        journals: WeakSet[Journal],
    ) -> None:
        super().__init__(shared)
        self._journals = journals
        self._sent = sent
        self.used: dict[int, tuple[list[Any], int]] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Journal:
            begins = None if value in self._journals else value.beginning
            self._journals.add(value)
            return _journal, (value.token, begins, *value.hand_over())
        if kind is RowOrigins:
            return value.compact()
        if kind is PackedOrigin:
            return value.__reduce__()
        if kind is not CursorWithSkips and kind is not PatchedTuple:
            return super().reducer_override(value)
        first, growing, length = value
        key = id(growing)
        known = self.used.get(key) or self._sent.get(key)
        start = 0 if known is None else known[1]
        self.used[key] = growing, max(start, length)
        first = None if kind is PatchedTuple and known else first
        return _grown, (kind, key, start, growing[start:length], length, first)


_journals = WeakValueDictionary[bytes, Journal]()  # The caller's copies, by their token.


def _journal(token: bytes, begins: tuple[Key, int, bool] | None, *entries: Any) -> Journal:
    journal = _journals[token] if begins is None else Journal(*begins, token)
    journal.take_over(*entries)
    return _journals.setdefault(token, journal)


def _grown(*_: Any) -> Any:
    raise AssertionError("`_MessageUnpickler` puts its own method in this one's place.")


class ItemReader:
    """The other end of an `ItemWriter`."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._known: dict[int, tuple[Any, list[Any]]] = {}
        self.ended = False

    def read(self, body: Any, buffers: list[Any]) -> tuple[News | None, Iterator[Item[Any]]]:
        unpickler = _MessageUnpickler(body, buffers, self._known)
        return unpickler.load(), self._items(unpickler)

    def _items(self, unpickler: "_MessageUnpickler") -> Iterator[Item[Any]]:
        while type(head := unpickler.load()) is tuple:
            yield self._value(unpickler, head[1]), *head
        self._known = unpickler.used or self._known
        if head is not None:
            self.ended = True
            if chain := pickle.loads(head).error:
                raise _load_chain(chain)

    def _value(self, unpickler: pickle.Unpickler, origin: Origin) -> Any:
        try:
            return unpickler.load()
        except Exception as error:
            problem = WorkerError(f"The result can't be unpickled: {error!r}")
            raise locate(problem, self._stage, origin) from error


class _MessageUnpickler(pickle.Unpickler):
    def __init__(self, body: Any, buffers: list[Any], known: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(body), buffers=buffers)
        self.used = used = dict[int, tuple[Any, list[Any]]]()

        # Not a method: the memo would make a cycle, which would keep the batch's memory on loan.
        def grown(kind: Any, key: int, start: int, new: list[Any], length: int, first: Any) -> Any:
            is_new = kind is PatchedTuple and first is not None
            entry = None if is_new else used.get(key) or (known.get(key) if start else None)
            base, growing = used[key] = entry or (first, [])
            # An outer cursor is built after those within it, which may have sent later entries.
            growing += [None] * (start - len(growing))
            growing[start : start + len(new)] = new
            return kind(base if kind is PatchedTuple else first, growing, length)

        self._grown = grown

    def find_class(self, module: str, name: str) -> Any:
        return (
            self._grown
            if name == "_grown" and module == __name__
            else super().find_class(module, name)
        )


def dump_chain(error: BaseException) -> list[Any]:
    """An error and its causes, each with its traceback as text."""
    chain: list[Any] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _LONGEST_CHAIN:
        is_cause = link.__cause__ is not None
        chain.append((dump_exception(link, try_dump), _traceback_of(link), is_cause))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def _traceback_of(error: BaseException) -> str:
    """Empty if it has a worker's, or if it is one of ours that no other code has seen."""
    homes = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    only_ours = isinstance(error, Error) and all(
        home.startswith(("asyncpipe.", "asyncio.", "concurrent.", "contextlib")) for home in homes
    )
    if only_ours or any(note.startswith(IN_WORKER) for note in getattr(error, "__notes__", ())):
        return ""
    if isinstance(error, BaseExceptionGroup):  # Its members' tracebacks say where it failed.
        return "".join(traceback.format_exception(error, chain=False)).rstrip()
    return "".join(traceback.format_tb(error.__traceback__)).rstrip()


def _load_chain(chain: list[Any]) -> BaseException:
    below: BaseException | None = None
    for dumped, frames, is_cause in reversed(chain):
        error = load_exception(dumped)
        setattr(error, "__cause__" if is_cause else "__context__", below)
        if frames:
            error.add_note(f"In the host process:\n{frames}")
        below = error
    assert below is not None
    return below
