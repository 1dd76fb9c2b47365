"""On real hardware, as by `make gpu-check`. The tests that take `cuda_calls` need none."""

import asyncio
import contextlib
import functools
import threading
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch
from helpers import eventually, plain, run_script
from tensor_kinds import KINDS, PROTOTYPES, dense, described, make

import asyncpipe as ap

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

BATCHES = ap.source(range(20)).shuffle().batch(4).collate()


def test_memory_is_flat_over_forty_epochs():
    pipe = ap.source(range(32)).map(lambda n: np.full(1 << 18, n, np.int32), executor="process")
    reserved, resident = [], []
    with pipe.batch(4).collate().to_torch(device="cuda") as dataset:
        for _ in range(40):
            assert sum(int(batch.sum()) for batch in dataset) == sum(range(32)) << 18
            reserved.append(torch.cuda.memory_reserved())
            resident.append(psutil.Process().memory_info().rss)
    assert reserved[-1] - reserved[9] <= 24 << 20
    assert resident[-1] - resident[9] <= 64 << 20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_no_context_appears_on_another_gpu(tmp_path):
    source = """
        import torch
        torch.cuda.set_device(1)
        list(ap.source(range(8)).batch(2).collate().to_torch(device="cuda"))
        print([torch._C._cuda_hasPrimaryContext(n) for n in (0, 1)])
    """
    assert run_script(tmp_path, source) == "[False, True]\n"


def test_async_for_on_a_gpu():
    async def main():
        async with BATCHES.to_torch(device="cuda", transform=torch.neg) as dataset:
            return [batch.cpu() async for batch in dataset]

    assert plain(asyncio.run(main())) == plain([-batch for batch in BATCHES.loader()])


@pytest.mark.parametrize("case", ["plain", "own stream", "own buffer", "unpinned"])
def test_batches_are_intact_under_a_slow_kernel(case):
    pipe = ap.source(range(200)).map(lambda n: np.full(1 << 18, n, np.int32), executor="process")
    buffer = torch.empty(4, 1 << 18, dtype=torch.int32, pin_memory=True)
    pin = {"own buffer": buffer.copy_, "unpinned": False}.get(case)
    sums = []
    with (
        torch.cuda.stream(torch.cuda.Stream()) if case == "own stream" else contextlib.nullcontext()
    ):
        for batch in pipe.batch(4).collate().to_torch(device="cuda", pin_memory=pin):
            torch.cuda._sleep(20_000_000)
            sums.append(batch.sum(1))
        assert torch.cat(sums).tolist() == [n << 18 for n in range(200)]


def test_pinning_without_a_device():
    assert [batch.is_pinned() for batch in BATCHES.to_torch(pin_memory=True)] == [True] * 5


def test_every_kind_of_tensor_arrives_as_it_was():
    @dataclass
    class Record:
        x: object

    grid = torch.arange(24).reshape(1, 2, 3, 4)
    kinds = [
        *(grid.to(kind) for kind in (torch.bool, torch.uint8, torch.bfloat16, torch.complex64)),
        grid.transpose(1, 3),
        grid.contiguous(memory_format=torch.channels_last),
        grid[..., ::2],
        torch.ones(1).expand(5),
        torch.tensor(3),
        torch.empty(0, 3),
        grid.to_sparse(),
        grid.cuda(),
    ]
    (batch,) = ap.source([{"all": [Record(x) for x in kinds], "name": "a"}]).to_torch(device=0)
    assert batch["name"] == "a"
    for sent, record in zip(kinds, batch["all"], strict=True):
        torch.testing.assert_close(record.x, sent.cuda(), rtol=0, atol=0)


@PROTOTYPES
@pytest.mark.parametrize("kind", KINDS)
def test_a_special_tensor_is_intact_under_a_slow_kernel(kind):
    pipe, values = ap.source(range(12)).map(functools.partial(make, kind)), []
    for batch in pipe.to_torch(device="cuda"):
        torch.cuda._sleep(20_000_000)
        values.append(dense(batch).clone())
    assert described(batch) == described(make(kind, 11))
    assert all(each.is_cuda for each in values)
    assert [each.tolist() for each in values] == [dense(make(kind, n)).tolist() for n in range(12)]


@PROTOTYPES
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wrapper"])
def test_a_special_tensor_is_pinned(kind):
    (batch,) = ap.source([kind]).map(make).to_torch(pin_memory=True)
    assert described(batch) == described(make(kind))
    values = batch._values if batch.layout is torch.jagged else vars(batch).get("inner", batch)
    assert values.is_pinned()


def test_a_fork_can_use_cuda_after_a_dataset_is_built(tmp_path):
    source = """
        import multiprocessing, os, pickle, warnings, torch
        warnings.filterwarnings("ignore", ".*multi-threaded")

        def through_the_gpu(n):
            return torch.tensor(n).cuda().cpu()

        pipe = ap.source(range(4))
        loader = ap.DataLoader(
            range(2), None, num_workers=1, collate_fn=through_the_gpu, pin_memory=True,
            multiprocessing_context="fork",
        )
        for each in (pipe.to_torch(device="cuda"), pipe.to_torch(pin_memory=True)):
            assert len(pickle.loads(pickle.dumps(each))) == len(each)
        child = multiprocessing.get_context("fork").Process(target=through_the_gpu, args=[1])
        child.start()
        child.join()
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # As torch's own DataLoader needs.
        print(child.exitcode, [int(n) for n in loader])
    """
    assert run_script(tmp_path, source) == "0 [0, 1]\n"


def test_a_resume_and_a_module_as_transform():
    def build():
        floats = BATCHES.map(torch.Tensor.float)
        return floats.to_torch(device="cuda", transform=torch.nn.LayerNorm(4))

    with build() as first, build() as second:
        batches = iter(first)
        assert next(batches).is_cuda
        second.load_state_dict(first.state_dict())
        assert [batch.tolist() for batch in second] == [batch.tolist() for batch in batches]


def test_workers_may_use_the_gpu_while_the_trainer_does():
    torch.ones(1).cuda()

    def double(n):
        return (torch.tensor(n).cuda() * 2).cpu()

    pipe = ap.source(range(8)).map(double, executor="process", concurrency=2).batch(4).collate()
    with pipe.to_torch(device="cuda") as dataset:
        assert torch.cat(list(dataset)).tolist() == list(range(0, 16, 2))


def test_tensors_that_a_worker_leaves_on_the_gpu_are_collated_there():
    pipe = ap.source(range(8)).map(
        lambda n: torch.tensor(n).cuda(), executor="process", concurrency=1
    )
    with pipe.batch(4).collate().to_torch(device="cuda") as dataset:
        assert torch.cat(list(dataset)).tolist() == list(range(8))


def test_beside_nccl(tmp_path):
    source = """
        import os, torch, torch.distributed as dist
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        pipe = ap.source(range(8)).map(abs, executor="process").batch(2).collate()
        with pipe.to_torch(device="cuda") as dataset:
            for batch in dataset:
                dist.all_reduce(batch)
            print(batch.tolist(), len(dataset.gather_state_dicts()))
        dist.destroy_process_group()
    """
    assert run_script(tmp_path, source).endswith("[6, 7] 1\n")


@pytest.mark.parametrize("wait", [0, 0.5])
def test_a_script_that_stops_mid_copy_exits_quietly(tmp_path, wait):
    source = f"""
        import time, numpy as np
        pipe = ap.source(range(9999)).map(lambda n: np.ones(1 << 20), executor="process")
        batches = iter(pipe.batch(8).collate().to_torch(device="cuda"))
        print(next(batches).device)
        time.sleep({wait})
    """
    assert run_script(tmp_path, source) == "cuda:0\n"


# The captures come last, since one that fails can leave CUDA unusable in this process.


def test_a_graph_is_captured_on_any_of_torchs_streams_while_a_batch_is_copied():
    turns = threading.Semaphore(1)

    def pin_in_turn(batch):
        assert turns.acquire(timeout=20)
        return batch.pin_memory()

    pipe = ap.source(range(34)).map(lambda n: torch.full((1 << 20,), n))
    total = torch.zeros((), dtype=torch.int64, device="cuda")
    with pipe.to_torch(device="cuda", pin_memory=pin_in_turn) as dataset:
        batches = iter(dataset)
        held = [next(batches)]
        for n in range(1, 34):
            graph = torch.cuda.CUDAGraph()
            # This empties torch's caches, so the copy has to allocate.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                total += n
                held.clear()
                turns.release()
                eventually(lambda: dataset.stats()["device"].queued == 1)
            graph.replay()
            held.append(next(batches))
            assert held[0].unique().tolist() == [n]
    assert int(total) == sum(range(34))


def test_a_graph_is_captured_while_a_dataloader_pins():
    samples = [torch.ones(1 << n) for n in range(10, 22)]
    batches = iter(ap.DataLoader(samples, None, num_workers=1, pin_memory=True))
    graph, total = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        total += 1
        pinned = [next(batches) for _ in samples]
    graph.replay()
    assert (int(total), all(batch.is_pinned() for batch in pinned)) == (1, True)


@pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS", "ignore:The AccumulateGrad")
def test_a_module_is_graphed_in_the_middle_of_an_epoch():
    pipe = ap.source(range(64)).map(lambda n: torch.full((1 << 16, 4), float(n)))
    layer, graphed = torch.nn.Linear(4, 4).cuda(), None
    with pipe.to_torch(device="cuda", prefetch=32) as dataset:
        for batch in dataset:
            if graphed is None:
                graphed = torch.cuda.make_graphed_callables(layer, (batch.clone(),))
            expected = torch.nn.functional.linear(batch, layer.weight, layer.bias)
            torch.testing.assert_close(graphed(batch), expected)


def test_a_batch_is_refused_during_a_capture_which_goes_on():
    batches = iter(BATCHES.to_torch(device="cuda"))
    graph, total = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    next(batches)
    with torch.cuda.graph(graph):
        total += 1
        with pytest.raises(ap.Error, match="during a CUDA graph capture"):
            next(batches)
    graph.replay()
    assert int(total) == 1
