"""Metadata about a downloaded copy, valid while the copy's size and date are unchanged.

It is kept in extended attributes, or in hidden sidecar files where the filesystem has none.
"""

import os
from contextlib import suppress

VERIFIED = "verified.1"  # The checksum that it was found to have.
WHOLE = "whole.1"  # Present if its first extracted folder is known to be complete.
VERSION = "version.1"  # The hashes of its object's version, and of that version's alias.


def read_metadata(path: str, key: str) -> str | None:
    try:
        data = os.getxattr(path, f"user.asyncpipe.{key}")
    except (OSError, AttributeError):
        try:
            with open(sidecar_path(path, key), "rb") as file:
                data = file.read()
        except OSError:
            return None
    text, suffix = data.decode(errors="replace"), _suffix(path)
    return text.removesuffix(suffix) if text.endswith(suffix) else None


def write_metadata(path: str, descriptor: int, key: str, text: str) -> None:
    """Writes to the open file, since another process may replace the one at `path` at any time."""
    data = (text + _suffix(descriptor)).encode()
    try:
        os.setxattr(descriptor, f"user.asyncpipe.{key}", data)
    except (OSError, AttributeError):
        with suppress(OSError), open(sidecar_path(path, key), "wb") as file:
            file.write(data)


def _suffix(file: str | int) -> str:
    status = os.stat(file)
    return f" {status.st_size} {status.st_mtime_ns}"


def sidecar_path(path: str, key: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.asyncpipe-{key}")
