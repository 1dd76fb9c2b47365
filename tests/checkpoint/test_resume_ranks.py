"""States of several ranks, resumed on the same number or another, all in one process."""

import asyncio
import io
import itertools
import json
import os
import pickle
import random
from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import ROOT, keys, plain, record, shard_bytes, through_json, write_shards
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncpipe as ap


def run(make, world_size, states, steps=None):
    """Each rank's items and its state after `steps`, which may differ by rank."""
    items, after = [], []
    for rank in range(world_size):
        with make(rank=rank, world_size=world_size) as loader:
            if states is not None:
                loader.load_state_dict(states)
            limit = steps[rank] if isinstance(steps, list) else steps
            items.append([plain(item) for item in itertools.islice(loader, limit)])
            after.append(through_json(loader.state_dict()))
    return items, after


def counted(items):
    return Counter(repr(item) for share in items for item in share)


def check_worlds(pipe, worlds, steps):
    """The first world's batches all come once, and the next epoch is divided afresh."""
    expected, got, states = counted(run(pipe.loader, worlds[0], None)[0]), Counter(), None
    for world_size, count in zip(worlds, [*steps, None], strict=False):
        items, states = run(pipe.loader, world_size, states, count)
        got += counted(items)
    assert got == expected
    return items, states


def indexed(folder):
    return ap.source(range(300)).shuffle().map(lambda n: (n, ap.rng().random())).batch(4)


def shuffled_tars(folder):
    write_shards(folder, [30, 41, 17, 52, 33, 29, 45, 8, 36])
    samples = ap.files(folder).shuffle().read_tar().shuffle(20)
    return samples.filter(lambda s: int(s["cls"]) % 5).map(lambda s: s["__key__"]).batch(3)


def packed_text(folder):
    dice, tokens = random.Random(0), itertools.count()

    def documents(count):
        return [{"ids": list(itertools.islice(tokens, dice.randint(1, 30)))} for _ in range(count)]

    for number in range(5):
        rows = documents(30 + 7 * number)
        (folder / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(documents(120)), folder / "a.parquet", row_group_size=25)
    web = ap.files(folder / "*.jsonl").shuffle().read_jsonl()
    books = ap.files(folder / "*.parquet").read_parquet()
    mixed = ap.mix([web, books], [2, 1], size=lambda row: len(row["ids"])).shuffle(16)
    return mixed.pack(24, fields=["ids"], pad=-1).batch(2).collate(to="numpy")


@pytest.mark.parametrize("build", [indexed, shuffled_tars, packed_text])
@pytest.mark.parametrize(
    "worlds", [(4, 2), (2, 4), (3, 2), (4, 3, 5), (1, 3, 1), (4, 3, 3, 2)], ids=str
)
def test_another_world_size_gets_the_rest_once(tmp_path, build, worlds):
    pipe = build(tmp_path)
    items, states = check_worlds(pipe, worlds, [4] * (len(worlds) - 1))
    assert all(items)
    with pipe.loader(rank=0, world_size=worlds[-1]) as loader:
        loader.set_epoch(1)
        assert run(pipe.loader, worlds[-1], states)[0][0] == plain(list(loader))


SMALL = [
    ap.source(range(61)).shuffle().map(abs).batch(2),
    ap.source(lambda: range(61)).filter(lambda n: n % 7).shuffle(4),
    ap.concat(ap.source(range(30)).map(abs), ap.source(range(30, 61))).shuffle().batch(2).batch(2),
    ap.source(range(61)).bucket(lambda n: n % 5, size=2, buffer=6).map(sorted),
    ap.source(range(61)).batch(3, drop_last=True).prefetch(2),
]


@pytest.mark.slow
@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.sampled_from(SMALL),
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), min_size=1, max_size=4),
    st.integers(1, 6),
)
def test_any_worlds_at_any_steps(pipe, steps, last):
    """Ranks stop at different steps, so some have not begun and some are in the next epoch."""
    expected, got, states = counted(run(pipe.loader, len(steps[0]), None)[0]), Counter(), None
    if not any(steps[0]):
        return
    for counts in [*steps, [None] * last]:
        if states and all(state["epoch"] for state in states):
            break
        if states and len(states) == len(counts):  # Each rank takes up its own state.
            counts = [0 if state["epoch"] else n for state, n in zip(states, counts, strict=True)]
        items, states = run(pipe.loader, len(counts), states, counts)
        got += counted(items)
    assert got == expected


def test_states_stay_small_however_often_the_world_changes():
    pipe, states = ap.source(range(100_000)).shuffle().batch(2), None
    for world_size in [4, 3, 5, 7, 2] * 6:
        states = run(pipe.loader, world_size, states, 11)[1]
        assert max(len(json.dumps(state)) for state in states) < 1000


def test_one_rank_takes_over_from_many():
    check_worlds(ap.source(range(400)).shuffle(3).batch(2), (40, 1, 1, 3), [1, 70, 9])


def test_a_dealt_rank_resumes_from_its_own_state_at_every_step(tmp_path):
    pipe = shuffled_tars(tmp_path)
    before = run(pipe.loader, 5, None, 5)[1]
    with pipe.loader(rank=1, world_size=3) as loader:
        loader.load_state_dict(before)
        _, items, states = record(loader)
        for step, state in enumerate(states):
            loader.load_state_dict(state)
            assert loader.state_dict() == state
            assert record(loader)[1:] == (items[step:], states[step:])


@pytest.mark.parametrize("old", ["inline", "process"])
@pytest.mark.parametrize("new", ["thread", "process"])
def test_the_executor_may_change_with_the_world(old, new):
    def pipe(executor):
        noisy = ap.source(range(90)).shuffle().map(lambda _: ap.rng().random(), executor=executor)
        return noisy.batch(4).collate(to="numpy")

    first, states = run(pipe(old).loader, 3, None, 2)
    rest = run(pipe(new).loader, 2, states)[0]
    assert counted(first + rest) == counted(run(pipe("inline").loader, 3, None)[0])


@pytest.mark.parametrize("combine", [lambda a, b: a, lambda a, b: ap.concat(a, b).shuffle()])
def test_ranks_that_split_an_old_share_decode_only_their_own_batches(combine):
    decoded = []
    a, b = (ap.source(range(n, n + 80)).map(lambda n: decoded.append(n) or n) for n in (0, 80))
    pipe = combine(a, b).batch(4)
    states = run(pipe.loader, 2, None, 3)[1]
    decoded.clear()
    rest = run(pipe.loader, 5, states)[0]
    assert sorted(decoded) == sorted(n for share in rest for batch in share for n in batch)


def test_an_endless_pipeline_goes_on_with_every_old_share():
    pipe = ap.source(range(40)).shuffle().repeat()
    first, states = run(pipe.loader, 4, None, 3)
    rest = run(pipe.loader, 2, states, 14)[0]
    assert sorted(n for share in first + rest for n in share) == list(range(40))


def test_ranks_that_split_an_unordered_share_agree_on_its_batches():
    async def jittery(n):
        await asyncio.sleep(random.random() / 500)
        return n

    pipe = ap.source(range(200)).map(jittery, ordered=False).batch(4)
    first, states = run(pipe.loader, 2, None, 3)
    second, states = run(pipe.loader, 5, states, 2)
    rest = run(pipe.loader, 3, states)[0]
    assert sorted(n for share in first + second + rest for b in share for n in b) == [*range(200)]


class Counting:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 60:
            self.at += 1
            yield self.at

    def state_dict(self):
        return self.at

    def load_state_dict(self, at):
        self.at = at


class Rewinding:
    def __iter__(self):
        self.at = 0
        while self.at < 4000:
            self.at += 1
            yield self.at


@pytest.mark.parametrize("source", [Counting, Rewinding])
def test_a_source_that_keeps_its_position_is_read_at_several(source):
    check_worlds(ap.source(source()).batch(2), (5, 2), [2])


def test_a_source_that_cannot_be_copied_says_so():
    def make(**place):
        return ap.source(n for n in range(24)).loader(**place)

    with pytest.raises(ap.StateError, match=r"another world size.*function"):
        run(make, 2, run(make, 4, None, 2)[1])


def test_a_rank_of_a_larger_world_can_pad_without_a_share_of_its_own():
    pipe = ap.source(range(6))
    rest = run(pipe.to_torch, 8, run(pipe.to_torch, 2, None, 1)[1])[0]
    assert [len(share) for share in rest] == [1] * 8


def test_an_iterable_that_runs_dry_is_padded_with_copies():
    class Once:
        def __init__(self):
            self.items = iter(range(5))

        def __len__(self):
            return 5

        def __iter__(self):
            yield from self.items

    dataset = ap.source(Once()).to_torch(rank=1, world_size=2)
    assert flagged(dataset) == [(1, False), (3, False), (1, True)]


def test_a_distributed_sampler_resumes_on_another_world_size():
    def make(rank, world_size):
        sampler = torch.utils.data.DistributedSampler(range(60), world_size, rank)
        return ap.source(range(60)).sample(sampler).to_torch(rank=rank, world_size=world_size)

    first, states = run(make, 3, None, 4)
    rest = run(make, 2, states)[0]
    assert sorted(n for share in first + rest for n in share) == list(range(60))


def test_a_late_resume_opens_no_finished_shard_and_decodes_little(server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 50, 10)) for n in range(40)]
    decoded = []
    samples = ap.files(urls).shuffle().read_tar(interleave=2)
    pipe = samples.map(lambda s: decoded.append(0) or s).shuffle(10).map(lambda s: s["__key__"])
    for world_size in (2, 4):
        states = run(pipe.loader, 2, None, 930)[1]
        server.requests.clear()
        decoded.clear()
        rest = [key for share in run(pipe.loader, world_size, states)[0] for key in share]
        assert len(rest) == 140
        assert {r.path for r in server.requests} == {f"/{k.split('-')[0]}.tar" for k in rest}
        assert len(decoded) <= (world_size // 2) * (140 + 2 * 30)
        assert max(len(json.dumps(state)) for state in states) < 2000


def test_one_ranks_state_takes_another_to_the_same_step():
    decoded = []
    pipe = ap.source([{"__key__": n} for n in range(80)]).shuffle().shuffle(8)
    pipe = pipe.map(lambda s: decoded.append(s) or s["__key__"]).batch(2)
    whole = run(pipe.to_torch, 2, None)[0]
    state = json.loads((ROOT / "tests/fixtures/state-2-one-rank.json").read_text())["at step 7"]
    decoded.clear()
    with pipe.to_torch(rank=1, world_size=2) as loader:
        loader.load_state_dict(state)
        _, items, states = record(loader)
        assert items == whole[1][7:]
        assert keys(decoded) == [key for batch in items for key in batch]
        loader.load_state_dict(states[0])
        assert list(loader) == items


def test_one_state_from_between_epochs_fits_any_rank():
    pipe = ap.source(range(12)).shuffle()
    stored = json.loads((ROOT / "tests/fixtures/state-2-one-rank.json").read_text())
    with (
        pipe.loader(rank=2, world_size=3) as new,
        pipe.loader(seed=5, rank=2, world_size=3) as same,
    ):
        new.load_state_dict(stored["between epochs"])
        same.set_epoch(1)
        assert list(new) == list(same)


PIPE = ap.source(range(40)).shuffle().batch(2)


@pytest.mark.parametrize(
    "make", [PIPE.loader, PIPE.to_torch, partial(PIPE.to_torch, uneven="allow")]
)
@pytest.mark.parametrize(("steps", "way_out"), [(6, "list"), (None, r"set_epoch\(1\)")])
def test_the_state_of_a_rank_that_was_not_in_step_fits_no_other(make, steps, way_out):
    states = run(make, 2, None, [steps, 2])[1]
    with pytest.raises(ap.StateError, match=f"in step.*{way_out}"):
        PIPE.to_torch(rank=1, world_size=2).load_state_dict(states[0])
    assert len(run(PIPE.loader, 2, states)[0][1]) == 8


def test_one_ranks_state_of_format_2_is_accepted_as_it_was(tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/state-2-ranks.json").read_text())
    rest = run(stored_job(tmp_path).loader, 3, stored["states on 3"][0])[0]
    assert rest == [share[2:] for share in stored["on 3"]]


def test_states_that_cannot_be_resumed_exactly_say_why():
    states = run(PIPE.loader, 3, None, 2)[1]
    dealt = run(PIPE.loader, 2, states, 1)[1]
    undealt = run(PIPE.loader, 2, None, 1)[1]
    other_seed = run(lambda **place: PIPE.loader(seed=1, **place), 3, None, 2)[1]
    later = run(PIPE.loader, 3, run(PIPE.loader, 3, None)[1], 1)[1]
    damaged = states[0] | {"shares": states[0]["shares"].replace('"delivered":2', '"delivered":3')}
    cases = [
        (states[0], "rank 0 of 3 can't be resumed on rank 3 of 4.*list"),
        (states[:2], "one state of each rank"),
        ([*states[:2], states[1]], "one state of each rank"),
        ([], "empty"),
        ([*states[:2], other_seed[2]], "seeds"),
        ([*states[:2], later[2]], "different epochs"),
        ([dealt[0], undealt[1]], "one run"),
        ([damaged, *states[1:]], "damaged"),
    ]
    for state, message in cases:
        with pytest.raises(ap.StateError, match=message):
            PIPE.loader(rank=3, world_size=4).load_state_dict(state)
    with pytest.raises(ap.StateError, match="began on another world size"):
        PIPE.loader(rank=1, world_size=2).load_state_dict(dealt[0])
    moved = ap.source(range(40)).shard().shuffle().batch(2)
    with pytest.raises(ap.StateError, match=r"divided after stage 2.*after stage 1"):
        moved.loader(rank=0, world_size=3).load_state_dict(states)
    with pytest.raises(ap.StateError, match=r"40 items.*41 items"):
        run(ap.source(range(41)).shuffle().batch(2).loader, 2, states)


def test_a_state_may_be_loaded_before_the_rank_is_known(monkeypatch):
    states = run(PIPE.to_torch, 3, None, 2)[1]
    dataset, lone = PIPE.to_torch(), PIPE.to_torch()
    dataset.load_state_dict(states)
    lone.load_state_dict(states[0])
    with pytest.raises(ap.StateError, match="list"):
        list(lone)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    expected = run(PIPE.to_torch, 2, states)[0][1]
    assert list(pickle.loads(pickle.dumps(dataset))) == list(dataset) == expected


def test_states_go_through_torch_save(tmp_path):
    pipe = packed_text(tmp_path)
    with pipe.loader(rank=1, world_size=2) as loader:
        loader.load_state_dict(run(pipe.loader, 3, None, 2)[1])
        next(iter(loader))
        torch.save(loader.state_dict(), buffer := io.BytesIO())
        buffer.seek(0)
        assert torch.load(buffer, weights_only=True) == loader.state_dict()


def flagged(dataset):
    return [(batch, dataset.is_padding) for batch in dataset]


def test_known_lengths_are_evened_without_a_word():
    pipe = ap.source(range(7)).batch(2)
    pad, drop = (
        [pipe.to_torch(rank=r, world_size=3, uneven=u) for r in range(3)] for u in ("pad", "drop")
    )
    assert [len(dataset) for dataset in pad + drop] == [2, 2, 2, 1, 1, 1]
    assert flagged(pad[0]) == [([0, 3], False), ([6], False)]
    assert flagged(pad[1]) == [([1, 4], False), ([1, 4], True)]
    assert not pad[1].is_padding
    assert (pad[1].stats()["uneven"].items, pad[1].stats()["batch"].items) == (1, 1)
    assert [list(dataset) for dataset in drop] == [[[0, 3]], [[1, 4]], [[2, 5]]]
    assert [dataset.stats()["uneven"].skipped for dataset in drop] == [1, 0, 0]
    assert len(pipe.to_torch(rank=1, world_size=3, uneven="allow")) == 1


def test_a_state_taken_during_padding_resumes_exactly():
    pipe = ap.source(range(5)).shuffle().repeat(2).map(lambda n: (n, ap.rng().random())).repeat(4)
    with pipe.to_torch(rank=3, world_size=4) as dataset:
        items, _, states = record(dataset)
        assert items[8:] == items[:8]
    for step, state in enumerate(states):
        with pipe.to_torch(rank=3, world_size=4) as dataset:
            dataset.load_state_dict(state)
            assert dataset.state_dict() == state
            assert flagged(dataset) == [(item, n >= 8) for n, item in enumerate(items)][step:]


@pytest.mark.parametrize("uneven", ["pad", "drop"])
@pytest.mark.parametrize("worlds", [(4, 2), (2, 4), (3, 2), (4, 3, 5), (5, 5)], ids=str)
def test_ranks_end_together_after_a_resume(worlds, uneven):
    pipe, states, seen = ap.source(range(131)).shuffle().batch(2), None, []
    for number, world_size in enumerate(worlds[:-1]):
        steps = [3 + (rank == number) for rank in range(world_size)]
        items, states = run(pipe.to_torch, world_size, states, steps)
        seen += [batch for share in items for batch in share]
    rests = []
    for rank in range(worlds[-1]):
        with pipe.to_torch(rank=rank, world_size=worlds[-1], uneven=uneven) as dataset:
            dataset.load_state_dict(states)
            rests.append(flagged(dataset))
    seen += [batch for rest in rests for batch, padding in rest if not padding]
    samples = [n for batch in seen for n in batch]
    assert len({len(rest) for rest in rests}) == 1
    assert len(set(samples)) == len(samples) > 115
    assert not all(rest[-1][1] for rest in rests)
    assert uneven == "drop" or len(samples) == 131


def test_an_empty_rank_is_an_error_on_every_rank():
    pipe = ap.source(range(2))
    for rank in range(3):
        with pytest.raises(ap.RankError, match="Rank 2 of 3 has no data"):
            list(pipe.to_torch(rank=rank, world_size=3))
    assert list(pipe.to_torch(rank=2, world_size=3, uneven="allow")) == []
    assert list(pipe.take(0).to_torch(rank=2, world_size=3)) == []


def test_unknown_lengths_need_a_way_to_the_other_ranks():
    with pytest.raises(ap.RankError, match="init_process_group"):
        list(ap.source(range(9)).filter(bool).to_torch(rank=0, world_size=2))


def stored_job(folder):
    """The pipeline whose states are in `fixtures/state-2-ranks.json`. Neither may change."""
    paths = [folder / f"{n}.txt" for n in range(5)]
    for number, path in enumerate(paths):
        path.write_text("".join(f"{number}-{n}\n" for n in range(9 + number)))
        os.utime(path, (0, 0))
    lines = ap.source(paths).shuffle().read_lines(interleave=2)
    return ap.mix([lines, ap.source(lambda: range(9)), ap.source(range(9, 20))]).shuffle(3).batch(2)


def test_stored_states_of_several_ranks_still_resume(tmp_path):
    pipe = stored_job(tmp_path)
    stored = json.loads((ROOT / "tests/fixtures/state-2-ranks.json").read_text())
    assert run(pipe.loader, 3, None)[0] == stored["on 3"]
    assert run(pipe.loader, 3, stored["states on 3"])[0] == [share[2:] for share in stored["on 3"]]
    assert run(pipe.loader, 3, stored["states on 4, after 3"])[0] == stored["then on 3"]
