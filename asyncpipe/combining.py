"""The functions that make one pipeline of several."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import Any, Literal, TypeVar, overload

from asyncpipe import arguments
from asyncpipe.engine.fields import Field
from asyncpipe.engine.stage import Stage, StageNames
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.combine.concat import Concat, ConcatIndexed, unnested
from asyncpipe.ops.combine.lineage import Salts, is_shuffle
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.combine.pairing import require_pairable
from asyncpipe.ops.combine.zip import Zip, ZipIndexed
from asyncpipe.pipeline import Pipeline

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

_MAX_DEPTH = 200  # Stages are planned and run by recursion.


def concat(*pipes: Pipeline[A]) -> Pipeline[A]:
    """One after another. It is indexed if they all are."""
    parts, kept = _stages("concat", pipes), 1
    # Nesting decides seeded orders and states, so it is undone only where it would be too deep.
    if flat := any(isinstance(p, Concat) and (p.flat or p.number >= _MAX_DEPTH) for p in parts):
        parts, kept = list(unnested(parts)), len(list(unnested(parts[:1])))
    kind = ConcatIndexed if all(part.indexed for part in parts) else Concat
    return _combined(kind(tuple(parts), flat), "concat", kept)


@overload
def zip(
    a: Pipeline[A], b: Pipeline[B], /, *, strict: bool = True, paired: bool = True
) -> Pipeline[tuple[A, B]]: ...
@overload
def zip(
    a: Pipeline[A], b: Pipeline[B], c: Pipeline[C], /, *, strict: bool = True, paired: bool = True
) -> Pipeline[tuple[A, B, C]]: ...
@overload
def zip(
    *pipes: Pipeline[Any], strict: bool = True, paired: bool = True
) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipes: Pipeline[Any], strict: bool = True, paired: bool = True) -> Pipeline[Any]:
    """Tuples of an item from each. It is indexed if they all are.

    A skip in one input drops the whole tuple, or raises if it can't be traced to one. With
    `paired=False` the inputs are unrelated, and each goes on past its own skips.
    """
    parts = tuple(_stages("zip", pipes))
    kind = ZipIndexed if all(part.indexed for part in parts) else Zip
    zipped = _combined(kind(parts, bool(strict), bool(paired)), "zip")
    if paired:
        require_pairable(zipped._stage.inputs)
    return zipped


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
    parts = tuple(_stages("mix", tuple(pipes)))
    shares = (1.0,) * len(parts) if weights is None else arguments.weights("weights", weights)
    if len(shares) != len(parts):
        raise ValueError(f"mix() was given {len(parts)} pipelines, but {len(shares)} weights.")
    arguments.one_of("stop", stop, ("all", "first"))
    measure = None if size is None else arguments.key("size", size)
    return _combined(Mix(parts, shares, stop, measure), "mix")


def _stages(call: str, pipes: tuple[Any, ...]) -> list[Stage[Any]]:
    if not pipes:
        raise ValueError(f"{call}() needs at least one pipeline.")
    for pipe in pipes:
        if not isinstance(pipe, Pipeline):
            raise TypeError(f"{call}() takes pipelines, not {type(pipe).__name__}.")
    return [pipe._stage for pipe in pipes]


def _combined(stage: Combine[A], call: str, kept: int = 1) -> Pipeline[A]:
    """With inputs whose names and sources' numbers differ, even if one pipeline is given twice.

    The first `kept` come from one pipeline, and so differ already.
    """
    number = 1 + max(part.number for part in stage.parts)
    if number > _MAX_DEPTH:
        raise ValueError(
            f"{call}() would make a pipeline that is more than {_MAX_DEPTH} stages deep. Collect "
            f"the inputs in a list, and call {call}() once."
        )
    flat = isinstance(stage, Concat) and stage.flat
    above = [each for part in stage.parts[:kept] for each in part.chain()]
    names, salts = StageNames(above), Salts(above)
    sources = count(sum(not each.inputs for each in above))

    def copy(each: Stage[Any]) -> Stage[Any]:
        inputs = tuple(map(copy, each.inputs))
        # Otherwise `concat(q, p)` in a loop would lengthen all of p's names each time.
        name = names.unique(re.sub(r"( #\d+)+$", "", each.name) if flat else each.name)
        each = each.with_inputs(inputs)
        each = replace(each, salt=salts.of(each)) if is_shuffle(each) else each
        return replace(each, name=name, input=inputs[0].input if inputs else next(sources))

    parts = (*stage.parts[:kept], *map(copy, stage.parts[kept:]))
    return Pipeline(replace(stage, parts=parts, name=names.unique(call), number=number))
