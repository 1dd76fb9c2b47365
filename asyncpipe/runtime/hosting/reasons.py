"""What ties a pipeline to the caller's process. Each reason completes "It runs here, since ..."."""

import operator
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any, cast

import numpy as np

from asyncpipe.bridge.analysis.names import module_name_of
from asyncpipe.bridge.analysis.paths import captured
from asyncpipe.bridge.transport.references import References
from asyncpipe.bridge.transport.serialization import RequestPickler
from asyncpipe.engine.sizes import attributes_of, estimate_size
from asyncpipe.engine.stage import Remembered, Stage
from asyncpipe.engine.traits import Runs
from asyncpipe.ops.batch.collate import Collate
from asyncpipe.ops.readers.read_arrow import ReadArrow
from asyncpipe.ops.readers.read_columns import ReadColumns
from asyncpipe.ops.readers.read_parquet import ReadParquet
from asyncpipe.ops.records.stage import IndexedReader
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.sources.queue_source import QueueSource
from asyncpipe.ops.sources.sequence import SequenceSource
from asyncpipe.ops.transform.expand import Flatten
from asyncpipe.ops.transform.join import Join
from asyncpipe.runtime.hosting.messages import Parts
from asyncpipe.runtime.hosting.program import for_host, own_fields, values_of

_MOST_COPIED = 64 << 20
_SAMPLED = 1000  # Items of a long list that are tried.
_IMMUTABLE = {type(None), bool, int, float, str, bytes, range}
_PLAIN_PACKAGES = {"", "asyncpipe", "numpy", "cloudpickle", *sys.stdlib_module_names} - {"__main__"}
_USUAL_FILESYSTEMS = {"fsspec", "s3fs", "gcsfs", "adlfs", "huggingface_hub"}
_SCHEME = re.compile(r"(?:^|::)([\w+.-]+)(?=://|::)|^(/dev/(?:fd|stdin)|/proc/self)")


def why_impossible(last: Stage[Any]) -> str | None:
    """Why no host can run it."""
    for stage in last.chain():
        if isinstance(stage, QueueSource):
            return f"'{stage.name}' reads a queue of this process"
        if isinstance(getattr(stage, "executor", None), Executor):
            return f"'{stage.name}' runs in a pool of this process"
        for scheme in _schemes_of(stage) if isinstance(stage, FileSource) else ():
            if scheme == "memory" or scheme.startswith("/"):
                what = "memory://" if scheme == "memory" else scheme
                return f"'{stage.name}' reads {what}, which only this process has"
    return None


def users_code(last: Stage[Any]) -> str | None:
    """What of the user's a host would have to run."""
    lean = for_host(last, False, lambda *_: 0)
    for stage in lean.chain():
        if isinstance(stage, IterableSource):
            return f"'{stage.name}' is an iterable of yours"
        if isinstance(stage, Flatten):
            return f"'{stage.upstream.name}' may give pipelines, whose functions are not in workers"
        for name, value in own_fields(stage):
            is_function = name == "fn" and not _is_ours(value)
            if is_function or (name not in ("items", "patterns") and _holds_function(value)):
                if name == "fn" and stage.traits.runs is Runs.PROCESS:
                    return f"a cache below '{stage.name}' checks its function in this process"
                return f"'{stage.name}' calls a function of yours outside the workers"
    return None


def why_it_would_differ(last: Stage[Any]) -> str | None:
    """What a host could have only as a copy, or not at all. It is quick, and pickles nothing."""
    lean, held = for_host(last, False, lambda *_: 0), 0
    for (name, _), value in values_of(lean).items():
        if isinstance(value, Remembered) and value.lasts:
            return f"'{name}' keeps its items in this process"
        if not _is_shared_map(value):
            held += estimate_size(value)
        if held > _MOST_COPIED:
            return f"'{name}' holds data that would take over {_MOST_COPIED >> 20} MB to copy"
    if (stage_name := next((s.name for s in lean.chain() if _may_change(s)), None)) is not None:
        return f"'{stage_name}' reads data that this process may change, unlike a tuple's"
    if (stage_name := _gives_views(lean)) is not None:
        return f"'{stage_name}' gives views of a memory map, which a host would copy"
    tables = [s.name for s in lean.chain() if isinstance(s, (ReadParquet, ReadArrow, ReadColumns))]
    if tables and _has_arrow_extensions():
        return f"this process has Arrow extension types that may change what '{tables[0]}' gives"
    for stage, schemes in _stores(lean):
        if "hf" in schemes and "google.colab" in sys.modules:
            return f"'{stage}' reads the Hub, and only this process has Colab's secrets"
        for name in sorted(schemes):
            if name == "memory" or name.startswith("/") or _is_registered(name):
                what = name if name.startswith("/") else f"{name}://"
                return f"'{stage}' may read {what}, which only this process has"
    return None


def why_no_gain(last: Stage[Any]) -> str | None:
    """A gather runs without the GIL, and a host would have to copy each batch again."""
    working = [stage for stage in last.chain() if stage.traits.maps or stage.traits.files]
    if working and all(isinstance(stage, Collate) and stage.gathers for stage in working):
        return f"'{working[0].name}' only gathers rows, which a host would copy again"
    return None


def why_not_plain(last: Stage[Any]) -> str | None:
    """Pickles a sample of what the stages hold, to see if a host would need more than NumPy."""
    values = values_of(for_host(last, False, lambda *_: 0))
    values["fsspec", "conf"] = storage_parts(last).storage_defaults
    for (name, _), value in values.items():
        foreign: list[Any] = []

        def visit(code: Any, by_value: bool, foreign: list[Any] = foreign) -> None:
            if module_name_of(code).partition(".")[0] not in _PLAIN_PACKAGES:
                foreign.append(code)
                raise TypeError

        try:
            if type(value) in (list, tuple):
                value = value[:: len(value) // _SAMPLED + 1]
            RequestPickler(visit, References()).request(value)
        except Exception:
            what = (
                f"objects of {module_name_of(foreign[0])}" if foreign else "what can't be pickled"
            )
            return f"'{name}' holds {what}"
    return None


def storage_parts(last: Stage[Any]) -> Parts:
    """What the program has told fsspec, and this pipeline may need."""
    used = {name for _, schemes in _stores(last) for name in schemes if _is_registered(name)}
    registry = sys.modules.get("fsspec.registry")
    classes = {
        name: registry.registry.get(name) or registry.known_implementations[name]["class"]
        for name in sorted(used)
        if registry is not None
    }
    reads = any(map(_opens_urls, last.chain()))
    conf = getattr(sys.modules.get("fsspec.config"), "conf", {}) if reads else {}
    return Parts({}, classes, dict(conf))


def _is_ours(value: Any) -> bool:
    while isinstance(value, partial):
        value = value.func
    home = module_name_of(value) or type(value).__module__
    return home.startswith("asyncpipe.") and home != "asyncpipe.sources"  # `ap.read` takes any URL.


def _holds_function(value: Any) -> bool:
    """Whether it is, or wraps, a function that is neither ours nor one that only looks."""
    members: Any
    if isinstance(value, partial):
        members = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, type):
        return value.__module__.partition(".")[0] not in ("builtins", "numpy", "asyncpipe")
    elif _is_ours(value):
        members = *attributes_of(value), *(captured(value).values() if callable(value) else ())
    elif callable(value):
        return value is not len and type(value) is not operator.itemgetter
    elif isinstance(value, (dict, list, tuple)):
        members = islice(value.values() if isinstance(value, dict) else value, _SAMPLED)
    else:
        return False
    return any(map(_holds_function, members))


def _may_change(stage: Stage[Any]) -> bool:
    """Whether it reads data of which a host's copy would go stale within an epoch."""
    if isinstance(stage, SequenceSource):
        return not (_is_shared_map(stage.items) or _is_immutable(stage.items))
    return isinstance(stage, Join)


def _gives_views(stage: Stage[Any]) -> str | None:
    """The source whose rows may come out of this stage as they are, without a copy."""
    if isinstance(stage, SequenceSource) and _is_shared_map(stage.items):
        return stage.name
    if stage.traits.runs is Runs.PROCESS or isinstance(stage, Collate):
        return None
    return next(filter(None, map(_gives_views, stage.inputs)), None)


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return set(map(type, value)) <= _IMMUTABLE or all(map(_is_immutable, value))
    return type(value) in _IMMUTABLE or isinstance(value, PurePath)


def _is_shared_map(value: Any) -> bool:
    """Whether it is an array that a host would map too, so that each sees the other's writes."""
    if not isinstance(value, np.ndarray) or getattr(value, "mode", None) == "c":
        return False
    return References().reduce(value) is not NotImplemented


def _stores(last: Stage[Any]) -> Iterator[tuple[str, set[str]]]:
    """Each stage that opens URLs, and their schemes. If unknown, all those in use."""
    for stage in (step for each in last.chain() for step in each.steps if _opens_urls(step)):
        schemes = _schemes_of(stage)
        if not all(map(_gives_listed_files, stage.inputs)):
            schemes |= _schemes_in_use() | _descriptors_above(stage)
        for source in (s for part in stage.inputs for s in part.chain() if _is_list_of_urls(s)):
            schemes |= _schemes_in(map(str, cast(SequenceSource[Any], source).items))
        yield stage.name, schemes


def _opens_urls(stage: Stage[Any]) -> bool:
    return bool(stage.traits.files) or isinstance(stage, FileSource)


def _gives_listed_files(stage: Stage[Any]) -> bool:
    if not stage.inputs:
        return isinstance(stage, FileSource) or _is_list_of_urls(stage)
    return stage.traits.keeps_values and all(map(_gives_listed_files, stage.inputs))


def _is_list_of_urls(stage: Stage[Any]) -> bool:
    if not (isinstance(stage, SequenceSource) and type(stage.items) in (list, tuple)):
        return False
    return all(issubclass(kind, (str, PurePath)) for kind in set(map(type, stage.items)))


def _descriptors_above(reader: Stage[Any]) -> set[str]:
    """Paths such as /dev/stdin among the items of its sources, or in their members."""
    lists = (s.items for s in reader.chain() if isinstance(s, SequenceSource))
    items = (item for each in lists if type(each) in (list, tuple) for item in each)
    values = (v for item in items for v in (item if type(item) is tuple else (item,)))
    paths = (str(value) for value in values if isinstance(value, (str, PurePath)))
    return {path for path in paths if path.startswith(("/dev/fd", "/dev/stdin", "/proc/self"))}


def _schemes_of(stage: Stage[Any]) -> set[str]:
    options: Mapping[str, Any] = getattr(getattr(stage, "storage", None), "options", {})
    named: tuple[str, ...] = (
        f"{options.get('target_protocol', 'file')}://",
        str(options.get("fo", "")),
    )
    if isinstance(stage, IndexedReader) and stage.indexing.dir is not None:
        named += (stage.indexing.dir,)
    return _schemes_in(named) | _schemes_in(getattr(stage, "patterns", ()))


def _schemes_in(urls: Iterable[str]) -> set[str]:
    # There may be millions, with few beginnings. Only a chain has a scheme further on.
    texts = {p if "::" in p else p[: p.find("://") + 3 if "://" in p else 10] for p in urls}
    return {name for text in texts for found in _SCHEME.findall(text) for name in found if name}


def _schemes_in_use() -> set[str]:
    memory = getattr(sys.modules.get("fsspec.implementations.memory"), "MemoryFileSystem", None)
    loaded = set(getattr(sys.modules.get("fsspec.registry"), "registry", ())) - {"memory"}
    return loaded | ({"memory"} if memory is not None and memory.store else set())


def _is_registered(scheme: str) -> bool:
    """Whether its filesystem may be one that the program has registered."""
    if (registry := sys.modules.get("fsspec.registry")) is None:
        return False
    known, loaded = registry.known_implementations.get(scheme), registry.registry.get(scheme)
    if known is None:
        return loaded is not None
    home = known["class"] if loaded is None else loaded.__module__
    return re.split(r"[.:]", home)[0] not in _USUAL_FILESYSTEMS


def _has_arrow_extensions() -> bool:
    """pandas's own don't count, since they leave the values as they are."""
    kind = getattr(sys.modules.get("pyarrow"), "ExtensionType", None)
    homes = (each.__module__ for each in ([] if kind is None else kind.__subclasses__()))
    return any(not home.startswith(("pandas.", "pyarrow.")) for home in homes)
