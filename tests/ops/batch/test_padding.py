"""The fields that `pack` keeps, and what `pack` and `collate` pad each with."""

import json
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, check_strictly

import asyncpipe as ap


def lists(value):
    return {k: lists(v) for k, v in value.items()} if isinstance(value, dict) else value.tolist()


def packed(samples, length, **options):
    return [lists(row) for row in ap.source(samples).pack(length, **options)]


def collated(samples, **options):
    (batch,) = ap.source(samples).batch(len(samples)).collate(**options)
    return batch


def test_pack_keeps_every_per_token_field_and_pads_each_in_its_own_way():
    sample = {
        "text": "ab",
        "id": 7,
        "span": [0, 1, 2],
        "labels": np.array([5, 6], np.uint16),
        "input_ids": [5, 6],
        "attention_mask": torch.ones(2, dtype=torch.int8),
        "keep": [True, True],
        "offsets": [(0, 1), (1, 2)],
        "extra": {"weights": [0.5, 0.5], "label_ids": [1, 1]},
    }
    assert packed([sample], 3, pad=1) == [
        {
            "input_ids": [5, 6, 1],
            "labels": [5, 6, -100],
            "attention_mask": [1, 1, 0],
            "keep": [True, True, False],
            "offsets": [[0, 1], [1, 2], [0, 0]],
            "extra": {"weights": [0.5, 0.5, 0], "label_ids": [1, 1, -100]},
            "position_ids": [0, 1, 0],
            "segment_ids": [1, 1, 0],
        }
    ]
    pad = {"input_ids": 9, "labels": -1, "position_ids": 7, "extra": {"weights": 2}}
    (row,) = packed([sample], 3, pad=pad)
    assert [row[name][-1] for name in [*list(pad)[:3], "attention_mask"]] == [9, -1, 7, 0]
    assert row["extra"] == {"weights": [0.5, 0.5, 2], "label_ids": [1, 1, -100]}


def test_the_tokens_among_named_fields_are_the_first_that_can_be():
    (row,) = packed([{"labels": [1], "x": [2], "y": [3]}], 2, fields=["labels", "x", "y"], pad=9)
    assert (row["labels"], row["x"], row["y"]) == ([1, -100], [2, 9], [3, 0])
    assert packed([{"labels": [1]}], 2, fields=["labels"], pad=9)[0]["labels"] == [1, -100]


@pytest.mark.parametrize("fields", [None, ["input_ids", "position_ids", "segment_ids"]])
def test_pack_keeps_the_users_own_positions_and_segments(fields):
    sample = {"input_ids": [1, 2], "position_ids": [8, 9], "segment_ids": [0, 5]}
    assert packed([sample] * 2, 5, fields=fields, pad=3) == [
        {
            "input_ids": [1, 2, 1, 2, 3],
            "position_ids": [8, 9, 8, 9, 0],
            "segment_ids": [0, 5, 0, 5, 0],
        }
    ]


@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_a_length_that_fits_by_chance_changes_no_row_even_after_a_resume(overflow):
    samples = [{"input_ids": [n] * n, "w": [-n] * n, "span": [0, n]} for n in (0, 5, 2, 2, 1, 2)]
    rows = check_strictly(
        lambda _: ap.source(samples).pack(3, pad=0, overflow=overflow), executors=["inline"]
    )
    for row in rows:
        assert list(row) == ["input_ids", "w", "position_ids", "segment_ids"]
        assert row["w"].tolist() == (-row["input_ids"]).tolist()


def test_a_field_for_each_word_is_left_out_even_where_words_and_tokens_are_as_many():
    counts = [(3, 2), (4, 3), (2, 2), (5, 1), (4, 4)]
    samples = [{"input_ids": [n] * n, "tags": [0] * words} for n, words in counts]
    rows = check_strictly(lambda _: ap.source(samples).pack(3), executors=["inline"])
    assert [list(row) for row in rows] == [["input_ids", "position_ids", "segment_ids"]] * 6


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"w": [1, 2]}, {"w": [1, 2]}, "item 1.*'w' has 2 values for these 3 tokens"),
        ({"w": [1, 2]}, {}, "item 1.*'w' has no numbers"),
        ({"w": [1, 2]}, {"w": None}, "item 1.*'w' has no numbers"),
        ({}, {"w": [1, 2, 3]}, "item 1.*'w' has a value for each"),
        ({"w": [1]}, {"w": [1, 2, 3]}, "item 1.*'w' has a value for each"),
        ({"labels": [1]}, {}, "item 0.*'labels' has 1 values for 2 tokens"),
        ({"labels": [1, None]}, {}, "item 0.*'labels'"),
        ({"segment_ids": 4}, {}, "item 0.*'segment_ids' is not per token"),
    ],
)
def test_a_field_that_would_be_misaligned_or_lost_is_an_error(first, second, message):
    samples = [{"input_ids": [1, 2], **first}, {"input_ids": [1, 2, 3], **second}]
    with pytest.raises(ap.StageError, match=f"{message}.*fields="):
        packed(samples, 5)
    assert packed(samples, 5, fields=["input_ids"])[0]["input_ids"] == [1, 2, 1, 2, 3]


def test_a_class_label_and_words_are_left_out_with_one_line_each(caplog):
    (row,) = packed([{"input_ids": [1], "labels": 3, "words": ["a"]}] * 2, 2)
    assert list(row) == ["input_ids", "position_ids", "segment_ids"]
    assert [record.args[1] for record in caplog.records] == ["'labels'", "'words'"]


def test_a_tuple_of_fields_is_not_taken_for_tokens():
    with pytest.raises(ap.StageError, match="not a tuple of fields"):
        packed([([1, 2], [3, 4])], 2)
    assert packed([(1, 2)], 2)[0]["input_ids"] == [1, 2]


def test_a_pad_for_no_field_is_an_error():
    with pytest.raises(ap.StageError, match="no field 'lables'"):
        packed([{"input_ids": [1], "labels": [1]}], 2, pad={"input_ids": 0, "lables": -1})
    with pytest.raises(ap.StageError, match="no field 'lables'"):
        collated([{"a": {"labels": [1]}}], pad={"a": {"lables": -1}})
    with pytest.raises(ValueError, match="no value for the field 'input_ids'"):
        ap.source([]).pack(2, pad={"labels": -1})


def test_a_stored_state_of_format_2_resumes():
    samples = [{"input_ids": [n] * n, "labels": [-n] * n} for n in range(1, 6)]
    with ap.source(samples).pack(4, pad=9).batch(1).collate(to="numpy").loader() as loader:
        loader.load_state_dict(json.loads((ROOT / "tests/fixtures/pack-2.json").read_text()))
        rows = [batch["labels"][0].tolist() for batch in loader]
    assert rows == [[-3, -3, -4, -4], [-4, -4, -5, -5], [-5, -5, -5, -100]]


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_one_number_in_collate_makes_no_label_and_sets_no_mask(make):
    ends = {"input_ids": 1, "other": 1, "labels": -100, "label": -100, "label_ids": -100}
    ends |= {"ner_labels": -100, "attention_mask": 0, "label_mask": 0, "token_type_ids": 0}
    samples = [dict.fromkeys(ends, make([5] * n)) | {"keep": make([True] * n)} for n in (1, 2)]
    last = {name: column[0, 1].item() for name, column in collated(samples, pad=1).items()}
    assert last == ends | {"keep": False}

    pad = {"input_ids": 3, "other": 4, "label": 0, "attention_mask": 1, "keep": True}
    last = {name: column[0, 1].item() for name, column in collated(samples, pad=pad).items()}
    assert last == ends | pad


@pytest.mark.parametrize("make", [list, np.float16, torch.tensor])
@pytest.mark.parametrize(
    ("tokens", "pad", "expected"),
    [
        ("input_ids", 50257, 0),
        ("chosen_input_ids", 1, 0),
        ("input_ids", -1, -1),
        ("input_ids", {"input_ids": 9, "weights": 2, "rl": 2}, 2),
        ("frames", 3, 3),
    ],
)
def test_a_pad_token_becomes_no_weight_or_reward(make, tokens, pad, expected):
    floats = [make([0.5] * n) for n in (1, 2)]
    samples = [{tokens: [5] * len(f), "weights": f, "rl": {"rewards": f}} for f in floats]
    batch = collated(samples, pad=pad)
    assert batch[tokens][0, 1] == (pad[tokens] if isinstance(pad, dict) else pad)
    assert batch["weights"][0].tolist() == batch["rl"]["rewards"][0].tolist() == [0.5, expected]


def test_labels_are_known_in_nested_dicts_named_tuples_and_dataclasses():
    Pair = namedtuple("Pair", "ids labels")

    @dataclass
    class Record:
        ids: list
        labels: list

    def batch(make):
        return collated([make([1] * n, [1] * n) for n in (1, 2)], pad=7)

    nested = batch(lambda ids, labels: (ids, {"target": {"labels": labels}}))
    for ids, labels in (
        batch(Pair),
        vars(batch(Record)).values(),
        (nested[0], nested[1]["target"]["labels"]),
    ):
        assert (ids[0].tolist(), labels[0].tolist()) == ([1, 7], [1, -100])


def test_unsigned_labels_cannot_be_padded_with_the_ignored_one():
    samples = [{"x": [1], "labels": np.ones(n, np.uint8)} for n in (1, 2, 2)]
    with pytest.raises(ap.StageError, match=r"\['labels'\] is uint8, which can't hold -100"):
        collated(samples, pad=0)
    assert collated(samples[1:], pad=0)["labels"].tolist() == [[1, 1]] * 2
    assert collated(samples, pad={"x": 0, "labels": 255})["labels"][0].tolist() == [1, 255]


@pytest.mark.parametrize(
    ("dtype", "pad"),
    [
        ("uint8", -100),
        ("int8", 128),
        ("int64", 2**63),
        ("int32", 0.5),
        ("int64", float("nan")),
        ("int64", float("inf")),
        ("float16", -1e9),
        ("float32", 1e39),
    ],
)
def test_a_pad_that_a_dtype_cannot_hold_is_an_error(dtype, pad):
    arrays = [np.ones(n, dtype) for n in (1, 2)]
    for samples in (arrays, list(map(torch.from_numpy, arrays))):
        with pytest.raises(ap.StageError, match=f"is {dtype}, which can't hold pad="):
            collated(samples, pad=pad)
    if "8" not in dtype:  # `pack` widens integers.
        with pytest.raises(ap.StageError, match="can't hold pad="):
            packed(arrays, 4, pad=pad)


def test_boolean_labels_are_not_padded_with_a_label():
    samples = [{"input_ids": [1] * n, "labels": [True] * n} for n in (1, 2)]
    for padded in (partial(collated, samples), partial(packed, samples, 4)):
        with pytest.raises(ap.StageError, match="booleans, which can't hold -100"):
            padded(pad=0)
    assert packed(samples, 4, pad={"input_ids": 0, "labels": False})[0]["labels"] == [1, 1, 1, 0]


def test_the_mask_of_an_image_is_not_padded_with_a_class_unasked():
    samples = [dict.fromkeys(["image", "mask", "loss_mask"], np.ones((1, n))) for n in (1, 2)]
    for pad in (255, {"image": 0}):
        with pytest.raises(ap.StageError, match=r"\['mask'\] may be an image's mask"):
            collated(samples, pad=pad)
    for pad, ends in ((0, [0, 0, 0]), ({"image": 7, "mask": 255}, [7, 255, 0])):
        assert [column[0, 0, 1] for column in collated(samples, pad=pad).values()] == ends


def test_floats_hold_infinity():
    samples = [torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)]
    assert collated(samples, pad=-np.inf)[0].tolist() == [1, -np.inf]


@pytest.mark.parametrize(
    ("none", "some"),
    [
        ([], [[1, 2, 3, 4]]),
        ([], [(1, 2, 3, 4)]),
        ((), [[1, 2, 3, 4]]),
        ((), np.array([[1, 2, 3, 4]])),
        ((), torch.tensor([[1, 2, 3, 4]])),
        ([], np.array([[1, 2, 3, 4]])),
        ([], torch.tensor([[1, 2, 3, 4]])),
        (np.array([]), np.array([[1, 2, 3, 4]])),
        (np.zeros((0, 4)), [[1, 2, 3, 4]]),
        (torch.zeros(0, 4), torch.tensor([[1, 2, 3, 4]])),
        (torch.tensor([]), torch.tensor([[1, 2, 3, 4]])),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_an_image_with_no_boxes_beside_one_with_some(none, some, step):
    batch = collated([{"boxes": none}, {"boxes": some}][::step], pad=-1, lengths=True)
    assert batch["boxes"].tolist()[::step] == [[[-1] * 4], [[1, 2, 3, 4]]]
    assert (batch["boxes"].dtype, batch["boxes_lengths"].tolist()[::step]) == (torch.int64, [0, 1])


def test_none_within_a_padded_list_names_its_sample():
    with pytest.raises(ap.StageError, match=r"holds None.* \(item 1\)"):
        collated([[1], [1, None]], pad=0)


def test_an_integer_pad_is_never_rounded_to_another():
    for ones in (partial(np.ones, dtype=np.float16), partial(torch.ones, dtype=torch.bfloat16)):
        with pytest.raises(ap.StageError, match="float16, which can't hold pad=50257"):
            collated([ones(1), ones(2)], pad=50257)
        assert collated([ones(1), ones(1)], pad=50257).tolist() == [[1], [1]]
        assert collated([ones(1), ones(2)], pad=-100)[0].tolist() == [1, -100]


def test_the_masks_of_a_preference_pair_are_not_set():
    names = ["input_ids_chosen", "attention_mask_chosen", "token_type_ids_2", "mask_token_ids"]
    batch = collated([dict.fromkeys(names, [1] * n) for n in (1, 2)], pad=9)
    assert [column[0, 1] for column in batch.values()] == [9, 0, 0, 9]
