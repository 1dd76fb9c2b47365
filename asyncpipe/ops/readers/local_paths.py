"""Whether the files that a source names are all on this machine's own disks."""

import os
import weakref
from operator import itemgetter
from typing import Any

from asyncpipe.engine.fields import Field
from asyncpipe.engine.stage import Stage, without_probes
from asyncpipe.ops.indexed import View
from asyncpipe.ops.sources.files import Files, FileSource
from asyncpipe.ops.sources.image_folder import ImageFolder
from asyncpipe.ops.sources.sequence import SequenceSource
from asyncpipe.storage.reading.local_disks import is_on_local_disk
from asyncpipe.storage.urls import is_local, normalise

# Each list's paths when it was last looked at, and their folder. Every plan asks again.
_known: weakref.WeakKeyDictionary[Stage[Any], tuple[list[Any], str | None]]
_known = weakref.WeakKeyDictionary()


def source_of(stage: Stage[Any]) -> Stage[Any]:
    """The nearest stage, from this one up, that does more than pick items."""
    stage = without_probes(stage)
    return source_of(stage.upstream) if isinstance(stage, View) else stage


def are_on_local_disks(source: Stage[Any], field: Field | None) -> bool:
    folder = None
    if isinstance(source, FileSource) and source.storage.options:
        return False  # Options travel with each file, and may not pickle.
    if isinstance(source, ImageFolder) and field == "image":
        folder = source.root if is_local(source.root) else None
    elif isinstance(source, Files) and field is None:
        folder = source.folder
    elif isinstance(source, SequenceSource) and type(source.items) in (list, tuple):
        folder = _folder_of_list(source, field)
    return folder is not None and is_on_local_disk(folder)


def _folder_of_list(source: SequenceSource[Any], field: Field | None) -> str | None:
    try:
        paths = list(source.items if field is None else map(itemgetter(field), source.items))
        known = _known.get(source)
        if known is None or known[0] != paths:
            known = _known[source] = paths, _common_folder(list(map(os.fspath, paths)))
    except Exception:  # They are not all paths. The reader will say which is not.
        return None
    return known[1]


def _common_folder(paths: list[str]) -> str | None:
    folders = {path[: path.rfind("/") + 1] for path in paths}
    if not all(map(is_local, folders)):
        return None
    return os.path.commonpath(list(map(normalise, folders)))
