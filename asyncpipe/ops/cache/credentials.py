"""Keeps credentials out of an entry. It holds names for them, which today's pipeline resolves.

A storage is named by `CacheKey`. A password or signature in a `File`'s URL is named by a hash of
what it gives access to.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from asyncpipe.errors import UsageError
from asyncpipe.ops.cache.key import CacheKey, short_hash
from asyncpipe.storage.backends.commits import OptionsWithCommits, with_commits
from asyncpipe.storage.file import DEFAULT_STORAGE, REDUCER, File, Storage
from asyncpipe.storage.secrets import address, is_public, split_secrets
from asyncpipe.storage.urls import expand_braces, redact

_MAX_URL = 8192

_current: ContextVar["Credentials"] = ContextVar("credentials")


class UnheldSecretError(Exception):
    """An item has credentials that a later pipeline would not have, so it can't be stored."""


class _StorageReference(NamedTuple):
    name: str
    place: int | None  # Among the storages of that name. None if a function chose its settings.
    settings: dict[str, Any]
    commits: dict[str, str] | None


class Credentials:
    """Those that the stages above a cache hold. Its calls may block."""

    def __init__(self, key: CacheKey) -> None:
        self._key = key
        self._references: dict[Storage, _StorageReference | None] = {}

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """Unpickling in this block turns names into these credentials."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def naming(self, needs: set[str]) -> Iterator[None]:
        """Pickles in this block hold names for credentials, and add those names to `needs`."""
        token = REDUCER.set(partial(self._reduce, needs))
        try:
            with self.resolving():  # An item may `deepcopy` its parts as it is pickled.
                yield
        finally:
            REDUCER.reset(token)

    def covers(self, needs: Iterable[str]) -> bool:
        held = {self._need(name) for name in self._key.storages}
        return all(need in held or self._url_secrets.get(need) for need in needs)

    def name_of(self, storage: Storage) -> str | None:
        reference = self._reference(storage)
        return None if reference is None else reference.name

    def storage(self, reference: _StorageReference) -> Storage:
        name, place, settings, commits = reference
        alike = self._key.storages[name]  # They differ only in settings, such as `retries`.
        storage = alike[min(place or 0, len(alike) - 1)]
        if place is not None:
            settings = {"max_record_bytes": settings["max_record_bytes"]}
        if any(getattr(storage, setting) != value for setting, value in settings.items()):
            storage = copy.copy(storage)
            vars(storage).update(settings)
        return storage if commits is None else with_commits(storage, commits)

    def url(self, parts: list[tuple[str, bool]]) -> str:
        return "".join(self._url_secrets[text] if named else text for text, named in parts)

    def _need(self, name: str) -> str:
        """Storages without a secret all look alike, whether a stage or a function gave them. So if
        the stage's gains a secret, only a new pass can tell which items should have it."""
        return f"{name} public" if is_public(self._key.storages[name][0]) else name

    def _reduce(self, needs: set[str], value: Storage | File) -> tuple[Any, ...] | None:
        if isinstance(value, File):
            return self._reduce_file(needs, value)
        if (reference := self._reference(value)) is not None:
            needs.add(self._need(reference.name))
            return _todays_storage, tuple(reference)
        if is_public(value):
            return None
        raise UnheldSecretError(f"an item has a {value!r}")

    def _reduce_file(self, needs: set[str], file: File) -> tuple[Any, ...] | None:
        parts = split_secrets(file.url)
        if not any(is_secret for _, is_secret in parts):
            return None
        for at, (text, is_secret) in enumerate(parts):
            if is_secret:
                if self._url_secrets.get(name := _secret_name(text)) != text:
                    shown = redact(file.url)
                    raise UnheldSecretError(f"the URL of {shown} has a password or a signature")
                needs.add(name)
                parts[at] = name, True
        return _todays_file, (parts, file.size, file.storage, file.partition)

    def _reference(self, storage: Storage) -> _StorageReference | None:
        if storage not in self._references:
            self._references[storage] = self._find(storage)
        return self._references[storage]

    def _find(self, storage: Storage) -> _StorageReference | None:
        name, commits = self._key.storage_names.get(storage._identity), None
        if name is None and isinstance(storage.options, OptionsWithCommits):
            commits = storage.options.commits
            for each, (first, *_) in self._key.storages.items():
                if with_commits(first, commits)._identity == storage._identity:
                    name = each
        if name is None:
            return None
        settings = _settings(storage)
        alike = list(map(_settings, self._key.storages[name]))
        place = alike.index(settings) if settings in alike else None
        return _StorageReference(name, place, settings, commits)

    @cached_property
    def _url_secrets(self) -> dict[str, str]:
        """Each is empty if the pipeline has several for the same thing."""
        key = self._key
        patterns = (pattern for source in key.sources.values() for pattern in source.patterns)
        listed = chain.from_iterable(map(expand_braces, patterns))
        strings = (text for text in key.fingerprint.notes.strings() if len(text) < _MAX_URL)
        found: dict[str, str] = {}
        for url in chain(listed, key.files, strings):
            for text, is_secret in split_secrets(url):
                if is_secret and found.setdefault(name := _secret_name(text), text) != text:
                    found[name] = ""
        return found


def _settings(storage: Storage) -> dict[str, Any]:
    return {name: getattr(storage, name) for name in vars(DEFAULT_STORAGE) if name in vars(Storage)}


def _secret_name(text: str) -> str:
    return short_hash(address(text, DEFAULT_STORAGE), 12)


def _todays() -> Credentials:
    if (credentials := _current.get(None)) is None:
        raise UsageError(
            "This pickle came from a cache(), which stores no credentials, so it loads only while "
            "the cache is read. Unpickle an item's parts in its __setstate__, and not later."
        )
    return credentials


# Entries name these two functions.


def _todays_storage(*reference: Any) -> Storage:
    return _todays().storage(_StorageReference(*reference))


def _todays_file(parts: list[tuple[str, bool]], *rest: Any) -> File:
    return File(_todays().url(parts), *rest)
