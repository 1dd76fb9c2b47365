"""What every family of methods builds on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from asyncpipe.engine.stage import Stage

if TYPE_CHECKING:
    from asyncpipe.pipeline import Pipeline

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class Methods(ABC, Generic[T_co]):
    _stage: Stage[T_co]

    @abstractmethod
    def _then(self, stage: Stage[U], default_name: str, name: str | None = None) -> Pipeline[U]: ...

    def _shuffled(self) -> bool:
        return any(stage.shuffles for stage in self._stage.chain())

    def _require_indexed(self, call: str, otherwise: str) -> None:
        culprit = self._stage
        while lacking := [stage for stage in culprit.inputs if not stage.indexed]:
            culprit = lacking[0]
        if not self._stage.indexed:
            raise ValueError(
                f"{call} needs random access, which '{culprit.name}' does not give. {otherwise}"
            )


def function_name(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))
