"""Partitioned Parquet folders, with pyarrow as the judge."""

import io
import pickle
import random
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import check_strictly
from stores import on

import asyncpipe as ap

NULL = "__HIVE_DEFAULT_PARTITION__"
NUMBERS = ["1", "007", "-3", "0x1F", "0xffffffff", "2147483647", "-2147483648", "%31", NULL]
TEXTS = ["a", "+1", "1.5", "2147483648", "2020-01-01", "", "a%2Fb%20c", "a+b", "a=b", "é", "%2"]


def parquet_bytes(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def write(root, *folders):
    paths = [root / folder / f"n={number}.parquet" for number, folder in enumerate(folders)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(parquet_bytes(x=[2 * number, 2 * number + 1]))
    return paths


def in_order(rows):
    """With the order of their columns."""
    return [list(row.items()) for row in rows]


@pytest.mark.parametrize("seed", range(10))
def test_random_layouts_give_what_pyarrow_gives(tmp_path, seed):
    dice = random.Random(seed)
    values = {key: dice.choice([NUMBERS, NUMBERS + TEXTS]) for key in ("a", "b%20c", "d.e")}
    folders = ["a=1/b%20c=2/d.e=3"]
    for _ in range(4):
        parts = [f"{key}={dice.choice(values[key])}" for key in dice.choices(list(values), k=3)]
        folders.append("/".join(dice.sample([*parts, "plain"], dice.randint(0, 4))))
    write(root := tmp_path / "above=1", *folders)
    for columns in (None, dice.sample(["x", "a", "b c", "d.e"], dice.randint(1, 3))):
        expected = pq.read_table(root, columns=columns).to_pylist()
        assert in_order(ap.files(root).read_parquet(columns=columns)) == in_order(expected)


@on("memory", "moto-obstore", "gcs", "azure", quick=["memory"])
def test_every_store_and_its_downloads_give_the_columns(store, tmp_path):
    store.put(**{"y=1/k=a%2Fb/0": parquet_bytes(x=[0]), "y=2/k=7/0": parquet_bytes(x=[1])})
    rows = [{"x": 0, "y": 1, "k": "a/b"}, {"x": 1, "y": 2, "k": "7"}]
    assert list(store.files("").read_parquet()) == rows
    assert list(store.files("*/*/0").download(tmp_path).read_parquet()) == rows


def test_an_index_page_escapes_the_names_once_more(tmp_path):
    write(tmp_path, "k=a%2Fb", "k=%2541", ".hidden=1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            rows = list(ap.files(f"http://127.0.0.1:{server.server_port}/").read_parquet())
        finally:
            server.shutdown()
    assert rows == pq.read_table(tmp_path).to_pylist()


def test_the_types_are_those_of_the_whole_folder_wherever_a_file_goes(tmp_path):
    write(tmp_path, "k=1", "k=2", "k=b")
    rows, files = pq.read_table(tmp_path).to_pylist(), ap.files(tmp_path)
    pipe = files.shuffle().read_parquet(storage=ap.Storage(retries=1))
    assert sorted(check_strictly(lambda on: pipe, executors=["inline"]), key=str) == rows
    shares = [row for rank in range(2) for row in pipe.loader(rank=rank, world_size=2)]
    assert sorted(shares, key=str) == rows
    assert list(files.take(1).materialize().read_parquet()) == rows[:2]
    assert list(ap.source(pickle.loads(pickle.dumps(list(files)))).read_parquet()) == rows


def test_where_the_columns_begin(tmp_path):
    paths = write(root := tmp_path / "lr=0.1/run[1]", "y=1/k=a", "y=1/k=b")
    plain = shutil.copytree(root, tmp_path / "lr=0.1/table")

    def columns(urls):
        return "".join(next(iter(ap.files(urls).read_parquet())))

    assert columns(root) == columns(plain / "**/*.parquet") == "xyk"
    assert columns(plain / "y=1/k=a/*") == columns(plain / "y=1/k={a,b}") == "xyk"
    assert columns(sorted(plain.rglob("*.parquet"))[:1]) == "xyk"
    assert (columns(root / "y=1"), columns(paths[0])) == ("xk", "x")


def test_an_extracted_folder_gives_the_columns(tmp_path):
    write(tmp_path / "table", "k=1", "k=2")
    archive = shutil.make_archive(tmp_path / "table", "tar", tmp_path, "table")
    files = ap.files(archive).download(tmp_path / "z=1", extract=True)
    assert list(files.read_parquet()) == pq.read_table(tmp_path / "table").to_pylist()


def test_a_part_of_a_struct_keeps_its_place_among_them(tmp_path):
    (tmp_path / "k=1").mkdir()
    (tmp_path / "k=1/0").write_bytes(parquet_bytes(x=[0], s=[{"a": 1, "b": 2}]))
    rows = ap.files(tmp_path).read_parquet(columns=["k", "s.a", "x"])
    assert in_order(rows) == [[("k", 1), ("s", {"a": 1}), ("x", 0)]]


def test_a_files_own_column_keeps_its_type(tmp_path):
    (tmp_path / "k=1.5").mkdir()
    (tmp_path / "k=1.5/0").write_bytes(parquet_bytes(k=[1.5], x=[0]))
    assert list(ap.files(tmp_path).read_parquet(columns=["k"])) == [{"k": 1.5}]


def test_a_column_of_only_nulls_and_one_that_is_missing(tmp_path):
    write(tmp_path, f"k={NULL}")
    assert list(ap.files(tmp_path).read_parquet(columns=["k"])) == [{"k": None}] * 2
    with pytest.raises(ap.FormatError, match=r"no column 'j'. Its columns are \['x', 'k'\]"):
        list(ap.files(tmp_path).read_parquet(columns=["j"]))


@pytest.mark.parametrize(
    ("folders", "cause"),
    [(["k=%FF"], "is not UTF-8"), ([f"{n}==" for n in range(101)], "over 100 partition columns")],
)
def test_folders_that_make_no_table_are_refused_by_the_parquet_reader_alone(
    tmp_path, folders, cause
):
    write(tmp_path, *folders)
    assert len(list(ap.files(tmp_path).read_bytes())) == len(folders)
    with pytest.raises(ap.StageError, match=cause):
        list(ap.files(tmp_path).read_parquet())


@on("local", "memory", "moto-obstore", quick=["local", "memory"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_with_a_log_is_not_read_as_plain_files(store, log, kind):
    store.put(**{f"t/{log}": b"{}", "t/0.parquet": parquet_bytes(x=[0])})
    with pytest.raises(ap.StageError, match=f"{kind} table.*glob"):
        list(store.files("").read_parquet(on_error="skip"))
    assert list(store.files("**/*.parquet").read_parquet()) == [{"x": 0}]
