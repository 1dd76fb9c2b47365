"""Audio, through libsndfile, which by itself would take a cut file for a shorter one."""

import io
import re
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asyncpipe.errors import FormatError
from asyncpipe.extras import need

_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_OPEN_ENDED = 0x7FFF0000  # A writer to a pipe can't know the length, and states one this large.
_OGG_HEADER = 27
_OGG_LAST_PAGE = 4


class Audio(NamedTuple):
    samples: npt.NDArray[np.float32]
    sample_rate: int


def decode(data: bytes, rate: int | None, mono: bool, max_bytes: int) -> Audio:
    soundfile = need("soundfile", "Decoding audio")
    if data[:4] == b"OggS" and not _ogg_is_whole(bytes(data)):
        raise FormatError(f"The audio is cut short at byte {len(data)}.")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            growth = max(1.0, (rate or 0) / file.samplerate)
            if 4 * file.frames * file.channels * growth > max_bytes:
                raise FormatError(
                    f"Decoded, its {file.frames:,} frames are over the limit of {max_bytes:,} "
                    "bytes. If that is as it should be, raise ap.decoders.audio(max_bytes=...)."
                )
            samples = file.read(file.frames, dtype="float32")
            if _is_cut(file, len(samples), data):
                raise FormatError(f"The audio is cut short at byte {len(data)}.")
    except soundfile.LibsndfileError as error:
        what = f"It is not audio, or is damaged ({error.error_string})"
        raise FormatError(f"{what}. It starts {bytes(data[:16])!r}.") from None
    if mono and samples.ndim > 1:
        samples = samples.mean(axis=1)
    if rate is not None and rate != file.samplerate:
        samples = need("soxr", "Resampling").resample(samples, file.samplerate, rate)
    return Audio(samples, rate or file.samplerate)


def _is_cut(file: Any, frames: int, data: bytes) -> bool:
    if (short := _SHORT_CHUNK.search(file.extra_info)) is not None:
        return int(short[2]) < int(short[1]) < _OPEN_ENDED
    if file.format == "MP3":  # Without this header, its length is only an estimate.
        tag = 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(data[6:10]))
        start = tag if data[:3] == b"ID3" else 0
        if not re.search(rb"Xing|Info", data[start : start + 64]):
            return False
    return bool(frames < file.frames)


def _ogg_is_whole(data: bytes) -> bool:
    at = flags = 0
    while data[at : at + 4] == b"OggS" and at + _OGG_HEADER <= len(data):
        flags, table = data[at + 5], at + _OGG_HEADER
        at = table + data[table - 1] + sum(data[table : table + data[table - 1]])
    return at <= len(data) and bool(flags & _OGG_LAST_PAGE)
