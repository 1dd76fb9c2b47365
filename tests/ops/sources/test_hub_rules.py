"""Which files ap.hub gives. The oracle is `datasets`, on the same files in a local folder."""

import os
import random

import pytest
from hubs import Hub

import asyncpipe as ap

ROOT = "hf://datasets/own/set/"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.stand_in(monkeypatch, tmp_path)
        yield hub


def repository(names, card=None):
    files = dict.fromkeys(names.split() if isinstance(names, str) else names, b"x")
    return files | ({} if card is None else {"README.md": f"---\n{card}\n---\n# A set\n".encode()})


def paths(*args, **options):
    return [file.url.split("/", 5)[5] for file in ap.hub("own/set", *args, **options)]


@pytest.fixture
def oracle(hub, monkeypatch, tmp_path_factory):
    """Each split's files. `datasets` repeats a file that two of its globs match, and we don't.
    Nor do we give the labels beside media files."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.site.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    cache = str(tmp_path_factory.mktemp("cache"))

    def splits(files, config=None):
        folder = tmp_path_factory.mktemp("set")
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        builder = datasets.load_dataset_builder(str(folder), config, cache_dir=cache)
        return {
            str(split): [
                *dict.fromkeys(os.path.relpath(p, folder) for p in found if "/metadata." not in p)
            ]
            for split, found in builder.config.data_files.items()
        }

    return splits


def check(hub, files, expected, config=None):
    hub.push(files)
    assert {split: paths(config, split=split) for split in expected} == expected, list(files)
    with pytest.raises(ap.StorageError, match="has no split 'other'") as caught:
        paths(config, split="other")
    assert sorted(caught.value.args[0].split("one of: ")[1].split("'")[1::2]) == sorted(expected)


@pytest.mark.parametrize(
    "names",
    [
        "a.csv b/c.csv README.md .gitattributes LICENSE config.json .cache/d.csv __x__/e.csv",
        "train.csv test.csv dev.csv other.csv",
        "my_train_1.jsonl.gz train-2.jsonl.gz training.jsonl.gz contest.jsonl.gz val2.jsonl.gz",
        "data/train-00000-of-00002.parquet data/train-00001-of-00002-ab12.parquet test/a.parquet "
        "data/extra_1-00000-of-00001.parquet",
        "train/test.csv test/a/b.csv en_valid/c.csv validation.csv train2017/d.csv",
        "Train.csv Test.csv",
        "train/cat/1.jpg train/2.jpg train/3.PNG train/metadata.csv train/a.txt test/cat/3.jpg",
        "1.wav 2.flac 3.mp3 cover.png metadata.jsonl",
        "a.parquet b.csv logo.png",
        "a.json b.jsonl c.jsonl dataset_info.json d.tsv",
        "0.tar 1.tar 0.json prepare.py",
        "train/data-0.arrow train/state.json train/dataset_info.json dataset_dict.json",
        "train_test.csv train/train_0/a.csv train/a.csv",
    ],
)
def test_the_naming_rules(hub, oracle, names):
    files = repository(names)
    check(hub, files, oracle(files))


@pytest.mark.parametrize("seed", range(25))
def test_the_naming_rules_on_random_trees(hub, oracle, seed):
    rng = random.Random(seed)
    words = [
        "train",
        "training",
        "test",
        "eval",
        "dev",
        "val",
        "valid",
        "data",
        "x",
        "pretrain",
        "Test",
        "7",
    ]

    def name():
        return rng.choice("-_. 0").join(rng.choices(words, k=rng.choice([1, 1, 2, 3])))

    folders = [name, lambda: rng.choice(["a", "data", ".b", "__c"])][seed % 2]
    names = ["/".join([*(folders() for _ in range(n % 3)), f"{name()}.csv"]) for n in range(9)]
    files = repository(names)
    check(hub, files, oracle(files))


def test_every_format_that_datasets_knows_is_data(hub):
    modules = pytest.importorskip("datasets.packaged_modules")
    names = sorted({f"a{ending.lower()}" for ending in modules._ALL_EXTENSIONS})
    hub.push(repository([*names, "a.xyz"], "configs: [{config_name: c, data_files: a*}]"))
    assert paths() == names


FILES = "a.csv b.csv en/train.csv en/test.csv en/x/dev.csv de/1.csv de/2.csv de/go.py de/.3.csv"


@pytest.mark.parametrize(
    "entry",
    [
        "data_files: a.csv",
        "data_files: [b.csv, a.csv]",
        "data_files: de/*",
        "data_files: de/.*",
        "data_files: '**/*.csv'",
        "data_files: ['en/**', 'none/*', '?.csv', 'de/[2-9].csv']",
        "data_files: '*/t*'",
        "data_files: [{split: train, path: a.csv}, {split: a.b_1, path: [de/2.csv, 'en/*']}]",
        "data_dir: en",
        "data_dir: de/",
        "data_dir: en, data_files: [{split: test, path: 'x/*'}]",
        "data_dir: null, data_files: ./a.csv",
        "sep: ';'",
    ],
)
def test_the_shapes_of_a_config(hub, oracle, entry):
    card = f"configs:\n- {{config_name: first, data_files: b.csv}}\n- {{config_name: c, {entry}}}"
    files = repository(FILES, card)
    check(hub, files, oracle(files, "c"), "c")


@pytest.mark.parametrize(
    "card",
    [
        "configs: [{config_name: one, data_files: b.csv}]",
        "configs: [{config_name: a, data_files: a.csv}, {config_name: default, data_files: b.csv}]",
        "configs:\n- {config_name: a, data_files: a.csv, default: false}\n"
        "- {config_name: b, data_files: b.csv, default: true}",
        "configs: [{config_name: a, data_files: a.csv}, {config_name: b, data_files: b.csv}]\n"
        "dataset_info: {config_name: b}",
        "configs:\n- &a {config_name: a, data_files: b.csv}\n- {<<: *a, config_name: default}",
    ],
)
def test_the_default_config(hub, oracle, card):
    hub.push(files := repository(FILES, card))
    assert paths() == oracle(files)["train"] == ["b.csv"]


def test_a_separate_yaml_file_overrides_the_card(hub, oracle):
    files = repository(FILES, "configs: [{config_name: default, data_files: a.csv}]")
    files[".huggingface.yaml"] = b"configs: [{config_name: default, data_files: b.csv}]"
    hub.push(files)
    assert paths() == oracle(files)["train"] == ["b.csv"]


CARD = "---\nconfigs:\n- config_name: default\n  data_files: b.csv\n---\n\nText\n---\n"


@pytest.mark.parametrize(
    "card",
    [
        CARD.replace("\n", "\r\n").encode(),
        CARD.encode("utf-8-sig"),
        CARD.encode("utf-16"),
        f"\n\n{CARD}caf\xe9".encode("latin-1"),
        CARD.replace("---\n", "--- \n").encode(),
        CARD.partition("\n\n")[0].encode(),
        CARD.encode() + b"long " * 1000,
    ],
    ids=range(7),
)
def test_a_card_as_editors_save_it(hub, card):
    hub.push(repository("a.csv b.csv") | {"README.md": card})
    assert paths() == ["b.csv"]


@pytest.mark.parametrize("card", [b"", b"# Title\n---\nconfigs: 1\n---\n", b"---\n---\n"])
def test_a_card_without_metadata(hub, card):
    hub.push(repository("a.csv") | {"README.md": card})
    assert paths() == paths("default") == ["a.csv"]


def test_names_that_yaml_would_take_for_other_values(hub):
    names = ["no", "01", "2024-01-01", "1.10"]
    card = "".join(f"\n- {{config_name: {n}, data_dir: {n}}}" for n in names)
    hub.push(repository([f"{n}/a.csv" for n in names], f"configs:{card}"))
    assert [paths(name) for name in names] == [[f"{name}/a.csv"] for name in names]


@pytest.mark.parametrize(
    ("names", "glob", "expected"),
    [
        ("a.csv eval.py train.sh", None, "a.csv"),
        ("a.CSV b.Csv _SUCCESS a.CSV.crc _temporary/c.csv", None, "a.CSV b.Csv"),
        ("1.mp4 2.webm 3.webm", None, "1.mp4 2.webm 3.webm"),
        ("1.jpg 2.avif", None, "1.jpg 2.avif"),
        ("a.json x.tfrecord-0-of-2 x.tfrecord-1-of-2", None, "x.tfrecord-0-of-2 x.tfrecord-1-of-2"),
        ("1.npy 2.npy make.py", None, "1.npy 2.npy"),
        ("d/1.npy d/2 d/make.py", "d/*", "d/1.npy d/2"),
        ("d/1.npy d/2.csv", "['d/*.npy', 'd/*']", "d/1.npy d/2.csv"),
        ("d/e/1.csv f.csv", "d/", "d/e/1.csv"),
        ("a[1].csv b#%20.csv", "['a[1].csv', 'b#%20.csv']", "a[1].csv b#%20.csv"),
    ],
)
def test_data_that_datasets_would_drop_or_refuse(hub, names, glob, expected):
    hub.push(repository(names, glob and f"configs: [{{config_name: c, data_files: {glob}}}]"))
    assert paths() == expected.split()
    assert list(ap.hub("own/set").read_bytes()) == [b"x"] * len(expected.split())


@pytest.mark.parametrize("card", [None, "configs: [{config_name: c, data_files: '*'}]"])
def test_files_that_are_left_out_for_their_format_are_logged(hub, caplog, card):
    hub.push(repository("a.csv b.npy c.npy LICENSE make.py", card))
    assert paths() == ["a.csv"]
    assert "leaves out 2 of the files of own/set" in caplog.text
    assert "'b.npy'" in caplog.text


TWO = "configs: [{config_name: en, data_dir: en}, {config_name: de, data_files: 'de/*'}]"


@pytest.mark.parametrize(
    ("card", "config", "split", "message"),
    [
        (TWO, None, "train", "no default config. Pass config= one of: 'en', 'de'"),
        (TWO, "EN", "train", "no config 'EN'. Pass config= one of: 'en', 'de'"),
        (TWO, "de", "test", "no split 'test' in its config 'de'. Pass split= one of: 'train'"),
        (TWO, "en", "train[:5%]", r"one of: 'test', 'train', 'validation'.* take\(\)"),
        (None, "en", "train", "no config 'en'. Pass config= one of: 'default'"),
        (TWO.replace("}", ", default: true}"), None, "train", "several default.*'en', 'de'"),
        (TWO.replace("de/*", "de/9.csv"), "de", "train", "names the file 'de/9.csv'"),
        (TWO.replace("de/*", "fr/*"), "de", "train", "'train' of own/set has no data files"),
        (TWO.replace("dir: en", "dir: fr"), "en", "train", "has no data files"),
    ],
)
def test_errors_list_the_choices(hub, card, config, split, message):
    hub.push(repository(FILES, card))
    with pytest.raises(ap.StorageError, match=message):
        paths(config, split=split)


def test_of_very_many_configs_the_nearest_come_first(hub):
    card = "".join(f"\n- {{config_name: c{n}, data_dir: d}}" for n in [*range(1000), "_Latn"])
    hub.push(repository("d/a.csv", f"configs:{card}"))
    with pytest.raises(ap.StorageError, match=r"one of: 'c_Latn', .* and 801 more"):
        paths("c_latn")


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("configs: [a", "not valid"),
        ("configs: !!python/name:os.getcwd", "not valid"),
        ("- a", "not a mapping"),
        ("configs: [a, b]", "each with a `config_name`"),
        ("configs: [{config_name: a, data_dir: [x]}]", "`data_dir` must be"),
        ("configs: [{config_name: a, data_files: {train: a.csv}}]", "`data_files` must be"),
        ("configs: [{config_name: a, data_files: [{split: x}]}]", "`data_files` must be"),
        ("configs: [{config_name: a, data_files: [&s {split: x, path: a}, *s]}]", "'x' twice"),
        ("configs: [{config_name: a, data_files: ../b/a.csv}]", "outside the repository"),
        ("configs: [{config_name: a, data_files: 'hf://datasets/a/b/c'}]", "outside the repos"),
        ("configs: [{config_name: a, data_files: '**.csv'}]", "must stand alone"),
        pytest.param("a: " + "[" * 500 + "]" * 500, "nested over 100 deep", id="deep"),
        pytest.param("#" * (16 << 20), "over 16 MiB", id="large"),
    ],
)
def test_a_damaged_card_is_a_format_error(hub, card, message):
    hub.push(repository("a.csv", card))
    with pytest.raises(ap.FormatError, match=f"{ROOT}README.md .*{message}.*ap.files"):
        paths()


def test_a_cut_card_is_a_format_error(hub):
    hub.push(repository("a.csv b.csv") | {"README.md": CARD.encode()[:40]})
    with pytest.raises(ap.FormatError, match="no closing ---"):
        paths()


@pytest.mark.parametrize("card", [None, "configs: [en, de]", "configs: [{config_name: en}]"])
@pytest.mark.parametrize("names", ["set.py", "set.py urls.json"])
def test_a_loading_script_is_an_error_that_names_the_way_out(hub, names, card):
    hub.push(repository(names, card))
    with pytest.raises(ap.StorageError, match=r'script, set\.py.*revision="refs/convert/parquet"'):
        paths()


def test_a_card_that_names_files_outranks_a_script(hub):
    hub.push(repository("set.py a.csv", "configs: [{config_name: c, data_files: a.csv}]"))
    assert paths() == ["a.csv"]


def test_the_parquet_copy_keeps_its_configs_apart(hub):
    parts = [f"en/train-part{n}/0000.parquet" for n in (0, 2, 10)]
    names = [*parts, "en/test/0000.parquet", "de/partial-train/0000.parquet", ".gitattributes"]
    copy = {"revision": "refs/convert/parquet"}
    hub.push(repository(names), branch=copy["revision"])
    assert paths("en", **copy) == parts
    assert paths("en", split="test", **copy) == ["en/test/0000.parquet"]
    for config, choices in [(None, "'de', 'en'"), ("fr", "'de', 'en'"), ("de", "'partial-train'")]:
        with pytest.raises(ap.StorageError, match=f"one of: {choices}"):
            paths(config, **copy)
    hub.push(repository("plain_text/train/0000.parquet"), branch=copy["revision"])
    assert list(ap.hub("own/set", **copy).read_bytes()) == [b"x"]
