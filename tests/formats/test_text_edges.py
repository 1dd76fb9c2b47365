"""Text files as people have them: other formats, other encodings, stray signs and no end."""

import csv
import gzip
import io
import json
import pickle
import sqlite3

import pytest
import zstandard
from helpers import ROOT, check_strictly, record
from released_text import pipeline

import asyncpipe as ap
from asyncpipe.cli import main

READERS = ["read_lines", "read_jsonl", "read_csv"]
ROWS = [{"q": "x", "tags": ["a", "b"]}, {"q": "y", "tags": ["c"]}]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"a" * 64)
PAGE = b"\n<!DOCTYPE html>\n<html>\n<title>Sign in</title>\n</html>\n"
DENIED = b'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>AccessDenied</Code></Error>'


def with_skips(pipe_of):
    errors = []
    return list(pipe_of(on_error=errors.append)), [str(error) for error in errors]


@pytest.mark.parametrize(
    ("name", "data", "what"),
    [
        ("a.json", json.dumps(ROWS).encode() + b"\n\n", "one JSON array"),
        ("a.JSON", b" []", "one JSON array"),
        ("a.json", json.dumps(ROWS).encode("utf-16"), "one JSON array"),
        ("a.json", json.dumps(ROWS * 9000).encode(), "one JSON array"),
        ("a.json.gz", gzip.compress(json.dumps(ROWS).encode()), "one JSON array"),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-8-sig"), "one JSON array"),
        ("a.jsonl", json.dumps(ROWS, indent=0).encode(), "one JSON array"),
        ("a.jsonl", json.dumps([[1], [2]], indent=1).encode(), "one JSON array"),
        ("a.jsonl", b'[{"a": 1},\r\n{"a": 2}]', "one JSON array"),
        ("a", b"[1,\n2,\n3,\n4\n]", "one JSON array"),
        ("a", b"[%s]" % b",\n".join([b'"%s"' % (b"x" * 70_000)] * 5), "one JSON array"),
        ("a.json", json.dumps(ROWS[0], indent=2).encode(), "a JSON object"),
        ("a.json", b'{"data": [\n{"a": 1},\n{"a": 2}\n]}', "a JSON object"),
        ("download", json.dumps(ROWS).encode(), "one JSON array"),
        ("a.json", b"// Exported\n" + json.dumps(ROWS).encode(), "one JSON array"),
        ("a.json", b"[INFO] Done\n)]}'\n" + json.dumps(ROWS, indent=1).encode(), "one JSON array"),
        ("a.js", b"window.data = " + json.dumps(ROWS, indent=1).encode(), "one JSON array"),
    ],
    ids=range(17),
)
def test_one_json_value_is_not_taken_for_jsonl(file_of, name, data, what):
    source = file_of(data, name, max_record_bytes=99_999)
    for on_error in ("raise", "skip"):
        with pytest.raises(ap.FormatError, match=f"It is {what}.* not JSONL"):
            next(iter(source.read_jsonl(on_error=on_error)))
    rows, (error,) = with_skips(source.read_jsonl)
    assert (rows, what in error) == ([], True)


def test_the_way_out_for_an_array_works(file_of):
    source = file_of(json.dumps(ROWS, indent=2).encode(), "a.json")
    with pytest.raises(ap.FormatError, match=r"Use read_json\(\)"):
        list(source.read_jsonl())
    assert list(source.read_json()) == ROWS


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("a.jsonl", [ROWS]),
        ("a.jsonl", [ROWS, [], [1]]),
        ("a.json", [ROWS, ROWS]),
        ("a.json", [["x" * 70_000], [1]]),
        ("a.json", ROWS[:1]),
        ("a.NDJSON-00001", [ROWS]),
    ],
    ids=range(6),
)
def test_rows_that_are_arrays_are_rows(file_of, name, rows):
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    assert list(file_of(data, name).read_jsonl()) == rows


@pytest.mark.parametrize("cut", [b"{", b'{"a": ', b'{"a": [', b'{"a": "x', b"[1,"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_first_row_that_is_cut_is_only_a_bad_line(file_of, cut, count):
    source = file_of(cut + b'\n{"a": 1}' * count, "a.json")
    assert list(source.read_jsonl(on_error="skip")) == [{"a": 1}] * count


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "Who spoke in each file\n\n"])
def test_spaces_after_every_delimiter_are_dropped(file_of, delimiter, above):
    text = 'path, who, n\na, Ana B, 1\nb,   "Bo,\n Jr", 2\r\nc, " Cy",\nd,, 4\n'
    pipe = file_of((above + text.replace(",", delimiter)).encode()).read_csv()
    rows = check_strictly(lambda on: pipe, executors=["inline"])
    assert [list(row.values()) for row in rows] == [
        ["a", "Ana B", "1"],
        ["b", f"Bo{delimiter}\n Jr", "2"],
        ["c", " Cy", ""],
        ["d", "", "4"],
    ]


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("a,b\n1, x\n2, y\n", {}, [" x", " y"]),
        ("a, b\n1, x\n2,y\n", {}, [" x", "y"]),
        ('a, b\n1,"x, y"\n2, z \n', {}, ["x, y", "z "]),
        ("a | b   | c\n1 | x   | 2\n3 | y z | 4\n", {}, ["x", "y z"]),
        ("1, x\n2, y\n", {"names": ["a", "b"]}, ["x", "y"]),
        ("p,q\n1, x\n", {"names": ["a", "b"], "skip_lines": 1}, [" x"]),
        ('a, b\n1, "x\n', {"quoted": False}, ['"x']),
        ("a  b\n1  x\n", {"delimiter": " "}, ["x"]),
    ],
)
def test_which_spaces_are_values(file_of, text, options, values):
    assert [row["b"] for row in file_of(text.encode()).read_csv(**options)] == values


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("before", [0, 200])
@pytest.mark.parametrize("opens", range(3))
@pytest.mark.parametrize("closes", range(3))
def test_bare_quotes_never_merge_rows_in_silence(file_of, delimiter, before, opens, closes):
    table = [["a", "b", "c"], *(["x", "y z", "1"] for _ in range(before + 4))]
    table[-4][opens], table[-2][closes] = '"Wait', 'we left"'
    source = file_of("\r\n".join(map(delimiter.join, table)).encode())
    with pytest.raises(ap.FormatError, match="quoted=False"):
        list(source.read_csv())
    rows, errors = with_skips(source.read_csv)
    assert (rows, len(errors)) == ([{"a": "x", "b": "y z", "c": "1"}] * (before + 1), 1)
    assert [list(row.values()) for row in source.read_csv(quoted=False)] == table[1:]


def test_bare_quotes_never_merge_rows_into_the_header(file_of):
    with pytest.raises(ap.FormatError, match=r"Lines 1 to 3 .*quoted=False"):
        list(file_of(b'"\tsign\nHi\tword\n"\tsign\nAna\tword\n').read_csv())
    assert list(file_of(b'"two\nlines"\tb\n1\t2\n').read_csv()) == [{"two\nlines": "1", "b": "2"}]


def test_a_tsv_of_one_column_is_known_by_its_name(file_of):
    with pytest.raises(ap.FormatError, match=r"Lines 2 to 3 .*quoted=False"):
        list(file_of(b'text\n"Wait\nwe left"\n', "a.tsv").read_csv())


def test_a_tsv_that_is_properly_quoted_reads(file_of):
    def written(*rows):
        csv.writer(text := io.StringIO(), delimiter="\t").writerows([["a", "b"], *rows])
        return file_of(text.getvalue().encode())

    rows = [["1", 'two\n"lines"'], ["first\n\nthird", "2"], ["x\ty", "p\nq"]]
    assert [list(row.values()) for row in written(*rows).read_csv()] == rows
    code = written(["1", "if x:\n\treturn"])  # Each of its lines could be a row.
    with pytest.raises(ap.FormatError, match="quoted=True"):
        list(code.read_csv())
    assert list(code.read_csv(quoted=True)) == [{"a": "1", "b": "if x:\n\treturn"}]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("encoding", ["cp1250", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_no_encoding_is_guessed(file_of, reader, encoding):
    text = '"a"\n"%s"\n' % ("café" if encoding == "cp1252" else "příliš těžké")
    expected = list(getattr(file_of(text.encode()), reader)())
    read = getattr(file_of(text.encode(encoding)), reader)
    with pytest.raises(ap.FormatError, match="encoding="):
        list(read())
    assert list(read(encoding=encoding)) == expected


def test_utf_16_without_a_mark_is_not_read_in_the_wrong_order(file_of):
    assert list(file_of("k\né".encode("utf-16-le")).read_csv(encoding="utf-16")) == [{"k": "é"}]
    with pytest.raises(ap.FormatError, match='encoding="utf-16-be"'):
        list(file_of("k\né".encode("utf-16-be")).read_csv(encoding="utf-16"))


@pytest.mark.parametrize("encoding", ["iso2022_kr", "iso2022_jp", "iso2022_jp_2", "hz", "utf-7"])
def test_encodings_that_shift_between_character_sets(file_of, encoding):
    lines = ["山 a 川", "b", "川山", "c 山"]
    assert list(file_of("\n".join(lines).encode(encoding)).read_lines(encoding=encoding)) == lines


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16-le"])
def test_decoders_guess_no_encoding(encoding):
    data = '"těžké"'.encode(encoding)
    for decoder in (ap.decoders.text, ap.decoders.json):
        with pytest.raises(ap.FormatError, match="encoding="):
            decoder()(data)
        assert decoder(encoding=encoding)(data).strip('"') == "těžké"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_outranks_the_named_encoding(file_of, encoding):
    assert list(file_of("k\né".encode(encoding)).read_csv(encoding="cp1252")) == [{"k": "é"}]


def test_a_row_that_cannot_be_decoded_is_skipped_whole(file_of):
    source = file_of('a,b\n1,"café\nno, row"\n2,"two\ncafé"\n3,x\n'.encode("cp1252"))
    rows, errors = with_skips(source.read_csv)
    assert (rows, len(errors)) == ([{"a": "3", "b": "x"}], 2)


RELEASED = json.loads((ROOT / "tests/fixtures/state-2-text.json").read_text())


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("name", "encoding", "mend"),
    [
        ("western.csv", "cp1252", str),
        ("czech.csv", "cp1250", lambda text: text.encode("cp1252").decode("cp1250")),
        ("typed.csv", None, lambda text: text.replace("' ", "'")),
        ("quoted.tsv.gz", None, str),
        ("unmarked.txt", "utf-16-be", str),
    ],
)
def test_a_released_state_resumes_with_the_right_values(name, encoding, mend, shuffled):
    items, states = RELEASED[f"{name} shuffled" if shuffled else name]
    for done, state in enumerate(states, 1):
        loader = pipeline(name, shuffled, encoding).loader()
        loader.load_state_dict(state)
        rest, _, later = record(loader)
        assert repr(rest) == mend(repr(items[done:]))
        loader.load_state_dict(later[1])
        assert list(loader) == rest[1:]


def test_a_state_saved_on_a_guess_asks_for_the_encoding():
    loader = pipeline("western.csv", False).loader()
    loader.load_state_dict(RELEASED["western.csv"][1][2])
    with pytest.raises(ap.StateError, match='encoding="cp1252"'):
        list(loader)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "download"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (POINTER, "a Git LFS pointer.*git lfs pull"),
        (gzip.compress(POINTER), "a Git LFS pointer"),
        (b"/annex/objects/SHA256E-s9--0a1b.csv\n", "a git-annex pointer"),
        (PAGE, "an HTML page"),
        (DENIED, r"a store's error message \(AccessDenied\)"),
        (b"%PDF-1.7\n", "a PDF, which asyncpipe does not support"),
        (pickle.dumps(ROWS), "a pickle"),
    ],
    ids=range(7),
)
def test_what_is_in_a_text_files_place_is_named(file_of, reader, name, data, cause):
    with pytest.raises(ap.FormatError, match=f"It is (not gzip, but )?{cause}"):
        next(iter(getattr(file_of(data, name), reader)()))


def test_real_files_of_other_formats_are_named(tmp_path):
    database = sqlite3.connect(tmp_path / "a")
    database.execute("create table t (a)")
    database.close()
    with pytest.raises(ap.FormatError, match="an SQLite database"):
        list(ap.files(tmp_path / "a").read_csv())


@pytest.mark.parametrize("field", ["txt", "json", "cls", "txt.gz"])
def test_a_pointer_is_not_decoded(field):
    with pytest.raises(ap.FormatError, match="Git LFS pointer"):
        list(ap.source([{field: POINTER}]).decode(executor="inline"))


def test_html_is_text_where_it_is_meant(file_of):
    assert list(file_of(PAGE, "a.html").read_lines()) == PAGE.decode().splitlines()
    assert len(list(file_of(PAGE, "a.HTM.gz").read_lines())) == 5
    pages = [f"<html><body>{number}</body></html>" for number in range(3)]
    assert list(file_of("\n".join(pages).encode(), "pages.txt").read_lines()) == pages
    assert ap.decoders.text()(PAGE) == PAGE.decode()
    with pytest.raises(ap.FormatError, match="an HTML page"):
        ap.decoders.json()(PAGE)


@pytest.mark.parametrize(
    "word",
    [
        *(
            "ID3",
            "OggS",
            "fLaC",
            "BM",
            "GIF89a",
            "PAR1",
            "MAC x",
            "я",
            "ясно",
            "PK",
            "BZh",
            "#!AMR",
        ),
        *("RIFF is WAVE", "%PDF-1.4 is a header", "<html> is a tag", "<head> of state"),
        "version https://git-lfs.github.com/spec/v1",
    ],
)
def test_text_that_begins_like_a_magic_number_is_text(file_of, word):
    source = file_of(f"{word}\nmore words\n".encode("cp1251"))
    assert list(source.read_lines(encoding="cp1251")) == [word, "more words"]


def endless(start, piece):
    """64 GiB, and then damage that only a reader who goes all the way would meet."""
    return (
        zstandard.compress(start)
        + zstandard.compress(piece * ((16 << 20) // len(piece))) * 4096
        + b"?"
    )


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("start", [b"", b'"a"\n'])
def test_a_line_without_end_is_given_up(file_of, reader, start):
    _, errors = with_skips(getattr(file_of(endless(start, b"1,")), reader))
    assert "limit of" in errors[-1]


@pytest.mark.slow
@pytest.mark.parametrize("piece", [b"\n", b"x" * 999 + b"\n"], ids=["short", "long"])
def test_a_quote_without_end_is_given_up(file_of, piece):
    rows, errors = with_skips(file_of(endless(b'a,b\n1,2\n3,"', piece)).read_csv)
    assert rows == [{"a": "1", "b": "2"}]
    assert ["row at line 3" in error and "quoted=False" in error for error in errors] == [True] * 2


def test_a_first_row_over_the_limit_is_reported_and_later_lines_keep_their_numbers(file_of):
    data = b"a,b\n1,%s\n2,x\n3,x,y\n" % (b"x" * 2_000_000)
    source = file_of(gzip.compress(data), max_record_bytes=99)
    rows, (first, second) = with_skips(source.read_csv)
    assert rows == [{"a": "2", "b": "x"}]
    assert ("Line 2 is over" in first, "at line 4 has" in second) == (True, True)


def test_the_command_line_names_its_own_option(tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes("k\ntěžké\n".encode("cp1250"))
    assert main(["peek", str(tmp_path / "a.csv")]) == 1
    assert "--encoding" in capsys.readouterr().err
    assert main(["peek", str(tmp_path / "a.csv"), "--encoding", "cp1250"]) == 0
    assert "těžké" in capsys.readouterr().out


def test_a_row_of_millions_of_cells_is_refused_but_a_cell_may_hold_as_many_commas(file_of):
    commas = b"," * 1_100_000
    start = b"a,b\n" + b"1,2\n" * 9
    rows, (error,) = with_skips(file_of(start + b'3%s\n4,"%s"' % (commas, commas)).read_csv)
    assert rows[9:] == [{"a": "4", "b": commas.decode()}]
    assert "Line 11 has more than 1,048,576 cells" in error
