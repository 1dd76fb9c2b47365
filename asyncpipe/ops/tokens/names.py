"""Which files a user's paths, prefixes, folders and globs stand for, and which make pairs."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from asyncpipe.engine import machine
from asyncpipe.engine.ahead import for_each
from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import FormatError, StorageError
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import find
from asyncpipe.storage.urls import (
    expand_braces,
    is_http,
    is_local,
    is_pattern,
    name_of,
    redact,
    split_chain,
    unsigned,
)
from asyncpipe.storage.versions import look_up

BIN, IDX = ".bin", ".idx"

_ENDINGS = (BIN, IDX, ".npy")
_REQUESTS = 64
# What Megatron keeps beside a pair: arrays of integers, but not of tokens.
_SAMPLE_MAPS = re.compile(
    r".*(?:_indexmap.*|[-_](?:doc|document|sample|shuffle)_(?:idx|index))\.npy"
)
_PACKED = re.compile(r"(?i).*\.(?:bin|idx|npy)\.(?:gz|zst|zstd|bz2|xz|lz4|zip|\d+|part.*)")
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(?:val|valid|validation|test|dev|eval)(?![a-z])")
_DIGITS = re.compile(r"(\d+)")


@dataclass
class TokenUrl:
    """A file that should hold tokens."""

    url: str
    index: str | None = None  # Its .idx, if that was named or listed too.
    found_by: str | None = None  # The folder or glob, unless the user has named this very file.


def ending_of(url: str) -> str:
    return os.path.splitext(name_of(url))[1].lower()


def renamed(url: str, ending: str, cut: int = len(BIN)) -> str:
    """With `ending` in place of the last `cut` characters of its name."""
    before, link, after = split_chain(url)
    path, mark, query = link.partition("?") if is_http(link) else (link, "", "")
    path = path.partition("?versionId=")[0]  # Another object has another version.
    return before + path[: len(path) - cut] + ending + mark + query + after


class Finder:
    def __init__(self, ctx: Context, stats: StageCounters, storage: Storage) -> None:
        self._ctx = ctx
        self._stats = stats
        self._storage = storage
        self.at_once = min(_REQUESTS, machine.open_files() // 4)

    async def candidates(self, patterns: Sequence[str]) -> list[TokenUrl]:
        """In the order of the patterns, and each file or pair once unless a pattern is repeated."""
        names = [name for pattern in patterns for name in expand_braces(pattern)]
        found: dict[str, list[str]] = {}

        async def resolve(name: str) -> None:
            found[name] = await self._files_of(name)

        async def complete(pair: TokenUrl) -> None:
            if (url := await self.beside(pair.url, BIN)) is None:
                raise FormatError(
                    f"{redact(pair.url)} has no .bin beside it. If a job writes there, check that "
                    "it has finished. Otherwise put the .bin there, or remove the .idx."
                )
            pair.url = url

        await for_each(self._ctx, dict.fromkeys(names), resolve, self.at_once)
        paired = await self._ctx.threads.run(_paired, [(name, found[name]) for name in names])
        await for_each(self._ctx, (c for c in paired if c.url == c.index), complete, self.at_once)
        return paired

    async def beside(self, url: str, ending: str, cut: int = len(BIN)) -> str | None:
        """Its sibling with that ending, in any usual case. Raises if the store does not tell."""
        for spelled in (ending, ending.upper(), ending.title()):
            file = File(renamed(url, spelled, cut), None, self._storage)
            try:
                if await look_up(self._ctx, self._stats, file) is not None:
                    return file.url
            except StorageError as error:
                raise StorageError(
                    f"Could not tell whether {redact(url)} belongs to a Megatron pair. If each "
                    f"file has a signed link of its own, list both. {error}"
                ) from error.__cause__
        return None

    async def _files_of(self, name: str) -> list[str]:
        is_glob = is_pattern(name) and not name.endswith("/")
        if not is_pattern(name):
            if ending_of(name) in _ENDINGS:
                return [name]
            if (index := await self.beside(name, IDX, cut=0)) is not None:
                return [index]
            if is_local(name) and not await self._ctx.threads.run(os.path.exists, name):
                raise StorageError(f"There is no {name}, and no pair {name}.bin and {name}.idx.")
        entries = await find(self._ctx, self._stats, name, self._storage)
        urls = await self._ctx.threads.run(
            lambda: sorted((url for url, _ in entries.sorted()), key=_by_number)
        )
        if not urls:
            hint = " A glob has to match the ending too, as in '*.bin'." * (
                is_glob and not ending_of(name)
            )
            raise StorageError(f"No files match {redact(name)!r}.{hint}")
        if len(urls) == 1 and not is_pattern(name) and name_of(urls[0]) == name_of(name):
            return [name]
        chosen = await self._ctx.threads.run(_chosen, name, urls, is_glob)
        if held_out := await self._ctx.threads.run(_held_out, chosen):
            raise FormatError(
                f"{redact(name)} has {redact(held_out)} among other files, and by its name that is "
                "held out from training. Name the wanted ones, as with '*train*'. To read all, "
                "give a list with a glob for each kind."
            )
        return chosen


def _chosen(pattern: str, urls: list[str], is_glob: bool) -> list[str]:
    """Those of a folder's or a glob's files that may hold tokens."""
    known = [url for url in urls if ending_of(url) in _ENDINGS]
    for url in urls:
        packed = name_of(url)
        if _PACKED.fullmatch(packed) and renamed(url, "", len(ending_of(url))) not in known:
            raise FormatError(
                f"{redact(url)} is compressed, or is one part of a file. Decompress or join it "
                "first, or leave it out with a glob such as '*.bin'."
            )
    if chosen := [url for url in known if not _SAMPLE_MAPS.fullmatch(name_of(url))]:
        return chosen
    if is_glob and not known and len(set(map(ending_of, urls))) == 1:
        return urls
    raise FormatError(
        f"{redact(pattern)} has no .bin or .npy of tokens, only files such as {redact(urls[0])}. "
        "If yours have another ending, name it in a glob, as in '*.tokens'."
    )


def _held_out(urls: list[str]) -> str | None:
    """A file for evaluation, if not all are."""
    start = os.path.commonprefix(urls).rfind("/") + 1  # noqa: RUF071
    found = [url for url in urls if _HELD_OUT.search(url, start)]
    return found[0] if 0 < len(found) < len(urls) else None


def _by_number(url: str) -> list[str | int]:
    """So that shard 2 comes before shard 10, since a document may run on from one to the next."""
    return [int(part) if at % 2 else part for at, part in enumerate(_DIGITS.split(url))]


def _paired(found: list[tuple[str, list[str]]]) -> list[TokenUrl]:
    """An .idx whose .bin is not among them has its own URL in that one's place."""
    candidates: dict[tuple[str, int], TokenUrl] = {}
    times_named: Counter[str] = Counter()
    for name, urls in found:
        times_named[name] += 1
        for url in urls:
            ending = ending_of(url)
            key = unsigned(renamed(url, BIN) if ending in (BIN, IDX) else url), times_named[name]
            known = candidates.setdefault(key, TokenUrl(url, None, None if url == name else name))
            if ending == IDX:
                known.url = url if known.url == known.index else known.url
                known.index = url
            elif known.url == known.index:
                known.url = url
            elif unsigned(known.url) != unsigned(url):
                raise FormatError(
                    f"{redact(known.url)} and {redact(url)} would share one .idx. Rename one."
                )
    return list(candidates.values())
