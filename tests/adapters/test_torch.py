import asyncio
import functools
import pickle
import threading
from collections import Counter, OrderedDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from helpers import eventually, plain
from torch.utils.data import DataLoader, IterableDataset

import asyncpipe as ap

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


@pytest.mark.parametrize("option", ["transform", "pin_memory"])
def test_an_async_function_is_refused(option):
    async def function(batch):
        return batch

    class Callable:
        __call__ = staticmethod(function)

    for known in (function, functools.partial(function), Callable()):
        with pytest.raises(TypeError, match=f"{option} must be a plain function"):
            BATCHES.to_torch(**{option: known})
    with pytest.raises(ap.StageError, match="would never be awaited"):
        list(BATCHES.to_torch(**{option: lambda batch: function(batch)}))


def test_an_async_method_of_a_batch_is_refused():
    class Batch:
        async def to(self, device):
            return self

    with pytest.raises(ap.StageError, match="would never be awaited"):
        list(ap.source([Batch()]).to_torch(device="cpu"))


@needs_no_gpu
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"device": 0}, {"pin_memory": True}])
def test_asking_for_a_gpu_that_is_not_there(options):
    with pytest.raises(ValueError, match="CUDA GPU"):
        BATCHES.to_torch(**options)


def test_the_order_of_cuda_calls(cuda_calls):
    with BATCHES.take(1).to_torch(device="cuda") as dataset:
        assert len(list(dataset)) == len(list(dataset)) == 1
    gpu = torch.device("cuda", 1)
    first, second = (argument for _, call, argument in cuda_calls if call == "record")

    def one_batch(event, *new_stream):
        ahead = [("pin", 1), *new_stream, ("copy", (gpu, True, True)), ("record", event)]
        return [(False, *call) for call in ahead] + [(True, "wait", event), (True, "hold", ANY)]

    set_up = [(False, "set device", gpu), (False, "capture mode", "relaxed")]
    batches = one_batch(first, ("new stream", "own, non-blocking")) + one_batch(second)
    on_consumer = [(thread is threading.main_thread(), *rest) for thread, *rest in cuda_calls]
    assert on_consumer == set_up + batches


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_is_held_by_its_parts(cuda_calls, layout):
    list(ap.source([torch.eye(2).to_sparse(layout=layout)]).to_torch(device="cuda"))
    held = [call for _, call, _ in cuda_calls if call == "hold"]
    assert len(held) == (2 if layout is torch.sparse_coo else 3)


def test_an_expanded_tensor_is_made_whole_to_be_pinned(cuda_calls):
    (batch,) = ap.source([torch.ones(1).expand(5)]).to_torch(pin_memory=True)
    assert (batch.stride(), batch.tolist()) == ((1,), [1] * 5)


def test_a_pinning_function_may_reuse_its_buffer(cuda_calls):
    def pin(batch):
        cuda_calls.append((None, "fill", None))
        return batch

    list(BATCHES.take(2).to_torch(device="cuda", pin_memory=pin))
    order = [call for _, call, _ in cuda_calls if call in ("fill", "pin", "copy", "finish")]
    assert order == ["fill", "copy", "finish", "fill", "copy"]


def test_a_buffer_is_not_reused_while_the_consumer_may_hold_it():
    with pytest.raises(ap.StageError, match="still in use"):
        list(BATCHES.to_torch(pin_memory=torch.zeros(4).copy_))
    assert len(list(BATCHES.to_torch(pin_memory=torch.clone))) == 5


def test_pinning_keeps_containers_and_uses_a_class_of_its_own(cuda_calls):
    class Own:
        def __init__(self, calls=()):
            self.calls, self.x = calls, torch.ones(1)

        def pin_memory(self):
            return Own((*self.calls, "pin"))

        def to(self, device):
            return Own((*self.calls, str(device)))

    frozen = MappingProxyType({"pair": Pair(torch.ones(1), [Record(torch.ones(1))])})
    batch = OrderedDict(frozen=frozen, own=Own())
    (moved,) = ap.source([batch]).to_torch(device="cuda:0")
    assert (type(moved), type(moved["frozen"])) == (OrderedDict, MappingProxyType)
    assert type(moved["frozen"]["pair"].y[0]) is Record
    assert moved["own"].calls == ("pin", "cuda:0")
    counts = Counter(call for _, call, _ in cuda_calls)
    assert (counts["pin"], counts["copy"], counts["hold"]) == (2, 2, 3)


def test_a_module_as_transform_is_moved_to_the_device():
    norm = torch.nn.LayerNorm(4)
    batches = BATCHES.map(torch.Tensor.float).to_torch(device="meta", transform=norm)
    assert {batch.device for batch in batches} == {norm.weight.device} == {torch.device("meta")}
