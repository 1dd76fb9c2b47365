"""Which entry of a cache's folder fits its pipeline, as the code and the files are now."""

import glob
import logging
import os
import re
import warnings
from contextlib import suppress
from typing import Any, Self

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import locate
from asyncpipe.errors import FormatError, StorageError, UsageError
from asyncpipe.ops.cache.entry import Entry, bind, binding_of, open_entry
from asyncpipe.ops.cache.file_versions import Survey
from asyncpipe.ops.cache.format_1 import format_1_name, gave_other_items
from asyncpipe.ops.cache.keeping import CacheSettings, variant
from asyncpipe.ops.cache.key import Recipe, short_hash
from asyncpipe.ops.order.shard import share_made
from asyncpipe.storage.shared_files import Turn, sweep_beside

_FORMAT_1_NAME = re.compile(r"[0-9a-f]{24}\.items")
_NAMES_TO_LOG = 5

logger = logging.getLogger("asyncpipe")


def entry_names(folder: str) -> list[str]:
    """The newest first."""
    try:
        with os.scandir(folder) as files:
            dated = [(f.stat().st_mtime_ns, f.name) for f in files if f.name.endswith(".items")]
    except OSError:
        return []
    return [name for _, name in sorted(dated, reverse=True)]


class Lookup:
    def __init__(self, cache: CacheSettings[Any], ctx: Context) -> None:
        self._cache = cache
        self._ctx = ctx
        self.recipe = Recipe(cache, variant(cache, ctx), cache.anchor)
        self.survey = Survey(cache, ctx, self.recipe, cache.check_files)
        self.lock_path = os.path.join(cache.folder, f"{self.recipe.prefix}.part")
        self._names = entry_names(cache.folder)
        self._old = self._format_1_path()

    @classmethod
    async def begin(cls, cache: CacheSettings[Any], ctx: Context) -> Self:
        lookup = await ctx.threads.run(cls, cache, ctx)
        await lookup.survey.of_sources()
        return lookup

    async def find(self) -> Entry | None:
        survey, opaque = self.survey, self.recipe.fingerprint.opaque
        self.require_versions()
        for name in self._names:
            if name.startswith(self.recipe.prefix) and opaque is None:
                entry = await self._open(os.path.join(self._cache.folder, name))
                if await self._fits(entry):
                    return entry
        if self._old is not None and self._cache.version is not None:
            if (old := await self._bound(self._old)) is not None:
                return old
        elif self._old is not None and survey.is_cut_off():
            return self._unchecked(await self._open(self._old), survey.trouble)
        if opaque is not None:
            raise self._needs_version(f"It can't fingerprint {opaque}")
        await survey.of_named_files()
        return None

    async def instead_of(self, error: Exception) -> Entry | None:
        """The entry of format 1, if it can't be made again because its source can't be read."""
        unreadable = isinstance(error, StorageError) or isinstance(error.__cause__, OSError)
        if self._old is None or self._cache.version is not None or not unreadable:
            return None
        return self._unchecked(await self._open(self._old), str(error))

    def require_versions(self) -> None:
        if self.survey.unversioned is not None and self._cache.version is None:
            raise self._needs_version(f"{self.survey.unversioned} has no ETag or date")

    async def finish(self, skipped: int) -> Entry | None:
        """What the pass that has just ended is kept as. None if it is no single recipe's work."""
        if (changed := await self._ctx.threads.run(self.recipe.fingerprint.settle)) is not None:
            warnings.warn(
                f"Stage '{self._cache.name}' does not keep this pass, since {changed} was changed "
                "while it ran. Move that stage below the cache, or give it a copy of its own.",
                RuntimeWarning,
                stacklevel=1,
            )
            return None
        await self._remove_abandoned_drafts()
        manifest = await self.survey.finish()
        files = await self._ctx.threads.run(lambda: short_hash(sorted((manifest or {}).items())))
        path = os.path.join(self._cache.folder, f"{self.recipe.prefix}-{files}.items")
        return Entry(path, skipped, manifest)

    def has_refused(self, entry: Entry) -> bool:
        """Whether a file of its name was there from the start, and so did not fit."""
        return os.path.basename(entry.path) in self._names

    def log_superseded(self, entry: Entry) -> None:
        folder, sizes = self._cache.folder, {}
        for name in self._names:
            path = os.path.join(folder, name)
            if path != entry.path and (
                name.startswith(f"{self.recipe.family}-") or path == self._old
            ):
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
        """Those of killed passes, and their lock files, whose key may never come again."""
        await self._ctx.threads.run(sweep_beside, self.lock_path)
        pattern = os.path.join(glob.escape(self._cache.folder), f"{self.recipe.family}-*.part")
        for path in await self._ctx.threads.run(glob.glob, pattern):
            if path != self.lock_path:
                with suppress(OSError):
                    await (turn := Turn(self._ctx.threads, path)).try_to_enter()
                    await turn.__aexit__()

    async def _fits(self, entry: Entry) -> bool:
        if not self._cache.check_files:
            return True
        if entry.manifest is None:
            return False
        fits = await self.survey.compare(entry.manifest)
        if fits is None:
            self._unchecked(entry, self.survey.trouble)
        return fits is not False

    async def _bound(self, path: str) -> Entry | None:
        """Its `version=` vouches for it once. After that it goes stale like any other."""
        entry = await self._open(path)
        if (binding := await self._ctx.threads.run(binding_of, path)) is not None:
            entry = entry._replace(manifest=binding[1])
            return entry if binding[0] == self.recipe.key and await self._fits(entry) else None
        if self.survey.is_cut_off():
            return self._unchecked(entry, self.survey.trouble)
        if await gave_other_items(self._cache, self._ctx):
            return entry if self._ctx.format < 3 else None  # An older state's epoch counts on them.
        await self.survey.of_named_files()
        entry = entry._replace(manifest=await self.survey.finish())
        await self._ctx.threads.run(bind, entry, self.recipe.key)
        return entry

    def _format_1_path(self) -> str | None:
        cache, ctx = self._cache, self._ctx
        if not any(map(_FORMAT_1_NAME.fullmatch, self._names)):
            return None
        try:
            name = format_1_name(cache, cache.version, ctx.key[0], share_made(cache, ctx))
        except Exception:  # Then this pipeline never had one.
            return None
        return os.path.join(cache.folder, name) if name in self._names else None

    async def _open(self, path: str) -> Entry:
        try:
            return await self._ctx.threads.run(open_entry, path)
        except FormatError as error:
            raise locate(error, self._cache.name, None, None) from error.__cause__

    def _unchecked(self, entry: Entry, reason: str) -> Entry:
        warnings.warn(
            f"The cache {entry.path} is used although it may be out of date, since its source "
            f"can't be reached. {reason.rstrip('.')}.",
            RuntimeWarning,
            stacklevel=1,
        )
        return entry

    def _needs_version(self, reason: str) -> Exception:
        error = UsageError(
            f"{reason}, so a change to that would go unnoticed. Give cache() a version=, and "
            "change it whenever that changes."
        )
        return locate(error, self._cache.name, None, None)
