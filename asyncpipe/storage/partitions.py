"""The columns that folders such as `year=2024/` stand for, by pyarrow's rules for Hive's layout.

pyarrow's own parser would have to be imported for any listing, and hold every path at once.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from asyncpipe.storage.urls import is_http, split_chain

_NULL = "__HIVE_DEFAULT_PARTITION__"
_DECIMAL = re.compile(r"(-?)0*([0-9]{1,10})")
_HEX = re.compile(r"0[xX][0-9a-fA-F]{1,8}")
_CHOICE = re.compile(r"[*?[{]")
_MAX_COLUMNS = 100  # Each `File` holds them all.


class Partition(NamedTuple):
    """The partition columns that a file's folders add to its rows."""

    values: dict[str, int | str | None]
    problem: str | None = None  # Why the files can't be read as one table.
    integers: tuple[str, ...] = ()  # The columns of integers, which a None does not show.


class Partitioning:
    """Learns the columns and their types from all the files, so that each file gives the same."""

    def __init__(self, root: str) -> None:
        self.problem: str | None = None
        # The `key=value` folders to skip. Counted, since a listing may spell the root differently.
        self._above = sum("=" in folder for folder in root.split("/"))
        self._is_integer: dict[str, bool] = {}

    def add(self, url: str) -> None:
        if "=" not in url and "%3" not in url:
            return
        for key, text in self._pairs(url) if self.problem is None else ():
            fits = text is None or _integer(text) is not None
            self._is_integer[key] = self._is_integer.get(key, True) and fits
            if "\ufffd" in f"{key}{text}":
                self.problem = f"The partition {key}={text} is not UTF-8. Rename its folder."
        if len(self._is_integer) > _MAX_COLUMNS:
            self.problem = (
                f"The folders named key=value make over {_MAX_COLUMNS} partition columns. To read "
                "the files without any, give their paths to ap.source()."
            )

    def of(self, url: str) -> Partition | None:
        if self.problem is not None:
            return Partition({}, self.problem)
        if not self._is_integer:
            return None
        texts = dict(reversed(list(self._pairs(url))))  # Of two with one key, the first counts.
        values: dict[str, int | str | None] = {}
        for key, is_integer in self._is_integer.items():
            text = texts.get(key)
            values[key] = _integer(text) if is_integer and text is not None else text
        integers = tuple(key for key, is_integer in self._is_integer.items() if is_integer)
        return Partition(values, None, integers)

    def _pairs(self, url: str) -> Iterator[tuple[str, str | None]]:
        named = [folder for folder in _path(url).split("/")[:-1] if "=" in folder]
        for folder in named[self._above :]:
            key, text = map(unquote, folder.split("=", 1))
            yield key, None if text == _NULL else text


def root_of(patterns: Sequence[str], in_a_list: bool) -> str:
    """The path below which `key=value` folders become columns."""
    start = _path(os.path.commonprefix([min(patterns), max(patterns)]))  # noqa: RUF071
    if not in_a_list and (not _CHOICE.search(start) or os.path.exists(patterns[0])):
        return start
    # A glob or a list selects files from a table, whose root may be further up.
    folders = _CHOICE.split(start)[0].split("/")[:-1]
    while folders and "=" in folders[-1]:
        folders.pop()
    return "/".join(folders)


def _path(url: str) -> str:
    link = split_chain(url)[1]
    return unquote(link.partition("?")[0]) if is_http(link) else link.partition("?versionId=")[0]


def _integer(text: str) -> int | None:
    """As Arrow parses an `int32`."""
    if _HEX.fullmatch(text):
        return int.from_bytes(int(text, 16).to_bytes(4), signed=True)
    found = _DECIMAL.fullmatch(text)
    return number if found and -(2**31) <= (number := int(found[1] + found[2])) < 2**31 else None
