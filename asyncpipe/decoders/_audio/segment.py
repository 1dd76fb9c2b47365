"""What the container parsers return. For a file that is cut short they raise `EOFError`."""

from typing import NamedTuple


class Segment(NamedTuple):
    """Bytes that libsndfile decodes to their end."""

    data: bytes
    frames: int | None = None  # The true count, if libsndfile's own would be wrong.
    padded: int = 0  # Pad `data` with zeros to this size before decoding.
    exact: bool = True  # Whether decoding fewer frames than expected is an error.
