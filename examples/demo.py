"""Trains a small network on tar shards that are streamed through worker processes.

Without a URL, it writes handwritten digits as shards and serves them with 30 ms of latency.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from shards import digits, write_shards
from torch import nn
from tqdm import tqdm

import asyncpipe as ap

SIZE = 28
IMAGE_FIELDS = ("png", "jpg", "jpeg", "webp")
ENOUGH_SAMPLES = 15_000  # Small datasets are repeated until this many have been seen.


def decode(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    field = next((name for name in IMAGE_FIELDS if name in sample), None)
    if field is None or "cls" not in sample:
        raise ValueError(f"the demo needs `cls` and one of {IMAGE_FIELDS}, not {list(sample)}")
    image = Image.open(io.BytesIO(sample[field])).convert("L").resize((SIZE, SIZE))
    return np.asarray(image, np.float32)[None] / 255, int(sample["cls"])


def is_held_out(sample: dict[str, Any]) -> bool:
    """One sample in five, chosen by its key, so it is the same in every epoch."""
    return zlib.crc32(sample["__key__"].encode(errors="replace")) % 5 == 0


def train_and_score(url: str, epochs: int, classes: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training = (
        ap.files(url)
        .shuffle()
        .read_tar()
        .filter(lambda sample: not is_held_out(sample))
        .shuffle(2000)
        .map(decode, executor="process")
        .batch(64)
        .collate()
    )
    held_out = ap.files(url).read_tar().filter(is_held_out)
    held_out = held_out.map(decode, executor="process").batch(256).collate()

    torch.manual_seed(0)
    model = network(classes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    seen, started = 0, time.perf_counter()
    with training.to_torch(device=device) as dataset, tqdm(unit=" samples") as bar:
        while dataset.epoch < epochs or 0 < seen < ENOUGH_SAMPLES:
            bar.set_description(f"epoch {dataset.epoch + 1}")
            for images, labels in dataset:
                if not 0 <= labels.min() <= labels.max() < classes:
                    sys.exit(f"A label is outside 0 to {classes - 1}. Pass --classes.")
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                seen += len(labels)
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update(len(labels))
            if dataset.epoch == 1:
                bar.total = seen * max(epochs, -(-ENOUGH_SAMPLES // max(seen, 1)))
    rate = seen / (time.perf_counter() - started)

    right = total = 0
    with held_out.to_torch(device=device) as dataset, torch.no_grad():
        for images, labels in dataset:
            right += int((model(images).argmax(1) == labels).sum())
            total += len(labels)
    if not seen or not total:
        sys.exit("There are too few samples both to train on and to hold out.")
    print(f"trained on {seen:,} samples at {rate:,.0f} samples/s")
    print(f"held-out accuracy: {right / total:.1%} of {total:,} samples")


def network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (SIZE // 4) ** 2, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


class SlowHandler(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(0.03)
        with contextlib.suppress(ConnectionError):
            super().do_GET()

    def log_message(self, *args: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def served_digits() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), "digits", digits(), 8)
        with Server(("127.0.0.1", 0), partial(SlowHandler, directory=folder)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/digits-{{0000..0007}}.tar"
            finally:
                server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="shards whose samples have an image and a `cls`")
    parser.add_argument("--epochs", type=int, default=3, help="at least this many")
    parser.add_argument("--classes", type=int, default=1000, help="more than the highest label")
    args = parser.parse_args()
    torch.set_num_threads(1)  # So small a network gains less from a core than the workers do.
    try:
        with contextlib.nullcontext(args.url) if args.url else served_digits() as url:
            train_and_score(url, args.epochs, args.classes)
    except ap.Error as error:
        sys.exit(str(error))
