"""Whether a downloaded copy is still good: by its checksum, or by its object's version."""

import hashlib
import io
import os
import re
from typing import Any, NamedTuple

from asyncpipe.engine.log import logger, warn
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import Info
from asyncpipe.storage.backends.content_encoding import codings
from asyncpipe.storage.client import Stream
from asyncpipe.storage.download.metadata import VERIFIED, VERSION, read_metadata, write_metadata
from asyncpipe.storage.reading.transfer import digest
from asyncpipe.storage.urls import redact
from asyncpipe.storage.versions import look_up


class Checksum(NamedTuple):
    algorithm: str
    digest: str

    @classmethod
    def parse(cls, text: object) -> "Checksum":
        if not isinstance(text, str):
            raise TypeError(f'A checksum is a string such as "sha256:9f86...", not {text!r}.')
        algorithm, _, digest = text.strip().lower().partition(":")
        known = algorithm in hashlib.algorithms_guaranteed and not algorithm.startswith("shake")
        length = 2 * new_hasher(algorithm).digest_size if known else 0
        if not known or not re.fullmatch(f"[0-9a-f]{{{length}}}", digest):
            detail = f" with {length} hex digits" if known else ""
            raise ValueError(f'A checksum looks like "sha256:9f86..."{detail}, not {text!r}.')
        return cls(algorithm, digest)

    def matches(self, path: str) -> bool:
        """Hashes the file, unless it has been verified since it last changed."""
        if read_metadata(path, VERIFIED) != str(self):
            with open(path, "rb") as file:
                if file_digest(file, self.algorithm) != self.digest:
                    return False
                write_metadata(path, file.fileno(), VERIFIED, str(self))
        return True

    def __str__(self) -> str:
        return f"{self.algorithm}:{self.digest}"


async def is_fresh(stream: Stream, path: str, checksum: Checksum | None) -> bool:
    """Whether the copy can be used without taking its lock, under which any hashing is done."""
    ctx, url = stream.ctx, redact(stream.file.url)
    if checksum is not None:
        if await ctx.threads.run(read_metadata, path, VERIFIED) == str(checksum):
            return True
        return await ctx.threads.run(lambda: not _can_replace(path) and checksum.matches(path))
    try:
        info = await look_up(ctx, stream.stats, stream.file)
    except StorageError as error:
        _warn_unchecked(stream, path, error.args[0])
        return True
    if info is None:
        raise StorageError(
            f"{url} no longer exists. To go on with its copy, give checksum=, or read {path}."
        )
    fresh = await ctx.threads.run(_has_version, path, info)
    if fresh is None and not await ctx.threads.run(_can_replace, path):
        _warn_unchecked(stream, path, "Its version is not known, and its folder is read-only")
        return True
    if not info.has_version and ctx.memo.first_time("unversioned download"):
        logger.warning(
            "%s has no ETag or date, so it is fetched again to see whether it has changed. "
            "download(checksum=) saves that.",
            url,
        )
    return bool(fresh)


def _has_version(path: str, info: Info) -> bool | None:
    """Whether the copy is of this version, or None if only fetching it again can tell."""
    is_decoded = bool(codings(info.encoding))  # Then its size and MD5 are not the copy's.
    if not is_decoded and info.size not in (None, os.path.getsize(path)):
        return False
    if not info.has_version:
        return None
    if recorded := read_metadata(path, VERSION):
        saved, now = recorded.split(), _version_hashes(info)
        return saved[0] in now or now[0] in saved
    # Most ETags are the MD5 of the object.
    etag = re.fullmatch(r'"?([0-9a-f]{32})"?', info.version)
    with open(path, "rb") as file:
        if etag is None or is_decoded or file_digest(file, "md5") != etag[1]:
            return None
        record_version(path, file.fileno(), info)
    return True


def _version_hashes(info: Info) -> list[str]:
    return [digest(form) for form in (info.version, info.alias) if form is not None]


def _warn_unchecked(stream: Stream, path: str, reason: str) -> None:
    if not (warned := stream.ctx.once("unchecked downloads", list[str])):
        warned.append(path)
        warn(
            f"{path} is used although it may be out of date, as is any other copy that can't be "
            f"checked. {reason.rstrip('.')}."
        )


def record_version(path: str, descriptor: int, info: Info) -> None:
    write_metadata(path, descriptor, VERSION, " ".join(_version_hashes(info)))


def file_digest(file: io.BufferedReader, algorithm: str) -> str:
    return str(hashlib.file_digest(file, lambda: new_hasher(algorithm)).hexdigest())


def _can_replace(path: str) -> bool:
    return os.access(os.path.dirname(path), os.W_OK)


def new_hasher(algorithm: str) -> Any:
    return hashlib.new(algorithm, usedforsecurity=False)
