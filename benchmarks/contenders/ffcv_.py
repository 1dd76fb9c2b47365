"""FFCV, on a file of its own format that holds the same JPEGs. It compiles as it starts."""

import os
from pathlib import Path

import numpy as np
from ffcv import DatasetWriter, Loader
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.fields.rgb_image import IMAGE_MODES
from ffcv.loader import OrderOption
from ffcv.transforms import RandomHorizontalFlip, ToTensor
from rows import CROP
from workloads import BATCH, WORKLOADS

from contenders.common import urls


def convert(row, root):
    """Its writer would encode the pixels again. This stores each distinct file once, as it is."""
    width, height = WORKLOADS[row.images].stored
    places = {}

    def store(record, path, malloc):
        if (inode := os.stat(path).st_ino) not in places:
            data = np.fromfile(path, np.uint8)
            places[inode], room = malloc(len(data))
            room[:] = data
        record["mode"], record["data_ptr"] = IMAGE_MODES["jpg"], places[inode]
        record["width"], record["height"] = width, height

    (images := RGBImageField()).encode = store
    samples = [(path, int(Path(path).parent.name)) for path in urls(row, root)]
    target = f"{os.environ['BENCH_SCRATCH']}/photos.beton"
    writer = DatasetWriter(target, {"image": images, "label": IntField()}, num_workers=1)
    writer.from_indexed_dataset(samples)
    return target


def batches(row, root, setting):
    crops = [RandomResizedCropRGBImageDecoder((CROP, CROP)), RandomHorizontalFlip(), ToTensor()]
    pipelines = {"image": crops, "label": [IntDecoder(), ToTensor()]}
    return Loader(root, BATCH, int(setting), order=OrderOption.RANDOM, pipelines=pipelines)
