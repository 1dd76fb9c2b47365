import csv
import io
import json

import pytest
from helpers import check_strictly
from hypothesis import given
from hypothesis import strategies as st
from sample_files import CHUNK_SIZES, in_chunks, seeded

import asyncpipe as ap

TABLE = "id,name\n007,Zoë\n8,NA\n"
ROWS = [{"id": "007", "name": "Zoë"}, {"id": "8", "name": "NA"}]


def test_the_public_samples(samples, file_of):
    paths = sorted((samples / "csv").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        data = path.read_bytes()
        if "crlf" in path.name and b"\r" not in data:  # Git has changed its line endings.
            data = data.replace(b"\n", b"\r\n")
        assert list(file_of(data).read_csv()) == json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_delimiters_and_encodings_are_found(file_of, delimiter, encoding):
    pipe = file_of(TABLE.replace(",", delimiter).encode(encoding)).read_csv()
    assert check_strictly(lambda on: pipe, executors=["inline"]) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", "\n\n"),
        TABLE.replace("\n", ",\n"),
        "\n,\n" + TABLE.replace("8", ",\n \n8") + ",\n\x1a",
        TABLE.rstrip(),
        TABLE.replace("id,name", '"id", name '),
        ",id,name\n,007,Zoë\n,8,NA",
        "Staff\n" + TABLE,
        "Staff list,\n,\n" + TABLE,
        "Staff; 2024\nExported today\n\n" + TABLE,
        "# made by a script, today\n" + TABLE.replace(",", ";"),
        "sep=;\n" + TABLE.replace(",", ";"),
    ],
)
def test_the_same_table_as_people_save_it(file_of, text):
    assert list(file_of(text.encode()).read_csv()) == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ('word\none\n\n""\na;b\ntwo\n', [{"word": word} for word in ("one", "", "a;b", "two")]),
        ("a;b\n1,5;2,5\n3,5;4\n", [{"a": "1,5", "b": "2,5"}, {"a": "3,5", "b": "4"}]),
        ('a\tb\nx, y, z\t5" disk\n', [{"a": "x, y, z", "b": '5" disk'}]),
        (",a\n0,x\n", [{"": "0", "a": "x"}]),
        ("2019,2020\n1,\n", [{"2019": "1", "2020": ""}]),
        ('a,b\r"x\ny",2\r', [{"a": "x\ny", "b": "2"}]),
        (
            "a,\nx,\n\ny,note\nz,\n",
            [{"a": a, "": n} for a, n in zip("xyz", ["", "note", ""], strict=True)],
        ),
        ('"a\nb",c\n1,2\n', [{"a\nb": "1", "c": "2"}]),
    ],
)
def test_tables_that_could_be_misread(file_of, text, rows):
    assert list(file_of(text.encode()).read_csv()) == rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-16"), ("\t", "utf-8")]
)
def test_any_table_survives_any_chunk_borders(file_of, delimiter, encoding):
    cell = st.text(st.sampled_from('a ,;\t"\n\r\u2028é'), max_size=6)
    row = st.fixed_dictionaries({"x": cell, "y": cell, "n": st.just("1")})

    @seeded
    @given(st.lists(row, max_size=5), CHUNK_SIZES)
    def check(rows, sizes):
        writer = csv.DictWriter(text := io.StringIO(), ["x", "y", "n"], delimiter=delimiter)
        writer.writeheader()
        filler = [{"x": "." * 700, "y": "", "n": ""}] * 100
        writer.writerows(filler)
        start = len(text.getvalue().encode(encoding))
        writer.writerows(rows)
        with in_chunks([start, *sizes * 300]):
            assert list(file_of(text.getvalue().encode(encoding)).read_csv()) == filler + rows
        writer = csv.DictWriter(text := io.StringIO(), ["x", "y", "n"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
        assert list(file_of(text.getvalue().encode(encoding)).read_csv()) == rows

    check()


@pytest.mark.slow
def test_large_fields_leave_the_csv_modules_limit_alone(file_of):
    before, cell = csv.field_size_limit(), ('a "quote",' * 100 + "\n") * 200
    csv.writer(text := io.StringIO()).writerows([["a", "b"], [cell, "x" * 200_000], ["1", "2"]])
    pipe = file_of(b"A title\n" + text.getvalue().encode()).read_csv()
    rows = check_strictly(lambda on: pipe, executors=["inline"])
    assert rows == [{"a": cell, "b": "x" * 200_000}, {"a": "1", "b": "2"}]
    assert csv.field_size_limit() == before < 200_000


@pytest.mark.parametrize(
    ("data", "message", "options", "first"),
    [
        (
            b"a,b;c\n1,2;3\n",
            "Both ',' and ';'.*delimiter=",
            {"delimiter": ";"},
            {"a,b": "1,2", "c": "3"},
        ),
        (b"price\n1,5\n2,5\n", "header may be line 1", {"delimiter": ";"}, {"price": "1,5"}),
        (b"text\nhi, you\nso, long\n", "delimiter=", {"delimiter": "\t"}, {"text": "hi, you"}),
        (
            b"By,me\nx,y,z\n1,2,3\n4,5,6",
            "skip_lines=1",
            {"skip_lines": 1},
            {"x": "1", "y": "2", "z": "3"},
        ),
        (b"My list\n\nname\nx\ny\n", "skip_lines=2", {"skip_lines": 2}, {"name": "x"}),
        (
            b"Full name\nLee,Jo\nKim,Al\n",
            "may be line 1",
            {"delimiter": ";"},
            {"Full name": "Lee,Jo"},
        ),
        (
            b"text,\ngood,pos\nbad,neg\n",
            "skip_lines=0",
            {"skip_lines": 0},
            {"text": "good", "": "pos"},
        ),
        (b"Sales, 2024\n\na,b\n1,2\n", "skip_lines=2", {"skip_lines": 2}, {"a": "1", "b": "2"}),
        (b"a,a,b\n1,2,3\n", "several columns called 'a'", {"columns": ["b"]}, {"b": "3"}),
        (
            b"a,a\n1,2\n",
            "names=.*skip_lines=1",
            {"names": ["p", "q"], "skip_lines": 1},
            {"p": "1", "q": "2"},
        ),
        (
            b'a\tb\n"Hi" you\t1\n',
            "line 2 .*quoted=False",
            {"quoted": False},
            {"a": '"Hi" you', "b": "1"},
        ),
        (
            "a\nЖизнь".encode("cp1251"),
            "Line 2 .*encoding=",
            {"encoding": "cp1251"},
            {"a": "Жизнь"},
        ),
        ("a\ncafé\n".encode("mac_roman"), "encoding=", {"encoding": "mac_roman"}, {"a": "café"}),
    ],
    ids=range(13),
)
def test_doubt_names_the_option_that_settles_it(file_of, data, message, options, first):
    with pytest.raises(ap.FormatError, match=message):
        list(file_of(data).read_csv())
    assert next(iter(file_of(data).read_csv(**options))) == first


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"only\n", "row at line 3 has 1 cells, but the header has 2"),
        (b"1,2,3\n", "row at line 3 has 3 cells"),
        (b'"a"b,2\n', "row at line 3 has text after a closing quote"),
        (b"\xe9,2\n", "Line 3 is not utf-8"),
        (b'"two\n\xe9\nlines",2\n', "Line 4 is not utf-8"),
        (b"\0\0\0,2\n", "Line 3 holds a zero byte"),
        (b'"' + b"long\n" * 999 + b'",2\n', "row at line 3.* over the limit"),
    ],
    ids=range(7),
)
def test_a_bad_row_is_named_or_skipped_by_itself(file_of, bad, message):
    source = file_of(TABLE.encode().replace(b"8,", bad + b"8,"), max_record_bytes=999)
    with pytest.raises(ap.FormatError, match=rf"/file\. .*{message}"):
        list(source.read_csv())
    loader = source.read_csv(on_error="skip").loader()
    assert list(loader) == ROWS
    assert loader.stats()["read_csv"].skipped == 1


def test_a_file_cut_inside_quotes_is_an_error(file_of):
    with pytest.raises(ap.FormatError, match="row at line 4 is never closed"):
        list(file_of(TABLE.encode() + b'9,"cut\nshort').read_csv())


def test_columns_and_names(file_of):
    source = file_of(TABLE.encode())
    assert [list(row) for row in source.read_csv(columns=["name", "id"])] == [["name", "id"]] * 2
    assert [row["b"] for row in source.read_csv(names=["a", "b"])] == ["name", "Zoë", "NA"]
    with pytest.raises(ap.FormatError, match=r"no column 'age'. Its columns are \['id', 'name'\]"):
        list(source.read_csv(columns=["age"]))
    with pytest.raises(TypeError, match="columns must be a list"):
        source.read_csv(columns="id")
    with pytest.raises(ValueError, match="one character"):
        source.read_csv(delimiter="\\t")


def test_each_file_has_its_own_layout(store):
    store.put(a=TABLE.encode(), b="Staff\nname;id\nZoë;007\nNA;8".encode("utf-16"))
    assert list(store.files("{a,b}").read_csv()) == ROWS * 2


def test_names_keep_the_order_of_a_dicts_keys(file_of):
    source, types = file_of(b"Ada,36\n"), {"name": str, "age": int}
    assert list(source.read_csv(names=types.keys())) == [{"name": "Ada", "age": "36"}]
    with pytest.raises(TypeError, match="a set has no order"):
        source.read_csv(names=set(types))
