"""The fingerprint of the stages above a cache. Every field counts, unless it only tunes."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from asyncpipe.engine.context import STATE_FORMAT
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.stage import Stage
from asyncpipe.ops.cache.fingerprinting import Fingerprint
from asyncpipe.ops.cache.fingerprinting.parts import Part, Parts
from asyncpipe.ops.cache.keeping import CacheSettings, Variant
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.ops.transform.mapping import DatasetItems
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.secrets import address

# Fields of stages, and of the library's own functions, that never change an item.
_TUNING = frozenset(
    {"name", "token", "upstream", "parts", "history", "kept", "anchor", "check_files"}
    | {"executor", "concurrency", "retries", "timeout", "rate", "progress", "inline", "slow_len"}
    | {"fused", "batched", "keeps_order", "from_afar", "eager", "retried", "deferred"}
    | {"fuses", "must_await", "checks", "check", "verify", "by_position"}
)


class Recipe:
    """What makes a cache's items, apart from the contents of files. Making one blocks."""

    def __init__(self, last: Stage[Any], variant: Variant, anchor: object) -> None:
        self.sources: dict[int, FileSource[Any]] = {}  # Also those of a `join`'s table.
        self.files: dict[str, File] = {}
        self.storages: dict[str, Storage] = {}
        self.fingerprint = Fingerprint(lambda: self._of_stages(last), self._special, anchor)
        stages = list(in_written_order(last))
        sources = [_addresses(s) or s.signature for s in stages if not s.inputs]
        caches = sum(isinstance(stage, CacheSettings) for stage in stages)
        # Entries that share a family are taken to supersede each other.
        self.family = short_hash((variant.seed, variant.share, sources, caches), 4)
        self.key = short_hash((self.family, variant.seed, variant.share, self.fingerprint.hash), 16)
        earlier_format = None if variant.format == STATE_FORMAT else variant.format
        self.prefix = f"{self.family}-{short_hash((self.key, earlier_format), 12)}"

    def _of_stages(self, last: Stage[Any]) -> Parts:
        stages = list(in_written_order(last))
        versioned = [s for s in stages if getattr(s, "version", None) is not None]
        excused = {above.name for stage in versioned for above in in_written_order(stage)}
        for stage in stages:
            yield ascii((stage.signature, len(stage.inputs), _addresses(stage)))
            if isinstance(stage, FileSource):
                self.sources[id(stage)] = stage
                yield Part("", stage.storage)
                continue
            for name, value in _settings(stage):
                if name == "folder":  # An earlier cache's.
                    continue
                # A map may fill in its source's rows, but only the user adds to them.
                yield f"{name} {len(value) if type(value) is list else ''}"
                label = f"stage '{stage.name}'"
                yield Part(label, value, (value, "field"), excused=stage.name in excused)

    def _special(self, value: Any) -> Parts | None:
        kind = type(value)
        if not str(kind.__module__).startswith("asyncpipe.") or issubclass(kind, type):
            return None
        if kind is File:
            self.files[value.url] = value
            return iter([address(value.url, value.storage), Part("", value.storage)])
        if kind is Storage:
            self.storages[storage_key(value)] = value
            return iter([storage_key(value), str(value.max_record_bytes)])
        if kind.__name__ == "Pipeline" or isinstance(value, Stage):
            return self._of_stages(getattr(value, "_stage", value))
        if is_dataclass(value):
            return iter([Part("", kind), *(Part("", each) for _, each in _settings(value))])
        return None


def in_written_order(last: Stage[Any]) -> Iterator[Stage[Any]]:
    """The stages that shape the items, the same however the planner has fused them."""
    return (s for s in unfused(last) if s.signature is not None or isinstance(s, DatasetItems))


def unfused(last: Stage[Any]) -> list[Stage[Any]]:
    stages: list[Stage[Any]] = []
    for stage in last.chain():
        at = len(stages) - getattr(stage, "batched", False)
        stages[at:at] = stage.steps[:-1]
        stages.append(stage)
    return stages


def storage_key(storage: Storage) -> str:
    return short_hash(address("", storage), 4)


def short_hash(value: object, size: int = 8) -> str:
    return blake2(ascii(value).encode(), size=size).hexdigest()


def _settings(instance: Any) -> Iterator[tuple[str, Any]]:
    for field in fields(instance):
        if field.compare and field.name not in _TUNING:
            value = getattr(instance, field.name)
            # A handler is told of a sample that is skipped, and makes none.
            yield field.name, "skip" if field.name == "on_error" and value != "raise" else value


def _addresses(stage: Stage[Any]) -> list[str]:
    if not isinstance(stage, FileSource):
        return []
    return [address(pattern, stage.storage) for pattern in stage.patterns]
