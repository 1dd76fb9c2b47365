"""`pack(buffer=)`: whole sequences by best fit."""

import asyncio
import itertools
import json
import weakref
import zlib
from collections import Counter

import numpy as np
import pytest
from helpers import check_strictly, plain, record, through_json

import asyncpipe as ap

SPREADS = {
    "log-normal": lambda random, n: random.lognormal(6, 0.9, n),
    "uniform": lambda random, n: random.integers(1, 2049, n),
    "many short": lambda random, n: random.lognormal(3, 0.8, 8 * n),
    "narrow": lambda random, n: random.integers(200, 400, n),
    "none short": lambda random, n: random.integers(300, 1200, n),
}


def sequences(lengths):
    """No two tokens are equal, and none is the pad, 0."""
    return [list(range(1000 * n + 1, 1000 * n + 1 + length)) for n, length in enumerate(lengths)]


def some(count, most, seed=0):
    return sequences(np.random.default_rng(seed).integers(0, most + 1, count).tolist())


def pieces(row):
    ids, segments = row["input_ids"], row["segment_ids"]
    return [ids[segments == n].tolist() for n in range(1, segments.max() + 1)]


def tokens(rows):
    return Counter(int(token) for row in rows for token in row["input_ids"].ravel() if token)


def test_a_row_begins_with_the_oldest_and_ends_with_the_best_fit():
    rows = list(ap.source(sequences([5, 4, 2, 3, 4])).pack(8, buffer=4, pad=0))
    assert [[len(piece) for piece in pieces(row)] for row in rows] == [[5, 3], [4, 4], [2]]
    assert rows[0]["position_ids"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]


@pytest.mark.parametrize("overflow", ["split", "truncate", "skip"])
@pytest.mark.parametrize("seed", range(8))
def test_every_sequence_is_whole_unless_it_is_too_long(overflow, seed):
    length, buffer = 3 + seed, 1 + seed * 3 % 7
    given = some(60, length * (1 + seed % 3), seed)
    loader = ap.source(given).pack(length, buffer=buffer, pad=0, overflow=overflow).loader()
    rows = list(loader)
    cut = [[each[at : at + length] for at in range(0, len(each), length)] for each in given]
    expected = {
        "split": [piece for parts in cut for piece in parts],
        "truncate": [parts[0] for parts in cut if parts],
        "skip": [parts[0] for parts in cut if len(parts) == 1],
    }
    assert sorted(piece for row in rows for piece in pieces(row)) == expected[overflow]
    assert {len(row["input_ids"]) for row in rows} == {length}
    too_long = sum(len(parts) > 1 for parts in cut)
    assert loader.stats()["pack"].skipped == too_long * (overflow == "skip")


def test_the_placement_and_the_cursor_stay_as_saved_states_know_them():
    lengths = [1 + n * n * 7919 % 997 % (150 if n % 3 else 60) for n in range(1500)]
    loader = ap.source(sequences(lengths)).pack(128, buffer=30, pad=0).loader()
    rows, _, states = record(loader)
    kept = [[*map(pieces, rows)], [state["cursor"] for state in states]]
    assert zlib.crc32(json.dumps(kept).encode()) == 1128190482


def test_bad_arguments_and_samples():
    source = ap.source(sequences([2, 9]))
    with pytest.raises(ValueError, match=r"buffer=4 leaves room .* Give pad="):
        source.pack(8, buffer=4)
    with pytest.raises(ValueError, match="buffer must be at least 1"):
        source.pack(8, buffer=0, pad=0)
    with pytest.raises(TypeError, match="buffer must be an integer"):
        source.pack(8, buffer=True, pad=0)
    with pytest.raises(ap.StageError, match="9 tokens don't fit a row of 8") as caught:
        list(source.pack(8, buffer=4, pad=0, overflow="raise"))
    assert caught.value.origin.index == 1


@pytest.mark.parametrize("buffer", [256, 1000])
@pytest.mark.parametrize("spread", SPREADS)
def test_rows_are_98_percent_full(spread, buffer):
    lengths = SPREADS[spread](np.random.default_rng(0), 8000).clip(1, 2048).astype(int)
    ones = np.ones(2048, int)
    pipe = ap.source(lengths.tolist()).map(lambda n: ones[:n]).pack(2048, buffer=buffer, pad=0)
    assert lengths.sum() / (2048 * sum(1 for _ in pipe)) >= 0.98


@pytest.mark.parametrize("buffer", [256, 1000])
@pytest.mark.parametrize(("mean", "deviation"), [(600, 100), (800, 200), (450, 50)])
def test_rows_of_a_few_like_sequences_are_94_percent_full(mean, deviation, buffer):
    lengths = np.random.default_rng(0).normal(mean, deviation, 8000).clip(1, 2048).astype(int)
    ones = np.ones(2048, int)
    pipe = ap.source(lengths.tolist()).map(lambda n: ones[:n]).pack(2048, buffer=buffer, pad=0)
    assert lengths.sum() / (2048 * sum(1 for _ in pipe)) >= 0.94


def test_a_row_takes_more_sequences_than_the_buffer_if_they_are_short():
    rows = ap.source(sequences([1] * 200)).pack(100, buffer=4, pad=0)
    assert [len(pieces(row)) for row in rows] == [100, 100]


@pytest.mark.parametrize("later", [0, 1, 5, 8, 9, 16])
@pytest.mark.parametrize("buffer", [2, 10])
def test_a_sequence_waits_a_bounded_time_on_an_endless_input(later, buffer):
    def sample(n):
        return [n + 1] * (7 if n % 50 == 0 else later)

    pipe = ap.source(range(10**9)).map(sample).pack(8, buffer=buffer, pad=0)
    with pipe.loader() as loader:
        for row in itertools.islice(loader, 60):
            read = loader.state_dict()["cursor"][0][1]
            assert read - (min(map(min, pieces(row))) - 1) <= max(2 * buffer, 8)


def test_a_state_is_small_and_a_resume_rereads_little():
    lengths = SPREADS["log-normal"](np.random.default_rng(0), 9000).astype(int)
    calls = []
    pipe = ap.source(range(9000)).map(lambda n: calls.append(n) or np.full(lengths[n], n + 1))
    pipe = pipe.pack(2048, buffer=1000, pad=0)
    assert "rereads at most 2,048 inputs" in str(pipe.check())
    with pipe.loader() as loader:
        rows = [(row["input_ids"], loader.state_dict()) for row in loader]
        assert max(len(json.dumps(state)) for _, state in rows) < 2000
        for step in range(300, len(rows), 450):
            calls.clear()
            loader.load_state_dict(state := through_json(rows[step][1]))
            rest = [(row["input_ids"], loader.state_dict()) for row in loader]
            assert [state for _, state in rest] == [state for _, state in rows[step + 1 :]]
            assert np.array_equal([r for r, _ in rest], [r for r, _ in rows[step + 1 :]])
            assert state["cursor"][0][1] - min(calls) <= 2048


def test_only_the_rest_of_a_long_sequence_is_kept():
    alive = weakref.WeakValueDictionary()
    pipe = ap.source(range(200)).map(lambda n: alive.setdefault(n, np.ones(33, int)))
    with pipe.pack(32, buffer=200, pad=0).loader(debug=True) as loader:
        assert max(len(alive) for _ in loader) < 20


@pytest.mark.parametrize("overflow", ["split", "truncate", "skip"])
def test_it_resumes_at_every_step(overflow):
    source = ap.source(some(24, 20)).shuffle()
    check_strictly(
        lambda on: on.map(source, list).pack(8, buffer=4, pad=0, overflow=overflow),
        executors=["inline", "async"],
    )


def test_it_resumes_with_fields_that_it_finds():
    samples = [
        {"input_ids": ids, "labels": ids, "words": [1] * (30 + n % 2), "url": "a"}
        for n, ids in enumerate(some(20, 11))
    ]
    pipe = ap.source(samples).pack(8, buffer=5, pad={"input_ids": 0, "labels": -1})
    for row in check_strictly(lambda _: pipe, executors=["inline"]):
        assert list(row) == ["input_ids", "labels", "position_ids", "segment_ids"]
        assert row["labels"].tolist() == [token or -1 for token in row["input_ids"]]


def fail_on_fifths(sequence):
    return 1 // 0 if len(sequence) % 5 == 4 else sequence


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
def test_check_pipeline_passes(skips, shuffled):
    pipe = ap.source(some(40, 12)).shuffle()
    pipe = pipe.map(fail_on_fifths, on_error=lambda error: None) if skips else pipe
    pipe = pipe.pack(8, buffer=5, pad=0)
    ap.testing.check_pipeline((pipe.shuffle(3) if shuffled else pipe).batch(2))


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_other_world_sizes_give_each_token_once(skips, shuffled, seed):
    given = some(300, 20, seed)
    pipe = ap.source(given).shuffle()
    pipe = pipe.map(fail_on_fifths, on_error=lambda error: None) if skips else pipe
    pipe = pipe.pack(8, buffer=6, pad=0)
    pipe = (pipe.shuffle(4) if shuffled else pipe).batch(2).collate(to="numpy")
    got, states = Counter(), None
    for world_size, steps in [(2, 5 + seed), (3, 1 + seed), (5, 2), (2, None)]:
        saved, states = states, []
        for rank in range(world_size):
            with pipe.loader(rank=rank, world_size=world_size) as loader:
                if saved:
                    loader.load_state_dict(saved)
                got += tokens(itertools.islice(loader, steps))
                states.append(through_json(loader.state_dict()))
    kept = [each for each in given if not skips or len(each) % 5 != 4]
    assert got == Counter(itertools.chain(*kept))


@pytest.mark.parametrize("options", [{"host": "process"}, {"head_start": True}, {"debug": True}])
def test_it_is_the_same_wherever_it_runs(options):
    pipe = ap.source(some(30, 12)).shuffle().pack(8, buffer=5, pad=0)
    with pipe.loader() as usual, pipe.loader(**options) as loader:
        for _ in range(2):
            _, rows, states = record(usual)
            assert record(loader)[1:] == (rows, states)
        for step in (1, 7, len(rows) - 1):
            loader.load_state_dict(states[step])
            assert plain(list(loader)) == rows[step:]


def test_a_state_is_refused_by_another_buffer_or_other_samples():
    given = some(30, 7)
    loader = ap.source(given).pack(8, buffer=5, pad=0).loader()
    state = record(loader)[2][3]
    for buffer in (6, None):
        with pytest.raises(ap.StateError, match="buffer=5"):
            ap.source(given).pack(8, buffer=buffer, pad=0).loader().load_state_dict(state)
    size = [20]
    loader = ap.source(range(5)).map(lambda n: [1] * size[0]).pack(8, buffer=5, pad=0).loader()
    loader.load_state_dict(record(loader)[2][2])
    size[0] = 3
    with pytest.raises(ap.StateError, match="other samples"):
        list(loader)


def test_the_buffer_is_in_a_caches_key(tmp_path):
    for buffer in (None, 2, 9):
        pipe = ap.source(some(30, 7)).pack(8, buffer=buffer, pad=0)
        for _ in range(2):
            assert plain(list(pipe.cache(tmp_path))) == plain(list(pipe))


def test_a_drain_gives_what_the_buffer_holds():
    async def main():
        read, rows = [], []
        pipe = ap.source(range(1, 10**9)).map(lambda n: read.append(n) or [n] * (1 + n % 11))
        async with pipe.pack(8, buffer=20, pad=0).loader() as loader:
            async for row in loader:
                rows.append(row)
                if len(rows) == 3:
                    await loader.drain()
            assert tokens(rows) == {n: 1 + n % 11 for n in read}
            with pytest.raises(ap.StateError, match="drain"):
                loader.state_dict()

    asyncio.run(main())


@pytest.mark.parametrize("ahead", [None, 1])
@pytest.mark.parametrize("steps", [1, 2, 5, 9, 14])
def test_a_queue_gets_back_each_sequence_that_was_not_delivered_in_full(steps, ahead):
    async def main():
        queue, given, rows = asyncio.Queue(), [each for each in some(60, 20) if each], []
        for sequence in given:
            queue.put_nowait(sequence)
        async with ap.source(queue, ahead=ahead).pack(8, buffer=5, pad=0).loader() as loader:
            async for row in loader:
                rows.append(row)
                if len(rows) == steps:
                    break
        left = [queue.get_nowait() for _ in range(queue.qsize())]
        assert left == [each for each in given if not set(each) <= set(tokens(rows))]

    asyncio.run(main())
