"""The parent's handle on a fork server: the process from which a pool's workers are forked."""

import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from contextlib import ExitStack, suppress

from asyncpipe.bridge.shipping.payload import ONE_MATH_THREAD, worker_environment
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.worker.forking import EXIT_CODE, FORK
from asyncpipe.engine.local_ranks import environment_of

# multiprocessing would run the user's script again. This does not.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from {} import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
_WORKER = "asyncpipe.bridge.worker.main"
_EXIT_SECONDS = 1.0
_REAP_SECONDS = 0.1

closed_in_forks: weakref.WeakSet[socket.socket] = weakref.WeakSet()
# Blocks forks while we open sockets or start a server: `Popen` hangs if a fork inherits its pipe.
_opening = threading.RLock()


class StartError(Exception):
    """A worker, or its fork server, died while it was starting."""


class ForkServer:
    """It starts at the first `fork`, and again if it has died. All methods but `close` block."""

    def __init__(self) -> None:
        self.preload: list[str] = []
        self._process: subprocess.Popen[bytes] | _ForkedProcess | None = None
        self._control: socket.socket | None = None
        self._lifeline: socket.socket | None = None
        self._forked: set[int] = set()
        self._lock = threading.Lock()
        self._closed = False

    def fork(self, fds: list[int]) -> int:
        """The pid of a new worker that holds these descriptors, in its own process group."""
        with self._lock:
            if self._closed:
                raise StartError("was closed")
            control = self._control or self._start()
            try:
                for fd in fds:
                    wire.send(control, (FORK, len(fds)), [], fd)
                pid: int | OSError = wire.receive(control)[0]
            except (EOFError, OSError):
                if self._closed:
                    raise StartError("was closed") from None
                raise StartError(describe_exit(self._end())) from None
            if isinstance(pid, OSError):
                raise pid
            self._forked.add(pid)
            return pid

    def exit_code(self, pid: int) -> int | None:
        """None if that worker does not end soon, or if the server that forked it is gone."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline:
            with self._lock:
                if self._control is None or self._closed or pid not in self._forked:
                    return None
                try:
                    wire.send(self._control, (EXIT_CODE, pid), [])
                    code: int | None = wire.receive(self._control)[0]
                except (EOFError, OSError):
                    if not self._closed:  # After a close it must live on, to wait for its workers.
                        self._end()
                    return None
                if code is not None:
                    self._forked.remove(pid)
                    return code
            time.sleep(0.002)
        return None

    def close(self) -> None:
        """Shut the socket. The server gives its workers time to end, kills the rest, and exits."""
        self._closed = True
        if (control := self._control) is not None:
            with suppress(OSError):
                control.shutdown(socket.SHUT_RDWR)

    def join(self, deadline: float) -> None:
        with self._lock:
            if self._control is not None:
                self._end(max(_REAP_SECONDS, deadline - time.monotonic()))

    def _close_sockets(self) -> None:
        for end in (self._control, self._lifeline):
            if end is not None:
                end.close()
        self._control = self._lifeline = None

    def _start(self) -> socket.socket:
        try:
            self._process, ours, self._lifeline = _spares.pop()
        except IndexError:
            self._process, ours, self._lifeline = start_python(_WORKER)
        self._control = ours
        with suppress(OSError):  # A death shows when its first answer is read.
            wire.send(ours, [] if _program_set_math_threads() else self.preload, [])
        if self._closed:  # By another thread, while it was starting.
            self.close()
        return ours

    def _end(self, timeout: float = _EXIT_SECONDS) -> int:
        assert self._control is not None
        assert self._process is not None
        self._control.close()
        # A server that has forked nothing may still be importing, and is killed at once.
        if self._forked or not self._closed:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        self._forked.clear()
        self._process.kill()
        self._close_sockets()
        return self._process.wait()


class _ForkedProcess:
    """As much of `Popen` as a `ForkServer` uses."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._code: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        deadline = time.monotonic() + (timeout or 0)
        while self._code is None:
            ended, status = os.waitpid(self._pid, 0 if timeout is None else os.WNOHANG)
            if ended:
                self._code = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(_WORKER, timeout or 0)
            else:
                time.sleep(0.002)
        return self._code

    def kill(self) -> None:
        if self._code is None:
            os.kill(self._pid, signal.SIGKILL)


_spares: list[tuple[_ForkedProcess, socket.socket, socket.socket]] = []


def fork_spare_server(inherited: tuple[int, ...], gc_threshold: tuple[int, ...]) -> None:
    """For a host that has just started: a fork saves its first server the imports."""
    if sys.platform != "linux":
        return
    main = importlib.import_module(_WORKER).main
    fds: list[int] = []
    with ExitStack() as theirs:
        control, lifeline = (connect(theirs, fds) for _ in range(2))
        kept = list(map(os.dup, fds))  # The fork closes the sockets themselves.
    if not (pid := os.fork()):
        try:
            os.setpgid(0, 0)
            for fd in inherited:
                os.close(fd)
            gc.set_threshold(*gc_threshold)
            main(*kept)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    for fd in kept:
        os.close(fd)
    _spares.append((_ForkedProcess(pid), control, lifeline))


def end_spare_servers() -> None:
    """An orphan would stay a zombie where nothing reaps it, as in some containers."""
    while _spares:
        process = _spares.pop()[0]
        process.kill()
        process.wait()


def start_python(
    module: str, stdin: int | None = subprocess.DEVNULL
) -> tuple[subprocess.Popen[bytes], socket.socket, socket.socket]:
    """A fresh interpreter that runs the module's `main`, a socket to it, and its lifeline."""
    fds: list[int] = []
    flags = ["-Xasyncpipe_worker", *["-Xutf8"] * sys.flags.utf8_mode]  # It changes `open`.
    with _opening, ExitStack() as theirs, ExitStack() as on_failure:
        control, lifeline = (on_failure.enter_context(connect(theirs, fds)) for _ in range(2))
        command = [sys.executable, *flags, "-c", _BOOTSTRAP.format(module)]
        process = subprocess.Popen(
            [*command, *map(str, [*fds, *sys.path])],
            stdin=stdin,
            pass_fds=fds,
            env=worker_environment().environ,
            process_group=0,  # Out of reach of the terminal's Ctrl-C.
        )
        on_failure.pop_all()
    return process, control, lifeline


def connect(theirs: ExitStack, fds: list[int]) -> socket.socket:
    """Our end of a new socket pair. The other end is added to `fds`, and `theirs` closes it."""
    with _opening:
        ours, other = socket.socketpair()
        closed_in_forks.update((ours, other))
    fds.append(theirs.enter_context(other).fileno())
    for end in (ours, other):
        end.setblocking(True)  # Whatever the program's default timeout is.
    return ours


def _program_set_math_threads() -> bool:
    """If so, torch is not preloaded: the user's module must set them first in the worker too."""
    at_start = environment_of(os.getpid())
    return any(os.environ.get(n, "1") not in ("1", at_start.get(n)) for n in ONE_MATH_THREAD)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}{hint}"


def _after_fork() -> None:
    """A fork that kept our sockets would keep orphaned workers alive, and hide workers' deaths."""
    _opening.release()
    for end in list(closed_in_forks):
        end.close()


os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_after_fork
)
