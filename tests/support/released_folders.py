"""Folders with markers. Release 0.1.0 wrote tests/fixtures/state-2-hidden.json by running this."""

import json
import sys
from contextlib import suppress
from datetime import UTC, datetime

import fsspec
from helpers import shard_bytes

import asyncpipe as ap

ROOT = "memory://markers"


def put_files():
    objects = {"text/_SUCCESS": b"", "text/.ipynb_checkpoints/0-checkpoint.jsonl": b"-1\n-2\n"}
    objects |= {"tars/_SUCCESS": b"", "tars/.0.tar.crc": b"crc\0"}
    for n in range(5):
        rows = list(range(3 * n, 3 * n + 3))
        objects[f"text/{n}.jsonl"] = "".join(f"{row}\n" for row in rows).encode()
        objects[f"tars/{n}.tar"] = shard_bytes(n, 3)
    objects |= {f"images/{name}/{n}.jpg": b"" for name in ("_temporary", "cat") for n in range(4)}
    memory = fsspec.filesystem("memory")
    for name, data in objects.items():
        memory.pipe(path := f"/markers/{name}", data)
        memory.store[path].created = memory.store[path].modified = datetime(2020, 1, 1, tzinfo=UTC)


def key(sample):
    return sample["__key__"]


def pipelines():
    text, tars = ap.files(f"{ROOT}/text"), ap.files(f"{ROOT}/tars/").shuffle()
    return {
        "shuffled": text.shuffle().read_jsonl(interleave=2).shuffle(3),
        "glob": ap.files(f"{ROOT}/text/**/*.jsonl").read_jsonl(),
        "indexed": text.shuffle().map(lambda file: file.url),
        "concat": ap.concat(ap.source(range(20, 24)), text.read_jsonl()),
        "materialized": text.read_jsonl().materialize().shuffle(),
        "skips": tars.read_tar(interleave=2, on_error="skip").map(key),
        "images": ap.image_folder(f"{ROOT}/images").shuffle().map(lambda each: each["image"].url),
        "fails": ap.files([f"{ROOT}/tars/0.tar", f"{ROOT}/tars/"]).read_tar().map(key),
    }


def run(pipe, rank, world_size):
    """The state after two items, and the items up to the epoch's end or the first error."""
    items, state = [], None
    with pipe.loader(seed=3, rank=rank, world_size=world_size) as loader, suppress(ap.FormatError):
        for item in loader:
            items.append(item)
            state = loader.state_dict() if len(items) == 2 else state
    return {"state": state, "items": items}


if __name__ == "__main__":
    put_files()
    runs = {
        name: [
            run(pipe, *place) for place in [(0, 1), (0, 2), (1, 2)][: 1 if name == "fails" else 3]
        ]
        for name, pipe in pipelines().items()
    }
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in runs.items())
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
