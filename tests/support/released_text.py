"""The pipelines behind fixtures/state-2-text.json, which release 0.1.0 wrote by running this."""

import gzip
import json
from datetime import UTC, datetime

import fsspec

import asyncpipe as ap

FILES = {
    "western.csv": "a,b\nplain,1\nalso,2\ncafé,3\nx,4\n€5,5\n".encode("cp1252"),
    "czech.csv": "id,věta\n1,příliš\n2,těžké\n3,ano\n".encode("cp1250"),
    "typed.csv": b"path, speaker\na.wav, Ana\nb.wav, Bo\nc.wav, Cy\n",
    "quoted.tsv.gz": gzip.compress('a\tb\n"x\ny"\t1\né\t2\n"""z"""\t3\n'.encode(), mtime=0),
    "unmarked.txt": "one\ntwo\nthree\n".encode("utf-16-be"),
}


def pipeline(name, shuffled, encoding=None):
    memory, path = fsspec.filesystem("memory"), f"/released-text/{name}"
    memory.pipe(path, FILES[name])
    memory.store[path].created = datetime(2020, 1, 1, tzinfo=UTC)  # It is the file's version.
    source = ap.files([f"memory://released-text/{name}"] * 2)
    pipe = (source.read_lines if name.endswith(".txt") else source.read_csv)(encoding=encoding)
    return pipe.shuffle(2) if shuffled else pipe


if __name__ == "__main__":
    stored = {}
    for name in FILES:
        for shuffled in (False, True):
            loader = pipeline(name, shuffled).loader(seed=0)
            steps = [(item, loader.state_dict()) for item in loader]
            items, states = zip(*steps, strict=True)
            stored[f"{name} shuffled" if shuffled else name] = items, states[:4]
    print(json.dumps(stored, separators=(",", ":")))
