"""Decodes what libsndfile can't with PyAV: AAC, M4A, and the sound of a video."""

import re
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from asyncpipe.decoders._audio.limit import check_size
from asyncpipe.decoders._clips.container import Opened, damaged, is_matroska, is_mp4, opened
from asyncpipe.decoders._clips.source import Source, source_of
from asyncpipe.decoders._clips.span import TimeSpan

_OTHERS = re.compile(
    rb"\xff[\xf0\xf1\xf8\xf9]|RIFF....AVI |FLV\x01|\0\0\x01\xba|(?:G.{187}){4}|\x30\x26\xb2\x75"
    rb"|\x0b\x77|OggS.{24}(?:\x80theora|fishead)",
    re.S,
)
_RUN_UP = 0.5  # The seconds that a decoder takes to settle after a seek.
_FAR = 1 << 52


def takes(head: bytes) -> bool:
    return is_mp4(head) or is_matroska(head) or bool(_OTHERS.match(head))


def rehearse(source: Source, span: TimeSpan) -> None:
    with opened(source, "audio") as file:
        for _ in _packets(file, span)[1]:
            pass


def decode(
    source: Source, span: TimeSpan, rate: int | None, max_bytes: int
) -> list[tuple[Any, int]]:
    """Arrays of samples, each with its rate: several if the rate or the channels change."""
    with opened(source, "audio") as file:
        blocks, count, elapsed = [], 0, 0.0
        for time, samples, own in _blocks(file, span):
            first, wanted = span.in_samples(own, time)
            start, stop = max(0, first), int(min(len(samples), first + wanted))
            elapsed = time + len(samples) / own
            if start < stop:
                blocks.append((samples := samples[start:stop], own))
                check_size(count := count + samples.size, own, rate, max_bytes)
    if not blocks:
        raise span.too_late(elapsed) if span.start else damaged("it has no sound to decode")
    alike = groupby(blocks, lambda block: (block[1], block[0].shape[1:]))
    return [(np.concatenate([each for each, _ in group]), own) for (own, _), group in alike]


def check_sound(data: bytes) -> None:
    """Decodes all of it, and keeps none."""
    with source_of(data) as source, opened(source, "audio") as file:
        for _ in _blocks(file, TimeSpan()):
            pass


def _blocks(file: Opened, span: TimeSpan) -> Iterator[tuple[float, Any, int]]:
    """Each frame's seconds from the first sample, its samples and its rate.

    The samples are counted, as stamps may be rounded.
    """
    origin, packets = _packets(file, span)
    stream, time = file.stream, 0.0 if origin is None else None
    entries = stream.index_entries if file.is_mp4 else ()
    last = entries[len(entries) - 1].pos if len(entries) > 1 else None
    for packet in chain(packets, [None]):
        for frame in stream.codec_context.decode(packet):
            samples, rate = _samples_of(frame), frame.sample_rate
            if time is None:
                time = _position(frame, origin, stream.time_base) / rate
            if packet is not None and last is not None and packet.pos == last and packet.duration:
                # The encoder has padded it to a whole frame.
                samples = samples[: round(packet.duration * stream.time_base * rate)]
            yield time, samples, rate
            time += len(samples) / rate
            if time > span.end:
                return


def _position(frame: Any, first: Any, base: Any) -> int:
    """The samples before `frame`. Frames are mostly of one size, which undoes any rounding."""
    stated = round(float((frame.pts - first.pts) * base * frame.sample_rate))
    counted = int(first.samples + round((stated - first.samples) / frame.samples) * frame.samples)
    slack = 2 * (base * frame.sample_rate - 1)
    return counted if abs(counted - stated) <= slack else stated


def _packets(file: Opened, span: TimeSpan) -> tuple[Any, Iterator[Any]]:
    """Those around the span. If it had to seek for them, the recording's first frame too."""
    file.stream.codec_context.options = {"err_detect": "explode+crccheck"}
    if not file.seeks:
        return None, file.packets()
    second = float(1 / file.stream.time_base)
    length = (span.end + _RUN_UP) * second
    if span.start <= 2 * _RUN_UP:
        return None, _until(file.packets(), None, length)
    decoder = file.stream.codec_context
    # Its stamp follows any samples that only prime the decoder.
    first = next((frame for each in file.packets() for frame in decoder.decode(each)), None)
    if first is None:
        raise damaged("it has no sound to decode")
    target = first.pts + min((span.start - _RUN_UP) * second, _FAR)
    file.container.seek(int(target), stream=file.stream)
    return first, _until(file.packets(), first.pts, length)


def _until(packets: Iterator[Any], origin: int | None, length: float) -> Iterator[Any]:
    for packet in packets:
        origin = packet.pts if origin is None else origin
        if packet.pts is not None and packet.pts - origin > length:
            return
        yield packet


def _samples_of(frame: Any) -> Any:
    """In `float32`: frames by channels, or frames for one channel."""
    stored, channels = frame.to_ndarray(), frame.layout.nb_channels
    samples = stored.T if frame.format.is_planar else stored.reshape(-1, channels)
    if stored.dtype.kind != "f":
        full = np.float32(2.0 ** (8 * stored.itemsize - 1))
        samples = (samples.astype(np.float32) - full * (stored.dtype.kind == "u")) / full
    return (samples[:, 0] if channels == 1 else samples).astype(np.float32, copy=False)
