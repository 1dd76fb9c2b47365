"""Encodes items as the bytes of a tar shard or a JSONL file."""

import dataclasses
import io
import json
import operator
import tarfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncpipe.engine.extras import need
from asyncpipe.formats import codecs
from asyncpipe.formats.kinds import KINDS
from asyncpipe.formats.records import Member
from asyncpipe.formats.tar.parser import BLOCK
from asyncpipe.formats.tar.samples import split_name

_NOT_FIELDS = ("__key__", "__url__", "__local_path__")  # The last is the `webdataset` package's.
_JPEG_QUALITY = 95
_AUDIO_FORMATS = {"audio": ("WAV", None), "aif": ("AIFF", None), "opus": ("OGG", "OPUS")}
_LOSSLESS_AUDIO = ("WAV", "AIFF", "FLAC")


class JsonlEncoder:
    ending = b""

    def encode(self, item: Any) -> bytes:
        return _json(item) + b"\n"


class TarEncoder:
    """Refuses keys and fields that would not be read back as they were."""

    ending = bytes(2 * BLOCK)

    def __init__(self) -> None:
        self._count = 0
        self._last_key: str | None = None

    def encode(self, item: Any) -> bytes:
        if isinstance(item, Member):
            return _member(item.name, _field(item.name.rpartition("/")[2].lower(), item.data))
        if not isinstance(item, Mapping):
            raise TypeError(f"write_tar() takes dicts of fields, not {type(item).__name__}")
        key = str(item.get("__key__", f"{self._count:09}"))
        if split_name(f"{key}.x") != (key, "x") or "\0" in key:
            raise ValueError(f"the last part of a __key__ can't be empty or hold a dot: {key!r}")
        if key == self._last_key:
            raise ValueError(f"two samples in a row have the __key__ {key!r}, and would merge")
        self._count, self._last_key = self._count + 1, key
        fields = {name: item[name] for name in item if name not in _NOT_FIELDS}
        names = {name.lower() for name in fields if isinstance(name, str) and name}
        if not fields or len(names) < len(fields) or any("/" in n or "\0" in n for n in names):
            raise ValueError(
                "a sample needs fields whose names have no slash, and differ in more than case, "
                f"not {list(fields)}"
            )
        members = (_member(f"{key}.{name}", _field(name.lower(), v)) for name, v in fields.items())
        return b"".join(members)


def _member(name: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(name)  # With no date or owner, so equal data gives equal shards.
    header.size = len(data)
    return b"".join([header.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, bytes(-len(data) % BLOCK)])


def _field(name: str, value: Any) -> bytes:
    """Bytes are written as they are, and anything else as its extension says."""
    codec = codecs.by_name(name) if "." in name else None
    is_bytes = isinstance(value, (bytes, bytearray, memoryview))
    if is_bytes and (codec is None or bytes(value[: codecs.MAGIC_BYTES]).startswith(codec.magics)):
        return bytes(value)
    if codec is not None:
        compressor = codec.compressor()
        plain = _field(name.rpartition(".")[0], value)
        return bytes(compressor.compress(plain) + compressor.flush())
    extension = name.rpartition(".")[2]
    kind, file = KINDS.get(extension), io.BytesIO()
    if kind == "json":
        return _json(value)
    if isinstance(value, str) and kind in (None, "text", "cls"):
        return value.encode()
    if kind == "cls":
        return b"%d" % operator.index(value)
    if kind == "npy":
        np.save(file, np.asarray(value), allow_pickle=False)
    elif kind == "npz":
        arrays: dict[str, Any] = {key: np.asarray(array) for key, array in value.items()}
        if any(array.dtype.hasobject for array in arrays.values()):
            raise TypeError(f"the field {name!r} holds objects, which would have to be pickled")
        if taken := arrays.keys() & {"file", "allow_pickle"}:
            raise ValueError(
                f"NumPy can't save an array named {min(taken)!r}; rename it in {name!r}"
            )
        np.savez(file, **arrays)
    elif kind == "image":
        pillow = need("PIL.Image", "Writing images")
        image = value if isinstance(value, pillow.Image) else pillow.fromarray(_pixels(value))
        form = pillow.registered_extensions().get(f".{extension}", "PNG")
        if image.mode == "I" and form != "TIFF":  # Pillow would clip it.
            low, high = image.getextrema()
            if low < 0 or high > (0xFFFF if form in ("PNG", "PPM") else 0xFF):
                raise ValueError(f"{name!r} has values from {low} to {high}. Use .tif or .npy")
        image.save(file, form, **({"quality": _JPEG_QUALITY} if form in ("JPEG", "WEBP") else {}))
    elif kind == "audio" and isinstance(value, tuple):
        form, subtype = _AUDIO_FORMATS.get(extension, (extension, None))
        write = need("soundfile", "Writing audio").write
        samples = np.asarray(value[0])
        if form.upper() in _LOSSLESS_AUDIO:
            subtype = _subtype(name, samples, form.upper())
        write(file, samples, value[1], subtype, format=form)
    else:
        raise TypeError(
            f"the field {name!r} is {type(value).__name__}. Make it bytes, or end its name in an "
            "extension that says how to write it, such as .json, .cls, .npy or .png"
        )
    return file.getvalue()


def _pixels(image: Any) -> Any:
    """An array for Pillow: HWC, or HW for one channel. A tensor is taken as CHW if C <= 4."""
    array = np.asarray(image)
    if hasattr(image, "detach") and array.ndim == 3 and len(array) <= 4:
        array = array.transpose(1, 2, 0)
    return array[..., 0] if array.shape[2:] == (1,) else array


def _subtype(name: str, samples: Any, form: str) -> str:
    """The narrowest sample format that loses nothing. FLAC has none wider than 24 bits."""
    is_integer = samples.dtype.kind == "i"
    scaled = samples / (2.0 ** (8 * samples.itemsize - 1) if is_integer else 1.0)
    if scaled.min(initial=0) >= -1 and scaled.max(initial=0) < 1:
        for bits in (16, 24):
            if not (scaled * 2 ** (bits - 1) % 1).any():
                return f"PCM_{bits}"
    if form != "FLAC":
        return "PCM_32" if is_integer else "FLOAT"
    if not (peak := np.abs(scaled).max()) <= 1:
        raise ValueError(f"{name!r} peaks at {peak:.3g}, and FLAC ends at 1. Scale it, or use .wav")
    return "PCM_24"


def _json(value: Any) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, default=_jsonable).encode()
    except UnicodeEncodeError:  # Half of a surrogate pair can only be written as an escape.
        return json.dumps(value, default=_jsonable).encode()


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"JSON has no form for {type(value).__name__}. Convert it in a map() first")
