"""Decoders for a Content-Encoding. Backends and the cache deal in the stored bytes."""

import importlib
import sys
import zlib
from collections.abc import Callable
from typing import Any

from asyncpipe.errors import FormatError, StorageError
from asyncpipe.storage.urls import name_of, redact

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_GZIP_MAGIC = b"\x1f\x8b"
# The extensions and magic numbers of files that are themselves compressed.
_COMPRESSED_FILES = {
    "gzip": ((".gz", ".gzip", ".tgz"), _GZIP_MAGIC),
    "zstd": ((".zst", ".zstd", ".tzst"), b"\x28\xb5\x2f\xfd"),
}


class _Brotli:
    """Gives brotli's decompressor the interface of zlib's."""

    unused_data = b""

    def __init__(self) -> None:
        self._stream = importlib.import_module("brotli").Decompressor()
        self.decompress = self._stream.process

    @property
    def eof(self) -> bool:
        return bool(self._stream.is_finished())


_DECOMPRESSORS: dict[str, Callable[[bytes], Any]] = {
    "gzip": lambda _: zlib.decompressobj(31),
    # With zlib's header, as the standard says, or bare, as some servers send it.
    "deflate": lambda head: zlib.decompressobj(15 if head[0] & 15 == 8 else -15),
    "br": lambda _: _Brotli(),
    "zstd": lambda _: importlib.import_module(_ZSTD).ZstdDecompressor(),
}


class ContentDecoder:
    def __init__(self, coding: str, url: str) -> None:
        self._coding = coding
        self._what = f"{redact(url)} has Content-Encoding: {coding}"
        self._frame: Any = None

    def feed(self, data: bytes) -> bytes:
        pieces, is_gzip = [], self._coding == "gzip"  # Zeros may pad the end of a gzip member.
        try:
            while data := data if self._frame or not is_gzip else data.lstrip(b"\0"):
                self._frame = self._frame or _DECOMPRESSORS[self._coding](data)
                pieces.append(self._frame.decompress(data))
                if not self._frame.eof:
                    break
                data, self._frame = self._frame.unused_data, None
        except ModuleNotFoundError as error:
            package = _ZSTD if self._coding == "zstd" else error.name
            message = f"{self._what}, which needs a package: pip install {package}"
            raise StorageError(message) from error
        except Exception as error:
            raise FormatError(f"{self._what}, but does not decode as that ({error}).") from error
        return b"".join(pieces)

    def end(self) -> None:
        if self._frame is not None:
            raise FormatError(f"{self._what}, and is cut short.")


def codings(header: str) -> list[str]:
    """The header's encodings, outermost first. Ignores words such as `aws-chunked` and `utf-8`."""
    words = (word.strip().removeprefix("x-") for word in reversed(header.lower().split(",")))
    return [word for word in words if word in _DECOMPRESSORS]


def decode(data: bytes, header: str, url: str) -> bytes:
    """A whole object's content."""
    names = codings(header)
    for name in [] if _is_mislabelled(data, names) else names:
        data = (decoder := ContentDecoder(name, url)).feed(data)
        decoder.end()
    return data


def _is_mislabelled(head: bytes, names: list[str]) -> bool:
    """Uploads often set the header on every file, compressed or not, and stores never check."""
    return names[:1] == ["gzip"] and not _GZIP_MAGIC.startswith(head[:2])


def should_decode(head: bytes, names: list[str], url: str) -> bool:
    """False if the header is wrong, or only repeats what a name such as `a.gz` says."""
    if not head or _is_mislabelled(head, names):
        return False
    endings, magic = _COMPRESSED_FILES.get(names[0], ((), b""))
    if names[1:] or not name_of(url).lower().endswith(endings):
        return True
    decoder = ContentDecoder(names[0], url)
    pieces = (decoder.feed(head[at : at + 1024]) for at in range(0, len(head), 1024))
    return next(filter(None, pieces), b"").startswith(magic)
