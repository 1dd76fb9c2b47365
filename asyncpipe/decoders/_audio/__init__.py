"""Decodes audio with libsndfile, which silently stops early on many joined, cut or streamed files.

So each container is first parsed into segments that libsndfile does decode to their end.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._audio import containers, flac, mp3, ogg
from asyncpipe.decoders._audio.segment import Segment
from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError
from asyncpipe.formats.signatures import wrong_kind

_PARSERS: dict[bytes, Callable[[bytes], list[Segment]]] = {
    **dict.fromkeys(containers.LAYOUTS, containers.chunked),
    **dict.fromkeys([b".snd", b"dns."], containers.au),
    b"NIST": containers.sphere,
    b"OggS": ogg.segments,
    b"fLaC": flac.segments,
}
_MP3_MARGIN = 2 * 1152  # A Xing header may count its own frame, and the decoder has a delay.


class Audio(NamedTuple):  # Pickles in users' caches name this module, so it can't move.
    samples: npt.NDArray[np.float32]
    sample_rate: int


def decode(data: bytes, rate: int | None, mono: bool, max_bytes: int) -> Audio:
    soundfile = need("soundfile", "Decoding audio")
    data, parts = bytes(data), []
    try:
        for segment in _segments(soundfile, _after_tags(data)):
            samples, own_rate = _read(soundfile, segment, rate, max_bytes)
            max_bytes -= int(samples.nbytes * max(1, (rate or 0) / own_rate))
            if mono and samples.ndim > 1:
                samples = samples.mean(axis=1)
            parts.append(Audio(samples, own_rate))
    except EOFError as error:
        raise wrong_kind(data, "audio", "audio") or FormatError(
            f"The audio is cut short at byte {len(data)}, or damaged: {error}."
        ) from None
    except soundfile.LibsndfileError as error:
        raise wrong_kind(data, "audio", "audio") or FormatError(
            "It is not audio, is cut short or damaged, or has a codec that asyncpipe does not "
            f"support ({error.error_string}). It starts {data[:16]!r}."
        ) from None
    return _joined(parts, rate)


def _after_tags(data: bytes) -> bytes:
    """Strips leading ID3 tags. Taggers add them to any format, and may pad them with zeros."""
    at = 0
    while size := mp3.id3_size(data, at):
        at += size
    if at and at >= len(data):
        raise EOFError("no sound follows its ID3 tag")
    filled = data[at:].lstrip(b"\0") if at else data
    return filled if filled[:4] in _PARSERS or mp3.starts_with_frame(filled) else data[at:]


def _segments(soundfile: Any, data: bytes) -> list[Segment]:
    if parse := _PARSERS.get(data[:4]):
        return parse(data) or [Segment(data)]
    # An MP3 may start with junk, so look for its frames only after ruling out other formats.
    if not mp3.starts_with_frame(data):
        with suppress(soundfile.LibsndfileError), soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.format != "MP3":
                return [Segment(data)]
        if cause := wrong_kind(data, "audio", "audio"):
            raise cause
    return mp3.segments(data) or [Segment(data)]


def _read(soundfile: Any, segment: Segment, rate: int | None, max_bytes: int) -> Audio:
    _check_size(4 * (segment.frames or 0), max_bytes)
    with soundfile.SoundFile(io.BytesIO(segment.data.ljust(segment.padded, b"\0"))) as file:
        frames = file.frames if segment.frames is None else segment.frames
        _check_size(4 * frames * file.channels * max(1, (rate or 0) / file.samplerate), max_bytes)
        file.seekable = lambda: False  # Or soundfile seeks after the read, which may fail.
        samples = file.read(frames, dtype="float32")
        if len(samples) < frames - (0 if segment.exact else _MP3_MARGIN):
            raise EOFError(f"only {len(samples):,} of its {frames:,} samples can be decoded")
        return Audio(samples, file.samplerate)


def _check_size(size: float, max_bytes: int) -> None:
    if size > max_bytes:
        raise FormatError(
            "Decoded, it is over the limit. If that is as it should be, raise "
            "ap.decoders.audio(max_bytes=...)."
        )


def _joined(parts: list[Audio], rate: int | None) -> Audio:
    kinds = {(rate or own, samples.shape[1] if samples.ndim > 1 else 1) for samples, own in parts}
    if len(kinds) > 1:
        raise FormatError(
            f"It joins sounds of different rates or channels: {sorted(kinds)}. Make them alike "
            "with ap.decoders.audio(sample_rate, mono=True)."
        )
    blocks = []
    for own, alike in groupby(parts, lambda part: part.sample_rate):
        samples = _concatenated([part.samples for part in alike])
        if rate not in (None, own):
            samples = need("soxr", "Resampling").resample(samples, own, rate)
        blocks.append(samples)
    return Audio(_concatenated(blocks), rate or own)


def _concatenated(blocks: list[npt.NDArray[np.float32]]) -> npt.NDArray[np.float32]:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
