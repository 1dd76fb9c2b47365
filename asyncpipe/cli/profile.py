"""The command that runs a pipeline: `profile`."""

import asyncio
import importlib
import inspect
import os
import runpy
import sys
from contextlib import suppress
from typing import Any

from asyncpipe.errors import Error
from asyncpipe.pipeline import Pipeline
from asyncpipe.runtime.loader import Loader


def profile(target: str, seconds: int, trace: str | None) -> int:
    """Run a pipeline at full speed, and print its graph and stats."""
    pipe = _find(target)
    try:
        loader = pipe.loader(trace=trace)
    except ValueError as error:
        raise Error(*error.args) from None
    print(pipe.graph(), end="\n\n", flush=True)
    import uvloop

    with loader, suppress(KeyboardInterrupt):
        uvloop.run(_consume(loader, seconds))
    return 0


async def _consume(loader: Loader[Any], seconds: int) -> None:
    async with loader:
        items = aiter(loader)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    async for _ in items:
                        pass
        finally:
            print(loader.stats())  # Before closing, while the queues still show their fill.


def _find(target: str) -> Pipeline[Any]:
    module, colon, name = target.rpartition(":")
    if not (module and colon and name):
        raise Error(f"Name the pipeline as module:name or file.py:name, not {target!r}.")
    is_file = module.endswith(".py")
    if is_file and not os.path.isfile(module):
        raise Error(f"There is no file {module!r}.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    try:
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise Error(f"There is no module {module!r} in this folder or on the path.") from None
    if name not in names:
        found = [key for key, value in names.items() if isinstance(value, Pipeline)]
        hint = f" Its pipelines are: {', '.join(found)}." if found else ""
        raise Error(f"{module} has no {name!r}.{hint}")
    if callable(pipe := names[name]):
        try:
            inspect.signature(pipe).bind()
        except TypeError:
            raise Error(f"{target} needs arguments. Name a function that takes none.") from None
        pipe = pipe()
    if not isinstance(pipe, Pipeline):
        raise Error(
            f"{target} is a {type(pipe).__name__}. Name a pipeline, as it is before loader() or "
            "to_torch(), or a function that returns one."
        )
    return pipe
