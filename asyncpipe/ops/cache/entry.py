"""Reads and writes one cache entry. docs/caching.md describes the format. All calls block."""

import io
import json
import os
import pickle
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeAlias

import cloudpickle

from asyncpipe.bridge.arrays import to_sparse_tensor
from asyncpipe.bridge.transport.serialization import dump_value
from asyncpipe.engine.items import locate
from asyncpipe.errors import FormatError
from asyncpipe.ops.cache.credentials import Credentials, UnheldSecretError
from asyncpipe.storage.drafts import Draft, write_all

# The version of each file or list of files that the items came from. None where it is not known.
Manifest: TypeAlias = dict[str, str | None]

_MAGICS = b"asyncpipe items 1\n", b"asyncpipe items 2\n"
_FRAME = struct.Struct("<QQI")  # A frame's header: its size, the items so far, and a CRC-32.
_OFFSET = struct.Struct("<Q")


class CacheEntry(NamedTuple):
    path: str
    skipped: int
    manifest: Manifest | None  # None if its files were never checked.
    needs: Sequence[str] = ()  # The names of the credentials that its items refer to.
    format: int = len(_MAGICS)


class FrameWriter:
    def __init__(self, stage: str, credentials: Credentials) -> None:
        self._stage = stage
        self._credentials = credentials
        self._needs: set[str] = set()
        self._size = self._count = 0

    def add(self, draft: Draft, pairs: list[Any]) -> None:
        self._count += len(pairs)
        head = b"" if self._size else _MAGICS[-1]
        with self._credentials.naming(self._needs):
            data = _pickled(self._stage, pairs)
        self._write(draft, head + _framed(data, self._count))

    def finish(self, draft: Draft, entry: CacheEntry, replaces: bool) -> None:
        """Unless it `replaces` a stale file, one of the same name stays: it may have readers."""
        self._write(draft, _framed(pickle.dumps(entry.skipped), self._count))
        text = json.dumps([entry.skipped, entry.manifest, sorted(self._needs)])
        about = zlib.compress(text.encode(), 1)
        self._write(draft, _framed(about, self._count) + _OFFSET.pack(self._size))
        os.fsync(draft.descriptor)
        if replaces:
            os.replace(draft.path, entry.path)
        else:
            draft.add_as(entry.path)

    def _write(self, draft: Draft, data: bytes) -> None:
        write_all(draft.descriptor, data, self._size)
        self._size += len(data)


def open_entry(path: str) -> CacheEntry:
    with open(path, "rb", buffering=0) as file:
        try:
            if _format_of(file) == 1:
                return CacheEntry(path, _skipped_in_format_1(file), None, format=1)
            file.seek(-_OFFSET.size, os.SEEK_END)
            file.seek(min(_OFFSET.unpack(file.read())[0], file.tell()))
            return CacheEntry(path, *json.loads(zlib.decompress(_read_data(file))))
        except Exception as error:
            raise damaged(path, error) from error


class _ItemUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Entries of format 1 name this, which would keep each sparse tensor for ever.
        if (module, name) == ("torch._utils", "_rebuild_sparse_tensor"):
            return to_sparse_tensor
        return super().find_class(module, name)


def read_frame(file: IO[bytes], credentials: Credentials) -> list[Any] | None:
    """The next frame's `(value, origin)` pairs, or None once the items have ended."""
    if not file.tell():
        _format_of(file)
    with credentials.resolving():
        pairs = _ItemUnpickler(io.BytesIO(_read_data(file))).load()
    return pairs if isinstance(pairs, list) else None


def damaged(path: str, error: Exception) -> FormatError:
    return FormatError(f"Can't read the cache {path} ({error}). Delete that file.")


def save_binding(entry: CacheEntry, key: str) -> None:
    """Records beside an entry of format 1 the key and file versions that it is valid for."""
    draft = f"{entry.path}.{os.urandom(8).hex()}.part"
    with suppress(OSError):  # A read-only cache still opens.
        with open(draft, "w") as file:
            json.dump([key, entry.manifest], file)
        os.replace(draft, entry.path + ".key")


def load_binding(path: str) -> tuple[str, Manifest | None] | None:
    try:
        with open(path + ".key") as file:
            key, manifest = json.load(file)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise damaged(path + ".key", error) from error
    return key, manifest


def _format_of(file: IO[bytes]) -> int:
    if (magic := file.read(len(_MAGICS[0]))) not in _MAGICS:
        raise ValueError("it is of another format")
    return _MAGICS.index(magic) + 1


def _skipped_in_format_1(file: IO[bytes]) -> int:
    """Format 1 has no offset at its end, so this seeks from frame to frame to the last."""
    end, last = os.fstat(file.fileno()).st_size, file.tell()
    while (at := file.tell()) < end:
        last = at
        file.seek(_FRAME.unpack(file.read(_FRAME.size))[0], os.SEEK_CUR)
    file.seek(last)
    if not isinstance(skipped := pickle.loads(_read_data(file)), int):
        raise ValueError("it is cut")
    return skipped


def _pickled(stage: str, pairs: list[Any]) -> bytes:
    try:
        return dump_value(pairs)
    except UnheldSecretError:
        raise
    except Exception as error:  # Find the item to blame.
        for value, origin in pairs:
            try:
                cloudpickle.dumps(value)
            except Exception:
                raise locate(error, stage, origin, value) from error
        raise locate(error, stage) from error


def _framed(data: bytes, count: int) -> bytes:
    return _FRAME.pack(len(data), count, zlib.crc32(data, zlib.crc32(b"%d" % count))) + data


def _read_data(file: IO[bytes]) -> bytes:
    at = file.tell()
    size, count, _ = _FRAME.unpack(head := file.read(_FRAME.size).ljust(_FRAME.size, b"\xff"))
    data, fits = b"", size <= os.fstat(file.fileno()).st_size
    while fits and len(data) < size and (more := file.read(size - len(data))):
        data += more
    if _framed(data, count)[: _FRAME.size] != head:
        raise ValueError(f"it is cut or damaged at byte {at}")
    return data
