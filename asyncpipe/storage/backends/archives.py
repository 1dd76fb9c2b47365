"""The archives of chains such as `zip://a.jpg::images.zip`, kept open from member to member.

fsspec would read an archive's index again for each. Every call here blocks.
"""

import errno
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.caching import BlockCache
from fsspec.implementations.cached import CachingFileSystem
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import infer_compression

from asyncpipe.storage.backends.filesystem import look_up
from asyncpipe.storage.faults import PermanentError

_MAX_OPEN = 64
_MAX_BYTES = 256 << 20
_MEMBER_BYTES = 1500  # What a member costs in the index.
_BLOCK_BYTES, _HELD_BYTES = 1 << 20, 8 << 20  # The read cache of a remote archive.


class Archive:
    """Its members share one file, so each use of `fs` or of a member holds `lock`."""

    def __init__(
        self, scheme: str, links: str, options: Mapping[str, Any], immutable: bool
    ) -> None:
        """`links` is the rest of the chain. Without it, the options name the archive as `fo`."""
        self.lock = threading.RLock()
        self.nbytes = 0
        self._immutable = immutable
        self._files = ExitStack()
        weakref.finalize(self, self._files.close).atexit = False  # Once no member is being read.
        self._outermost: Any = None
        self._version: object = None
        self._first_member: str | None = None
        self._folders: dict[str, list[Any]] | None = None

        settings = dict(options)
        protocols = {"file", *re.findall(r"::(\w+)", links)} & settings.keys()
        below = {protocol: settings.pop(protocol) for protocol in protocols}
        settings |= settings.pop(scheme, {})
        file = links.removeprefix("::") or settings["fo"]
        if isinstance(file, (str, os.PathLike)):
            below |= settings.pop("target_options", None) or {}
            protocol = settings.pop("target_protocol", None)
            file = self._open_file(fsspec.open(file, protocol=protocol, **below))
        self.fs = fs = fsspec.filesystem(scheme, **settings | {"fo": file})
        fs._get_dirs()
        self.nbytes += len(fs.dir_cache) * _MEMBER_BYTES
        self._is_compressed = hasattr(fs, "tar") and fs.fo is not file
        if self._is_compressed:  # Its inflated copy may be large, so few are kept open.
            self.nbytes = max(self.nbytes, _MAX_BYTES // 4)
        if hasattr(fs, "tar"):  # tarfile's own `getmember` does a linear search.
            fs.tar.getmember = {member.name: member for member in fs.tar}.__getitem__

    def open(self, path: str) -> Any:
        self._first_member = self._first_member or path
        if self._is_compressed and path != self._first_member:
            self._inflate()
        return self.fs.open(path, "rb")

    def cat_file(self, path: str) -> Any:
        with self.open(path) as member:
            return member.read()

    def info(self, path: str) -> Any:
        return self.fs.info(path)

    def ls(self, path: str) -> list[Any]:
        """fsspec's own `ls` scans all members for each folder."""
        if self._folders is None:
            self._folders = defaultdict(list)
            for name, member in self.fs.dir_cache.items():
                self._folders[name.rstrip("/").rpartition("/")[0]].append(member)
        return self._folders.get(path.rstrip("/"), [])

    def has_changed(self) -> bool:
        return not self._immutable and self._look_up() != self._version

    def _open_file(self, opener: Any) -> Any:
        outermost = opener
        while isinstance(outermost.fs, AbstractArchiveFileSystem):
            outermost = outermost.fs.of
        # Behind a cache the version is never checked, so that the chain works offline.
        if not isinstance(outermost.fs, CachingFileSystem):
            self._outermost = outermost
            self._version = self._look_up()
        file = self._files.enter_context(opener)
        if isinstance(file, AbstractBufferedFile) and self._outermost is not None:
            in_order = file.size <= _HELD_BYTES or infer_compression(opener.path)
            block = _HELD_BYTES if in_order else _BLOCK_BYTES
            file.cache = _Blocks(block, file._fetch_range, file.size, _HELD_BYTES // block)
            self.nbytes += min(file.size, _HELD_BYTES)
        return file

    def _look_up(self) -> object:
        return self._outermost and look_up(self._outermost.fs, self._outermost.path)

    def _inflate(self) -> None:
        """Inflates it to a temporary file, since each backward seek would start from byte 0."""
        try:
            with ExitStack() as files:
                plain = files.enter_context(tempfile.TemporaryFile())
                self.fs.fo.seek(0)
                shutil.copyfileobj(self.fs.fo, plain)
                plain.flush()
                self._files.enter_context(files.pop_all())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise PermanentError(
                f"there is no room to inflate the tar in {tempfile.gettempdir()}. Set TMPDIR, or "
                "stream it with read_archive()."
            ) from error
        self.fs.tar.fileobj, self._is_compressed = plain, False


class _Blocks(BlockCache):  # type: ignore[misc]
    """Replaces a client's read-ahead, which is absent or is dropped at each backward seek."""

    def _fetch(self, start: int, end: int) -> Any:
        end = min(end, self.size)
        is_long = end - start > self.blocksize  # Else each block would take a request.
        return self.fetcher(start, end) if is_long else super()._fetch(start, end)


class Archives:
    """The most recently used archives. One that is dropped closes when its last reader ends."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._open: dict[str, Archive] = {}
        self._lock = threading.Lock()
        self._opening: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def get(self, scheme: str, links: str, immutable: bool) -> Archive:
        key = scheme + links
        with self._lock:
            opening = self._opening.setdefault(key, threading.Lock())
        with opening:
            archive = self._open.get(key) or Archive(scheme, links, self._options, immutable)
            with self._lock:
                kept = self._open
                is_new = kept.pop(key, None) is None
                kept[key] = archive
                while is_new and len(kept) > 2 and self._is_full():
                    del kept[next(iter(kept))]
            return archive

    def drop(self, archive: Archive) -> None:
        with self._lock:
            self._open = {key: each for key, each in self._open.items() if each is not archive}

    def clear(self) -> None:
        with self._lock:
            self._open = {}

    def _is_full(self) -> bool:
        nbytes = sum(each.nbytes for each in self._open.values())
        return len(self._open) > _MAX_OPEN or nbytes > _MAX_BYTES
