"""What is set between epochs reaches the workers as it does inline."""

import importlib
import io
import os
import sys
import textwrap
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
from helpers import run_script
from PIL import Image, ImageFile

import asyncpipe as ap


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A function that makes and imports a module of the user's own."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def module(source):
        names.append(name := f"own_{uuid.uuid4().hex}")
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield module
    for name in names:
        del sys.modules[name]


def in_a_worker(fn, **options):
    return ap.source([0]).map(fn, **{"executor": "process", "concurrency": 1, **options})


def follow(fn, changes, **options):
    """After each change, the first before any epoch, a worker must give what a call here does."""
    seen = []
    with in_a_worker(fn, **options).loader() as loader:
        for change in changes:
            change()
            assert list(loader) == [fn(0)], f"after change {len(seen)}"
            assert fn(0) not in seen[-1:]
            seen.append(fn(0))


def test_closures_attributes_and_arrays(workers):
    class Crop:
        margin = 0

        def __init__(self):
            self.size, self.mean = 1, np.zeros(100_000)

        def __call__(self, _):
            return self.size, self.margin, self.mean[-1], scale, options["flip"]

    def rescale():
        nonlocal scale
        scale = 2

    crop, scale, options, pids = Crop(), 1, {"flip": False}, set()
    changes = [
        lambda: None,
        partial(setattr, crop, "size", 2),
        partial(setattr, Crop, "margin", 3),
        partial(crop.mean.fill, 4),
        rescale,
        lambda: options.update(flip=True) or pids.update(workers()),
        lambda: options.update(flip=False) or pids.update(workers()),
    ]
    follow(crop, changes)
    assert len(pids) == 1


WORK = """
    import functools, random, threading
    import json as backend
    import {config} as config
    from {config} import OPTIONS

    SCALE, LOCK, UNSET = 1, threading.Lock(), object()

    def logged(fn):
        def wrapper(*args):
            return fn(*args)
        return wrapper

    @logged
    def scale(default=UNSET):
        with LOCK:
            return SCALE, default is UNSET

    def helper(*, options=OPTIONS):
        return dict(options), backend.__name__

    class Base:
        margin = 0

        def name(self):
            return 'old'

    class Jitter:
        def __init__(self):
            self.amount, self.dice = 0, random.Random()

    class Store:
        def __init__(self):
            self.split, self.lock = "train", threading.Lock()

    JITTER, STORE = Jitter(), Store()

    class Crop(Base):
        @classmethod
        def set_margin(cls, margin):
            with LOCK:
                cls.margin = margin

        @property
        def late(self):
            from {late} import LATE
            return LATE

        def __call__(self, _):
            by_name = [getattr(config, name, None) for name in config.NAMES]
            parts = JITTER.amount, STORE.split, config.MIXED["rate"], by_name, self.late
            return scale(), config.SIZE, self.margin, self.name(), helper(), parts
"""


@pytest.mark.parametrize("pool", ["ours", "foreign"])
def test_the_users_own_modules_and_classes(module, pool):
    config = module("""
        import threading
        SIZE, OPTIONS, NAMES, EXTRA = int("1"), {"flip": False}, ["EXTRA"], 0
        MIXED = {"rate": 0, "lock": threading.Lock()}
    """)
    late = module("LATE = 0")
    work = module(WORK.format(config=config.__name__, late=late.__name__))
    changes = [
        partial(setattr, config, "SIZE", 2),
        partial(setattr, config, "SIZE", 1),
        partial(setattr, work, "SCALE", 3),
        partial(config.OPTIONS.update, flip=True),
        partial(setattr, work.Base, "margin", 4),
        partial(work.Crop.set_margin, 5),
        partial(delattr, work.Crop, "margin"),
        partial(setattr, work, "helper", lambda: "new"),
        partial(setattr, work, "helper", work.helper),
        partial(setattr, work.Base, "name", lambda _: "new"),
        partial(setattr, work.Base, "name", work.Base.name),
        partial(setattr, work, "backend", os),
        partial(setattr, work.JITTER, "amount", 6),
        partial(setattr, work.STORE, "split", "test"),
        partial(config.MIXED.update, rate=7),
        partial(setattr, config, "EXTRA", 8),
        partial(setattr, late, "LATE", 9),
    ]
    if pool == "ours":
        follow(work.Crop(), changes)
    else:
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            follow(work.Crop(), changes, executor=executor)


def test_a_scripts_globals_and_a_module_that_it_sets(tmp_path):
    (tmp_path / "config.py").write_text("SIZE = None\n")
    source = """
        import config, os

        class Data:
            flip = False
            __len__ = lambda self: 1
            __getitem__ = lambda self, n: (epoch, config.SIZE, self.flip, os.environ["STAGE"])

        with ap.source(Data(), concurrency=1).loader() as loader:
            for epoch in range(2):
                config.SIZE, Data.flip, os.environ["STAGE"] = 10 + epoch, not epoch, "ab"[epoch]
                print(*loader)
    """
    assert run_script(tmp_path, source) == "(0, 10, True, 'a')\n(1, 11, False, 'b')\n"


def test_what_has_not_changed_is_kept(module, workers):
    work = module("""
        import os
        import asyncpipe as ap
        SIZE, CALLS = 0, []
        token = ap.per_worker(lambda: os.urandom(8))

        def look():
            CALLS.append(0)
            return token(), len(CALLS), SIZE
    """)

    class Result(tuple):
        pass

    class Data:
        size = calls = 0

        def __call__(self, _):
            self.calls += 1
            return Result((token(), *work.look(), self.calls, self.size))

    data, token = Data(), ap.per_worker(lambda: os.urandom(8))
    with in_a_worker(data).loader() as loader:
        (first,), started = list(loader), workers()
        assert list(in_a_worker(lambda _: len(first))) == [6]  # Pickles an instance of its class.
        assert list(loader) == [(*first[:2], 2, 0, 2, 0)]
        work.SIZE = 1
        assert list(loader) == [(*first[:2], 3, 1, 3, 0)]
        data.size = 1
        assert list(loader) == [(*first[:2], 4, 1, 1, 1)]
        assert workers() == started
        started[0].kill()
        assert next(iter(loader))[2:] == (1, 1, 1, 1)


def test_what_belongs_to_a_process_stays_its_own(module, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(5))
    work = module(f"""
        import os, sqlite3
        import numpy as np
        PID, DICE = os.getpid(), np.random.default_rng()
        TABLE = np.load({str(tmp_path / "table.npy")!r}, mmap_mode="r")
        ready, connection = False, None

        def look(_):
            global ready, connection
            if not ready:
                ready, connection = True, sqlite3.connect(":memory:")
            one = connection.execute("select 1").fetchone()[0]
            return (PID == os.getpid(), TABLE.filename is not None, one), DICE.random()
    """)
    with in_a_worker(work.look).loader() as one, in_a_worker(work.look).loader() as other:
        results = [*one, *other, work.look(0), *one, *other, *in_a_worker(work.look)]
    work.connection.close()
    assert {own for own, _ in results} == {(True, True, 1)}
    assert len({drawn for _, drawn in results}) == 6


def test_a_large_value_is_sent_only_once_it_has_changed(module):
    work = module("""
        import numpy as np
        TABLE = np.zeros(65 << 20, np.uint8)
        def look(_): return int(TABLE[-1])
    """)
    follow(work.look, [lambda: None, partial(work.TABLE.put, -1, 1)])


def test_a_change_that_cannot_be_sent_is_an_error(module):
    work = module("GUARD = None\ndef look(_): return GUARD is None")
    held = []
    with in_a_worker(work.look).loader() as one, in_a_worker(lambda _: len(held)).loader() as other:
        assert [*one, *other] == [True, 0]
        held.append(threading.Lock())
        work.GUARD = held[0]
        with pytest.raises(ap.WorkerError, match=r"\.GUARD has changed.*can't be pickled.*lock"):
            list(one)
        with pytest.raises(ap.WorkerError, match=r"has changed.*can't be pickled.*lock"):
            list(other)
        work.GUARD = held[0] = 1
        assert [*one, *other] == [False, 1]


def test_a_handle_that_a_look_at_the_dataset_opens_is_no_obstacle():
    class Data:
        def __init__(self):
            self.size, self.handle = 1, None

        def __len__(self):
            return 1

        def open(self):
            self.handle = threading.Lock()

        def __getitem__(self, _):
            if self.handle is None:
                self.open()
            if not hasattr(self, "other"):
                self.other = threading.Lock()
            with self.handle, self.other:
                return self.size

    data = Data()
    with ap.source(data, concurrency=1).loader() as loader:
        assert list(loader) == [data[0]] == list(loader) == [1]
        data.size = 2
        assert list(loader) == [2]


def test_a_sampler():
    class First:
        count = 1

        def __iter__(self):
            return iter(range(self.count))

    sampler = First()
    with ap.source(range(5)).sample(sampler).loader() as loader:
        assert [list(loader) for sampler.count in (1, 3)] == [[0], [0, 1, 2]]


@pytest.mark.parametrize("combine", ["concat", "mix"])
def test_many_datasets_share_their_workers(module, workers, combine):
    work = module("""
        OFFSET = 0

        class Data:
            def __init__(self, first): self.first = first
            def __len__(self): return 2
            def __getitem__(self, n): return OFFSET + self.first + n
    """)
    datasets = [work.Data(first) for first in range(0, 200, 2)]
    parts = [ap.source(each, concurrency=1) for each in datasets]
    pipe = ap.concat(*parts).shuffle() if combine == "concat" else ap.mix(parts, [1] * 100)
    with pipe.loader() as loader:
        assert sorted(loader) == list(range(200))
        work.OFFSET, datasets[-1].first = 1, 998
        assert sorted(loader) == [*range(1, 199), 999, 1000]
        assert len(workers()) <= 4 + os.cpu_count()


class Counted:
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return int, ()


@pytest.mark.parametrize(("head_start", "times"), [(False, 3), (True, 1)])
def test_it_is_pickled_once_an_epoch_or_with_a_head_start_once(head_start, times):
    Counted.pickled, counted = 0, Counted()
    pipe = ap.source(range(9)).map(lambda n: n + counted, executor="process", concurrency=2)
    with pipe.repeat(3).loader(head_start=head_start) as loader:
        if head_start:  # A pass that is left early has begun no other.
            next(iter(loader))
        assert [sum(loader) for _ in range(3)] == [108] * 3
    assert Counted.pickled == times


LIBRARY = """
    import enum, os, types

    SIZE, MEAN, PID, PLUGINS, ready, _ready = 1, (0, 0), os.getpid(), [], False, False
    config = types.SimpleNamespace(depth=1)
    OPTIONS, STD = {"flip": False}, [1.0, 1.0]
    Mode = enum.Enum("Mode", "FAST EXACT")

    def _scaled():
        return SIZE

    def resize(_):
        return _scaled(), MEAN, config.depth, OPTIONS["flip"], sum(STD)

    class Crop:
        margin = 0

        def __call__(self, _):
            return self.edge()

        def edge(self):
            return self.margin

    def start():
        global ready, _ready
        was, ready, _ready = (ready, _ready), True, True
        return was

    def state(_):
        return PID == os.getpid(), PLUGINS, *start()
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / f"{(name := f'lib_{uuid.uuid4().hex}')}.py").write_text(textwrap.dedent(LIBRARY))
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module(name)
    del sys.modules[name]


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_settings_of_an_installed_package(installed, wrapped):
    changes = [
        partial(setattr, installed, "SIZE", 2),
        partial(setattr, installed, "SIZE", 1),
        partial(setattr, installed, "MEAN", (0.5, 0.5)),
        partial(setattr, installed.config, "depth", 3),
        partial(installed.OPTIONS.update, flip=True),
        partial(installed.STD.append, 0.5),
        partial(setattr, installed, "SIZE", installed.Mode.EXACT),
        partial(setattr, installed, "MEAN", frozenset({5})),
    ]
    follow((lambda n: installed.resize(n)) if wrapped else installed.resize, changes)


def test_an_installed_class_and_a_setting_that_the_function_reads_itself(installed):
    follow(installed.Crop(), [partial(setattr, installed.Crop, "margin", n) for n in (1, 2)])
    follow(lambda _: installed.SIZE, [partial(setattr, installed, "SIZE", n) for n in (2, 3)])


def test_an_installed_packages_state_stays_in_its_process(installed):
    installed.start()
    installed.PLUGINS.append("loaded here")
    assert list(in_a_worker(installed.state)) == [(True, [], False, False)]


def test_pillows_settings(monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")

    def size(_):
        try:
            return Image.open(io.BytesIO(file.getvalue()[:-500])).convert("L").size
        except (OSError, Image.DecompressionBombError) as error:
            return type(error).__name__

    changes = [
        partial(monkeypatch.setattr, ImageFile, "LOAD_TRUNCATED_IMAGES", True),
        partial(monkeypatch.setattr, Image, "MAX_IMAGE_PIXELS", 100),
        monkeypatch.undo,
    ]
    follow(size, changes)
