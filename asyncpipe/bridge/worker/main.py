"""The worker process: receives a job, then runs tasks until its parent is done or gone."""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asyncpipe.bridge.arrays import Stack
from asyncpipe.bridge.shipping import own_generators
from asyncpipe.bridge.shipping.payload import LoadFailure, Payload
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.serialization import dump_reply, load_request, sealed
from asyncpipe.bridge.transport.shared_memory import Arena
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.bridge.worker.forking import fork_on_request
from asyncpipe.bridge.worker.lifecycle import (
    die_with_parent,
    end_process,
    flush_output,
    ignore_signals,
)
from asyncpipe.bridge.worker.seeding import BEFORE_ANY_CALL, WorkerSeeder
from asyncpipe.engine.items import Origin
from asyncpipe.engine.mapping.steps import Job
from asyncpipe.engine.randomness import PassKey

# With a worker on every core, the trainer and its loop would otherwise queue behind them.
_NICENESS = 5


def main(control: int, server_lifeline: int) -> None:
    """Starts as the fork server, and continues in each of its forks as a worker."""
    if sys.platform == "linux":  # Elsewhere this needs a thread, and nothing slow is preloaded.
        die_with_parent(server_lifeline)
    os.nice(_NICENESS)
    spare_forks = ignore_signals()
    seeder = WorkerSeeder()
    socket_fd, lifeline = fork_on_request(control, server_lifeline)
    seeder(*BEFORE_ANY_CALL)  # The fork has reseeded `random`, and an import may draw numbers.
    die_with_parent(lifeline)
    spare_forks()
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
    end_process(jobs)


def _serve(
    sock: socket.socket, jobs: dict[str, Job | LoadFailure], arena: Arena, seeder: WorkerSeeder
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

    own_generators.before_task(with_others=not job.one_worker)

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
            reply = dump_reply(sealed(report) if job.sealed else report, shared)
        except Exception:
            found = culprit((("result", each) for each in report.outcomes), dump_reply)
            problem += f": {found.removesuffix('.')}" if found else ""
            raise
        if shared:
            problem = "The result could not be put in shared memory"
            arena.wait_for_room(sum(sizes := [stack.nbytes for stack in shared]))
            placement, buffers, fd = arena.place(sizes)
            for stack, buffer in zip(shared, buffers, strict=True):
                stack.write(buffer)
    except Exception:
        wire.send(sock, (placement, f"{problem}:\n{traceback.format_exc().rstrip()}"), [], fd)
    else:
        flush_output()
        wire.send(sock, (placement, None), reply, fd)
    if fd is not None:
        os.close(fd)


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
