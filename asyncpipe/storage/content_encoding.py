"""Undoes HTTP's Content-Encoding, which some servers apply even when asked not to."""

import gzip
import importlib
import zlib
from collections.abc import Callable

from asyncpipe.errors import FormatError, StorageError
from asyncpipe.storage.urls import redact


def _zstd(data: bytes) -> bytes:
    """Frame by frame, since its stream reader takes a cut for the end."""
    parts = []
    while data:
        frame = importlib.import_module("zstandard").ZstdDecompressor().decompressobj()
        parts.append(frame.decompress(data))
        if not frame.eof:
            raise EOFError("it is cut short")
        data = frame.unused_data
    return b"".join(parts)


_DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.decompress,
    # With zlib's header, as the standard says, or bare, as some servers send it.
    "deflate": lambda data: zlib.decompress(data, 15 if data[0] & 15 == 8 else -15),
    "br": lambda data: importlib.import_module("brotli").decompress(data),
    "zstd": _zstd,
}


def decode(data: bytes, encoding: str, url: str) -> bytes:
    if not data or encoding not in _DECODERS:
        return data
    what = f"{redact(url)} has Content-Encoding: {encoding}"
    try:
        return _DECODERS[encoding](data)
    except ModuleNotFoundError as error:
        raise StorageError(f"{what}, which needs a package: pip install {error.name}") from error
    except Exception as error:
        raise FormatError(f"{what}, but does not decode as that ({error}).") from error
