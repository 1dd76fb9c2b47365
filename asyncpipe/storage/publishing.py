"""A new object, which appears under its name only when it is whole. Every call here blocks."""

import os
import tempfile
from contextlib import suppress
from typing import Any

from asyncpipe.storage.file import Storage
from asyncpipe.storage.urls import is_local

# Where an upload is invisible until it is complete. Elsewhere it goes by way of a hidden name.
_ATOMIC_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https", "hf", "oci")


class Upload:
    """Written to a local file first, so that a failed upload can be made again."""

    def __init__(self, url: str, storage: Storage) -> None:
        self.url = url
        self._storage = storage
        folder = os.path.dirname(url) if is_local(url) else tempfile.gettempdir()
        os.makedirs(folder, exist_ok=True)
        self._path = os.path.join(folder, _hidden_name())
        self.file = open(self._path, "xb")  # noqa: SIM115 - `close` closes it

    def publish(self) -> None:
        self.file.flush()
        if is_local(self.url):
            os.fsync(self.file.fileno())
            os.replace(self._path, self.url)
            return
        fs, path = _locate(self.url, self._storage)
        if self.url.partition("://")[0] in _ATOMIC_SCHEMES:
            fs.put_file(self._path, path)
            return
        folder = path[: path.rfind("/") + 1]
        if folder.strip("/"):
            fs.makedirs(folder.rstrip("/"), exist_ok=True)
        hidden = folder + _hidden_name()
        try:
            fs.put_file(self._path, hidden)
            fs.mv(hidden, path)
        except BaseException:
            with suppress(Exception):
                fs.rm_file(hidden)
            raise

    def close(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        with suppress(OSError):  # What it could not flush is no longer wanted.
            self.file.close()


def exists(url: str, storage: Storage) -> bool:
    if is_local(url):
        return os.path.exists(url)
    try:
        fs, path = _locate(url, storage)
        return bool(fs.exists(path))
    except Exception:
        return False  # The right to write does not bring the right to look.


def _locate(url: str, storage: Storage) -> tuple[Any, str]:
    import fsspec

    fs, path = fsspec.core.url_to_fs(url, **storage.options)
    fs.invalidate_cache()
    return fs, path


def _hidden_name() -> str:
    return f".asyncpipe-{os.urandom(8).hex()}.part"
