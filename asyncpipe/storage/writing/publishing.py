"""A new object, which appears under its name only when it is whole. Every call here blocks."""

import os
import tempfile
from contextlib import suppress
from typing import Any

from asyncpipe.storage.file import Storage
from asyncpipe.storage.urls import is_local, split_chain

# Stores where an upload is invisible until complete. Elsewhere it first gets a hidden name.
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

    def publish(self, url: str) -> None:
        """Uploads it to `url`, which is its final URL or a hidden one in the same folder."""
        self.file.flush()
        if is_local(url):
            os.fsync(self.file.fileno())
            os.replace(self._path, url)
            return
        fs, path = _locate(url, self._storage)
        if url.partition("://")[0] in _ATOMIC_SCHEMES:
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
        with suppress(OSError):  # Data that it can't flush is no longer wanted.
            self.file.close()


class Replacement:
    """New objects, which wait under hidden names until all of them can replace the `old` ones."""

    def __init__(self, old: list[str], storage: Storage) -> None:
        self._old = list(old)
        self._storage = storage
        self._hidden: dict[str, str] = {}
        self._begun = False

    def hidden_url(self, url: str) -> str:
        before, link, after = split_chain(url)
        hidden = before + link[: link.rfind("/") + 1] + _hidden_name() + after
        return self._hidden.setdefault(url, hidden)

    def commit(self) -> None:
        """Deletes the old ones first, so that no reader sees a mix. It is safe to retry."""
        while self._old:
            remove(self._old[-1], self._storage)
            self._old.pop()
            self._begun = True
        for url, hidden in list(self._hidden.items()):
            _rename(hidden, url, self._storage)
            del self._hidden[url]

    def discard(self) -> None:
        """Deletes the new ones, unless an old one is gone and they are the only complete set."""
        for hidden in () if self._begun else list(self._hidden.values()):
            with suppress(Exception):
                remove(hidden, self._storage)


def remove(url: str, storage: Storage) -> None:
    with suppress(FileNotFoundError):
        if is_local(url):
            os.unlink(url)
        else:
            fs, path = _locate(url, storage)
            fs.rm_file(path)


def _rename(source: str, target: str, storage: Storage) -> None:
    if is_local(source):
        os.replace(source, target)
        return
    (fs, path), new_path = _locate(source, storage), _locate(target, storage)[1]
    # The last try succeeded, but its reply was lost.
    if not fs.exists(path) and fs.exists(new_path):
        return
    if source.partition("://")[0] in _ATOMIC_SCHEMES:  # Their `mv` would take `[` for a glob.
        fs.cp_file(path, new_path)
        fs.rm_file(path)
    else:
        fs.mv(path, new_path)


def exists(url: str, storage: Storage) -> bool:
    if is_local(url):
        return os.path.exists(url)
    try:
        fs, path = _locate(url, storage)
        return bool(fs.exists(path))
    except Exception:
        return False  # Credentials that may write need not be allowed to read.


def _locate(url: str, storage: Storage) -> tuple[Any, str]:
    import fsspec

    fs, path = fsspec.core.url_to_fs(url, **storage.options)
    fs.invalidate_cache()
    return fs, path


def _hidden_name() -> str:
    return f".asyncpipe-{os.urandom(8).hex()}.part"
