"""Padded batches of speech, from a manifest with the columns `audio`, `seconds` and `text`.

The rows are bucketed before any audio is fetched, so the sorting holds only the manifest's rows.

python speech.py manifest.csv
"""

import sys
from typing import Any

import asyncpipe as ap

decode = ap.decoders.audio(16_000, mono=True)


def waveform(data: bytes) -> Any:
    return decode(data).samples


if __name__ == "__main__":
    pipe = (
        ap.files(sys.argv[1])
        .read_csv(columns=["audio", "seconds", "text"])
        .shuffle(10_000)
        .map(float, field="seconds")
        .bucket("seconds", max_tokens=60)  # At most a minute a batch, padding included.
        .map_each(ap.read, field="audio", concurrency=4)
        .map_each(waveform, field="audio", executor="process")
        .collate(pad={"audio": 0.0}, lengths=True)
    )
    for batch in pipe:
        print(tuple(batch["audio"].shape), batch["audio_lengths"].tolist())
