"""Samples as text that is safe to print."""

from collections.abc import Iterator, Mapping
from typing import Any

from asyncpipe.errors import escaped
from asyncpipe.formats.records import Member

_PREVIEW = 60
_MAX_FIELDS = 50


def fields_of(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Member):
        return {"name": sample.name, "data": sample.data}
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}
    return {"value": sample}


def sample_lines(sample: Any, decoded: Any) -> Iterator[str]:
    """Each field's name, type, size and start, or what its bytes decode to."""
    rows, values = [], fields_of(decoded)
    fields = fields_of(sample)
    for name, value in list(fields.items())[:_MAX_FIELDS]:
        result = values.get(name, value)
        changed = type(result) is not type(value)
        shown = f"-> {type(result).__name__} {_preview(result)}" if changed else _preview(value)
        rows.append([escaped(name)[:_PREVIEW], type(value).__name__, _size(value), escaped(shown)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
    if len(fields) > _MAX_FIELDS:
        yield f"  and {len(fields) - _MAX_FIELDS:,} more fields"


def _size(value: Any) -> str:
    units: dict[type, str] = {bytes: "byte", str: "character", list: "item", dict: "field"}
    return counted(len(value), units[type(value)]) if type(value) in units else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _preview(value: Any) -> str:
    if hasattr(value, "sample_rate"):
        return f"{_preview(value.samples)} at {value.sample_rate} Hz"
    if hasattr(value, "shape"):
        return f"{value.dtype} {value.shape}"
    text = repr(value[: 2 * _PREVIEW] if isinstance(value, (bytes, str, list)) else value)
    return text if len(text) <= _PREVIEW else f"{text[: _PREVIEW - 3]}..."
