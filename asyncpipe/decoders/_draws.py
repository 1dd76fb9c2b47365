"""Lets the fields of a sample share their random numbers, so an image and its mask line up."""

from contextvars import ContextVar

from asyncpipe.engine.randomness import rng

# Set while `decode` works on one sample.
shared_draws: ContextVar[list[float] | None] = ContextVar("asyncpipe_draws", default=None)


def draws_for_sample(count: int) -> list[float]:
    """Uniform numbers from `ap.rng()`: new ones, unless another field has drawn them already."""
    shared = shared_draws.get()
    draws = [] if shared is None else shared
    if not draws:
        draws += rng().random(count).tolist()
    return draws
