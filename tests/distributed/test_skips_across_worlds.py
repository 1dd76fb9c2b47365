"""After a change of world size, a skip loses that sample alone."""

import itertools
from collections import Counter

import numpy as np
import pytest
from helpers import record, through_json
from hypothesis import given, settings
from hypothesis import strategies as st
from steering import run_ranks

import asyncpipe as ap

COUNT = 120
flaky = set()


def load(n):
    return 1 // 0 if n in flaky or n % 31 == 30 else n


def loaded(numbers=range(COUNT)):
    return ap.source(numbers).shuffle().map(load, on_error=lambda error: None)


def tokens(n):
    return [3 * n, 3 * n + 1, 3 * n + 2]


def packed(numbers=range(COUNT)):
    return loaded(numbers).map(tokens).pack(4, pad=-1).map(lambda row: row["input_ids"])


def fitted(length):
    rows = loaded().map(tokens).pack(length, pad=-1, buffer=5)
    return rows.map(lambda row: row["input_ids"])


# Each gives samples, or their three tokens.
PIPES = {
    "samples": (loaded(), False),
    "batches": (loaded().filter(lambda n: True).batch(3).collate(to="numpy"), False),
    "buffer": (loaded().shuffle(5).batch(2), False),
    "bucket": (loaded().bucket(lambda n: n % 7, size=2, buffer=8), False),
    "pack": (packed().batch(2), True),
    "pack, buffer": (packed().shuffle(3), True),
    "best fit": (fitted(7).batch(2), True),
    "best fit, buffer": (fitted(7).shuffle(3), True),
    "best fit that cuts, buffer": (fitted(2).shuffle(3), True),
    "mix of packs": (ap.mix([packed(range(50)), packed(range(50, COUNT))]).batch(2), True),
    "nested": (ap.source(range(0, COUNT, 20)).flat_map(lambda n: loaded(range(n, n + 20))), False),
    "dealt whole": (loaded().batch(2).shuffle(3), False),
}


def run(pipe, states, steps, faults=()):
    seen, after = [], []
    for rank, limit in enumerate(steps):
        flaky.clear()
        flaky.update(faults[rank] if faults else ())
        with pipe.loader(rank=rank, world_size=len(steps)) as loader:
            if states:
                loader.load_state_dict(states)
            items = itertools.islice(loader, limit)
            seen.append([int(n) for item in items for n in np.ravel(item) if n >= 0])
            after.append(through_json(loader.state_dict()))
    flaky.clear()
    return seen, after


def everything(in_tokens):
    good = [n for n in range(COUNT) if n % 31 != 30]
    return Counter(t for n in good for t in (tokens(n) if in_tokens else [n]))


@pytest.mark.parametrize("name", PIPES)
@pytest.mark.parametrize(("old", "new"), [(1, 2), (2, 3), (3, 2)])
def test_a_fault_on_one_rank_loses_its_sample_alone(name, old, new):
    pipe, in_tokens = PIPES[name]
    first, states = run(pipe, None, [2] * old)
    order = run(pipe, None, [None] * old)[0][0]
    late = [n // 3 if in_tokens else n for n in order[len(order) * 2 // 3 :][: 2 * new]]
    rest, _ = run(pipe, states, [None] * new, [late[rank::new] for rank in range(new)])
    got = Counter(n for share in first + rest for n in share)
    assert not got - everything(in_tokens)
    assert {n // 3 if in_tokens else n for n in everything(in_tokens) - got} <= set(late)
    if name != "dealt whole":
        assert min(map(len, rest)) > max(map(len, rest)) / 2


@pytest.mark.slow
@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(PIPES)),
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=4), min_size=1, max_size=4),
    st.integers(1, 5),
)
def test_any_worlds_give_each_sample_once(name, steps, last):
    (pipe, in_tokens), got, states = PIPES[name], Counter(), None
    for counts in [*steps, [None] * last]:
        if states and len(states) == len(counts):  # Each rank takes up its own state.
            counts = [0 if state["epoch"] else n for state, n in zip(states, counts, strict=True)]
        if states and all(state["epoch"] for state in states):
            break
        seen, states = run(pipe, states, counts)
        got.update(n for share in seen for n in share)
    assert got == everything(in_tokens)


@pytest.mark.parametrize(
    "name", ["batches", "bucket", "pack", "pack, buffer", "best fit", "best fit, buffer"]
)
def test_a_rank_with_a_band_resumes_at_every_step(name):
    pipe = PIPES[name][0]
    before = run(pipe, None, [2, 3])[1]
    with pipe.loader(rank=1, world_size=3) as loader:
        loader.load_state_dict(before)
        _, items, states = record(loader)
        for step, state in enumerate(states):
            loader.load_state_dict(state)
            assert record(loader)[1:] == (items[step:], states[step:])


@pytest.mark.parametrize("routed", [False, True])
def test_a_rank_loads_only_the_samples_of_its_band(routed):
    calls = []
    pipe = ap.source(range(COUNT)).map(lambda n: calls.append(n) or n, on_error="skip")
    pipe = (pipe.route(lambda n: 0, 2)[0] if routed else pipe).batch(4)
    states = run(pipe, None, [1])[1]
    calls.clear()
    run(pipe, states, [None] * 3)
    assert sorted(calls) == list(range(4, COUNT))


def test_bands_of_other_widths_go_through_an_endless_epoch_at_one_pace():
    pipe = ap.source(range(1200)).map(int, on_error="skip").repeat().batch(4)
    states = run_ranks(pipe, None, [2] * 4)[1]
    ranks = run_ranks(pipe, states, [1000] * 3)[0]
    counts = Counter(number for rank in ranks for batch in rank for number in batch)
    assert len(counts) == 1200
    assert sum(7 <= count <= 13 for count in counts.values()) >= 1190
