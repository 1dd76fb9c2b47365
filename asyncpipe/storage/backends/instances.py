"""Makes async fsspec filesystems that we close ourselves, on the loop on which they run."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import fsspec

_CLOSABLE = ("_session", "service_client", "credential")


class OwnedFilesystem:
    """An instance of `kind` for `url`. Making one blocks, since it may look for credentials."""

    def __init__(self, kind: Any, url: str, options: Mapping[str, Any]) -> None:
        # fsspec's instance cache ignores the loop.
        options = {**options, "asynchronous": True, "skip_instance_cache": True}
        bases = {base.__name__: base for base in kind.__mro__}
        if adlfs := bases.get("AzureBlobFileSystem"):
            of_scheme = options.pop(url.partition("://")[0], {})
            options = kind._get_kwargs_from_urls(url) | of_scheme | options
            self.fs = _without_finalizers(kind, adlfs)(**options)
        else:
            self.fs = fsspec.core.url_to_fs(url, **options)[0]
        if "GCSFileSystem" in bases:
            # At exit this runs on the main thread, where closing sockets can crash a busy loop.
            self.fs.close_session = lambda *_: None

    async def aclose(self) -> None:
        """fsspec has no common way to close a filesystem."""
        closers = [getattr(getattr(self.fs, name, None), "close", None) for name in _CLOSABLE]
        for close in filter(None, [getattr(self.fs, "_close_resources", None), *closers]):
            with suppress(Exception):
                await close()


class _ConnectedError(Exception):
    pass


@cache
def _without_finalizers(kind: Any, adlfs: Any) -> Any:
    """A subclass that leaves adlfs's `__init__` once it has connected, before it adds finalizers.

    They would keep each instance alive for ever, and then fail at exit for want of a loop.
    """

    class Connected(adlfs):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            with suppress(_ConnectedError):
                super().__init__(*args, **options)
            self.max_concurrency = options.get("max_concurrency") or 1  # The step that was skipped.

        def do_connect(self) -> None:
            super().do_connect()
            if not hasattr(self, "max_concurrency"):
                raise _ConnectedError

    # It goes below a user's subclass, so that their own `__init__` still runs to its end.
    return type(kind.__name__, (Connected,) if kind is adlfs else (kind, Connected), {})
