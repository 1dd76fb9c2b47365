"""Lets the fields of a sample share their random numbers, so an image and its mask line up."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeAlias

from asyncpipe.engine.randomness import rng

Draws: TypeAlias = dict[int, list[float]]  # A sample's numbers, by the turn in which they are used.

_shared: ContextVar[tuple[Draws, Iterator[int]] | None] = ContextVar("asyncpipe_draws")


def with_draws(draws: Draws, decoder: Callable[[Any], Any], data: Any) -> Any:
    """Decodes one field. Its first crop is that of the other fields, and so is any second one."""
    token = _shared.set((draws, count()))
    try:
        return decoder(data)
    finally:
        _shared.reset(token)


def next_draws(size: int) -> list[float]:
    """Uniform numbers from `ap.rng()`: new ones, unless another field has drawn them already."""
    draws, turns = _shared.get(None) or ({}, count())
    if (turn := next(turns)) not in draws:
        draws[turn] = rng().random(size).tolist()
    return draws[turn]
