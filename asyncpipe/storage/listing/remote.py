"""Finds the files of a remote folder or glob, a page at a time, in no particular order."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote

from fsspec.utils import glob_translate

from asyncpipe.engine.context import Context
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import Backend, ListPage, ListQuery, Named
from asyncpipe.storage.faults import is_transient
from asyncpipe.storage.listing.hidden import NameFilter
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import is_http, is_pattern, redact, split_chain

_FOLDERS_AT_ONCE = 16
_WILDCARD = re.compile(r"[*?[]")


@dataclass(repr=False)
class RemoteListing:
    """Hands the files that it finds to `add`, with the versions of their page."""

    ctx: Context
    tries: Callable[[], Tries]
    pattern: str
    name_filter: NameFilter
    add: Callable[[list[Named], dict[str, str]], Awaitable[None]]

    def __post_init__(self) -> None:
        self._found = False
        self._before, self._link, self._after = split_chain(self.pattern)
        self._root, self._segments = _split_glob(self._link)
        self._todo = [""]  # Folders, relative to the root.
        self._seen = {""}

    async def run(self) -> None:
        link, refusal = self._link, None
        if is_http(link) and not is_pattern(link):
            await self.add([("", (self.pattern, None))], {})
            return
        names_version = "?versionId=" in link
        may_be_file = names_version or ("*" not in link and not link.endswith("/"))
        try:
            if not names_version:
                await self._walk()
        except StorageError as error:
            if self._found or not may_be_file or is_transient(error.__cause__):
                raise
            refusal = error  # Credentials that may not list a folder may still read an object.
        if may_be_file and not self._found:
            if not (entries := await self.tries().until_done(self._as_one_file)) and refusal:
                raise refusal
            await self.add(entries, {})

    async def _walk(self) -> None:
        try:
            self._matches = re.compile(glob_translate("/".join(self._segments))).match
        except ValueError as error:
            raise StorageError(f"{redact(self.pattern)!r} is not a glob. {error}.") from None
        outcomes: asyncio.Queue[Exception | None] = asyncio.Queue()
        running = 0
        with self.ctx.background() as scope:
            while self._todo or running:
                if self._todo and running < _FOLDERS_AT_ONCE:
                    scope.spawn(self._list_folder, self._todo.pop(), outcomes.put_nowait)
                    running += 1
                elif (failure := await outcomes.get()) is not None:
                    raise failure
                else:
                    running -= 1

    async def _list_folder(self, folder: str, done: Callable[[Exception | None], None]) -> None:
        depth, segments = folder.count("/"), self._segments
        deep = "**" in segments[: depth + 1]
        stem = "" if deep else _WILDCARD.split(segments[depth])[0]
        url = self._before + self._root + folder + self._after
        query = ListQuery(url, stem, deep, nested=len(segments) > depth + 1)
        try:
            while True:
                page = await self.tries().until_done(partial(_page, query, not folder))
                await self._take(folder, page, deep)
                if page.next is None:
                    return done(None)
                query = replace(query, token=page.next)
        except Exception as error:
            done(error)

    async def _take(self, folder: str, page: ListPage, deep: bool) -> None:
        """Adds the page's matching files, and queues the subfolders that may hold more."""

        def is_kept(path: str) -> bool:
            path = unquote(path) if is_http(self._link) else path
            return self.name_filter.keeps_path(path, self._segments)

        def wanted() -> list[Named]:
            # An object whose name ends in a slash only marks a folder.
            named = ((folder + name, entry) for name, entry in page.files if name[-1:] not in "/")
            return [pair for pair in named if self._matches(pair[0]) and is_kept(pair[0])]

        if entries := await self.ctx.threads.run(wanted):
            self._found = True
            await self.add(entries, page.versions)
        for name in page.folders:
            below = f"{folder}{name}/"
            may_match = name and (deep or _may_hold_match(below, self._segments[:-1]))
            if may_match and below not in self._seen and is_kept(below):
                self._seen.add(below)
                self._todo.append(below)

    async def _as_one_file(self, backend: Backend) -> list[Named]:
        try:
            info = await backend.stat(self.pattern)
        except OSError as error:
            if _is_absent(error):
                return []
            raise
        return [("", (await backend.as_listed(self.pattern), info.size))]


async def _page(query: ListQuery, is_root: bool, backend: Backend) -> ListPage:
    """A root that is missing is an empty listing, but a subfolder that is missing is an error."""
    try:
        return await backend.page(query)
    except OSError as error:
        if is_root and query.token is None and _is_absent(error):
            return ListPage()
        raise


def _split_glob(link: str) -> tuple[str, list[str]]:
    """The deepest folder without wildcards, and the glob's segments below it."""
    scheme, _, path = link.partition("://")
    # The search skips an HTTP host, which may be an IPv6 address in brackets.
    wildcard = _WILDCARD.search(path, path.find("/") + 1 if is_http(link) else 0)
    if wildcard is None:
        return link if link.endswith("/") else link + "/", ["**"]
    cut = path.rfind("/", 0, wildcard.start()) + 1
    glob = path[cut:].rstrip("/")
    glob += "/**" * (path.endswith("/") and not glob.endswith("**"))
    return f"{scheme}://{path[:cut]}", glob.split("/")


def _is_absent(error: Exception) -> bool:
    kinds = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
    return isinstance(error, kinds) and not is_transient(error)


def _may_hold_match(folder: str, segments: list[str]) -> bool:
    """Whether a match may lie in this folder, given the glob's segments for folders."""
    names = folder.split("/")[:-1]
    for name, segment in zip(names, segments, strict=False):
        if segment == "**":
            return True
        if not re.match(glob_translate(segment), name):
            return False
    return len(names) <= len(segments)
