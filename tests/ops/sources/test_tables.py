"""Data frames and Arrow tables give their rows."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import check_strictly, record

import asyncpipe as ap

ROWS = [{"id": 2**60 + n, "x": n / 2, "name": f"row {n}"} for n in range(5)]


class LikePolars:
    columns = ("id", "x", "name")

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self  # A frame of one row.

    def row(self, index, named=False):
        return ROWS[index] if named else tuple(ROWS[index].values())

    def iter_rows(self, named=False):
        return (self.row(n, named) for n in range(len(self)))


TABLES = {
    "frame": lambda: pd.DataFrame(ROWS, index=[4, 4, 0, 9, 1]),
    "frame of Arrow columns": lambda: pa.Table.from_pylist(ROWS).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "table": lambda: pa.concat_tables(map(pa.Table.from_pylist, (ROWS[:2], ROWS[2:]))),
    "record batch": lambda: pa.RecordBatch.from_pylist(ROWS),
    "struct array": lambda: pa.array(ROWS),
    "series": lambda: pd.Series(ROWS, index=[4, 3, 2, 1, 0]),
    "polars": LikePolars,
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_a_table_gives_its_rows_by_position(make):
    pipe = ap.source(make())
    assert list(pipe) == list(ap.source(make)) == ROWS
    assert list(ap.source(make(), executor="thread")) == ROWS
    assert list(pickle.loads(pickle.dumps(pipe))) == ROWS
    assert (len(pipe.loader()), pipe[-1]) == (5, ROWS[-1])
    shuffled = check_strictly(lambda on: pipe.shuffle(), executors=["inline"])
    assert sorted(shuffled, key=lambda row: row["id"]) == ROWS != shuffled


def test_a_frames_rows_are_its_records():
    frame = pd.DataFrame(
        {
            0: np.float32([0.5, 1]),
            "count": pd.array([1, None], "Int64"),
            "kind": pd.Categorical(["a", "b"]),
            "when": [datetime.datetime(2020, 1, 1), datetime.datetime(2021, 1, 1)],
            "tokens": [[1], [2, 3]],
        }
    )
    assert repr(list(ap.source(frame))) == repr(frame.to_dict("records"))
    assert list(ap.source(frame[:0])) == []


def test_a_column_that_is_set_between_epochs_is_read():
    frame = pd.DataFrame({"x": [1, 2]})
    loader = ap.source(frame, verify=False).loader()
    assert list(loader) == [{"x": 1}, {"x": 2}]
    frame["x"] = [3, 4]
    assert list(loader) == [{"x": 3}, {"x": 4}]


def test_a_resume_notices_rows_in_another_order():
    frame = pd.DataFrame(ROWS)
    state = record(ap.source(frame).loader())[2][2]
    loader = ap.source(frame[::-1]).loader()
    loader.load_state_dict(state)
    with pytest.raises(ap.StateError, match="another order"):
        list(loader)


def test_what_has_no_clear_rows_is_refused():
    class LazyFrame:
        iloc = None

        def __iter__(self):
            return iter(["a", "b"])

    with pytest.raises(TypeError, match="Convert it to a pandas DataFrame"):
        ap.source(LazyFrame())
    with pytest.raises(TypeError, match="dict of columns"):
        ap.source({"a": [1], "b": [2]})
    with pytest.raises(ap.StageError, match="not a dict"):
        list(ap.source(lambda: {"a": [1], "b": [2]}))
    with pytest.raises(ValueError, match="several columns named 'a'"):
        ap.source(pd.DataFrame([[1, 2]], columns=["a", "a"]))
