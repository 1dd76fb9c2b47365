"""Groups a tar's members into samples, by WebDataset's convention."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncpipe.formats.records import Bad, too_large
from asyncpipe.formats.tar.parser import BLOCK, Entry

Sample: TypeAlias = dict[str, Any]

_METADATA = re.compile(r"__[^/]*__($|/)")
_RESERVED = ("__key__", "__url__")
_REMEMBERED = 4096


@dataclass(slots=True)
class Group:
    """Adjacent members with one key. `sample` is None if a `Bad` was given in its place."""

    key: str
    fields: set[str]
    sample: Sample | None
    start: int
    end: int | None  # Where the next begins.


def split_name(name: str) -> tuple[str, str] | None:
    """The key and the field, or None for a member that is no part of a sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    # Hidden files, such as macOS's `._x.jpg`, have no stem. A README has no dot.
    if not stem or not dot or (name[0] == "_" and _METADATA.match(name)):
        return None
    return folder + slash + stem, field.lower()


def lacks_extension(name: str) -> bool:
    return "." not in name.rpartition("/")[2] and not _METADATA.match(name)


class Grouper:
    def __init__(self, url: str, fields: Collection[str] | None, limit: int) -> None:
        self._url = url
        self._fields = fields
        self._limit = limit
        self._max_fields = max(_REMEMBERED, limit // BLOCK)
        self._key: str | None = None
        self._seen: set[str] = set()
        self._sample: Sample | None = None
        self._start = self._size = 0

    def add(self, key: str, field: str, entry: Entry) -> tuple[Group | Bad, ...]:
        """The group that this member ends, and any fault of its own sample."""
        done: tuple[Group, ...] = ()
        if key != self._key:
            done = self.close(entry.start)
            self._key, self._seen, self._start, self._size = key, set(), entry.start, 0
            self._sample = {"__key__": key, "__url__": self._url}
        if self._sample is not None and (problem := self._add(self._sample, field, entry)):
            self._sample = None
            return *done, Bad(problem)
        return done

    def close(self, end: int | None = None) -> tuple[Group, ...]:
        if self._key is None:
            return ()
        return (Group(self._key, self._seen, self._sample, self._start, end),)

    def _add(self, sample: Sample, field: str, entry: Entry) -> str | None:
        if field in self._seen and entry.target == entry.name:  # It was given to `tar` twice.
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


class Adjacency:
    """Finds a sample that comes in pieces: a key that returns with none of its earlier fields.

    While all samples have a field in common that can't happen, so most shards need no memory of
    their keys, and a resume needs only those fields. Otherwise the caller supplies the history.
    """

    def __init__(self, common: Collection[str] | None, from_start: bool) -> None:
        self.common = None if common is None else tuple(common)
        self.history: dict[str, frozenset[str]] | None = {} if from_start else None
        self._kinds: dict[frozenset[str], frozenset[str]] = {}

    def needs_history(self, group: Group) -> bool:
        if self.common is None:
            self.common = tuple(sorted(group.fields))
        elif not group.fields.issuperset(self.common):
            self.common = tuple(field for field in self.common if field in group.fields)
        return self.history is None and not self.common

    def is_a_piece(self, group: Group) -> bool:
        if self.history is None:
            return False
        earlier = self.history.get(group.key)
        if earlier is None:
            fields = frozenset(group.fields)
            self.history[group.key] = self._kinds.setdefault(fields, fields)
            if self.common and len(self.history) > _REMEMBERED:
                self.history = None
        return earlier is not None and earlier.isdisjoint(group.fields)
