"""The error for bytes that are of another format than their decoder reads."""

from asyncpipe.errors import FormatError
from asyncpipe.formats.signatures import describe


def wrong_kind(data: bytes, wanted: str, *expected: str) -> FormatError | None:
    """None if the format is not recognised, or is one of the `expected` kinds."""
    if not len(data):
        return FormatError(f"It is not {wanted}: it is empty.")
    if (cause := describe(data, *expected)) is None:
        return None
    if "not support" in cause:  # Such as HEIC, for which "it is not an image" would be wrong.
        return FormatError(f"It is {cause}.")
    if describe(data, "image", "audio", "npy") is None:  # Drop their advice to call decode().
        cause = f"{cause.partition('. ')[0]}, and needs another decoder"
    return FormatError(f"It is not {wanted}: it starts {bytes(data[:16])!r}. It is {cause}.")
