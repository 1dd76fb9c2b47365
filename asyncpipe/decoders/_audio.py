"""Audio, through libsndfile."""

import io
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._containers import cut, whole_streams
from asyncpipe.errors import FormatError
from asyncpipe.extras import need

_UNKNOWN_FRAMES = 2**63 - 1
_BLOCK_FRAMES = 1 << 16


class Audio(NamedTuple):
    samples: npt.NDArray[np.float32]
    sample_rate: int


def decode(data: bytes, rate: int | None, mono: bool, max_bytes: int) -> Audio:
    soundfile = need("soundfile", "Decoding audio")
    blocks: list[Any] = []
    kinds = set()
    try:
        for stream in whole_streams(bytes(data)):
            with soundfile.SoundFile(io.BytesIO(stream)) as file:
                kinds.add((file.samplerate, file.channels))
                frame_bytes = 4 * file.channels * max(1.0, (rate or 0) / file.samplerate)
                blocks += _read(file, data, max_bytes / frame_bytes - sum(map(len, blocks)))
    except soundfile.LibsndfileError as error:
        what = f"It is not audio, or is damaged ({error.error_string})"
        raise FormatError(f"{what}. It starts {bytes(data[:16])!r}.") from None
    if len(kinds) > 1:
        raise FormatError(f"It joins sounds of different rates or channels: {sorted(kinds)}.")
    samples = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    if mono and samples.ndim > 1:
        samples = samples.mean(axis=1)
    if rate is not None and rate != file.samplerate:
        samples = need("soxr", "Resampling").resample(samples, file.samplerate, rate)
    return Audio(samples, rate or file.samplerate)


def _read(file: Any, data: bytes, max_frames: float) -> list[Any]:
    if file.frames == _UNKNOWN_FRAMES:  # A FLAC that was written to a pipe.
        file.seekable = lambda: False  # Or soundfile seeks after each read, and fails at the end.
        blocks = [file.read(_BLOCK_FRAMES, dtype="float32")]
        while len(blocks[-1]) == _BLOCK_FRAMES and len(blocks) * _BLOCK_FRAMES <= max_frames:
            blocks.append(file.read(_BLOCK_FRAMES, dtype="float32"))
        if sum(map(len, blocks)) <= max_frames:
            return blocks
    elif file.frames <= max_frames:
        samples = file.read(file.frames, dtype="float32")
        if len(samples) < file.frames and file.format != "MP3":  # Whose frames have been walked.
            raise cut(data)
        return [samples]
    raise FormatError(
        "Decoded, it is over the limit. If that is as it should be, raise "
        "ap.decoders.audio(max_bytes=...)."
    )
