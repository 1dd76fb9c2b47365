"""The hash behind seeds, names and keys. Stored formats depend on it, so it can't be changed."""

# Not hashlib's, which on Red Hat's FIPS builds is OpenSSL's and takes no digest size.
from _blake2 import blake2b


def blake2(data: bytes = b"", *, size: int) -> blake2b:
    # A FIPS build refuses BLAKE2 unless told that it protects nothing.
    return blake2b(data, digest_size=size, usedforsecurity=False)
