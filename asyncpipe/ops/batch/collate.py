"""The stage that collates."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from asyncpipe.bridge.foreign import Cluster
from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.steps import Step, is_async
from asyncpipe.engine.stage import Stage
from asyncpipe.ops.batch.collator import Collator
from asyncpipe.ops.transform.mapping import Map

T = TypeVar("T")

_CONCURRENCY = 2


@dataclass(frozen=True, eq=False)
class Collate(Map[T]):
    fuses: bool = True  # Whether its options let it join the task of a process map.

    @property
    def signature(self) -> str:
        return "collate"

    @property
    def remedy(self) -> str:
        if self.executor != "thread":
            return super().remedy
        return (
            "which runs in this process: put a process map() straight before batch(), or give it "
            'executor="process"'
        )

    @property
    def warns_of_draws(self) -> bool:
        return not isinstance(self.fn, Collator)

    @property
    def imports(self) -> tuple[str, ...]:
        return ("torch",) if isinstance(self.fn, Collator) and self.fn.to == "torch" else ()

    def step(self, ctx: Context, in_worker: bool) -> Step:
        if in_worker and isinstance(self.fn, Collator):
            return Step(self.name, self.number, replace(self.fn, deferred=True))
        return super().step(ctx, in_worker)


def placement(
    upstream: Stage[Any], fn: Callable[[Any], Any]
) -> tuple[Literal["inline", "thread", "process"], int | None]:
    """The default executor and concurrency.

    A worker seeds the global generators, and a user's function may draw from them. So after a
    process map it runs in one even where it can't be fused, and gives the same either way.
    """
    if is_async(fn):
        return "inline", _CONCURRENCY
    if isinstance(fn, Collator) or not any(map(_in_processes, upstream.chain())):
        return "thread", _CONCURRENCY
    # With the same concurrency as a map of whole batches, it shares that one's workers.
    if isinstance(upstream, Map) and upstream.executor == "process":
        return "process", upstream.concurrency
    return "process", _CONCURRENCY


def _in_processes(stage: Stage[Any]) -> bool:
    executor = stage.executor if isinstance(stage, Map) else None
    return executor == "process" or isinstance(executor, (ProcessPoolExecutor, Cluster))
