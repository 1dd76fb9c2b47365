"""Long lists of URLs, packed: as Python objects, a million would cost hundreds of megabytes."""

import heapq
import os
from array import array
from collections.abc import Iterable, Iterator
from operator import itemgetter

from asyncpipe.storage.backends.base import Entry

_BLOCK = 64
_RUN = 20_000


class PackedEntries:
    """A list of entries. Each block of 64 URLs stores their common prefix only once."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._starts: list[str] = []
        self._text = bytearray()
        self._offsets = array("q", [0])
        self._sizes = array("q")
        self._loose: list[Entry] = []
        for entry in entries:
            self.append(entry)

    def __len__(self) -> int:
        return len(self._sizes) + len(self._loose)

    def __getitem__(self, index: int) -> Entry:
        if index >= len(self._sizes):
            return self._loose[index - len(self._sizes)]
        rest = self._text[self._offsets[index] : self._offsets[index + 1]]
        size = self._sizes[index]
        url = self._starts[index // _BLOCK] + rest.decode(errors="surrogatepass")
        return url, None if size < 0 else size

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))

    def append(self, entry: Entry) -> None:
        self._loose.append(entry)
        if len(self._loose) == _BLOCK:
            start = os.path.commonprefix([url for url, _ in self._loose])  # noqa: RUF071
            self._starts.append(start)
            for url, size in self._loose:
                self._text += url[len(start) :].encode(errors="surrogatepass")
                self._offsets.append(len(self._text))
                self._sizes.append(-1 if size is None else size)
            self._loose = []


class EntrySorter:
    """A merge sort by URL, whose sorted runs are packed to save memory."""

    def __init__(self) -> None:
        self._runs: list[PackedEntries] = []
        self._loose: list[Entry] = []

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._loose.append(entry)
            if len(self._loose) == _RUN:
                self._runs.append(PackedEntries(self._take_loose()))

    def sorted(self) -> Iterator[Entry]:
        """Drops duplicates, since an index page may link to a file that its subfolder lists too."""
        last = None
        for entry in heapq.merge(*self._runs, self._take_loose(), key=itemgetter(0)):
            if entry[0] != last:
                yield entry
            last = entry[0]

    def _take_loose(self) -> list[Entry]:
        loose, self._loose = self._loose, []
        return sorted(loose, key=itemgetter(0))
