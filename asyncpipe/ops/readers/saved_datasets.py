"""Refuses the files that lie beside the shards of a Hugging Face dataset, and incomplete saves.

`save_to_disk` numbers its shards in the order that its `state.json` lists them, and puts their
count in each name. So names are enough, and no store is asked for a file that the user left out.
"""

import os
import re
from asyncio import Lock
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.errors import UsageError
from asyncpipe.ops.readers.download import Download
from asyncpipe.ops.sources.files import Files, FileSource
from asyncpipe.ops.sources.sequence import SequenceSource
from asyncpipe.storage.file import File, as_file
from asyncpipe.storage.urls import name_of, redact

_SHARD = re.compile(r"data-\d{5,}-of-(\d{5,})\.arrow")
_CACHE = re.compile(r"cache-[0-9a-f]{16,}(?:_\d+_of_\d+)?\.arrow")
_SHARDS = "data-*.arrow"
_BOTH = (
    "To read both on purpose, give each a read_arrow() of its own, and join them by ap.concat()."
)


class SavedDatasets:
    """Sees the files of one reader. Where it can, it sees them all before the first is read."""

    def __init__(self, reader: Stage[Any]) -> None:
        self._reader = reader
        self._first: dict[str, str] = {}  # The first name that was seen in each folder.
        self._has_seen_all = False
        self._lock = Lock()

    @staticmethod
    def of(ctx: Context, reader: Stage[Any]) -> "SavedDatasets":
        return ctx.once(("saved datasets", reader.name), lambda: SavedDatasets(reader))

    async def check(self, ctx: Context, file: File) -> None:
        async with self._lock:
            if not self._has_seen_all:
                await ctx.threads.run(self.check_blocking, ctx, file)
        self._add(file.url)

    def check_blocking(self, ctx: Context, file: File) -> None:
        for urls, patterns in () if self._has_seen_all else self._sources(ctx):
            shards: dict[str, set[str]] = {}
            for url in urls:
                folder, name = self._add(url)
                if _SHARD.fullmatch(name):
                    shards.setdefault(folder, set()).add(name)
            globs = [_path(each).replace("**/", "*") for each in patterns if "*" in each]
            for folder, names in shards.items():
                _require_all(folder, names, globs)
        self._has_seen_all = True
        self._add(file.url)

    def _sources(self, ctx: Context) -> Iterator[tuple[Iterable[str], tuple[str, ...]]]:
        """The URLs and patterns of each source whose files all reach the reader on some rank."""
        left = list(self._reader.inputs)
        while left:
            stage = left.pop()
            if isinstance(stage, FileSource) and (listing := ctx.memo.listings.get(stage.name)):
                patterns = stage.patterns if isinstance(stage, Files) else ()
                yield (file.url for file in listing), patterns
            elif isinstance(stage, SequenceSource) and isinstance(stage.items, (list, tuple)):
                paths = (each for each in stage.items if isinstance(each, (str, os.PathLike, File)))
                yield (as_file(each, None).url for each in paths), ()
            elif _passes_all(stage):
                left += stage.inputs

    def _add(self, url: str) -> tuple[str, str]:
        folder, name = redact(url).rpartition("/")[0], name_of(url)
        if name == "dataset_dict.json":
            raise UsageError(
                f"{folder} holds a DatasetDict, which has a folder for each split. Name the shards "
                f"of one, as in ap.files({f'{folder}/train/{_SHARDS}'!r})."
            )
        if name in ("state.json", "dataset_info.json"):
            raise UsageError(
                f"{folder}/{name} describes a Hugging Face dataset, and has no rows. Name only its "
                f"Arrow files. For what save_to_disk wrote: ap.files({f'{folder}/{_SHARDS}'!r})."
            )
        if (first := self._first.setdefault(folder, name)) != name:
            _require_alike(folder, first, name)
        return folder, name


def _path(url: str) -> str:
    """A listing may spell the scheme and the root otherwise than its glob does."""
    return redact(url).rpartition("://")[2].lstrip("/")


def _passes_all(stage: Stage[Any]) -> bool:
    flow = stage.traits.flow
    is_same = flow is Flow.ONE_TO_ONE and (stage.traits.keeps_values or isinstance(stage, Download))
    return is_same or flow in (Flow.REORDER, Flow.SHARD, Flow.MERGE)


def _require_alike(folder: str, *names: str) -> None:
    counts = [found and found[1] for found in map(_SHARD.fullmatch, names)]
    if all(counts) and counts[0] != counts[1]:
        raise UsageError(
            f"{folder} has {names[0]} and {names[1]}, which are of two saves, since save_to_disk "
            "leaves older shards in place. Its state.json lists the current ones. Delete the "
            "others, or put the count in the glob, as in 'data-*-of-00008.arrow'."
        )
    if any(counts) and not all(counts):
        raise UsageError(
            f"{folder}/{names[counts.index(None)]} is not one of the shards that save_to_disk "
            "wrote there. A later map(), filter() or shuffle() leaves such files, and they would "
            f"add rows. Name only the shards: ap.files({f'{folder}/{_SHARDS}'!r}). {_BOTH}"
        )
    extras = [name for name in names if _CACHE.fullmatch(name)]
    extras += ["indices.arrow"] if set(names) == {"indices.arrow", "dataset.arrow"} else []
    if len(extras) == 1:
        raise UsageError(
            f"{folder}/{extras[0]} was left by a Hugging Face dataset's map(), filter() or "
            f"shuffle(), and would add rows to the dataset's own. Leave it out of the glob. {_BOTH}"
        )


def _require_all(folder: str, names: set[str], globs: list[str]) -> None:
    """A shard that a glob would match, and that is not there, has been lost."""
    count = next(iter(names)).removesuffix(".arrow").rpartition("-")[2]
    for number in range(min(int(count), len(names) + 1)):
        name = f"data-{number:05}-of-{count}.arrow"
        if name not in names and any(
            fnmatchcase(_path(f"{folder}/{name}"), each) for each in globs
        ):
            raise UsageError(
                f"{folder} lacks {name}, so its save or its copy did not finish. To read only "
                "the shards that are there, give ap.files() a list of their names."
            )
