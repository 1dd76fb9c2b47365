"""Hidden names and writers' markers in folders, and the states that were saved with them."""

import json
import zipfile

import pytest
from helpers import ROOT, record, tar_bytes, through_json
from released_folders import pipelines, put_files
from stores import on

import asyncpipe as ap
from asyncpipe.cli import main

DATA = [
    "_DSC0001.JPG",
    "_metadata.csv",
    "_raw/a",
    "_started_running.jpg",
    "a.crc.txt",
    "sub/_SUCCESS/b",
]
LEFT_OUT = [
    *(".DS_Store", ".ipynb_checkpoints/a", "sub/.part-0.crc", "sub/.git/.keep", "__MACOSX/a"),
    *("_SUCCESS", "_temporary/0/a", "_committed_123", "_started_123", "_metadata"),
    *("sub/_common_metadata", "sub_$folder$", "Thumbs.db", "sub/Desktop.ini", "a.crc"),
]
RELEASED = json.loads((ROOT / "tests/fixtures/state-2-hidden.json").read_text())
EVERY_STORE = on(
    "local", "memory", "http", "moto-obstore", "gcs", "azure", quick=["local", "memory"]
)


def put(folder, objects):
    for name, data in objects.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@EVERY_STORE
def test_folders_and_wildcards_leave_them_out_unless_they_are_spelled(store):
    store.put(**dict.fromkeys(DATA + LEFT_OUT, b"x"))
    expected = {
        "": DATA,
        "**": DATA,
        "*": [name for name in DATA if "/" not in name],
        "*/*": ["_raw/a"],
        "s*/": ["sub/_SUCCESS/b"],
        "**/*.crc": ["a.crc"],
        "**/.*": [".DS_Store", "sub/.part-0.crc"],
        ".ipy*/*": [".ipynb_checkpoints/a"],
        "_S*": ["_SUCCESS"],
        "*/Desktop.ini": ["sub/Desktop.ini"],
        "_temporary/": ["_temporary/0/a"],
        ".ipynb_checkpoints/": [".ipynb_checkpoints/a"],
        "_SUCCESS": ["_SUCCESS"],
        "{.DS_Store,Thumbs.db}": [".DS_Store", "Thumbs.db"],
    }
    found = {pattern: store.names(pattern) for pattern in expected}
    assert found == expected
    assert list(store.files("sub/.part-0.crc").read_bytes()) == [b"x"]


@EVERY_STORE
def test_a_folder_with_nothing_else_says_so(store):
    store.put(**{"a/_SUCCESS": b"", "b/_temporary/0/part-0": b"x"})
    for pattern, name in (("a/", "_SUCCESS"), ("a/*", "_SUCCESS"), ("b/", "_temporary")):
        with pytest.raises(ap.StorageError, match=f"apart from hidden .* such as '{name}'"):
            store.names(pattern)


def test_a_hidden_folder_is_not_entered(server):
    for name in ("data/a", "data/.git/b"):
        server.put(name, b"")
    assert len(list(ap.files(f"{server.url}/data/"))) == 1
    assert [request.path for request in server.requests] == ["/data/"]


@on("local", "memory")
def test_image_folder_keeps_a_class_that_has_only_a_hidden_file(store):
    store.put(**dict.fromkeys(["_temporary/a.jpg", "ant/.keep", "bee/_1.jpg", "bee/._1.jpg"], b"x"))
    (sample,) = ap.image_folder(store.root)
    assert (sample["label"], sample["image"].url[-10:]) == (1, "bee/_1.jpg")


def test_the_command_line_leaves_them_out(tmp_path, capsys):
    put(tmp_path, {"a.jsonl": b"1\n", "._a.jsonl": b"\0\5\x16\7", "_SUCCESS": b""})
    assert main(["verify", str(tmp_path)]) == 0
    assert "1 good sample from 1 file" in capsys.readouterr().out


def test_an_extracted_archive_leaves_them_out(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("a.jsonl", ".ipynb_checkpoints/a.jsonl", "__MACOSX/._a.jsonl", "_SUCCESS"):
            archive.writestr(name, "1\n")
    files = ap.files(tmp_path / "a.zip").download(tmp_path / ".copies", extract=True)
    assert list(files.read_jsonl()) == [1]


def test_the_dot_that_starts_a_tars_paths_hides_nothing(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("./0/1.bin", b"1"), ("./0/._1.bin", b"2")]))
    assert list(ap.files(f"tar://**/*.bin::{tmp_path}/a.tar").read_bytes()) == [b"1"]


def test_a_new_marker_spoils_neither_a_state_nor_a_cache(tmp_path):
    put(tmp_path / "data", {"a": b"1\n2\n"})
    pipe = ap.files(tmp_path / "data").read_jsonl().cache(tmp_path / "cache")
    state = record(pipe.loader())[2][1]
    put(tmp_path / "data", {".DS_Store": b"?"})
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        assert list(loader) == [2]
        assert loader.stats()["read_jsonl"].items == 0


def loaded(name, state, rank=0, world_size=1, **options):
    put_files()
    loader = pipelines()[name].loader(rank=rank, world_size=world_size, **options)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("name", [name for name in RELEASED if name != "fails"])
def test_a_released_state_finishes_its_epoch_and_the_next_has_no_markers(name):
    for place, run in zip([(0, 1), (0, 2), (1, 2)], RELEASED[name], strict=True):
        with loaded(name, run["state"], *place) as loader:
            rest, _, states = record(loader)
            between = through_json(loader.state_dict())
            following = list(loader)
        assert rest == run["items"][2:]
        assert list(loaded(name, states[len(rest) // 2], *place)) == rest[len(rest) // 2 :]
        assert list(loaded(name, between, *place)) == following
        with pipelines()[name].loader(seed=3, rank=place[0], world_size=place[1]) as fresh:
            fresh.set_epoch(1)
            assert list(fresh) == following


@pytest.mark.parametrize("name", ["shuffled", "indexed", "skips"])
def test_released_states_resume_on_another_world_size(name):
    runs = RELEASED[name][1:]
    states = [run["state"] for run in runs]
    rests = [item for rank in range(3) for item in loaded(name, states, rank, 3)]
    assert sorted(rests) == sorted(item for run in runs for item in run["items"][2:])


def test_the_length_is_that_of_the_epoch_at_hand():
    with loaded("indexed", RELEASED["indexed"][0]["state"]) as loader:
        assert (len(loader), len(list(loader)), len(loader)) == (7, 5, 5)


def test_a_head_start_keeps_the_old_list_out_of_the_next_epoch():
    with loaded("concat", RELEASED["concat"][0]["state"], head_start=True) as loader:
        list(loader)
        items, _, states = record(loader)
    assert list(loaded("concat", states[1])) == items[1:] == [21, 22, 23, *range(15)]


def test_a_marker_that_ended_the_released_pass_is_passed_over():
    (run,) = RELEASED["fails"]
    assert len(run["items"]) == 3
    assert list(loaded("fails", run["state"])) == ["0-2", *(f"{n // 3}-{n % 3}" for n in range(15))]
