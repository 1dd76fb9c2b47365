"""SPDL's own decoder, with one call for each batch. FFmpeg crops and scales before it makes RGB."""

import math
import random
from pathlib import Path

import numpy as np
import spdl.io
from rows import CROP
from spdl.pipeline import PipelineBuilder
from workloads import BATCH

from contenders.common import shuffled, urls

spdl.io.decode_config()  # This loads FFmpeg.


def random_crop(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if w <= width and h <= height:
            return f"crop={w}:{h}:{random.randint(0, width - w)}:{random.randint(0, height - h)}"
    return "null"


def decoded(path):
    packets = spdl.io.demux_image(path)
    steps = [random_crop(packets.width, packets.height), *["hflip"] * (random.random() < 0.5)]
    steps += f"scale={CROP}:{CROP}:flags=bilinear", "format=rgb24"
    return spdl.io.decode_packets(packets, filter_desc=",".join(steps))


def load(paths):
    images = spdl.io.to_numpy(spdl.io.convert_frames([decoded(path) for path in paths]))
    return images, np.array([int(Path(path).parent.name) for path in paths])


def batches(row, root, setting):
    builder = PipelineBuilder().add_source(shuffled(urls(row, root))).aggregate(BATCH)
    builder = builder.pipe(load, concurrency=int(setting)).add_sink(4)
    with (pipeline := builder.build(num_threads=int(setting))).auto_stop():
        yield from pipeline
