"""Looks at the main thread's loop from a thread of the user's that fetches batches for it.

Gradient mode and the count of autograd's nodes are per thread, so `evaluation.Loop` can't see that
loop. And the thread reads ahead, so `is_padding` would be set too soon.
"""

import dis
import sys
import threading
import time
from collections.abc import Iterator
from itertools import count, pairwise
from types import FrameType

import torch

from asyncpipe.adapters.evaluation import (
    GRADIENTS_OFF,
    names_in_step,
    paths_in_loop,
    paths_running,
)
from asyncpipe.adapters.names import DECORATED

_WAITS_IN = ("threading", "selectors", "asyncio.runners", "multiprocessing.connection")
_SETTLE = 0.02  # A thread that has been woken looks the same until it runs.
_PATIENCE = 30.0
_probes = count()


class FetchThread:
    """Made and used on that thread, with gradients on."""

    def __init__(self) -> None:
        self._backward_passes = _backward_passes()
        self._waits = True

    def has_trained(self) -> bool:
        """Whether any thread has, since this was made."""
        return _backward_passes() != self._backward_passes

    def wait_for_loop(self) -> None:
        """Until it has used the batches that it was given, and waits for the next."""
        deadline, before = time.monotonic() + _PATIENCE, None
        while self._waits and threading.main_thread().is_alive():
            frame = next(_main_frames(), None)
            if frame is None or (frame is before and _is_waiting(frame)):
                return
            before = frame if _is_waiting(frame) else None
            self._waits = time.monotonic() < deadline
            time.sleep(_SETTLE)

    def feeds_evaluation(self) -> bool:
        return not self.has_trained() and any(map(_has_gradients_off, _main_frames()))


def _backward_passes() -> int:
    """The process's, apart from ours. torch numbers them, but tells the number only within one."""
    numbers: list[int] = []
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: numbers.append(torch._C._current_graph_task_id()))  # type: ignore[no-untyped-call]
    leaf.backward()  # type: ignore[no-untyped-call]
    return numbers[0] - next(_probes)


def _main_frames() -> Iterator[FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_waiting(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__") in _WAITS_IN:
        return True
    return any(path[-1] in ("get", "acquire") for path in paths_running(frame))


def _has_gradients_off(frame: FrameType) -> bool:
    if frame.f_code is DECORATED or not GRADIENTS_OFF.isdisjoint(_entered(frame)):
        return True
    names = names_in_step(frame, paths_in_loop(frame, takes=("next", "get", "result")))
    return "backward" not in names and not GRADIENTS_OFF.isdisjoint(names)


def _entered(frame: FrameType) -> set[str]:
    """The names in the `with` statements that the frame is inside."""
    code = dis.Bytecode(frame.f_code)
    entries = code.exception_entries  # type: ignore[attr-defined]

    def handler(offset: int) -> int | None:
        return next((each.target for each in entries if each.start <= offset < each.end), None)

    around, at = set[int | None](), handler(frame.f_lasti)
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
