"""DALI's GPU decoder, as by `make gpu-check`. Each test runs on the CPU too, to keep it working."""

from functools import partial

import numpy as np
import pytest
import torch
from dali_graphs import augment, dali, decode, encoded, fn, photo, pixels_of
from helpers import plain, record, run_script

import asyncpipe as ap

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

PHOTOS = ap.source([{"image": photo(n), "label": n} for n in range(22)]).shuffle()


def on(device, samples, graph, **options):
    graph = partial(graph, device="mixed" if device == "cuda" else "cpu")
    return dali.to_torch(samples.batch(4).collate(), graph, field="image", device=device, **options)


@on_each_device
def test_jpegs_are_as_our_decoder_gives_them(device):
    ours = PHOTOS.map(ap.decoders.image(), field="image").batch(4).collate()
    with on(device, PHOTOS, decode) as dataset, ours.loader() as loader:
        for batch, expected in zip(list(dataset), loader, strict=True):
            assert batch["image"].device.type == batch["label"].device.type == device
            assert batch["label"].tolist() == expected["label"].tolist()
            # Decoders round differently, and blend colours differently.
            error = (batch["image"].cpu().float() - expected["image"]).abs()
            assert error.mean((1, 2, 3)).max() < 4


@on_each_device
def test_random_crops_repeat_and_resume_exactly(device):
    with on(device, PHOTOS, augment) as dataset:
        _, first, states = record(dataset)
        assert plain(list(dataset)) != first
    for step, state in enumerate(states):
        with on(device, PHOTOS, augment) as dataset:
            dataset.load_state_dict(state)
            assert plain(list(dataset)) == first[step:], f"resumed at step {step}"


@on_each_device
def test_ragged_outputs_and_those_left_on_the_cpu(device):
    def graph(files, device):
        return {"image": decode(files, device), "shape": fn.peek_image_shape(files)}

    images = [pixels_of(number, 8 + number) for number in range(3)]
    samples = ap.source([{"image": encoded(pixels)} for pixels in images])
    with on(device, samples, graph, ragged="image") as dataset:
        (batch,) = dataset
    assert {each.device.type for each in (*batch["image"], batch["shape"])} == {device}
    assert plain(batch["image"]) == plain(list(map(torch.tensor, images)))
    assert batch["shape"].tolist() == [list(pixels.shape) for pixels in images]


@on_each_device
@pytest.mark.parametrize("data", [b"no image", photo(0)[:-400]], ids=["text", "cut"])
def test_a_bad_file_is_named_and_the_next_loop_runs(device, data):
    samples = ap.source([{"image": data if n == 6 else photo(n)} for n in range(8)])
    with on(device, samples, decode) as dataset:
        with pytest.raises(ap.Error, match="Stage 'dali' failed on item 6"):
            list(dataset)
        assert len(next(iter(dataset))["image"]) == 4


@on_each_device
def test_batches_are_intact_under_a_slow_kernel_on_another_stream(device):
    files = [encoded(np.full((256, 256, 3), n, np.uint8)) for n in range(120)]
    stream, sums = torch.cuda.Stream() if device == "cuda" else None, []
    samples = ap.source([{"image": file} for file in files])
    with on(device, samples, decode) as dataset, torch.cuda.stream(stream):
        for batch in dataset:
            if stream is not None:
                torch.cuda._sleep(20_000_000)  # So the batch is dropped before its sum is taken.
            sums.append(batch["image"].sum((1, 2, 3)))
        found = torch.cat(sums).tolist()
    assert found == [n * 256 * 256 * 3 for n in range(120)]


@needs_gpu
def test_gpu_memory_is_flat_over_epochs():
    reserved = []
    with on("cuda", PHOTOS, decode) as dataset:
        for _ in range(8):
            assert sum(len(batch["image"]) for batch in dataset) == 22
            free, total = torch.cuda.mem_get_info()  # Unlike torch's own count, it has DALI's.
            reserved.append(total - free)
    assert reserved[-1] - reserved[2] <= 128 << 20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_dali_runs_on_the_current_gpu(tmp_path):
    (tmp_path / "a.jpg").write_bytes(photo(0))
    source = """
        import torch
        from nvidia.dali import fn
        from asyncpipe.adapters import dali
        torch.cuda.set_device(1)
        def decode(files):
            return fn.decoders.image(files, device="mixed")
        (batch,) = dali.to_torch(ap.files("a.jpg").read_bytes().batch(1), decode, device="cuda")
        print(batch.device, torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_script(tmp_path, source) == "cuda:1 False\n"
