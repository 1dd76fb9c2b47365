"""Finds local files. Unlike `glob` and `os.walk`, it raises at a folder that it can't read."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

from asyncpipe.storage.backends.base import Entry
from asyncpipe.storage.listing.hidden import NameFilter
from asyncpipe.storage.urls import is_pattern


def find(pattern: str, name_filter: NameFilter) -> Iterator[Entry]:
    if os.path.isdir(pattern):
        yield from _walk(pattern, (), name_filter)
    elif os.path.exists(pattern) or not is_pattern(pattern):
        yield pattern, os.path.getsize(pattern)
    else:
        # Brackets in the name of a folder that exists, such as the current one, are no wildcard.
        root = next(folder for folder in Path(pattern).parents if folder.is_dir())
        segments = Path(pattern).relative_to(root).parts
        folders = pattern.endswith("/") and segments[-1] != "**"
        name_filter.dots = True  # A local glob left them out in state format 2 as well.
        yield from _match(str(root), segments + ("**",) * folders, (), name_filter)


def size_of(path: str) -> int | None:
    """None for a missing file or a broken link, which is left for its reader to report."""
    try:
        return os.path.getsize(path)
    except OSError:
        return None


def _walk(folder: str, above: tuple[str, ...], name_filter: NameFilter) -> Iterator[Entry]:
    """Follows links, but not round in a circle."""
    real = os.path.realpath(folder)
    if real not in above:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    if name_filter.keeps_file(entry.name):
                        yield entry.path, size_of(entry.path)
                elif name_filter.keeps_folder(entry.name):
                    yield from _walk(entry.path, (*above, real), name_filter)


def _match(
    folder: str, segments: tuple[str, ...], above: tuple[str, ...], name_filter: NameFilter
) -> Iterator[Entry]:
    segment, rest = segments[0], segments[1:]
    if segment == "**":
        if (real := os.path.realpath(folder)) in above:
            return
        yield from _match(folder, rest or ("*",), above, name_filter)
        segment, rest, above = "*", segments, (*above, real)
    for path, is_folder in _named(folder, segment):
        name = os.path.basename(path)
        if is_folder and rest and name_filter.keeps_folder(name, [segment]):
            yield from _match(path, rest, above, name_filter)
        elif not is_folder and not rest and name_filter.keeps_file(name, segment):
            yield path, size_of(path)


def _named(folder: str, segment: str) -> Iterator[tuple[str, bool]]:
    if not is_pattern(segment):
        if os.path.lexists(path := os.path.join(folder, segment)):
            yield path, os.path.isdir(path)
        return
    matches = re.compile(fnmatch.translate(segment)).match
    with os.scandir(folder) as entries:
        for entry in entries:
            if matches(entry.name):
                yield entry.path, entry.is_dir()
