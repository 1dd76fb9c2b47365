"""Runs the async generator that a user has given to `pipe` or `apply`."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Origin, locate
from asyncpipe.engine.mapping.steps import is_interruption
from asyncpipe.engine.randomness import current_call
from asyncpipe.engine.stage import Stage

_END = object()


class UserGenerator:
    """Gives it `ap.rng()`, names the stage in its errors, and re-raises any error of its input that
    it has caught."""

    def __init__(self, stage: Stage[Any], ctx: Context, rng_origin: Origin) -> None:
        self.latest: Origin | None = None  # Of the input that it has read last.
        self._name = stage.name
        self._call = [ctx.key, stage.number, rng_origin, None]
        self._input_error: Exception | None = None

    def has_read(self, origin: Origin) -> None:
        """From now on, errors name this sample and `ap.rng()` is its generator."""
        self.latest = origin
        self._call[2:] = origin, None

    @contextmanager
    def reading_input(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._input_error = error
            raise

    async def outputs(self, start: Callable[[], Any], misuse: str) -> AsyncGenerator[Any, None]:
        """What `start()` yields. `misuse` is the message if it is no async generator."""
        outputs = None
        try:
            while True:
                token = current_call.set(self._call)
                try:
                    outputs = outputs or _iterator(start(), misuse)
                    value: Any = await anext(outputs, _END)
                except BaseException as error:
                    if is_interruption(error) or error is self._input_error:
                        raise
                    raise locate(error, self._name, self.latest) from error
                finally:
                    current_call.reset(token)
                if self._input_error is not None:  # The input has ended, so data would be lost.
                    raise self._input_error
                if value is _END:
                    return
                yield value
        finally:
            if inspect.isasyncgen(outputs):
                await outputs.aclose()


def _iterator(result: Any, misuse: str) -> Any:
    if not isinstance(result, AsyncIterable):
        arguments.discard(result)
        raise TypeError(misuse)
    return aiter(result)
