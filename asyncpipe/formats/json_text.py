"""JSON to values, by the standard library: it takes `NaN`, and integers of any size."""

import json
import re
from typing import Any

import numpy as np

from asyncpipe.errors import FormatError
from asyncpipe.formats.lines import NO_RECORD, RecordParser
from asyncpipe.formats.records import Bad

MAX_DEPTH = 200  # Well short of where pickling, comparing or collating the value would overflow.
_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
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
