"""Text, JSON and class numbers."""

from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.json_text import parse_json
from asyncpipe.formats.lines import by_mark


def decode_text(data: bytes, encoding: str | None = None) -> str:
    encoding = encoding or by_mark(bytes(data[:4])) or "utf-8"
    try:
        return str(data, encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise FormatError(
            f"It is not {encoding} text ({error}). Name its encoding, as in "
            'ap.decoders.text("cp1252").'
        ) from None


def decode_json(data: bytes) -> Any:
    text = decode_text(data)
    try:
        return parse_json(text)
    except FormatError as error:
        raise FormatError(f"It {error.args[0]}.") from None


def decode_integer(data: bytes) -> int:
    try:
        return int(decode_text(data))
    except ValueError:
        raise FormatError(f"It is not an integer: {bytes(data[:40])!r}.") from None
