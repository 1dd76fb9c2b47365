"""Finds out which library is iterating, for those that don't tell a dataset what they do."""

import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any

DATALOADERS = ("torch.utils.data.", "torchdata.", "asyncpipe.adapters.dataloader.")


def frames_in(modules: str | tuple[str, ...]) -> Iterator[FrameType]:
    """This thread's running calls in modules whose names begin so, the innermost first."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__", "").startswith(modules):
            yield frame


def caller(modules: str | tuple[str, ...], *classes: str) -> Any:
    """The innermost `self` of one of these classes among those calls, or None."""
    for frame in frames_in(modules):
        found = frame.f_locals.get("self")
        if any(kind.__name__ in classes for kind in type(found).__mro__):
            return found
    return None
