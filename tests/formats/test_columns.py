"""The form in which each type of column comes, in batches."""

import datetime
import decimal
import io
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run_script

import asyncpipe as ap

DAY, NOON = datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 12)
NUMBERS = ["bool", "float16", "float32", "float64"]
NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture
def read(tmp_path):
    """The batches of one file for each dict of columns."""

    def read(*tables, batch_size=2, **options):
        for number, columns in enumerate(tables):
            pq.write_table(pa.table(columns), tmp_path / f"{number}.parquet", row_group_size=3)
        return list(ap.files(tmp_path).read_parquet(batch_size=batch_size, **options))

    return read


def as_lists(value):
    if isinstance(value, np.ndarray):
        return [as_lists(each) for each in value] if value.dtype == object else value.tolist()
    return value


def values(batches, name="a"):
    return [value for batch in batches for value in as_lists(batch[name])]


def forms(batches, name="a"):
    return {(type(b[name]), str(b[name].dtype), b[name].shape[1:]) for b in batches}


@pytest.mark.parametrize("shuffle", [None, 4])
def test_numbers_keep_their_dtypes_and_may_be_changed(read, shuffle):
    columns = {name: (np.arange(11) % 7).astype(name) for name in NUMBERS}
    batches = read(columns | {"n": np.arange(11)}, shuffle=shuffle)
    for name, column in columns.items():
        assert forms(batches, name) == {(np.ndarray, name, ())}
        assert values(batches, name) == column[values(batches, "n")].tolist()
        assert all(batch[name].flags.carray for batch in batches)


@pytest.mark.parametrize(
    ("kind", "value", "dtype", "expected"),
    [
        (pa.string(), "é", "object", "é"),
        (pa.large_string(), "é", "object", "é"),
        (pa.binary(), b"a\0", "object", b"a\0"),
        (pa.binary(2), b"a\0", "object", b"a\0"),
        (pa.dictionary(pa.int8(), pa.string()), "a", "object", "a"),
        (pa.decimal128(30, 2), decimal.Decimal("0.10"), "object", decimal.Decimal("0.10")),
        (pa.null(), None, "object", None),
        (pa.date32(), DAY, "datetime64[D]", DAY),
        (pa.timestamp("us"), NOON, "datetime64[us]", NOON),
        (pa.timestamp("ns", "Europe/Oslo"), 2**60 + 1, "datetime64[ns]", 2**60 + 1),
        (pa.duration("s"), 5, "timedelta64[s]", datetime.timedelta(seconds=5)),
        (pa.time32("ms"), NOON.time(), "timedelta64[ms]", datetime.timedelta(hours=12)),
        (pa.list_(pa.int64()), [2**60 + 1, 2], "object", [2**60 + 1, 2]),
        (pa.list_(pa.string()), ["a", None], "object", ["a", None]),
        (pa.list_(pa.list_(pa.int8())), [[1, None], []], "object", [[1, None], []]),
        (pa.list_(pa.struct({"x": pa.int8()})), [{"x": None}], "object", [{"x": None}]),
        (pa.map_(pa.string(), pa.int8()), [("k", 1)], "object", [("k", 1)]),
    ],
    ids=str,
)
def test_a_form_stays_as_nulls_come_and_go(read, kind, value, dtype, expected):
    present = [1, 1, 1, 0, 0, 0, 0, 1, 1]
    batches = read({"a": pa.array([value if each else None for each in present], kind)})
    assert forms(batches) == {(np.ndarray, dtype, ())}
    assert values(batches) == [expected if each else None for each in present]


def test_fixed_lists_add_axes_and_ragged_ones_are_arrays(read):
    cube = np.arange(42, dtype=np.float32).reshape(7, 3, 2)
    pairs = pa.list_(pa.float32(), 2)
    columns = {
        "a": pa.array(cube.tolist(), pa.list_(pairs, 3)),
        "boxes": pa.array([row[: n % 3].tolist() for n, row in enumerate(cube)], pa.list_(pairs)),
        "words": pa.array([["a", str(n)] for n in range(7)], pa.list_(pa.string(), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(cube),
        "n": np.arange(7),
    }
    batches = read(columns, shuffle=5)
    order = values(batches, "n")
    assert forms(batches) == {(np.ndarray, "float32", (3, 2))}
    assert values(batches) == cube[order].tolist()
    assert values(batches, "tensor") == cube[order].reshape(7, 6).tolist()
    assert values(batches, "words") == [["a", str(n)] for n in order]
    for n, boxes in zip(order, (row for batch in batches for row in batch["boxes"]), strict=True):
        np.testing.assert_array_equal(boxes, cube[n, : n % 3], strict=True)


def test_a_struct_is_a_dict_of_columns(read):
    table = {"s": [{"x": 1.5, "in": {"t": "a"}}, None, {"x": None, "in": None}], "n": [1, 2, 3]}
    (batch,) = read(table, batch_size=3)
    np.testing.assert_array_equal(batch["s"]["x"], [1.5, np.nan, np.nan])
    assert batch["s"]["in"]["t"].tolist() == ["a", None, None]
    (batch,) = read(table, batch_size=3, columns=["n", "s.x"], nulls={"s.x": 7})
    assert (list(batch), list(batch["s"])) == (["n", "s"], ["x"])
    assert batch["s"]["x"].tolist() == [1.5, 7, 7]


@pytest.mark.parametrize("column", [[1, 2, 3, None], [True, None], [[1], [None]]])
def test_a_null_that_a_dtype_cannot_hold_is_never_guessed_or_skipped(read, column):
    with pytest.raises(ap.StageError, match=r"0.parquet.*'a' has nulls.*nulls=\{'a': 0\}.*mask"):
        read({"a": column}, on_error="skip")


def test_nulls_are_filled_or_masked_and_large_integers_stay_exact(read):
    big = 2**62 + 1
    table = {
        "a": [big, 1, None, 3, 4],
        "f": [1.0, np.nan, None, 1, 1],
        "t": ["a", None] + ["b"] * 3,
    }
    filled = read(table, nulls={"a": -1})
    assert (forms(filled), values(filled)) == ({(np.ndarray, "int64", ())}, [big, 1, -1, 3, 4])
    assert np.isnan(values(filled, "f")).tolist() == [False, True, True, False, False]
    masked = read(table, nulls="mask")
    assert {tuple(batch) for batch in masked} == {("a", "a_is_null", "f", "f_is_null", "t")}
    assert values(masked) == [big, 1, 0, 3, 4]
    assert values(masked, "a_is_null") == values(masked, "f_is_null") == [0, 0, 1, 0, 0]


def test_nulls_within_lists(read):
    table = {
        "a": pa.array([[1, None], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        "r": [[None, 2], None, []],
    }
    masked = read(table, nulls="mask")
    assert values(masked) == [[1, 0], [3, 4], [5, 6]]
    assert values(masked, "a_is_null") == [[False, True], [False, False], [False, False]]
    assert values(masked, "r") == [[0, 2], None, []]
    assert values(masked, "r_is_null") == [[True, False], None, []]


@pytest.mark.parametrize(
    ("nulls", "message"),
    [
        (-1, "'a' is uint8, which can't hold -1"),
        ({"a": 0.5}, "'a' is uint8, which can't hold 0.5"),
        ({"typo": 0}, r"names 'typo'.*Those are \['a', 'a_is_null'\]"),
        ({"t": 0}, "names 't', which is not a column of numbers"),
        ("mask", "would replace the column 'a_is_null'"),
    ],
)
def test_a_rule_for_nulls_that_does_not_fit_is_refused(read, nulls, message):
    with pytest.raises(ap.StageError, match=message):
        read({"a": pa.array([None], "uint8"), "a_is_null": [1], "t": ["a"]}, nulls=nulls)


def test_files_may_differ_in_what_leaves_the_forms_alike(read):
    first = {"a": ["x"], "n": [0]}
    second = {"n": [1], "a": pa.array(["y"]).dictionary_encode()}
    batches = read(first, second, {"n": [2], "a": pa.nulls(1)}, batch_size=3)
    assert (values(batches), values(batches, "n")) == (["x", "y", None], [0, 1, 2])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": [0.5], "n": [1]}, "'a' is float64 in this file, but int64 in .*0.parquet"),
        ({"n": [1]}, "'a' is missing in this file"),
        ({"a": [1], "n": [1], "b": ["x"]}, "'b' is Python objects in this file, but missing"),
        ({"a": [[1]], "n": [1]}, "'a' is lists of int64"),
        ({"a": [None], "n": [1]}, "null in every row is often saved with no type"),
    ],
)
def test_files_whose_columns_differ_are_refused(read, other, message):
    tables = {"a": [1, 2], "n": [0, 0]}, other
    with pytest.raises(ap.StageError, match=f"1.parquet.*{message}.*columns="):
        read(*tables, on_error="skip")
    assert values(read(*tables, columns=["n"]), "n") == [0, 0, 1]


def test_partition_columns_have_one_form_in_all_files(tmp_path):
    for year, shop in (2024, "Oslo"), ("__HIVE_DEFAULT_PARTITION__",) * 2:
        (folder := tmp_path / f"year={year}/shop={shop}").mkdir(parents=True)
        pq.write_table(pa.table({"a": [1.5] * 3}), folder / "0.parquet")
    batches = list(ap.files(tmp_path).read_parquet(batch_size=2, nulls={"year": -1}))
    assert forms(batches, "year") == {(np.ndarray, "int32", ())}
    assert values(batches, "year") == [2024] * 3 + [-1] * 3
    assert values(batches, "shop") == ["Oslo"] * 3 + [None] * 3
    (batch,) = ap.files(tmp_path).read_parquet(columns=["shop"], batch_size=9)
    assert (list(batch), len(batch["shop"])) == (["shop"], 6)


def test_text_that_is_not_utf8_is_a_bad_file(tmp_path):
    pq.write_table(pa.table({"a": pa.array([b"\xff"]).view(pa.string())}), tmp_path / "a")
    with pytest.raises(ap.FormatError, match="Row group 0"):
        list(ap.files(tmp_path).read_parquet(batch_size=2))


def test_the_public_samples(samples):
    def expected(value):
        if isinstance(value, datetime.datetime):
            return np.datetime64(value, "ns").item()
        return [-9 if each is None else each for each in value] if is_numbers(value) else value

    def is_numbers(value):
        return isinstance(value, list) and any(isinstance(each, int) for each in value)

    paths = sorted((samples / "parquet").glob("*.parquet"))
    assert len(paths) == 10
    for path in paths:
        batches, table = (
            list(ap.files(path).read_parquet(batch_size=7, nulls=-9)),
            pq.read_table(path),
        )
        for name in table.column_names:
            if pa.types.is_struct(table[name].type):
                assert values([batch[name] for batch in batches], "b_c_int") == [-9] * 8
            else:
                assert values(batches, name) == list(map(expected, table[name].to_pylist())), path


@pytest.mark.slow
def test_no_damage_to_a_footer_ends_the_process(tmp_path):
    table = pa.table({"a": [1.5, 2.5], "t": ["x", "y"], "r": [[1], []], "n": [1, 2]})
    pq.write_table(table, buffer := io.BytesIO(), store_schema=False)
    data = buffer.getvalue()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for at, bits in itertools.product(range(footer, len(data) - 8), (1, 44)):
        changed = data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]
        (tmp_path / f"{at}-{bits}.parquet").write_bytes(changed)
    source = """
        ends = set()
        for file in ap.files("*.parquet"):
            try:
                ends.add(len(list(ap.source([file]).read_parquet(batch_size=1, nulls=0))))
            except ap.FormatError:
                ends.add("refused")
        print(sorted(map(str, ends)))
    """
    assert run_script(tmp_path, source) == "['2', 'refused']\n"
