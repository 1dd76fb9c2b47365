"""Finds local files. Unlike `glob` and `os.walk`, it raises at a folder that it can't read."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

from asyncpipe.storage.backend import Entry
from asyncpipe.storage.urls import is_pattern


def find(pattern: str) -> Iterator[Entry]:
    if os.path.isdir(pattern):
        yield from _walk(pattern, ())
    elif os.path.exists(pattern) or not is_pattern(pattern):
        yield pattern, os.path.getsize(pattern)
    else:
        # Brackets in the name of a folder that exists, such as the current one, are no wildcard.
        root = next(folder for folder in Path(pattern).parents if folder.is_dir())
        segments = Path(pattern).relative_to(root).parts
        folders = pattern.endswith("/") and segments[-1] != "**"
        yield from _match(str(root), segments + ("**",) * folders, ())


def size_of(path: str) -> int | None:
    """None for a missing file or a broken link, which is left for its reader to report."""
    try:
        return os.path.getsize(path)
    except OSError:
        return None


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[Entry]:
    """Follows links, but not round in a circle."""
    real = os.path.realpath(folder)
    if real not in above:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from _walk(entry.path, (*above, real))
                else:
                    yield entry.path, size_of(entry.path)


def _match(folder: str, segments: tuple[str, ...], above: tuple[str, ...]) -> Iterator[Entry]:
    """As a shell matches: a wildcard passes over hidden names."""
    segment, rest = segments[0], segments[1:]
    if segment == "**":
        if (real := os.path.realpath(folder)) in above:
            return
        yield from _match(folder, rest or ("*",), above)
        segment, rest, above = "*", segments, (*above, real)
    for path, is_folder in _named(folder, segment):
        if is_folder and rest:
            yield from _match(path, rest, above)
        elif not is_folder and not rest:
            yield path, size_of(path)


def _named(folder: str, segment: str) -> Iterator[tuple[str, bool]]:
    if not is_pattern(segment):
        if os.path.lexists(path := os.path.join(folder, segment)):
            yield path, os.path.isdir(path)
        return
    matches = re.compile(fnmatch.translate(segment)).match
    with os.scandir(folder) as entries:
        for entry in entries:
            if matches(entry.name) and (entry.name[0] != "." or segment[0] == "."):
                yield entry.path, entry.is_dir()
