"""Decodes a span of a recording by seeking. It gives the samples that the whole has there."""

import io
import math
from dataclasses import dataclass
from typing import Any

from asyncpipe.decoders import _audio
from asyncpipe.decoders._audio import Audio, ffmpeg
from asyncpipe.decoders._audio.limit import check_size
from asyncpipe.decoders._clips import Clip, SeekingDecoder
from asyncpipe.decoders._clips.source import Source, source_of
from asyncpipe.decoders._clips.span import TimeSpan
from asyncpipe.engine.extras import need
from asyncpipe.formats.signatures import SIGNATURE_BYTES

# libsndfile seeks exactly in these. An MP3 has no index, and tags or junk would move its samples.
_SEEKABLE = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"caff", b"NIST", b"fLaC", b"OggS")
_MPEG = ("MPEG_LAYER_I", "MPEG_LAYER_II", "MPEG_LAYER_III")
_RUN_UP = 0.5  # The seconds that a lossy decoder takes to settle after a seek.
_VORBIS_PAGE = 255 * 4096  # The most samples in one.
_BLOCK = 1 << 16


@dataclass(frozen=True)
class SpanDecoder(SeekingDecoder[Audio]):
    rate: int | None
    mono: bool
    max_bytes: int

    def rehearse(self, source: Source, clip: Clip) -> None:
        if ffmpeg.takes(source.slice(0, SIGNATURE_BYTES)):
            ffmpeg.rehearse(source, clip.span)
        elif self._by_header(source, clip.span) is None:
            source.check()
            source.require((0, source.size))

    def decode(self, source: Source, clip: Clip) -> Audio:
        if ffmpeg.takes(source.slice(0, SIGNATURE_BYTES)):
            parts = ffmpeg.decode(source, clip.span, self.rate, self.max_bytes)
        elif (part := self._by_header(source, clip.span)) is not None:
            parts = [part]
        else:
            source.check()
            parts = self._by_segments(source.slice(0, source.size), clip.span)
        return _audio.joined(parts, self.rate, self.mono)

    def _by_header(self, source: Source, span: TimeSpan) -> tuple[Any, int] | None:
        """The span, if the file's header covers it. A file may go on beyond what that states."""
        soundfile = need("soundfile", "Decoding audio")
        if not (head := source.slice(0, 12)).startswith(_SEEKABLE):
            return None
        stated = 8 + int.from_bytes(head[4:8], "little")
        source.seek(0)
        try:
            with soundfile.SoundFile(source) as file:
                first, count = span.in_samples(file.samplerate)
                if head[:4] == b"RIFF" and stated == source.size and _fills(file, source.size):
                    count = min(count, file.frames - first)
                if not 0 < count <= file.frames - first or file.subtype in _MPEG:
                    return None
                samples = self._read(file, first, int(count), self.max_bytes)
                return (samples, file.samplerate) if len(samples) == count else None
        except soundfile.LibsndfileError:
            return None  # Reading it by segments gives the samples, or names the cause.

    def _by_segments(self, data: bytes, span: TimeSpan) -> list[tuple[Any, int]]:
        soundfile, parts, elapsed = need("soundfile", "Decoding audio"), [], 0.0
        left = self.max_bytes
        with _audio.explained(soundfile, data):
            if ffmpeg.takes((data := _audio.after_tags(data))[:SIGNATURE_BYTES]):
                with source_of(data) as source:
                    return ffmpeg.decode(source, span, self.rate, left)
            for segment in _audio.segments_of(soundfile, data):
                padded = io.BytesIO(segment.data.ljust(segment.padded, b"\0"))
                with soundfile.SoundFile(padded) as file:
                    frames = file.frames if segment.frames is None else segment.frames
                    rate = file.samplerate
                    first, count = span.in_samples(rate, elapsed)
                    first, stop = max(0, first), int(min(frames, first + count))
                    if first < stop:
                        samples = self._read(file, first, stop - first, left)
                        segment.check(first + len(samples), stop)
                        parts.append((samples, rate))
                        left -= samples.nbytes
                elapsed += frames / rate
        if not sum(len(samples) for samples, _ in parts):
            raise span.too_late(elapsed)
        return parts

    def _read(self, file: Any, first: int, count: int, max_bytes: int) -> Any:
        check_size(count * file.channels, file.samplerate, self.rate, max_bytes)
        lossy = file.format in ("MP3", "OGG") or file.subtype in _MPEG
        early = min(first, math.ceil(_RUN_UP * file.samplerate)) * lossy
        if file.subtype == "VORBIS":  # libsndfile lands on the wrong sample in the last page.
            early = max(early, first - max(0, file.frames - _VORBIS_PAGE))
        if not file.seekable():
            early = first
        elif first - early:
            file.seek(first - early)
        file.seekable = lambda: False  # Or soundfile seeks after the read, which may fail.
        while early and (passed := len(file.read(min(early, _BLOCK), dtype="float32"))):
            early -= passed
        return file.read(count, dtype="float32")


def _fills(file: Any, size: int) -> bool:
    """Whether a WAV's samples take up all of it but for a header, so that none can follow them."""
    width = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4}.get(file.subtype, 0)
    return bool(0 <= size - file.frames * file.channels * width <= 1024)
