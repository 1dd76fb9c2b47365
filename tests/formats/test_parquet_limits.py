"""Small Parquet files that decode to much, and files that are not Parquet at all."""

import io
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import check_strictly, run_script

import asyncpipe as ap

MB = 1 << 20
PREFIXES = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
VERSIONS = pytest.mark.parametrize("version", ["1.0", "2.0"])


def parquet_bytes(column, **options):
    usual = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 1 << 30}
    pq.write_table(pa.table({"a": column}), buffer := io.BytesIO(), **usual | options)
    return buffer.getvalue()


def repeated(short, long, size=MB):
    return pa.DictionaryArray.from_arrays([0] * short + [1] * long, ["x", "a" * size])


def lists(values, *lengths):
    ends = [sum(lengths[:n]) for n in range(len(lengths) + 1)]
    return pa.ListArray.from_arrays(ends, values)


def count_and_peak(pipe):
    """The rows, and the most megabytes that Arrow and Python held at any of them."""
    before, count, most = pa.total_allocated_bytes(), 0, 0
    tracemalloc.start()
    try:
        for _ in pipe.loader(memory=1):
            count, most = count + 1, max(most, pa.total_allocated_bytes() - before)
        return count, (most + tracemalloc.get_traced_memory()[1]) // MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: repeated(340, 256, MB // 2), {}),
        pytest.param(lambda: repeated(340, 256), {"store_schema": True}, marks=pytest.mark.slow),
        pytest.param(lambda: repeated(340, 256).cast("string"), PREFIXES, marks=pytest.mark.slow),
        pytest.param(
            lambda: lists(repeated(340, 256 * 8, MB // 8), *[1] * 340, *[8] * 256),
            {},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_large_rows_after_small_ones_are_decoded_a_few_at_a_time(file_of, column, options):
    count, peak = count_and_peak(file_of(parquet_bytes(column(), **options)).read_parquet())
    assert count == 596
    assert peak < 120


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: lists(repeated(1, 3000), 1, 3000), {}),
        (lambda: lists(repeated(1, 3000), 1, 3000), {"data_page_version": "2.0"}),
        (lambda: lists(lists(repeated(1, 3000), *[1] * 3001), 1, 3000), {"compression": "lz4"}),
    ],
)
def test_what_inflates_past_the_limit_is_refused_before_it_is_decoded(file_of, column, options):
    data = parquet_bytes(column(), write_statistics=False, **options)
    errors = []
    assert count_and_peak(file_of(data).read_parquet(on_error=errors.append))[1] < 20
    (error,) = errors
    assert "over the limit of 1,073,741,824 bytes" in str(error)
    assert "max_record_bytes" in str(error)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: lists(pa.nulls(500_001), 1, 500_000), {"compression": "none"}),
        (lambda: lists(repeated(1, 20).cast("string"), 1, 20), PREFIXES),
        (lambda: pa.array([bytes(MB)] * 20), {"use_dictionary": False}),
        (lambda: repeated(1, 1, 20 * MB), {"store_schema": True}),
        (lambda: pa.nulls(1, pa.list_(pa.bool_(), 3_000_000)), {"store_schema": True}),
    ],
)
def test_open_files_share_the_memory_and_nothing_is_skipped_for_want_of_it(
    file_of, column, options
):
    data = parquet_bytes(column(), write_statistics=False, **options)
    pipe = file_of(data).read_parquet(interleave=8, on_error="skip")
    with pytest.raises(ap.StageError, match=r"room for (4,194,304|16,777,216)\. .*memory="):
        list(pipe.loader(memory=100 * MB))


def test_more_memory_fewer_open_files_or_a_higher_limit_let_it_through(file_of):
    data, rows = parquet_bytes(repeated(0, 1, 6 * MB)), [{"a": "a" * 6 * MB}]
    raised = file_of(data, max_record_bytes=30 * MB)
    assert list(raised.read_parquet(interleave=8).loader(memory=1)) == rows
    assert list(file_of(data).read_parquet(interleave=8).loader(memory=1000 * MB)) == rows
    assert list(file_of(data).read_parquet(interleave=1).loader(memory=1)) == rows


@pytest.mark.slow
def test_masks_that_pyarrow_puts_in_one_page_are_read_where_memory_allows(file_of):
    masks = pa.array([n.to_bytes(MB) for n in range(260)])
    pipe = file_of(parquet_bytes(masks)).read_parquet().map(lambda row: row["a"][-2:])
    assert list(pipe.take(3).loader(memory=8000 * MB)) == [n.to_bytes(2) for n in range(3)]


def test_a_refusal_takes_the_same_rows_after_any_resume(file_of):
    column = lists(repeated(3, 3000), 1, 1, 1, 3000)
    data = parquet_bytes(column, data_page_size=1, write_batch_size=1)
    pipe = file_of(data).read_parquet(on_error="skip")
    assert check_strictly(lambda on: pipe, executors=["inline"]) == [{"a": ["x"]}] * 3


@VERSIONS
@pytest.mark.parametrize("options", [{}, PREFIXES])
def test_one_long_value_among_many_short_ones_is_no_reason_to_refuse(file_of, version, options):
    dice = random.Random(0)
    rows = [[dice.choice(["a", "bc", "", None]) for _ in range(size)] for size in (2000, 0, 3, 900)]
    rows[2][1] = "a" * MB
    data = parquet_bytes(pa.array(rows), data_page_version=version, **options)
    assert [row["a"] for row in file_of(data).read_parquet()] == rows


@VERSIONS
def test_many_long_lists_in_one_page_are_not_taken_for_one(file_of, version):
    data = parquet_bytes(lists(pa.nulls(7_000_000), *[7000] * 1000), data_page_version=version)
    assert list(file_of(data).read_parquet().take(2)) == [{"a": [None] * 7000}] * 2


@pytest.mark.parametrize(
    "names", [lambda: [f"{n:050}" for n in range(15_000)], lambda: ["x"] * 2000 + ["a" * 2 * MB]]
)
def test_a_large_dictionary_of_categories_is_copied_only_a_few_times(file_of, names):
    source = file_of(parquet_bytes(pa.array(names()).dictionary_encode(), store_schema=True))
    before = pa.default_memory_pool().total_bytes_allocated()
    assert [row["a"] for row in source.read_parquet()] == names()
    assert pa.default_memory_pool().total_bytes_allocated() - before < 50 * MB


def test_a_footer_cannot_claim_more_than_it_holds(file_of):
    million_structs = b"\x19\xfc\xc0\x84\x3d"
    footer = b"\x15\x02\x19\x1c\x48\x01a\x00\x16\x00\x19\x1c" + million_structs + b"\0"
    with pytest.raises(ap.FormatError, match=r"footer.*damaged.*size limit"):
        list(file_of(b"PAR1" + footer + bytes([len(footer), 0, 0, 0]) + b"PAR1").read_parquet())


@pytest.mark.slow
def test_no_damage_ends_the_process_where_pages_are_looked_into(tmp_path):
    data = parquet_bytes(lists(repeated(40, 1), 40, 1), write_statistics=False)
    for at in range(4, len(data) - 8):
        (tmp_path / f"{at}.parquet").write_bytes(
            data[:at] + bytes([data[at] ^ 11]) + data[at + 1 :]
        )
    source = """
        ends = set()
        for file in ap.files("*.parquet"):
            try:
                ends.add(len(list(ap.source([file]).read_parquet())))
            except ap.Error as error:  # A damaged length may only be too large for `memory`.
                assert isinstance(error, ap.FormatError) or "memory=" in str(error)
                ends.add("refused")
        print(sorted(map(str, ends)))
    """
    assert run_script(tmp_path, source) == "['2', 'refused']\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>" + b" " * 100_000, "an HTML page"),
        (b"ARROW1\0\0" + bytes(99), r"Arrow .*read_arrow\(\)"),
        (b"PARE" + bytes(99) + b"PARE", "is encrypted"),
        (b"PAR1\x15" + bytes(99), "cut short"),
    ],
    ids=range(5),
)
def test_an_error_says_what_the_file_is(file_of, data, cause):
    with pytest.raises(ap.FormatError, match=cause):
        list(file_of(data).read_parquet())
