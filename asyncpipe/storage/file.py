"""What users see of storage: `Storage` and `File`."""

import os
from collections.abc import Mapping
from typing import Any

from asyncpipe.storage.urls import normalise, redact


class Storage:
    """How to reach data. `options` are fsspec's storage options for the URLs' filesystem."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict, not {type(options).__name__}.")
        self.options = dict(options or {})
        # Copies of a Storage come back from workers, and should share its connections.
        self._identity = os.urandom(8) if self.options else b""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Storage) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Storage(options={dict.fromkeys(self.options, '...')})"


DEFAULT_STORAGE = Storage()


class File:
    """One object. `size` is None unless a listing gave it: making a `File` asks nothing."""

    __slots__ = ("size", "storage", "url")

    def __init__(self, url: str, size: int | None = None, storage: Storage | None = None) -> None:
        self.url = url
        self.size = size
        self.storage = storage or DEFAULT_STORAGE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __repr__(self) -> str:
        return f"File({redact(self.url)!r}, size={self.size})"


def check_storage(storage: Any) -> None:
    if storage is not None and not isinstance(storage, Storage):
        raise TypeError(
            f"storage must be an ap.Storage, not {type(storage).__name__}. "
            "Wrap fsspec's options as ap.Storage(options)."
        )


def as_file(value: Any, storage: Storage | None) -> File:
    """What a reader was given, as a `File`. A reader's own `storage` comes before the file's."""
    if isinstance(value, File):
        return value if storage is None else File(value.url, value.size, storage)
    if isinstance(value, (str, os.PathLike)):
        return File(normalise(value), None, storage)
    raise TypeError(f"a reader takes ap.Files, paths or URLs, not {type(value).__name__}")
