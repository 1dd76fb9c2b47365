import asyncio
import contextlib
import pickle
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import eventually, plain
from torch.utils.data import DataLoader, IterableDataset

import asyncpipe as ap

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")

BATCHES = ap.source(range(20)).shuffle().batch(4).collate()
Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: object


class Custom:
    def __init__(self):
        self.x = torch.zeros(2)

    def to(self, device):
        self.x = self.x.to(device)
        return self


def test_it_is_an_iterable_dataset_with_a_loaders_epochs():
    dataset, loader = BATCHES.to_torch(seed=4), BATCHES.loader(seed=4)
    assert isinstance(dataset, IterableDataset)
    assert len(dataset) == 5
    for epoch in range(2):
        assert dataset.epoch == epoch
        assert plain(list(DataLoader(dataset, batch_size=None))) == plain(list(loader))


def test_the_state_is_of_what_was_received_whatever_is_on_the_device():
    dataset = BATCHES.to_torch(device="cpu", prefetch=3)
    items = iter(dataset)
    next(items)
    eventually(lambda: dataset.stats()["device"].queued == 3)
    loader = BATCHES.loader()
    loader.load_state_dict(dataset.state_dict())
    assert plain(list(loader)) == plain(list(items)) == plain(list(BATCHES.loader()))[1:]


def test_it_pickles_with_its_position():
    dataset = BATCHES.to_torch(transform=lambda batch: batch.tolist())
    list(dataset)
    assert list(pickle.loads(pickle.dumps(dataset))) == list(dataset)


def test_batches_move_with_their_containers_and_then_are_transformed():
    batch = {"pair": Pair(torch.ones(2), [np.ones(2), "text"]), "r": Record(torch.ones(1))}
    pipe = ap.source([0]).map(lambda _: batch | {"custom": Custom()})

    async def main():
        async with pipe.to_torch(
            device="meta", transform=lambda b: (b["r"].x.device, b)
        ) as dataset:
            return [item async for item in dataset]

    ((seen_by_transform, moved),) = asyncio.run(main())
    tensors = moved["pair"].x, moved["pair"].y[0], moved["r"].x, moved["custom"].x
    assert {seen_by_transform, *(tensor.device for tensor in tensors)} == {torch.device("meta")}
    assert (moved["pair"].y[1], batch["r"].x.is_cpu) == ("text", True)


def test_what_cannot_be_moved_is_an_error():
    with pytest.raises(ap.StageError, match=r"'device' failed on item 0.*object can't be moved"):
        list(ap.source([{"x": object()}]).to_torch(device="meta"))


@pytest.mark.parametrize("kind", [StopIteration, ValueError])
def test_a_failing_transform_is_named_and_its_batch_is_not_counted_as_received(kind):
    def transform(item):
        if item == 3:
            raise kind
        return item

    dataset = ap.source(range(9)).to_torch(transform=transform)
    with pytest.raises(ap.StageError, match="'transform' failed on item 3"):
        list(dataset)
    assert dataset.state_dict()["delivered"] == 3


@needs_no_gpu
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"device": 0}, {"pin_memory": True}])
def test_asking_for_a_gpu_that_is_not_there(options):
    with pytest.raises(ValueError, match="CUDA GPU"):
        BATCHES.to_torch(**options)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_dataloader_workers_are_refused_rather_than_given_the_same_data():
    with pytest.raises(ap.Error, match="num_workers=0"):
        list(DataLoader(BATCHES.to_torch(), batch_size=None, num_workers=1))


@pytest.fixture
def cuda_calls(monkeypatch):
    """Stands in for two GPUs, and records `(thread, call, argument)`."""
    calls, streams = [], threading.local()

    def note(call, argument, result=None):
        calls.append((threading.current_thread(), call, argument))
        return result

    class Stream:
        def __init__(self, device):
            note("new stream", device)

        def record_event(self):
            return note("record", event := object(), event)

        def wait_event(self, event):
            note("wait", event)

    @contextlib.contextmanager
    def use(stream):
        streams.current = stream
        yield
        del streams.current

    def to(tensor, device, non_blocking):
        return note("copy", (device, non_blocking, hasattr(streams, "current")), tensor)

    compute = object.__new__(Stream)
    for name, fake in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: int(threading.current_thread() is threading.main_thread()),
        "set_device": lambda device: note("set device", device),
        "Stream": Stream,
        "stream": use,
        "current_stream": lambda device: compute,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for name, fake in {
        "pin_memory": lambda tensor: note("pin", None, tensor),
        "to": to,
        "is_cuda": True,
        "record_stream": lambda tensor, stream: note("hold", stream is compute),
    }.items():
        monkeypatch.setattr(torch.Tensor, name, fake, raising=False)
    return calls


def test_the_order_of_cuda_calls(cuda_calls):
    with BATCHES.take(1).to_torch(device="cuda") as dataset:
        assert len(list(dataset)) == len(list(dataset)) == 1
    gpu = torch.device("cuda", 1)
    first, second = (argument for _, call, argument in cuda_calls if call == "record")

    def one_batch(event, *setup):
        ahead = [("set device", gpu), ("pin", None), *setup, ("copy", (gpu, True, True))]
        received = [(True, "wait", event), (True, "hold", True)]
        return [(False, *call) for call in [*ahead, ("record", event)]] + received

    on_consumer = [(thread is threading.main_thread(), *rest) for thread, *rest in cuda_calls]
    assert on_consumer == one_batch(first, ("new stream", gpu)) + one_batch(second)


@needs_gpu
def test_batches_on_a_gpu_are_intact_under_a_slow_kernel():
    pipe = ap.source(range(200)).map(lambda n: np.full(1 << 18, n, np.int32), executor="process")
    sums = []
    for batch in pipe.batch(4).collate().to_torch(device="cuda"):
        torch.cuda._sleep(20_000_000)
        sums.append(batch.sum(1))
    assert torch.cat(sums).tolist() == [n << 18 for n in range(200)]


@needs_gpu
def test_pinning_without_a_device():
    assert [batch.is_pinned() for batch in BATCHES.to_torch(pin_memory=True)] == [True] * 5
