"""Images and DALI graphs for the adapter's tests. Importing it skips them where DALI is missing."""

import importlib.util
import io
import os
import sys

import numpy as np
import pytest
from PIL import Image

import asyncpipe as ap

if importlib.util.find_spec("nvidia") is None or importlib.util.find_spec("nvidia.dali") is None:
    if os.environ.get("ASYNCPIPE_REQUIRE_SERVERS") and sys.platform == "linux":
        pytest.fail("DALI is not installed")
    pytest.skip("DALI is not installed", allow_module_level=True)

from nvidia.dali import fn, pipeline_def, types

from asyncpipe.adapters import dali

__all__ = ["dali", "fn", "pipeline_def", "types"]


def encoded(pixels, format="PNG", **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def pixels_of(number, height=24, width=32):
    """Noise, with its number all over the red channel, where it outlasts a crop or a flip."""
    pixels = np.random.default_rng(number).integers(256, size=(height, width, 3), dtype=np.uint8)
    pixels[..., 0] = number
    return pixels


def photo(number, height=120, width=160):
    """A smooth JPEG, on which decoders nearly agree."""
    coarse = Image.fromarray(pixels_of(number, 3, 4))
    return encoded(np.array(coarse.resize((width, height), Image.Resampling.BICUBIC)), "JPEG")


def sample_of(number):
    return {"image": encoded(pixels_of(number)), "label": number, "name": f"n{number}"}


def shuffled(count):
    return ap.source([sample_of(number) for number in range(count)]).shuffle()


def decode(files, device="cpu"):
    return fn.decoders.image(files, device=device)


def augment(files, device="cpu"):
    images = fn.resize(fn.decoders.image_random_crop(files, device=device), size=(8, 8))
    return fn.flip(images, horizontal=fn.random.coin_flip())
