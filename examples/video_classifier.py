"""Trains a small classifier on random clips, and evaluates it on central ones.

python video_classifier.py [FOLDER]

FOLDER, a path or a URL, has train/<class>/*.mp4 and val/<class>/*.mp4. Without it, the program
makes videos of a square that moves left, right, up or down, which no single frame gives away.
"""

import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn

import asyncpipe as ap

FRAMES, FPS, SIDE, EPOCHS = 4, 8, 32, 8
MOVES = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}


def make_videos(root: Path) -> None:
    random = np.random.default_rng(0)
    for split, count in ("train", 24), ("val", 8):
        for name, move in MOVES.items():
            (folder := root / split / name).mkdir(parents=True)
            for number in range(count):
                picture = np.zeros((64, 64, 3), np.uint8)
                picture[:20, :20] = random.integers(128, 256, 3)
                start = random.integers(64, size=2)
                with av.open(folder / f"{number}.mp4", "w") as file:
                    stream = file.add_stream("libx264", 24, width=64, height=64)
                    for time in range(48):
                        moved = np.roll(picture, start + time * np.array(move), (0, 1))
                        file.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "rgb24")))
                    file.mux(stream.encode())


def clips(videos: ap.Pipeline[dict], sample: str) -> ap.Pipeline[dict]:
    clip = ap.decoders.video(FRAMES, fps=FPS, sample=sample, size=(SIDE, SIDE))
    return videos.decode({"image": clip}).batch(8).collate()


def inputs(batch: dict) -> torch.Tensor:
    return batch["image"].frames.permute(0, 4, 1, 2, 3) / 255  # From NTHWC to NCTHW.


def main(root: str) -> None:
    classes = ap.run(ap.folder_classes(f"{root}/train"))
    train, val = (
        ap.image_folder(f"{root}/{split}", extensions="mp4", classes=classes)
        for split in ("train", "val")
    )
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv3d(3, 16, 3), nn.BatchNorm3d(16), nn.ReLU(), nn.Conv3d(16, 32, 2), nn.ReLU()),
        *(nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(32, len(classes))),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    with clips(train.shuffle(), "random").to_torch() as dataset:
        for epoch in range(EPOCHS):
            for batch in dataset:
                loss = nn.functional.cross_entropy(model(inputs(batch)), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    model.eval()
    with torch.no_grad(), clips(val, "center").to_torch() as dataset:
        right = torch.cat([model(inputs(batch)).argmax(1) == batch["label"] for batch in dataset])
    print(f"accuracy {right.float().mean():.2f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            make_videos(Path(scratch))
            main(scratch)
