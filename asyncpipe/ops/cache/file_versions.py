"""The versions that a cache's files have now, to compare with those that an entry recorded.

A manifest's keys are `list <hash>` for a source's listing, `path <path>` for a local file, and
`url <storage> <URL>` for any other. A URL that may hold a secret is stored as a hash.
"""

import asyncio
import glob
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain, product
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.errors import StorageError
from asyncpipe.ops.cache.base import CacheSettings
from asyncpipe.ops.cache.credentials import Credentials
from asyncpipe.ops.cache.entry import Manifest
from asyncpipe.ops.cache.fingerprinting.parts import WalkNotes
from asyncpipe.ops.cache.key import CacheKey, in_written_order, short_hash, storage_key
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.storage.file import DEFAULT_STORAGE, File
from asyncpipe.storage.listing import Listing
from asyncpipe.storage.secrets import address
from asyncpipe.storage.urls import is_local, redact
from asyncpipe.storage.versions import ListedVersions, listed_versions, look_up, with_few_retries

CONCURRENT_LOOKUPS = 64
_MISSING = "missing"

_LIKE_A_FILE = re.compile(r"/|\.\w{1,12}$")
_GLOB = re.compile(r"(.*?[^/.*?[])/[^/]*\*.*")  # With the folder that it starts in.
_ENDING = re.compile(r"([_-][\w-]*)?(\.[A-Za-z]\w{0,11})+")
_TREE = "/**/*|"
_NO_DATA = (".py", ".pyc", ".items", ".items.key", ".part")
_LISTS_FOLDER = {"listdir", "scandir", "iterdir", "walk"}
_TESTS_EXISTENCE = {"exists", "isfile", "is_file"}
_MAX_PATH = 1024
_MAX_FOLDERS = 4


class FileVersions:
    def __init__(
        self, cache: CacheSettings[Any], ctx: Context, key: CacheKey, credentials: Credentials
    ) -> None:
        self.enabled = cache.check_files
        self.found: Manifest = {}  # What a new entry would depend on.
        self.why_unknown = "Its files are gone"  # For the warning, if a version is None.
        self.unversioned: str | None = None  # The URL of an object that has no ETag or date.
        self._ctx = ctx
        self._key = key
        self._credentials = credentials
        self._stats = ctx.stats[cache.name]
        self._own_stages = {id(stage) for stage in in_written_order(cache)}  # Not a `join`'s table.
        self._looked_up: Manifest = {}  # Also the files that only an old entry depends on.
        self._named: Manifest = {}  # The files that strings in the user's code refer to.
        self._listings: list[Listing] = []

    def unreachable(self) -> bool:
        """Whether a source can't be listed, or none of the files can be reached."""
        lists = [version for key, version in self.found.items() if key.startswith("list ")]
        files = {version for key, version in self.found.items() if not key.startswith("list ")}
        return None in lists or (bool(files) and files <= {None, _MISSING})

    async def add_sources(self) -> None:
        if self.enabled:
            for source in list(self._key.sources.values()):
                await self._add_source(source)
            await self.add(list(self._key.files.values()))

    async def add(self, files: Iterable[File]) -> None:
        keyed = await self._ctx.threads.run(lambda: {self._key_of(file): file for file in files})
        await self._look_up(keyed)
        self.found |= {key: self._looked_up[key] for key in keyed}

    async def add_named_files(self) -> None:
        """Adds the local files whose paths are in the user's code, which may read them."""
        if self.enabled:
            notes, listed = self._key.fingerprint.notes, chain(*self._listings)
            found = await self._ctx.threads.run(_named_files, notes, (file.url for file in listed))
            self._named = {f"path {name}": version for name, version in found.items()}

    async def finish(self) -> Manifest | None:
        """The manifest for the entry that has just been made."""

        def unchanged() -> Manifest:
            """A named file that has changed is taken for an output of the pass, such as a log."""
            named = self._named.items()
            return {key: was for key, was in named if _local_version(key[5:]) == was}

        if not self.enabled:
            return None
        if None in self.found.values():  # The store may have come back in time for the pass.
            self._looked_up = {key: was for key, was in self._looked_up.items() if was is not None}
            for source in list(self._key.sources.values()):
                if self.found.get(_list_key(source)) is None:
                    await self._add_source(source)
            unknown = [key for key, was in self.found.items() if was is None]
            await self._look_up_keys(unknown)
            self.found |= {key: self._looked_up.get(key) for key in unknown}
        return await self._ctx.threads.run(unchanged) | self.found

    async def compare(self, saved: Manifest) -> bool | None:
        """Whether the files are as they were. None if that can't be told."""
        if any(now not in (None, _MISSING, saved.get(key)) for key, now in self.found.items()):
            return False
        await self._look_up_keys(saved.keys() - self._looked_up.keys())
        now = {key: self._looked_up.get(key) for key in saved}
        differing = {now[key] for key, was in saved.items() if now[key] != was}
        all_gone = set(now.values()) <= {None, _MISSING}
        if not differing:
            return True
        return None if differing == {None} or all_gone else False

    async def _add_source(self, source: FileSource[Any]) -> None:
        ctx, storage, key = self._ctx, with_few_retries(source.storage), _list_key(source)
        listings = ctx.memo.listings if id(source) in self._own_stages else {}
        try:
            if source.name not in listings:
                listings[source.name] = await source.list_with(ctx, storage)
                listings[source.name].storage = source.storage
            listing = listings[source.name]
            stamps = await listed_versions(ctx, self._stats, source.patterns, storage, listing)
        except StorageError as error:
            self.found[key], self.why_unknown = None, error.args[0]
            return
        self._listings.append(listing)
        version, others = await ctx.threads.run(_listing_version, listing, stamps)
        self.found[key] = self._looked_up[key] = version
        await self.add(others)

    async def _look_up_keys(self, keys: Iterable[str]) -> None:
        await self._look_up(await self._ctx.threads.run(self._files_for, keys))

    def _key_of(self, file: File) -> str:
        if is_local(file.url):
            return f"path {file.url}"
        shown = file.url if redact(file.url) == file.url else _url_hash(file.url)
        return f"url {self._credentials.name_of(file.storage) or storage_key(file.storage)} {shown}"

    def _files_for(self, keys: Iterable[str]) -> dict[str, File]:
        """The files that a manifest's keys name, as far as today's pipeline can reach them."""
        files = {}
        storages = {storage_key(DEFAULT_STORAGE): [DEFAULT_STORAGE]} | self._key.storages
        for key in keys:
            kind, _, name = key.partition(" ")
            if kind == "path":
                files[key] = File(name)
            elif kind == "url":
                storage, _, name = name.partition(" ")
                url = name if "://" in name else self._urls_by_hash.get(name)
                if url is not None and storage in storages:
                    files[key] = File(url, None, storages[storage][-1])
                elif key not in self._looked_up:
                    self.why_unknown = (
                        "It was read through links or credentials that are not at hand"
                    )
        return files

    @cached_property
    def _urls_by_hash(self) -> dict[str, str]:
        strings = self._key.fingerprint.notes.strings()
        return {_url_hash(text): text for text in strings if "://" in text and len(text) < 8192}

    async def _look_up(self, files: dict[str, File]) -> None:
        def local() -> Manifest:
            return {key: _local_version(f.url) for key, f in files.items() if key[0] == "p"}

        async def remote() -> None:
            for key, file in left:
                self._looked_up[key] = await self._remote_version(file)

        self._looked_up.update(await self._ctx.threads.run(local))
        left = ((key, file) for key, file in files.items() if key not in self._looked_up)
        await asyncio.gather(*(remote() for _ in range(min(CONCURRENT_LOOKUPS, len(files)))))

    async def _remote_version(self, file: File) -> str | None:
        try:
            info = await look_up(self._ctx, self._stats, file)
        except StorageError as error:
            self.why_unknown = error.args[0]
            return None
        if info is None:
            return _MISSING
        if not info.has_version:
            self.unversioned = self.unversioned or redact(file.url)
        return short_hash(info.version)


def _listing_version(listing: Listing, stamps: ListedVersions) -> tuple[str | None, list[File]]:
    """The version of a listing and of its files, and the files that it gives no version for."""
    hasher, others, missing = hashlib.sha256(listing.summary.encode()), [], 0
    for file in listing:
        version = _local_version(file.url) if is_local(file.url) else stamps.get(file.url)
        hasher.update(f"{version} ".encode())
        missing += version == _MISSING
        if version is None:
            others.append(file)
    return None if missing == len(listing) else hasher.hexdigest(), others


def _list_key(source: FileSource[Any]) -> str:
    addresses = [address(pattern, source.storage) for pattern in source.patterns]
    return f"list {short_hash((source.signature, addresses))}"


def _url_hash(url: str) -> str:
    return short_hash(address(url, DEFAULT_STORAGE), 12)


def _named_files(notes: WalkNotes, listed: Iterable[str]) -> dict[str, str]:
    """The version of each local file that the strings in the fingerprinted code may refer to.

    A string may be a path, a glob, a folder, or a name inside such a folder. An ending such as
    ".json" refers to those files in a folder, and to any that lie beside another known file.
    """
    texts = set(filter(_may_be_path, notes.strings()))
    names = set(filter(_LIKE_A_FILE.search, texts))
    # Without the strings in long lists, which are data.
    constants = {text for text in notes.strings(few=True) if text in texts and text.strip("/.")}
    folders = sorted(text for text in constants if os.path.isdir(os.path.expanduser(text)))
    names |= _inside(folders[:_MAX_FOLDERS], names)
    versions = _existing(names, _file_version)
    if endings := sorted(filter(_ENDING.fullmatch, constants)):
        stems = {os.path.splitext(path)[0] for path in chain(versions, filter(is_local, listed))}
        versions |= _existing(map("".join, product(stems, endings)), _file_version)
    # Only constants are expanded as globs, since a row of text may contain anything.
    globs = {name for name in constants if "*" in name and _LIKE_A_FILE.search(name)}
    globs |= _inside(folders, {f"**/{name}" for name in globs} if "rglob" in notes.names else globs)
    if endings or notes.names & _LISTS_FOLDER or "*" in constants:
        globs |= _inside(folders, {f"{_TREE[1:]}{'|'.join(endings)}"})
    versions |= _existing(globs, _local_version)
    if notes.names & _TESTS_EXISTENCE:
        tested = set(filter(_LIKE_A_FILE.search, constants))
        versions = dict.fromkeys(tested | _inside(folders, tested), _MISSING) | versions
    return versions


def _inside(folders: list[str], names: set[str]) -> set[str]:
    return {f"{folder.rstrip('/')}/{name.lstrip('/')}" for folder, name in product(folders, names)}


def _existing(paths: Iterable[str], version_of: Callable[[str], str]) -> dict[str, str]:
    versions = ((path, version_of(path)) for path in paths)
    return {path: version for path, version in versions if version != _MISSING}


def _local_version(path: str) -> str:
    """Of a file, of a glob, or of a folder's files with some endings: `folder/**/*|.jpg|.txt`."""
    if (version := _file_version(path)) != _MISSING or "*" not in path:
        return version
    path = os.path.expanduser(path)
    folder, is_tree, endings = path.partition(_TREE)
    if is_tree:
        wanted = tuple(endings.split("|"))
        names = [
            os.path.join(top, name)
            for top, _, files in os.walk(folder)
            for name in files
            if name.endswith(wanted) and not name.endswith(_NO_DATA)
        ]
    elif (start := _GLOB.fullmatch(path)) is not None and os.path.isdir(start[1]):
        names = glob.glob(path, recursive=True)
    else:
        return _MISSING
    found = [(name, _file_version(name)) for name in sorted(names)]
    return hashlib.sha256(ascii(found).encode()).hexdigest() if found else _MISSING


def _file_version(path: str) -> str:
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return _MISSING
    return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else _MISSING


def _may_be_path(text: str) -> bool:
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or not is_local(text):
        return False
    # The fingerprint covers Python code already, and the kernel's files have no useful dates.
    return not text.endswith(".py") and not text.startswith(("/proc", "/sys/"))
