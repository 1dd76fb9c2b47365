"""On real hardware. `test_torch.py` checks the order of the calls without it."""

import asyncio
import contextlib
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch
from helpers import plain, run_script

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
