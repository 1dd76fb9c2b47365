"""Batches of arrays' rows, beside the same pipeline run sample by sample."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import check_strictly, plain, record, through_json

import asyncpipe as ap

GATHERS = "[gathers rows]"
ROWS = np.arange(23 * 6, dtype=np.float32).reshape(23, 2, 3)
LABELS = np.arange(23)


def whole_run(pipe, **options):
    """Two epochs' items and states, and each stage's counts."""
    with pipe.loader(seed=3, **options) as loader:
        epochs = [record(loader)[1:] for _ in range(2)]
        return epochs, {name: (s.items, s.skipped) for name, s in loader.stats().items()}


def assert_same(batches, then=lambda pipe: pipe, to="torch", **options):
    fast, slow = then(batches.collate(to=to)), then(batches.collate(to=to, concurrency=1))
    assert GATHERS in fast.graph()
    assert GATHERS not in slow.graph()
    assert whole_run(fast, **options) == whole_run(slow, **options)


ARRAYS = {
    "rows": ROWS,
    "numbers": LABELS,
    "flags": LABELS % 2 == 0,
    "halves": ROWS.astype(np.float16),
    "complex": ROWS * 1j,
    "unsigned": LABELS.astype(np.uint64),
    "big-endian": ROWS.astype(">f4"),
    "big-endian numbers": LABELS.astype(">i2"),
    "by column": np.asfortranarray(ROWS),
    "strided": ROWS[::-2, :, 1:],
    "broadcast": np.broadcast_to(ROWS[0], ROWS.shape),
    "no columns": np.zeros((23, 0)),
    "tensor": torch.from_numpy(ROWS),
    "tensor of numbers": torch.from_numpy(LABELS),
    "transposed tensor": torch.from_numpy(ROWS).transpose(1, 2),
}


@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("name", ARRAYS)
def test_each_kind_of_array(name, to):
    batches = ap.source(ARRAYS[name]).shuffle().batch(5)
    assert_same(batches, to=to)
    for batch in map(np.asarray, batches.collate(to=to)):
        assert batch.flags.c_contiguous
        assert batch.flags.writeable
        assert not np.shares_memory(batch, np.asarray(ARRAYS[name]))


def test_bfloat16_is_a_tensor_or_an_error():
    batches = ap.source(torch.from_numpy(ROWS).bfloat16()).shuffle().batch(5)
    assert_same(batches)
    with pytest.raises(ap.StageError, match="NumPy has no type"):
        list(batches.collate(to="numpy"))


@pytest.mark.parametrize("host", ["here", "process"])
def test_a_memory_map(tmp_path, host):
    np.save(tmp_path / "rows.npy", ROWS)
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert_same(ap.zip(ap.source(rows), ap.source(LABELS)).shuffle().batch(5), host=host)
    assert "here, since 'collate' only gathers" in ap.source(rows).batch(5).collate().graph()


def pairs():
    return ap.zip(ap.source(ROWS), ap.source(LABELS))


PICKS = {
    "in order": lambda: ap.source(ROWS),
    "nothing": lambda: ap.source(ROWS).skip(23),
    "a slice": lambda: ap.source(ROWS).skip(3).shuffle().take(11).shuffle(),
    "a split": lambda: ap.source(ROWS).split({"a": 0.7, "b": 0.3})["a"].shuffle(),
    "draws": lambda: ap.source(ROWS).sample(count=40),
    "a sampler": lambda: ap.source(ROWS).sample([4, 4, 1, 22, 0, 7, 4]),
    "a zip": lambda: pairs().shuffle(),
    "draws of a zip": lambda: pairs().sample(count=17),
    "a zip of zips": lambda: ap.zip(pairs(), ap.source(LABELS[:19]), strict=False).shuffle(),
    "a zip of shuffles": lambda: ap.zip(*(ap.source(x).shuffle(seed=1) for x in (ROWS, LABELS))),
}


def with_draws(pipe):
    """Random numbers follow from origins, so these show any difference in those."""

    def draw(item):
        return item, ap.rng().random()

    return pipe.map(draw).map(lambda pair: [pair[1]] * len(pair[0])).unbatch().map(draw).repeat(2)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("name", PICKS)
def test_each_way_to_pick_rows(name, drop_last):
    batches = PICKS[name]().batch(4, drop_last=drop_last)
    assert_same(batches)
    assert_same(batches, with_draws)
    assert_same(batches, rank=1, world_size=3)


class Origins(ap.extend.Operator):
    async def run(self, ctx, cursor):
        async for _, position, origin in ctx.input(cursor):
            yield origin, position, origin


def test_the_stages_after_it(tmp_path):
    batches = pairs().shuffle().batch(4)
    assert_same(batches, lambda pipe: pipe.apply(Origins()))
    assert_same(batches, lambda pipe: pipe.shuffle(3).batch(2))
    assert_same(batches, lambda pipe: pipe.map(lambda _: ap.rng().random(), executor="process"))
    cached = pairs().batch(4).collate().cache(tmp_path)
    assert plain(list(cached)) == plain(list(cached)) == plain(list(pairs().batch(4).collate()))
    (entry,) = tmp_path.rglob("*.items")
    assert b"RowOrigins" not in entry.read_bytes()


def test_an_error_after_it_names_the_rows():
    pipe = ap.source(ROWS).skip(8).batch(4).collate().map(lambda batch: 1 / 0)
    with pytest.raises(ap.StageError) as caught:
        list(pipe)
    assert [sample.index for sample in caught.value.origin.samples] == [8, 9, 10, 11]


def test_the_promises_hold():
    pipe = pairs().shuffle().batch(4).collate()
    check_strictly(lambda on: pipe, executors=["inline"])
    ap.testing.check_pipeline(pipe)


@pytest.mark.parametrize("host", ["here", "process"])
def test_with_a_head_start(host):
    pipe = pairs().shuffle().batch(4).collate().map(lambda batch: batch[1], executor="thread")
    with pipe.loader(head_start=True, host=host) as early, pipe.loader() as usual:
        assert plain([list(early) for _ in range(3)]) == plain([list(usual) for _ in range(3)])


@pytest.mark.parametrize(("old", "new"), [(1, 2), (2, 1), (2, 3), (3, 2), (2, 4)])
def test_on_another_world_size(old, new):
    pipe, states, got = ap.source(np.arange(100)).shuffle().batch(4).collate(), [], []
    for rank in range(old):
        with pipe.loader(rank=rank, world_size=old) as loader:
            got += next(iter(loader)).tolist()
            states.append(loader.state_dict())
    for rank in range(new):
        with pipe.loader(rank=rank, world_size=new) as loader:
            loader.load_state_dict(states)
            got += torch.cat(list(loader)).tolist()
    assert sorted(got) == list(range(100))


@pytest.mark.parametrize("count", [4097, 65_536, 150_001])
def test_a_long_array_has_the_order_of_a_range_and_resumes_anywhere(count):
    order = list(ap.source(range(count)).shuffle().loader(seed=5))
    pipe = ap.source(np.arange(count)).shuffle().batch(1000).collate(to="numpy")
    with pipe.loader(seed=5, memory=200_000) as loader:
        first = list(itertools.islice(loader, count // 1500))
        state = through_json(loader.state_dict())
    with pipe.loader(seed=5) as loader:
        loader.load_state_dict(state)
        assert np.concatenate([*first, *loader]).tolist() == order


def test_a_strided_array_is_not_copied_whole():
    rows = np.zeros((4000, 20_000), np.uint8)[:, ::2]
    tracemalloc.start()
    try:
        count = sum(map(len, ap.source(rows, verify=False).shuffle().batch(8).collate(to="numpy")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 4000
    assert peak < rows.nbytes / 2


@pytest.mark.parametrize(
    "rows",
    [np.array(["a", "bb"]), np.ma.masked_equal([[1], [2]], 1), np.zeros(2, "i4,i4"), [ROWS[0]] * 2],
)
def test_other_data_goes_sample_by_sample(rows):
    assert GATHERS not in ap.source(rows).batch(2).collate(to="numpy").graph()
