"""The limit on the size of decoded sound."""

from asyncpipe.errors import FormatError


def check_size(samples: int, own_rate: int, rate: int | None, max_bytes: int) -> None:
    """`samples` counts those of all channels, before they are resampled to `rate`."""
    if 4 * samples * max(1, (rate or 0) / own_rate) > max_bytes:
        raise FormatError(
            "Decoded, it is over the limit. If that is as it should be, raise "
            "ap.decoders.audio(max_bytes=...)."
        )
