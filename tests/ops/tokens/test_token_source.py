"""`ap.tokens` as an indexed source: windows, boundaries, the promises, and what it fetches."""

import asyncio
import itertools
import os
import struct
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from helpers import plain, record, run_script, through_json
from stores import on
from token_files import documents, flat, lists, llm_c, megatron, put, raw, windows

import asyncpipe as ap

PARTS = [documents(30), [[7]], [], [[], [8, 9]], documents(25, seed=1)]
DOCUMENTS = flat(PARTS)
TOKENS = flat(DOCUMENTS)
FILES = {
    name: data
    for n, part in enumerate(PARTS)
    for name, data in megatron(part, "int32" if n % 2 else "uint16", name=n).items()
}
KINDS = {"documents": {}, "windows": {"length": 8}, "boundaries": {"length": 8, "boundaries": True}}

each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


@pytest.fixture
def corpus(store):
    store.put(**FILES)
    return lambda **options: ap.tokens(f"{store.root}/", storage=store.storage(), **options)


@pytest.mark.parametrize(("length", "stride"), [(1, None), (8, 7), (5, 9), (len(TOKENS), None)])
@on("local", "http")
def test_windows_run_across_documents_and_files(corpus, length, stride):
    pipe, expected = corpus(length=length, stride=stride), windows(TOKENS, length, stride)
    assert lists(pipe) == expected
    assert len(pipe.loader()) == len(expected)
    assert pipe[-1].tolist() == expected[-1]
    assert flat(lists(pipe.batch(4).collate(to="numpy"))) == expected


def test_a_corpus_that_is_shorter_than_a_window_warns(tmp_path, caplog):
    assert list(ap.tokens(put(tmp_path, FILES), length=10_000).batch(2).collate()) == []
    assert f"hold {len(TOKENS)} tokens" in caplog.text


@each_kind
@on("local", "memory", "http", quick=["local", "memory"])
def test_the_promises(corpus, options):
    pipe = corpus(**options)
    items = ap.testing.check_pipeline(pipe.shuffle())
    assert sorted(map(repr, plain(items))) == sorted(map(repr, plain(list(pipe))))


@pytest.mark.parametrize(
    "build",
    [
        lambda t: t(length=8).shuffle().batch(4).collate(),
        lambda t: t(length=8).shuffle(block=4).batch(4).collate(to="numpy"),
        lambda t: t().sample(count=30).map(len),
        lambda t: t().shuffle().pack(16).batch(2).collate(),
        lambda t: t(length=8, boundaries=True).shuffle(8).map(len),
        lambda t: ap.mix([t().shuffle(), t(length=30).shuffle()], [1, 2], size=len),
        lambda t: ap.concat(t(length=30), t().take(9)).shuffle(block="auto"),
        lambda t: ap.zip(t(length=8), t(length=8).map(np.negative)).shuffle().batch(9).collate(),
        lambda t: t(length=8).split({"train": 0.8, "val": 0.2})["val"].repeat(2),
    ],
)
@on("local", "memory", quick=["local"])
def test_the_promises_with_other_stages(corpus, build):
    assert ap.testing.check_pipeline(build(corpus))


@on("local")
def test_a_gather_gives_what_the_stages_give_one_by_one(corpus):
    def run(windows):
        pipe = windows.sample(count=50).batch(4).collate()
        with pipe.map(lambda batch: batch + int(ap.rng().integers(999))).repeat(2).loader() as own:
            return "[gathers rows]" in pipe.graph(), record(own)[1]

    gathered, one_by_one = run(corpus(length=8)), run(corpus(length=8).prefetch())
    assert (gathered[0], one_by_one[0]) == (True, False)
    assert gathered[1] == one_by_one[1]


@on("local", "memory")
def test_each_draw_and_lap_has_random_numbers_of_its_own(corpus):
    pipe = corpus(length=8).take(1).sample(count=5).map(lambda _: ap.rng().random()).repeat(2)
    assert len(set(pipe)) == 10


def test_batches_that_are_kept_stay_as_they_are(tmp_path):
    tokens = np.arange(64 * 500) % 50_000
    pipe = ap.tokens(put(tmp_path, {"a.bin": llm_c(tokens)}), length=64).batch(2).collate()
    kept = {}
    for number, batch in enumerate(pipe.loader(memory=50_000)):
        assert batch.dtype == torch.int64
        if number % 7:
            batch.zero_()
        else:
            kept[number] = batch[1, 3:]
    assert all(row.tolist() == tokens[128 * n + 67 :][:61].tolist() for n, row in kept.items())


@pytest.mark.parametrize("length", [1, 8, 100])
@on("local", "http")
def test_boundaries_are_those_of_pack(corpus, length):
    packed = ap.source(DOCUMENTS).map(lambda tokens: np.array(tokens, int)).pack(length)
    assert plain(list(corpus(length=length, boundaries=True))) == plain(list(packed))


def test_boundaries_in_a_long_and_uneven_index(tmp_path):
    random = np.random.default_rng(0)
    lengths = np.concatenate([np.ones(20_000), np.zeros(3000), [300_000], np.full(9000, 3)])
    edges = np.unique(
        [0, *random.integers(0, len(lengths), 9000), *range(30_000, len(lengths) + 1)]
    )
    put(tmp_path, megatron([[1] * int(n) for n in lengths], boundaries=edges))
    is_first = np.zeros(int(lengths.sum()) + 1, bool)
    is_first[np.cumsum([0, *lengths], dtype=int)[edges]] = True
    pipe = ap.tokens(tmp_path, length=2500, stride=997, boundaries=True)
    for number, row in enumerate(pipe):
        assert np.array_equal(row["position_ids"][1:] == 0, is_first[997 * number + 1 :][:2499])
    assert number > 300


@pytest.mark.parametrize("mark", ["eos", "bos"])
@pytest.mark.parametrize("unmarked", [[], [5, 6]])
@on("local", "http")
def test_a_token_may_mark_documents_across_files(store, mark, unmarked):
    texts = [*documents(900), [3] * 9000, *documents(9)]
    marked = [[*text, 0] if mark == "eos" else [0, *text] for text in texts]
    expected = [d for d in ([*marked, unmarked] if mark == "eos" else [unmarked, *marked]) if d]
    tokens = flat(expected)
    cuts = itertools.pairwise([0, 4096, 4096, 4099, len(tokens)])
    store.put(**{f"{n}.bin": llm_c(tokens[start:end]) for n, (start, end) in enumerate(cuts)})
    pipe = ap.tokens(f"{store.root}/", **{mark: 0})
    assert lists(pipe) == expected
    assert sorted(lists(pipe.shuffle())) == sorted(expected)
    rows = ap.tokens(f"{store.root}/", length=500, boundaries=True, **{mark: 0})
    assert plain(list(rows)) == plain(list(ap.source(expected).pack(500)))


def test_the_promises_for_marked_documents(tmp_path):
    put(tmp_path, {"a.bin": llm_c(flat([*each, 0] for each in DOCUMENTS))})
    assert len(ap.testing.check_pipeline(ap.tokens(tmp_path, eos=0).shuffle())) == len(DOCUMENTS)
    with pytest.raises(ap.FormatError, match="eos=60000 is nowhere"):
        list(ap.tokens(tmp_path, eos=60000))


@pytest.mark.parametrize(
    "settings",
    [{"host": "process"}, {"host": "auto"}, {"head_start": True}, {"debug": True}],
    ids=str,
)
@on("local", "http", quick=["local"])
def test_it_gives_the_same_wherever_it_runs(corpus, settings):
    for pipe in (
        corpus(length=8).shuffle().batch(4).collate(),
        ap.mix([corpus().shuffle(), corpus(eos=TOKENS[3]), corpus(length=8, boundaries=True)]),
    ):
        with pipe.to_torch(host="here") as here, pipe.to_torch(**settings) as there:
            for _ in range(2):
                assert record(there)[1:] == record(here)[1:]
                assert len(there) == len(here)


@on("local", "http", "memory")
def test_auto_uses_a_host_unless_it_only_gathers_or_no_host_has_the_files(corpus, store):
    expected = {"local": "only gathers rows", "http": "in a host", "memory": "reads memory://"}
    assert expected[store.kind] in corpus(length=8).batch(4).collate().to_torch().graph()


@each_kind
@on("local", "memory")
def test_a_drain_ends_it_early_and_keeps_the_state(store, options):
    store.put(**megatron(documents(3000)))
    pipe = ap.tokens(f"{store.root}/a", **options)

    async def drained():
        async with pipe.loader() as loader:
            seen = []
            async for item in loader:
                seen.append(item)
                await loader.drain()
            return seen, loader.state_dict()

    seen, state = asyncio.run(drained())
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        assert len(seen) < 500
        assert plain([*seen, *loader]) == plain(list(pipe))


def test_a_state_fits_a_copy_and_refuses_other_data(tmp_path):
    pipe = ap.tokens(put(tmp_path, FILES), length=8).shuffle()
    with pipe.loader() as loader:
        rest = iter(loader)
        next(rest)
        state, rest = through_json(loader.state_dict()), lists(rest)

    def resumed(pipe):
        with pipe.loader() as loader:
            loader.load_state_dict(state)
            return lists(loader)

    os.utime(tmp_path / "0.bin", (0, 0))
    assert resumed(pipe) == rest
    with pytest.raises(ap.StateError, match="stride=7"):
        resumed(ap.tokens(tmp_path, length=8, stride=7).shuffle())
    put(tmp_path, {"0.bin": FILES["0.bin"][::-1]})
    with pytest.raises(ap.StateError, match=f"saved over {len(TOKENS)} tokens"):
        resumed(pipe)


@pytest.mark.parametrize("change", ["cut", "rewritten", "removed"])
@pytest.mark.parametrize("gathers", [False, True])
@each_kind
def test_a_file_that_changes_in_a_run_is_an_error(tmp_path, options, gathers, change):
    pair = megatron(documents(3000))
    pipe, path = ap.tokens(put(tmp_path, pair), **options), tmp_path / "a.bin"
    os.utime(path, (0, 0))
    with (pipe.batch(4).collate(pad=None if options else 0) if gathers else pipe).loader() as own:
        list(own)
        if change == "removed":
            path.unlink()
        else:
            path.write_bytes(pair["a.bin"][: 10 if change == "cut" else None][::-1])
        with pytest.raises(ap.StorageError, match=r"Stage 'tokens' failed: .*a\.bin"):
            next(iter(own))


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
def test_an_object_that_is_replaced_in_a_run_is_an_error(server, name):
    pair = megatron(DOCUMENTS)
    with ap.tokens([server.put(*each) for each in pair.items()]).loader() as loader:
        len(loader)
        server.put(name, pair[name][::-1])
        with pytest.raises(ap.StorageError, match=f"{name} was replaced"):
            list(loader)


@on("local", "http")
def test_a_cache_notices_other_files_and_other_options(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")

    def cached(**options):
        return lists(ap.tokens(f"{store.root}/a", **options).cache(folder))

    store.put(**megatron([[1, 2], [3, 4]]))
    assert cached() == cached() == [[1, 2], [3, 4]]
    assert cached(length=3) == [[1, 2, 3]]
    store.put(**{"a.idx": megatron([[1], [2], [3, 4]])["a.idx"]})
    assert cached() == [[1], [2], [3, 4]]
    store.put(**megatron([[5], [6], [7, 8]], "int32"))
    assert cached() == [[5], [6], [7, 8]]


def test_a_store_that_fails_at_times(server):
    urls = [server.put(*each) for each in FILES.items()]
    server.fail_next(503, None, "reset", None, "cut", *[None, None, 503] * 4)
    assert lists(ap.tokens(urls)) == DOCUMENTS


@pytest.mark.parametrize(
    ("options", "most"), [({}, 150_000), ({"length": 50}, 100_000), (KINDS["boundaries"], 200_000)]
)
def test_a_few_items_fetch_little_of_a_large_pair(server, options, most):
    pair = megatron(documents(100_000))
    urls = [server.put(*each) for each in pair.items()]
    pipe = ap.tokens(urls, storage=ap.Storage(hedge=False), **options)
    assert len(list(pipe.shuffle().take(2))) == 2
    assert server.sent < most < len(pair["a.idx"]) / 10


@pytest.mark.parametrize("options", [{}, {"length": 16}])
def test_blocks_take_few_requests_and_a_rank_fetches_its_own(server, options):
    pair = megatron(documents(20_000, longest=40))
    urls = [server.put(*each) for each in pair.items()]
    pipe = ap.tokens(urls, storage=ap.Storage(hedge=False), **options).shuffle(block="auto")
    count = len(list(pipe.loader(rank=1, world_size=4)))
    assert len(server.requests) < count / 50
    assert server.sent < sum(map(len, pair.values())) / 2


def test_an_index_of_gigabytes_is_not_loaded(tmp_path):
    """It is a sparse file, of 500 million sequences that are empty but for the last."""
    count = 500_000_000
    with open(tmp_path / "a.idx", "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, 0))
        file.seek(4 * count - 4, os.SEEK_CUR)
        file.write(raw([3], "<i4"))
        file.truncate(file.tell() + 8 * count)
    put(tmp_path, {"a.bin": raw([1, 2, 3])})
    tracemalloc.start()
    try:
        assert len(ap.tokens(tmp_path).loader()) == count
        assert ap.tokens(tmp_path)[-1].tolist() == [1, 2, 3]
        assert len(list(ap.tokens(tmp_path).shuffle().take(50))) == 50
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20


def test_more_files_than_descriptors(tmp_path):
    put(tmp_path / "data", {f"{n:04}.bin": raw(range(50 * n, 50 * n + 50)) for n in range(1200)})
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        for length in (4, 40):
            pipe = ap.tokens("data", length=length, dtype="uint16")
            for each in (pipe, pipe.shuffle()):
                tokens = [t for b in each.batch(50).collate(to="numpy") for t in b.ravel().tolist()]
                assert sorted(tokens) == list(range(60_000))
    """
    run_script(tmp_path, source)


def test_a_closed_loader_holds_no_file(tmp_path):
    with ap.tokens(put(tmp_path, FILES), length=8).batch(2).collate().loader() as loader:
        batches = list(loader)
    assert batches
    assert [f.path for f in psutil.Process().open_files() if str(tmp_path) in f.path] == []
