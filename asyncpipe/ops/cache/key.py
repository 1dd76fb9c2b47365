"""A cache's key: a fingerprint of the stages above it.

Every field of a stage, or of another of the library's dataclasses, counts unless it is declared
with `compare=False`. That is for fields which never change an item, such as `concurrency`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from asyncpipe.engine.context import STATE_FORMAT
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.stage import Stage
from asyncpipe.ops.cache.base import CacheSettings, Variant
from asyncpipe.ops.cache.fingerprinting import Fingerprint
from asyncpipe.ops.cache.fingerprinting.parts import HashInput, HashInputs
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.secrets import address


class CacheKey:
    """Covers all that makes a cache's items, except the contents of files. Making one blocks."""

    def __init__(self, cache: CacheSettings[Any], variant: Variant) -> None:
        # Collected on the way, for `FileVersions` to check. They include those of a `join`'s table.
        self.sources: dict[int, FileSource[Any]] = {}
        self.files: dict[str, File] = {}
        # By name. Those of one name have the same options, and differ in their settings.
        self.storages: dict[str, list[Storage]] = {}
        self.storage_names: dict[bytes, str] = {}
        self._alike = Counter[str]()
        self.fingerprint = Fingerprint(partial(self._parts, cache), self._special, cache.owner)
        stages = list(in_written_order(cache))
        sources = [_addresses(s) or s.signature for s in stages if not s.inputs]
        caches = sum(isinstance(stage, CacheSettings) for stage in stages)
        seed, share, format = variant
        # A family is the entries made from the same sources. A new one supersedes the others.
        self.family = short_hash((seed, share, sources, caches), 4)
        self.hash = short_hash((self.family, seed, share, self.fingerprint.hash), 16)
        earlier_format = None if format == STATE_FORMAT else format
        self.prefix = f"{self.family}-{short_hash((self.hash, earlier_format), 12)}"

    def _parts(self, last: Stage[Any]) -> HashInputs:
        stages = list(in_written_order(last))
        # Above a cache that has a `version=`, values that can't be fingerprinted are allowed.
        versioned = [s for s in stages if isinstance(s, CacheSettings) and s.version is not None]
        excused = {above.name for stage in versioned for above in in_written_order(stage)}
        for stage in stages:
            yield ascii((stage.signature, len(stage.inputs), _addresses(stage)))
            if isinstance(stage, FileSource):
                self.sources[id(stage)] = stage
                yield HashInput("", stage.storage)
                continue
            label, inputs = f"stage '{stage.name}'", {*map(id, (stage.inputs, *stage.inputs))}
            for name, value in _settings(stage):
                if id(value) not in inputs:
                    # A list's length is hashed apart, so that a change to it always counts. A
                    # change within its rows may be a map's own doing, which is forgiven.
                    yield f"{name} {len(value) if type(value) is list else ''}"
                    yield HashInput(label, value, (value, "field"), excused=stage.name in excused)

    def _special(self, value: Any) -> HashInputs | None:
        """The parts of one of the library's own objects. None for any other value."""
        kind = type(value)
        name = self._add_storage(value) if issubclass(kind, Storage) else ""
        if not str(kind.__module__).startswith("asyncpipe.") or issubclass(kind, type):
            return None
        if kind is File:
            self.files[value.url] = value
            return iter([address(value.url, value.storage), HashInput("", value.storage)])
        if kind is Storage:
            return iter([name, str(value.max_record_bytes)])
        if kind.__name__ == "Pipeline" or isinstance(value, Stage):
            return self._parts(getattr(value, "_stage", value))
        if is_dataclass(value):
            return (HashInput("", each) for each in (kind, *dict(_settings(value)).values()))
        return None

    def _add_storage(self, storage: Storage) -> str:
        """Gives its name. Storages that differ only in secrets are numbered as they are met. The
        hash covers the names, so in all pipelines of one key a name is used in the same places."""
        if (name := self.storage_names.get(storage._identity)) is None:
            key = storage_key(storage)
            name = self.storage_names[storage._identity] = f"{key}.{self._alike[key]}"
            self._alike[key] += 1
        if storage not in (known := self.storages.setdefault(name, [])):
            known.append(storage)
        return name


def in_written_order(last: Stage[Any]) -> Iterator[Stage[Any]]:
    """The stages that shape the items, the same however the planner has fused them."""
    return (s for s in unfused(last) if s.signature is not None or s.traits.maps)


def unfused(last: Stage[Any]) -> list[Stage[Any]]:
    stages: list[Stage[Any]] = []
    for stage in last.chain():
        # The maps that were fused into a `collate` were written above its `batch`.
        at = len(stages) - (isinstance(stage, Map) and stage.batched)
        stages[at:at] = stage.steps[:-1]
        stages.append(stage)
    return stages


def storage_key(storage: Storage) -> str:
    return short_hash(address("", storage), 4)


def short_hash(value: object, size: int = 8) -> str:
    return blake2(ascii(value).encode(), size=size).hexdigest()


def _settings(instance: Any) -> Iterator[tuple[str, Any]]:
    for field in fields(instance):
        if field.compare:
            value = getattr(instance, field.name)
            # Any handler gives the same items as "skip", so its code does not count.
            yield field.name, "skip" if field.name == "on_error" and value != "raise" else value


def _addresses(stage: Stage[Any]) -> list[str]:
    if not isinstance(stage, FileSource):
        return []
    return [address(pattern, stage.storage) for pattern in stage.patterns]
