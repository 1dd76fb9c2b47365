"""The DALI adapter's `on_error`, and the forms in which files reach it."""

import asyncio
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from dali_graphs import augment, dali, decode, fn, photo, sample_of
from helpers import plain, record

import asyncpipe as ap

BAD = {1: b"no image", 2: photo(0)[:-20], 3: b"", 9: b"GIF89a"}
GOOD = [n for n in range(12) if n not in BAD]
SAMPLES = [sample_of(n) | ({"image": BAD[n]} if n in BAD else {}) for n in range(12)]
Pair = namedtuple("Pair", "image label")


def skipping(pipe, graph=augment, **options):
    return dali.to_torch(pipe, graph, **{"field": "image", "on_error": "skip"} | options)


@pytest.mark.parametrize("options", [{}, {"host": "process"}, {"device": "cpu"}])
def test_a_skipped_sample_leaves_every_field_and_the_origins(options):
    samples = [each | {"more": {"n": [each["label"]] * 5}} for each in SAMPLES]
    errors, seen = [], []
    pipe = ap.source(samples).batch(4).collate()
    with skipping(pipe, on_error=errors.append, **options) as dataset:
        for batch in dataset:
            seen += (numbers := batch["image"][:, 0, 0, 0].tolist())
            assert numbers == batch["label"].tolist() == [each.index for each in dataset.origins]
            assert [f"n{n}" for n in numbers] == list(batch["name"])
            assert [column.tolist() for column in batch["more"]["n"]] == [numbers] * 5
        assert dataset.stats()["dali"].skipped == len(BAD)
    assert seen == GOOD
    assert sorted(error.origin.index for error in errors) == list(BAD)


def test_skips_change_no_state_and_resume_exactly():
    pipe = ap.source(SAMPLES).shuffle(5).batch(6).collate()
    with skipping(pipe, seed=1) as dataset, pipe.loader(seed=1) as loader:
        _, whole, states = record(dataset)
        assert states == record(loader)[2]
    for step, state in enumerate(states):
        with skipping(pipe) as dataset:
            dataset.load_state_dict(state)
            assert plain(list(dataset)) == whole[step:]


@pytest.mark.parametrize(("form", "field"), [(tuple, 0), (tuple, -2), (Pair._make, "image")])
def test_two_fields_are_not_taken_for_two_samples(form, field):
    pipe = ap.source([form((each["image"], each["label"])) for each in SAMPLES[8:10]])
    with skipping(pipe.batch(2).collate(), field=field) as dataset:
        ((images, labels),) = dataset
    assert images[:, 0, 0, 0].tolist() == labels.tolist() == [8]


def test_a_list_of_files_is_skipped_from():
    with skipping(ap.source([s["image"] for s in SAMPLES]).batch(4), field=None) as dataset:
        assert torch.cat(list(dataset))[:, 0, 0, 0].tolist() == GOOD


def test_a_queue_is_told_of_a_skipped_sample_too():
    async def main():
        queue = asyncio.Queue()
        for sample in SAMPLES[:8]:
            queue.put_nowait(sample)
        async with skipping(ap.source(queue).take(8).batch(4).collate()) as dataset:
            assert [len(batch["image"]) async for batch in dataset] == [1, 4]
            await asyncio.wait_for(queue.join(), 30)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("extra", "size", "message"),
    [
        ({}, 1, "last of its batch"),
        ({"boxes": torch.zeros(7, 4)}, 4, "field 'boxes'"),
        ({"columns": [torch.arange(4)] * 4}, 4, "field 'columns'"),
    ],
)
def test_a_sample_that_cant_be_taken_out_is_an_error(extra, size, message):
    batches = [batch | extra for batch in ap.source(SAMPLES[8:]).batch(size).collate()]
    dataset = skipping(ap.source(batches))
    with dataset, pytest.raises(ap.StageError, match=f"can't be skipped, since .*{message}"):
        list(dataset)


def test_a_graph_that_fails_on_everything_is_not_skipped_away():
    pipe = ap.source([{"image": b"no image"}] * 8).batch(8).collate()
    with skipping(pipe, max_skips=3) as dataset, pytest.raises(ap.Error, match="3 failures in a"):
        list(dataset)


@pytest.mark.parametrize("columnar", [False, True])
def test_the_image_column_of_a_hugging_face_dataset(tmp_path, columnar):
    rows = [each | {"image": {"bytes": each["image"], "path": "a.png"}} for each in SAMPLES]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    files, seen = ap.files(tmp_path / "a.parquet"), []
    pipe = files.read_parquet(batch_size=4) if columnar else files.read_parquet().batch(4).collate()
    with skipping(pipe, decode) as dataset:
        for batch in dataset:
            seen += (numbers := batch["image"][:, 0, 0, 0].tolist())
            assert numbers == batch["label"].tolist() == [each.record for each in dataset.origins]
    assert seen == GOOD


@pytest.mark.parametrize("form", [bytearray, memoryview, lambda b: np.frombuffer(b, np.uint8)])
def test_a_cut_jpeg_is_noticed_in_any_form(form):
    def corner(files):
        return fn.decoders.image_crop(files, crop=(4, 4), crop_pos_y=0.0)

    pipe = ap.source([[form(photo(0))], [form(photo(0)[:-20])]])
    with dali.to_torch(pipe, corner) as dataset:
        batches = iter(dataset)
        assert next(batches).shape == (1, 4, 4, 3)
        with pytest.raises(ap.FormatError, match="cut short"):
            next(batches)


def test_numbers_that_only_begin_as_a_jpeg_does_are_fed():
    pipe = ap.source([[np.uint8([255, 216, 255, 1, 2, 3, 4])]])
    with dali.to_torch(pipe, lambda row: fn.copy(row)) as dataset:
        assert [batch.tolist() for batch in dataset] == [[[255, 216, 255, 1, 2, 3, 4]]]
