"""JSON to values, by the standard library: it takes `NaN`, and integers of any size."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from asyncpipe.errors import FormatError
from asyncpipe.formats.lines import NO_RECORD, RecordParser
from asyncpipe.formats.records import Bad

MAX_DEPTH = 200  # Well short of where pickling, comparing or collating the value would overflow.
_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
_LINE = re.compile(r"[^\s\ufeff][^\r\n]*")
_JSONL_NAME = re.compile(r"\.(jsonl|jsonlines|[nl]djson|jl)\b", re.IGNORECASE)
_MAX_PREAMBLE_LINES = 100
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))


def parse_json(text: str) -> Any:
    """Raises a `FormatError` whose message follows a subject: "is not JSON"."""
    # `find` is many times quicker than `count`.
    nests = len(text) > MAX_DEPTH and ("[" in text or text.find("{", 1) > 0)
    if nests and text.count("[") + text.count("{") > MAX_DEPTH:
        outside_strings = "".join(_ESCAPE.sub("", text).split('"')[::2]).encode(errors="replace")
        steps = np.frombuffer(outside_strings.translate(_STEPS).replace(b"\0", b""), np.int8)
        if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise FormatError(f"is nested more than {MAX_DEPTH} levels deep")
    try:
        value, end = _scan(text, 0)  # Without the half of `loads` that looks for white space.
        if end == len(text):
            return value
    except (StopIteration, ValueError):
        pass
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FormatError(f"is not JSON ({error.msg}: character {error.pos + 1})") from None
    except ValueError as error:  # Python's limit on the digits of an integer.
        raise FormatError(f"holds a number that is too long ({error})") from None


class NotJsonLines(FormatError):
    """The file is sound but the reader is wrong, so `on_error="skip"` does not pass over it."""


def check_json_lines(head: str, name: str, last: bool) -> bool:
    """Raises if the file is one JSON value. False asks for more, unless `head` is the `last`."""
    lines = list(islice(_after_preamble(head), 4))
    if not lines or lines[0][0] not in "[{":
        return True
    is_array = lines[0][0] == "["
    if len(lines) == 1:
        if is_array and not last:
            return False
        # An array on one line looks like a shard with one row. Its name decides, if it can.
        is_dump = ".json" in name.lower() or lines[0][1:].lstrip().startswith("{")
        one_value = is_array and is_dump and not _JSONL_NAME.search(name)
    elif lines[0] in ("[", "{") and lines[1][0] != lines[0]:
        one_value = True
    elif _reach(lines[0]) <= len(lines[0]):
        return True
    elif len(lines) < 4 and not last:
        return False
    else:
        # A row that is merely cut can't go on through two more rows, which have no commas.
        text = "\n".join(lines[:3])
        reach = _reach(text)
        one_value = 0 < reach <= len(text) or (reach > len(text) and len(lines) > 2)
    if one_value:
        what = "one JSON array" if is_array else "a JSON object that is spread over several lines"
        raise NotJsonLines(
            f"It is {what}, and not JSONL, which has one whole value on each line. Read it with "
            f"read_bytes().{'flat_map' if is_array else 'map'}(json.loads), or convert it with "
            f"jq -c '{'.[]' if is_array else '.'}'."
        )
    return True


def _after_preamble(head: str) -> Iterator[str]:
    """Its lines, without any comment, log or `data = ` that comes before the JSON."""
    lines = (found[0].rstrip() for found in _LINE.finditer(head))
    for line in islice(lines, _MAX_PREAMBLE_LINES):
        if line.endswith(("[", "{")) and line[0] not in "[{":
            line = line[-1]
        # The last line may be cut anywhere, so that nothing shows it to be JSON.
        if _reach(line) >= len(line) or (line[0] in "[{" and head.rstrip().endswith(line)):
            return chain([line], lines)
    return iter(())


def _reach(text: str) -> int:
    """Where the first value ends: past the end of `text` if it goes on, and 0 if it is no JSON."""
    try:
        return json.JSONDecoder().raw_decode(text)[1]
    except json.JSONDecodeError as error:
        return len(text) + 1 if error.pos >= len(text) else 0
    except (ValueError, RecursionError):
        return 0


class JsonLines(RecordParser):
    def feed(self, line: str | Bad, number: int) -> Any:
        if isinstance(line, Bad):
            return line
        line = line.removeprefix("\ufeff")  # Files that were joined each bring their own.
        if not line or line.isspace():
            return NO_RECORD
        try:
            return parse_json(line)
        except FormatError as error:
            spread = line.strip() in ("[", "{") or line.rstrip().endswith(",")
            hint = " JSONL has one whole value on each line." if spread else ""
            return Bad(f"Line {number} {error.args[0]}.{hint}")
