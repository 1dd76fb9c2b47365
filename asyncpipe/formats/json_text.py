"""Parses JSON and JSONL. It uses the standard library, which accepts `NaN` and huge integers."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from asyncpipe.errors import FormatError
from asyncpipe.formats.lines import NO_RECORD, RecordParser
from asyncpipe.formats.records import BadRecord

MAX_DEPTH = 200  # Well short of where pickling, comparing or collating the value would overflow.
_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
_LINE = re.compile(r"[^\s\ufeff][^\r\n]*")
JSONL_NAME = re.compile(r"\.(jsonl|jsonlines|[nl]djson|jl)\b", re.IGNORECASE)
_MAX_PREAMBLE_LINES = 100
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))


class JsonSyntaxError(FormatError):
    """As opposed to valid JSON that is over a limit."""


def parse_json(text: str) -> Any:
    """A `FormatError`'s message lacks a subject, as in "is not JSON". The caller adds it."""
    # Measure the depth only if there are enough brackets. `find` rules most text out fastest.
    nests = len(text) > MAX_DEPTH and ("[" in text or text.find("{", 1) > 0)
    if nests and text.count("[") + text.count("{") > MAX_DEPTH:
        outside_strings = "".join(_ESCAPE.sub("", text).split('"')[::2]).encode(errors="replace")
        steps = np.frombuffer(outside_strings.translate(_STEPS).replace(b"\0", b""), np.int8)
        if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise FormatError(f"is nested more than {MAX_DEPTH} levels deep")
    try:
        value, end = _scan(text, 0)  # Twice as fast as `loads`, which also skips white space.
        if end == len(text):
            return value
    except (StopIteration, ValueError):
        pass
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise JsonSyntaxError(f"is not JSON ({error.msg}: character {error.pos + 1})") from None
    except ValueError as error:  # Python's limit on the digits of an integer.
        raise FormatError(f"holds a number that is too long ({error})") from None


class NotJsonLines(FormatError):
    """The file is valid but needs another reader, so `on_error="skip"` does not skip it."""


def check_json_lines(head: str, name: str, last: bool) -> bool:
    """Raises if the file is a single JSON value and not JSONL. Returns False if `head` is too short
    to tell, which it never does when `last` says that no longer head is available."""
    lines = list(islice(_after_preamble(head), 4))
    if not lines or lines[0][0] not in "[{":
        return True
    is_array = lines[0][0] == "["
    if len(lines) == 1:
        if is_array and not last:
            return False
        # An array on one line looks like a shard with one row. Its name decides, if it can.
        is_dump = ".json" in name.lower() or lines[0][1:].lstrip().startswith("{")
        one_value = is_array and is_dump and not JSONL_NAME.search(name)
    elif lines[0] in ("[", "{") and lines[1][0] != lines[0]:
        one_value = True
    elif value_end(lines[0]) <= len(lines[0]):
        return True
    elif len(lines) < 4 and not last:
        return False
    else:
        # The first line is incomplete. It is a cut row, unless the next two lines continue it.
        text = "\n".join(lines[:3])
        end = value_end(text)
        one_value = 0 < end <= len(text) or (end > len(text) and len(lines) > 2)
    if one_value:
        what = "one JSON array" if is_array else "a JSON object that is spread over several lines"
        raise NotJsonLines(
            f"It is {what}, and not JSONL, which has one whole value on each line. Use read_json()."
        )
    return True


def _after_preamble(head: str) -> Iterator[str]:
    """The non-blank lines, from the first that looks like JSON. Skips a comment or `data = `."""
    lines = (found[0].rstrip() for found in _LINE.finditer(head))
    for line in islice(lines, _MAX_PREAMBLE_LINES):
        if line.endswith(("[", "{")) and line[0] not in "[{":
            line = line[-1]
        # `head` may end in the middle of its last line, which then need not parse.
        if value_end(line) >= len(line) or (line[0] in "[{" and head.rstrip().endswith(line)):
            return chain([line], lines)
    return iter(())


def value_end(text: str) -> int:
    """Where the first value ends: past the end of `text` if it goes on, and 0 if it is no JSON."""
    try:
        return json.JSONDecoder().raw_decode(text)[1]
    except json.JSONDecodeError as error:
        return len(text) + 1 if error.pos >= len(text) else 0
    except (ValueError, RecursionError):
        return 0


class JsonLinesParser(RecordParser):
    def feed(self, line: str | BadRecord, number: int) -> Any:
        if isinstance(line, BadRecord):
            return line
        line = line.removeprefix("\ufeff")  # Concatenated files each start with a byte order mark.
        if not line or line.isspace():
            return NO_RECORD
        try:
            return parse_json(line)
        except FormatError as error:
            spread = line.strip() in ("[", "{") or line.rstrip().endswith(",")
            hint = " JSONL has one whole value on each line." if spread else ""
            return BadRecord(f"Line {number} {error.args[0]}.{hint}")
