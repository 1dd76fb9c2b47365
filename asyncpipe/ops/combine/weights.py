"""Checks the weights and the schedule that `mix` is given."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from asyncpipe import arguments

Schedule: TypeAlias = tuple[tuple[int, tuple[float, ...]], ...]  # Each point, and its weights.


def checked_names(pipes: Any) -> tuple[str, ...]:
    names = tuple(pipes) if isinstance(pipes, Mapping) else ()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"An input's name is a string, not {name!r}.")
    return tuple(map(str.__str__, names))


def checked_weights(
    what: str, weights: Any, names: tuple[str, ...], count: int
) -> tuple[float, ...]:
    """In the order of the `count` inputs, which may have `names`."""
    if isinstance(weights, Mapping):
        if not names:
            raise TypeError(f"{what} go by name, so give mix() a dict of pipelines too.")
        if unknown := [name for name in weights if name not in names]:
            raise ValueError(f"{what} name {unknown[0]!r}, but the inputs are {list(names)}.")
        if missing := [name for name in names if name not in weights]:
            raise ValueError(f"{what} lack {missing[0]!r}. To leave it out, give it the weight 0.")
        weights = [weights[name] for name in names]
    shares = arguments.weights(what, weights)
    if len(shares) != count:
        raise ValueError(f"mix() was given {count} pipelines, but {len(shares)} {what}.")
    return shares


def checked_schedule(schedule: Any, names: tuple[str, ...], count: int) -> Schedule:
    if schedule is not None and not isinstance(schedule, Mapping):
        raise TypeError(
            f"schedule must give weights by count, like {{10**9: [1, 3]}}, not {schedule!r}."
        )
    points = []
    for point, weights in (schedule or {}).items():
        whole = int(point) if isinstance(point, float) and point.is_integer() else point
        whole = arguments.integer("A point of a schedule", whole, minimum=1)
        points.append((whole, checked_weights(f"weights at {whole:,}", weights, names, count)))
    return tuple(sorted(points))
