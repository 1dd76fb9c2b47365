"""Tells an evaluation loop from a training loop, since neither says which it is."""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from asyncpipe.adapters.names import Path, names_reached, paths_in

_LOADERS = ("asyncpipe", "torch.utils.data", "torchdata", "tqdm")
_GRADIENTS_OFF = {"no_grad", "inference_mode", "set_grad_enabled"}
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Loop:
    """The code that takes one pass's batches. Its methods are for while it waits for one."""

    def __init__(self) -> None:
        self._nodes = _autograd_nodes()
        self._names: set[str] | None = None
        self._only_fetches = False  # Whether the caller is a helper that passes the batches on.

    def evaluates(self) -> bool:
        """Whether its steps run with gradients off."""
        has_trained = _autograd_nodes() != self._nodes
        if not torch.is_grad_enabled():
            return not has_trained or self.plainly_evaluates()
        if has_trained or _GRADIENTS_OFF.isdisjoint(names := self.names()):
            return False
        # A training loop may pass over its first batches, and evaluate now and then.
        return "backward" not in names or "set_grad_enabled" in names

    def plainly_evaluates(self) -> bool:
        """Whether gradients are off around the loop. Training may switch them off only to fetch."""
        self.names()
        return not torch.is_grad_enabled() and not self._only_fetches

    def forget(self) -> None:
        self._names = None

    def names(self) -> set[str]:
        """Those that the loop's body uses, with those of the functions that it calls."""
        if self._names is None:
            frames = list(_callers())
            bodies = [_paths_in_loop(frame) for frame in frames]
            self._only_fetches = len(frames) != 1 or (
                not bodies[0] and "next" in frames[0].f_code.co_names
            )
            self._names = set()
            for frame, body in zip(frames, bodies, strict=True):
                self._names |= names_reached(body, _scope(frame) if body else {})
        return self._names


def _autograd_nodes() -> int:
    """How many this thread has recorded."""
    return torch._C._autograd._get_sequence_nr()


def _callers() -> Iterator[FrameType]:
    """The generators that pass the batches on, and then the function that takes them."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(tuple(f"{name}." for name in _LOADERS)):
            yield frame
            if not frame.f_code.co_flags & _GENERATOR:
                return
        frame = frame.f_back


def _paths_in_loop(frame: FrameType) -> set[Path]:
    """Of the innermost loop that the frame is in, which is what its backward jumps enclose."""
    code = list(dis.get_instructions(frame.f_code))
    loops = [
        (jump.argval, jump.offset)
        for jump in code
        if "BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname
        if jump.argval <= frame.f_lasti <= jump.offset
    ]
    start, end = max(loops, default=(0, -1))
    paths = paths_in(each for each in code if start <= each.offset <= end)
    # Otherwise it is a loop over something else, with a call such as list(dataset) in it.
    running = [each.opname for each in code if each.offset <= frame.f_lasti][-1]
    return paths if running in ("FOR_ITER", "SEND") or ("next",) in paths else set()


def _scope(frame: FrameType) -> dict[str, Any]:
    local = frame.f_locals
    scope = frame.f_globals | dict(local)
    # Before Python 3.13 this is a copy, which would keep what the function goes on to delete.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(local) is dict:
        local.clear()
    return scope
