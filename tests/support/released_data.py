"""The pipelines behind tests/fixtures/kept-0.1.0, which release 0.1.0 wrote by running this."""

import sys
from pathlib import Path

import fsspec
import numpy as np

import asyncpipe as ap

ROOT = "memory://released"
SAMPLES = [{"__key__": f"k{n}", "txt": f"é{n}", "cls": n, "json": {"n": [n]}} for n in range(5)]


class Squares:
    def __init__(self, label):
        self.label = label

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index**2


def put_files(second=b"3\n"):
    objects = {"rows/a.jsonl": b"1\n2\n", "rows/b.jsonl": second, "images/cat/a.jpg": b"1"}
    fsspec.filesystem("memory").pipe({f"/released/{name}": data for name, data in objects.items()})


def pipelines():
    numbers, rows = ap.source(range(150)), ap.source([{"input_ids": [1, 2, 3]}] * 3)
    texts, worker = ap.source([{"txt": b"a"}]), {"executor": "process", "concurrency": 1}
    return {
        "files": ap.files(f"{ROOT}/rows/*.jsonl").read_jsonl(),
        "bytes": ap.files(f"{ROOT}/rows/").read_bytes(),
        "paths": ap.source(["/etc/passwd"]).read_bytes().map(bool, **worker),
        "images": ap.image_folder(f"{ROOT}/images").read_bytes(field="image"),
        "list": ap.source([{"a": "x"}, (1, 2.5), np.arange(2)]),
        "function": ap.source(lambda: ["a", "1"]).filter(str.isalpha),
        "dataset": ap.source(Squares("text"), executor="thread"),
        "skips": numbers.map(lambda n: 1 // n, on_error=str),
        "fused": numbers.map(abs, executor="process", concurrency=1).batch(50).collate(to="numpy"),
        "packed": rows.pack(4, pad=0),
        "padded": rows.batch(2).collate(pad=0, to="numpy").unbatch(),
        "joined": numbers.sample([2, 0]).join({0: "a", 2: "b"}, key=abs),
        "table": numbers.take(1).join(ap.source([(0, "a")]), key=abs),
        "several": ap.zip(ap.concat(numbers.take(1), numbers.skip(149)), numbers.take(2)),
        "decoded": texts.decode(executor="inline").flat_map(list),
        "decoded in a task": texts.map(dict, **worker).decode({"txt": len}, **worker),
        "mapped after a collate": numbers.map(abs, **worker)
        .batch(50)
        .collate(sum)
        .map(abs, **worker),
    }


def marked(pipe, mark):
    """Each item becomes `mark`, so that it shows who made it."""
    return pipe.map(lambda item: (mark, item))


if __name__ == "__main__":
    out = Path(sys.argv[1])
    put_files()
    for name, pipe in pipelines().items():
        list(marked(pipe, "released").cache(out / "versioned", version=1))
        if name in ("files", "list"):
            list(marked(pipe, "released").cache(out / "unversioned"))
    ap.run(ap.source(SAMPLES).write_tar(out / "shards/%02d.tar.gz", max_count=2))
    ap.run(ap.source(SAMPLES).write_jsonl(out / "shards/%02d.jsonl", max_count=3))
