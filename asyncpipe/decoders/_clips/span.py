"""A span of time, from a decoder's `start` and `end`: seconds, or the names of fields."""

import math
import re
from collections.abc import Callable
from datetime import timedelta
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from asyncpipe import arguments
from asyncpipe.errors import FormatError, UsageError

Bound: TypeAlias = float | str | None

_CLOCK = re.compile(r"\d+(:[0-5]?\d){1,2}(\.\d+)?")


class TimeSpan(NamedTuple):
    start: float = 0.0
    end: float = math.inf

    @classmethod
    def of(cls, start: Bound, end: Bound, field: Callable[[str], Any] | None) -> "TimeSpan":
        """`field` gives a field's value. It is None if there is no sample."""

        def seconds(name: str, bound: Bound, default: float) -> float:
            if not isinstance(bound, str):
                return default if bound is None else bound
            if field is None:
                raise UsageError(
                    f"{name}={bound!r} names a field, and only decode() sees the sample. In a "
                    f"function of your own, give the seconds: {name}=sample[{bound!r}]."
                )
            value = _seconds_in(bound, field(bound))
            return default if math.isnan(value) else value

        span = cls(seconds("start", start, 0.0), seconds("end", end, math.inf))
        if not 0 <= span.start < span.end:
            raise FormatError(f"Its span, from {span.start:g} s to {span.end:g} s, holds no time.")
        return span

    def in_samples(self, rate: int, elapsed: float = 0.0) -> tuple[int, float]:
        """Its first sample, counted from `elapsed` seconds, and how many it has."""
        count = (self.end - self.start) * rate
        first = round(self.start * rate) - round(elapsed * rate)
        return first, count if math.isinf(count) else max(1, round(count))

    def too_late(self, seconds: float) -> FormatError:
        return FormatError(
            f"It lasts {seconds:g} s, and the span starts at {self.start:g} s. Check that the "
            "span is in seconds, and that the recording is whole."
        )


def checked_bounds(start: Any, end: Any) -> tuple[Bound, Bound]:
    for name, bound in ("start", start), ("end", end):
        if not (bound is None or isinstance(bound, str) or arguments.is_number(bound)):
            raise TypeError(f"{name} must be seconds, or the name of a field, not {bound!r}.")
    start, end = (float(each) if arguments.is_number(each) else each for each in (start, end))
    first = start if isinstance(start, float) else 0.0
    if not 0 <= first < (end if isinstance(end, float) else math.inf):
        raise ValueError(f"start must be 0 or more, and end after it: not {start!r} and {end!r}.")
    return start, end


def _seconds_in(field: str, value: Any) -> float:
    """NaN for an empty cell."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return math.nan
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and _CLOCK.fullmatch(value.strip()):
        return reduce(lambda total, part: 60 * total + float(part), value.split(":"), 0.0)
    try:
        if not isinstance(value, (bool, bytes)):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise FormatError(
        f"Its field {field!r} holds {repr(value)[:60]}, which is not a time such as 12.5 or "
        "'00:01:02.5'."
    )
