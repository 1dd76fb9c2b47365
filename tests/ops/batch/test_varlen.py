"""`collate(cu_seqlens=, mask_first_labels=)`."""

import asyncio
import functools

import numpy as np
import pytest
import torch
from helpers import check_strictly, plain

import asyncpipe as ap


def samples(lengths, **fields):
    tokens = [np.arange(10 * n, 10 * n + length) for n, length in enumerate(lengths, 1)]
    fields = fields or {"labels": lambda ids: ids}
    return [{"input_ids": ids} | {k: make(ids) for k, make in fields.items()} for ids in tokens]


def batches(given, length=6, **options):
    rows = ap.source(given).pack(length, buffer=9, pad=0)
    return rows.batch(2).collate(cu_seqlens=True, **options)


@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_it_covers_the_flat_batch_with_padding_as_a_sequence(to, executor):
    (batch,) = batches(samples([4, 1, 2]), to=to, executor=executor)
    assert type(batch["cu_seqlens"]) is type(batch["labels"])
    assert str(batch["cu_seqlens"].dtype).endswith("int32")
    assert batch["cu_seqlens"].tolist() == [0, 4, 6, 7, 12]
    assert (type(batch["max_seqlen"]), batch["max_seqlen"]) == (int, 5)
    assert batch["input_ids"].tolist() == [[10, 11, 12, 13, 30, 31], [20, 0, 0, 0, 0, 0]]
    assert batch["labels"].tolist() == [[-100, 11, 12, 13, -100, 31], [-100] * 6]


@pytest.mark.parametrize("host", ["here", "process"])
def test_the_longest_length_stays_an_int_on_a_device(host):
    device = "cuda" if torch.cuda.is_available() else "meta"
    with batches(samples([4, 1, 2])).to_torch(device=device, host=host) as dataset:
        (batch,) = dataset
    assert (batch["cu_seqlens"].device.type, batch["cu_seqlens"].dtype) == (device, torch.int32)
    assert type(batch["max_seqlen"]) is int


@pytest.mark.parametrize("options", [{"buffer": 8}, {"overflow": "raise"}])
def test_attention_and_loss_equal_those_of_each_sequence_alone(options):
    random = np.random.default_rng(0)
    given = [random.integers(1, 50, n) for n in random.integers(1, 13, 25)]
    generator = torch.Generator().manual_seed(0)
    words, places = (torch.randn(n, 8, generator=generator).double() for n in (50, 16))

    def loss(ids, positions, labels, mask):
        x = (words[ids] + places[positions])[None]
        logits = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)[0] @ words.T
        return torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")

    expected = sum(
        loss(ids, torch.arange(len(ids)), ids, torch.ones(len(ids), len(ids)).tril().bool())
        for ids in map(torch.as_tensor, given)
    )
    rows = ap.source([{"input_ids": ids, "labels": ids} for ids in given])
    total = 0
    for batch in rows.pack(16, pad=0, **options).batch(3).collate(cu_seqlens=True):
        sizes = batch["cu_seqlens"].diff().tolist()
        assert max(sizes) == batch["max_seqlen"]
        mask = torch.block_diag(*(torch.ones(n, n).tril() for n in sizes)).bool()
        total += loss(*(batch[k].flatten() for k in ("input_ids", "position_ids", "labels")), mask)
    assert torch.isclose(total, expected, rtol=1e-12)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, np.ndarray.tolist])
def test_kept_rows_are_not_changed(convert):
    rows = list(ap.source(samples([4, 2, 3])).pack(6, pad=0))
    rows = [row | {"labels": convert(row["labels"])} for row in rows]
    before = plain(rows)
    (batch,) = ap.source(rows).batch(2).collate(cu_seqlens=True)
    assert batch["labels"][0].tolist() == [-100, 11, 12, 13, -100, 21]
    assert plain(rows) == before


def test_windows_of_a_corpus_work_too(tmp_path):
    pattern = tmp_path / "tokens-{:d}.bin"
    (shard,) = asyncio.run(ap.source([[1, 2, 3], [4, 5, 6, 7, 8]]).write_tokens(str(pattern)))
    windows = ap.tokens(shard.url, length=4, boundaries=True)
    (batch,) = windows.batch(2).collate(cu_seqlens=True, mask_first_labels=False)
    assert batch["cu_seqlens"].tolist() == [0, 3, 4, 8]


def test_masking_can_be_turned_off():
    (batch,) = batches(samples([4, 2]), mask_first_labels=False)
    assert batch["labels"].tolist() == batch["input_ids"].tolist()


@pytest.mark.parametrize(
    ("name", "message"),
    [("targets", "no 'labels'"), ("ner_labels", "'ner_labels' may"), ("shift_labels", "may hold")],
)
def test_labels_of_another_name_must_be_named(name, message):
    given = samples([3, 2], **{name: lambda ids: ids})
    with pytest.raises(ap.StageError, match=f"{message}.*mask_first_labels=False"):
        list(batches(given))
    (batch,) = batches(given, mask_first_labels=[name])
    assert batch[name].tolist() == [[-100, 11, 12, -100, 21, -100]]


def test_nested_labels_are_named_with_dots():
    given = samples([3, 3], text=lambda ids: {"labels": ids})
    with pytest.raises(ap.StageError, match=r"'text\.labels' may"):
        list(batches(given))
    (batch,) = batches(given, mask_first_labels=["text.labels"])
    assert batch["text"]["labels"].tolist() == [[-100, 11, 12, -100, 21, 22]]


OWN = {
    "zeros": np.zeros_like,
    "ones": np.ones_like,
    "halves": lambda ids: 1 + (np.arange(len(ids)) > 1),
    "from 0": lambda ids: np.arange(len(ids)),
    "from 2": lambda ids: np.arange(len(ids)) + 2,
    "twice": lambda ids: np.arange(len(ids)) % 2,
}


@pytest.mark.parametrize("segments", [None, "zeros", "ones", "halves"])
@pytest.mark.parametrize("positions", [None, "from 0", "from 2", "twice"])
def test_the_samples_own_ids_give_the_right_edges_or_an_error(segments, positions):
    own = {"segment_ids": segments, "position_ids": positions}
    given = samples([4, 3], labels=np.array, **{k: OWN[v] for k, v in own.items() if v})
    if segments is None and positions != "twice":
        assert next(iter(batches(given, 9)))["cu_seqlens"].tolist() == [0, 4, 7, 9]
    else:
        with pytest.raises(ap.StageError, match="don't show where its sequences begin"):
            list(batches(given, 9))


def test_unbatch_gives_the_rows_without_the_batchs_own_fields():
    pipe = batches(samples([4, 1, 2, 6, 3, 3]), to="numpy")
    rows = check_strictly(lambda _: pipe.unbatch(), executors=["inline"])
    assert list(rows[0]) == ["input_ids", "labels", "position_ids", "segment_ids"]
    again = pipe.unbatch().batch(2).collate(cu_seqlens=True, to="numpy")
    assert plain(list(again)) == plain(list(pipe))


def test_each_option_is_in_a_caches_key(tmp_path):
    rows = ap.source(samples([4, 1, 2])).pack(6, pad=0).batch(2)
    varlen = {"cu_seqlens": True}
    for options in ({}, {"mask_first_labels": True}, varlen, varlen | {"mask_first_labels": False}):
        pipe = rows.collate(to="numpy", **options)
        for _ in range(2):
            assert plain(list(pipe.cache(tmp_path))) == plain(list(pipe))


def test_bad_arguments_and_rows():
    pipe = ap.source(samples([2, 2])).batch(2)
    for options, error, message in [
        ({"fn": list, "cu_seqlens": True}, ValueError, "Leave out fn"),
        ({"fn": list, "mask_first_labels": True}, ValueError, "Leave out fn"),
        ({"cu_seqlens": True, "mask_first_labels": "labels"}, TypeError, "must be a list"),
        ({"cu_seqlens": True, "pad": 0, "pad_side": "left"}, ValueError, "padded already"),
    ]:
        with pytest.raises(error, match=message):
            pipe.collate(**options)
    for unpacked in (pipe, ap.source(np.ones((4, 2))).batch(2)):
        with pytest.raises(ap.StageError, match=r"put pack\(\) before"):
            list(unpacked.collate(cu_seqlens=True))
    with pytest.raises(ap.StageError, match="no field 'targets'"):
        list(batches(samples([2]), mask_first_labels=["targets"]))
    with pytest.raises(ap.StageError, match="can't hold -100"):
        list(batches(samples([6], labels=lambda ids: ids > 0)))


SEPARATING = [{"cu_seqlens": True}, {"mask_first_labels": True}]


def without_segments(row):
    return {name: value for name, value in row.items() if name != "segment_ids"}


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_hugging_face_model_gives_the_loss_of_separate_sequences(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=70,
        num_hidden_layers=2,
        initializer_range=0.5,
        attn_implementation=attention,
        **sizes,
    )
    model = transformers.LlamaForCausalLM(config)

    def loss(pipe):
        return sum(model(**batch, use_cache=False, num_items_in_batch=1).loss for batch in pipe)

    source = ap.source(samples([9, 7, 12, 3, 1], labels=np.array, attention_mask=np.ones_like))
    expected, rows = loss(source.batch(1).collate()), source.pack(16, buffer=9, pad=0)
    for pipe in [
        *(rows.batch(2).collate(**options) for options in SEPARATING),
        rows.map(without_segments).batch(2).collate(mask_first_labels=True),
        source.batch(3).collate(pad=0, pad_side="left", mask_first_labels=True),
    ]:
        assert torch.isclose(loss(pipe), expected, rtol=1e-4)


@pytest.mark.parametrize("options", SEPARATING)
def test_an_attention_mask_is_dropped_unless_it_says_more_than_the_padding(options):
    def collated(mask):
        given = samples([3, 2], labels=np.array, attention_mask=mask)
        rows = list(ap.source(given).pack(6, pad=0))
        (batch,) = ap.source(rows).batch(1).collate(**options)
        assert "attention_mask" in rows[0]
        return batch

    assert "attention_mask" not in collated(np.ones_like)
    assert "attention_mask" not in collated(lambda ids: ids > 0)
    for mask in (lambda ids: ids % 2, lambda ids: ids // 10):
        with pytest.raises(ap.StageError, match=r"says more than .* Tokenize without padding"):
            collated(mask)


def test_a_mask_of_two_axes_stays():
    rows = ap.source(samples([3, 2])).pack(6, pad=0)
    rows = rows.map(lambda row: row | {"attention_mask": np.tri(6)})
    (batch,) = rows.batch(1).collate(cu_seqlens=True)
    assert batch["attention_mask"].shape == (1, 6, 6)


@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize("change", [dict, without_segments])
def test_first_labels_are_masked_without_cu_seqlens(change, pad):
    given = samples([3, 2], labels=np.array, attention_mask=np.ones_like)
    rows = ap.source(given).pack(7, pad=0).map(change)
    (batch,) = rows.batch(1).collate(mask_first_labels=True, pad=pad)
    assert batch["labels"].tolist() == [[-100, 11, 12, -100, 21, -100, -100]]
    assert not {"attention_mask", "cu_seqlens"} & set(batch)


def test_a_sample_that_is_padded_on_the_left_loses_its_first_real_label():
    sample = {"input_ids": [0, 5, 6], "labels": [-100, 5, 6], "attention_mask": [0, 1, 1]}
    (batch,) = ap.source([sample]).batch(1).collate(pad=0, mask_first_labels=True)
    assert batch["labels"].tolist() == [[-100, -100, 6]]
    assert batch["attention_mask"].tolist() == [[0, 1, 1]]


@pytest.mark.parametrize(
    ("name", "dtype"), [("loss_mask", int), ("loss_mask", bool), ("weights", float), ("keep", bool)]
)
def test_masks_and_weights_are_masked_with_0(name, dtype):
    given = samples([3, 2], **{name: lambda ids: np.ones(len(ids), dtype)})
    (batch,) = batches(given, mask_first_labels=[name])
    assert batch[name].tolist() == [[0, 1, 1, 0, 1, 0]]


def test_integers_of_another_name_need_a_pad():
    given = samples([3, 2], weights=np.ones_like)
    with pytest.raises(ap.StageError, match="may hold labels, which take -100, or weights"):
        list(batches(given, mask_first_labels=["weights"]))
    (batch,) = batches(given, mask_first_labels=["weights"], pad={"weights": 0})
    assert batch["weights"].tolist() == [[0, 1, 1, 0, 1, 0]]


def test_labels_are_masked_with_their_own_pad_in_full_rows_too():
    source = ap.source(samples([2, 2, 3]))
    rows = source.pack(4, buffer=9, pad={"input_ids": 0, "labels": -1})
    expected = [[[-1, 11, -1, 21]], [[-1, 31, 32, -1]]]
    assert [b["labels"].tolist() for b in rows.batch(1).collate(cu_seqlens=True)] == expected
    kept = ap.source(list(rows)).batch(1)
    with pytest.raises(ap.StageError, match=r"padded with -1.*pad=\{'labels': -1\}"):
        list(kept.collate(cu_seqlens=True))
    named = kept.collate(cu_seqlens=True, pad={"labels": -1})
    assert [batch["labels"].tolist() for batch in named] == expected
    with pytest.raises(ap.StageError, match="with different values"):
        list(ap.concat(rows, source.pack(4, pad=0)).batch(2).collate(cu_seqlens=True))


@pytest.mark.parametrize("options", [{}, {"pad": {"labels": -100}}, {"executor": "process"}])
def test_lists_all_become_rows_like_the_masked_labels(options):
    given = [{"input_ids": ids, "labels": ids, "span": [0, 1]} for ids in ([1, 2, 3], [4, 5, 6])]
    (batch,) = ap.source(given).batch(2).collate(mask_first_labels=True, **options)
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3], [4, 5, 6]],
        "labels": [[-100, 2, 3], [-100, 5, 6]],
        "span": [[0, 1], [0, 1]],
    }


def test_lists_of_several_lengths_still_need_a_pad():
    given = [{"input_ids": ids, "labels": ids} for ids in ([1, 2, 3], [4, 5])]
    with pytest.raises(ap.StageError, match="pass pad="):
        list(ap.source(given).batch(2).collate(mask_first_labels=True))


def test_packed_rows_that_no_longer_show_their_edges_are_an_error():
    rows = ap.source(samples([3, 2])).pack(6, pad=0).select("input_ids", "labels")
    with pytest.raises(ap.StageError, match="lost their segment_ids and position_ids"):
        list(rows.batch(1).collate(mask_first_labels=True))


def test_a_masked_field_is_padded_with_the_value_that_masks_it():
    given = ap.source(samples([3, 2], targets=np.array, weights=lambda ids: ids / ids))
    (batch,) = given.batch(2).collate(pad=7, mask_first_labels=["targets", "weights"])
    assert batch["targets"].tolist() == [[-100, 11, 12], [-100, 21, -100]]
    assert batch["weights"].tolist() == [[0, 1, 1], [0, 1, 0]]

    rows = ap.source(samples([3, 2])).pack(6, pad={"input_ids": 0, "labels": -1})
    (batch,) = rows.batch(1).collate(pad=0, pad_to_multiple_of=4, mask_first_labels=True)
    assert batch["labels"].tolist() == [[-1, 11, 12, -1, 21, -1, -1, -1]]


@pytest.mark.parametrize("name", ["{side}_{field}", "{field}_{side}", "{side}.{field}"])
def test_each_side_of_a_preference_pair_is_masked_at_its_own_start(name):
    def pair(**sides):
        # The zeros are a tokenizer's padding.
        parts = {
            side: {"input_ids": ids, "labels": ids, "attention_mask": np.sign(ids)}
            for side, ids in sides.items()
        }
        flat = {name.format(side=s, field=f): v for s in parts for f, v in parts[s].items()}
        return (parts if "." in name else flat) | {"input_ids": [9]}

    pairs = [pair(chosen=[1, 2], rejected=[0, 4, 5]), pair(chosen=[1, 2, 3], rejected=[4])]
    names = [name.format(side=side, field="labels") for side in ("chosen", "rejected")]
    pad = 0 if "." in name else {field: -100 * (field in names) for field in pairs[0]}
    (batch,) = ap.source(pairs).batch(2).collate(pad=pad, pad_side="left", mask_first_labels=names)
    assert [functools.reduce(dict.get, each.split("."), batch).tolist() for each in names] == [
        [[-100, -100, 2], [-100, 2, 3]],
        [[0, -100, 5], [-100, -100, -100]],
    ]


@pytest.mark.parametrize(
    ("choice", "message"), [(None, "straight after padding"), (True, "Name the fields")]
)
def test_labels_of_any_name_need_a_choice_after_padding(choice, message):
    given = [{"chosen_input_ids": ids, "chosen_labels": ids} for ids in ([1, 2], [3, 4, 5])]
    with pytest.raises(ap.StageError, match=message):
        list(ap.source(given).batch(2).collate(pad=0, pad_side="left", mask_first_labels=choice))


def test_rows_may_lose_their_first_token_also_if_it_was_a_whole_sequence():
    rows = ap.source([[1], [2, 3, 4, 5], [6]]).pack(5, pad=0)
    shifted = rows.map(lambda row: {name: value[1:] for name, value in row.items()})
    (batch,) = shifted.batch(2).collate(cu_seqlens=True, mask_first_labels=False)
    assert batch["cu_seqlens"].tolist() == [0, 4, 8]
