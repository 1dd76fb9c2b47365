"""A pipeline's shape and numbering, as a state holds them.

Orders, origins and random numbers derive from the stages' numbers, which shift when a filter or an
input is added. So a changed pipeline takes the saved numbers until its epoch ends.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from asyncpipe.engine.journal import packed, unpacked
from asyncpipe.engine.stage import Stage
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.seeded import Seeded


class Role(IntEnum):
    """How much of an input its mix reads."""

    REMOVED = 0  # It keeps its place, in case it comes back.
    NONE = 1
    SOME = 2
    ALL = 3


class Outline(NamedTuple):
    """A stage that has a signature."""

    signature: str
    number: int
    input: int
    salt: int
    inputs: tuple["Outline", ...]
    # For a mix, by slot.
    names: tuple[str, ...] = ()
    roles: tuple[int, ...] = ()

    @classmethod
    def of(cls, stage: Stage[Any]) -> "Outline":
        stage = signed(stage)
        return cls.alone(stage)._replace(inputs=tuple(map(cls.of, stage.inputs)))

    @classmethod
    def alone(cls, stage: Stage[Any]) -> "Outline":
        salt = stage.salt if isinstance(stage, Seeded) else 0
        outline = cls(str(stage.signature), stage.number, stage.input, salt, ())
        if not isinstance(stage, Mix):
            return outline
        by_input = zip(*stage.phases, strict=True)
        roles = (Role.ALL if w[-1] else Role.SOME if any(w) else Role.NONE for w in by_input)
        return outline._replace(names=stage.names, roles=tuple(map(int, roles)))

    @classmethod
    def of_chain(cls, plan: list[str]) -> "Outline":
        """Of a pipeline with one source that has not been changed. Its state needs no other."""
        outline = cls(plan[0], 0, 0, 0, ())
        for number, signature in enumerate(plan[1:], 1):
            outline = cls(signature, number, 0, 0, (outline,))
        return outline

    def with_signatures(self, plan: Iterator[str]) -> "Outline":
        inputs = tuple(each.with_signatures(plan) for each in self.inputs)
        return self._replace(inputs=inputs, signature=next(plan))

    def chain(self) -> Iterator["Outline"]:
        left = [self]
        while left:
            yield (outline := left.pop())
            left += outline.inputs

    def packed(self) -> str:
        return packed(self)

    @classmethod
    def unpacked(cls, text: str) -> "Outline":
        def made(data: list[Any]) -> Outline:
            signature, number, input, salt, inputs, names, roles = data
            return cls(signature, number, input, salt, (*map(made, inputs),), (*names,), (*roles,))

        return made(unpacked(text))


def signed(stage: Stage[Any]) -> Stage[Any]:
    """The nearest stage, from this one up, that has a signature."""
    while not stage.signature:
        (stage,) = stage.inputs
    return stage
