"""What the container parsers return. For a file that is cut short they raise `EOFError`."""

from typing import NamedTuple

_MP3_MARGIN = 2 * 1152  # A Xing header may count its own frame, and the decoder has a delay.


class Segment(NamedTuple):
    """Bytes that libsndfile decodes to their end."""

    data: bytes
    frames: int | None = None  # The true count, if libsndfile's own would be wrong.
    padded: int = 0  # Pad `data` with zeros to this size before decoding.
    exact: bool = True  # Whether decoding fewer frames than expected is an error.

    def check(self, decoded: int, expected: int) -> None:
        if decoded < expected - (0 if self.exact else _MP3_MARGIN):
            raise EOFError(f"only {decoded:,} of its {expected:,} samples can be decoded")
