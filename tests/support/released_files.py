"""Run by release 0.1.0 with a folder, this wrote tests/fixtures/files-0.1.0."""

import sys

import fsspec

import asyncpipe as ap


def pipeline(mark, folder):
    fsspec.filesystem("memory").pipe("/released-files/a", b"a")
    files = ap.files("memory://released-files/*", storage=ap.Storage({"token": "dummy"}))
    return files.map(lambda file: (mark, file)).cache(folder, version=1)


if __name__ == "__main__":
    list(pipeline("released", sys.argv[1]))
