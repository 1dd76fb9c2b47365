"""A resume notices a list or an iterable that is not the one that it was saved over."""

import asyncio
import dataclasses
import datetime
import io
import json
import os
import random
import subprocess
import sys
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import check_strictly, collect, through_json
from PIL import Image

import asyncpipe as ap


def saved(pipe, steps, epoch=0):
    with pipe.loader() as loader:
        for _ in range(epoch):
            list(loader)
        items = iter(loader)
        assert len(list(islice(items, steps))) == steps
        return through_json(loader.state_dict())


def resumed(pipe, state):
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        return list(loader)


@dataclasses.dataclass
class Labelled:
    name: str
    loaded_at: float = dataclasses.field(default_factory=random.random, compare=False)


class Sample:
    def __init__(self, number):
        self.path, self._address = f"{number}.jpg", id(self)


class Hidden:
    def __init__(self, number):
        self.split, self._path = "train", f"{number}.jpg"
        self._loaded = random.random() if number == random.randrange(8) else None


ITEMS = {
    "numbers": lambda n: n / 2,
    "texts": lambda n: f"{'long ' * 300}{n}",
    "bytes": lambda n: b"%d" % n,
    "paths": lambda n: Path(f"/data/{n}.jpg"),
    "links": lambda n: f"https://example.com/get?id={n}&X-Amz-Signature={random.random()}",
    "files": lambda n: ap.File(f"s3://bucket/{n}"),
    "pairs": lambda n: (f"{n}.jpg", 0),
    "dicts": lambda n: dict(random.sample([("a", 1), ("b", {"c": [0, n]})], 2)),
    "dicts with other keys": lambda n: {n: 0},
    "sets": lambda n: {n, "a", (1, 2)},
    "mixed": lambda n: n if n % 2 else str(n),
    "dates": lambda n: datetime.date(2000 + n, 1, 1),
    "scalars": np.int16,
    "arrays": lambda n: np.full((3, 2), n).T,
    "tensors": lambda n: torch.full((2,), n, dtype=torch.bfloat16),
    "dataclasses": lambda n: Labelled(str(n)),
    "objects": Sample,
    "private attributes": Hidden,
    "images": lambda n: Image.new("L", (2, 2), n),
    "frames": lambda n: pd.DataFrame({"a": [n], "b": ["x"]}),
    "series": lambda n: pd.Series([0, n]),
    "Arrow tables": lambda n: pa.table({"a": [n]}),
    "buffers": lambda n: io.BytesIO(b"%d" % n),
    "views": lambda n: memoryview(b"%d" % n),
    "deques": lambda n: deque([n]),
    "slices": slice,
    "partials": lambda n: partial(int, n),
}
SOURCES = {
    **{name: lambda order, item=item: list(map(item, order)) for name, item in ITEMS.items()},
    "tuple": tuple,
    "array": lambda order: np.array([order, order]).T,
    "array of objects": lambda order: np.array(list(map(str, order)), object),
    "tensor": torch.tensor,
    "function": lambda order: lambda: list(order),
    "dict's keys": lambda order: dict.fromkeys(order).keys(),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_equal_items_resume_and_others_are_refused(make):
    order = list(range(40))
    state = saved(ap.source(make(order)), 5)
    assert len(resumed(ap.source(make(order)), state)) == 35
    for other in ([*order[:30], 31, 30, *order[32:]], [*order[:-1], 50]):
        with pytest.raises(ap.StateError, match="other items"):
            resumed(ap.source(make(other)), state)
        assert len(resumed(ap.source(make(other), verify=False), state)) == 35


@pytest.mark.parametrize(
    "build",
    [
        lambda items: ap.source(deque(items), executor="inline"),
        lambda items: ap.source(items, executor="thread").shuffle(),
        lambda items: ap.source(items).filter(bool).materialize(),
        lambda items: ap.concat(ap.source(lambda: range(5)), ap.source(items)),
    ],
)
def test_a_list_is_checked_wherever_it_is(build):
    state = saved(build([1, 2, 3]), 1)
    with pytest.raises(ap.StateError, match="another order"):
        resumed(build([1, 3, 2]), state)


def test_one_change_in_a_long_list_is_noticed():
    rows = [{"path": f"{n}.jpg", "label": n % 10} for n in range(100_000)]
    pipe = ap.source(rows)
    state = saved(pipe, 1)
    rows[54_321]["label"] = 2
    with pytest.raises(ap.StateError, match="other items"):
        resumed(pipe, state)


def test_large_and_endless_items_are_not_read_whole():
    ring = {}
    ring.update(dict.fromkeys(range(100), ring))
    huge = np.broadcast_to(0, (10**6, 10**6))
    for items in ([ring, *[huge, b"x" * 10**7] * 1000], huge, range(10**15)):
        assert saved(ap.source(items).map(bool if isinstance(items, range) else len), 1)


def test_an_equal_list_resumes_in_a_process_with_other_hashes():
    code = """if True:
        import json, sys, asyncpipe as ap
        words = {"a", "b", "c", "d", "e", "f", "g"}
        items = [{"tags": words, "n": n, **dict.fromkeys(words)} for n in range(3)]
        loaders = [ap.source(items).loader(), ap.source(list(words)).loader()]
        for loader, state in zip(loaders, json.loads(sys.argv[1])):
            loader.load_state_dict(state)
        for loader in loaders:
            try:
                next(iter(loader))
            except ap.StateError:
                loaders.remove(loader)
        print(json.dumps([loader.state_dict() for loader in loaders]))
    """
    text = "[]"
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        text = subprocess.check_output([sys.executable, "-c", code, text], env=env, text=True)
    assert [state["delivered"] for state in json.loads(text)] == [2]


def test_a_map_that_changes_items_in_place_is_no_other_list():
    def build():
        rows = [{"n": n} for n in range(9)]
        return ap.source(rows).map(lambda row: row.update(twice=2 * row["n"]) or row["twice"])

    assert resumed(build(), saved(build(), 6, epoch=1)) == [12, 14, 16]
    pipe = build()
    assert resumed(pipe, saved(pipe, 6)) == [12, 14, 16]


@pytest.mark.parametrize("change", [list.reverse, lambda rows: rows[0].update(n=9)])
def test_a_list_that_is_changed_between_epochs_resumes_as_it_then_was(change):
    rows = [{"n": n} for n in range(4)]
    loader = ap.source(rows).loader()
    list(loader)
    change(rows)
    next(iter(loader))
    assert resumed(ap.source(json.loads(json.dumps(rows))), loader.state_dict()) == rows[1:]
    if change is list.reverse:
        with pytest.raises(ap.StateError, match="another order"):
            resumed(ap.source(rows[::-1]), loader.state_dict())


def test_a_replayed_generator_that_has_shifted_is_refused():
    state = saved(ap.source(lambda: iter(range(900))), 700)
    with pytest.raises(ap.StateError, match="gave other items"):
        resumed(ap.source(lambda: (n for n in range(900) if n != 500)), state)


class Reader:
    """Its state is how far it has read, which is exact only if it holds nothing back."""

    reads = 0

    def __init__(self, chunk=1, buffer=0, noisy=False):
        self.at, self.chunk, self.buffer, self.noisy = 0, chunk, buffer, noisy

    def __iter__(self):
        dice, held = random.Random(0), []
        while self.at < 48:
            start, self.at = self.at, self.at + self.chunk
            Reader.reads += self.chunk
            held += range(start, self.at)
            while len(held) > self.buffer:
                number = held.pop(dice.randrange(self.buffer + 1))
                yield number + self.noisy * dice.random()
        yield from held

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class AsyncReader:
    def __init__(self, **options):
        self.reader = Reader(**options)

    async def __aiter__(self):
        for item in self.reader:
            await asyncio.sleep(0)
            yield item

    def state_dict(self):
        return self.reader.state_dict()

    def load_state_dict(self, state):
        self.reader.load_state_dict(state)


class Uncopyable(Reader):
    def __deepcopy__(self, memo):
        raise TypeError


@pytest.mark.parametrize("kind", [Reader, AsyncReader, Uncopyable])
@pytest.mark.parametrize("options", [{"chunk": 16}, {"chunk": 3}, {"buffer": 2}, {"noisy": True}])
def test_a_state_that_leaves_something_out_is_not_relied_on(kind, options):
    items = check_strictly(lambda on: ap.source(kind(**options)), executors=["inline"])
    assert items == list(Reader(**options))


@pytest.mark.parametrize("source", [Reader(), AsyncReader(), Uncopyable(), Reader])
def test_an_exact_state_saves_the_replay(source, monkeypatch):
    pipe = ap.source(source if source is not Reader else lambda: Reader(), executor="inline")
    loader = pipe.loader()
    loader.load_state_dict(saved(pipe, 45))
    monkeypatch.setattr(Reader, "reads", 0)
    assert asyncio.run(collect(loader)) == [45, 46, 47]
    assert Reader.reads < 30


def test_a_state_over_other_data_is_refused():
    with pytest.raises(ap.StateError, match="gave other items"):
        resumed(ap.source(Reader(noisy=True)), saved(ap.source(Reader()), 20))


class Photos:
    def __init__(self, names):
        self.samples, self.seen = [(name, 0) for name in names], []

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.seen.append(self.samples[index][0])
        return self.samples[index][0]


def test_a_dataset_whose_paths_are_in_another_order_is_refused():
    def resumed(names):
        with ap.source(Photos(names), executor="inline").loader() as loader:
            loader.load_state_dict(state)
            return list(loader)

    with ap.source(Photos("abcd"), executor="inline").loader() as loader:
        list(loader)
        next(iter(loader))
        state = loader.state_dict()
    assert (resumed("abcd"), resumed("ABCD")) == (list("bcd"), list("BCD"))
    with pytest.raises(ap.StateError, match=r"\.samples in the order"):
        resumed("abdc")


@pytest.mark.parametrize("make", [list, bytes, np.array, lambda row: "".join(map(chr, row))])
def test_one_changed_value_in_a_long_field_of_a_long_list_is_noticed(make):
    def loader(token):
        rows = [{"ids": make([1] * 5000)}] * 50_000
        rows[777] = {"ids": make([1] * 2501 + [token] + [1] * 2498)}
        return ap.source(rows).loader()

    with loader(1) as first, loader(1) as same, loader(2) as other:
        next(iter(first))
        same.load_state_dict(first.state_dict())
        assert len(next(iter(same))["ids"]) == 5000
        other.load_state_dict(first.state_dict())
        with pytest.raises(ap.StateError, match="other items"):
            next(iter(other))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda t: [t.to_sparse()] * 2,
        lambda t: [t.to_sparse_csr()] * 2,
        lambda t: [torch.nested.nested_tensor([t, t[:1]])] * 2,
        lambda t: [torch.nested.nested_tensor([t, t[:1]], layout=torch.jagged)] * 2,
        lambda t: [torch.quantize_per_tensor(t, 0.1, 0, torch.quint8)] * 2,
        lambda t: [(t * 1j).conj()] * 2,
        lambda t: t.to_sparse(),
        lambda t: t.int().numpy().astype("datetime64[s]"),
    ],
)
def test_arrays_of_every_layout_are_compared_by_their_values(make):
    def loader(tensor):
        return ap.source(make(tensor)).loader()

    eye = torch.eye(2)
    with loader(eye) as first, loader(eye) as same, loader(eye.flip(0)) as other:
        next(iter(first))
        same.load_state_dict(first.state_dict())
        assert len(list(same)) == 1
        other.load_state_dict(first.state_dict())
        with pytest.raises(ap.StateError, match="other items"):
            next(iter(other))
