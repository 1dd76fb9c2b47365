"""The worker process: receives a job, then runs tasks until its parent is done or gone."""

import atexit
import ctypes
import fcntl
import gc
import io
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from asyncpipe.bridge import per_worker
from asyncpipe.bridge.analysis.names import is_user_module
from asyncpipe.bridge.arrays import Stack
from asyncpipe.bridge.shipping.payload import LoadFailure, Payload
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.serialization import dump_reply, load_request
from asyncpipe.bridge.transport.shared_memory import Arena
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.bridge.worker.forking import fork_on_request
from asyncpipe.bridge.worker.seeding import BEFORE_ANY_CALL, GlobalSeeder
from asyncpipe.engine.items import Origin
from asyncpipe.engine.mapping.steps import Job
from asyncpipe.engine.randomness import PassKey

# With a worker on every core, the trainer and its loop would otherwise queue behind them.
_NICENESS = 5

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_DEFINITIONS = (type, FunctionType, ModuleType, int, float, str)  # Finalizers may need these.


def main(control: int, server_lifeline: int, preload: list[str]) -> None:
    """Starts as the fork server, and continues in each of its forks as a worker."""
    if sys.platform == "linux":  # Elsewhere this needs a thread, and nothing slow is preloaded.
        _die_with_parent(server_lifeline)
    os.nice(_NICENESS)
    usual = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        # Ignore them: the trainer may want more batches before it saves. Unlike SIG_IGN, a handler
        # is not inherited by programs that the user's function starts.
        usual[number] = signal.signal(number, lambda *_: None)
    seeder = GlobalSeeder()
    socket_fd, lifeline = fork_on_request(control, server_lifeline, preload)
    seeder(*BEFORE_ANY_CALL)  # The fork has reseeded `random`, and an import may draw numbers.
    _die_with_parent(lifeline)
    for number, handler in usual.items():
        os.register_at_fork(after_in_child=partial(signal.signal, number, handler))
    sock = socket.socket(fileno=socket_fd)
    # The parent learns of this process's death from the socket, so no child may hold it open.
    sock.set_inheritable(False)
    os.register_at_fork(after_in_child=sock.close)

    jobs: dict[str, Job | LoadFailure] = {}
    with _until_closed(sock):
        payload, body, _ = wire.receive(sock)
        payload.apply(jobs, body)
        del body, payload
        gc.freeze()  # What is loaded by now lives as long as the worker, so need not be scanned.
        wire.send(sock, None, [])
        arena = Arena()
        while True:
            _serve(sock, jobs, arena, seeder)
    _end(jobs)


def _serve(
    sock: socket.socket, jobs: dict[str, Job | LoadFailure], arena: Arena, seeder: GlobalSeeder
) -> None:
    """Run one task. The reply's header says where its arrays are, or else what went wrong."""
    header, body, _ = wire.receive(sock)
    if type(header) is Payload:
        seeder(*BEFORE_ANY_CALL)
        header.apply(jobs, body)
        return
    name, key, isolated = header
    if isinstance(job := jobs[name], LoadFailure):
        wire.send(sock, (None, job), [])
        return

    def announce_and_seed(key: PassKey, stage: int, origin: Origin) -> None:
        wire.send(sock, stage, [])
        seeder(key, stage, origin)

    if isolated:  # So that, if this process dies, the parent knows which stage to blame.
        wire.send(sock, job.steps[0].number, [])
    placement = fd = None
    shared: list[Stack] = []
    problem = "The item could not be unpickled in the worker"
    try:
        task = load_request(body)
        del body
        report = job.run(key, task, announce_and_seed if isolated else seeder)
        problem = "The result can't be pickled, so it can't leave the worker"
        try:
            reply = dump_reply(report, shared)
        except Exception:
            found = culprit((("result", each) for each in report.outcomes), dump_reply)
            problem += f": {found.removesuffix('.')}" if found else ""
            raise
        if shared:
            problem = "The result could not be put in shared memory"
            placement, buffers, fd = arena.place([stack.nbytes for stack in shared])
            for stack, buffer in zip(shared, buffers, strict=True):
                stack.write(buffer)
    except Exception:
        wire.send(sock, (placement, f"{problem}:\n{traceback.format_exc().rstrip()}"), [], fd)
    else:
        _flush_output()
        wire.send(sock, (placement, None), reply, fd)
    if fd is not None:
        os.close(fd)


def _die_with_parent(lifeline: int) -> None:
    """The parent never writes to this socket, so it becomes readable only when the parent dies."""

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
        return
    # The kernel does the killing, so it works even while a function holds the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if wire.wait_for(lifeline):  # It died before we were listening.
        os._exit(1)


@contextmanager
def _until_closed(sock: socket.socket) -> Iterator[None]:
    """The block ends quietly when the parent shuts the socket."""
    fd, serving = sock.fileno(), True

    def interrupt(*_: object) -> None:
        """After a close, the fork server sends SIGINT to end a slow call. Ignore any other."""
        if serving and wire.wait_for(fd, event=select.POLLHUP):
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            yield
        finally:
            serving = False


def _end(jobs: dict[str, Any]) -> NoReturn:
    """Exit as Python does, so that what the function wrote is not lost. But tear down only the
    user's modules: torch takes half a second."""
    _flush_files()  # First, in case a thread or a handler hangs until we are killed.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush_files()
    per_worker.release()
    jobs.clear()
    gc.collect()
    for name in filter(is_user_module, reversed(list(sys.modules))):
        held = vars(sys.modules[name])
        for key in reversed(list(held)):
            if not (key.startswith("__") or issubclass(type(held[key]), _DEFINITIONS)):
                held[key] = None
    gc.collect()
    _flush_files()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _flush_files() -> None:
    """In a reference cycle, the collector may close a raw file before its buffer is flushed."""
    for each in gc.get_objects():
        if type(each) in _BUFFERED:
            with suppress(Exception):
                each.flush()
    _flush_output()
