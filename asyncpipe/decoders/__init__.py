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
from asyncpipe.decoders._image.options import checked_recipe
from asyncpipe.engine.extras import need
from asyncpipe.formats.records import MAX_INFLATED_BYTES, MAX_MEMBER_BYTES

__all__ = ["Audio", "audio", "cls", "image", "json", "npy", "npz", "pickle", "text"]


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
    sample_rate: int | None = None, *, mono: bool = False, max_bytes: int = MAX_MEMBER_BYTES
) -> Callable[[bytes], Audio]:
    """`(samples, sample_rate)`, in `float32`: frames by channels, or frames for one channel."""
    rate = arguments.positive_or_none("sample_rate", sample_rate)
    most = arguments.integer("max_bytes", max_bytes, minimum=1)
    return partial(_audio.decode, rate=rate, mono=bool(mono), max_bytes=most)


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
