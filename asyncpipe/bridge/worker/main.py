"""The worker process: receives a job, then runs tasks until its parent is done or gone."""

import fcntl
import gc
import os
import select
import signal
import socket
import sys
import threading
import traceback
from functools import partial

from asyncpipe.bridge.arrays import Stack
from asyncpipe.bridge.shipping.payload import LoadFailure, Payload
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.serialization import dump_reply, load_request
from asyncpipe.bridge.transport.shared_memory import Arena
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.bridge.worker.cleanup import end, flush_output, until_closed
from asyncpipe.bridge.worker.forking import fork_on_request
from asyncpipe.bridge.worker.seeding import BEFORE_ANY_CALL, GlobalSeeder
from asyncpipe.engine.items import Origin
from asyncpipe.engine.mapping.steps import Job
from asyncpipe.engine.randomness import PassKey

# With a worker on every core, the trainer and its loop would otherwise queue behind them.
_NICENESS = 5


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
    with until_closed(sock):
        payload, body, _ = wire.receive(sock)
        payload.apply(jobs, body)
        del body, payload
        gc.freeze()  # What is loaded by now lives as long as the worker, so need not be scanned.
        wire.send(sock, None, [])
        arena = Arena()
        while True:
            _serve(sock, jobs, arena, seeder)
    end(jobs)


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
        flush_output()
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
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    if poll.poll(0):  # It died before we were listening.
        os._exit(1)
