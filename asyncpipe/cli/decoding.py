"""Decodes samples as the commands do, and finds the fields that no decoder takes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from asyncpipe import decoders
from asyncpipe.decoders._audio.ffmpeg import check_sound
from asyncpipe.decoders._clips.container import NoTrackError
from asyncpipe.decoders._fields import Decode
from asyncpipe.formats.records import Member
from asyncpipe.formats.signatures import identify

_TINY = 2, 2


def preview(sample: Any) -> Any:
    return _decoded(sample, _ends_of)


def check(sample: Any, decode: bool = True) -> tuple[str | None, frozenset[str]]:
    """Only its URL and its unchecked fields, so that a worker does not send the values back."""
    decoded = _decoded(sample, _all_of) if decode else sample
    url = sample.get("__url__") if isinstance(sample, dict) else None
    return url, frozenset(fields_with_bytes(decoded))


def fields_with_bytes(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Member):
        yield from fields_with_bytes(value.data, kind_of_file(value.name))
    elif isinstance(value, bytes):
        yield name or "the records"
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from fields_with_bytes(part, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list):
        for part in value:
            yield from fields_with_bytes(part, name)


def kind_of_file(name: str) -> str:
    stem, dot, extension = name.rpartition("/")[2].rpartition(".")
    return f"*.{extension.lower()}" if stem and dot else "files without an extension"


def _decoded(sample: Any, video: Any) -> Any:
    if not isinstance(sample, (Mapping, Member)):
        return sample
    decode = Decode({"video": video}, None, None)
    return _by_content(decode(sample), decode)


def _by_content(value: Any, decode: Decode) -> Any:
    """For fields whose names say nothing, such as a TFRecord's `image/encoded`."""
    if isinstance(value, bytes) and identify(value)[0] in ("image", "audio", "video", "npy"):
        return decode(value)
    if type(value) is dict:
        return {key: _by_content(part, decode) for key, part in value.items()}
    return [_by_content(part, decode) for part in value] if type(value) is list else value


def _ends_of(data: bytes) -> Any:
    try:
        return decoders.video(2)(data)
    except NoTrackError:
        return decoders.audio()(data)


def _all_of(data: bytes) -> None:
    """Decodes every frame and all the sound, and keeps next to nothing of them."""
    try:
        decoders.video(size=_TINY)(data)
    except NoTrackError:
        return check_sound(data)
    with suppress(NoTrackError):
        check_sound(data)
    return None
