"""Refuses the files that lie beside the shards of a Hugging Face dataset, and incomplete saves.

`save_to_disk` numbers its shards, and puts their count in each name. It closes the open shard when
it is interrupted, so only `state.json`, which it writes afterwards, shows that it has finished.
"""

import json
import os
import re
from asyncio import Lock
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from asyncpipe.engine.ahead import for_each
from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.errors import StorageError, UsageError
from asyncpipe.ops.readers.download import Download
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.sources.files import Files, FileSource
from asyncpipe.ops.sources.sequence import SequenceSource
from asyncpipe.storage.client import Stream
from asyncpipe.storage.faults import is_transient
from asyncpipe.storage.file import File, as_file
from asyncpipe.storage.urls import expand_braces, is_pattern, name_of, redact

_SHARD = re.compile(r"data-\d{5,}-of-(\d{5,})\.arrow")
_CACHE = re.compile(r"cache-[0-9a-f]{16,}(?:_\d+_of_\d+)?\.arrow")
_SHARDS = "data-*.arrow"
_DESCRIPTIONS = "state.json", "dataset_info.json"
_STATES_AT_ONCE = 16
_MOST_SHARDS = 100_000  # That are looked for in a folder, whatever count a name claims.
BY_NAME = "To read the shards as they are, give ap.files() a list of their names."
_BOTH = (
    "To read both on purpose, give each a read_arrow() of its own, and join them by ap.concat()."
)


class SavedDatasets:
    """Sees the files of one reader. Where it can, it sees them all before the first is read."""

    def __init__(self, reader: Interleave[Any]) -> None:
        self._reader = reader
        self._first: dict[str, str] = {}  # The first name that was seen in each folder.
        self._unseen = list(_sources_of(reader))
        self._lock = Lock()

    @staticmethod
    def of(ctx: Context, reader: Interleave[Any]) -> "SavedDatasets":
        return ctx.once(("saved datasets", reader.name), lambda: SavedDatasets(reader))

    async def check(self, ctx: Context, file: File) -> None:
        """A source that has not been listed yet, as in a `concat`, is checked once it has been."""
        await self._check_listed(ctx)
        self.add(file)

    async def check_all(self, ctx: Context) -> None:
        for stage in self._unseen:
            if isinstance(stage, FileSource):
                await stage.listing(ctx)
        await self._check_listed(ctx)

    async def _check_listed(self, ctx: Context) -> None:
        async with self._lock:
            for stage in list(self._unseen):
                if (files := _files_of(ctx, stage)) is not None:
                    patterns = stage.patterns if isinstance(stage, Files) else ()
                    saves = await ctx.threads.run(self._check_names, files, patterns)
                    await for_each(ctx, saves, partial(self._check_state, ctx), _STATES_AT_ONCE)
                    self._unseen = [each for each in self._unseen if each is not stage]

    def _check_names(self, files: Iterable[File], patterns: Iterable[str]) -> list[list[File]]:
        """Returns the shards of each folder that a glob was matched against."""
        folders, saves = shards_by_folder(map(self.add, files)), []
        globs = list(globs_of(patterns)) if folders else []
        for folder, shards in folders.items():
            is_wanted = partial(matches, globs, folder)
            require_all(shards, is_wanted)
            if found := [each for each in shards if is_wanted(name_of(each.url))]:
                saves.append(found)
        return saves

    async def _check_state(self, ctx: Context, shards: list[File]) -> None:
        file = as_file(state_beside(shards[0]), self._reader.storage)
        try:
            state = await Stream(ctx, ctx.stats[self._reader.name], file).read_all()
        except StorageError as error:
            if is_transient(error.__cause__):
                raise
            state = None
        require_finished(shards, state)

    def add(self, file: File) -> File:
        folder, name = folder_of(file), name_of(file.url)
        if name == "dataset_dict.json":
            raise UsageError(
                f"{folder} holds a DatasetDict, which has a folder for each split. Name the shards "
                f"of one, as in ap.files({f'{folder}/train/{_SHARDS}'!r})."
            )
        if name in _DESCRIPTIONS:
            raise UsageError(
                f"{folder}/{name} describes a Hugging Face dataset, and has no rows. Name only its "
                f"Arrow files. For what save_to_disk wrote: ap.files({f'{folder}/{_SHARDS}'!r})."
            )
        if (first := self._first.setdefault(folder, name)) != name:
            _require_alike(folder, first, name)
        return file


def _sources_of(reader: Stage[Any]) -> Iterator[Stage[Any]]:
    """Those whose files all reach the reader on some rank."""
    left = list(reader.inputs)
    while left:
        stage = left.pop()
        if isinstance(stage, FileSource) or (
            isinstance(stage, SequenceSource) and isinstance(stage.items, (list, tuple))
        ):
            yield stage
        elif _passes_all(stage):
            left += stage.inputs


def _files_of(ctx: Context, source: Stage[Any]) -> Iterable[File] | None:
    if isinstance(source, SequenceSource):
        paths = (each for each in source.items if isinstance(each, (str, os.PathLike, File)))
        return (as_file(each, None) for each in paths)
    listing: Iterable[File] | None = ctx.memo.listings.get(source.name)
    return listing


def folder_of(file: File) -> str:
    return redact(file.url).rpartition("/")[0]


def shards_by_folder(files: Iterable[File]) -> dict[str, list[File]]:
    folders: dict[str, list[File]] = {}
    for file in files:
        if _SHARD.fullmatch(name_of(file.url)):
            folders.setdefault(folder_of(file), []).append(file)
    return folders


def without_extras(files: list[File]) -> list[File]:
    """Leaves out what describes a saved dataset, and the cache files beside its shards."""
    folders = shards_by_folder(files)

    def is_extra(file: File) -> bool:
        name = name_of(file.url)
        if name == "dataset_dict.json":
            return any(each.startswith(f"{folder_of(file)}/") for each in folders)
        return (name in _DESCRIPTIONS or bool(_CACHE.fullmatch(name))) and folder_of(
            file
        ) in folders

    return [file for file in files if not is_extra(file)]


def state_beside(shard: File) -> File:
    before, _, after = shard.url.rpartition(name_of(shard.url))
    return File(f"{before}state.json{after}", None, shard.storage)


def globs_of(patterns: Iterable[str]) -> Iterator[str]:
    """A folder is a glob too. A name, or a range of names, is not."""
    for url in (url for pattern in patterns for url in expand_braces(pattern)):
        if is_pattern(url) and not url.endswith("/"):
            yield _path(url).replace("**/", "*")
        elif not name_of(url).endswith(".arrow"):
            yield f"{_path(url).rstrip('/')}/*"


def matches(globs: list[str], folder: str, name: str) -> bool:
    path = _path(f"{folder}/{name}")
    return any(fnmatchcase(path, each) for each in globs)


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


def require_all(shards: list[File], is_wanted: Callable[[str], bool]) -> None:
    """A shard that a glob would match, and that is not there, has been lost."""
    names = {name_of(each.url) for each in shards}
    count = min(names).removesuffix(".arrow").rpartition("-")[2]
    for number in range(int(count))[:_MOST_SHARDS]:
        name = f"data-{number:05}-of-{count}.arrow"
        if name not in names and is_wanted(name):
            raise UsageError(
                f"{folder_of(shards[0])} lacks {name}, so its save or its copy did not finish. "
                f"{BY_NAME}"
            )


def require_finished(shards: list[File], state: bytes | None) -> None:
    """`state` is the folder's `state.json`, if that could be read."""
    folder = folder_of(shards[0])
    if state is None:
        raise UsageError(
            f"{folder} has no state.json that can be read. save_to_disk writes that last, so the "
            "save may have been interrupted, and then a shard lacks rows although it looks whole. "
            f"Save it again, or copy its state.json too. {BY_NAME}"
        )
    try:
        listed = {each["filename"] for each in json.loads(state)["_data_files"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(
            f"{folder}/state.json is damaged, or is not what save_to_disk writes, so it can't show "
            f"that the save has finished. {BY_NAME}"
        ) from None
    if others := {name_of(each.url) for each in shards} - listed:
        raise UsageError(
            f"{folder}/{min(others)} is not in the state.json beside it, so it is left from an "
            f"older save or from one that was interrupted. {BY_NAME}"
        )
