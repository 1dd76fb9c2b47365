"""A recording's bytes as a file object, for FFmpeg and libsndfile."""

import os
import stat
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asyncpipe.errors import StorageError
from asyncpipe.storage.faults import replaced
from asyncpipe.storage.file import File
from asyncpipe.storage.reading.local_disks import read_local_file
from asyncpipe.storage.sparse import NotFetchedError, SparseFile


class Source:
    """C code can't pass an exception on, so `read` keeps the first one and reports an end."""

    def __init__(
        self, size: int, read_at: Callable[[int, int], bytes], parts: SparseFile | None = None
    ) -> None:
        self.size = size
        self.failure: BaseException | None = None
        self.blind = False  # Whether bytes that are not fetched read as zeros.
        self._read_at = read_at
        self._parts = parts
        self._position = 0

    def require(self, *ranges: tuple[int, int]) -> None:
        """Says what will be read, so that it is fetched at once and not bit by bit."""
        if self._parts is not None:
            self._parts.require(ranges)

    def slice(self, start: int, end: int) -> bytes:
        self.require((start, end := min(end, self.size)))
        pieces = []
        while start < end and (piece := self._read_at(end - start, start)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def read(self, count: int) -> bytes:
        if self.failure is not None or not 0 <= self._position < self.size:
            return b""
        try:
            data = self._read_at(count, self._position)
        except NotFetchedError as error:
            if not self.blind:
                self.failure = error.with_traceback(None)
            data = bytes(min(count, error.gap) * self.blind)
        except BaseException as error:
            self.failure, data = error, b""
        self._position += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:
        """libsndfile takes a short read for the end."""
        filled = 0
        while filled < len(buffer) and (data := self.read(len(buffer) - filled)):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        return filled

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def check(self) -> None:
        """Raises what `read` has kept."""
        if self.failure is not None:
            raise self.failure


@contextmanager
def source_of(recording: bytes | SparseFile | File) -> Iterator[Source]:
    """A `File` must be a local one. A failed read overrides whatever came of it."""
    with _opened(recording) as source:
        try:
            yield source
        except Exception as error:
            # Its frames are in a cycle, which would keep a decoder's pictures until a collection.
            for each in filter(None, (error, error.__context__)):
                traceback.clear_frames(each.__traceback__)
            source.check()
            raise
        else:
            source.check()
        finally:
            source.failure = None  # Its traceback refers to the source.


@contextmanager
def _opened(recording: bytes | SparseFile | File) -> Iterator[Source]:
    if isinstance(recording, SparseFile):
        yield Source(recording.size, recording.read, recording)
    elif isinstance(recording, bytes):
        yield Source(len(recording), lambda count, at: recording[at : at + count])
    else:
        with _local(recording) as source:
            yield source


@contextmanager
def _local(file: File) -> Iterator[Source]:
    def failed(error: OSError) -> StorageError:
        return StorageError(f"Could not read {file.url}: {type(error).__name__}: {error}")

    def read_at(count: int, at: int) -> bytes:
        try:
            return os.pread(descriptor, count, at)
        except OSError as error:
            raise failed(error) from error

    try:
        is_regular = stat.S_ISREG(os.stat(file.url).st_mode)
        descriptor = os.open(file.url, os.O_RDONLY) if is_regular else -1
    except OSError as error:
        raise failed(error) from error
    if not is_regular:
        with _opened(read_local_file(file)) as source:
            yield source
        return
    try:
        before = os.fstat(descriptor)
        yield Source(before.st_size, read_at)
        after = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise replaced(file.url)
