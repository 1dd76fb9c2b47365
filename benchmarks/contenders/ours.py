import os

from async_work import FUNCTIONS, nothing
from rows import CROP, OfMember, Ready
from videos import CLIPS_IN_A_BATCH, FPS, FRAMES
from workloads import BATCH, BUFFER

import asyncpipe as ap
from contenders.common import urls

WORKERS = int(os.environ.get("BENCH_WORKERS", 0)) or None


def pipeline(row, root):
    if row.kind == "async":
        first, at_once = row.first
        numbers = ap.source(range(row.count)).map(FUNCTIONS[first], concurrency=at_once)
        return numbers.map(nothing).batch(BATCH)
    if row.kind == "recipe":
        photos = ap.image_folder(root).shuffle().read_bytes(field="image")
        crops = photos.decode({"image": ap.decoders.image(size=CROP, crop="random", flip=True)})
        return crops.batch(BATCH).collate()
    if row.kind.startswith("video"):
        clip = ap.decoders.video(FRAMES, fps=FPS, sample="random", size=(CROP, CROP))
        return ap.source(urls(row, root)).shuffle().decode(clip).batch(CLIPS_IN_A_BATCH).collate()
    if row.kind == "ready":
        return ap.source(Ready(row.count), concurrency=WORKERS).shuffle().batch(BATCH).collate()
    if row.kind == "s3":
        files = ap.files(urls(row, "s3://bucket"), storage=ap.Storage({"endpoint_url": root}))
    else:
        files = ap.files(urls(row, root))
    if row.kind == "tar":
        inputs, work = files.shuffle().read_tar().shuffle(BUFFER), OfMember(row.work)
    elif row.kind == "jsonl":
        inputs, work = files.read_jsonl(), row.work
    else:
        inputs, work = files.shuffle().read_bytes(), row.work
    return inputs.map(work, executor="process", concurrency=WORKERS).batch(BATCH).collate()


def batches(row, root, setting):
    pipe = pipeline(row, root)
    options = {} if setting == "default" else {"host": setting}
    if row.kind == "recipe":
        return ((batch["image"], batch["label"]) for batch in pipe.to_torch(**options))
    if row.kind.startswith("video"):
        return (batch.frames for batch in pipe.to_torch(**options))
    return pipe.loader() if row.kind == "async" else pipe.to_torch(**options)
