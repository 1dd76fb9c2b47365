"""Finds the files of a remote folder or glob, a page at a time, in no particular order."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from fsspec.utils import glob_translate

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageStats
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import ListPage, ListQuery, Named, Remote
from asyncpipe.storage.faults import wait_before_retry
from asyncpipe.storage.file import Storage
from asyncpipe.storage.listing.hidden import NameFilter
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import is_http, is_pattern, redact, split_chain

_FOLDERS_AT_ONCE = 16
_WILDCARD = re.compile(r"[*?[]")


class RemoteListing:
    def __init__(
        self,
        ctx: Context,
        stats: StageStats,
        storage: Storage,
        pattern: str,
        name_filter: NameFilter,
        add: Callable[[list[Named]], Awaitable[None]],
        on_versions: Callable[[dict[str, str]], None] | None = None,
    ) -> None:
        self._ctx = ctx
        self._pattern = pattern
        self._tries = partial(Tries, ctx, stats, storage, pattern, "list")
        self._name_filter = name_filter
        self._add = add
        self._on_versions = on_versions
        self._found = 0
        self._before, self._link, self._after = split_chain(pattern)
        self._todo = [""]  # Folders, relative to the root.
        self._seen = {""}
        self._running = 0
        self._is_refusal = False  # Whether the last failure was one that no retry would mend.
        self._error: Exception | None = None
        self._changed = Signal()

    async def run(self) -> None:
        link = self._link
        if is_http(link) and not is_pattern(link):
            await self._add([("", (self._pattern, None))])
            return
        if "?versionId=" in link:
            await self._add_file()
            return
        may_be_file = "*" not in link and not link.endswith("/")
        refused = None
        try:
            await self._walk(*self._split(link))
        except StorageError as error:
            # Reading one object takes no right to list its folder.
            if self._found or not may_be_file or not self._is_refusal:
                raise
            refused = error
        if may_be_file and not self._found:
            await self._add_file()
        if refused is not None and not self._found:
            raise refused

    def _split(self, link: str) -> tuple[str, list[str]]:
        """The deepest folder without wildcards, and the glob's segments below it."""
        scheme, _, path = link.partition("://")
        # A host may be an IPv6 address, in brackets.
        wildcard = _WILDCARD.search(path, path.find("/") + 1 if is_http(link) else 0)
        if wildcard is None:
            return link if link.endswith("/") else link + "/", ["**"]
        cut = path.rfind("/", 0, wildcard.start()) + 1
        glob = path[cut:].rstrip("/")
        glob += "/**" * (path.endswith("/") and not glob.endswith("**"))
        return f"{scheme}://{path[:cut]}", glob.split("/")

    async def _walk(self, root: str, segments: list[str]) -> None:
        try:
            self._matches = re.compile(glob_translate("/".join(segments))).match
        except ValueError as error:
            raise StorageError(f"{redact(self._pattern)!r} is not a glob. {error}.") from None
        with self._ctx.background() as scope:
            while (self._todo or self._running) and self._error is None:
                while self._todo and self._running < _FOLDERS_AT_ONCE:
                    self._running += 1
                    scope.spawn(self._visit, root, segments, self._todo.pop())
                await self._changed.wait(partial(self._fewer_than, self._running))
        if self._error is not None:
            raise self._error

    def _fewer_than(self, count: int) -> bool:
        return self._running < count

    async def _visit(self, root: str, segments: list[str], folder: str) -> None:
        depth = folder.count("/")
        deep = "**" in segments[: depth + 1]
        stem = "" if deep else _WILDCARD.split(segments[depth])[0]
        query = ListQuery(
            self._before + root + folder + self._after, stem, deep, nested=len(segments) > depth + 1
        )
        try:
            while True:
                page = await self._tries().until_done(partial(self._page, query, not folder))
                await self._take(folder, page, segments, deep)
                if page.next is None:
                    break
                query = replace(query, token=page.next)
        except Exception as error:
            self._error = self._error or error
        self._running -= 1
        self._changed.notify()

    async def _page(self, query: ListQuery, is_root: bool, backend: Remote) -> ListPage:
        try:
            return await backend.page(query)
        except Exception as error:
            self._is_refusal = wait_before_retry(error) is None
            if is_root and query.token is None and _is_absent(error):
                return ListPage()
            raise

    async def _take(self, folder: str, page: ListPage, segments: list[str], deep: bool) -> None:
        def is_kept(path: str) -> bool:
            return self._name_filter.keeps_path(
                unquote(path) if is_http(self._link) else path, segments
            )

        def wanted() -> list[Named]:
            if self._on_versions is not None:
                self._on_versions(page.versions)
            # A name that ends in a slash only marks a folder.
            named = ((folder + name, entry) for name, entry in page.files if name[-1:] not in "/")
            return [pair for pair in named if self._matches(pair[0]) and is_kept(pair[0])]

        if entries := await self._ctx.threads.run(wanted):
            self._found += len(entries)
            await self._add(entries)
        for name in page.folders:
            below = f"{folder}{name}/"
            leads_on = name and (deep or _leads_on(below, segments[:-1]))
            if leads_on and below not in self._seen and is_kept(below):
                self._seen.add(below)
                self._todo.append(below)

    async def _add_file(self) -> None:
        async def size(backend: Remote) -> list[Named]:
            try:
                info = await backend.stat(self._pattern)
            except OSError as error:
                if _is_absent(error):
                    return []
                raise
            return [("", (await backend.as_listed(self._pattern), info.size))]

        entries = await self._tries().until_done(size)
        self._found += len(entries)
        await self._add(entries)


def _is_absent(error: Exception) -> bool:
    kinds = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
    return isinstance(error, kinds) and wait_before_retry(error) is None


def _leads_on(folder: str, segments: list[str]) -> bool:
    """Whether a match may lie in this folder, given the glob's segments for folders."""
    names = folder.split("/")[:-1]
    for name, segment in zip(names, segments, strict=False):
        if segment == "**":
            return True
        if not re.match(glob_translate(segment), name):
            return False
    return len(names) <= len(segments)
