"""Memory maps, shared tensors and multiprocessing's values in a pipeline's worker processes."""

import ctypes
import importlib
import mmap
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import psutil
import pytest
import torch

import asyncpipe as ap
from asyncpipe.engine.context import shared_inputs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere they are copied")

COUNT = 5000  # Of int32, which is several pages.


def in_a_worker(fn, items=(0,), executor="process"):
    return ap.source(list(items)).map(fn, executor=executor, concurrency=1)


def file_behind(address):
    with open("/proc/self/maps") as maps:
        for span, *_, path in (line.rstrip("\n").split(maxsplit=5) for line in maps):
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= address < end:
                return path
    return None


@pytest.fixture
def path(tmp_path):
    np.arange(COUNT, dtype=np.int32).tofile(path := tmp_path / "all tokens.bin")
    return path


@pytest.fixture(autouse=True)
def _helpers_travel_by_value():
    """Or each worker would import this module, and torch with it."""
    cloudpickle = importlib.import_module("cloudpickle")
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def describe(array):
    kept = [getattr(array, name, None) for name in ("filename", "offset", "mode")]
    layout = type(array), array.dtype, array.strides, array.flags.writeable
    return array.tolist(), layout, kept, file_behind(array.ctypes.data)


def test_every_view_of_a_map_is_the_same_file_in_the_worker(path, tmp_path):
    np.save(saved := tmp_path / "saved.npy", np.asfortranarray(np.arange(12.0).reshape(3, 4)))
    arrays = [np.load(saved, mmap_mode="r")]
    for mode in ("r", "r+", "c"):
        whole = np.memmap(path, np.int32, mode)
        later = np.memmap(path, ">u2", mode, offset=4100, shape=(20, 30))
        arrays += [
            whole,
            whole[1234:1300],
            whole[::-7],
            np.asarray(whole)[5:],
            later.T,
            later[3, ::2],
        ]
        arrays += [np.lib.stride_tricks.sliding_window_view(later[0], 4), whole[:0], whole[:9] + 1]
        arrays += [np.frombuffer(whole.base, [("a", "i2"), ("b", "i2")], 9).view(np.recarray)]
    (found,) = in_a_worker(lambda _: list(map(describe, arrays)))
    for array, theirs in zip(arrays, found, strict=True):
        ours = describe(array)
        is_mapped = array.size and ours[-1].startswith(str(tmp_path))
        assert theirs == ours if is_mapped else theirs[0] == ours[0]


def test_a_map_far_larger_than_memory_is_not_read_by_any_epoch(tmp_path):
    with open(huge := tmp_path / "huge.bin", "wb") as file:
        file.truncate(1 << 40)

    class Tokens:
        def __init__(self):
            self.tokens = np.memmap(huge, np.uint16, "r+")
            self.documents = [np.asarray(self.tokens[n << 20 :]) for n in range(2000)]

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.tokens[-1 - index :][:1]

    pipe = ap.source(data := Tokens(), concurrency=1)
    assert not pipe.check().unpicklable
    with pipe.loader() as loader:
        for data.tokens[-1] in (3, 4):
            last, before = loader
            assert (last.tolist(), before.tolist()) == ([data.tokens[-1]], [0])
    maps = psutil.Process().memory_maps()
    assert sum(each.rss for each in maps if each.path == str(huge)) < 16 << 20


@pytest.mark.parametrize("view", [np.asarray, torch.from_numpy])
def test_a_source_over_a_view_of_a_large_map_is_checked_without_reading_it(tmp_path, view):
    whole = np.memmap(tmp_path / "huge.bin", np.uint8, "w+", shape=(1 << 26, 1 << 10))
    whole.base.madvise(mmap.MADV_RANDOM)
    with ap.source(view(whole)).loader() as loader:
        next(iter(loader))
        state = loader.state_dict()
        loader.load_state_dict(state)
        assert len(next(iter(loader))) == 1 << 10
        whole[0] = 1
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match="other items"):
            next(iter(loader))
    maps = psutil.Process().memory_maps()
    assert sum(each.rss for each in maps if each.path == str(whole.filename)) < 1 << 30


def test_a_large_array_is_the_same_source_whether_or_not_it_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncpipe.ops.sources.lists._LARGE_ARRAY", 1 << 20)
    np.save(tmp_path / "a.npy", loaded := np.arange(1 << 21, dtype=np.int32))
    forms = [loaded, mapped := np.load(tmp_path / "a.npy", mmap_mode="r"), np.asarray(mapped)]

    def second(array, state=None):
        with ap.source(array).loader() as loader:
            if state:
                loader.load_state_dict(state)
            return next(iter(loader)), loader.state_dict()

    states = [second(each)[1] for each in forms]
    assert [second(each, state)[0] for each in forms for state in states] == [1] * 9
    compared = [shared_inputs(dict(state["inputs"])) for state in states]
    assert compared[0]
    assert compared == compared[:1] * 3  # By ranks.
    loaded[5000] = 0  # Between two blocks.
    with pytest.raises(ap.StateError, match="other items"):
        second(loaded, states[0])


def test_rows_of_a_read_only_map_come_back_writable_and_collate(path):
    rows = np.memmap(path, np.int32, "r").reshape(-1, 10)
    pipe = in_a_worker(lambda n: rows[n], range(2))
    assert all(row.flags.writeable for row in pipe)
    (batch,) = pipe.batch(2).collate(to="numpy")
    assert batch.tolist() == rows[:2].tolist()


def test_writes_reach_the_file_unless_the_map_is_copy_on_write(path):
    shared, private = np.memmap(path, np.int32, "r+"), np.memmap(path, np.int32, "c")
    private[[0, 2047, 2048, -1]] = -1

    def write(_):
        seen = np.flatnonzero(private < 0).tolist()
        shared[3500], private[1] = 7, 9
        shared.flush()
        return seen, file_behind(private.ctypes.data)

    with in_a_worker(write).loader() as loader:
        assert list(loader) == [([0, 2047, 2048, COUNT - 1], str(path))]
        private[0], private[4000] = 0, -1
        assert list(loader) == [([2047, 2048, 4000, COUNT - 1], str(path))]
    assert (np.fromfile(path, np.int32)[[0, 1, 3500]].tolist(), private[1]) == ([0, 1, 7], 1)


@pytest.mark.parametrize("fate", ["deleted", "replaced", "renamed"])
def test_workers_get_the_file_that_was_mapped_whatever_has_its_name(path, tmp_path, fate):
    early, late = (
        np.memmap(path, np.int32, "r"),
        np.memmap(tmp_path / "late", np.int32, "w+", shape=9),
    )
    late[7] = 7

    def lose(file):
        file.rename(f"{file}.old") if fate == "renamed" else file.unlink()
        if fate != "deleted":
            file.write_bytes(bytes(4 * COUNT))

    def look(_):
        if not (tmp_path / "died").exists():  # Its replacement starts after the epoch has.
            (tmp_path / "died").touch()
            lose(tmp_path / "late")
            os._exit(1)
        return [(each[7], file_behind(each.ctypes.data)[:4]) for each in (early, late)]

    lose(path)
    assert list(in_a_worker(look)) == [[(7, str(path)[:4])] * 2]


def test_an_mmap_and_a_memoryview_of_it(path):
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 8192, access=mmap.ACCESS_READ, offset=mmap.PAGESIZE)
    memory.seek(8)
    view = memoryview(memory)[4:12].cast("i")
    (found,) = in_a_worker(lambda _: (len(memory), memory.read(4), view.tolist()))
    assert found == (8192, memory.read(4), view.tolist())
    nameless = mmap.mmap(-1, 10)
    with pytest.raises(ap.WorkerError, match=r"'nameless' is a mmap.*RawArray"):
        list(in_a_worker(lambda _: nameless[0]))


def test_large_or_writable_items_are_not_copied(path, tmp_path):
    with open(large := tmp_path / "large.bin", "wb") as file:
        file.truncate(1 << 36)
    out = np.memmap(path, np.int32, "r+")

    def fill(part):
        if part.flags.writeable:
            part[:] = -1
        return file_behind(part.ctypes.data)

    items = [np.memmap(large, mode="r"), out[:2]]
    pipe = ap.source(range(2)).map(items.__getitem__).map(fill, executor="process", concurrency=1)
    assert (list(pipe), out[:3].tolist()) == ([str(large), str(path)], [-1, -1, 2])


@pytest.mark.parametrize("mode", ["r+", "c", "no file"])
def test_the_file_behind_rows_is_looked_for_once(path, monkeypatch, mode):
    nameless = np.frombuffer(mmap.mmap(-1, 4 * COUNT), np.int32)
    rows = (nameless if mode == "no file" else np.memmap(path, np.int32, mode)).reshape(-1, 10)
    opened, real = [], open
    monkeypatch.setattr("builtins.open", lambda *a, **k: opened.append(a[0]) or real(*a, **k))
    pipe = ap.source(rows).map(sum, executor="process", concurrency=1)
    assert list(pipe) == rows.sum(1).tolist()
    assert opened.count("/proc/self/maps") <= 2  # Two tasks are sent at once.


def test_a_modules_map_and_values_are_the_parents(path, tmp_path, monkeypatch):
    (tmp_path / "corpus.py").write_text(
        "import multiprocessing\nTOKENS, EPOCH = None, multiprocessing.Value('i', 0)\n"
        "QUEUE = multiprocessing.Queue()\n"
        "def look(n): return TOKENS[n], TOKENS.mode, EPOCH.value\n"
        "def report(n): QUEUE.put(n)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "corpus", corpus := importlib.import_module("corpus"))
    with in_a_worker(corpus.look, [5]).loader() as loader:
        for epoch in (1, 2):
            corpus.EPOCH.value = epoch
            corpus.TOKENS = np.memmap(path, np.int32, "r", offset=4 * epoch)
            assert list(loader) == [(5 + epoch, "r", epoch)]
    with pytest.raises(ap.WorkerError, match=r"corpus.QUEUE is a Queue.*Manager\(\).Queue"):
        list(in_a_worker(corpus.report))


@pytest.mark.slow
def test_a_process_pool_gets_references_too(path):
    tokens = np.memmap(path, np.int32, "r")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(in_a_worker(lambda _: describe(tokens), executor=pool)) == [describe(tokens)]


@pytest.mark.slow
def test_a_mapped_arrow_table(tmp_path):
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"n": range(1000), "text": list(map(str, range(1000)))})
    with pa.ipc.new_file(name := str(tmp_path / "table.arrow"), table.schema) as writer:
        writer.write_table(table)
    with pa.memory_map(name) as file:
        mapped = pa.ipc.open_file(file).read_all().slice(10)

    def look(n):
        buffers = (column.chunk(0).buffers()[-1] for column in mapped.columns)
        return mapped.slice(n, 1).to_pylist(), {file_behind(each.address) for each in buffers}

    assert list(in_a_worker(look, [5])) == [([{"n": 15, "text": "15"}], {name})]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_mapped_and_shared_tensors(path, tmp_path, workers, capfd):
    torch.save(
        {"a": torch.arange(9.0), "b": torch.ones(3, dtype=torch.bfloat16)}, tmp_path / "t.pt"
    )
    loaded = torch.load(tmp_path / "t.pt", mmap=True)
    loaded["a"][0] = -1
    tensors = [
        *loaded.values(),
        torch.from_numpy(np.memmap(path, np.int32, "r"))[10:20],
        *(torch.from_file(str(path), shared, 9, dtype=torch.int32) for shared in (True, False)),
        epoch := torch.zeros(()).share_memory_(),
        torch.ones(2, 3).share_memory_().T.requires_grad_(),
        torch.nn.Linear(2, 2).share_memory().weight,
    ]

    def look(item):
        item += 1
        return [(t.tolist(), t.dtype, t.requires_grad, file_behind(t.data_ptr())) for t in tensors]

    calls = torch.zeros(1).share_memory_()
    pipe = ap.source(range(1)).map(lambda _: calls).map(look, executor="process", concurrency=1)
    with pipe.loader() as loader:
        for number in range(3):
            epoch.fill_(number)
            assert list(loader) == [look(0)]
            if number == 1:
                workers()[0].kill()
    assert (calls.item(), capfd.readouterr().err) == (3, "")


@pytest.mark.slow
def test_a_map_with_no_file_left_is_copied_or_else_an_error(path, tmp_path):
    tokens = torch.from_file(
        str(path), size=9, dtype=torch.int32
    ).numpy()  # It keeps no descriptor.

    def look(_):
        if path.exists():
            path.unlink()
            os._exit(1)
        return tokens.tolist()

    with in_a_worker(look).loader() as loader:
        with pytest.raises(ap.WorkerError, match=r"tokens.bin has been deleted.*Keep it"):
            list(loader)
        assert list(loader) == [list(range(9))]


def test_a_write_during_the_epoch_is_seen_both_ways():
    class Point(ctypes.Structure):
        _fields_ = (("x", ctypes.c_double),)

    value, raw = multiprocessing.Value("i", 0), multiprocessing.RawArray("d", 3)
    array, point = np.frombuffer(raw), multiprocessing.RawValue(Point)

    def answer(n):
        while n and not value.value:
            pass
        raw[0], array[1], point.x = (value.value,) * 3

    items = iter(in_a_worker(answer, range(2)))
    next(items)
    value.value = 7
    next(items)
    assert (raw[:], point.x) == ([7, 7, 0], 7)


@pytest.mark.slow
def test_locks_proxies_and_named_memory(capfd):
    spawn = multiprocessing.get_context("spawn")
    count, array, event = spawn.Value("i", 0), spawn.Array("i", 2), spawn.Event()
    block = SharedMemory(create=True, size=8)
    with spawn.Manager() as manager:
        nested, queue = manager.dict(inner=manager.list([5])), manager.Queue()

        def work(n):
            with count.get_lock():
                count.value += 1
            array[1] = block.buf[0] = nested["inner"][0]
            queue.put(n)
            event.set()

        list(ap.source(range(200)).map(work, executor="process", concurrency=2))
        assert (count.value, array[:], queue.qsize(), event.is_set()) == (200, [0, 5], 200, True)
    assert (block.buf[0], capfd.readouterr().err) == (5, "")
    block.close()
    block.unlink()  # No worker has.


def test_what_only_a_fork_can_share_is_an_error_with_a_way_out():
    fork = multiprocessing.get_context("fork")
    ways = {"Lock": "spawn", "Event": "spawn", "SimpleQueue": "Manager"}
    held = {}
    for kind, way_out in ways.items():
        held["it"] = getattr(fork, kind)()
        with pytest.raises(ap.WorkerError, match=rf"'held' > \['it'\] is a {kind}.*{way_out}"):
            list(in_a_worker(lambda _: len(held)))
    value, pipe = fork.Value("i", 0), ap.source([0, 1])
    pipe = pipe.map(lambda n: n and value.get_lock(), executor="process", on_error="skip")
    with pytest.raises(ap.StageError, match=r'be locked here.*get_context\("spawn"\)'):
        list(pipe)


def test_the_error_says_where_the_thing_that_cannot_be_pickled_is_held():
    class Data:
        def __getitem__(self, index):
            return self.client

    (data := Data()).client = {"guard": threading.Lock()}
    cases = {
        r"\.client > \['guard'\] is a lock": in_a_worker(data.__getitem__),
        r"item > \['guard'\] is a lock": in_a_worker(len, [data.client]),
        r"result > \[1\] is a lock": in_a_worker(lambda n: (n, threading.Lock())),
    }
    for message, pipe in cases.items():
        with pytest.raises(ap.WorkerError, match=message):
            list(pipe)
