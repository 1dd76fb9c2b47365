"""A loader inside torch's `DataLoader`, whose workers each hold a copy of it.

The first worker runs the whole pipeline, which brings its own parallelism, and the others give
nothing. So the output and the state are those of a loop without workers.
"""

import json
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from multiprocessing import RawArray
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from asyncpipe.adapters.trainers import TrainersLoader
from asyncpipe.checkpoint.state import Position
from asyncpipe.errors import StateError
from asyncpipe.runtime.run import Run

T_co = TypeVar("T_co", covariant=True)

_SIZE = 256
_OTHER_COPY = "a DataLoader's worker"

_made: defaultdict[int, Iterator[int]] = defaultdict(count)


def spawning() -> bool:
    """Whether what is being pickled is for a process that `multiprocessing` is starting."""
    return get_spawning_popen() is not None


class Note(NamedTuple):
    seed: int
    epoch: int
    started: bool  # Then only the copy that posted this knows how far the pass has got.
    loaded: bool  # Whether there is a position within the epoch, which a note has no room for.


class Board:
    """The latest note, in memory that a fork inherits and a spawned process is sent."""

    def __init__(self) -> None:
        self._memory: Any = RawArray("c", _SIZE)
        self._seen = b""

    def post(self, note: Note) -> None:
        serial = json.loads(self._memory.value or b"[0]")[0] + 1
        self._seen = json.dumps([serial, *note]).encode()
        self._memory.raw = self._seen.ljust(_SIZE, b"\0")

    def news(self) -> Note | None:
        """What another copy has posted since this one last looked."""
        if (text := self._memory.value) == self._seen:
            return None
        note = Note(*json.loads(text)[1:])
        self._seen = self._seen if note.loaded else text  # It can't be acted on, so it stays news.
        return note


class _OnlyWorker:
    """What `get_worker_info` gives in the first worker. The pipeline's threads are told that there
    is no other, or a source that divides itself among workers would give only a part."""

    def __init__(self, info: Any) -> None:
        self._info = info
        self._thread = threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        if name == "num_workers" and threading.current_thread() is not self._thread:
            return 1
        return getattr(object.__getattribute__(self, "_info"), name)


class WorkersLoader(TrainersLoader[T_co]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._made_in_worker = get_worker_info() is not None
        self._board = Board()
        self._elsewhere = False  # Whether another copy has run the latest pass.
        self._worker_pid: int | None = None
        plan = zlib.crc32(repr(self._signatures).encode())
        self._name = f"{plan:08x}-{next(_made[plan])}"  # The same on each rank.

    @property
    def epoch(self) -> int:
        self._catch_up()
        return super().epoch

    def set_epoch(self, epoch: int) -> None:
        self._catch_up()
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        if self._worker:
            return {}
        self._catch_up()
        if self._elsewhere:
            raise StateError(
                "A DataLoader's worker has the position. Use torchdata's StatefulDataLoader, or "
                "num_workers=0. Between epochs, call set_epoch(dataset.epoch) first."
            )
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        if not self._worker:
            super().load_state_dict(state_dict)
            # A worker loads for the loop that it was started for.
            self._post(started=self._worker is not None)

    def __iter__(self) -> Any:
        if self._worker:
            return iter(())
        if self._worker is not None:
            if self._worker_pid != os.getpid():
                self._worker_pid = os.getpid()
                self._enter_worker()
                torch_worker._worker_info = _OnlyWorker(get_worker_info())  # type: ignore[assignment]
            with suppress(StateError):  # Here it would end the worker. The first item raises it.
                self._catch_up()
            if self._started:  # Now, since StatefulDataLoader takes a state before the first item.
                self._move_to(Position(self._position.seed, self._next_epoch), "a new loop")
        return self._new_pass()

    def _new_pass(self) -> Any:
        return super().__iter__()

    @property
    def _worker(self) -> int | None:
        """Which worker this copy is in. A loader that was made in one is that worker's own."""
        info = None if self._made_in_worker else get_worker_info()
        return None if info is None else info.id

    def _enter_worker(self) -> None:
        """Called once in a worker, before its first loop."""

    def _begin(self, blocking: bool) -> Run[T_co]:
        self._catch_up()
        run = super()._begin(blocking)
        self._post(started=True)
        if self._worker is not None:
            self._fetcher = None  # A fork's copy of it never changes.
        return run

    def _end_epoch(self) -> None:
        # StatefulDataLoader would take a worker's state of the next epoch for the rest of this one.
        if self._worker is None:
            super()._end_epoch()

    def _move_to(self, position: Position, cause: str) -> None:
        super()._move_to(position, cause)
        self._elsewhere = False
        if self._worker is None and cause != _OTHER_COPY:
            self._post(started=False)

    def _post(self, started: bool) -> None:
        position = self._position
        waiting = self._loaded if isinstance(self._loaded, list) else filter(None, [self._loaded])
        loaded = not started and not (position.fresh and all(s.position.fresh for s in waiting))
        self._board.post(Note(position.seed, position.epoch, started, loaded))

    def _catch_up(self) -> None:
        if (note := self._board.news()) is None:
            return
        if note.loaded:
            raise StateError(
                "A state was loaded after the DataLoader's persistent workers had started. Load it "
                "before the first loop, or make a new DataLoader."
            )
        self._move_to(Position(note.seed, note.epoch), _OTHER_COPY)
        self._started = self._elsewhere = note.started
        self._memo.expected, self._loaded = {}, None
