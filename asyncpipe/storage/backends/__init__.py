"""A backend for each kind of store, opened once for each loop and set of options."""

import importlib
import os
import sys
from functools import partial
from typing import cast

from asyncpipe.engine.context import Context
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import Backend
from asyncpipe.storage.file import Storage

_MODULES = {"": "local", "http": "http", "https": "http", "s3": "s3", "s3a": "s3", "hf": "hub"}

# Once a process has used obstore, it hangs in that process's forks.
forked_with_obstore = False


def _after_fork() -> None:
    global forked_with_obstore
    forked_with_obstore = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


async def connect(ctx: Context, url: str, storage: Storage) -> Backend:
    scheme, found, _ = url.partition("://")
    scheme = scheme if found else ""
    module = _MODULES.get(scheme, "filesystem")
    if module in ("filesystem", "hub") and "::" in url:
        module, scheme = "filesystem", "::"
    elif url.startswith("hf://buckets/"):  # They have no commits.
        module = "filesystem"
    key = module, scheme if module == "filesystem" else "", storage._identity
    if (backend := ctx.connections.opened.get(key)) is not None:
        return backend  # type: ignore[no-any-return]
    return await ctx.connections.get(key, partial(_open, ctx, module, scheme, storage))


async def _open(ctx: Context, name: str, scheme: str, storage: Storage) -> Backend:
    try:
        # Clients take up to a second to import: not on the loop, and not in every worker.
        module = await ctx.threads.run(importlib.import_module, f"{__name__}.{name}")
        return cast(Backend, await module.connect(ctx, scheme, storage.options))
    except ImportError as error:
        missing = getattr(error.__cause__, "name", None) or error.name
        if missing is None:
            raise
        raise StorageError(f"These URLs need a package: pip install {missing}") from error
