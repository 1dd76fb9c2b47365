"""`collate(pad_side=, pad_to_multiple_of=)`."""

import numpy as np
import pytest
import torch
from helpers import plain

import asyncpipe as ap


def collated(samples, **options):
    (batch,) = ap.source(samples).batch(len(samples)).collate(**options)
    return batch


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pad_side": "left"}, [[9, 9, 1], [2, 3, 4], [9, 9, 9]]),
        ({"pad_to_multiple_of": 2}, [[1, 9, 9, 9], [2, 3, 4, 9], [9] * 4]),
        ({"pad_to_multiple_of": 3}, [[1, 9, 9], [2, 3, 4], [9] * 3]),
        ({"pad_side": "left", "pad_to_multiple_of": 4}, [[9, 9, 9, 1], [9, 2, 3, 4], [9] * 4]),
    ],
)
def test_each_kind_of_field(kind, options, expected):
    padded, lengths = collated([kind([1]), kind([2, 3, 4]), []], pad=9, lengths=True, **options)
    assert (padded.tolist(), padded.dtype, lengths.tolist()) == (expected, torch.int64, [1, 3, 0])


@pytest.mark.parametrize("where", ["thread", "process", "fused"])
def test_labels_and_masks_keep_their_own_pads(where):
    samples = [{"input_ids": [5] * n, "labels": [5] * n, "attention_mask": [1] * n} for n in (1, 3)]
    pipe = ap.source(samples)
    pipe = pipe.map(dict, executor="process", concurrency=1) if where == "fused" else pipe
    options = {
        "pad_side": "left",
        "pad_to_multiple_of": 4,
        "lengths": True,
        "mask_first_labels": False,
    }
    (batch,) = pipe.batch(2).collate(pad=1, executor=None if where == "fused" else where, **options)
    assert batch["input_ids"].tolist() == [[1, 1, 1, 5], [1, 5, 5, 5]]
    assert batch["labels"].tolist() == [[-100, -100, -100, 5], [-100, 5, 5, 5]]
    assert batch["attention_mask"].tolist() == [[0, 0, 0, 1], [0, 1, 1, 1]]
    assert batch["input_ids_lengths"].tolist() == [1, 3]


def test_only_the_first_axis_is_aligned():
    batch = collated([[[1]], [[2, 3], [4, 5]]], pad=0, pad_side="left", pad_to_multiple_of=3)
    assert batch.tolist() == [[[0, 0], [0, 0], [1, 0]], [[0, 0], [2, 3], [4, 5]]]


def test_a_square_attention_mask_is_aligned_on_both_axes():
    samples = [{"attention_mask": np.tri(n, dtype=int)} for n in (1, 2)]
    masks = collated(samples, pad=0, pad_side="left", pad_to_multiple_of=3)["attention_mask"]
    assert masks.tolist() == [[[0] * 3, [0] * 3, [0, 0, 1]], [[0] * 3, [0, 1, 0], [0, 1, 1]]]


def test_an_image_gets_no_more_channels():
    samples = [{"input_ids": [1], "pixels": np.ones((3, 2, 2))}] * 2
    with pytest.raises(ap.StageError, match=r"'pixels'\] may be an image"):
        collated(samples, pad=0, pad_to_multiple_of=8)
    batch = collated(samples, pad={"input_ids": 0}, pad_to_multiple_of=8)
    assert (batch["input_ids"].shape, batch["pixels"].shape) == ((2, 8), (2, 3, 2, 2))


def test_a_pad_must_fit_even_if_only_the_multiple_needs_it():
    with pytest.raises(ap.StageError, match="can't hold -100"):
        collated([{"labels": np.ones(3, np.uint8)}], pad=0, pad_to_multiple_of=4)


def test_each_option_is_in_a_caches_key(tmp_path):
    for options in ({}, {"pad_side": "left"}, {"pad_to_multiple_of": 4}):
        pipe = ap.source([[1], [2, 3]]).batch(2).collate(pad=0, to="numpy", **options)
        assert plain(list(pipe.cache(tmp_path))) == plain(list(pipe))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pad_side": "left"}, ValueError, "give pad= too"),
        ({"pad_to_multiple_of": 8}, ValueError, "give pad= too"),
        ({"pad": 0, "pad_side": "start"}, ValueError, "one of 'right', 'left'"),
        ({"pad": 0, "pad_to_multiple_of": 0}, ValueError, "at least 1"),
        ({"pad": 0, "pad_to_multiple_of": 8.0}, TypeError, "an integer"),
        ({"fn": list, "pad": 0, "pad_side": "left"}, ValueError, "Leave out fn"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ap.source([]).batch(2).collate(**options)


def test_a_label_straight_after_padding_needs_a_choice():
    samples = [{"input_ids": ids, "labels": ids} for ids in ([5, 6], [7, 8, 9])]
    left = {"pad": 0, "pad_side": "left"}
    with pytest.raises(ap.StageError, match=r"mask_first_labels=True, .* pass False"):
        collated(samples, **left)
    for choice, expected in [
        (True, [[-100, -100, 6], [-100, 8, 9]]),
        (False, [[-100, 5, 6], [7, 8, 9]]),
    ]:
        assert collated(samples, **left, mask_first_labels=choice)["labels"].tolist() == expected
    prompts = [{"input_ids": [5] * n, "labels": [-100] + [5] * (n - 1)} for n in (2, 3)]
    assert collated(prompts, **left)["labels"].tolist() == [[-100, -100, 5], [-100, 5, 5]]


@pytest.mark.parametrize("pad", [0, {"input_ids": 0}])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("lengths", "labels"),
    [((2, 1), [0.0, 1.0, 0.0]), ((3, 3), [0.0, 1.0, 0.0]), ((2, 2), [0, 1, 0]), ((1,), [0, 1, 0])],
)
def test_labels_of_a_fixed_size_do_not_grow(lengths, labels, kind, pad):
    samples = [
        {"input_ids": [5] * n, "attention_mask": [1] * n, "labels": kind(labels)} for n in lengths
    ]
    batch = collated(samples, pad=pad, pad_side="left", pad_to_multiple_of=8)
    assert batch["labels"].tolist() == [labels] * len(lengths)
    assert batch["input_ids"].shape == batch["attention_mask"].shape == (len(lengths), 8)


def test_fields_grow_with_the_tokens_or_if_they_vary():
    samples = [
        {"input_ids": [5, 6], "scores": [0.5, 0.5], "labels": [7] * n, "features": [1.0] * 3}
        for n in (1, 5)
    ]
    batch = collated(samples, pad=0, pad_to_multiple_of=4)
    widths = {name: field.shape[1] for name, field in batch.items()}
    assert widths == {"input_ids": 4, "scores": 4, "labels": 8, "features": 3}


def test_without_input_ids_a_field_that_may_be_fixed_needs_a_dict():
    samples = [([5] * n, [0, 1, 0]) for n in (1, 2)]
    with pytest.raises(ap.StageError, match=r"sample\[1\] may have the fixed size 3"):
        collated(samples, pad=0, pad_to_multiple_of=4)
    assert collated(samples, pad={0: 0}, pad_to_multiple_of=4)[0].shape == (2, 4)
    pairs = collated([([5, 6], [6, 7])], pad=0, pad_to_multiple_of=4)
    assert plain(pairs) == plain([torch.tensor([[5, 6, 0, 0]]), torch.tensor([[6, 7, 0, 0]])])


@pytest.mark.parametrize("options", [{"pad_side": "left"}, {"pad_to_multiple_of": 8}])
@pytest.mark.parametrize(
    "samples",
    [
        [{"input_ids": torch.ones(1, n)} for n in (2, 3)],
        [{"input_ids": torch.ones(1, 3)}],
        [torch.ones(1, 3)],
        [np.ones((80, n)) for n in (2, 3)],
        [{"input_ids": [5] * n, "position_ids": np.ones((3, n))} for n in (2, 4)],
    ],
)
def test_a_sequence_along_the_second_axis_is_refused(samples, options):
    with pytest.raises(ap.StageError, match=r"along the second axis.*Take \[0\]"):
        collated(samples, pad=0, **options)
