"""What is behind tests/fixtures/stores-0.1.0, which release 0.1.0 wrote by running this.

A port would be part of a cache's keys, so it is given as an object, which keys leave out.
"""

import gzip
import json
import sys
from collections import UserString
from pathlib import Path

from servers import Server
from stores import AZURE_KEY, KEY, SECRET, GcsMock
from yarl import URL

import asyncpipe as ap

LINES = [f"line {n} of the corpus" for n in range(1000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
NOWHERE = "http://127.0.0.1:9"
SIGNED = f"{NOWHERE}/b/a.txt?AWSAccessKeyId=k&Signature=s&x-amz-security-token=t&Expires=1"
BLOB = "abfs://train@dummy.dfs.core.windows.net/a.txt"
ACCOUNT = {"connection_string": f"AccountName=dummy;AccountKey={AZURE_KEY};BlobEndpoint={NOWHERE}"}


def on_gcs(server, stored, **settings):
    gcs = server.fault = GcsMock()
    gcs.put("a.txt", stored, "gzip")
    storage = ap.Storage(gcs.options(UserString(server.url)), **settings)
    return ap.files(["gs://bucket/data/a.txt"] * 2, storage=storage).take(1)


def on_s3(server, stored):
    server.put("bucket/a.txt", stored)
    server.headers["Content-Encoding"] = "gzip"
    storage = ap.Storage({"endpoint_url": server.url, "key": KEY, "secret": SECRET})
    return ap.files(["s3://bucket/a.txt"] * 2, storage=storage).take(1)


def signed(server, **settings):
    server.objects[SIGNED.partition("?")[0]] = TEXT
    return ap.files(SIGNED, storage=ap.Storage({"proxy": URL(server.url)}, **settings))


def blobs(container="train"):
    urls = [BLOB.replace("train", container), BLOB.replace("train", container) + ".2"]
    return ap.files(urls, storage=ap.Storage(ACCOUNT, retries=0))


def _state_after(count, pipe):
    with pipe.loader() as loader:
        for _ in zip(range(count), loader, strict=False):
            pass
        return loader.state_dict()


def _write(folder):
    from asyncpipe.storage.download import path_for

    folder.mkdir()
    (folder / "a.txt.gz").write_bytes(stored := gzip.compress(TEXT, mtime=0))
    states = {"blobs": _state_after(1, blobs())}
    with Server() as server:
        states["gcs"] = _state_after(50, on_gcs(server, stored).read_lines())
        assert len(list(on_gcs(server, stored, cache=folder / "cache").read_lines())) < 200
    with Server() as server:
        states["s3"] = _state_after(900, on_s3(server, stored).read_lines())
    with Server() as server:
        list(signed(server, cache=folder / "cache").read_bytes())
        list(signed(server).download(folder / "downloads"))
    copy = Path(path_for(folder / "downloads", next(iter(blobs()))))
    copy.parent.mkdir()
    copy.write_bytes(TEXT)
    (folder / "states.json").write_text(json.dumps(states) + "\n")


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
