"""A backend for each kind of store, opened once for each loop and set of options."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from inspect import isawaitable
from pkgutil import resolve_name
from typing import Any, cast

from asyncpipe.engine.context import Context
from asyncpipe.errors import StorageError, UsageError
from asyncpipe.storage.backends.base import Backend
from asyncpipe.storage.file import Storage

# What makes each scheme's backend from `(ctx, scheme, options)`. Other schemes go to fsspec.
_FACTORIES = {
    "": "local:Local",
    **dict.fromkeys(["http", "https"], "http:connect"),
    **dict.fromkeys(["s3", "s3a"], "s3:connect"),
    "hf": "hub:connect",
    "::": "chain:Chain",
}
_BY_PACKAGE = {"gcsfs": "gcs:Gcs", "adlfs": "azure:Azure"}

# Once a process has used obstore, it hangs in that process's forks.
forked_with_obstore = False


def _after_fork() -> None:
    global forked_with_obstore
    forked_with_obstore = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


async def connect(ctx: Context, url: str, storage: Storage) -> Backend:
    scheme, found, _ = url.partition("://")
    scheme = scheme if found else ""
    if ctx.in_host and (scheme == "memory" or "::memory://" in url):
        # Or its files would look missing, and might be skipped.
        raise UsageError('memory:// is not shared with a host. Pass host="here".')
    factory = _FACTORIES.get(scheme)
    if (factory is None or scheme == "hf") and "::" in url:
        factory = _FACTORIES["::"]
    elif url.startswith("hf://buckets/"):  # Buckets have no commits, so fsspec reads them.
        factory = None
    key = factory or scheme, storage._identity
    if (backend := ctx.connections.opened.get(key)) is not None:
        return backend  # type: ignore[no-any-return]
    return await ctx.connections.get(key, partial(_open, ctx, factory, scheme, storage.options))


async def _open(ctx: Context, name: str | None, scheme: str, options: Mapping[str, Any]) -> Backend:
    try:
        # Clients take up to a second to import, so they are imported on first use, in a thread.
        name = name or await ctx.threads.run(_fsspec_factory, scheme, options)
        made = (await ctx.threads.run(resolve_name, f"{__name__}.{name}"))(ctx, scheme, options)
        return cast(Backend, await made if isawaitable(made) else made)
    except ImportError as error:
        missing = getattr(error.__cause__, "name", None) or error.name
        if missing is None:
            raise
        raise StorageError(f"These URLs need a package: pip install {missing}") from error


def _fsspec_factory(scheme: str, options: Mapping[str, Any]) -> str:
    import fsspec

    kind = fsspec.get_filesystem_class(scheme)
    # Wrappers such as `dir://` claim to be async and are not, just as chains do.
    if {"fs", "fo", "target_protocol"} & options.keys():
        return _FACTORIES["::"]
    generic = "filesystem:AsyncFilesystem" if kind.async_impl else "filesystem:Filesystem"
    return _BY_PACKAGE.get(kind.__module__.partition(".")[0], generic)
