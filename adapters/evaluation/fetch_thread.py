"""For a user's thread that fetches batches for a loop on another thread.

Gradient mode and autograd's count are per thread, so `Loop` can't see that loop: this reads the
other threads' stacks instead. The fetching thread also reads ahead, which would set `is_padding`
too soon, so it waits for the loop to catch up before it hands on padding.
"""

import asyncio
import dis
import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import count, pairwise
from queue import Queue, SimpleQueue
from types import CodeType, FrameType
from typing import Any

import torch

from asyncpipe.adapters.evaluation.loop import (
    GRADIENTS_OFF,
    HANDS_ON,
    is_stepping,
    names_in_step,
    paths_in_loop,
    paths_running,
    queue_being_filled,
)
from asyncpipe.adapters.evaluation.names import DECORATED

_WAITS_IN = (__name__, "threading", "selectors", "asyncio.runners", "multiprocessing.connection")
_TAKES = ("next", "get", "result", "acquire")
_LOADERS = ("asyncpipe.runtime.iterator", "torch.utils.data.dataloader")
_JOINS = {("threading", "join"), ("threading", "_shutdown"), ("concurrent.futures._base", "result")}
_SETTLE = 0.02  # Between two looks: a thread that was just woken still seems to be waiting.
_PATIENCE = 30.0
_probes = count()
_lock = threading.RLock()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Turn the garbage collector off, and let only one thread in.

    In Python 3.11 a collection during the read of another thread's frame may let that thread
    return from it, which crashes. The lock keeps `_probes` in step with torch's numbering.
    """
    with _lock:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


class FetchThread:
    """Made and used on the fetching thread."""

    def __init__(self) -> None:
        self._at_start = self._at_first_step = _backward_passes()
        self._queue: Queue[Any] | SimpleQueue[Any] | None = None
        self._given = 0
        self.loop_has_begun = False
        self.is_awaited = True  # False once a wait for the loop has timed out.

    def before_batch(self, given: int) -> None:
        self._given = given
        if given == 1:
            self._queue = queue_being_filled()
        self._watch_for_first_step()

    def _watch_for_first_step(self) -> None:
        """The loop begins when it takes from the queue. Training before that is on other data."""
        if self._given and not self.loop_has_begun:
            self.loop_has_begun = self._queue is None or self._queue.qsize() < self._given
            if self._queue is not None:
                self._at_first_step = _backward_passes()

    def has_trained(self) -> bool:
        """Whether any thread has called backward() since this was made."""
        return _backward_passes() != self._at_start

    def loop_has_trained(self) -> bool:
        return self.loop_has_begun and _backward_passes() != self._at_first_step

    def wait_for_loop(self, flag_reader: threading.Thread | None) -> None:
        """Wait until the loop has used the batches that it was given, and waits for the next."""
        threads = {threading.main_thread().ident, flag_reader.ident if flag_reader else None}
        deadline, before = time.monotonic() + _PATIENCE, None
        while self.is_awaited:
            self._watch_for_first_step()
            now = self._waiting_frames(threads)
            if now is not None and now == before:
                return
            before, self.is_awaited = now, time.monotonic() < deadline
            time.sleep(_SETTLE)

    @_undisturbed()
    def _waiting_frames(self, threads: set[int | None]) -> list[FrameType] | None:
        """The top frames of the loop's threads, or None unless all are waiting.

        Each call adds to `threads`, since one look at a running stack can miss a thread.
        """
        others = _other_threads()
        threads |= {n for n in others.keys() - threads if any(map(_is_involved, _stack(others[n])))}
        tops = [top for ident, top in others.items() if ident in threads]
        return tops if all(map(_is_waiting, tops)) and not self._has_batches_waiting() else None

    def _has_batches_waiting(self) -> bool:
        """Whether the queue still has batches, or the main thread is waiting for another loader.

        False if the main thread is joining a thread, since it takes the batches only afterwards.
        """
        top = sys._current_frames().get(threading.main_thread().ident or 0)
        for frame in _stack(top):
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(_LOADERS):
                return True
            if (module, frame.f_code.co_name) in _JOINS:
                return False
        return self._queue is not None and not self._queue.empty()


@_undisturbed()
def others_have_gradients_off() -> bool:
    """Each thread is judged by its innermost frame that shows gradients as on or off."""
    verdicts = (map(_has_gradients_off, _stack(top)) for top in _other_threads().values())
    return any(next((off for off in each if off is not None), False) for each in verdicts)


@_undisturbed()
def others_may_read_flag() -> bool:
    frames = (frame for top in _other_threads().values() for frame in _stack(top))
    return any("is_padding" in frame.f_code.co_names for frame in frames)


@_undisturbed()
def _backward_passes() -> int:
    """How many backward() calls the process has made, not counting these probes.

    torch numbers the calls, but reveals the number only during one. So this makes a tiny one.
    """
    numbers: list[int] = []
    with torch.inference_mode(False):
        leaf: Any = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(torch._C._current_graph_task_id()))
        leaf.backward()
    return numbers[0] - next(_probes)


def _other_threads() -> dict[int, FrameType]:
    """The top frame of each of the user's other threads. Ours may run a model, but don't count."""
    ours = {each.ident for each in threading.enumerate() if each.name == "asyncpipe"}
    ours.add(threading.get_ident())
    return {ident: top for ident, top in sys._current_frames().items() if ident not in ours}


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one outwards, and those of any `asyncio.run` loop's waiting tasks."""
    while frame is not None:
        yield frame
        is_runner = frame.f_globals.get("__name__") == "asyncio.runners"
        if is_runner and (main := frame.f_locals.get("task")):
            for task in asyncio.all_tasks(main.get_loop()):
                waiting: Any = task.get_coro()
                while inner := getattr(waiting, "cr_frame", None):
                    yield inner
                    waiting = getattr(waiting, "cr_await", None)
        frame = frame.f_back


def _is_waiting(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__") in _WAITS_IN or is_stepping(frame):
        return True
    return any(path[-1] in _TAKES for path in paths_running(frame))


def _is_involved(frame: FrameType) -> bool:
    """Whether the frame may be the evaluation loop, or may pass batches on towards it."""
    hands_on = any(path[-1] in HANDS_ON for path in paths_in_loop(frame, HANDS_ON))
    return hands_on or _has_gradients_off(frame) is True


def _has_gradients_off(frame: FrameType) -> bool | None:
    entered = _entered(frame.f_code, frame.f_lasti)
    if frame.f_code is DECORATED or not GRADIENTS_OFF.isdisjoint(entered):
        return True
    names = names_in_step(frame, paths_in_loop(frame, _TAKES))
    return False if "backward" in names else not GRADIENTS_OFF.isdisjoint(names) or None


@lru_cache(maxsize=256)
def _entered(function: CodeType, running: int) -> set[str]:
    """The names in the `with` statements around the instruction at this offset."""
    code = dis.Bytecode(function)
    entries = code.exception_entries  # type: ignore[attr-defined]

    def handler(offset: int) -> int | None:
        return next((each.target for each in entries if each.start <= offset < each.end), None)

    around, at = set[int | None](), handler(running)
    while at is not None and at not in around:
        around.add(at)
        at = handler(at)
    lines = {
        last.positions and last.positions.lineno
        for last, each in pairwise(code)
        if each.opname == "BEFORE_WITH" and handler(each.offset + 2) in around
    }
    on_them = (each for each in code if each.positions and each.positions.lineno in lines)
    return {each.argval for each in on_them if each.opcode in dis.hasname}
