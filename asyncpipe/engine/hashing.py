"""The hash behind seeds, names and keys. Stored formats depend on it, so it can't be changed."""

from __future__ import annotations

import hashlib


def blake2(data: bytes = b"", *, size: int) -> hashlib.blake2b:
    # A FIPS build refuses BLAKE2 unless told that it protects nothing.
    return hashlib.blake2b(data, digest_size=size, usedforsecurity=False)
