"""Applies `max_pixels` in place of Pillow's limit, for one call, without affecting other code."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from asyncpipe.errors import FormatError

_current_limit: ContextVar[float | None] = ContextVar("max_pixels", default=None)


def within_limit(pillow: Any, max_pixels: int | None, read: Callable[[float], Any]) -> Any:
    """Calls `read` with the limit, which by default is Pillow's."""
    pillows = pillow.MAX_IMAGE_PIXELS or float("inf")
    limit = max_pixels or pillows
    if limit > pillows:
        _wrap_check(pillow)
    token = _current_limit.set(limit)
    try:
        return read(limit)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise _over(limit, "") from None
    finally:
        _current_limit.reset(token)


def check(pixels: int, limit: float, counted: str = "") -> None:
    if pixels > limit:
        raise _over(limit, f": it has {pixels:,}{counted}")


def _over(limit: float, detail: str) -> FormatError:
    return FormatError(
        f"The image is over the limit of {limit:,.0f} pixels{detail}. If that is as it should be, "
        "raise ap.decoders.image(max_pixels=...)."
    )


@cache
def _wrap_check(pillow: Any) -> None:
    """Pillow's limit is global to all threads, so wrap the one function that checks it instead."""
    original = pillow._decompression_bomb_check

    def checked(size: tuple[int, int], **options: Any) -> None:
        if (limit := _current_limit.get()) is None:
            original(size, **options)
        else:
            check(size[0] * size[1], limit)

    pillow._decompression_bomb_check = checked
