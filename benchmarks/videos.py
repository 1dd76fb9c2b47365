"""The videos of the comparison, and the clip that every contender takes from them."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

FILES, SECONDS, RATE, WIDTH, HEIGHT = 32, 60, 30, 640, 360
FRAMES, FPS, CLIPS_IN_A_BATCH = 16, 7.5, 8
_DISTINCT = 2


def write(paths: list[Path]) -> None:
    """Most are links to the first few, which take a while to encode."""
    for number, path in enumerate(paths):
        if number < _DISTINCT:
            _encode(path, np.random.default_rng(number))
        else:
            os.link(paths[number % _DISTINCT], path)


def _encode(path: Path, random: np.random.Generator) -> None:
    """A pan over a textured scene, with a patch that moves another way: about 1 Mbit/s."""
    import av

    coarse = Image.fromarray(random.integers(0, 256, (60, 100, 3), np.uint8))
    smooth = np.asarray(coarse.resize((3 * WIDTH, 3 * HEIGHT), Image.Resampling.BICUBIC))
    scene = (smooth + random.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8)
    scene_image = Image.fromarray(scene)
    with av.open(path, "w", options={"movflags": "faststart"}) as file:
        options = {"g": str(2 * RATE), "b": "1M"}
        stream = file.add_stream("libx264", RATE, options, width=WIDTH, height=HEIGHT)
        for number in range(SECONDS * RATE):
            x, y = WIDTH * (1 + np.sin(number / 150)), HEIGHT * (1 + np.cos(number / 210))
            box = x, y, x + WIDTH, y + HEIGHT
            pixels = np.array(scene_image.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, box))
            pixels[100:220, 200:400] = scene[number % 900 :][:120, :200]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
