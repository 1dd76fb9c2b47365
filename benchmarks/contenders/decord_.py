"""DataLoader with decord: one thread, and scaling in the decoder. It reads a remote file whole."""

import io
import random
from dataclasses import dataclass

import torch
from decord import VideoReader
from rows import CROP
from torch.utils.data import DataLoader
from videos import CLIPS_IN_A_BATCH, FPS, FRAMES

from contenders.common import read, urls


@dataclass
class Clips:
    urls: list[str]

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        url = self.urls[index]
        source = io.BytesIO(read(url)) if "://" in url else url
        reader = VideoReader(source, width=CROP, height=CROP, num_threads=1)
        step = round(reader.get_avg_fps() / FPS)
        start = random.randrange(len(reader) - step * (FRAMES - 1))
        return torch.from_numpy(
            reader.get_batch(range(start, len(reader), step)[:FRAMES]).asnumpy()
        )


def batches(row, root, setting):
    clips = Clips(urls(row, root))
    return DataLoader(clips, CLIPS_IN_A_BATCH, shuffle=True, num_workers=int(setting))
