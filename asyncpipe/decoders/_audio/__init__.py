"""Decodes audio with libsndfile, which silently stops early on many joined, cut or streamed files.

So each container is first parsed into segments that libsndfile does decode to their end.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._audio import containers, ffmpeg, flac, mp3, ogg
from asyncpipe.decoders._audio.limit import check_size
from asyncpipe.decoders._audio.segment import Segment
from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError
from asyncpipe.formats.signatures import SIGNATURE_BYTES, wrong_kind

_PARSERS: dict[bytes, Callable[[bytes], list[Segment]]] = {
    **dict.fromkeys(containers.LAYOUTS, containers.chunked),
    **dict.fromkeys([b".snd", b"dns."], containers.au),
    b"NIST": containers.sphere,
    b"OggS": ogg.segments,
    b"fLaC": flac.segments,
}


class Audio(NamedTuple):  # Pickles in users' caches name this module, so it can't move.
    samples: npt.NDArray[np.float32]
    sample_rate: int


def decode(data: bytes, rate: int | None, mono: bool, max_bytes: int) -> Audio:
    if not isinstance(data, (bytes, bytearray, memoryview, np.ndarray)):
        raise TypeError(
            f"Without start= or end=, this decoder takes bytes, not {type(data).__name__}. Put "
            "read_bytes() before it."
        )
    soundfile = need("soundfile", "Decoding audio")
    data, parts = bytes(data), []
    with explained(soundfile, data):
        if ffmpeg.takes((sound := after_tags(data))[:SIGNATURE_BYTES]):
            return joined(ffmpeg.decode(sound, rate, max_bytes), rate, mono)
        for segment in segments_of(soundfile, sound):
            samples, own_rate = _read(soundfile, segment, rate, max_bytes)
            max_bytes -= int(samples.nbytes * max(1, (rate or 0) / own_rate))
            parts.append((samples, own_rate))
    return joined(parts, rate, mono)


@contextmanager
def explained(soundfile: Any, data: bytes) -> Iterator[None]:
    """Turns the errors of libsndfile and of our parsers into ones that name the cause."""
    try:
        yield
    except EOFError as error:
        raise wrong_kind(data, "audio", "audio") or FormatError(
            f"The audio is cut short at byte {len(data)}, or damaged: {error}."
        ) from None
    except soundfile.LibsndfileError as error:
        raise wrong_kind(data, "audio", "audio") or FormatError(
            "It is not audio, is cut short or damaged, or has a codec that asyncpipe does not "
            f"support ({error.error_string}). It starts {data[:16]!r}."
        ) from None


def after_tags(data: bytes) -> bytes:
    """Strips leading ID3 tags. Taggers add them to any format, and may pad them with zeros."""
    at = 0
    while size := mp3.id3_size(data, at):
        at += size
    if at and at >= len(data):
        raise EOFError("no sound follows its ID3 tag")
    filled = data[at:].lstrip(b"\0") if at else data
    return filled if filled[:4] in _PARSERS or mp3.starts_with_frame(filled) else data[at:]


def segments_of(soundfile: Any, data: bytes) -> list[Segment]:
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
    check_size(segment.frames or 0, 1, None, max_bytes)
    with open_segment(soundfile, segment, max_bytes) as file:
        frames = file.frames if segment.frames is None else segment.frames
        check_size(frames * file.channels, file.samplerate, rate, max_bytes)
        file.seekable = lambda: False  # Or soundfile seeks after the read, which may fail.
        samples = file.read(frames, dtype="float32")
        segment.check(len(samples), frames)
        return Audio(in_wav_order(file, samples), file.samplerate)


def open_segment(soundfile: Any, segment: Segment, max_bytes: int) -> Any:
    try:
        return soundfile.SoundFile(io.BytesIO(segment.data.ljust(segment.padded, b"\0")))
    except soundfile.LibsndfileError:
        if not ogg.is_opus(segment.data):
            raise
    # libsndfile refuses the positions that `ffmpeg -ss ... -c copy` writes in an excerpt.
    ((samples, rate),) = ffmpeg.decode(segment.data, None, max_bytes)
    soundfile.write(plain := io.BytesIO(), samples, rate, "FLOAT", format="W64")
    plain.seek(0)
    return soundfile.SoundFile(plain)


def in_wav_order(file: Any, samples: Any) -> Any:
    order = ogg.WAV_ORDERS.get(file.channels) if file.format == "OGG" else None
    return samples if order is None else samples.take(order, axis=1)


def joined(decoded: list[tuple[Any, int]], rate: int | None, mono: bool) -> Audio:
    parts = [Audio(x.mean(axis=1) if mono and x.ndim > 1 else x, own) for x, own in decoded]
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
