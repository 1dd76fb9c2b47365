"""The functions that make one pipeline of several."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import Any, Literal, TypeVar, overload

from asyncpipe import arguments
from asyncpipe.engine.fields import Field
from asyncpipe.engine.stage import Stage, unique_name
from asyncpipe.ops.concat import Concat, ConcatIndexed
from asyncpipe.ops.mix import Mix
from asyncpipe.ops.zip import Zip, ZipIndexed
from asyncpipe.pipeline import Pipeline

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


def concat(*pipes: Pipeline[A]) -> Pipeline[A]:
    """One after another. It is indexed if they all are."""
    parts = _parts("concat", pipes)
    kind = ConcatIndexed if all(part.indexed for part in parts) else Concat
    return _combined(kind(parts), "concat")


@overload
def zip(a: Pipeline[A], b: Pipeline[B], /, *, strict: bool = True) -> Pipeline[tuple[A, B]]: ...
@overload
def zip(
    a: Pipeline[A], b: Pipeline[B], c: Pipeline[C], /, *, strict: bool = True
) -> Pipeline[tuple[A, B, C]]: ...
@overload
def zip(*pipes: Pipeline[Any], strict: bool = True) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipes: Pipeline[Any], strict: bool = True) -> Pipeline[Any]:
    """Tuples of an item from each. It is indexed if they all are."""
    parts = _parts("zip", pipes)
    kind = ZipIndexed if all(part.indexed for part in parts) else Zip
    return _combined(kind(parts, bool(strict)), "zip")


def mix(
    pipes: Iterable[Pipeline[A]],
    weights: Iterable[float] | None = None,
    *,
    stop: Literal["all", "first"] = "all",
    size: Field | Callable[[A], float] | None = None,
) -> Pipeline[A]:
    """A blend in the proportions of `weights`, which count items, or else each item's `size`.

    An input that is spent drops out, or with `stop="first"` ends the blend.
    """
    if isinstance(pipes, Pipeline):
        raise TypeError("mix() takes a list of pipelines: ap.mix([a, b], [0.7, 0.3]).")
    parts = _parts("mix", tuple(pipes))
    shares = (1.0,) * len(parts) if weights is None else arguments.weights("weights", weights)
    if len(shares) != len(parts):
        raise ValueError(f"mix() was given {len(parts)} pipelines, but {len(shares)} weights.")
    arguments.one_of("stop", stop, ("all", "first"))
    measure = None if size is None else arguments.key("size", size)
    return _combined(Mix(parts, shares, stop, measure), "mix")


def _parts(call: str, pipes: tuple[Any, ...]) -> tuple[Stage[Any], ...]:
    """Copies whose names and inputs' numbers differ, even if one pipeline is given twice."""
    if not pipes:
        raise ValueError(f"{call}() needs at least one pipeline.")
    for pipe in pipes:
        if not isinstance(pipe, Pipeline):
            raise TypeError(f"{call}() takes pipelines, not {type(pipe).__name__}.")
    taken: set[str] = set()
    numbers = count()

    def copy(stage: Stage[Any]) -> Stage[Any]:
        inputs = tuple(map(copy, stage.inputs))
        taken.add(name := unique_name(stage.name, taken))
        number = inputs[0].input if inputs else next(numbers)
        return replace(stage.with_inputs(inputs), name=name, input=number)

    return tuple(copy(pipe._stage) for pipe in pipes)


def _combined(stage: Stage[A], name: str) -> Pipeline[A]:
    name = unique_name(name, {each.name for each in stage.chain()})
    return Pipeline(replace(stage, name=name, number=1 + max(part.number for part in stage.inputs)))
