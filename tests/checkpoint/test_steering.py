"""`load_state_dict(allow=)`. tests/test_model.py combines the changes at random."""

import asyncio
import gc
import itertools
import json
import time
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from helpers import ROOT, On, plain, shard_bytes, through_json
from steering import Recipe, Settings, check_run, run_ranks, tokens_in, unpadded

import asyncpipe as ap

ALL = ("mix", "batch", "filter")


def corpus(name, count=200):
    return ap.source([f"{name}{number}" for number in range(count)]).shuffle().shuffle(8)


def blend(**weights):
    return ap.mix({name: corpus(name) for name in weights}, weights)


def run(pipe, state=None, steps=None, allow=(), **options):
    with pipe.loader(**options) as loader:
        if state is not None:
            loader.load_state_dict(state, allow=allow)
        return list(itertools.islice(loader, steps)), through_json(loader.state_dict())


def flat(*runs):
    return [sample for ranks in runs for rank in ranks for batch in rank for sample in batch]


def of(name, items):
    return [item for item in items if item[0] == name]


def even(number):
    return number % 2 == 0


def test_each_input_that_stays_goes_on_in_its_own_order():
    whole = run(blend(a=1, b=1, c=1))[0]
    first, state = run(blend(a=1, b=1, c=1), steps=90)
    rest = run(blend(d=2, c=5, b=1), state, allow=("mix",))[0]
    assert [of(name, first + rest) for name in "bc"] == [of(name, whole) for name in "bc"]
    assert (of("a", rest), len(set(of("d", rest)))) == ([], 200)
    assert [
        abs(len(of(name, rest[:80])) - n) <= 1 for name, n in zip("dcb", (20, 50, 10), strict=True)
    ] == [True] * 3


def test_what_a_removed_input_left_in_a_buffer_is_dropped_until_it_comes_back():
    first, state = run(blend(a=1, b=1).shuffle(50), steps=60)
    second, state = run(blend(b=1).shuffle(50), state, 40, "mix")
    rest = run(blend(a=1, b=1).shuffle(50), state, allow="mix")[0]
    assert not of("a", second)
    assert sorted(first + second + rest) == sorted(blend(a=1, b=1))


def test_the_next_epoch_is_that_of_the_new_pipeline():
    pipe = blend(c=1, b=1).filter(bool).shuffle(9)
    with pipe.loader() as loader, pipe.loader() as fresh:
        loader.load_state_dict(run(blend(a=1, b=1).shuffle(9), steps=30)[1], allow=ALL)
        list(loader)
        fresh.set_epoch(1)
        between = through_json(loader.state_dict())
        assert list(loader) == list(fresh) == run(pipe, between)[0]


def test_a_state_from_between_epochs_takes_any_of_the_changes():
    state = run(blend(a=1, b=1).batch(3))[1]
    pipe = ap.mix({"c": corpus("c", 7), "b": corpus("b")}).filter(bool).batch(5)
    with pipe.loader() as fresh:
        fresh.set_epoch(1)
        assert run(pipe, state, allow=ALL)[0] == list(fresh)


def test_random_numbers_stay_with_their_samples():
    def build(*filters):
        pipe = ap.source(range(50))
        for each in filters:
            pipe = pipe.filter(each)
        return pipe.map(lambda n: (n, ap.rng().random())).shuffle(5)

    rest = run(build(even), run(build(), steps=10)[1], allow="filter")[0]
    assert len(rest) > 10
    assert all(item in run(build())[0] for item in rest)


def test_origins_and_errors_number_the_inputs_as_they_are_written_now():
    def fail(item):
        if item == "c199":
            raise ValueError(item)
        return item

    def build(*names):
        return ap.mix({n: ap.source([f"{n}{k}" for k in range(200)]) for n in names}).map(fail)

    with build("c", "b").loader() as loader:
        loader.load_state_dict(run(build("a", "b"), steps=9)[1], allow="mix")
        items = iter(loader)
        for item in itertools.islice(items, 20):
            assert item == f"{'cb'[loader.origins[0].input]}{loader.origins[0].index}"
            assert loader.origins[0].name == item[0]
        with pytest.raises(ap.StageError) as caught:
            list(items)
    origin = caught.value.origin
    assert (origin.input, origin.index, origin.name) == (0, 199, "c")


def test_an_origin_has_the_names_of_all_mixes():
    inner = ap.mix({"x": ap.concat(ap.source(["web/x"]), ap.source(["web/x"]))})
    with ap.mix({"code": ap.source(["code"]), "web": inner}).batch(3).loader() as loader:
        assert next(iter(loader)) == [row[0].name for row in loader.origins.rows]


@pytest.mark.parametrize("is_added", [True, False])
def test_a_random_filter_keeps_its_draws_when_one_below_it_comes_or_goes(is_added):
    def build(has_second):
        pipe = ap.source(range(500)).filter(lambda n: ap.rng().random() < 0.5)
        return (pipe.filter(lambda n: True) if has_second else pipe).shuffle(50)

    first, state = run(build(not is_added), steps=40)
    assert sorted(first + run(build(is_added), state, allow="filter")[0]) == sorted(build(False))


def test_a_filter_whose_body_has_changed_needs_the_word():
    def build(keep):
        return ap.source(range(400)).filter(keep).shuffle(30)

    first, state = run(build(lambda n: n % 3), steps=50)
    with pytest.raises(ap.StateError, match=r'allow=\("filter",\)'):
        run(build(even), state)
    rest = run(build(even), state, allow=("filter",))[0]
    assert all(map(even, rest))
    assert len({*first, *rest}) == len(first + rest)
    assert {n for n in range(400) if even(n) and (n % 3 or n > max(first))} <= {*first, *rest}


def test_a_bad_shard_is_dropped_while_it_is_open_and_no_other_is_read_again(server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 40, 3000)) for n in range(6)]

    def build(files):
        return files.read_tar(interleave=2).shuffle(10).map(lambda sample: sample["__key__"])

    first, state = run(build(ap.files(urls)), steps=130)
    server.requests.clear()
    rest = run(build(ap.files(urls).filter(lambda f: f.url != urls[2])), state, allow="filter")[0]
    assert {request.path for request in server.requests if request.method == "GET"} == {
        f"/{n}.tar" for n in (3, 4, 5)
    }
    assert not of("2", rest)
    assert sorted(first + rest + of("2", set(build(ap.files(urls))) - set(first))) == sorted(
        build(ap.files(urls))
    )


@pytest.mark.parametrize("buffer", [None, 20])
def test_rows_in_a_shuffle_are_packed_again_without_a_removed_input(buffer):
    def build(*firsts):
        documents = {
            str(first): ap.source([np.arange(n % 23) + first + 30 * n for n in range(200)])
            for first in firsts
        }
        return ap.mix(documents).pack(16, pad=0, buffer=buffer).shuffle(30)

    first, state = run(build(10**5, 10**6), steps=60)
    rest = run(build(10**5), state, allow="mix")[0]
    tokens = Counter(
        token for row in first + rest for token in row["input_ids"] if 0 < token < 10**6
    )
    assert tokens == Counter(t for row in run(build(10**5))[0] for t in row["input_ids"] if t)
    assert max(token for row in rest for token in row["input_ids"]) < 10**6
    assert sum(0 in row["input_ids"] for row in rest) <= (1 if buffer is None else len(rest) // 4)
    for row in rest:  # Parts of one document that were apart must not be joined.
        steps = zip(
            np.diff(row["input_ids"]),
            np.diff(row["segment_ids"]),
            row["input_ids"][1:],
            strict=True,
        )
        assert all(step == 1 for step, is_new, token in steps if token and not is_new)


@pytest.mark.parametrize("rows", [list(range(500)), np.arange(500)], ids=["list", "gathered"])
@pytest.mark.parametrize("worlds", [(2, 2, 2), (2, 3, 3), (1, 4, 2), (3, 1, 2)])
@pytest.mark.parametrize("own", [False, True], ids=["all states", "own state"])
def test_ranks_with_a_known_length_still_end_together(rows, worlds, own):
    given, states = [], None
    for size, world_size, steps in zip((4, 7, 5), worlds, (6, 3, None), strict=True):
        pipe, after, counts = ap.source(rows).shuffle().batch(size).collate(), [], set()
        for rank in range(world_size):
            with pipe.to_torch(rank=rank, world_size=world_size, host="here") as dataset:
                if states is not None:
                    is_own = own and len(set(worlds)) == 1
                    dataset.load_state_dict(states[rank] if is_own else states, allow="batch")
                taken = [(b.tolist(), dataset.is_padding) for b in itertools.islice(dataset, steps)]
                after.append(through_json(dataset.state_dict()))
            given += (n for batch, is_padding in taken if not is_padding for n in batch)
            assert sum(len(batch) != size for batch, _ in taken) <= 3
            assert sum(is_padding for _, is_padding in taken) <= 2
            counts.add(len(taken))
        assert len(counts) == 1
        states = after
    assert sorted(given) == list(range(500))


def test_after_a_change_ranks_that_share_an_index_fetch_only_their_own():
    class Counted:
        def __len__(self):
            return 2000

        def __getitem__(self, index):
            fetched.append(index)
            return index

    fetched, samples = [], ap.source(Counted(), executor="inline", verify=False).shuffle()
    first, states = run_ranks(samples.batch(4), None, [5])
    second, states = run_ranks(samples.batch(4), states, [1, 9, 4])
    fetched.clear()
    rest = run_ranks(samples.batch(6), states, [None] * 3, "batch")[0]
    assert sorted(fetched) == sorted(flat(rest))
    assert sorted(flat(first, second, rest)) == list(range(2000))


def test_a_rank_that_has_finished_takes_its_part_of_a_new_input():
    first, states = run_ranks(blend(a=1).shuffle(5).batch(4), None, [None, 3])
    rest = run_ranks(blend(a=1, b=1).shuffle(5).batch(4), states, [None] * 3, "mix")[0]
    assert sorted(flat(first, rest)) == sorted(blend(a=1, b=1))


def test_an_unordered_map_and_a_take_go_on():
    def build(size, *filters):
        pipe = ap.source(lambda: range(300)).skip(10)
        for each in filters:
            pipe = pipe.filter(each)
        return pipe.take(100).map(int, executor="thread", ordered=False).batch(size)

    first, state = run(build(3), steps=10)
    rest = run(build(4, even), state, allow=ALL)[0]
    given = flat([first, rest])
    assert len(set(given)) == len(given) == 100
    assert min(given) >= 10
    assert all(map(even, flat([rest])))


def test_a_list_of_inputs_can_be_given_names():
    first, state = run(ap.mix([corpus("a"), corpus("b")]).shuffle(20), steps=50)
    state = run(blend(a=1, b=1).shuffle(20), state, 0, "mix")[1]
    rest = run(blend(b=1, a=1, c=1).shuffle(20), state, allow="mix")[0]
    assert sorted(first + rest) == sorted(blend(a=1, b=1, c=1))


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_distributed_checkpoint_takes_allow(tmp_path):
    with blend(a=1).batch(2).to_torch(host="here") as dataset:
        first = list(itertools.islice(dataset, 5))
        dcp.save({"data": dataset.checkpointable()}, checkpoint_id=tmp_path)
    with blend(a=1, b=1).batch(5).to_torch(host="here") as dataset:
        dcp.load({"data": dataset.checkpointable(allow=ALL)}, checkpoint_id=tmp_path)
        assert sorted(flat([first, dataset])) == sorted(blend(a=1, b=1))


def test_states_are_the_same_in_a_host_and_can_be_changed():
    def build(keep, **weights):
        return blend(**weights).filter(keep).repeat(2).shuffle(40).batch(2)

    before, after = build(bool, a=1, b=2), build(lambda item: item[-1] != "7", b=1, c=1)
    first, state = run(before, steps=190, host="process")
    assert (first, state) == run(before, steps=190)
    assert run(after, state, 30, ALL, host="process") == run(after, state, 30, ALL)


def test_a_released_state_takes_a_change():
    stored = json.loads((ROOT / "tests/fixtures/state-2.json").read_text())["mix"]
    numbers, stream = ap.source(range(12)), ap.source(lambda: range(12))

    def build(weights):
        pipe = ap.mix([numbers, stream.map(str)], weights)
        return pipe.map(lambda x: [x, int(ap.rng().bit_generator.random_raw()) % 1000])

    rest = plain(run(build([5, 1]), stored["state after two"], allow="mix")[0])
    assert rest != stored["items"][2:]
    assert sorted(rest, key=repr) == sorted(stored["items"][2:], key=repr)
    with pytest.raises(ap.StateError, match=r"earlier release.*resume without that change"):
        run(build([1, 2]).filter(bool), stored["state after two"], allow=ALL)


@pytest.mark.parametrize(
    ("now", "allow", "message"),
    [
        (blend(a=1, b=2).batch(2), (), r"was mix.*'b': 1.0.* is now mix.*allow=\(\"mix\",\)"),
        (blend(a=1).batch(2), "batch", r"allow=\(\"mix\", \"batch\"\)"),
        (blend(a=1, b=1).batch(3), "mix", r"was batch\(2\) and is now batch\(3\).*\"batch\""),
        (blend(a=1, b=1).filter(even).batch(2), (), r"'filter\(even\)' has been added.*\"filter\""),
        (blend(a=1, b=1).shuffle(3).batch(2), ALL, "No word in allow= permits"),
        (ap.mix([corpus("a")]).batch(2), ALL, "had names"),
        (ap.mix({"a": corpus("a"), "b": corpus("b")}, size=len).batch(2), ALL, "its size="),
    ],
)
def test_an_error_says_what_differs_and_which_word_permits_it(now, allow, message):
    with pytest.raises(ap.StateError, match=message):
        now.loader().load_state_dict(run(blend(a=1, b=1).batch(2), steps=3)[1], allow=allow)


def test_other_data_under_the_same_name_is_refused():
    state = run(blend(a=1, b=1), steps=9)[1]
    with pytest.raises(ap.StateError, match=r"200 items.*201 items"):
        run(ap.mix({"b": corpus("b", 201)}), state, allow="mix")


def test_an_unknown_word_is_refused():
    with pytest.raises(ValueError, match="not 'weights'"):
        corpus("a").loader().load_state_dict(run(corpus("a"))[1], allow=("weights",))


async def unchanged(items):
    async for item in items:
        yield item


@pytest.mark.parametrize(
    ("below", "ranks", "reason"),
    [
        (lambda p: p.pipe(unchanged), 1, r"'pipe\(unchanged\)' lies below it"),
        (lambda p: ap.zip(p, corpus("z"), strict=False, paired=False), 1, "'zip' lies below it"),
        (lambda p: p.batch(4).map(sorted).unbatch(), 1, r"taken apart.*map\(batch_size=\)"),
        (lambda p: p.batch(2).map(list, on_error="skip").shard(), 2, "'shard' lies below it"),
    ],
)
def test_a_change_that_cannot_be_exact_is_refused_with_the_reason(below, ranks, reason):
    states = run_ranks(below(blend(a=1, b=1)), None, [5] * ranks)[1]
    with pytest.raises(ap.StateError, match=f"can't be made exactly.*{reason}"):
        run_ranks(below(blend(a=1, b=2)), states, [5] * ranks, "mix")


def test_a_filter_that_cannot_be_rewound_is_checked():
    def build(keep):
        return ap.source(range(300)).filter(keep).batch(4).map(sorted).unbatch().shuffle(20)

    first, state = run(build(even), steps=30)
    assert sorted(first + run(build(even), state, allow="filter")[0]) == list(range(0, 300, 2))
    with pytest.raises(ap.StateError, match="other samples"):
        run(build(lambda n: n % 3), state, allow="filter")


def test_a_skip_that_only_the_resumed_run_has_is_noticed():
    def build(weight, bad):
        flaky = ap.source(range(300)).map(lambda n: n // (n not in bad), on_error=str).shuffle(2)
        return ap.mix({"a": flaky, "b": corpus("b")}, [weight, 1]).shuffle(40)

    first, state = run(build(1, {30}), steps=40)
    rest = run(build(2, set()), state, allow="mix")[0]
    assert Counter(first + rest) == Counter(build(1, {30}))
    with pytest.raises(ap.StateError, match="other samples"):
        run(build(2, {30, 31}), state, allow="mix")


def test_ranks_that_share_a_part_need_all_states_from_about_one_step():
    def build(size):
        return ap.source(range(5000)).filter(even).batch(size)

    first, dealt = run_ranks(build(2), None, [3])
    second, states = run_ranks(build(2), dealt, [100, 70])
    rest = run_ranks(build(3), states, [None] * 3, "batch")[0]
    assert sorted(flat(first, second, rest)) == list(range(0, 5000, 2))
    with pytest.raises(ap.StateError, match="gather_state_dicts"):
        build(3).loader(rank=0, world_size=2).load_state_dict(states[0], allow="batch")
    with pytest.raises(ap.StateError, match="more than 30 steps apart"):
        run_ranks(build(3), run_ranks(build(2), dealt, [200, 1])[1], [0], "batch")


def test_states_stay_small_however_often_the_pipeline_changes():
    states, sizes = None, []
    for number in range(20):
        numbers = {name: ap.source(range(10**6)).shuffle() for name in "abc"[: 2 + number % 2]}
        pipe = ap.mix(numbers).filter(lambda n, k=number: n % (3 + k)).shuffle(1000)
        states = run_ranks(pipe.batch(8 + number), states, [20, 20], ALL)[1]
        sizes.append(len(json.dumps(states[0])))
    assert max(sizes) < 16_000


@pytest.mark.parametrize("below", [lambda p: p, lambda p: p.pipe(unchanged)], ids=["", "pipe"])
def test_journals_do_not_grow_with_the_epoch(below, monkeypatch):
    clock = itertools.count(time.monotonic())
    monkeypatch.setattr("asyncpipe.runtime.runner.monotonic", lambda: next(clock))
    pipe = below(ap.mix([ap.source(range(10**9))] * 2).filter(even).shuffle(10)).batch(10)
    with pipe.loader() as loader:
        batches = iter(loader)
        next(batches)
        tracemalloc.start()
        try:
            assert sum(1 for _ in itertools.islice(batches, 2000)) == 2000
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 400_000
        finally:
            tracemalloc.stop()


@pytest.mark.slow
def test_a_stretch_over_the_limit_is_refused_and_a_later_one_is_not():
    def build(*weights):
        return (
            ap.mix([ap.source(range(10**7))] * 2, weights)
            .skip(4_600_000, after_shuffle=True)
            .shuffle(9)
        )

    with build(1, 1).loader(host="process") as loader:
        items = iter(loader)
        first, early = [next(items)], loader.state_dict()
        first += itertools.islice(items, 99)
        late = loader.state_dict()
    assert len(json.dumps(early)) < 2000
    with pytest.raises(ap.StateError, match="over 4 million"):
        run(build(1, 2), early, allow="mix")
    given = Counter(first + run(build(1, 2), late, 500, "mix")[0])
    assert [given[2_300_000 + n] for n in range(-2, 100)][3:] == [2] * 99


def test_an_unordered_map_keeps_its_order_while_samples_are_left_out():
    async def late(number):
        await asyncio.sleep(0.002 * (number % 3 == 0))
        return number

    def build(size):
        return ap.mix([ap.source(range(300)).map(late, ordered=False)]).batch(size)

    first, states = run_ranks(build(2), None, [3])
    second, states = run_ranks(build(2), states, [1, 20])
    rest = run_ranks(build(5), states, [None], "batch")[0]
    assert sorted(flat(first, second, rest)) == list(range(300))


def test_a_cache_above_the_change_is_not_made_again(tmp_path):
    cached = ap.source(range(100)).map(str).cache(tmp_path).shuffle(7)
    list(cached)
    first, state = run(cached.batch(3), steps=5)
    with cached.filter(len).batch(4).loader() as loader:
        loader.load_state_dict(state, allow=ALL)
        assert sorted(flat([first, loader]), key=int) == list(map(str, range(100)))
        assert loader.stats()["map(str)"].items == 0


@pytest.mark.parametrize("buffer", [None, 6])
def test_the_batch_may_change_while_ranks_still_share_old_rows(buffer):
    def build(size):
        documents = ap.source([range(1 + 20 * n, 3 + 20 * n + n % 9) for n in range(200)])
        rows = documents.map(list, on_error="skip").pack(16, pad=0, buffer=buffer).shuffle(8)
        return rows.map(unpadded).batch(size)

    first, states = run_ranks(build(2), None, [4, 4])
    second, states = run_ranks(build(2), states, [1, 1, 1])
    third, states = run_ranks(build(3), states, [1], "batch")
    rest = run_ranks(build(3), states, [None] * 4)[0]
    assert tokens_in(itertools.chain(*first, *second, *third, *rest)) == tokens_in(build(1))


@pytest.mark.parametrize("below", [lambda p: p, lambda p: p.shuffle(20)], ids=["", "shuffle"])
@pytest.mark.parametrize("steps", [[6, 6, 6], [0, 9, 4]])
def test_ranks_that_take_turns_at_a_shard_are_rewound_together(below, steps):
    def build(**weights):
        inputs = {name: corpus(name).repeat() for name in weights}
        return below(ap.mix(inputs, weights, stop="first").shard()).batch(3)

    first, states = run_ranks(build(a=1, b=1), None, steps)
    with pytest.raises(ap.StateError, match="gather_state_dicts"):
        build(b=1).loader(rank=1, world_size=3).load_state_dict(states[1], allow="mix")
    rest = run_ranks(build(b=1), states, [60, 60], "mix")[0]
    counts = Counter(flat(first, rest))
    assert not of("a", flat(rest))
    assert set(of("b", counts)) == set(corpus("b"))
    assert max(counts.values()) <= 3
    assert max(Counter(flat(first, [rank[:12] for rank in rest])).values()) == 1


@pytest.mark.parametrize(
    ("before", "after"), [("1 2", "1 "), ("1 ", "1 2"), (" 2", "1 2"), ("1 2", " ")]
)
def test_filters_come_and_go_on_either_side_of_a_shard(before, after):
    def build(places):
        pipe, (above, below) = ap.source(lambda: range(90)), places.split(" ")
        pipe = (pipe.filter(lambda n: n != 70) if above else pipe).shard()
        return pipe.filter(lambda n: n != 80) if below else pipe

    first, states = run_ranks(build(before), None, [5, 9])
    rest = run_ranks(build(after), states, [None] * 3, "filter")[0]
    assert sorted(itertools.chain(*first, *rest)) == list(build(after))


@pytest.mark.parametrize("weights", [{"a": 1, "b": 1, "c": 1}, {"b": 1}, {"a": 0, "b": 1}])
@pytest.mark.parametrize("steps", [5, 29])  # The second takes a short last batch.
def test_lengths_stay_known_when_inputs_come_and_go(weights, steps):
    states, counts = run_ranks(blend(a=1, b=1).shuffle(9).batch(7), None, [steps] * 2)[1], set()
    pipe = blend(**weights).shuffle(9).batch(2)
    longest = max(map(len, run_ranks(pipe, states, [None] * 3, ALL)[0]))
    for rank in range(3):
        with pipe.to_torch(rank=rank, world_size=3, host="here") as dataset:
            dataset.load_state_dict(states, allow=ALL)
            counts.add(sum(1 for _ in dataset))
    assert counts == {longest}


def test_a_change_straight_after_one_rank_has_become_several(tmp_path):
    recipe = Recipe(12, "stream", (), True, True, (("unbatch", 4),), ("whole", 3), False, "batch")
    before = Settings((("a", 2), ("d", 3), ("c", 1), ("b", 1)), 10, (), size=2)
    phases = [(before, [5]), (before, [1, 0, 2]), (replace(before, point=None, size=3), [0, 0])]
    assert check_run(recipe, phases, On("inline"), tmp_path) is None
