"""Which shuffles share an order, and which don't."""

import json
import warnings

import pytest
import torch
from helpers import ROOT, check_strictly

import asyncpipe as ap

SHUFFLES = {
    "full": lambda p, **seed: p.shuffle(**seed),
    "buffer": lambda p, **seed: p.shuffle(50, **seed),
    "draws": lambda p: p.sample(count=200),
    "sampler": lambda p: p.sample(torch.utils.data.RandomSampler(range(200))),
}


def numbers(count=200):
    return ap.source(range(count))


def alike(first, second):
    return sum(a == b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("kind", SHUFFLES)
def test_different_sources_get_independent_orders(kind):
    a, b, c = (SHUFFLES[kind](numbers()) for _ in range(3))
    got = list(ap.concat(ap.concat(a, b), c, a).loader())
    first, second, third, again = (got[n : n + 200] for n in range(0, 800, 200))
    assert max(alike(first, second), alike(first, third), alike(second, third)) < 20
    assert first == again == list(a)


def test_a_pipeline_with_one_shuffled_source_keeps_its_order():
    a, b = (part.shuffle() for part in numbers().split({"a": 0.5, "b": 0.5}).values())
    assert list(ap.concat(numbers(1), a, b)) == [0, *a, *b]


def test_one_sampler_gives_two_sources_one_order():
    sampler = torch.utils.data.RandomSampler(range(200))
    assert all(a == b for a, b in ap.zip(numbers().sample(sampler), numbers().sample(sampler)))


@pytest.mark.parametrize("kind", ["full", "buffer"])
def test_one_seed_shares_an_order_that_changes_with_the_epoch_and_the_lap(kind):
    images = SHUFFLES[kind](numbers().map(abs), seed=3).repeat(2)
    labels = SHUFFLES[kind](numbers(), seed=3).repeat(2)
    orders = []
    for seed in (0, 1):
        with ap.zip(images, labels).loader(seed=seed) as loader:
            for _ in range(2):
                first, second = zip(*loader, strict=True)
                assert first == second
                orders += [first[:200], first[200:]]
    assert len(set(orders)) == 8
    assert alike(orders[0], SHUFFLES[kind](numbers(), seed=4)) < 20


def test_seeded_and_independent_shuffles_resume():
    def build(on):
        return ap.mix([numbers(6).shuffle(), numbers(6).shuffle(), numbers(6).shuffle(3, seed=1)])

    assert sorted(check_strictly(build, executors=["inline"])) == sorted([*range(6)] * 3)
    state = numbers().shuffle(seed=1).loader().state_dict()
    with pytest.raises(ap.StateError, match=r"seed=1.*seed=2"):
        numbers().shuffle(seed=2).loader().load_state_dict(state)


@pytest.mark.parametrize("kind", SHUFFLES)
def test_a_zip_of_equal_lengths_without_seeds_warns_once(kind):
    pipe = ap.zip(SHUFFLES[kind](numbers()), SHUFFLES[kind](numbers()))
    with pytest.warns(UserWarning, match="same seed.*different seeds") as caught:
        assert all(len(list(loader)) == 200 for loader in [pipe.loader()] * 2)
    assert len(caught) == 1


def test_a_reader_may_give_as_many_items_as_a_list_has(tmp_path):
    (tmp_path / "a.jsonl").write_text("0\n" * 200)
    records = ap.files(str(tmp_path / "a.jsonl")).read_jsonl()
    with pytest.warns(UserWarning, match="same seed"):
        list(ap.zip(records.shuffle(50), numbers().map(abs).shuffle(50)))


def test_one_seed_and_one_buffer_need_one_length():
    pairs = ap.zip(numbers().shuffle(9, seed=1), numbers(199).shuffle(9, seed=1), strict=False)
    with pytest.raises(ap.StageError, match="can't share an order"):
        list(pairs)
    even = numbers(400).filter(lambda n: n % 2 == 0).shuffle(9, seed=1)
    assert all(a == 2 * b for a, b in ap.zip(even, numbers().shuffle(9, seed=1)))


def test_other_zips_do_not_warn():
    shuffled = numbers().shuffle()
    for other in (shuffled.map(str), numbers(), numbers(300).shuffle()):
        assert len(list(ap.zip(shuffled, other, strict=False))) == 200
    assert len(list(ap.zip(numbers().shuffle(seed=1), numbers().shuffle(seed=2)))) == 200


@pytest.mark.parametrize("other", [numbers(201).shuffle(seed=1), numbers().shuffle(9, seed=1)])
def test_one_seed_that_cannot_give_one_order_is_an_error(other):
    with pytest.raises(ap.StageError, match="can't share an order"):
        list(ap.zip(numbers().shuffle(seed=1), other, strict=False))


def two_sources(**seed):
    """Its states are in `fixtures/state-2-shuffles.json`. Neither may change."""
    full = ap.zip(numbers(12).shuffle(**seed), numbers(12).shuffle(**seed))
    return ap.concat(full, ap.zip(numbers(12).shuffle(3, **seed), numbers(12).shuffle(3, **seed)))


@pytest.mark.parametrize("seed", [{}, {"seed": 1}])
def test_a_state_of_format_2_finishes_its_epoch_in_the_old_order(seed):
    stored = json.loads((ROOT / "tests/fixtures/state-2-shuffles.json").read_text())
    with warnings.catch_warnings(action="ignore"), two_sources(**seed).map(list).loader() as loader:
        loader.load_state_dict(stored["state after two"])
        assert next(iter(loader)) == stored["items"][2]
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == stored["items"][3:]
        assert all(a == b for a, b in loader) == bool(seed)


@pytest.mark.parametrize(
    "shuffled",
    [
        numbers().shuffle(),
        numbers().shuffle(9),
        numbers().shuffle().map(abs).filter(bool).prefetch(),
        numbers().sample(count=9),
    ],
)
def test_skip_after_a_shuffle_is_refused_unless_it_is_meant(shuffled):
    with pytest.raises(ValueError, match=r"split\(.*after_shuffle=True"):
        shuffled.skip(5)
    assert list(shuffled.skip(5, after_shuffle=True)) == list(shuffled.loader())[5:]


def test_further_down_it_takes_both_take_and_skip_to_be_refused():
    for first, second in (("take", "skip"), ("skip", "take")):
        batches = numbers().shuffle().batch(4)
        assert len(list(getattr(batches, first)(25))) == 25
        with pytest.raises(ValueError, match="split"):
            getattr(batches, second)(25)
    fixed = numbers().batch(4)
    assert list(fixed.take(3)) + list(fixed.skip(3)) == list(fixed)
