"""Picks each field's decoder by its extension."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from asyncpipe import arguments, decoders
from asyncpipe.engine.fields import Field, get_field, with_field
from asyncpipe.errors import FormatError
from asyncpipe.formats import codecs
from asyncpipe.formats.kinds import KINDS
from asyncpipe.formats.records import MAX_INFLATED_BYTES, Member
from asyncpipe.storage.file import File

Decoder: TypeAlias = Callable[[bytes], Any]
Decoders: TypeAlias = Mapping[str, Decoder | None] | Decoder | None

_BYTES = (bytes, bytearray, memoryview)
_BY_CONTENT = {
    "image": re.compile(
        rb"\xff\xd8\xff|\x89PNG|GIF8|BM|II\*\0|MM\0\*|RIFF....WEBP|....ftypavif", re.S
    ),
    "audio": re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe2-\xfb]|FORM....AIF", re.S),
    "npy": re.compile(rb"\x93NUMPY"),
}


class Decode:
    """`decode`'s function."""

    def __init__(self, chosen: Decoders, field: Field | None, max_bytes: int | None) -> None:
        self._field = field
        self._limit = max_bytes or MAX_INFLATED_BYTES
        self._only = chosen if callable(chosen) else None
        if not (chosen is None or self._only or isinstance(chosen, Mapping)):
            raise TypeError(
                'decoders must be a dict such as {"jpg": ap.decoders.image("L")}, or a function, '
                f"not {type(chosen).__name__}."
            )
        self._chosen: dict[str, Decoder | None] = {}
        for name, decoder in chosen.items() if isinstance(chosen, Mapping) else ():
            if not isinstance(name, str):
                raise TypeError(f"The keys of decoders are extensions or fields, not {name!r}.")
            self._chosen[name.lower().removeprefix(".")] = _checked(name, decoder)
        _checked("decoders", self._only)
        self._defaults: dict[str, Decoder] = {
            kind: getattr(decoders, kind)() for kind in set(KINDS.values())
        } | {"npz": decoders.npz(max_bytes=self._limit)}

    def __call__(self, item: Any) -> Any:
        if self._field is not None:
            value = self._value(str(self._field), get_field(item, self._field), item, True)
            return with_field(item, self._field, value)
        if isinstance(item, Member):
            return replace(item, data=self._value(item.name.rpartition("/")[2], item.data, item))
        if isinstance(item, Mapping):
            return {name: self._value(str(name), value, item) for name, value in item.items()}
        if isinstance(item, _BYTES):
            return self._value("", item, None, True)
        raise TypeError(
            f"decode() takes dicts, members or bytes, not {type(item).__name__}. "
            + ("Put read_bytes() before it." if isinstance(item, File) else "Name a field=.")
        )

    def _value(self, name: str, value: Any, item: Any, required: bool = False) -> Any:
        if isinstance(value, dict) and value.keys() == {"bytes", "path"} and value["bytes"]:
            # How Hugging Face's datasets store an image or a sound in Parquet.
            decoded = self._value(name, value["bytes"], item, required)
            return value if decoded is value["bytes"] else decoded
        if not isinstance(value, _BYTES):
            if isinstance(value, File) and (required or self._find(name.lower())[1]):
                raise TypeError(f"{name!r} is a File. Put read_bytes(field={name!r}) first.")
            return value
        try:
            return self._decoded(name.lower(), value, required)
        except FormatError as error:
            key = f" of {item['__key__']!r}" if isinstance(item, dict) and "__key__" in item else ""
            error.args = (
                f"Can't decode {repr(name) if name else 'the bytes'}{key}. {error.args[0]}",
            )
            raise

    def _decoded(self, name: str, data: Any, required: bool) -> Any:
        if name.startswith("__"):
            return data
        named, decoder = self._find(name)
        if (decoder or not named) and "." in name and codecs.by_name(name) is not None:
            data = codecs.inflate(data, name, self._limit)
            if not named:
                named, decoder = self._find(name.rpartition(".")[0])
        if self._only is not None:
            return self._only(data)
        if not named and required:
            kind = next((kind for kind, magic in _BY_CONTENT.items() if magic.match(data)), None)
            if kind is None:
                raise FormatError(
                    f"They start {bytes(data[:16])!r}, which is no image, sound or array. Name "
                    "the decoder, as in decode(ap.decoders.json())."
                )
            decoder = self._find(kind)[1]
        return data if decoder is None else decoder(data)

    def _find(self, name: str) -> tuple[bool, Decoder | None]:
        """`seg.png` is looked up whole, then as `png`, and then as `image`."""
        while name not in self._chosen and "." in name:
            name = name.partition(".")[2]
        kind = KINDS.get(name, "")
        for table, key in ((self._chosen, name), (self._chosen, kind), (self._defaults, kind)):
            if key in table:
                return True, table[key]
        return False, None


def _checked(name: str, decoder: Any) -> Any:
    if any(decoder is getattr(decoders, maker) for maker in decoders.__all__):
        raise TypeError(f"Call it to get the decoder: ap.decoders.{decoder.__name__}().")
    if decoder is not None:
        arguments.function(f"The decoder for {name!r}", decoder)
    return decoder
