"""A mix's named inputs, its schedule, and what the stats say of each input."""

import itertools
import json
from collections import Counter

import pytest
from helpers import check_strictly, through_json
from steering import run_ranks

import asyncpipe as ap

ONLY_A, ONLY_B = {"a": 1, "b": 0}, {"a": 0, "b": 1}


def corpus(name, count=600):
    return ap.source([(name, number) for number in range(count)]).shuffle()


def inputs(count=600):
    return {name: corpus(name, count) for name in "ab"}


def names(items):
    return Counter(name for name, _ in items)


def test_names_give_the_order_that_a_list_does():
    named = list(ap.mix(inputs(), {"b": 1, "a": 3}))
    assert named == list(ap.mix(list(inputs().values()), [3, 1]))
    assert list(ap.mix(inputs(), [3, 1])) == named


def test_the_weights_hold_from_each_point_on_and_make_up_for_nothing():
    schedule = {300: {"a": 1, "b": 1}, 100.0: {"a": 1, "b": 9}}
    items = list(ap.mix(inputs(), {"a": 9, "b": 1}, schedule=schedule))
    for start, stop, expected in [(0, 100, 90), (100, 120, 2), (100, 300, 20), (300, 500, 100)]:
        assert abs(names(items[start:stop])["a"] - expected) <= 1
    assert len(set(items)) == len(items) == 1200


@pytest.mark.parametrize("world_size", [1, 2, 3, 7])
@pytest.mark.parametrize("shard", ["placed by the planner", "below the mix"])
def test_a_point_counts_the_items_of_all_ranks(world_size, shard):
    pipe = ap.mix(inputs(), ONLY_A, schedule={100: ONLY_B})
    ranks = run_ranks(
        pipe.shard() if shard == "below the mix" else pipe, None, [None] * world_size
    )[0]
    in_step = [item for step in itertools.zip_longest(*ranks) for item in step if item]
    assert [name for name, _ in in_step] == ["a"] * 100 + ["b"] * 600


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_with_size_a_point_counts_tokens(world_size):
    texts = {name: ap.source([name * (1 + n % 7) for n in range(600)]) for name in "ab"}
    pipe = ap.mix(texts, ONLY_A, schedule={1000: ONLY_B}, size=len)
    text = "".join(itertools.chain(*run_ranks(pipe, None, [None] * world_size)[0]))
    assert 1000 <= text.count("a") < 1000 + 7 * world_size


@pytest.mark.parametrize("allow", [(), ("batch",)])
def test_a_point_stays_in_place_through_resumes_and_worlds(allow):
    given, states = [], None
    for number, steps in enumerate([[3] * 2, [2] * 3, [4], [1] * 5, [None] * 4]):
        pipe = ap.mix(inputs(), ONLY_A, schedule={200: ONLY_B}).shuffle(10)
        ranks, states = run_ranks(pipe.batch(4 + number * len(allow)), states, steps, allow)
        given += (item for rank in ranks for batch in rank for item in batch)
    assert names(given) == {"a": 200, "b": 600}


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 3), (3, 2), (5, 4)])
def test_a_point_stays_near_its_place_when_ranks_divide_samples_by_hash(before, after):
    pipe = ap.mix(inputs(3000), ONLY_A, schedule={2000: ONLY_B}).map(tuple, on_error="skip")
    first, states = run_ranks(pipe, None, [20] * before)
    rest = run_ranks(pipe, states, [None] * after)[0]
    assert abs(names(itertools.chain(*first, *rest))["a"] - 2000) <= 8
    in_step = "".join(item[0] for step in itertools.zip_longest(*rest) for item in step if item)
    assert in_step.rindex("a") - in_step.index("b") <= 20


def test_a_schedule_added_on_a_resume_counts_from_the_epochs_start():
    first, states = run_ranks(ap.mix(inputs(), ONLY_A).shuffle(30), None, [40, 40])
    pipe = ap.mix(inputs(), ONLY_A, schedule={300: ONLY_B}).shuffle(30)
    rest = run_ranks(pipe, states, [None] * 3, "mix")[0]
    assert names(itertools.chain(*first, *rest)) == {"a": 300, "b": 600}


@pytest.mark.parametrize("size", [None, lambda item: item[1] % 3])
@pytest.mark.parametrize("stop", ["all", "first"])
def test_it_resumes_at_every_step(size, stop):
    schedule = {4: ONLY_B, 7: {"a": 2, "b": 1}, 500: {"a": 1, "b": 1}}

    def build(on):
        return on.map(ap.mix(inputs(9), ONLY_A, schedule=schedule, size=size, stop=stop), list)

    check_strictly(build, executors=["thread"])


def test_a_wide_mix_resumes_across_a_point():
    many = {str(n): corpus(n, 3) for n in range(40)}
    pipe = ap.mix(many, schedule={30: {name: 1 + int(name) for name in many}})
    assert len(ap.testing.check_pipeline(pipe)) == 120


def test_an_input_that_is_due_later_is_not_lost_if_the_others_end_first(caplog):
    pipe = ap.mix(inputs(5), ONLY_A, schedule={1000: {"a": 1, "b": 1}})
    assert len(pipe.loader()) == 10
    assert [name for name, _ in pipe] == [*"aaaaabbbbb"]
    assert "before its schedule's point 1,000" in caplog.text


def test_the_length_is_unknown_if_an_input_is_left_part_way():
    with pytest.raises(TypeError, match="not known"):
        len(ap.mix(inputs(), ONLY_A, schedule={5: ONLY_B}).loader())


@pytest.mark.parametrize("options", [{}, {"host": "process"}, {"head_start": True}])
def test_stats_show_what_each_input_has_given_and_its_laps(options):
    small, large = ap.source(["xx"] * 10).repeat(3).map(str), ap.source(["y"] * 50)
    pipe = ap.mix({"small": small, "large": large, "idle": large}, [1, 1, 0], size=len)
    expected = {
        "small": {"items": 30, "size": 60, "laps": 3},
        "large": {"items": 50, "size": 50, "laps": 1},
        "idle": {"items": 0, "size": 0, "laps": 0},
    }
    with pipe.loader(**options) as loader:
        assert len(list(itertools.islice(loader, 60))) == 60
        state = through_json(loader.state_dict())
    with pipe.loader(**options) as loader:
        loader.load_state_dict(state)
        for count in (20, 80):
            assert len(list(loader)) == count
            stats = loader.stats()
            assert json.loads(json.dumps(stats.to_dict()))["inputs"] == {"mix": expected}
    assert stats.inputs["mix"]["small"].laps == 3
    assert ["small", "30", "60", "3"] in [line.split() for line in str(stats).splitlines()]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": {"a": 1}}, ValueError, "lack 'b'. To leave it out, give it the weight 0"),
        ({"weights": {"a": 1, "b": 1, "c": 1}}, ValueError, "name 'c', but the inputs are"),
        ({"schedule": {5: {"a": 1}}}, ValueError, "weights at 5 lack 'b'"),
        ({"schedule": {5: [1]}}, ValueError, "2 pipelines, but 1 weights at 5"),
        ({"schedule": {5: {"a": 0, "b": 0}}}, ValueError, "not all zero"),
        ({"schedule": {0: ONLY_A}}, ValueError, "A point of a schedule"),
        ({"schedule": {0.5: ONLY_A}}, TypeError, "A point of a schedule"),
        ({"schedule": [(5, ONLY_A)]}, TypeError, "weights by count"),
        ({"pipes": {1: corpus("a")}}, TypeError, "name is a string"),
        ({"pipes": [corpus("a")], "weights": {"a": 1}}, TypeError, "a dict of pipelines too"),
        ({"pipes": {}}, ValueError, "at least one"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ap.mix(**{"pipes": inputs(), **options})
