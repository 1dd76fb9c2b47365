"""Decodes a span of a recording by seeking. It gives the samples that the whole has there."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe.decoders import _audio
from asyncpipe.decoders._audio import Audio, ffmpeg, flac, ogg
from asyncpipe.decoders._audio.limit import check_size
from asyncpipe.decoders._audio.segment import Segment
from asyncpipe.decoders._clips import Clip, SeekingDecoder
from asyncpipe.decoders._clips.source import Source, source_of
from asyncpipe.decoders._clips.span import TimeSpan
from asyncpipe.engine.extras import need
from asyncpipe.formats.signatures import SIGNATURE_BYTES
from asyncpipe.storage.sparse import joined

# libsndfile seeks exactly in these. An MP3 has no index, and tags or junk would move its samples.
_SEEKABLE = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"caff", b"NIST", b"fLaC", b"OggS")
_MPEG = ("MPEG_LAYER_I", "MPEG_LAYER_II", "MPEG_LAYER_III")
_RUN_UP = 0.5  # The seconds that a lossy decoder takes to settle after a seek.
_VORBIS_PAGE = 255 * 4096  # The most samples in one.
_BLOCK = 1 << 16
_PROBES, _PROBE = 6, 32 << 10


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
            parts = ffmpeg.decode_span(source, clip.span, self.rate, self.max_bytes)
        elif (part := self._by_header(source, clip.span)) is not None:
            parts = [part]
        else:
            source.check()
            parts = self._by_segments(source.slice(0, source.size), clip.span)
        return _audio.joined(parts, self.rate, self.mono)

    def _by_header(self, source: Source, span: TimeSpan) -> tuple[Any, int] | None:
        """The span, if the file's header covers it. A file may go on beyond what that states."""
        soundfile = need("soundfile", "Decoding audio")
        if not (head := source.slice(0, 12)).startswith(_SEEKABLE) or not _can_seek(source):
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
                samples = self._read(file, first, int(count), self.max_bytes, True)
                return (samples, file.samplerate) if len(samples) == count else None
        except soundfile.LibsndfileError:
            return None  # Reading it by segments gives the samples, or names the cause.

    def _by_segments(self, data: bytes, span: TimeSpan) -> list[tuple[Any, int]]:
        soundfile, parts, elapsed = need("soundfile", "Decoding audio"), [], 0.0
        left = self.max_bytes
        with _audio.explained(soundfile, data):
            if ffmpeg.takes((data := _audio.after_tags(data))[:SIGNATURE_BYTES]):
                with source_of(data) as source:
                    return ffmpeg.decode_span(source, span, self.rate, left)
            for segment in _audio.segments_of(soundfile, data):
                try:
                    with source_of(segment.data) as source:
                        seeks = _can_seek(source)
                    samples, rate, frames = self._of_segment(segment, span, elapsed, left, seeks)
                except soundfile.LibsndfileError:  # Its seeks fail in Opus with many channels.
                    samples, rate, frames = self._of_segment(segment, span, elapsed, left, False)
                parts += [(samples, rate)] * bool(len(samples))
                left, elapsed = left - samples.nbytes, elapsed + frames / rate
        if not sum(len(samples) for samples, _ in parts):
            raise span.too_late(elapsed)
        return parts

    def _of_segment(
        self, segment: Segment, span: TimeSpan, elapsed: float, max_bytes: int, seeks: bool
    ) -> tuple[Any, int, int]:
        """Its samples in the span, its rate, and how many samples it has in all."""
        with _audio.open_segment(need("soundfile", "Decoding audio"), segment, max_bytes) as file:
            frames = file.frames if segment.frames is None else segment.frames
            first, count = span.in_samples(file.samplerate, elapsed)
            first, stop = max(0, first), int(min(frames, first + count))
            if first >= stop:
                return np.empty(0, np.float32), file.samplerate, frames
            samples = self._read(file, first, stop - first, max_bytes, seeks)
            segment.check(first + len(samples), stop)
            return samples, file.samplerate, frames

    def _read(self, file: Any, first: int, count: int, max_bytes: int, seeks: bool) -> Any:
        """Unless it `seeks`, it decodes and drops all that comes before."""
        check_size(count * file.channels, file.samplerate, self.rate, max_bytes)
        lossy = file.format in ("MP3", "OGG") or file.subtype in _MPEG
        early = min(first, math.ceil(_RUN_UP * file.samplerate)) * lossy
        if file.subtype == "VORBIS":  # libsndfile lands on the wrong sample in the last page.
            early = max(early, first - max(0, file.frames - _VORBIS_PAGE))
        if not (seeks and file.seekable()):
            early = first
        elif first - early:
            file.seek(first - early)
        file.seekable = lambda: False  # Or soundfile seeks after the read, which may fail.
        while early and (passed := len(file.read(min(early, _BLOCK), dtype="float32"))):
            early -= passed
        return _audio.in_wav_order(file, file.read(count, dtype="float32"))


def _can_seek(source: Source) -> bool:
    """libsndfile finds a place by bisection, which goes astray in excerpts and in joined files."""
    head = source.slice(0, 64)
    if not head.startswith((b"fLaC", b"OggS")):
        return True
    start = flac.first_frame(source.slice) if (is_flac := head.startswith(b"fLaC")) else 0
    evenly = np.linspace(start, max(start, source.size - 2 * _PROBE), _PROBES, dtype=int).tolist()
    ranges = joined([*((at, at + _PROBE) for at in evenly), (evenly[-1], source.size)], 0)
    source.require(*ranges)
    probes = [source.slice(*each) for each in ranges]
    return flac.rises(head, probes) if is_flac else ogg.rises(probes)


def _fills(file: Any, size: int) -> bool:
    """Whether a WAV's samples take up all of it but for a header, so that none can follow them."""
    width = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4}.get(file.subtype, 0)
    return bool(0 <= size - file.frames * file.channels * width <= 1024)
