"""The stage that collates."""

from dataclasses import dataclass, replace
from typing import TypeVar

from asyncpipe.bridge.collation import Collator
from asyncpipe.engine.context import Context
from asyncpipe.engine.steps import Step
from asyncpipe.ops.mapping import Map

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Collate(Map[T]):
    @property
    def signature(self) -> str:
        return "collate"

    @property
    def contents(self) -> object:
        return repr(self.fn) if isinstance(self.fn, Collator) else None

    @property
    def remedy(self) -> str:
        if self.batched:
            return super().remedy
        return "which runs in this process: put a process map() straight before batch()"

    @property
    def imports(self) -> tuple[str, ...]:
        return ("torch",) if isinstance(self.fn, Collator) and self.fn.to == "torch" else ()

    def step(self, ctx: Context, in_worker: bool) -> Step:
        if in_worker and isinstance(self.fn, Collator):
            return Step(self.name, self.number, replace(self.fn, deferred=True))
        return super().step(ctx, in_worker)
