"""The data behind tests/fixtures/archives-0.1.0, which release 0.1.0 wrote by running this."""

import json
import sys
import tarfile
from pathlib import Path

import fsspec
from sample_files import tar_with_links

import asyncpipe as ap

ROOT = "memory://archives"


def put_files():
    def shard(name):
        members = [(f"{name}{n}.txt", f"{name}{n}".encode()) for n in range(6)]
        for n in (2, 4):
            members[n] = (members[n][0], tarfile.LNKTYPE, f"{name}0.txt")
        return tar_with_links(*members)

    objects = {"a.tar": shard("a"), "b.tar": tar_with_links(("bare", b"")), "c.tar": shard("c")}
    fs = fsspec.filesystem("memory")
    fs.pipe({f"/archives/{name}": data for name, data in objects.items()})
    for name in objects:  # Its date is its version.
        file = fs.store[f"/archives/{name}"]
        file.created = file.modified = file.created.fromtimestamp(0, file.created.tzinfo)


def pipelines(on_error="skip"):
    files = ap.files(f"{ROOT}/*.tar")
    samples = files.read_tar(interleave=2, on_error=on_error)
    members = files.read_archive(on_error=on_error)
    return {
        "samples": samples.map(lambda sample: sample["__key__"]).shuffle(3),
        "members": members.map(lambda member: member.name).shuffle(3),
    }


def downloads(folder):
    return ap.files(f"{ROOT}/a.tar").download(folder, extract=True)


def until_it_fails(pipe):
    loader, items, states = pipe.loader(seed=1), [], []
    try:
        for item in loader:
            items.append(item)
            states.append(loader.state_dict())
    except ap.FormatError:
        pass
    return {"items": items, "states": states}


if __name__ == "__main__":
    put_files()
    out = Path(sys.argv[1])
    list(downloads(out / "downloads"))
    saved = {name: until_it_fails(pipe) for name, pipe in pipelines().items()}
    saved["stopped"] = until_it_fails(ap.files(f"{ROOT}/a.tar").read_archive().map(str))
    (out / "states.json").write_text(json.dumps(saved) + "\n")
