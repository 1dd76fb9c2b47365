"""A table that `flat_map` or `unbatch` is given yields its rows, and not its columns."""

import pandas as pd
import pyarrow as pa
import pytest

import asyncpipe as ap


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pa.record_batch])
def test_a_table_gives_its_rows(make):
    tables = ap.source([0, 2]).map(lambda n: make({"n": [n, n + 1], "text": ["a", "b"]}))
    rows = [{"n": n, "text": "ab"[n % 2]} for n in range(4)]
    assert list(tables.unbatch()) == rows
    assert list(tables.flat_map(lambda table: table)) == rows
    assert list(tables.flat_map(lambda table: table, executor="thread")) == rows
