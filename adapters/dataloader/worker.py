"""Inside a worker: it is set up as torch's are, and then makes one batch for each request."""

import ctypes
import gc
import os
import pickle
import random
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils import data
from torch.utils.data._utils import collate, signal_handling
from torch.utils.data._utils import worker as torch_worker

from asyncpipe import arguments
from asyncpipe.adapters.dataloader import format_2, messages
from asyncpipe.adapters.dataloader.discovery import dataset_variables
from asyncpipe.adapters.dataloader.fetching import BatchFetcher, checksum_of
from asyncpipe.adapters.dataloader.messages import BatchInfo, BatchRequest, NewPass
from asyncpipe.adapters.dataloader.position import WorkerCursor
from asyncpipe.adapters.dataloader.variables import GLOBALS, assign, values_of
from asyncpipe.bridge.arrays import is_plain_tensor
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.shared_memory import Arena
from asyncpipe.errors import StateError

GRACE_SECONDS = 5.0  # For a batch that is being made when the parent hangs up, as in torch.
# glibc's trim threshold, top pad and mmap threshold. With the defaults it returns a decoder's
# buffers to the kernel after each image, and has to fault them in again.
_KEEP_FREED_MEMORY = {-1: 128 << 20, -2: 16 << 20, -3: 32 << 20}
_END = object()


@dataclass(frozen=True)
class WorkerSetup:
    fetcher: BatchFetcher
    init: Callable[[int], object] | None
    number: int
    workers: int
    prefetch: int
    base_seed: int
    format_2: bool  # Whether it starts in an epoch of state format 2, with its NumPy seed.


def main(sock: socket.socket, setup: WorkerSetup, cursor: WorkerCursor, seed: int | None) -> None:
    """`seed` is torch's shared seed for a DataPipe."""
    gc.freeze()  # Or the collector would copy the pages that a fork shares with its parent.
    hung_up, poll = threading.Event(), select.poll()
    poll.register(sock, select.POLLHUP)

    def interrupt(*_: object) -> None:
        """Ignores Ctrl-C until the parent hangs up: it may want more batches before it saves."""
        if any(event & select.POLLHUP for _, event in poll.poll(0)):
            raise KeyboardInterrupt

    signal.set_wakeup_fd(-1)  # The inherited one would wake the parent's event loop.
    signal.signal(signal.SIGINT, interrupt)
    signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
    sock.settimeout(None)
    # The parent sees a death as the socket closing, so no child may keep it open.
    os.register_at_fork(after_in_child=sock.close)
    torch.set_num_threads(1)
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        for option, size in _KEEP_FREED_MEMORY.items():
            mallopt(option, size)
    requests: SimpleQueue[bytes | None] = SimpleQueue()
    threading.Thread(target=_listen, args=(sock, requests, hung_up), daemon=True).start()
    with suppress(KeyboardInterrupt, ConnectionError):
        worker, arena = _BatchMaker(setup, cursor, seed), Arena()
        while (request := requests.get()) is not None and not hung_up.is_set():
            worker.answer(request, sock, arena)
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _listen(
    sock: socket.socket, requests: SimpleQueue[bytes | None], hung_up: threading.Event
) -> None:
    """Reads requests at once, so the parent never blocks. After a hang-up, forces the exit."""
    with suppress(EOFError, OSError):
        while True:
            requests.put(wire.receive(sock)[1])
    hung_up.set()
    requests.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


class _BatchMaker:
    def __init__(self, setup: WorkerSetup, cursor: WorkerCursor, shared_seed: int | None) -> None:
        self._fetcher = fetcher = setup.fetcher
        self._where = f"in DataLoader worker process {setup.number}"
        self._batches: Iterator[Any] | None = None
        self._failure: ExceptionWrapper | None = None
        if fetcher.collate_fn is data.default_collate:
            fetcher.collate_fn = _default_collate
        random.seed(seed := setup.base_seed + setup.number)
        torch.manual_seed(seed)
        state = torch_worker._generate_state(setup.base_seed, setup.number)  # type: ignore[no-untyped-call]
        np.random.seed(format_2.numpy_seed(seed) if setup.format_2 else state)
        # Searched before worker_init_fn: a generator made there is made anew, and not restored.
        self._variables = GLOBALS | dataset_variables(fetcher.dataset, fetcher.collate_fn)
        self._reported = values_of(self._variables)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=setup.number, num_workers=setup.workers, seed=seed, dataset=fetcher.dataset
        )
        try:
            self._fetcher.seed_datapipe(shared_seed)
            if setup.init is not None:
                arguments.plain_result("worker_init_fn", setup.init(setup.number))
            self._after_init = values_of(self._variables)
            self._reported = self._after_init | cursor.values
            assign(self._variables, cursor.values)
            if fetcher.is_iterable:
                self._replay(cursor)
        except Exception:
            self._failure = self._current_error()

    def answer(self, request: bytes, sock: socket.socket, arena: Arena) -> None:
        started, checksum, large = time.perf_counter(), None, list[memoryview]()
        try:
            if type(task := pickle.loads(request)) is NewPass:
                self._begin_pass(task.shared_seed)
                return
            batch = self._failure or self._batch(task)
            if self._batches is not None and batch is not _END and self._failure is None:
                checksum = checksum_of(batch, 0)
            body = messages.dump(None if batch is _END else batch, large)
        except Exception:
            batch, large, body = None, [], messages.dump(self._current_error())
        now = values_of(self._variables)
        changed = {name: state for name, state in now.items() if state != self._reported[name]}
        self._reported = now
        info = BatchInfo(changed, checksum, batch is _END, time.perf_counter() - started)
        messages.send_reply(sock, arena, info, body, large)

    def _batch(self, task: BatchRequest) -> Any:
        if self._batches is not None:
            batch = next(self._batches, _END)
            self._batches = iter(()) if batch is _END else self._batches
            return arguments.plain_result("collate_fn", batch)
        assert task.key is not None
        if task.reseed:
            format_2.seed_globals(task.key)
        return self._fetcher.fetch(task.index, task.key)

    def _begin_pass(self, shared_seed: int | None) -> None:
        if self._batches is None:
            return
        try:
            self._fetcher.seed_datapipe(shared_seed)
            self._batches, self._failure = self._fetcher.batches(self._fetcher.collate_fn), None
        except Exception:
            self._failure = self._current_error()

    def _replay(self, cursor: WorkerCursor) -> None:
        """Runs an iterable dataset from the start of the pass up to the cursor."""
        self._batches, checksum, error = iter(()), 0, None
        if cursor.ended:
            return
        assign(self._variables, self._after_init | cursor.at_start)
        self._batches = self._fetcher.batches(self._fetcher.collate_fn)
        for _ in range(cursor.count):
            try:
                checksum = checksum_of(next(self._batches), 0)
            except Exception as failure:  # The first run may have gone on after it too.
                error = failure
                if isinstance(failure, StopIteration):
                    checksum = -1
                    break
        if checksum != cursor.checksum:
            raise StateError(
                "The worker ran through the dataset again, to resume or after a crash, and got "
                "other batches. Have them depend only on the dataset's own fields, the global "
                "generators and get_worker_info(), and give each rank the state that it saved. "
                "What a persistent worker kept from earlier epochs is lost with it."
            ) from error

    def _current_error(self) -> ExceptionWrapper:
        wrapper = ExceptionWrapper(where=self._where)  # type: ignore[no-untyped-call]
        try:
            messages.dump(wrapper)
        except Exception:  # Its class can't be imported.
            wrapper.exc_type = RuntimeError
        return wrapper


def _default_collate(samples: Any) -> Any:
    """`default_collate`, except that it does not stack into /dev/shm, which may be small."""
    functions = collate.default_collate_fn_map
    stack = partial(_stack, functions[torch.Tensor])
    return collate.collate(samples, collate_fn_map={**functions, torch.Tensor: stack})


def _stack(original: Callable[..., Any], tensors: Any, *, collate_fn_map: Any) -> Any:
    first = tensors[0]
    if original is not collate.collate_tensor_fn or not is_plain_tensor(first):
        return original(tensors, collate_fn_map=collate_fn_map)
    return torch.stack(tensors, 0, out=first.new_empty((len(tensors), *first.shape)))
