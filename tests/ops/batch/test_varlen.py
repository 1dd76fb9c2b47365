"""`collate(cu_seqlens=True)`."""

import asyncio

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
    for options in ({}, varlen, varlen | {"mask_first_labels": False}):
        pipe = rows.collate(to="numpy", **options)
        for _ in range(2):
            assert plain(list(pipe.cache(tmp_path))) == plain(list(pipe))


def test_bad_arguments_and_rows():
    pipe = ap.source(samples([2, 2])).batch(2)
    for options, error, message in [
        ({"fn": list, "cu_seqlens": True}, ValueError, "Leave out fn"),
        ({"mask_first_labels": False}, ValueError, "only with cu_seqlens"),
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
        list(batches(samples([6], keep=lambda ids: ids > 0), mask_first_labels=["keep"]))
