"""Groups a tar's members into samples, by WebDataset's convention."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncpipe.formats.records import BadRecord, too_large
from asyncpipe.formats.tar.parser import BLOCK, TarEntry

Sample: TypeAlias = dict[str, Any]

_METADATA = re.compile(r"__[^/]*__($|/)")
_RESERVED = ("__key__", "__url__")
_REMEMBERED = 4096  # Keys that `SplitDetector` keeps before it relies on common fields alone.


@dataclass(slots=True)
class MemberGroup:
    """Adjacent members with one key. `sample` is None if a `BadRecord` was given in its place."""

    key: str
    fields: set[str]
    sample: Sample | None
    start: int
    end: int | None  # Where the next group begins. None for the last.


def split_name(name: str) -> tuple[str, str] | None:
    """The sample's key and the field's name, or None for a member that belongs to no sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    # Hidden files, such as macOS's `._x.jpg`, have no stem. A README has no dot.
    if not stem or not dot or (name[0] == "_" and _METADATA.match(name)):
        return None
    return folder + slash + stem, field.lower()


def lacks_extension(name: str) -> bool:
    return "." not in name.rpartition("/")[2] and not _METADATA.match(name)


class SampleGrouper:
    def __init__(self, url: str, fields: Collection[str] | None, limit: int) -> None:
        self._url = url
        self._fields = fields
        self._limit = limit
        self._max_fields = max(_REMEMBERED, limit // BLOCK)
        self._key: str | None = None
        self._seen: set[str] = set()
        self._sample: Sample | None = None
        self._start = self._size = 0

    def add(self, key: str, field: str, entry: TarEntry) -> tuple[MemberGroup | BadRecord, ...]:
        """Returns the previous group if this member starts a new one, and any error it causes."""
        done: tuple[MemberGroup, ...] = ()
        if key != self._key:
            done = self.close(entry.start)
            self._key, self._seen, self._start, self._size = key, set(), entry.start, 0
            self._sample = {"__key__": key, "__url__": self._url}
        if self._sample is not None and (problem := self._add(self._sample, field, entry)):
            self._sample = None
            return *done, BadRecord(problem)
        return done

    def close(self, end: int | None = None) -> tuple[MemberGroup, ...]:
        if self._key is None:
            return ()
        return (MemberGroup(self._key, self._seen, self._sample, self._start, end),)

    def _add(self, sample: Sample, field: str, entry: TarEntry) -> str | None:
        if field in self._seen and entry.target == entry.name:  # `tar` was given the file twice.
            return None
        if field in self._seen or field in _RESERVED:
            return f"The sample {self._key!r} has its field {field!r} again at byte {entry.start}."
        self._seen.add(field)
        if entry.data is not None:
            sample[field] = entry.data
            self._size += len(entry.data)
        if self._size > self._limit or len(self._seen) > self._max_fields:
            return too_large(f"The sample {self._key!r} at byte {self._start}", self._limit)
        return entry.problem

    def wants(self, name: str) -> bool:
        assert self._fields is not None
        return (named := split_name(name)) is not None and named[1] in self._fields


class SplitDetector:
    """Detects a split sample: a key that comes back with none of the fields that it had before.

    That can't happen while all samples share a field, so most shards need no `history` of keys,
    and a saved position needs only the `common` fields. When `needs_history` returns True, the
    caller must rebuild the history by reading the shard again from its start.
    """

    def __init__(self, common: Collection[str] | None, from_start: bool) -> None:
        self.common = None if common is None else tuple(common)
        self.history: dict[str, frozenset[str]] | None = {} if from_start else None
        self._interned: dict[frozenset[str], frozenset[str]] = {}

    def needs_history(self, group: MemberGroup) -> bool:
        if self.common is None:
            self.common = tuple(sorted(group.fields))
        elif not group.fields.issuperset(self.common):
            self.common = tuple(field for field in self.common if field in group.fields)
        return self.history is None and not self.common

    def is_split(self, group: MemberGroup) -> bool:
        if self.history is None:
            return False
        earlier = self.history.get(group.key)
        if earlier is None:
            fields = frozenset(group.fields)
            self.history[group.key] = self._interned.setdefault(fields, fields)
            if self.common and len(self.history) > _REMEMBERED:
                self.history = None
        return earlier is not None and earlier.isdisjoint(group.fields)
