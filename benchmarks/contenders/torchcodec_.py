"""DataLoader with torchcodec: no scan of the file, one thread, and scaling in the decoder.

It is given a remote file's URL, which FFmpeg reads by ranges, or else an fsspec file.
"""

from dataclasses import dataclass

import fsspec
from rows import CROP
from torch.utils.data import DataLoader
from torchcodec.decoders import VideoDecoder
from torchcodec.samplers import clips_at_random_timestamps
from torchcodec.transforms import Resize
from videos import CLIPS_IN_A_BATCH, FPS, FRAMES

from contenders.common import urls


@dataclass
class Clips:
    urls: list[str]
    by_fsspec: bool

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        source = self.urls[index]
        if self.by_fsspec:
            source = fsspec.open(source, block_size=512 << 10).open()
        decoder = VideoDecoder(source, seek_mode="approximate", transforms=[Resize((CROP, CROP))])
        clips = clips_at_random_timestamps(
            decoder, num_frames_per_clip=FRAMES, seconds_between_frames=1 / FPS
        )
        return clips.data[0]


def batches(row, root, setting):
    how, workers = setting.split()
    clips = Clips(urls(row, root), how == "fsspec")
    return DataLoader(clips, CLIPS_IN_A_BATCH, shuffle=True, num_workers=int(workers))
