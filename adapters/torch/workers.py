"""A dataset inside torch's `DataLoader`, whose workers each hold a copy of it.

The first worker runs the whole pipeline, which brings its own parallelism, and the others give
nothing. So the output and the state are those of a loop without workers.
"""

import json
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from multiprocessing import RawArray
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from asyncpipe.distributed.ranks import Ranks
from asyncpipe.errors import StateError
from asyncpipe.runtime.epochs import EpochTracker

_NOTE_BYTES = 256

_made: defaultdict[int, Iterator[int]] = defaultdict(count)


class WorkerCopies:
    """Keeps the copies of one dataset in the same epoch, through a note in shared memory.

    The note has the seed and the epoch, but no room for a position within the epoch.
    """

    def __init__(self, epochs: EpochTracker) -> None:
        plan = zlib.crc32(repr(epochs.signatures).encode())
        self.name = f"{plan:08x}-{next(_made[plan])}"  # The same on each rank.
        self.made_in_worker = get_worker_info() is not None
        self.items_went_elsewhere = False  # Unlike `ran_elsewhere`, it outlasts a `set_epoch`.
        self._epochs = epochs
        self._note: Any = RawArray("c", _NOTE_BYTES)
        self._seen = b""  # The note as this copy last read or wrote it.
        self._noted = epochs.position  # This copy's position at that time.
        self._ran_elsewhere = False
        self._worker_pid: int | None = None
        self._pid, self._rank_at_fork = os.getpid(), Ranks().found()

    @property
    def worker(self) -> int | None:
        """Which worker this copy is in. A dataset that was made in one is that worker's own."""
        info = None if self.made_in_worker else get_worker_info()
        return None if info is None else info.id

    @property
    def ran_elsewhere(self) -> bool:
        """Whether another copy ran the latest pass, and so is alone in knowing how far it got."""
        return self._ran_elsewhere and self._noted is self._epochs.position

    def enter_worker(self) -> bool:
        """Whether this is the first loop in this worker."""
        if self._worker_pid == os.getpid():
            return False
        self._worker_pid = os.getpid()
        torch_worker._worker_info = _OnlyWorker(get_worker_info())  # type: ignore[assignment]
        return True

    def publish(self, started: bool) -> None:
        """Tell the other copies this one's epoch, and whether a pass has begun it."""
        self._leave_parent_if_new_rank()
        position, mid_epoch = self._epochs.position, not started and self._epochs.is_mid_epoch
        serial = json.loads(self._note.value or b"[0]")[0] + 1  # So that an equal note is news.
        self._seen = json.dumps(
            [serial, position.seed, position.epoch, started, mid_epoch]
        ).encode()
        self._note.raw = self._seen.ljust(_NOTE_BYTES, b"\0")
        self._noted, self._ran_elsewhere = position, False
        self.items_went_elsewhere &= not started

    def publish_if_moved(self) -> None:
        if self.worker is None and self._noted is not self._epochs.position:
            self.publish(started=False)

    def catch_up(self) -> None:
        """Go to the epoch that another copy has published since this one last looked."""
        self._leave_parent_if_new_rank()
        if (note := self._note.value) == self._seen:
            return
        _, seed, epoch, started, mid_epoch = json.loads(note)
        if mid_epoch:
            raise StateError(
                "A state was loaded after the DataLoader's persistent workers had started. Load it "
                "before the first loop, or make a new DataLoader."
            )
        self._epochs.reset(seed, epoch, "a DataLoader's worker")
        self._epochs.started = self._ran_elsewhere = started
        self.items_went_elsewhere |= started
        self._seen, self._noted = note, self._epochs.position

    def before_new_process(self) -> None:
        self._leave_parent_if_new_rank()
        self._rank_at_fork = Ranks().found()

    def export(self, for_worker: bool) -> tuple[Any, ...]:
        """For `restore`. The note can be pickled only while a process is being started."""
        shared = (self._note, self._seen) if for_worker else None
        return self.name, self.made_in_worker, self.ran_elsewhere, shared

    def restore(self, exported: tuple[Any, ...]) -> None:
        self.name, self.made_in_worker, self._ran_elsewhere, shared = exported
        self._note, self._seen = shared or (self._note, self._seen)
        self._noted = self._epochs.position

    def _leave_parent_if_new_rank(self) -> None:
        """Ranks that were forked from one parent inherit one note, but each needs its own."""
        is_fork = self._pid != os.getpid() and get_worker_info() is None
        if is_fork and Ranks().found() != self._rank_at_fork:
            self._note, self._seen, self._pid = RawArray("c", _NOTE_BYTES), b"", os.getpid()


class _OnlyWorker:
    """Replaces `get_worker_info()` in the first worker, to tell the pipeline's threads that there
    is no other. Otherwise a source that divides itself among workers would give only a part."""

    def __init__(self, info: Any) -> None:
        self._info = info
        self._thread = threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        if name == "num_workers" and threading.current_thread() is not self._thread:
            return 1
        return getattr(object.__getattribute__(self, "_info"), name)
