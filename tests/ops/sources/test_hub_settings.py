"""A Hub config's settings, such as `column_names`, and the labels beside media files."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hubs import Hub

import asyncpipe as ap

ROWS = [{"text": "good", "label": "pos"}, {"text": "bad", "label": "neg"}]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.stand_in(monkeypatch, tmp_path)
        yield hub


def push(hub, settings, data, name="a.csv"):
    card = f"---\nconfigs:\n- {{config_name: default, {settings}}}\n---\n"
    hub.push({"README.md": card.encode(), name: data})


NAMES = {"names": ["text", "label"]}
TABLES = [
    ("column_names: [text, label], sep: ';'", b"good;pos\nbad;neg\n", NAMES),
    ("names: [text, label], header: null", b"good,pos\nbad,neg\n", NAMES),
    ("names: [text, label], header: 0", b"a,b\ngood,pos\nbad,neg\n", NAMES | {"skip_lines": 1}),
    ("sep: ' '", b"text label\ngood pos\nbad neg\n", {"delimiter": " "}),
    ("skiprows: 1, header: 1", b"a,b\nc,d\ntext,label\ngood,pos\nbad,neg\n", {"skip_lines": 2}),
    ("quoting: 3", b"text,label\ngood,pos\nbad,neg\n", {"quoted": False}),
    ("encoding: latin-1", b"text,label\ngood,pos\nbad,neg\n", {"encoding": "latin-1"}),
]


@pytest.mark.parametrize(("settings", "data", "options"), TABLES)
def test_the_error_spells_out_the_call_that_gives_the_cards_rows(hub, settings, data, options):
    push(hub, settings, data)
    with pytest.raises(ap.StageError) as caught:
        list(ap.hub("own/set").read_csv())
    spelled = ", ".join(f"{name}={value!r}" for name, value in options.items())
    assert f"use read_csv({spelled})" in str(caught.value)
    assert list(ap.hub("own/set").read_csv(**options)) == ROWS


@pytest.mark.parametrize(
    "settings",
    [
        'sep: "\\t"',
        "delimiter: '\\t', header: 0, encoding: UTF-8, quoting: 0, skipfooter: 0, comment: null",
        "header: infer, doublequote: True, features: [{name: text, dtype: string}]",
    ],
)
def test_settings_that_the_reader_meets_by_itself(hub, settings):
    push(hub, settings, b"text\tlabel\ngood\tpos\nbad\tneg\n")
    assert list(ap.hub("own/set").read_csv()) == ROWS


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("settings", "name", "data", "call"),
    [
        ("comment: '#'", "a.csv", b"a,b\n#,1\n", "read_csv"),
        ("sep: '::'", "a.csv", b"a::b\n1::2\n", "read_csv"),
        ("skiprows: [1]", "a.csv", b"a,b\n1,2\n", "read_csv"),
        ("field: data", "a.json", b'{"data": [1, 2]}', "read_json"),
        ("sample_by: document", "a.txt", b"a\nb\n", "read_lines"),
        ("filters: [[label, '==', pos]]", "a.parquet", parquet(), "read_parquet"),
    ],
    ids=range(6),
)
def test_a_setting_that_no_option_stands_for(hub, settings, name, data, call):
    push(hub, settings, data, name)
    with pytest.raises(ap.StageError, match=f"sets {settings.split(':')[0]}: .*verify=False"):
        list(getattr(ap.hub("own/set"), call)())
    assert list(getattr(ap.hub("own/set", verify=False), call)())
    assert list(ap.hub("own/set").read_bytes()) == [data]


@pytest.mark.parametrize("host", ["here", "process"])
@pytest.mark.parametrize("shape", ["download", "cache", "index", "mix"])
def test_the_reader_is_found_wherever_it_is(hub, tmp_path, shape, host):
    push(hub, *TABLES[0][:2])
    files = ap.hub("own/set")
    pipe = {
        "download": files.download(tmp_path / "copies").read_csv(),
        "cache": files.read_csv().cache(tmp_path / "cache"),
        "index": files.read_csv().index(tmp_path / "index"),
        "mix": ap.mix([files.read_csv(**NAMES), files.shuffle().read_csv()]),
    }[shape]
    with pipe.loader(host=host) as loader:
        for ask in (len, list) if shape == "index" else (list, list):
            with pytest.raises(ap.StageError, match="names="):
                ask(loader)


@pytest.mark.parametrize("has_card", [False, True])
@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl"])
def test_the_labels_of_media_are_not_among_the_files(hub, caplog, table, has_card):
    files = {"train/2.jpg": b"2", "train/1.jpg": b"1", f"train/{table}": b"x"}
    card = b"---\nconfigs: [{config_name: c, data_files: [train/2.jpg, 'train/*']}]\n---"
    hub.push(files | ({"README.md": card} if has_card else {}))
    assert list(ap.hub("own/set").read_bytes()) == ([b"2", b"1"] if has_card else [b"1", b"2"])
    assert f"ap.files('hf://datasets/own/set/train/{table}')" in caplog.text


@pytest.mark.parametrize("others", [[], ["rest.csv"]])
def test_a_table_of_that_name_is_data_where_there_are_no_media(hub, others):
    hub.push(dict.fromkeys(["metadata.csv", *others], b"a\n1\n"))
    assert len(list(ap.hub("own/set").read_csv())) == 1 + len(others)


def test_labelled_media_as_the_docs_read_them(hub):
    table = b"file_name,text\nb/1.jpg,dog\na/1.jpg,cat\n"
    hub.push({"train/a/1.jpg": b"cat", "train/b/1.jpg": b"dog", "train/metadata.csv": table})
    folder = "hf://datasets/own/set/train/"
    rows = ap.files(folder + "metadata.csv").read_csv()
    pipe = rows.map(lambda row: row | {"image": folder + row["file_name"]})
    found = [(sample["text"], sample["image"]) for sample in pipe.read_bytes(field="image")]
    assert found == [("dog", b"dog"), ("cat", b"cat")]
