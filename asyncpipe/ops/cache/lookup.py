"""Finds the entry in a cache's folder that matches the pipeline's present code and files."""

import glob
import os
from contextlib import suppress
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import locate
from asyncpipe.engine.log import logger, warn
from asyncpipe.errors import FormatError, StorageError, UsageError
from asyncpipe.ops.cache.base import CacheSettings, variant
from asyncpipe.ops.cache.credentials import Credentials
from asyncpipe.ops.cache.entry import CacheEntry, load_binding, open_entry, save_binding
from asyncpipe.ops.cache.file_versions import FileVersions
from asyncpipe.ops.cache.format_1 import format_1_path, gave_other_items
from asyncpipe.ops.cache.key import CacheKey, short_hash
from asyncpipe.storage.drafts import LockedDraft, sweep_beside

_NAMES_TO_LOG = 5


def entry_names(folder: str) -> list[str]:
    """The newest first."""
    try:
        with os.scandir(folder) as files:
            dated = [(f.stat().st_mtime_ns, f.name) for f in files if f.name.endswith(".items")]
    except OSError:
        return []
    return [name for _, name in sorted(dated, reverse=True)]


class EntryLookup:
    def __init__(self, cache: CacheSettings[Any], ctx: Context) -> None:
        self._cache = cache
        self._ctx = ctx
        self.key = CacheKey(cache, variant(cache, ctx))
        self.credentials = Credentials(self.key)
        self.versions = FileVersions(cache, ctx, self.key, self.credentials)
        self.lock_path = os.path.join(cache.folder, f"{self.key.prefix}.part")
        self._names = entry_names(cache.folder)
        self._format_1 = format_1_path(cache, ctx, self._names)

    async def find(self) -> CacheEntry | None:
        versions, opaque = self.versions, self.key.fingerprint.opaque
        self.require_versions()
        for name in self._names:
            if name.startswith(self.key.prefix) and opaque is None:
                entry = await self._open(os.path.join(self._cache.folder, name))
                if await self._fits(entry):
                    return entry
        if self._format_1 is not None and self._cache.version is not None:
            if (old := await self._adopt_format_1(self._format_1)) is not None:
                return old
        elif self._format_1 is not None and versions.unreachable():
            return self._warn_unchecked(await self._open(self._format_1), versions.why_unknown)
        if opaque is not None:
            raise self._needs_version(f"It can't fingerprint {opaque}")
        await versions.add_named_files()
        return None

    async def fallback_for(self, error: Exception) -> CacheEntry | None:
        """The entry of format 1, if it can't be made again because its source can't be read."""
        unreadable = isinstance(error, StorageError) or isinstance(error.__cause__, OSError)
        if self._format_1 is None or self._cache.version is not None or not unreadable:
            return None
        return self._warn_unchecked(await self._open(self._format_1), str(error))

    def require_versions(self) -> None:
        if self.versions.unversioned is not None and self._cache.version is None:
            raise self._needs_version(f"{self.versions.unversioned} has no ETag or date")

    async def finish(self, skipped: int) -> CacheEntry | None:
        """The entry for the pass that has just ended. None if its settings changed as it ran."""
        if (changed := await self._ctx.threads.run(self.key.fingerprint.settle)) is not None:
            warn(
                f"Stage '{self._cache.name}' does not keep this pass, since {changed} was changed "
                "while it ran. Move that stage below the cache, or give it a copy of its own."
            )
            return None
        await self._remove_abandoned_drafts()
        manifest = await self.versions.finish()
        files = await self._ctx.threads.run(lambda: short_hash(sorted((manifest or {}).items())))
        path = os.path.join(self._cache.folder, f"{self.key.prefix}-{files}.items")
        return CacheEntry(path, skipped, manifest)

    def is_stale(self, entry: CacheEntry) -> bool:
        """Whether a file of this name existed before the pass. If so, `find` rejected it."""
        return os.path.basename(entry.path) in self._names

    def log_superseded(self, entry: CacheEntry) -> None:
        folder, sizes = self._cache.folder, {}
        for name in self._names:
            path = os.path.join(folder, name)
            is_related = name.startswith(f"{self.key.family}-") or path == self._format_1
            if is_related and path != entry.path:
                with suppress(OSError):
                    sizes[name] = os.path.getsize(path)
        if sizes:
            logger.warning(
                "%s has superseded %s of %s bytes, made by other code or from other data: %s. "
                "Delete what no other pipeline uses.",
                entry.path,
                "1 entry" if len(sizes) == 1 else f"{len(sizes)} entries",
                f"{sum(sizes.values()):,}",
                ", ".join([*sizes][:_NAMES_TO_LOG]) + ", ..." * (len(sizes) > _NAMES_TO_LOG),
            )

    async def _remove_abandoned_drafts(self) -> None:
        """Killed passes leave drafts and lock files, under keys that may never be used again."""
        await self._ctx.threads.run(sweep_beside, self.lock_path)
        pattern = os.path.join(glob.escape(self._cache.folder), f"{self.key.family}-*.part")
        for path in await self._ctx.threads.run(glob.glob, pattern):
            if path != self.lock_path:
                with suppress(OSError):  # Taking a lock and releasing it deletes its file.
                    await (lock := LockedDraft(self._ctx.threads, path)).try_to_enter()
                    await lock.__aexit__()

    async def _fits(self, entry: CacheEntry) -> bool:
        if entry.needs and not await self._ctx.threads.run(self.credentials.covers, entry.needs):
            return False
        if not self._cache.check_files:
            return True
        if entry.manifest is None:
            return False
        fits = await self.versions.compare(entry.manifest)
        if fits is None:
            self._warn_unchecked(entry, self.versions.why_unknown)
        return fits is not False

    async def _adopt_format_1(self, path: str) -> CacheEntry | None:
        """Trusts a matching `version=` once, and then ties the entry to today's code and files."""
        entry = await self._open(path)
        if (binding := await self._ctx.threads.run(load_binding, path)) is not None:
            entry = entry._replace(manifest=binding[1])
            return entry if binding[0] == self.key.hash and await self._fits(entry) else None
        if self.versions.unreachable():
            return self._warn_unchecked(entry, self.versions.why_unknown)
        if await gave_other_items(self._cache, self._ctx):
            # A state that the same release saved has counted those items.
            return entry if self._ctx.in_format_2_epoch else None
        await self.versions.add_named_files()
        entry = entry._replace(manifest=await self.versions.finish())
        await self._ctx.threads.run(save_binding, entry, self.key.hash)
        return entry

    async def _open(self, path: str) -> CacheEntry:
        try:
            return await self._ctx.threads.run(open_entry, path)
        except FormatError as error:
            raise locate(error, self._cache.name) from error.__cause__

    def _warn_unchecked(self, entry: CacheEntry, reason: str) -> CacheEntry:
        warn(
            f"The cache {entry.path} is used although it may be out of date, since its source "
            f"can't be reached. {reason.rstrip('.')}."
        )
        return entry

    def _needs_version(self, reason: str) -> Exception:
        error = UsageError(
            f"{reason}, so a change to that would go unnoticed. Give cache() a version=, and "
            "change it whenever that changes."
        )
        return locate(error, self._cache.name)
