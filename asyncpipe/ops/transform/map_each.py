"""The function behind `map_each`."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncpipe.engine.fields import Field, get_field, with_field
from asyncpipe.engine.items import origins_within
from asyncpipe.engine.mapping.steps import Failure, awaited, is_async
from asyncpipe.engine.randomness import current_call


def within_batch(fn: Callable[[Any], Any], field: Field | None) -> Callable[[Any], Any]:
    return partial(awaited, _Each(fn, field)) if is_async(fn) else _Each(fn, field)


@dataclass(frozen=True)
class _Each:
    """`map_each`'s function. Each sample has the randomness that it would have outside a batch."""

    fn: Callable[[Any], Any]
    field: Field | None

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (list, tuple)):
            raise TypeError(
                f"map_each() takes lists, not {type(batch).__name__}; put batch() first"
            )
        key, number, origin, _ = current_call.get()
        calls: list[Any] = [[key, number, own, None] for own in origins_within(origin, len(batch))]
        results = []
        for sample, call in zip(batch, calls, strict=True):
            token = current_call.set(call)
            try:
                value = sample if self.field is None else get_field(sample, self.field)
                results.append(self.fn(value))
            except Exception as error:
                return Failure("", error, sample, call[2])
            finally:
                current_call.reset(token)
        if any(map(inspect.isawaitable, results)):
            return self._awaited(batch, results, calls)
        return self._placed(batch, results)

    async def _awaited(self, batch: Any, pending: list[Any], calls: list[Any]) -> Any:
        async def wait(awaitable: Any, call: Any) -> Any:
            current_call.set(call)
            return await awaitable if inspect.isawaitable(awaitable) else awaitable

        # Wait for all, so that a failure leaves no task running.
        results = await asyncio.gather(*map(wait, pending, calls), return_exceptions=True)
        for sample, call, result in zip(batch, calls, results, strict=True):
            if isinstance(result, BaseException):
                return Failure("", result, sample, call[2])
        return self._placed(batch, results)

    def _placed(self, batch: Any, results: list[Any]) -> list[Any]:
        if (field := self.field) is None:
            return results
        return [with_field(s, field, result) for s, result in zip(batch, results, strict=True)]
