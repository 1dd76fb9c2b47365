"""What is known about a downloaded copy. A note holds while the copy's size and date do.

It is an extended attribute, or a hidden file beside the copy where the filesystem has none.
"""

import os
from contextlib import suppress

VERIFIED = "verified.1"  # Its checksum.
WHOLE = "whole.1"  # That its first extracted folder lacks no member.
VERSION = "version.1"  # The hashes of its object's version, in each of its forms.


def read_note(path: str, topic: str) -> str | None:
    try:
        data = os.getxattr(path, f"user.asyncpipe.{topic}")
    except (OSError, AttributeError):
        try:
            with open(beside(path, topic), "rb") as file:
                data = file.read()
        except OSError:
            return None
    text, stamp = data.decode(errors="replace"), _stamp(path)
    return text.removesuffix(stamp) if text.endswith(stamp) else None


def write_note(path: str, descriptor: int, topic: str, text: str) -> None:
    """Of the open file, since another process may put a new one at `path` at any time."""
    data = (text + _stamp(descriptor)).encode()
    try:
        os.setxattr(descriptor, f"user.asyncpipe.{topic}", data)
    except (OSError, AttributeError):
        with suppress(OSError), open(beside(path, topic), "wb") as file:
            file.write(data)


def _stamp(file: str | int) -> str:
    status = os.stat(file)
    return f" {status.st_size} {status.st_mtime_ns}"


def beside(path: str, topic: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.asyncpipe-{topic}")
