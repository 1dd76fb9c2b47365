"""Random crops a second from DALI's decoder and from ours, on two cores and on all of them.

It prints JSON for each run. Either way the batches end up on the device, with no model.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from local_loaders import write_jpegs
from nvidia.dali import __version__, fn
from rows import CROP
from scaling import cores_in_order

import asyncpipe as ap
from asyncpipe.adapters import dali

FEW_CORES, FILES = 2, 2048
SIZES = {"full": (128, 1.0, 3.0), "small": (4, 0.0, 0.1)}  # A batch, then seconds: warm-up, timed.


def ours(files: ap.Pipeline[Any], batch: int, device: str) -> Any:
    decode = ap.decoders.image(size=(CROP, CROP), crop="random", flip=True)
    return files.map(decode, executor="process").batch(batch).collate().to_torch(device=device)


def dalis(files: ap.Pipeline[Any], batch: int, device: str) -> Any:
    def crops(jpegs: Any) -> Any:
        images = fn.decoders.image_random_crop(jpegs, device="mixed" if device == "cuda" else "cpu")
        return fn.flip(fn.resize(images, size=(CROP, CROP)), horizontal=fn.random.coin_flip())

    return dali.to_torch(files.batch(batch), crops, device=device)


def measure(dataset: Any, size: str) -> dict[str, float]:
    batch, warm_up, timed = SIZES[size]
    started, first, warm = time.perf_counter(), None, []
    with dataset:
        for images in dataset:
            assert (images.shape, images.dtype) == ((batch, CROP, CROP, 3), torch.uint8)
            images[-1, -1, -1, -1].item()  # It waits until the batch is really there.
            now = time.perf_counter()
            first = first or now
            if now - first >= warm_up:
                warm.append(now)
                if now - warm[0] > timed:
                    break
    return {"rate": batch * (len(warm) - 1) / (warm[-1] - warm[0]), "first": first - started}


def one_run(folder: str, device: str, size: str) -> None:
    files = ap.files(f"{folder}/*.jpg").shuffle().repeat().read_bytes()
    torch.ones(1, device=device)  # So that neither pays for starting CUDA.
    where = "GPU" if device == "cuda" else "CPU"
    is_fast = all(map(importlib.util.find_spec, ("simplejpeg", "cykooz_resizer")))
    own = "ap.decoders.image" + ("" if is_fast else ", slowed by lacking the `image` extra")
    loaders = {own: ours, f"DALI {__version__}, on the {where}": dalis}
    for name, loader in loaders.items():
        figures = measure(loader(files, SIZES[size][0], device), size)
        cores = len(os.sched_getaffinity(0))
        print(json.dumps({"cores": cores, "decoder": name, **figures}), flush=True)


def main(device: str, size: str) -> bool:
    cores, succeeded = cores_in_order(), True
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), FILES)
        for count in sorted({min(FEW_CORES, len(cores)), len(cores)}):
            os.sched_setaffinity(0, cores[:count])  # For the fresh process, which inherits it.
            options = ["--device", device, "--size", size, "--run", folder]
            succeeded &= subprocess.run([sys.executable, __file__, *options]).returncode == 0
    return succeeded


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        one_run(args.run, args.device, args.size)
    else:
        sys.exit(not main(args.device, args.size))
