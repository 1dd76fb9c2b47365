"""What every parser shares: the bad record, and the limits on a record's size."""

from dataclasses import dataclass
from typing import Any

from asyncpipe.errors import FormatError

# Defaults, which `Storage(max_record_bytes=)` overrides.
MAX_MEMBER_BYTES = 1 << 30
MAX_INFLATED_BYTES = 256 << 20
MAX_LINE_BYTES = 64 << 20
# A line or row over the limit is skipped. If it goes on for this much more, so is the whole file.
MAX_OVERRUN_BYTES = 128 << 20


@dataclass(frozen=True)
class Member:
    """A file in an archive. `url` is the archive's."""

    name: str
    data: Any  # Bytes, until `decode` replaces them.
    url: str

    def __repr__(self) -> str:
        data = f"<{len(self.data)} bytes>" if isinstance(self.data, bytes) else repr(self.data)
        return f"Member({self.name!r}, {data}, {self.url!r})"


@dataclass(frozen=True)
class BadRecord:
    """Takes the place of a record that can't be read, when the records after it still can."""

    reason: str
    text: str = ""  # As much of a line as could be decoded.


def too_large(what: str, limit: int) -> str:
    return (
        f"{what} is over the limit of {limit:,} bytes. If that is as it should be, raise the "
        "limit: storage=ap.Storage(max_record_bytes=...)."
    )


def in_file(url: str, reason: str) -> FormatError:
    return FormatError(f"Can't read {url}. {reason}")
