"""The workloads of the comparison: their data, and the one function that every contender runs."""

import io
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import videos
from PIL import Image
from workloads import SHARDS, WORKLOADS

TOKENS = 256
CLASSES, CROP = 16, 224
_WORD = re.compile(r"\w+|[^\w\s]")
_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
_VOCABULARY = {piece: number for number, piece in enumerate(_SYLLABLES, 2)}
_VOCABULARY |= {
    a + b: 100 + n for n, (a, b) in enumerate(zip(_SYLLABLES, _SYLLABLES[3:], strict=False))
}


def decode_large(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    return np.array(image.resize((224, 224), Image.Resampling.BILINEAR))


def decode_small(data: bytes) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def tokenize(row: dict[str, Any]) -> np.ndarray:
    ids = []
    for word in _WORD.findall(row["text"].lower()):
        known = _VOCABULARY.get(word[:4]) or _VOCABULARY.get(word[:2], 1)
        ids.append(known)
    return np.array((ids + [0] * TOKENS)[:TOKENS], np.int64)


class Ready:
    """Samples that cost nothing to make, so that only their way out of a worker counts."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.sample: np.ndarray | None = None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        if self.sample is None:
            self.sample = np.ones((3, 224, 224), np.float32)
        return self.sample


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    kind: str  # recipe, local, http, s3, tar, jsonl, ready, async, video or video-http.
    count: int
    required: float | None
    work: Callable[[Any], Any] | None = None
    images: str = ""
    first: tuple[str, int | None] = "nothing", None  # The first async map, and its concurrency.
    most_rounds: int = 100

    def names(self) -> list[str]:
        if self.kind == "tar":
            return [url[1:] for url in WORKLOADS[self.images].urls("")]
        if self.kind.startswith("video"):
            return [f"{number % videos.FILES}.mp4" for number in range(self.count)]
        if self.kind == "jsonl":
            return [f"{shard}.jsonl" for shard in range(SHARDS)]
        if self.kind == "recipe":
            return [f"{number % CLASSES:02}/{number:05}.jpg" for number in range(self.count)]
        return [f"{number:05}.jpg" for number in range(self.count)]

    def inputs(self) -> list[Any]:
        """What `work` is given. The data is these, over and over."""
        if self.images:
            return WORKLOADS[self.images].jpegs()
        random = np.random.default_rng(0)
        words = ["".join(random.choice(_SYLLABLES, random.integers(1, 4))) for _ in range(3000)]
        texts = (" ".join(random.choice(words, 250))[:975] for _ in range(125))
        return [{"id": number, "text": text} for number, text in enumerate(texts)]

    def write(self, folder: Path) -> int:
        """Returns the sum of each sample's first number, label or frames, which checks a run."""
        if self.kind == "recipe":
            return self._write_classes(folder)
        if self.kind.startswith("video"):
            videos.write([folder / name for name in self.names()[: videos.FILES]])
            return self.count * videos.FRAMES
        if self.work is None:
            return self.count if self.kind == "ready" else sum(range(self.count))
        inputs = self.inputs()
        if self.kind == "tar":
            WORKLOADS[self.images].write(folder)
        elif self.kind == "jsonl":
            lines = "".join(json.dumps(row) + "\n" for row in inputs)
            for name in self.names():
                (folder / name).write_text(lines * (self.count // SHARDS // len(inputs)))
        else:
            for number, name in enumerate(self.names()):
                (folder / name).write_bytes(inputs[number % len(inputs)])
        return sum(int(self.work(each).flat[0]) for each in inputs) * (self.count // len(inputs))

    def _write_classes(self, folder: Path) -> int:
        """Most files are links to the first few, so that all stay in the page cache."""
        jpegs, paths = self.inputs(), [folder / name for name in self.names()]
        for number, path in enumerate(paths):
            path.parent.mkdir(exist_ok=True)
            if number < len(jpegs):
                path.write_bytes(jpegs[number])
            else:
                os.link(paths[number % len(jpegs)], path)
        return sum(int(path.parent.name) for path in paths)


ROWS = {
    row.name: row
    for row in [
        Row("recipe", "Training crops, 500 by 375", "recipe", 16384, 1.25, images="large"),
        Row(
            "recipe-huge",
            "Training crops, 1600 by 1200",
            "recipe",
            16384,
            1.25,
            images="huge",
            most_rounds=2,
        ),
        Row("video", "Video clips, local", "video", 1024, 1),
        Row("video-http", "Video clips, HTTP objects", "video-http", 1024, 2),
        Row("local", "Large JPEGs, local", "local", 4096, 1, decode_large, "large"),
        Row("http", "Large JPEGs, HTTP objects", "http", 4096, 1.2, decode_large, "large"),
        Row("tar", "Large JPEGs, tar shards", "tar", 4096, 1.1, decode_large, "large"),
        Row("s3", "Small JPEGs, S3 objects", "s3", 16384, 2, decode_small, "small"),
        Row("small-tar", "Small JPEGs, tar shards", "tar", 16384, 1.5, decode_small, "small"),
        Row("jsonl", "JSONL, tokenized", "jsonl", 160_000, 1.2, tokenize),
        Row("ready", "Ready arrays", "ready", 8192, 3),
        Row("async", "No-op async maps, 8 at once", "async", 200_000, 1, first=("nothing", 8)),
        Row("waiting", "Async calls of 1 ms, 512 at once", "async", 200_000, 1, first=("nap", 512)),
        Row("async-plain", "No-op async maps", "async", 200_000, None, first=("nothing", None)),
    ]
}


@dataclass(frozen=True)
class OfMember:
    """`work` of a tar sample's image."""

    work: Callable[[Any], Any]

    def __call__(self, sample: dict[str, Any]) -> Any:
        return self.work(sample["jpg"])
