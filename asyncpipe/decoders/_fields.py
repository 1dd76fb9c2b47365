"""Finds the bytes in a sample, in its lists and nested dicts too, and decodes them."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncpipe.decoders._causes import wrong_kind
from asyncpipe.decoders._choice import (
    EVERY_FIELD,
    NOT_ASYNC,
    Choice,
    Decoders,
    extension_of,
    is_compressed,
)
from asyncpipe.engine.fields import Field, get_field, with_field
from asyncpipe.errors import FormatError, UsageError
from asyncpipe.formats import codecs
from asyncpipe.formats.records import MAX_INFLATED_BYTES, Member
from asyncpipe.storage.file import File

__all__ = ["Decode", "Decoders"]

_BYTES = (bytes, bytearray, memoryview)
_SCALARS = frozenset({str, int, float, bool})


class _Place(NamedTuple):
    """Where in a sample a value is."""

    name: str  # With the names of the dicts around it, as in `views.left.jpg`.
    keys: tuple[str, ...]  # Of the decoders that were asked for and fit it. The first wins.
    required: bool = False  # Whether its content has to say what it is, if its name doesn't.
    strict: bool = False  # Whether it was named, so that anything but bytes is a mistake.


_Visit: TypeAlias = Callable[[_Place, Any, Any], Any]  # Is given a value, and its sample.


class Decode:
    """`decode`'s function."""

    def __init__(self, chosen: Decoders, field: Field | None, max_bytes: int | None) -> None:
        self._field = field
        self._limit = max_bytes or MAX_INFLATED_BYTES
        self._choice = Choice(chosen, self._limit)
        self._everywhere = (EVERY_FIELD,) * (EVERY_FIELD in self._choice.asked)
        self._has_paths = any("." in key for key in self._choice.asked)

    @property
    def wanted(self) -> frozenset[str]:
        """The keys that were given a function."""
        return frozenset(key for key, fn in self._choice.asked.items() if fn is not None)

    def __call__(self, item: Any) -> Any:
        return self._sample(item, self._value)

    def survey(self, item: Any) -> dict[str, tuple[str, ...]]:
        """Without decoding: the keys that fit each field that has bytes, or a file, or nothing."""
        found: dict[str, tuple[str, ...]] = {}

        def note(place: _Place, value: Any, _: Any) -> Any:
            keys = place.keys
            if not keys and place.required and isinstance(value, File):
                keys = self._choice.keys_for(value.url.lower().rpartition("/")[2])
            elif not keys and place.required and isinstance(value, _BYTES):
                keys = self._choice.keys_for(extension_of(value) or "")
            if isinstance(value, (*_BYTES, File)) or (keys and _is_absent(value)):
                found[place.name] = found.get(place.name, ()) + keys
            return value

        self._sample(item, note)
        return found

    def _sample(self, item: Any, visit: _Visit) -> Any:
        if self._field is not None:
            place = _Place(name := str(self._field), self._keys_for(name), True, True)
            value = self._walk(place, get_field(item, self._field), item, visit)
            return with_field(item, self._field, value)
        if isinstance(item, Member):
            place = self._place(item.name.rpartition("/")[2])
            return replace(item, data=self._walk(place, item.data, item, visit))
        if isinstance(item, Mapping):
            return {
                name: value
                if type(value) in _SCALARS and not self._choice.asked
                else self._walk(self._place(str(name)), value, item, visit)
                for name, value in item.items()
            }
        if isinstance(item, (*_BYTES, File)):
            return visit(_Place("", self._everywhere, required=True), item, None)
        raise TypeError(
            f"decode() takes dicts, members or bytes, not {type(item).__name__}. Name a field=."
        )

    def _place(self, name: str) -> _Place:
        lower, keys = name.lower(), self._keys_for(name)
        if lower.startswith("__") and lower not in keys:
            return _Place(name, ())
        # A key that stands for a kind may well meet a field like `img` that holds a name.
        return _Place(name, keys, strict=bool(keys) and f".{keys[0]}." in f".{lower}.")

    def _keys_for(self, name: str) -> tuple[str, ...]:
        return self._choice.keys_for(name.lower()) or self._everywhere

    def _walk(self, place: _Place, value: Any, item: Any, visit: _Visit) -> Any:
        """The very same object if nothing in it was decoded."""
        if type(value) is np.ndarray and value.dtype == object:  # As pandas holds a list.
            listed = value.tolist()
            return value if (made := self._walk(place, listed, item, visit)) is listed else made
        if isinstance(value, _BYTES) or not isinstance(value, (list, tuple, Mapping)) or not value:
            return visit(place, value, item)
        if isinstance(value, Mapping):
            if value.keys() == {"bytes", "path"}:
                # How Hugging Face's datasets store an image or a sound in Parquet.
                data = value["path"] if value["bytes"] is None else value["bytes"]
                return value if (decoded := visit(place, data, item)) is data else decoded
            parts = [
                part
                if type(part) in _SCALARS and not self._has_paths
                else self._walk(self._inside(place, key), part, item, visit)
                for key, part in value.items()
            ]
            same = all(map(operator.is_, parts, value.values()))
            return value if same else dict(zip(value, parts, strict=True))
        if not place.strict and _SCALARS.issuperset(map(type, value)):
            return value
        parts = [self._walk(place, part, item, visit) for part in value]
        if all(map(operator.is_, parts, value)):
            return value
        if hasattr(value, "_fields"):
            return type(value)(*parts)
        return parts if isinstance(value, list) else tuple(parts)

    def _inside(self, outer: _Place, key: Any) -> _Place:
        """A field of a nested dict has its own decoder, or else the one for the whole dict."""
        name = f"{outer.name}.{key}"
        own = self._choice.keys_for(name.lower())
        return _Place(name, own + outer.keys, outer.required, own[:1] == (name.lower(),))

    def _value(self, place: _Place, value: Any, item: Any) -> Any:
        if not isinstance(value, _BYTES):
            self._check_other(place, value)
            return value
        try:
            return self._decoded(place, value)
        except FormatError as error:
            key = f" of {item['__key__']!r}" if isinstance(item, dict) and "__key__" in item else ""
            what = repr(place.name) if place.name else "the bytes"
            error.args = (f"Can't decode {what}{key}. {error.args[0]}",)
            raise

    def _check_other(self, place: _Place, value: Any) -> None:
        name, keys = place.name, place.keys
        if keys and self._choice.asked[keys[0]] is None:
            return
        if isinstance(value, File):
            if not name:
                raise TypeError("decode() takes bytes, not a File. Put read_bytes() before it.")
            if place.required or keys not in ((), (EVERY_FIELD,)) or self._default(name):
                raise TypeError(f"{name!r} is a File. Put read_bytes(field={name!r}) first.")
        elif place.strict and not _is_absent(value):
            read = f"If it is a path, put read_bytes(field={name!r}) first. " * (type(value) is str)
            raise TypeError(
                f"{name!r} holds a {type(value).__name__}, and its decoder takes bytes. {read}"
                f"To call a function on it as it is, use map(fn, field={name!r})."
            )

    def _default(self, name: str) -> Any:
        return None if name.startswith("__") else self._choice.default_for(name.lower())

    def _decoded(self, place: _Place, data: Any) -> Any:
        name, keys, asked = place.name.lower(), place.keys, self._choice.asked
        if name.startswith("__") and not (keys or place.required):
            return data
        decoder = asked[keys[0]] if keys else self._default(name)
        # `None` for the whole name, or for its compression, leaves the bytes as they are stored.
        left = bool(keys) and decoder is None and f".{name}".endswith(f".{keys[0]}")
        if is_compressed(name) and not left:
            data = codecs.inflate(data, name, self._limit)
        if place.required and not keys and decoder is None:
            if (extension := extension_of(data)) is None:
                raise wrong_kind(data, "an image, a sound or an array") or FormatError(
                    f"They start {bytes(data[:16])!r}, which is no image, sound or array. Name "
                    "the decoder, as in decode(ap.decoders.json())."
                )
            keys = self._choice.keys_for(extension)
            decoder = asked[keys[0]] if keys else self._default(extension)
        value = data if decoder is None else decoder(data)
        if keys and inspect.isawaitable(value):
            if inspect.iscoroutine(value):
                value.close()
            raise UsageError(NOT_ASYNC)
        return value


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, (list, tuple, Mapping)) and not value)
