"""What the walkers of audio containers give. For a file that is cut they raise `EOFError`."""

from typing import NamedTuple


class Stream(NamedTuple):
    """Bytes that libsndfile decodes to their end."""

    data: bytes
    frames: int | None = None  # Where libsndfile's own count would be wrong.
    padded: int = 0  # The size to fill it up to.
    exact: bool = True  # Whether fewer frames than counted are a fault.
