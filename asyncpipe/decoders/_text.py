"""Text, JSON and class numbers."""

from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.json_text import parse_json
from asyncpipe.formats.lines import choose_encoding
from asyncpipe.formats.signatures import SIGNATURE_BYTES, describe, identify


def decode_text(data: bytes, encoding: str | None = None) -> str:
    head = bytes(data[:SIGNATURE_BYTES])
    if head.startswith((b"version ", b"/annex/", b".git/", b"../")):  # A quick test for a pointer.
        kind, phrase = identify(head)
        if kind == "pointer":
            raise FormatError(f"It is {phrase}.")
    try:
        encoding = choose_encoding(head, encoding)
        return str(data, encoding).removeprefix("\ufeff")
    except FormatError as error:
        raise _failure(data, error.args[0]) from None
    except UnicodeError as error:
        way_out = 'Name its encoding, as in ap.decoders.text(encoding="cp1252") or json(encoding=).'
        raise _failure(data, f"It is not {encoding} text ({error}). {way_out}", "html") from None


def decode_json(data: bytes, encoding: str | None = None) -> Any:
    text = decode_text(data, encoding)
    try:
        return parse_json(text)
    except FormatError as error:
        raise _failure(data, f"It {error.args[0]}.") from None


def decode_integer(data: bytes) -> int:
    try:
        return int(decode_text(data))
    except ValueError:
        raise _failure(data, f"It is not an integer: {bytes(data[:40])!r}.") from None


def _failure(data: bytes, otherwise: str, *expected: str) -> FormatError:
    phrase = describe(data, *expected)
    return FormatError(f"It is {phrase}." if phrase else otherwise)
