"""A zip never gives a wrong tuple."""

import asyncio
import itertools
import random

import pytest
from helpers import check_strictly, record

import asyncpipe as ap

QUIET = {"on_error": lambda error: None}


def failing(*bad):
    return lambda n: 1 // 0 if n in bad else n


def once(*bad, on_call=0):
    """Fails on these, but only on one of its calls for each."""
    calls = {n: itertools.count() for n in bad}
    return lambda n: 1 // 0 if n in calls and next(calls[n]) == on_call else n


def numbers(count=12):
    return ap.source(range(count))


def pairs_before_error(pipe, message):
    pairs = []
    with pytest.raises(ap.Error, match=message):
        pairs.extend(pipe)
    return pairs


@pytest.mark.parametrize("strict", [True, False])
def test_a_skip_drops_the_whole_tuple(strict):
    def build(on):
        images = on.map(on.map(numbers(), failing(0, 3, 4), **QUIET), failing(7), **QUIET)
        labels = on.map(ap.source(lambda: range(12)), failing(4, 11), **QUIET).prefetch(2)
        return ap.zip(images.map(float), labels, numbers(), strict=strict)

    assert check_strictly(build) == [(n, n, n) for n in (1, 2, 5, 6, 8, 9, 10)]


def test_dropped_tuples_are_counted_and_a_buffer_below_resumes():
    pipe = ap.zip(numbers(30).map(failing(3, 9), **QUIET), numbers(30).map(failing(9, 20), **QUIET))
    with pipe.loader() as loader:
        assert (len(list(loader)), loader.stats()["zip"].skipped) == (27, 3)
    got = check_strictly(lambda on: pipe.shuffle(4), executors=["inline"])
    assert sorted(got) == [(n, n) for n in range(30) if n not in (3, 9, 20)]


def test_a_missing_file_or_key_drops_its_tuple(tmp_path):
    for n in (0, 2, 3):
        (tmp_path / str(n)).write_text(str(n))
    files = ap.source([tmp_path / str(n) for n in range(4)]).read_bytes(**QUIET).map(int)
    known = numbers(4).join({0: 0, 1: 1, 3: 3}, key=int, missing="skip").map(max)
    assert list(ap.zip(files, known)) == [(0, 0), (3, 3)]
    assert sorted(ap.zip(files, known).shuffle(3)) == [(0, 0), (3, 3)]


def test_an_unordered_input_is_put_in_order():
    async def jittery(n):
        await asyncio.sleep(0.003 * (n % 3 == 0))
        return failing(5)(n)

    pipe = ap.zip(numbers().map(jittery, ordered=False, **QUIET), numbers())
    assert list(pipe) == [(n, n) for n in range(12) if n != 5]


@pytest.mark.parametrize(
    "then",
    [
        lambda p: p.batch(2),
        lambda p: p.filter(lambda n: True),
        lambda p: p.shuffle(3, seed=1),
        lambda p: ap.concat(p, numbers(2)),
        lambda p: p.materialize(),
        lambda p: ap.source([0]).flat_map(lambda _: p),
    ],
)
def test_a_skip_that_cannot_be_traced_raises_before_a_wrong_tuple(then):
    images, labels = (then(numbers(40).map(failing(n), **QUIET)) for n in (9, 30))
    for _ in range(2):  # The second time, materialize() has kept its items.
        pairs = pairs_before_error(ap.zip(images, labels), "skipped in one input.*paired=False")
        assert all(a == b for a, b in pairs)
    assert len(list(ap.zip(images, labels, paired=False))) >= 20


def test_a_skip_inside_a_warm_cache_raises(tmp_path):
    images = numbers().map(failing(3), on_error="skip").cache(tmp_path / "images")
    labels = numbers().map(failing(8), on_error="skip").cache(tmp_path / "labels")
    for _ in range(2):
        assert len(list(images)) == len(list(labels)) == 11
        pairs = pairs_before_error(ap.zip(images, labels), "skipped in one input")
        assert all(a == b for a, b in pairs)


def test_inputs_that_are_shuffled_apart_go_on_past_their_skips():
    left = numbers(20).map(failing(3), **QUIET).shuffle(4, seed=1)
    assert len(list(ap.zip(left, numbers(20).shuffle(4, seed=2), strict=False))) == 19


def coin(n):
    return ap.rng().random() < 0.6


SHARED = {
    "skips": lambda on, p: on.map(p, failing(2, 7), **QUIET),
    "skips, buffer": lambda on, p: on.map(p, failing(2, 7), **QUIET).shuffle(3).batch(2),
    "random filter": lambda on, p: on.filter(p.shuffle(), coin),
    "filter by a draw": lambda on, p: on.filter(on.map(p, lambda n: n * coin(n)), bool),
    "random flat_map": lambda on, p: p.flat_map(lambda n: [n] * int(ap.rng().integers(3))),
    "kept": lambda on, p: on.filter(p, coin).materialize().shuffle(),
    "in a mix": lambda on, p: ap.mix([on.filter(p, coin), on.filter(p.map(float), coin)]),
    "in a zip": lambda on, p: ap.zip(*[on.filter(p, coin)] * 2),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_pipeline_pairs_with_itself(name):
    def build(on):
        shared = SHARED[name](on, numbers(10))
        return ap.zip(shared, on.map(shared, repr), shared)

    executors = ["inline", "process" if name == "filter by a draw" else "thread"]
    tuples = check_strictly(build, executors=executors)
    assert len(tuples) > 2
    assert all(repr(a) == b == repr(c) for a, b, c in tuples)


def test_a_cached_pipeline_pairs_with_itself(tmp_path):
    shared = numbers(40).map(failing(3), on_error="skip").filter(coin).cache(tmp_path)
    for _ in range(2):
        pairs = list(ap.zip(shared, shared.map(float)))
        assert len(pairs) > 10
        assert all(a == b for a, b in pairs)


def test_the_views_of_one_sample_are_augmented_apart():
    shared = numbers(40).filter(coin).map(lambda n: (n, ap.rng().random()))
    assert all(a[0] == b[0] and a[1] != b[1] for a, b in ap.zip(shared, shared))


def test_a_passing_fault_in_a_shared_stage():
    shared = numbers().map(once(4), **QUIET)
    assert list(ap.zip(shared, shared.map(float))) == [(n, n) for n in range(12) if n != 4]

    shared = numbers().map(once(4), **QUIET).batch(2)
    assert pairs_before_error(ap.zip(shared, shared), "twice") == [([0, 1],) * 2, ([2, 3],) * 2]

    shared = numbers().map(once(4), **QUIET)
    pairs = pairs_before_error(ap.zip(shared, shared.skip(1), strict=False), "twice")
    assert pairs[:3] == [(0, 1), (1, 2), (2, 3)]
    assert len(pairs) <= 4


@pytest.mark.parametrize("lagging", [0, 1])
def test_a_passing_fault_on_the_first_item_after_a_resume(lagging):
    def loader(fn):
        shared = numbers().map(fn, **QUIET)
        inputs = [shared, shared.skip(2)][:: 1 - 2 * lagging]
        return ap.zip(*inputs, strict=False).loader()

    state = record(loader(abs))[2][2]
    (resumed := loader(once(4))).load_state_dict(state)
    assert all({a, b} in ({2, 5}, {3, 6}) for a, b in pairs_before_error(resumed, "twice"))


def test_neighbours_in_a_pipeline_that_skips():
    shared = numbers(6).map(failing(2), **QUIET)
    pipe = ap.zip(shared, shared.skip(1), strict=False)
    assert check_strictly(lambda on: pipe, executors=["inline"]) == [(0, 1), (1, 3), (3, 4), (4, 5)]


def test_a_shared_filter_with_a_generator_of_its_own_raises():
    dice = random.Random(0)
    shared = numbers(50).filter(lambda n: dice.random() < 0.5)
    assert all(a == b for a, b in pairs_before_error(ap.zip(shared, shared), r"ap\.rng"))


def test_ranks_get_whole_tuples():
    def on_ranks(pipe):
        return sorted(pair for rank in range(3) for pair in pipe.loader(rank=rank, world_size=3))

    expected = [(n, n) for n in range(12) if n != 4]
    assert (
        on_ranks(ap.zip(numbers().shard().map(failing(4), **QUIET), numbers().shard())) == expected
    )
    skips = numbers().map(failing(4), **QUIET)
    assert on_ranks(ap.zip(skips.shard(), skips.map(float).shard())) == expected
    with pytest.raises(ap.RankError, match=r"Put shard\(\) above"):
        on_ranks(ap.zip(skips.shard(), numbers().shard()))


def test_inputs_that_can_never_line_up_are_refused():
    with pytest.raises(ValueError, match="max_wait"):
        ap.zip(numbers().batch(2, max_wait=1), numbers().batch(2))

    class Resumable:
        __iter__ = state_dict = load_state_dict = print

    for source in (ap.source(asyncio.Queue()), ap.source(Resumable())):
        with pytest.raises(ValueError, match="one queue, or one iterable"):
            ap.zip(source, source.map(str))


def test_a_reread_notices_a_change_in_any_inputs_file(tmp_path):
    def write(text):
        for n in range(8):
            (tmp_path / str(n)).write_text(text)

    write("old")
    with ap.zip(numbers(8), ap.files(tmp_path).read_bytes()).shuffle(4).loader() as loader:
        state = record(loader)[2][2]
        write("new")
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match="has changed"):
            list(loader)


@pytest.mark.parametrize("then", [lambda p: p, lambda p: p.batch(3), lambda p: p.shuffle(5)])
def test_an_iterable_with_an_order_of_its_own_is_not_paired_with_itself(then):
    rng = random.Random(0)
    pipe = then(ap.source(lambda: iter(rng.sample(range(1000), 1000))))
    assert pairs_before_error(ap.zip(pipe, pipe.map(str)), "one iterable twice") == []
    assert len(list(ap.zip(pipe, pipe, paired=False))) == len(list(ap.zip(pipe)))


def test_an_iterable_may_be_changed_in_place_or_augment_its_items():
    rows, rng = [{"n": n} for n in range(300)], random.Random(0)
    pipe = ap.source(lambda: iter(rows), executor="inline").map(lambda r: r.update(a=1) or r["n"])
    assert list(ap.zip(pipe, pipe.skip(1), strict=False)) == list(itertools.pairwise(range(300)))
    views = ap.source(lambda: (n + rng.random() for n in range(9)), verify=False).map(int)
    assert list(ap.zip(views, views)) == [(n, n) for n in range(9)]
