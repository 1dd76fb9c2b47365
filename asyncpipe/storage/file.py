"""What users see of storage: `Storage` and `File`."""

import json
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, SupportsIndex

from asyncpipe import arguments
from asyncpipe.engine.hashing import blake2
from asyncpipe.storage.partitions import Partition
from asyncpipe.storage.urls import normalise, redact

# Set while items are pickled to be stored, to leave their secrets out. A pickler's own hook would
# miss those inside an object that pickles its parts by itself, as a pipeline does.
REDUCER: ContextVar[Callable[[Any], tuple[Any, ...] | None]] = ContextVar("reducer")


class Storage:
    """How to reach data. `options` are fsspec's storage options for the URLs' filesystem.

    A request with a transient failure is retried up to `retries` times. `timeout` is the seconds
    without data that count as such a failure; None starts at 10 and grows. `hedge` sends a slow
    request again: True, False, or after that many seconds. `cache` is a folder that keeps up to
    `cache_bytes` of what was read. `max_record_bytes` replaces the readers' size limits for one
    member, line or field. `ranges` is the most requests in flight for one large object.
    """

    # The defaults. `_changed` compares an instance's settings with them.
    retries = 10
    timeout: float | None = None
    hedge: bool | float = True
    cache: str | None = None
    cache_bytes: int | None = None
    max_record_bytes: int | None = None
    ranges = 16

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        retries: int = retries,
        timeout: float | None = timeout,
        hedge: bool | float = hedge,
        cache: str | os.PathLike[str] | None = cache,
        cache_bytes: int | None = cache_bytes,
        max_record_bytes: int | None = max_record_bytes,
        *,
        ranges: int = ranges,
    ) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict, not {type(options).__name__}.")
        if cache is None and cache_bytes is not None:
            raise ValueError("cache_bytes limits a cache, so give its folder too: cache=...")
        self.options = dict(options or {})
        self.retries = arguments.integer("retries", retries, minimum=0)
        self.timeout = None if timeout is None else arguments.seconds("timeout", timeout)
        self.hedge = hedge if isinstance(hedge, bool) else arguments.seconds("hedge", hedge)
        self.cache = None if cache is None else arguments.local_folder("cache", cache)
        self.cache_bytes = arguments.positive_or_none("cache_bytes", cache_bytes)
        self.max_record_bytes = arguments.positive_or_none("max_record_bytes", max_record_bytes)
        self.ranges = arguments.integer("ranges", ranges, minimum=1)
        # Storages with equal options share connections, even after a trip through a worker.
        try:
            plain = json.dumps(self.options, sort_keys=True).encode()
            self._identity = blake2(plain, size=16).digest()
        except (TypeError, ValueError):
            self._identity = os.urandom(16)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Storage)
            and self._identity == other._identity
            and self._changed() == other._changed()
        )

    def __hash__(self) -> int:
        return hash(self._identity)

    def __copy__(self) -> "Storage":
        other = object.__new__(type(self))  # Not by `__reduce_ex__`, which may give a stand-in.
        vars(other).update(vars(self))
        return other

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return _reduced(self) or super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self._changed().items())
        return f"Storage(options={dict.fromkeys(self.options, '...')}{settings})"

    def _changed(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if getattr(Storage, name, value) != value
        }


DEFAULT_STORAGE = Storage()


class File:
    """One file or object. `size` is None unless a listing gave it, since no request is made."""

    __slots__ = ("partition", "size", "storage", "url")

    def __init__(
        self,
        url: str,
        size: int | None = None,
        storage: Storage | None = None,
        partition: Partition | None = None,
    ) -> None:
        self.url = url
        self.size = size
        self.storage = storage or DEFAULT_STORAGE
        self.partition = partition

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return _reduced(self) or super().__reduce_ex__(protocol)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        File.__init__(self, **state[1])  # One pickled by release 0.1.0 has no partition.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __deepcopy__(self, memo: object) -> "File":
        # The storage is shared, since its options may hold a live client that can't be copied.
        return File(self.url, self.size, self.storage, self.partition)

    def __repr__(self) -> str:
        return f"File({redact(self.url)!r}, size={self.size})"


def _reduced(value: Storage | File) -> tuple[Any, ...] | None:
    reducer = REDUCER.get(None)
    return None if reducer is None else reducer(value)


def check_storage(storage: Any) -> None:
    if storage is not None and not isinstance(storage, Storage):
        raise TypeError(
            f"storage must be an ap.Storage, not {type(storage).__name__}. "
            "Wrap fsspec's options as ap.Storage(options)."
        )


def as_file(value: Any, storage: Storage | None) -> File:
    """A reader's input as a `File`. The reader's own `storage` overrides the file's."""
    if isinstance(value, File):
        return value if storage is None else File(value.url, value.size, storage, value.partition)
    if isinstance(value, (str, os.PathLike)):
        return File(normalise(value), None, storage)
    raise TypeError(f"a reader takes ap.Files, paths or URLs, not {type(value).__name__}")
