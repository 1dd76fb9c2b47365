"""Images and masks under one random crop, split for validation, and normalised by their own mean.

python segmentation.py FOLDER     (with images/*.jpg, and masks/*.png of the same names)
"""

import sys
from typing import Any

import numpy as np

import asyncpipe as ap

CROP = 32


def crop(sample: dict[str, Any]) -> dict[str, Any]:
    top, left = ap.rng().integers(np.array(sample["mask"].shape) - CROP + 1)
    return {name: array[top : top + CROP, left : left + CROP] for name, array in sample.items()}


if __name__ == "__main__":
    images = ap.files(f"{sys.argv[1]}/images/*.jpg").read_bytes()
    masks = ap.files(f"{sys.argv[1]}/masks/*.png").read_bytes()
    samples = ap.zip(images, masks).map(lambda pair: {"image": pair[0], "mask": pair[1]})
    parts = samples.decode({"mask": ap.decoders.image(mode=None)}).split({"train": 0.8, "val": 0.2})

    stats = ap.run(parts["train"].select("image").summarize(axis=-1))["image"]
    print(f"mean {stats.mean.round()}, deviation {stats.std.round()}")

    def normalise(image: Any) -> Any:
        return ((image - stats.mean) / stats.std).astype(np.float32)

    train = parts["train"].shuffle().map(crop, executor="process")
    for batch in train.map(normalise, field="image", executor="process").batch(8).collate():
        print("train", tuple(batch["image"].shape), tuple(batch["mask"].shape))
    for sample in parts["val"].map(normalise, field="image"):
        print("val", sample["image"].shape)
