"""Finds where each record of a text file lies, and parses one from just those bytes."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncpipe.formats.lines import NO_RECORD, LineParser, RecordParser
from asyncpipe.formats.record_index import entry
from asyncpipe.formats.records import BadRecord

_PAST_THE_HEAD = 1 << 48  # A line number for where the true one is unknown. No error shows it.


class TextFormat(NamedTuple):
    encoding: str
    newline: str
    limit: int
    parser: RecordParser

    def lines_from(self, offset: int) -> LineParser:
        return LineParser(
            offset, offset and _PAST_THE_HEAD, self.encoding, self.newline, self.limit
        )

    def record_in(self, data: bytes, offset: int) -> Any:
        """`data` must be the very bytes that a scan has found a good record in."""
        end, parser = self.newline.encode(self.encoding), self.parser
        if offset and self.encoding == "utf-8" and data.find(end) == len(data) - 1:
            return parser.feed(data[:-1].decode(), _PAST_THE_HEAD)
        lines, record = self.lines_from(offset), NO_RECORD
        for line in (*lines.feed(data), *lines.close()):
            record = parser.feed(line, lines.number)
        return record


class SpanScanner:
    """Gives an index entry for each record, whose tag is the CRC-32 of its bytes."""

    def __init__(self, format: TextFormat, offset: int = 0) -> None:
        self.lines = format.lines_from(offset)
        self._parser = format.parser
        self._end = format.newline.encode(format.encoding)
        self._start = self._crc = 0

    def feed(self, chunk: bytes | None) -> Iterator[bytes | BadRecord]:
        """None is the file's end."""
        lines, parser, end = self.lines, self._parser, b"" if chunk is None else self._end
        start, crc, crc32 = self._start, self._crc, zlib.crc32
        for line in lines.close() if chunk is None else lines.feed(chunk):
            if not parser.within_a_record:
                start, crc = lines.offset - len(lines.data) - len(end), 0
            crc = crc32(end, crc32(lines.data, crc))
            if (record := parser.feed(line, lines.number)) is not NO_RECORD:
                yield (
                    record if type(record) is BadRecord else entry(start, lines.offset - start, crc)
                )
        self._start, self._crc = start, crc
        if chunk is None and (unfinished := parser.close()) is not None:
            yield unfinished


def scan_whole_records(job: tuple[TextFormat, int, bytes]) -> tuple[bytes, int] | None:
    """The entries and the count of lines in a piece from the middle of a file, for a worker.

    It guesses that the piece begins with a record. None unless all of it is then good records.
    """
    format, offset, data = job
    scanner, entries = SpanScanner(format, offset), []
    for found in scanner.feed(data):
        if isinstance(found, BadRecord):
            return None
        entries.append(found)
    if format.parser.within_a_record or scanner.lines.offset != offset + len(data):
        return None
    return b"".join(entries), scanner.lines.number - _PAST_THE_HEAD
