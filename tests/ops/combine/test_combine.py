"""concat, zip, mix, flat_map, pipe, route and join."""

import asyncio
import itertools
import pickle
from collections import Counter
from functools import reduce

import psutil
import pytest
from helpers import check_strictly, record, through_json

import asyncpipe as ap

TWO = ["inline", "process"]


def stream(items):
    return ap.source(lambda: iter(items))


def draw(item):
    return item, int(ap.rng().integers(10**9))


def test_concat_of_streams_and_of_one_pipeline_twice():
    def build(on):
        twice = on.map(stream("ab"), str.upper)
        return ap.concat(twice, stream(""), ap.source([1]), twice)

    assert check_strictly(build) == ["A", "B", 1, "A", "B"]
    first, second = ap.concat(*[ap.source([0]).map(draw)] * 2)
    assert first != second


def test_concat_stays_indexed_and_runs_only_what_is_wanted():
    calls = []
    lazy = ap.source(range(5000)).map(lambda n: calls.append(n) or -n)
    pipe = ap.concat(ap.source([]), lazy, ap.source(["z"]))
    assert (len(pipe.loader()), pipe[2], pipe[-1], calls) == (5001, -2, "z", [2])
    assert Counter(pipe.shuffle()) == Counter(pipe)

    def build(on):
        inner = ap.concat(on.map(ap.source(["a", "b", "c"]), str.upper).shuffle(), ap.source([1]))
        return (
            ap.concat(inner, on.map(ap.source(range(4)), float))
            .shuffle()
            .skip(1, after_shuffle=True)
        )

    assert len(check_strictly(build)) == 7


@pytest.mark.parametrize("make", [ap.source, stream])
def test_zip(make):
    def build(on):
        return ap.zip(on.map(make([1, 2, 3]), str), make([4, 5, 6, 7]), strict=False)

    assert check_strictly(build) == [("1", 4), ("2", 5), ("3", 6)]
    for parts in ([[1], [1, 2]], [[1, 2], [1]]):
        with pytest.raises(ap.StageError, match=r"'zip' failed.*strict=False"):
            list(ap.zip(*map(make, parts)))


def test_zip_keeps_pairs_together_through_shuffles():
    shuffled = ap.source(range(9)).shuffle()
    pairs = check_strictly(lambda on: ap.zip(on.map(shuffled, float), shuffled).shuffle())
    assert sorted(pairs) == [(n, n) for n in range(9)] != pairs


def test_mix_keeps_its_shares_and_gives_everything():
    pipe = ap.mix([ap.source(["a"] * 900), stream("b" * 200), ap.source(["c"])], [3, 1, 0])
    with pipe.loader() as loader:
        first, second = list(loader), list(loader)
    assert Counter(first) == Counter(second) == {"a": 900, "b": 200}
    assert first != second
    assert all(abs(first[:n].count("b") - n / 4) <= 1 for n in range(800))


@pytest.mark.parametrize("stop", ["all", "first"])
def test_mix_resumes(stop):
    def build(on):
        return ap.mix([on.map(ap.source(range(9)).shuffle(), float), stream("abc")], stop=stop)

    assert len(check_strictly(build)) in ((12,) if stop == "all" else (6, 7))


def test_mix_by_size_counts_tokens():
    pipe = ap.mix([ap.source(["a" * 50]).repeat(), ap.source(["b"]).repeat()], [1, 3], size=len)
    tokens = Counter("".join(pipe.take(3000)))
    assert tokens["b"] / tokens["a"] == pytest.approx(3, rel=0.1)


def as_list(n):
    return [(n, k) for k in range(n)]


def as_generator(n):
    yield from as_list(n)


async def as_async_generator(n):
    for child in as_list(n):
        yield child


async def as_awaited(n):
    return as_list(n)


def as_pipeline(n):
    return ap.source(range(n)).map(lambda k: (n, k), executor="thread")


@pytest.mark.parametrize("fn", [as_list, as_generator, as_async_generator, as_awaited, as_pipeline])
@pytest.mark.parametrize("options", [{}, {"concurrency": 2}])
def test_flat_map(fn, options):
    pipe = ap.source([2, 0, 3]).flat_map(fn, **options)
    assert check_strictly(lambda on: pipe, executors=["inline"]) == as_list(2) + as_list(3)


def test_flat_map_has_the_same_randomness_everywhere():
    def views(n):
        for _ in range(2):
            yield draw(n)

    def build(on):
        return ap.source(range(3)).flat_map(views, executor=on.executor).map(draw).shuffle(2)

    items = check_strictly(build, executors=["inline", "thread", "process"])
    assert len({item[0][1] for item in items} | {item[1] for item in items}) == 12


def test_flat_map_of_a_field_and_its_errors():
    rows = ap.source([{"id": 1, "w": "a b"}]).flat_map(str.split, field="w")
    assert list(rows) == [{"id": 1, "w": "a"}, {"id": 1, "w": "b"}]
    with pytest.raises(ap.StageError, match="must give a list, generator or pipeline, not str"):
        list(ap.source([1]).flat_map(str))

    def halves(n):
        yield n
        yield 1 / n

    with pytest.raises(ap.StageError, match=r"'flat_map\(halves\)' failed on item 1: Zero"):
        list(ap.source([1, 0]).flat_map(halves))

    def build(on):
        numbers = ap.source([1, 0, 2])
        return numbers.flat_map(halves, on_error="skip", executor=on.executor).shuffle(2)

    assert sorted(check_strictly(build, executors=TWO)) == [0, 0.5, 1, 1, 2]


def test_an_endless_child_is_read_lazily_and_closed():
    closed = []

    def forever(n):
        try:
            while True:
                yield n
        finally:
            closed.append(n)

    assert (list(ap.source([7]).flat_map(forever).take(2)), closed) == ([7, 7], [7])


def test_pipe():
    async def running_total(items):
        total = 0
        async for item in items:
            total += item
            yield draw(total)
        yield draw("end")

    got = check_strictly(lambda on: on.map(ap.source(range(4)), abs).pipe(running_total).map(draw))
    assert [item[0][0] for item in got] == [0, 1, 3, 6, "end"]


def test_a_pipes_generator_is_closed_before_its_input():
    """It may have a task of its own that is reading the input, and that it has yet to cancel."""
    events = []

    async def source():
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            events.append("source closed")

    async def reads_ahead(items):
        first = await anext(items)
        ahead = asyncio.ensure_future(anext(items))
        await asyncio.sleep(0.01)
        try:
            yield first
        finally:
            events.append("generator closed")
            ahead.cancel()
            await asyncio.wait([ahead])

    assert list(ap.source(source).pipe(reads_ahead).take(1)) == [0]
    assert events == ["generator closed", "source closed"]


def test_pipe_is_loud():
    async def swallowing(items):
        try:
            async for item in items:
                yield 1 / item
        except ap.Error:
            return

    with pytest.raises(ap.StageError, match=r"'pipe\(swallowing\)' failed on item 1: Zero"):
        list(ap.source([1, 0]).pipe(swallowing))
    with pytest.raises(ap.StageError, match=r"'map\(int\)' failed on item 1"):
        list(ap.source(["1", "x"]).map(int).pipe(swallowing))
    with pytest.raises(ap.StageError, match="takes an async generator"):
        list(ap.source([1]).pipe(lambda items: [1]))

    state = record(ap.source([1, 2, 3]).filter(lambda n: True).pipe(swallowing).loader())[2][2]
    loader = ap.source([1, 2, 3]).filter(lambda n: n > 1).pipe(swallowing).loader()
    loader.load_state_dict(state)
    with pytest.raises(ap.StateError, match="other samples"):
        list(loader)


def test_random_orders_and_routes_agree_wherever_a_pipeline_is_used():
    async def sampler(items):
        for item in ap.rng().permutation([item async for item in items]):
            yield item

    numbers = ap.source(range(30))
    for pipe in (numbers.pipe(sampler), ap.source([0]).flat_map(lambda _: numbers.shuffle())):
        assert all(a == b for a, b in ap.zip(pipe, pipe))
    assert sorted(ap.concat(*numbers.route(lambda _: ap.rng().integers(2), 2))) == list(range(30))


def test_route():
    source = ap.source(range(7))
    assert [list(part) for part in source.route(lambda n: n % 3, 3)] == [[0, 3, 6], [1, 4], [2, 5]]
    assert check_strictly(lambda on: on.map(source, abs).route(lambda n: n > 4, 2)[1]) == [5, 6]
    with pytest.raises(ap.StageError, match="gave 2, not a number from 0 to 1"):
        list(source.route(abs, 2)[0])


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ({1: {"x": 5}}, {"missing": "none"}, [{"k": 1, "x": 5}, {"k": 2, "x": None}]),
        ({1: "a"}, {"missing": "none"}, [({"k": 1}, "a"), ({"k": 2}, None)]),
        ({1: "a"}, {"missing": "skip", "into": "v"}, [{"k": 1, "v": "a"}]),
        ({1: "a", 2: "b"}, {"merge": lambda item, value: value * item["k"]}, ["a", "bb"]),
    ],
)
def test_join(table, options, expected):
    items = ap.source([{"k": 1}, {"k": 2}])
    for given in (table, ap.source(list(table.items()))):
        pipe = items.join(given, key="k", **options)
        assert check_strictly(lambda on, p=pipe: p, executors=["inline"]) == expected


def test_a_table_is_read_once_on_first_use_and_closed(tmp_path):
    (tmp_path / "table").write_text("a 1\nb 2\n")
    read = []
    table = ap.files(tmp_path / "table").read_lines().map(lambda x: read.append(x) or x.split())
    pipe = ap.source(["b", "a"]).join(table, key=str).shuffle()
    assert read == []
    with pipe.loader() as loader:
        for _ in loader:
            assert not [f for f in psutil.Process().open_files() if f.path.endswith("table")]
        assert sorted(loader) == sorted(pipe) == [("a", "1"), ("b", "2")]
    assert len(read) == 2
    assert sorted(pickle.loads(pickle.dumps(pipe))) == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("1", 0)], "on item 0: .*no key 1. Its keys are like '1'"),
        ([(1, 0), (1, 0)], "the key 1 twice"),
        ([1], r"\(key, value\) pairs"),
    ],
)
def test_join_errors(pairs, message):
    with pytest.raises(ap.StageError, match=message):
        list(ap.source([1]).join(ap.source(pairs), key=int))


def test_each_input_is_checked_on_a_resume():
    state = record(ap.concat(ap.source([1, 2]), ap.source([3])).loader())[2][1]
    loader = ap.concat(ap.source([1, 2]), ap.source([3, 4])).loader()
    loader.load_state_dict(state)
    with pytest.raises(ap.StateError, match="a source of 1 items"):
        list(loader)


@pytest.mark.parametrize(
    "nest",
    [
        lambda inner: ap.source([0]).flat_map(lambda _: inner),
        lambda inner: ap.source([0]).join(inner, key=abs),
    ],
)
def test_a_pipeline_inside_a_stage_has_its_limit_of_skips_and_is_counted(nest):
    inner = ap.source([1] + [0] * 150).map(lambda n: (0, 1 // n), on_error=lambda _: None)
    with nest(inner).loader(max_skips=1000) as loader:
        assert list(loader) == [(0, 1)]
        assert sum(stage.skipped for stage in loader.stats().values()) == 150


@pytest.mark.parametrize("order", [list, reversed])
def test_the_shape_of_a_join_does_not_depend_on_the_tables_order(order):
    table = dict(order([(1, None), (2, {"v": 5})]))
    joined = ap.source([{"k": 1}, {"k": 2}]).join(table, key="k")
    assert list(joined) == [{"k": 1, "v": None}, {"k": 2, "v": 5}]


def folded(count, make, join=ap.concat):
    return reduce(join, (make(range(2 * n, 2 * n + 2)) for n in range(count)))


@pytest.mark.slow
@pytest.mark.parametrize("count", [150, 201, 1000])
@pytest.mark.parametrize("make", [ap.source, lambda items: ap.source(items).filter(lambda n: 1)])
def test_concat_can_be_folded(count, make):
    pipe, expected = folded(count, make), list(range(2 * count))
    with pickle.loads(pickle.dumps(pipe)).loader() as loader:
        first = list(itertools.islice(loader, count))
        loader.load_state_dict(through_json(loader.state_dict()))
        assert first + list(loader) == expected
    assert sorted(n for r in (0, 1) for n in pipe.loader(rank=r, world_size=2)) == expected


def test_a_folded_concat_stays_indexed_from_either_side():
    pipe = folded(300, ap.source, lambda p, q: ap.concat(q, p))
    assert (pipe[0], len(pipe.loader()), sorted(pipe.shuffle())) == (598, 600, [*range(600)])


def test_a_shuffled_concat_deals_to_inputs_that_look_ahead_and_to_zips():
    plain, ahead = ap.source(range(1500)), ap.source(range(1500, 3000)).map(abs, executor="thread")
    pairs = ap.zip(*[ap.source(range(3000, 4500))] * 2).map(lambda pair: sum(pair) // 2)
    joined = ap.concat(plain, ahead, pairs).shuffle(seed=1)
    assert list(joined) == list(ap.source(range(4500)).shuffle(seed=1))


def test_nesting_that_cannot_be_undone_has_a_limit():
    with pytest.raises(ValueError, match=r"200 stages deep.*call concat\(\) once"):
        folded(300, ap.source, lambda p, q: ap.concat(p, q).map(abs))
