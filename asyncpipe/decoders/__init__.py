"""Decoders, for `decode` or any `map`. Each function here returns a function from bytes to a value.

A decoder raises `FormatError` for bytes that it can't read.
"""

import pickle as _pickle
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, overload

import numpy.typing as npt

from asyncpipe import arguments
from asyncpipe.decoders import _arrays, _audio, _image, _text
from asyncpipe.decoders._audio import Audio
from asyncpipe.decoders._audio.spans import SpanDecoder
from asyncpipe.decoders._clips import Recording
from asyncpipe.decoders._clips.span import checked_bounds
from asyncpipe.decoders._image.options import checked_recipe, checked_size
from asyncpipe.decoders._video import MAX_CLIP_BYTES, Video, VideoDecoder
from asyncpipe.decoders._video.plan import MAX_FRAMES
from asyncpipe.engine.extras import need
from asyncpipe.formats.records import MAX_INFLATED_BYTES, MAX_MEMBER_BYTES

__all__ = [
    "Audio",
    "Video",
    "audio",
    "cls",
    "image",
    "json",
    "npy",
    "npz",
    "pickle",
    "text",
    "video",
]


@overload
def image(
    mode: str | None = "RGB",
    *,
    size: int | tuple[int, int] | None = None,
    crop: Literal["random", "center"] | None = None,
    flip: bool = False,
    scale: tuple[float, float] | None = None,
    ratio: tuple[float, float] | None = None,
    resize: int | None = None,
    to: Literal["numpy"] = "numpy",
    max_pixels: int | None = None,
) -> Callable[[bytes], npt.NDArray[Any]]: ...
@overload
def image(
    mode: str | None = "RGB",
    *,
    size: int | tuple[int, int] | None = None,
    crop: Literal["random", "center"] | None = None,
    flip: bool = False,
    scale: tuple[float, float] | None = None,
    ratio: tuple[float, float] | None = None,
    resize: int | None = None,
    to: Literal["pil", "torch"],
    max_pixels: int | None = None,
) -> Callable[[bytes], Any]: ...
def image(
    mode: str | None = "RGB",
    *,
    size: int | tuple[int, int] | None = None,
    crop: Literal["random", "center"] | None = None,
    flip: bool = False,
    scale: tuple[float, float] | None = None,
    ratio: tuple[float, float] | None = None,
    resize: int | None = None,
    to: str = "numpy",
    max_pixels: int | None = None,
) -> Callable[[bytes], Any]:
    """An upright `uint8` array: HWC for `"RGB"` and `"RGBA"`, HW for `"L"`.

    `mode=None` keeps all of the file's own values: a mask's palette indices, 16 bits, every band
    (last axis), and every page or frame (first axis). `size` is `(height, width)`, or one number:
    the shorter side, or with `crop` the side of a square. It lets a JPEG be decoded only in part.

    `crop="random"` is torchvision's `RandomResizedCrop`, with its `scale` and `ratio`. `"center"`
    is its `Resize(resize)` and then `CenterCrop(size)`, and `resize` is by default 256 for a size
    of 224. `flip` mirrors half of the images. Both draw from `ap.rng()`, and in `decode` all images
    of a sample get the same draws.

    For torchvision, `to="pil"` gives a Pillow image, and `to="torch"` a CHW tensor. `max_pixels` is
    by default Pillow's limit.
    """
    arguments.one_of("to", to, ("numpy", "pil", "torch"))
    if mode is not None:
        arguments.one_of("mode", mode, ("RGB", "RGBA", "L"))
    recipe = checked_recipe(size, crop, flip, scale, ratio, resize)
    most = arguments.positive_or_none("max_pixels", max_pixels)
    decode = partial(_image.decode, mode=mode, recipe=recipe, max_pixels=most, to=to)
    if to != "torch":
        return decode
    # Referring to torch here lets workers import it once, before they fork, and not once each.
    return partial(_image.as_tensor, decode, need("torch", 'to="torch"').from_numpy)


def audio(
    sample_rate: int | None = None,
    *,
    mono: bool = False,
    start: float | str | None = None,
    end: float | str | None = None,
    max_bytes: int = MAX_MEMBER_BYTES,
) -> Callable[[Any], Audio]:
    """`(samples, sample_rate)`, in `float32`: frames by channels, or frames for one channel.

    It also takes the sound of a video. `start` and `end` are seconds or, in `decode`, the names of
    the sample's fields that hold them. With either, it seeks, and takes a `File` or a path too.
    """
    rate = arguments.positive_or_none("sample_rate", sample_rate)
    most = arguments.integer("max_bytes", max_bytes, minimum=1)
    if start is not None or end is not None:
        return SpanDecoder(*checked_bounds(start, end), rate, bool(mono), most)
    return partial(_audio.decode, rate=rate, mono=bool(mono), max_bytes=most)


def video(
    frames: int | None = None,
    *,
    fps: float | None = None,
    sample: Literal["uniform", "random", "center"] = "uniform",
    size: int | tuple[int, int] | None = None,
    start: float | str | None = None,
    end: float | str | None = None,
    max_bytes: int = MAX_CLIP_BYTES,
) -> Callable[[Recording], Video]:
    """`(frames, times)`: upright RGB, `uint8` THWC, and each one's seconds from the first frame.

    It takes bytes, a path or a `File`, and reads only what it needs. By default it gives every
    frame. `frames` alone spreads so many over the video. With `sample="random"` or `"center"` they
    are a clip of consecutive frames, or with `fps` of frames at that rate. A video that is too
    short repeats frames. `size` is the shorter side or `(height, width)`.

    `start` and `end` narrow the video to a span. They are seconds or, in `decode`, the names of the
    sample's fields that hold them.

        ap.files("s3://bucket/*.mp4").decode(ap.decoders.video(16, fps=8, sample="random"))
    """
    arguments.one_of("sample", sample, ("uniform", "random", "center"))
    count = arguments.positive_or_none("frames", frames)
    if count is None and sample != "uniform":
        raise ValueError(f"sample={sample!r} needs the length of the clip, as in frames=16.")
    if count is not None and count > MAX_FRAMES:
        raise ValueError(f"frames must be at most {MAX_FRAMES:,}, not {count:,}.")
    rate = None if fps is None else arguments.positive_number("fps", fps)
    most = arguments.integer("max_bytes", max_bytes, minimum=1)
    return VideoDecoder(*checked_bounds(start, end), count, rate, sample, checked_size(size), most)


def npy() -> Callable[[bytes], npt.NDArray[Any]]:
    return _arrays.decode_npy


def npz(*, max_bytes: int = MAX_INFLATED_BYTES) -> Callable[[bytes], dict[str, npt.NDArray[Any]]]:
    most = arguments.integer("max_bytes", max_bytes, minimum=1)
    return partial(_arrays.decode_npz, max_bytes=most)


def json(encoding: str | None = None) -> Callable[[bytes], Any]:
    """A JSON value. The encoding is the byte order mark's, else `encoding`, else UTF-8."""
    if encoding is None:
        return _text.decode_json
    return partial(_text.decode_json, encoding=arguments.encoding(encoding))


def text(encoding: str | None = None) -> Callable[[bytes], str]:
    """A string. The encoding is the byte order mark's, else `encoding`, else UTF-8."""
    return partial(_text.decode_text, encoding=arguments.encoding(encoding))


def cls() -> Callable[[bytes], int]:
    """An integer that is written as text."""
    return _text.decode_integer


def pickle() -> Callable[[bytes], Any]:
    """Unpickling runs whatever code the data names, so use it only on data that you trust."""
    return _pickle.loads
