"""Finds local files. Unlike `glob` and `os.walk`, it raises at a folder that it can't read."""

import os
import stat
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from asyncpipe.storage.backends.base import Entry, Named
from asyncpipe.storage.listing.hidden import NameFilter
from asyncpipe.storage.urls import is_pattern


def find(pattern: str, name_filter: NameFilter) -> Iterator[Named]:
    entries: Iterable[Entry]
    if os.path.isdir(pattern):
        entries = _match(pattern, ("**",), (), name_filter)
    elif os.path.exists(pattern) or not is_pattern(pattern):
        entries = [(pattern, os.path.getsize(pattern))]
    else:
        # Brackets in the name of a folder that exists, such as the current one, are no wildcard.
        root = next(folder for folder in Path(pattern).parents if folder.is_dir())
        segments = Path(pattern).relative_to(root).parts
        folders = pattern.endswith("/") and segments[-1] != "**"
        name_filter.dots = True  # A local glob left out dot files in state format 2 as well.
        entries = _match(str(root), segments + ("**",) * folders, (), name_filter)
    yield from ((entry[0].removeprefix(pattern), entry) for entry in entries)


def look_at(path: str) -> tuple[bool, int | None]:
    """Whether it is a folder, and its size. A missing file is left for its reader to report."""
    try:
        found = os.stat(path)
    except OSError:
        return False, None
    return stat.S_ISDIR(found.st_mode), found.st_size


def _match(
    folder: str, segments: tuple[str, ...], above: tuple[str, ...], name_filter: NameFilter
) -> Iterator[Entry]:
    """`above` has the real paths that `**` has entered, so that a loop of links ends."""
    segment, rest = segments[0], segments[1:]
    is_last = not rest
    if segment == "**":
        if (real := os.path.realpath(folder)) in above:
            return
        if rest:  # It may match no folder at all.
            yield from _match(folder, rest, above, name_filter)
        segment, rest, above = "*", segments, (*above, real)
    for name, path, is_folder in _children(folder, segment):
        if not is_folder:
            if is_last and name_filter.keeps_file(name, segment):
                yield path, look_at(path)[1]
        elif rest and name_filter.keeps_folder(name, [segment]):
            yield from _match(path, rest, above, name_filter)


def _children(folder: str, segment: str) -> Iterator[tuple[str, str, bool]]:
    if not is_pattern(segment):
        if os.path.lexists(path := os.path.join(folder, segment)):
            yield segment, path, os.path.isdir(path)
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if segment == "*" or fnmatchcase(entry.name, segment):
                yield entry.name, entry.path, entry.is_dir()
