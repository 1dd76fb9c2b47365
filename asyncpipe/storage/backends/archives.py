"""The archives of chains such as `zip://a.jpg::images.zip`, kept open from member to member.

fsspec would read an archive's index again for each. Every call here blocks.
"""

import io
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

from fsspec.archive import AbstractArchiveFileSystem
from fsspec.caching import BlockCache
from fsspec.implementations.cached import CachingFileSystem
from fsspec.spec import AbstractBufferedFile

from asyncpipe.storage.backends.filesystem import describe
from asyncpipe.storage.faults import LastingError

_MAX_OPEN = 64
_MAX_BYTES = 256 << 20
_MEMBER_BYTES = 1500  # In the index.
_BLOCK_BYTES, _BLOCKS = 1 << 20, 8


class Archive:
    """Its members share one file, so each use of `fs` or of a member holds `lock`."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self.lock = threading.RLock()
        self._files = ExitStack()
        weakref.finalize(self, self._files.close).atexit = False  # Once no member is being read.
        self._outermost = None
        self._first_member: str | None = None
        self._folders: dict[str, list[Any]] | None = None
        self._is_compressed = False
        fs._get_dirs()
        self.nbytes = len(fs.dir_cache) * _MEMBER_BYTES
        if hasattr(fs, "tar"):  # Which would search for each member.
            fs.tar.getmember = {member.name: member for member in fs.tar}.__getitem__
        if opened := getattr(getattr(fs, "of", None), "fobjects", None):
            self._adopt(fs.of, opened[0])
        self._version = self._look_up()

    def open(self, path: str) -> Any:
        self._first_member = self._first_member or path
        if self._is_compressed and path != self._first_member:
            self._inflate()
        return self.fs.open(path, "rb")

    def ls(self, path: str) -> list[Any]:
        """fsspec's goes through all members for each folder."""
        if self._folders is None:
            self._folders = defaultdict(list)
            for name, member in self.fs.dir_cache.items():
                self._folders[name.rstrip("/").rpartition("/")[0]].append(member)
        return self._folders.get(path.rstrip("/"), [])

    def has_changed(self) -> bool:
        return self._look_up() != self._version

    def _adopt(self, opener: Any, file: Any) -> None:
        self._files.callback(opener.close)
        self._is_compressed = hasattr(self.fs, "tar") and self.fs.fo is not opener.fobjects[-1]
        if isinstance(file, AbstractBufferedFile) and not self._is_compressed:
            block = file.size if file.size <= _BLOCK_BYTES * _BLOCKS else _BLOCK_BYTES
            file.cache = _Blocks(block, file._fetch_range, file.size, _BLOCKS)
            self.nbytes += min(file.size, _BLOCK_BYTES * _BLOCKS)
        elif self._is_compressed:  # Its plain copy may be large, so few are kept.
            self.nbytes = max(self.nbytes, _MAX_BYTES // 4)
        while isinstance(opener.fs, AbstractArchiveFileSystem) and hasattr(opener.fs.of, "fs"):
            opener = opener.fs.of
        # A cache in the chain is there to spare the store, and may be used without it.
        self._outermost = None if isinstance(opener.fs, CachingFileSystem) else opener

    def _look_up(self) -> object:
        if self._outermost is None:
            return None
        self._outermost.fs.invalidate_cache()
        return describe(self._outermost.fs.info(self._outermost.path))

    def _inflate(self) -> None:
        """Once, since each step back in a compressed tar would inflate it from its start."""
        with ExitStack() as files:
            plain = files.enter_context(tempfile.TemporaryFile())
            self.fs.fo.seek(0)
            shutil.copyfileobj(self.fs.fo, _Scratch(plain))
            self._files.enter_context(files.pop_all())
        self.fs.tar.fileobj, self._is_compressed = plain, False


class _Blocks(BlockCache):  # type: ignore[misc]
    """In place of a remote file's read-ahead, which fetches it all again at each step back."""

    def _fetch(self, start: int, end: int) -> Any:
        end = min(end, self.size)
        is_long = end - start > self.blocksize  # It would take a request for each block.
        return self.fetcher(start, end) if is_long else super()._fetch(start, end)


class _Scratch:
    """Tells a full disk from the store's failures, which are worth another try."""

    def __init__(self, file: io.BufferedRandom) -> None:
        self._file = file

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError as error:
            raise LastingError(
                f"the tar could not be inflated in {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR, or stream it with read_archive()."
            ) from error


class Archives:
    """Those that were used last. One that is dropped closes when its last reader is done."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Archive] = {}
        self._lock = threading.Lock()
        self._opening: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, open_it: Callable[[], Any]) -> Archive:
        with self._lock:
            opening = self._opening.setdefault(key, threading.Lock())
        with opening:
            archive = self._kept.get(key) or Archive(open_it())
            with self._lock:
                kept = self._kept
                is_new = kept.pop(key, None) is None
                kept[key] = archive
                while is_new and len(kept) > 2 and self._is_full():
                    del kept[next(iter(kept))]
            return archive

    def drop(self, archive: Archive) -> None:
        with self._lock:
            self._kept = {key: each for key, each in self._kept.items() if each is not archive}

    def clear(self) -> None:
        with self._lock:
            self._kept = {}

    def _is_full(self) -> bool:
        nbytes = sum(each.nbytes for each in self._kept.values())
        return len(self._kept) > _MAX_OPEN or nbytes > _MAX_BYTES
