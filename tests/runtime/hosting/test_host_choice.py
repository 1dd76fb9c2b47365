"""Where `host="auto"` runs a pipeline, and what `graph()` and `stats()` say about it."""

import asyncio
import collections
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import fsspec
import numpy as np
import psutil
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from helpers import plain, run_script, write_shards

import asyncpipe as ap


@dataclass
class Record:
    number: int


class Squares:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index * index


class Mine(LocalFileSystem):
    protocol = "mine"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("mine://"))


async def later(n):
    return n


def numbers():
    return ap.source(range(6))


def in_workers(pipe):
    return pipe.map(repr, executor="process", concurrency=1)


def has_a_host(loader):
    before = set(psutil.Process().children())
    with loader:
        items = plain(list(loader))
        commands = [" ".join(each.cmdline()) for each in set(psutil.Process().children()) - before]
    return any("runtime.host" in command for command in commands), items


@pytest.fixture
def shards(tmp_path):
    write_shards(tmp_path, [3, 3])
    return ap.files(tmp_path / "*.tar")


@pytest.fixture
def memory_file():
    fs = fsspec.filesystem("memory")
    fs.pipe("/host-choice/a", b"kept here")
    yield "memory://host-choice/a"
    fs.rm("/host-choice", recursive=True)


@pytest.fixture
def mine():
    fsspec.register_implementation("mine", Mine, clobber=True)
    yield
    del sys.modules["fsspec.registry"]._registry["mine"]


MOVES = {
    "readers": lambda shards, _: shards.shuffle().read_tar().shuffle(4).select("cls").batch(2),
    "a process map": lambda *_: (
        numbers().map(lambda n: n + 1, executor="process").batch(2).collate()
    ),
    "a fused collate function": lambda *_: in_workers(numbers()).batch(2).collate(lambda b: b[0]),
    "a dataset": lambda *_: ap.source(Squares()).shuffle().batch(2).collate(),
    "a tuple of pairs": lambda *_: ap.source(((1, "a"), (2, "b"))).batch(2).collate(),
    "strings in buckets": lambda *_: ap.source(("a", "bb", "c")).bucket(len, size=2),
    "a tuple of paths": lambda _, folder: ap.source((folder / "0.tar",)).read_bytes(),
    "a decoder of one's own": lambda shards, _: shards.read_tar().decode({"bin": lambda b: b[0]}),
    "a cache of a reader": lambda shards, folder: shards.read_tar().cache(folder / "cache"),
}
STAYS = {
    "inline": (lambda: numbers().map(lambda n: n), "calls a function of yours"),
    "a builtin": (lambda: numbers().map(str), "calls a function of yours"),
    "thread": (lambda: numbers().map(abs, executor="thread"), "calls a function of yours"),
    "async": (lambda: numbers().map(later), "calls a function of yours"),
    "flat_map": (lambda: ap.source(["a b"]).flat_map(str.split), "calls a function of yours"),
    "a handler": (
        lambda: numbers().map(abs, executor="process", on_error=[].append),
        "calls a function of yours",
    ),
    "a key": (lambda: numbers().bucket(lambda n: n + 1, size=2), "calls a function of yours"),
    "collate": (lambda: numbers().batch(2).collate(sum), "calls a function of yours"),
    "an iterator": (lambda: ap.source(lambda: iter(range(3))), "is an iterable of yours"),
    "materialize": (lambda: in_workers(numbers()).materialize(), "keeps its items in this"),
    "objects": (lambda: ap.source([{"a": 1}]).batch(1), "this process may change"),
    "classes": (lambda: in_workers(ap.source([Record(1)])), "this process may change"),
    "a tensor": (lambda: ap.source(torch.ones(4, 2)).batch(2).collate(), "this process may change"),
    "much data": (lambda: in_workers(ap.source([bytes(65 << 20)]).take(0)), "over 64 MB to copy"),
    "a sampler": (
        lambda: numbers().sample(torch.utils.data.SequentialSampler(range(6))),
        "holds objects of torch",
    ),
    "an array": (lambda: ap.source(np.ones((4, 2))).batch(2).collate(), "this process may change"),
    "a join's values": (
        lambda: (
            ap.source([{"k": 1}]).map(dict, executor="process").join({1: []}, key="k", into="v")
        ),
        "this process may change",
    ),
    "nested pipelines": (
        lambda: numbers().flat_map(lambda n: ap.source([n]).map(str), executor="process"),
        "may give pipelines",
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_to_torch_takes_a_process_if_none_of_the_users_code_would_run_here(name, shards, tmp_path):
    pipe = MOVES[name](shards, tmp_path)
    assert "to_torch() runs it in a host process, since none of your code" in pipe.graph()
    hosted, items = has_a_host(pipe.to_torch())
    assert hosted
    assert has_a_host(pipe.to_torch(host="here")) == (False, items)


@pytest.mark.parametrize("name", STAYS)
def test_it_stays_here_otherwise_and_says_why(name):
    build, reason = STAYS[name]
    dataset = build().to_torch()
    assert not has_a_host(dataset)[0]
    for graph in (build().graph(), dataset.graph(), dataset.graph("mermaid")):
        assert " here, since " in graph
        assert reason in graph


def test_a_plain_loader_stays_here_and_so_does_debugging():
    pipe = in_workers(numbers())
    assert not has_a_host(loader := pipe.loader())[0]
    assert "here, since a plain loader()" in loader.graph()
    assert not has_a_host(loader := pipe.to_torch(host="process", debug=True))[0]
    assert "here, since you passed debug=True" in loader.graph()
    assert has_a_host(loader := pipe.loader(host="process"))[0]
    assert "in a host process, since you asked for it" in loader.graph()


def test_a_memory_map_of_any_size_is_not_a_copy(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(300, 1 << 20))
    rows[1, 0] = 7
    pipe = ap.source(rows, verify=False).take(2).batch(2).collate(pad=0)
    assert "in a host process" in pipe.graph()
    assert next(iter(pipe.to_torch()))[:, 0].tolist() == [0, 7]


def test_the_rows_of_a_memory_map_stay_views_of_it(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(4, 3))
    with ap.source(rows).shuffle().batch(2).to_torch() as dataset:
        assert "views of a memory map" in dataset.graph()
        for batch in dataset:
            for row in batch:
                row += 1
    assert rows.sum() == 12
    assert "in a host process" in ap.source(rows).map(np.sum, executor="process").graph()


def test_files_in_memory_keep_it_here_also_if_only_the_items_name_them(memory_file):
    for source in (
        ap.files(memory_file),
        ap.files(f"simplecache::{memory_file}"),
        ap.source((memory_file,)),
    ):
        dataset = source.read_bytes().to_torch()
        assert has_a_host(dataset) == (False, [b"kept here"])
        assert "memory://, which only this process has" in dataset.graph()


def test_files_that_are_put_in_memory_after_the_first_epoch_are_found(tmp_path):
    (tmp_path / "a").write_bytes(b"on disk")
    urls, fs = [str(tmp_path / "a")], fsspec.filesystem("memory")
    with ap.source(urls).read_bytes().to_torch() as dataset:
        assert list(dataset) == [b"on disk"]
        fs.pipe("/late", b"in memory")
        urls[0] = "memory://late"
        try:
            assert list(dataset) == [b"in memory"]
        finally:
            fs.rm("/late")


def test_a_registered_filesystem_keeps_it_here_and_goes_along_if_asked(mine, tmp_path):
    (tmp_path / "a").write_bytes(b"mine")
    pipe = ap.files(f"mine://{tmp_path}/a").read_bytes()
    assert "here, since 'files' may read mine://" in pipe.graph()
    assert has_a_host(pipe.to_torch()) == (False, [b"mine"])
    assert has_a_host(pipe.to_torch(host="process")) == (True, [b"mine"])


def test_fsspecs_defaults_reach_the_host(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"timeout": 7, "params": {"from": "conf"}})
    server.objects["/a?from=conf"] = server.objects["/a"] = b"data"
    pipe = ap.files(f"{server.url}/a").read_bytes()
    assert has_a_host(pipe.to_torch(host="here")) == (False, [b"data"])
    here, server.requests = [each.path for each in server.requests], []
    assert has_a_host(pipe.to_torch()) == (True, [b"data"])
    assert [each.path for each in server.requests] == here


def test_a_change_to_a_list_or_a_table_within_an_epoch_is_seen():
    rows, table = [0] * 5000, {0: "old"}
    for pipe, change, new in [
        (ap.source(rows), lambda: rows.__setitem__(-1, 1), 1),
        (
            ap.source(range(5000))
            .map(lambda n: {"k": 0}, executor="process")
            .join(table, key="k", into="v"),
            lambda: table.update({0: "newer"}),
            "newer",
        ),
    ]:
        with pipe.to_torch() as dataset:
            items = iter(dataset)
            next(items)
            change()
            assert str(new) in str(list(items)[-1])


def test_a_dataloaders_worker_takes_no_host():
    pipe = ap.source(range(1)).map(lambda _: psutil.Process().parents()[2].pid, executor="process")
    loader = torch.utils.data.DataLoader(pipe.to_torch(), batch_size=None, num_workers=1)
    assert list(loader) == [os.getpid()]  # Above the fork server and the DataLoader's worker.


def test_what_can_never_move_is_refused_with_the_reason(memory_file):
    with ThreadPoolExecutor(1) as pool:
        for pipe, reason in [
            (ap.source(asyncio.Queue()), "reads a queue of this process"),
            (numbers().map(abs, executor=pool), "runs in a pool of this process"),
            (ap.files(memory_file), "reads memory://"),
            (ap.files("/dev/stdin"), "reads /dev/stdin"),
        ]:
            with pytest.raises(ValueError, match=f'{reason}.*Pass host="here"'):
                pipe.loader(host="process")
    with pytest.raises(
        ap.WorkerError, match=r"(?s)'source'.*is a generator.*a function that makes"
    ):
        list(ap.source(n for n in range(3)).loader(host="process"))


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_files_in_memory_that_only_the_items_name_are_refused_and_not_skipped(memory_file, chain):
    urls = ap.source([chain]).map(lambda start: start + memory_file)
    for pipe in urls.read_bytes(on_error="skip"), urls.read_lines(on_error="skip"):
        with pytest.raises(ap.Error, match=r'memory:// is not shared.*host="here"'):
            list(pipe.loader(host="process"))


@pytest.mark.parametrize(("host", "error"), [("Process", ValueError), (None, TypeError)])
def test_another_host_is_refused(host, error):
    with pytest.raises(error, match='host must be "auto", "here", "process" or a RayHost'):
        numbers().to_torch(host=host)


def test_the_advice_says_to_move_a_pipeline_that_competes_with_the_step():
    def spin(n):
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            collections.Counter(range(50))
        return n

    def advice(fn, **options):
        with ap.source(range(70)).map(fn).to_torch(**options) as dataset:
            for _ in dataset:
                time.sleep(0.03)
            return dataset.stats().advice

    assert "since 'map(spin)' calls a function of yours outside the workers: " in advice(spin)
    assert 'host="process"' not in advice(abs)
    assert 'host="process"' not in advice(spin, host="process")


def test_it_runs_here_if_no_host_can_start(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with numbers().batch(4).to_torch() as dataset:
        assert list(dataset) == [[0, 1, 2, 3], [4, 5]]
        assert "here, since its host exited with status 1 as it started" in dataset.graph()
    assert "The pipeline runs here" in caplog.text


def test_what_reads_urls_that_only_this_process_has_stays_here(memory_file, tmp_path):
    assert list(ap.source((memory_file,)).map(ap.read).to_torch()) == [b"kept here"]
    (tmp_path / "lines").write_text("a\nb\n")
    with (tmp_path / "lines").open() as file:
        pipe = ap.source((f"/dev/fd/{file.fileno()}",)).read_lines()
        assert has_a_host(pipe.to_torch()) == (False, ["a", "b"])


def test_an_arrow_extension_type_keeps_parquet_here(tmp_path):
    source = """
        import pyarrow as pa
        pipe = ap.files("a.parquet").read_parquet()
        print("host process" in pipe.graph())
        class Tenths(pa.ExtensionType):
            pass
        print("Arrow extension types" in pipe.graph())
    """
    assert run_script(tmp_path, source) == "True\nTrue\n"
