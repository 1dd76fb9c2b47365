"""The data, and the per-sample function that every contender runs."""

import io
import os
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SHARDS = 8
BATCH = int(os.environ.get("BENCH_BATCH", 64))
BUFFER = 1000


@dataclass(frozen=True)
class Workload:
    name: str
    count: int
    stored: tuple[int, int]
    resized: tuple[int, int]

    def decode(self, sample: dict[str, Any]) -> tuple[np.ndarray, int]:
        image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
        return np.array(image.resize(self.resized, Image.Resampling.BILINEAR)), int(sample["cls"])

    def urls(self, root: str) -> list[str]:
        return [f"{root}/{self.name}-{shard}.tar" for shard in range(SHARDS)]

    def jpegs(self) -> list[bytes]:
        return [self._jpeg(np.random.default_rng(seed)) for seed in range(128)]

    def write(self, folder: Path) -> None:
        jpegs = self.jpegs()
        for shard, path in enumerate(self.urls(str(folder))):
            with tarfile.open(path, "w") as tar:
                for index in range(shard, self.count, SHARDS):
                    fields = {"jpg": jpegs[index % len(jpegs)], "cls": b"%d" % index}
                    for field, content in fields.items():
                        member = tarfile.TarInfo(f"{index:06}.{field}")
                        member.size = len(content)
                        tar.addfile(member, io.BytesIO(content))

    def _jpeg(self, random: np.random.Generator) -> bytes:
        """Smooth shapes under fine noise, which compress about as photographs do."""
        width, height = self.stored
        coarse = random.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        smooth = np.asarray(Image.fromarray(coarse).resize(self.stored, Image.Resampling.BICUBIC))
        pixels = (smooth + random.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=90)
        return buffer.getvalue()


WORKLOADS = {
    "large": Workload("large", 4096, (500, 375), (224, 224)),
    "huge": Workload("huge", 4096, (1600, 1200), (224, 224)),
    "small": Workload("small", 16384, (64, 64), (64, 64)),
}
