"""`loader.origins`. A sample's value says where it is, so an item shows its own origins."""

import asyncio
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_files import arrow_bytes
from helpers import ROOT, tar_bytes, through_json
from released_data import marked, pipelines, put_files

import asyncpipe as ap

NUMBERS = ap.source(range(20))
DOCUMENTS = [{"input_ids": [n] * (1 + n * 5 % 7)} for n in range(30)]
PACKED = ap.source(DOCUMENTS).pack(8, pad=-1)
WORKER = {"executor": "process", "concurrency": 1}
HOSTS = ["here", "process"]


def seen(pipe, **options):
    with pipe.loader(**options) as loader:
        pairs = [(item, loader.origins) for item in loader]
    assert pairs
    return pairs


def indexes(origins):
    return [origin.index for origin in origins]


def places(origins):
    return [(origin.input, origin.index) for origin in origins]


def documents_in(tokens):
    return [int(n) for n in dict.fromkeys(np.asarray(tokens).tolist()) if n >= 0]


def check_packed_batches(pairs):
    for batch, origins in pairs:
        rows = [documents_in(tokens) for tokens in batch["input_ids"]]
        assert [indexes(row) for row in origins.rows] == rows
        assert indexes(origins) == [n for row in rows for n in row]


def same(item):
    return item


def test_a_sample_has_one_origin():
    for n, origins in seen(NUMBERS.shuffle().repeat(2)):
        assert origins == (ap.Origin(0, n),)
        assert origins.rows == (origins,)


def test_it_is_of_the_item_last_received_whatever_has_happened_since():
    loader = NUMBERS.map(lambda n: n // (n != 9)).batch(4).loader()
    assert loader.origins == loader.origins.rows == ()
    items = iter(loader)
    next(items)
    state = loader.state_dict()
    next(items)
    with pytest.raises(ap.StageError):
        next(items)
    loader.load_state_dict(state)
    loader.set_epoch(3)
    loader.close()
    assert indexes(loader.origins) == [4, 5, 6, 7]

    resumed = NUMBERS.map(same).batch(4).loader()
    resumed.load_state_dict(state)
    assert resumed.origins == ()
    assert len(list(resumed)) == 4
    assert indexes(resumed.origins) == [16, 17, 18, 19]


def test_origins_can_be_sent_to_another_rank():
    origins = seen(PACKED.batch(2))[0][1]
    copy = pickle.loads(pickle.dumps(origins))
    assert (type(copy), copy, copy.rows) == (ap.Origins, origins, origins.rows)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    "pipe",
    [
        NUMBERS.shuffle().batch(3),
        NUMBERS.filter(bool).shuffle(5).bucket(lambda n: n % 4, size=3, buffer=9),
        NUMBERS.map(same, **WORKER).batch(3).collate(to="numpy"),
        NUMBERS.batch(4).map(same).unbatch().batch(3),
        ap.source(lambda: iter(range(20))).batch(3),
        ap.source(np.arange(20)).shuffle().repeat(2).batch(3).collate(to="numpy"),
        ap.source(np.arange(20)).shuffle().batch(3).collate(to="numpy"),
        ap.source(np.arange(20)).sample([3, 3, 7, 1]).batch(3).collate(to="numpy"),
    ],
)
def test_a_batch_has_those_of_its_rows(pipe, host):
    for batch, origins in seen(pipe, host=host):
        assert indexes(origins) == list(batch)
        assert origins.rows == tuple((origin,) for origin in origins)


def test_batches_of_batches_are_flat_and_have_rows_of_rows():
    for batches, origins in seen(NUMBERS.shuffle().batch(3).batch(2)):
        assert [indexes(row) for row in origins.rows] == batches
        assert indexes(origins) == [n for batch in batches for n in batch]
        assert indexes(origins.rows[0].rows[-1]) == batches[0][-1:]


@pytest.mark.parametrize("host", HOSTS)
def test_a_packed_row_has_each_of_its_sequences(host):
    for row, origins in seen(PACKED, host=host):
        assert indexes(origins) == documents_in(row["input_ids"])
        assert len(origins.rows) == row["segment_ids"].max()


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    "rows",
    [
        PACKED,
        PACKED.shuffle(4).map(same, **WORKER),
        PACKED.materialize().shuffle().repeat(2),
        PACKED.flat_map(lambda row: [row, row]),
        PACKED.batch(3).collate(to="numpy").unbatch(),
        ap.source(DOCUMENTS).shuffle().pack(6, pad=-1, overflow="skip"),
        ap.source(DOCUMENTS).map(same).batch(4).unbatch().pack(6),
    ],
)
def test_packed_rows_keep_their_sequences(rows, host):
    check_packed_batches(seen(rows.batch(3).collate(to="numpy"), host=host))


def test_a_cache_keeps_the_sequences(tmp_path):
    pipe = PACKED.cache(tmp_path).repeat(2).shuffle(3).batch(3).collate(to="numpy")
    check_packed_batches(seen(pipe))
    check_packed_batches(seen(pipe))


def test_epochs_with_a_head_start():
    with PACKED.shuffle(4).batch(2).collate(to="numpy").loader(head_start=True) as loader:
        for _ in range(3):
            check_packed_batches((batch, loader.origins) for batch in loader)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_ranks_and_a_resume_on_another_world_size(on_error):
    documents = ap.source(DOCUMENTS).shuffle().map(same, on_error=on_error)
    pipe, states = documents.pack(8, pad=-1).batch(2).collate(to="numpy"), []
    for rank in range(2):
        with pipe.loader(rank=rank, world_size=2) as loader:
            items = iter(loader)
            check_packed_batches([(next(items), loader.origins)])
            states.append(through_json(loader.state_dict()))
    for rank in range(3):
        with pipe.loader(rank=rank, world_size=3) as loader:
            loader.load_state_dict(states)
            check_packed_batches((batch, loader.origins) for batch in loader)


@pytest.mark.parametrize("name", ["packed", "several", "decoded", "padded"])
def test_a_released_cache_says_what_it_lacks(tmp_path, name):
    kept = shutil.copytree(ROOT / "tests/fixtures/kept-0.1.0/versioned", tmp_path / "kept")
    pipe = marked(pipelines()[name], "now").cache(kept, version=1)
    for each in (pipe, pipe.batch(2), *[pipe.cache(tmp_path / "later")] * 2):
        with each.loader() as loader:
            assert "released" in str(list(loader))
            with pytest.raises(ap.Error, match=r"0\.1\.0 wrote the cache .*\.items.*Delete"):
                _ = loader.origins


def test_a_released_cache_of_plain_records_has_their_origins(tmp_path):
    put_files()
    kept = shutil.copytree(ROOT / "tests/fixtures/kept-0.1.0/versioned", tmp_path / "kept")
    pairs = seen(marked(pipelines()["files"], "now").cache(kept, version=1))
    assert {item: (o.url[-7:], o.record) for item, (o,) in pairs} == {
        ("released", 1): ("a.jsonl", 0),
        ("released", 2): ("a.jsonl", 1),
        ("released", 3): ("b.jsonl", 0),
    }


@pytest.mark.parametrize("combine", [ap.concat, lambda *parts: ap.mix(parts, [1, 1])])
def test_input_tells_the_sources_apart(combine):
    pipe = combine(*(ap.source([(k, n) for n in range(9)]).shuffle() for k in range(2)))
    for batch, origins in seen(pipe.take(12).batch(4)):
        assert places(origins) == batch


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("make", [np.arange, range])
@pytest.mark.parametrize("shift", [0, 2])
def test_a_zip_has_a_sample_of_each_input(make, shift, host):
    second = ap.source(make(10 + shift)).skip(shift)
    pipe = ap.zip(ap.source(make(10)), second).shuffle().batch(4).collate(to="numpy")
    for (xs, ys), origins in seen(pipe, host=host):
        expected = [[(0, x), (1, y)] for x, y in zip(xs, ys, strict=True)]
        assert [places(row) for row in origins.rows] == expected


@pytest.mark.parametrize("host", HOSTS)
def test_a_zip_of_batches_has_a_row_for_each_input(host):
    for pair, origins in seen(ap.zip(NUMBERS.batch(2), ap.source(range(30)).batch(3)), host=host):
        assert [places(row) for row in origins.rows] == [[(k, n) for n in pair[k]] for k in (0, 1)]


def test_a_zip_of_one_pipeline_with_itself():
    rows = PACKED.map(same)
    for pair, origins in seen(ap.zip(rows, rows)):
        expected = [[(k, n) for n in documents_in(pair[k]["input_ids"])] for k in (0, 1)]
        assert [places(row) for row in origins.rows] == expected


def test_what_flat_map_makes_has_its_inputs_origin():
    for (n, k), origins in seen(NUMBERS.flat_map(lambda n: [(n, 0), (n, 1)]).shuffle(5)):
        assert origins == (ap.Origin(0, n, k),)


@pytest.mark.parametrize("host", HOSTS)
def test_what_is_made_of_a_batch_has_all_of_its_origins(host):
    batches = NUMBERS.shuffle().batch(4)
    for pipe in (batches.flat_map(lambda b: [b, b]), batches.map(lambda b: [b] * 3).unbatch()):
        for batch, origins in seen(pipe, host=host):
            assert indexes(origins) == batch


def test_a_nested_pipeline_without_files():
    pipe = NUMBERS.take(3).flat_map(lambda n: ap.source([(n, k) for k in range(4)]).shuffle())
    for (n, k), origins in seen(pipe):
        assert origins == (ap.Origin(0, n, k),)


def test_pipe_does_not_say():
    async def evens(items):
        async for n in items:
            if not n % 2:
                yield n

    with NUMBERS.pipe(evens).batch(2).loader() as loader:
        assert next(iter(loader)) == [0, 2]
        with pytest.raises(ap.Error, match=r"'pipe\(evens\)' does not say.*apply\(\)"):
            _ = loader.origins


class Pairs(ap.extend.Operator):
    async def run(self, ctx, cursor):
        held = []
        async for value, after, origin in ctx.input(cursor):
            held.append((value, origin))
            if len(held) == 2:
                values, origins = zip(*held, strict=True)
                yield list(values), after, origins
                held = []


class Delayed(ap.extend.Operator):
    """Keeps an item and its origin in its cursor."""

    async def run(self, ctx, cursor):
        start, held = cursor or (None, None)
        async for value, after, origin in ctx.input(start):
            if held:
                yield held[0], (after, (value, origin)), held[1]
            held = value, origin


def test_an_operator_gives_the_origins_that_it_yields():
    for pair, origins in seen(NUMBERS.shuffle().apply(Pairs())):
        assert [indexes(row) for row in origins.rows] == [[n] for n in pair]


def test_a_rows_origin_in_an_operators_cursor_is_not_known_after_a_resume():
    pipe = PACKED.map(lambda row: documents_in(row["input_ids"])).apply(Delayed())
    loader, resumed = pipe.loader(), pipe.loader()
    assert next(iter(loader)) == indexes(loader.origins)
    resumed.load_state_dict(through_json(loader.state_dict()))
    items = iter(resumed)
    next(items)
    with pytest.raises(ap.Error, match="kept its origin in a cursor"):
        _ = resumed.origins
    assert next(items) == indexes(resumed.origins)


def test_a_queues_items_are_numbered_as_they_are_taken():
    async def main():
        queue = asyncio.Queue()
        for document in DOCUMENTS:
            queue.put_nowait(document)
        rows = ap.source(queue).take(30).pack(8, pad=-1).shuffle(3).map(same, **WORKER)
        async with rows.filter(bool).batch(2).collate(to="numpy").loader() as loader:
            check_packed_batches([(batch, loader.origins) async for batch in loader])
            await asyncio.wait_for(queue.join(), 20)

    asyncio.run(main())


def write_files(folder, kind):
    """Three files of 12 records, whose values are their names. Those of text have flaws."""
    for number in range(3):
        path, names = folder / f"{number}.{kind}", [f"{number}-{n}" for n in range(12)]
        if kind == "jsonl":
            lines = [json.dumps(name) for name in names]
            path.write_text("\n".join([*lines[:3], "", *lines[3:5], "{bad", *lines[5:]]))
        elif kind in ("txt", "csv"):
            path.write_text("\n".join(["name", *names[:3], "", *names[3:]]))
        elif kind == "tar":
            members = [(f"{name}.{field}", b"1") for name in names for field in ("a", "b")]
            path.write_bytes(tar_bytes([("README", b""), *members]))
        elif kind == "arrow":
            path.write_bytes(arrow_bytes(pa.table({"name": names}), batch_rows=5))
        else:
            pq.write_table(pa.table({"name": names}), path, row_group_size=5)
    return ap.files(f"{folder}/*.{kind}")


READERS = [
    ("jsonl", lambda files: files.read_jsonl(on_error="skip")),
    ("txt", lambda files: files.read_lines()),
    ("csv", lambda files: files.read_csv(delimiter=",")),
    ("tar", lambda files: files.read_tar()),
    ("tar", lambda files: files.read_archive()),
    ("parquet", lambda files: files.read_parquet()),
    ("arrow", lambda files: files.read_arrow()),
]


def check_records(pairs, read):
    """As docs/diagnosing.md does it: by reading the one file again, in order."""
    files = {}
    for batch, origins in pairs:
        for url in {origin.url for origin in origins} - files.keys():
            files[url] = {o.record: record for record, (o,) in seen(read(ap.files(url)))}
        assert [files[origin.url][origin.record] for origin in origins] == batch


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("kind", "read"), READERS)
def test_url_and_record_lead_back_to_the_record(tmp_path, kind, read, indexed):
    files = write_files(tmp_path, kind)
    records = read(files).index(tmp_path / "index").shuffle() if indexed else read(files.shuffle())
    pipe = records.repeat(2).shuffle(7).batch(5)
    for rank, world_size in ((0, 1), (1, 2), (3, 5)):  # With more ranks than files, they share one.
        with pipe.loader(rank=rank, world_size=world_size) as loader:
            next(iter(loader))
            loader.load_state_dict(loader.state_dict())
            pairs = [(batch, loader.origins) for batch in loader]
        assert pairs
        check_records(pairs, read)
        assert all(o.url == f"{tmp_path}/{o.index}.{kind}" for _, each in pairs for o in each)


def test_what_record_counts(tmp_path):
    def numbers(kind):
        write_files(tmp_path, kind)
        read = next(read for each, read in READERS if each == kind)
        return [o.record for _, (o,) in seen(read(ap.files(tmp_path / f"0.{kind}")))]

    assert numbers("jsonl") == [*range(5), *range(6, 13)]  # The bad line, but not the blank one.
    assert numbers("txt") == list(range(14))
    assert numbers("csv") == numbers("tar") == numbers("parquet") == list(range(12))


@pytest.mark.parametrize("how", ["manifest", "indexed manifest", "nested", "nested batches"])
def test_files_that_another_stage_names(tmp_path, how):
    write_files(tmp_path, "jsonl")
    (tmp_path / "list").write_text("\n".join(f"{tmp_path}/{n}.jsonl" for n in range(3)))
    paths, read = ap.files(tmp_path / "list").read_lines(), READERS[0][1]
    records = {
        "manifest": lambda: read(paths),
        "indexed manifest": lambda: read(paths).index(tmp_path / "index").shuffle(),
        "nested": lambda: paths.flat_map(lambda path: read(ap.files(path)).shuffle(4)),
        "nested batches": lambda: paths.flat_map(lambda p: read(ap.files(p)).batch(5)).unbatch(),
    }[how]()
    check_records(seen(records.batch(5)), read)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("shuffle", [None, 14])
def test_a_batch_of_columns_has_each_row(tmp_path, shuffle, host):
    batches = write_files(tmp_path, "parquet").read_parquet(batch_size=4, shuffle=shuffle)
    rebatched = batches.unbatch().shuffle(5).batch(3).collate(to="numpy")
    shared = {"rank": 1, "world_size": 4}
    for pipe, place in ((batches, {}), (batches, shared), (rebatched, {})):
        for batch, origins in seen(pipe, host=host, **place):
            assert [f"{o.index}-{o.record}" for (o,) in origins.rows] == list(batch["name"])
            assert all(o.url == f"{tmp_path}/{o.index}.parquet" for o in origins)


@pytest.mark.parametrize("shape", [{"length": 5}, {"length": 5, "stride": 2}, {"eos": 99}])
def test_index_leads_back_to_the_tokens(tmp_path, shape):
    for number in range(2):
        tokens = np.arange(100 * number + 100, 100 * number + 140, dtype="uint16")
        tokens[4::5] = 99
        np.save(tmp_path / f"{number}.npy", tokens)
    corpus = ap.tokens(f"{tmp_path}/*.npy", **shape)
    for batch, origins in seen(corpus.shuffle().batch(3).collate(to="numpy")):
        again = corpus.sample(indexes(origins))
        assert [each.tolist() for each in again] == batch.tolist()


@pytest.mark.parametrize("host", HOSTS)
def test_a_pipeline_as_a_source_keeps_its_origins(host):
    for source in (NUMBERS.shuffle(), lambda: NUMBERS.shuffle()):
        pairs = seen(ap.concat(ap.source([0]), ap.source(source)), host=host)[1:]
        assert [places(origins) for _, origins in pairs] == [[(1, n)] for n, _ in pairs]
    check_packed_batches(seen(ap.source(PACKED).batch(2).collate(to="numpy"), host=host))
    check_packed_batches(seen(ap.source(PACKED.batch(2).collate(to="numpy")), host=host))
    for n, origins in seen(ap.source(NUMBERS.shuffle().batch(3)).unbatch(), host=host):
        assert indexes(origins) == [n]


def test_a_pipeline_of_files_as_a_source_keeps_its_records(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("".join(f"{n}\n" for n in range(9)))
    files = ap.files(path)
    for pipe in (ap.source(files.read_jsonl().shuffle(9)), ap.source(files).read_jsonl()):
        for n, (origin,) in seen(pipe):
            assert (origin.url.endswith("a.jsonl"), origin.record) == (True, n)


def test_a_loader_or_several_sources_as_a_source_have_unknown_origins():
    with NUMBERS.loader() as loader:
        for inner, message in [(loader, "a loader"), (ap.concat(NUMBERS, NUMBERS), "several")]:
            with pytest.raises(ap.Error, match=f"{message}.*add the stages to that pipeline"):
                seen(ap.source(inner))
