"""Tells an evaluation loop from a training loop, since neither says which it is.

The evidence is torch's gradient mode, whether autograd has recorded anything, and the names in
the bytecode of the loop's body.
"""

import inspect
import sys
from collections.abc import Container, Iterator
from queue import Queue, SimpleQueue
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from asyncpipe.adapters.evaluation.names import names_reached, paths_in, value_at
from asyncpipe.engine.bytecode import (
    DottedName,
    hides_variables,
    instructions,
    release_variables,
    running_at,
    span,
    variables,
)

_LOADERS = ("asyncpipe", "torch.utils.data", "torchdata", "tqdm", "concurrent.futures._base")
GRADIENTS_OFF = {"no_grad", "inference_mode", "set_grad_enabled"}
HANDS_ON = {"put", "put_nowait", "notify", "notify_all"}  # To another thread.
_MAPS = {"map", "starmap"}
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Loop:
    """The user's loop over one pass. Call its methods only while that loop is fetching a batch."""

    def __init__(self) -> None:
        self._nodes = _autograd_nodes()
        self._names: set[str] | None = None
        self._only_fetches = False  # Whether the caller is a helper that passes the batches on.
        self._takes_one = False  # Whether it fetches a single batch, outside any loop.

    @property
    def has_trained(self) -> bool:
        return _autograd_nodes() != self._nodes

    def evaluates(self) -> bool:
        """Whether its steps run with gradients off."""
        if not torch.is_grad_enabled():
            return not self.has_trained or self.plainly_evaluates()
        if self.has_trained or GRADIENTS_OFF.isdisjoint(names := self.names()):
            return False
        # A training loop may skip its first batches, and name no_grad for a periodic evaluation.
        return "backward" not in names or "set_grad_enabled" in names

    def plainly_evaluates(self) -> bool:
        """Whether gradients are off around the loop. Training may switch them off only to fetch."""
        self.names()
        return not torch.is_grad_enabled() and not self._only_fetches

    def hands_on(self) -> bool:
        """Whether it gives the batches to another thread, so that the steps may be there."""
        return not HANDS_ON.isdisjoint(self.names()) or self._takes_one

    def forget(self) -> None:
        self._names = None

    def names(self) -> set[str]:
        """The names that the loop's body uses, and those in the functions that it calls."""
        if self._names is None:
            frames = list(_callers())
            bodies = [paths_in_loop(frame) for frame in frames]
            self._only_fetches = len(frames) != 1 or (
                not bodies[0] and "next" in frames[0].f_code.co_names
            )
            self._takes_one = bool(frames) and not bodies[-1] and _takes_one(frames[-1])
            self._names = set()
            for frame, body in zip(frames, bodies, strict=True):
                self._names |= names_in_step(frame, body)
                # A step in one of its variables can't be read, so autograd's count must decide.
                if body and hides_variables(frame.f_code):
                    self._names.add("no_grad")
        return self._names


def names_in_step(frame: FrameType, body: set[DottedName]) -> set[str]:
    """The names reached by a loop's body, or by a function that the frame maps over batches."""
    scope, running = _scope(frame), paths_running(frame)
    paths = body | running if any(path[-1] in _MAPS for path in running) else set(body)
    for name, *_ in running:
        for fn in _mapped_by(scope.get(name)):
            scope[label := f"<{id(fn)}>"] = fn
            paths.add((label,))
    return names_reached(paths, scope)


def queue_being_filled() -> "Queue[Any] | SimpleQueue[Any] | None":
    """The queue into which the calling loop puts the batches, if any."""
    for frame in _callers():
        for path in paths_in_loop(frame):
            owner = value_at(path[:-1], _scope(frame)) if path[-1] in HANDS_ON else None
            if isinstance(owner, (Queue, SimpleQueue)):
                return owner
    return None


def _takes_one(frame: FrameType) -> bool:
    """Whether the frame calls next(), or runs a pool's task or a thread such as torchdata's."""
    is_runner = frame.f_globals.get("__name__") in ("concurrent.futures.thread", "threading")
    return is_runner or "next" in frame.f_code.co_names


def _autograd_nodes() -> int:
    """How many operations autograd has recorded on this thread."""
    return torch._C._autograd._get_sequence_nr()


def _callers() -> Iterator[FrameType]:
    """The generators that pass the batches on, and then the function that takes them."""
    for frame, _ in walk_stack(sys._getframe(1)):
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(tuple(f"{name}." for name in _LOADERS)):
            yield frame
            if not frame.f_code.co_flags & _GENERATOR:
                return


def paths_in_loop(frame: FrameType, takes: Container[str] = ("next",)) -> set[DottedName]:
    """The dotted names in the innermost loop that the frame is in, found by its backward jump."""
    code = instructions(frame.f_code)
    at = frame.f_lasti
    # In a header such as `for batch in list(dataset)`, use the loop that the header begins.
    later = (each for each in code if each.offset > at and "CALL" not in each.opname)
    if getattr(next(later, None), "opname", "") == "GET_ITER":
        at = next((each.offset for each in later if each.opname == "FOR_ITER"), at)
    # From Python 3.12 exception handlers come last. A jump back from one is not a loop.
    handlers = (each.offset for each in code if each.opname == "PUSH_EXC_INFO")
    cold = next(handlers, 0) if sys.version_info >= (3, 12) else 0
    loops = [
        (jump.argval, jump.offset)
        for jump in code
        if "BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname
        if jump.argval <= at <= jump.offset and not jump.argval < cold <= jump.offset
    ]
    start, end = max(loops, default=(0, -1))
    paths = paths_in([each for each in code if start <= each.offset <= end])
    # A loop over something else, which only contains a call like list(dataset), does not count.
    steps = at != frame.f_lasti or is_stepping(frame)
    return paths if steps or any(path[-1] in takes for path in paths) else set()


def is_stepping(frame: FrameType) -> bool:
    """Whether the frame is waiting for the next item of a `for`, or is in an `await`."""
    return running_at(frame.f_code, frame.f_lasti).opname in ("FOR_ITER", "SEND")


def paths_running(frame: FrameType) -> set[DottedName]:
    """The dotted names in the call that the frame is making, or in what its `for` loops over."""
    running = running_at(frame.f_code, frame.f_lasti)
    start, end = span(running)
    before = (each for each in instructions(frame.f_code) if each.offset < running.offset)
    return paths_in([each for each in before if start <= span(each)[0] <= end])


def _mapped_by(iterator: Any) -> Iterator[Any]:
    if type(iterator) in (map, enumerate, zip):
        parts = iterator.__reduce__()[1]
        yield from parts[: type(iterator) is map]
        for part in parts:
            yield from _mapped_by(part)


def _scope(frame: FrameType) -> dict[str, Any]:
    scope = frame.f_globals | variables(frame)
    release_variables(frame)
    return scope
