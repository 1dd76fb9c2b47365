"""A resume notices that a file which it rereads through `read_bytes` has changed."""

import asyncio
import itertools
import os
from pathlib import Path

import pytest
from helpers import check_strictly, record

import asyncpipe as ap

REREADS = {
    "buffer": lambda p: p.read_bytes().shuffle(4),
    "decoded": lambda p: p.read_bytes().map(bytes.upper, executor="process").shuffle(4),
    "bucket": lambda p: p.read_bytes().bucket(len, size=2, buffer=8),
    "flat_map": lambda p: p.read_bytes().flat_map(bytes.split),
    "nested": lambda p: ap.source([0]).flat_map(lambda _: p.read_bytes()),
    "nested reader": lambda p: ap.source([0]).flat_map(lambda _: p.read_lines()),
    "field": lambda p: p.map(lambda f: {"a": f}).read_bytes(field="a").shuffle(4),
}


@pytest.mark.parametrize("name", REREADS)
@pytest.mark.parametrize("remote", [False, True])
def test_other_bytes_are_refused_and_a_copy_is_not(name, remote, tmp_path, server):
    clock = itertools.count()

    def write(text):
        for n in range(8):
            (tmp_path / str(n)).write_text(f"{text} {n}")
            os.utime(tmp_path / str(n), (next(clock),) * 2)
        urls = [server.put(str(n), f"{text} {n}".encode()) for n in range(8)]
        return REREADS[name](ap.files(urls if remote else tmp_path))

    with write("old").loader() as loader:
        items, _, states = record(loader)
        if name != "nested reader":  # Readers go by a file's modification time.
            write("old")
        loader.load_state_dict(states[1])
        assert list(loader) == items[1:]
        write("new")
        loader.load_state_dict(states[1])
        with pytest.raises(ap.StateError, match="has changed"):
            list(loader)


def test_a_cache_that_is_made_again_from_other_files_is_refused(tmp_path):
    (path := tmp_path / "a").write_text("old")
    pipe = ap.files([path] * 8).read_bytes().cache(tmp_path / "cache").shuffle(4)
    with pipe.loader() as loader:
        state = record(loader)[2][1]
        path.write_text("longer")
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match=r"other items|has changed"):
            list(loader)
        path.write_text("old")
        loader.load_state_dict(state)
        assert list(loader) == [b"old"] * 7


def test_states_are_the_same_on_every_executor(tmp_path):
    for n in range(5):
        (tmp_path / str(n)).write_text(str(n))
    got = check_strictly(lambda on: on.map(ap.files(tmp_path).read_bytes(), int).shuffle(3))
    assert sorted(got) == list(range(5))


def read_text(file):
    return Path(file.url).read_text()


OPENERS = {
    "map": lambda p: p.map(read_text),
    "collate": lambda p: p.batch(1).collate(lambda files: read_text(files[0])),
}


@pytest.mark.parametrize("name", OPENERS)
def test_a_file_that_a_function_opens_is_held_to_its_size(name, tmp_path):
    for n in range(8):
        (tmp_path / str(n)).write_text("old")
    pipe = OPENERS[name](ap.files(tmp_path).shuffle()).shuffle(4)
    state = record(pipe.loader())[2][1]
    for n in range(8):
        (tmp_path / str(n)).write_text("longer")
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match="has changed"):
            list(loader)


def test_an_unordered_map_uses_no_result_twice_so_its_files_may_change(tmp_path):
    for n in range(4):
        (tmp_path / str(n)).write_text("old")

    async def first_is_slow(file):
        await asyncio.sleep(0.2 * file.url.endswith("0"))
        return read_text(file)

    pipe = ap.files(tmp_path).map(first_is_slow, ordered=False)
    state = record(pipe.loader())[2][1]
    for n in range(4):
        (tmp_path / str(n)).write_text("longer")
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        assert list(loader) == ["longer"] * 3


def test_a_joined_table_that_has_changed_is_refused(tmp_path):
    def joined(text):
        (tmp_path / "labels").write_text(text)
        table = ap.files(tmp_path / "labels").read_lines().map(str.split)
        return ap.source(["a", "b"]).join(table, key=str).loader()

    state = record(joined("a cat\nb dog"))[2][1]
    (same := joined("a cat\nb dog")).load_state_dict(state)
    assert list(same) == [("b", "dog")]
    (other := joined("a dog\nb cat")).load_state_dict(state)
    with pytest.raises(ap.StateError, match="a table with the checksum"):
        list(other)
