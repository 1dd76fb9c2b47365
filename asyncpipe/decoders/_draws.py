"""Lets the fields of a sample share their random numbers, so an image and its mask line up."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeAlias

from asyncpipe.engine.randomness import rng
from asyncpipe.errors import UsageError

Draws: TypeAlias = dict[int, list[float]]  # A sample's numbers, by the turn in which they are used.

_shared: ContextVar[tuple[Draws, Iterator[int]] | None] = ContextVar("asyncpipe_draws")
# The latest crop: what stands for the call that it was drawn in, and its image's mode.
_latest: ContextVar[tuple[object, str | None]] = ContextVar("asyncpipe_crop", default=(None, None))


def with_draws(draws: Draws, decoder: Callable[[Any], Any], data: Any) -> Any:
    """Decodes one field. Its first crop is that of the other fields, and so is any second one."""
    token = _shared.set((draws, count()))
    try:
        return decoder(data)
    finally:
        _shared.reset(token)


def next_draws(size: int, mode: str | None) -> list[float]:
    """Uniform numbers from `ap.rng()`: new ones, unless another field has drawn them already."""
    shared = _shared.get(None)
    _check_one_mode(shared or rng(), mode)
    draws, turns = shared or ({}, count())
    if (turn := next(turns)) not in draws:
        draws[turn] = rng().random(size).tolist()
    return draws[turn]


def _check_one_mode(call: object, mode: str | None) -> None:
    """Crops in one mode are views, which should differ. Two modes are a pair, which should not."""
    latest_call, latest_mode = _latest.get()
    if latest_call is call and latest_mode != mode:
        raise UsageError(
            f"One call crops or flips images at random with mode={latest_mode!r} and with "
            f"mode={mode!r}. Each has its own draws, so a photo and its mask would not line up. "
            "Put their bytes in two fields, and give both decoders to one decode(). For two "
            "views, decode both in one mode, and convert one afterwards."
        )
    _latest.set((call, mode))
