"""What `read_arrow` makes of each kind of file, whole or damaged."""

import datetime
import decimal
import gzip
import os
import struct
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_files import KINDS, arrow_bytes, changing_dictionaries, message_ends
from helpers import noise, plain, run_script
from indexing import outcome, parquet_bytes, require_same

import asyncpipe as ap
from asyncpipe.errors import FormatError, UsageError

ROWS = [{"n": n, "text": f"row {n}"} for n in range(12)]


def parquet_types():
    point = pa.struct({"x": pa.float32(), "inner": pa.struct({"a": pa.int8(), "b": pa.string()})})
    columns = {
        "n": [1, 2, 3],
        "flag": [True, None, False],
        "text": ["é", None, ""],
        "large": pa.array([b"a", b"bc", None], "large_binary"),
        "hash": pa.array([b"ab", None, b"cd"], pa.binary(2)),
        "price": [decimal.Decimal("1.50"), None, decimal.Decimal("2.25")],
        "time": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), None, None],
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "tokens": [[1, 2], None, []],
        "words": [["a"], [], None],
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "texts": pa.array([["a", "b"]] * 3, pa.list_(pa.string(), 2)),
        "map": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "point": pa.array([{"x": 1, "inner": {"a": 1, "b": "b"}}, None, {"x": 2}], point),
        "none": pa.nulls(3),
    }
    return pa.concat_tables([pa.table(columns)] * 3).combine_chunks()


def arrow_types():
    long, numbers, texts = "longer than twelve bytes", pa.array([1, 2, 3]), pa.array(list("abc"))
    tags, views = pa.array([0, 1, 0], "int8"), pa.array([long, None, "b"], pa.string_view())
    columns = {
        "view": views,
        "views": pa.array([[long], None, []], pa.large_list(pa.string_view())),
        "coded": pa.DictionaryArray.from_arrays([2, 0, None], views),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"]),
        "spans": pa.array([["a"], None, ["b", "c"]], pa.list_view(pa.string())),
        "sparse": pa.UnionArray.from_sparse(tags, [numbers, texts]),
        "dense": pa.UnionArray.from_dense(tags, pa.array([0, 0, 1], "int32"), [numbers, texts]),
        "null entry": pa.array([1.5, None, 1.5]).dictionary_encode("encode"),
        "coded lists": pa.DictionaryArray.from_arrays([1, 0, 1], pa.array([[1], [2, 3]])),
        "interval": pa.array([(1, 2, 3), None, None], pa.month_day_nano_interval()),
        "last": numbers,
    }
    return pa.table(columns)


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_what_read_parquet_gives(tmp_path, kind, compression):
    table = parquet_types()
    for folder in ("year=2023/place=a", "year=2024/place=b"):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(table, tmp_path / folder / "0.parquet", row_group_size=4)
        data = arrow_bytes(table, kind, 4, compression=compression)
        (tmp_path / folder / "0.arrow").write_bytes(data)
    ours = ap.files(tmp_path / "*/*/*.arrow").read_arrow
    theirs = ap.files(tmp_path / "*/*/*.parquet").read_parquet
    parts = ["point.inner.b", "year", "n", "point.x"], ["point.x", "point"], ["point", "point.x"]
    for columns in (None, ["words", "n"], ["place"], *parts):
        rows, expected = list(ours(columns=columns)), list(theirs(columns=columns))
        assert (rows, list(rows[0])) == (expected, list(expected[0]))
        assert list(ours(columns=columns).index(tmp_path / "index")) == expected
        for shuffle in (None, 6):
            options = {"columns": columns, "batch_size": 5, "shuffle": shuffle, "nulls": "mask"}
            found, wanted = (list(read(**options).loader(seed=1)) for read in (ours, theirs))
            assert repr(found) == repr(wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_types_that_parquet_lacks(file_of, tmp_path, kind):
    table = arrow_types()
    read = file_of(arrow_bytes(table, kind, compression="lz4")).read_arrow
    assert list(read()) == list(read().index(tmp_path / "index")) == table.to_pylist()
    for name in table.schema.names:
        assert list(read(columns=[name])) == table.select([name]).to_pylist()
    (batch,) = read(batch_size=3)
    assert np.array_equal(batch.pop("null entry"), [1.5, np.nan, 1.5], equal_nan=True)
    assert [row.tolist() for row in batch.pop("coded lists")] == [[2, 3], [1], [2, 3]]
    assert {k: v.tolist() for k, v in batch.items()} == table.select(list(batch)).to_pydict()


def test_a_column_after_any_other_is_fetched_alone(file_of):
    padding = pa.array([noise(100_000)] * 3)
    for table in (arrow_types(), parquet_types().slice(0, 3)):
        table = table.append_column("padding", padding).append_column("end", [[7, 8, 9]])
        read = file_of(arrow_bytes(table), max_record_bytes=20_000).read_arrow
        assert list(read(columns=["end"])) == [{"end": 7}, {"end": 8}, {"end": 9}]


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_feather_from_pandas(tmp_path, compression):
    frame = pd.DataFrame({"n": range(7), "kind": pd.Categorical(list("abcabca")), "s": ["é"] * 7})
    frame.to_feather(tmp_path / "a.feather", compression=compression, chunksize=3)
    assert list(ap.files(tmp_path).read_arrow()) == frame.to_dict("records")


@pytest.mark.parametrize("kind", KINDS)
def test_old_framing_empty_batches_and_no_rows(file_of, tmp_path, kind):
    batch = pa.RecordBatch.from_pylist(ROWS)
    old = {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4}
    for options in ({}, old):
        data = arrow_bytes([batch[:0], batch[:5], batch[:0], batch[5:]], kind, **options)
        read = file_of(data).read_arrow
        assert list(read()) == list(read().index(tmp_path / "index")) == ROWS
    read = file_of(arrow_bytes(batch.schema.empty_table(), kind)).read_arrow
    assert list(read()) == list(read(batch_size=2)) == list(read(batch_size=2, shuffle=4)) == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_cannot_seek(file_of, tmp_path, kind):
    data = arrow_bytes(changing_dictionaries(5), kind, emit_dictionary_deltas=True)
    whole, packed = file_of(data, "a").read_arrow, file_of(gzip.compress(data), "a.gz").read_arrow
    os.mkfifo(pipe := tmp_path / "pipe")
    for options in ({}, {"columns": ["word"]}, {"batch_size": 4}, {"batch_size": 4, "shuffle": 8}):
        expected = plain(list(whole(**options).loader(seed=0)))
        assert plain(list(packed(**options).loader(seed=0))) == expected
        (writer := threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True)).start()
        assert plain(list(ap.files(pipe).read_arrow(**options).loader(seed=0))) == expected
        writer.join()
    with pytest.raises(FormatError, match=r"a\.gz.*compressed with gzip.*Decompress it"):
        list(packed(on_error="skip").index(tmp_path / "index"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"FEA1" + bytes(100) + b"FEA1", "Feather 1.*write_feather"),
        (parquet_bytes(ROWS, 5), r"It is Parquet\. Use read_parquet"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"n,text\n1,a\n", "not Arrow: it starts b'n,text"),
        (bytes(100), "not Arrow"),
        (arrow_bytes(ROWS) * 2, "several streams joined"),
        (arrow_bytes(ROWS)[:-8] + arrow_bytes(ROWS), "several streams joined"),
        (arrow_bytes(ROWS, "file") * 2, "footer.*does not account for"),
        (arrow_bytes(pa.table([[1], [2]], ["a", "a"])), "2 columns named 'a'"),
        (arrow_bytes([{"a": {"name": 1}}]).replace(b"name", b"\xffame"), "schema can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_cause(file_of, data, cause):
    for options in ({}, {"batch_size": 4}, {"batch_size": 4, "shuffle": 4}):
        with pytest.raises(FormatError, match=rf"Can't read .*a\.arrow\. .*{cause}"):
            list(file_of(data, "a.arrow").read_arrow(**options))


def test_a_missing_column(file_of):
    with pytest.raises(FormatError, match=r"no column 'n\.x'\. Its columns are \['n', 'text'\]"):
        list(file_of(arrow_bytes(ROWS)).read_arrow(columns=["n.x"]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 1, "shuffle": 1}])
def test_no_cut_passes_for_a_shorter_file(tmp_path, kind, options):
    data = arrow_bytes(ROWS[:4], kind, 2)
    cuts = sorted({*range(0, len(data), 8), *range(3, len(data), 29), *range(len(data))[-12:]})
    for cut in cuts:
        (tmp_path / f"{cut:04}").write_bytes(data[:cut])
    (tmp_path / "whole").write_bytes(data)
    errors = []
    pipe = ap.files(tmp_path).read_arrow(on_error=errors.append, **options)
    count = len(list(pipe.loader(max_skips=None)))
    assert [(type(e), e.origin.url) for e in errors] == [
        (FormatError, f"{tmp_path}/{cut:04}") for cut in cuts
    ]
    ends = message_ends(data)[1:] if kind == "stream" else []
    assert count == 4 + sum(2 for cut in cuts for end in ends if end <= cut)


def test_a_stream_without_its_end_marker(file_of, tmp_path):
    data = arrow_bytes(ROWS, batch_rows=4)
    end = message_ends(data)[2]
    for damaged, cause in ((data[:end], "not closed"), (data[:end] + bytes(5000), "damaged")):
        rows, errors = require_same(file_of(damaged).read_arrow, tmp_path / "index")
        assert (rows, [cause in str(error) for error in errors]) == (ROWS[:8], [True])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"row 4row 5", b"row 4\xffow 5"),
        (struct.pack("<5i", 0, 5, 10, 15, 20) + b"row 4", struct.pack("<2i", 0, 1 << 30)),
    ],
)
def test_bad_buffers_lose_only_their_batch(file_of, tmp_path, kind, old, new):
    batches = [pa.RecordBatch.from_pylist(ROWS[at : at + 4]) for at in (0, 4, 8)]
    data = arrow_bytes(batches, kind)
    at = data.index(old[:20], data.index(b"row 3"))
    read = file_of(data[:at] + new + data[at + len(new) :], "a.arrow").read_arrow
    rows, (error,) = require_same(read, tmp_path / "index")
    assert rows == ROWS[:4] + ROWS[8:]
    assert type(error) is FormatError
    assert f"{tmp_path}/a.arrow. Record batch 1, at byte" in str(error)
    assert [int(n) for b in read(batch_size=3, on_error=id) for n in b["n"]] == [
        r["n"] for r in rows
    ]
    assert len(list(read(columns=["n"]))) == 12


def test_an_index_beyond_a_dictionary_that_was_checked_earlier(file_of):
    column = pa.DictionaryArray.from_arrays([0, 1, 0, 99], ["a", "b"], safe=False)
    rows, error, _ = outcome(
        file_of(arrow_bytes(pa.table({"a": column}), batch_rows=2)).read_arrow()
    )
    assert (rows, error[0]) == ([{"a": "a"}, {"a": "b"}], FormatError)


def test_an_index_into_a_later_addition_is_damage_in_any_order(file_of, tmp_path):
    def batch(index, words):
        coded = pa.DictionaryArray.from_arrays(pa.array([index], "int64"), words, safe=False)
        return pa.record_batch({"a": pa.StructArray.from_arrays([coded], ["word"])})

    words = [str(n) for n in range(12)]
    batches = [batch(4 if n == 3 else n, words[: n + 1]) for n in range(12)]
    read = file_of(arrow_bytes(batches, emit_dictionary_deltas=True)).read_arrow
    with read(batch_size=12, shuffle=12, interleave=1, on_error=id).loader(seed=0) as loader:
        for _ in range(4):
            (found,) = loader
            assert sorted(found["a"]["word"], key=int) == words[:3] + words[4:]
    with pytest.raises(FormatError, match="Record batch 3"):
        list(read().index(tmp_path / "index").sample([11, 10, 9, 8, 7, 6, 5, 4, 3]))


def test_a_value_that_python_cannot_hold(file_of, tmp_path):
    table = pa.table({"day": pa.array([0, 1, 1 << 30, 3, 4, 5], pa.date32())})
    rows, errors = require_same(
        file_of(arrow_bytes(table, batch_rows=4)).read_arrow, tmp_path / "i"
    )
    assert ([row["day"].day for row in rows], len(errors)) == ([1, 2, 5, 6], 1)


def test_a_footer_that_has_lost_a_batch(file_of):
    data = arrow_bytes(ROWS, "file", 4)
    count = struct.pack("<Iq", 3, 8 + message_ends(data[8:])[0])
    assert data.count(count) == 1
    with pytest.raises(FormatError, match=r"footer.*does not account for"):
        list(file_of(data.replace(count, b"\2" + count[1:])).read_arrow())


def test_random_damage_is_a_format_error_and_never_a_crash(tmp_path):
    tables = arrow_types(), parquet_types(), changing_dictionaries(4)
    random, count = np.random.default_rng(0), int(os.environ.get("DAMAGED_FILES", "300"))
    (tmp_path / "data").mkdir()
    for number in range(count):
        options = {"compression": [None, None, "lz4", "zstd"][number // 6 % 4]}
        data = arrow_bytes(
            tables[number % 3], KINDS[number % 2], emit_dictionary_deltas=True, **options
        )
        data = np.frombuffer(data, np.uint8).copy()
        data[random.integers(len(data), size=2)] = random.choice([0, 1, 8, 64, 127, 128, 255], 2)
        data.tofile(tmp_path / "data" / f"{number:05}")
    source = f"""
        import glob
        from asyncpipe.errors import FormatError, UsageError
        paths, refused = sorted(glob.glob("{tmp_path}/data/*")), 0
        for number, path in enumerate(paths):
            columns = [["views", "last"], ["point.x", "words"], ["word"]][number % 3]
            for options in ({{}}, dict(columns=columns), dict(batch_size=4, nulls=0)):
                try:
                    list(ap.files(path).read_arrow(**options).loader(host="here"))
                except FormatError as error:
                    refused += path in str(error)
                except UsageError as error:
                    assert "once decoded" in str(error), error
        print(refused > len(paths))
    """
    assert run_script(tmp_path, source) == "True\n"


def test_a_small_file_that_inflates_to_gigabytes(file_of):
    size = 1_234_568
    data = arrow_bytes(
        pa.table({"zero": np.zeros(size, "u1"), "n": np.ones(size, "?")}), compression="zstd"
    )
    head, _, rest = data.rpartition(struct.pack("<q", size))
    read = file_of(head + struct.pack("<q", 1 << 40) + rest).read_arrow
    for options in ({}, {"batch_size": 8}):
        with pytest.raises(FormatError, match="once inflated, is over the limit of 1,073,741,824"):
            list(read(**options))
    assert sum(len(batch["n"]) for batch in read(columns=["n"], batch_size=size)) == size
    with pytest.raises(UsageError, match=r"Record batch 0 may take .* memory="):
        list(file_of(head + struct.pack("<q", 1 << 29) + rest).read_arrow().loader(memory=1 << 20))


def test_a_small_row_that_decodes_to_gigabytes(file_of):
    entries = pa.DictionaryArray.from_arrays(np.zeros(20_000, "i1"), ["x" * 100_000])
    nulls = pa.Array.from_buffers(pa.null(), (1 << 31) - 1, [None])
    for values in (entries, nulls):
        table = pa.table({"a": pa.LargeListArray.from_arrays([0, len(values)], values)})
        with pytest.raises(FormatError, match="A row in record batch 0 is over the limit"):
            list(file_of(arrow_bytes(table)).read_arrow())
    endless = arrow_bytes(pa.table({"a": nulls}))
    endless = endless.replace(struct.pack("<q", len(nulls)), struct.pack("<q", 1 << 60))
    with pytest.raises(FormatError, match="once inflated, is over the limit"):
        list(file_of(endless).read_arrow())


def test_rows_that_share_a_long_value_are_made_a_few_at_a_time(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(5000, "i1"), ["x" * (4 << 20)])
    (tmp_path / "a.arrow").write_bytes(arrow_bytes(pa.table({"a": column})))
    source = f"""
        import tracemalloc, pyarrow
        tracemalloc.start()
        rows = ap.files("{tmp_path}/a.arrow").read_arrow().map(len).take(5).loader(host="here")
        print(list(rows), tracemalloc.get_traced_memory()[1] < 200 << 20)
    """
    assert run_script(tmp_path, source) == "[1, 1, 1, 1, 1] True\n"


@pytest.mark.parametrize("kind", KINDS)
def test_one_huge_record_batch(file_of, tmp_path, kind):
    count = 700_000
    data = arrow_bytes(pa.table({"n": np.arange(count), "odd": np.arange(count) % 2 == 1}), kind)
    batches = list(file_of(data).read_arrow(batch_size=50_000))
    assert np.array_equal(np.concatenate([batch["n"] for batch in batches]), np.arange(count))
    assert all(batch["n"].flags.writeable for batch in batches)
    read = file_of(data, max_record_bytes=1 << 20).read_arrow
    for pipe in (read(), read(batch_size=8), read().index(tmp_path / "index")):
        with pytest.raises(FormatError, match=r"limit of 1,048,576.*smaller record batches"):
            list(pipe)
    assert sum(batch["odd"].sum() for batch in read(columns=["odd"], batch_size=count)) == count / 2


def test_a_decimal_with_a_damaged_scale(file_of):
    column = pa.Array.from_buffers(pa.decimal128(5, 1 << 30), 1, [None, pa.py_buffer(bytes(16))])
    for options in ({}, {"batch_size": 1}):
        with pytest.raises(FormatError, match="Record batch 0"):
            list(file_of(arrow_bytes(pa.table({"a": column}))).read_arrow(**options))
