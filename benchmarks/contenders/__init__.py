"""Each module has `batches(row, root, setting)`, and imports its library when it is imported."""

import os

N = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SHARDED = list(dict.fromkeys(f"{min(8, k * N)}" for k in (2, 1, 4)))  # There are 8 shards.
FEWER = max(1, N // 2)
RECIPES = "torchvision_", "torchvision_tensors", "spdl_decoder", "dali_", "ffcv_"

# For each row, each peer's module and the settings that are swept: workers, and then requests.
PEERS = {
    "recipe": {name: [f"{N}", f"{N + FEWER}"] for name in RECIPES} | {"ffcv_": [f"{N}"]},
    "recipe-huge": {name: [f"{N}"] for name in RECIPES},  # A run takes minutes.
    "video": {"torchcodec_": [f"url {N}", f"url {N + FEWER}"], "decord_": [f"{N}", f"{N + FEWER}"]},
    "video-http": {
        "torchcodec_": [f"url {4 * N}", f"url {8 * N}", f"url {N}", f"fsspec {8 * N}"],
        "decord_": [f"{4 * N}", f"{8 * N}"],
    },
    "local": {
        "dataloader": [f"{N}", f"{N + FEWER}"],
        "spdl_": [f"threads {N}", f"processes {N}", f"threads {N + FEWER}"],
        "grain_": [f"threads {N}", f"threads {2 * N}", f"processes {N}"],
        "nodes": [f"thread {N}", f"thread {2 * N}", f"process {N}"],
        "ray_data": ["default"],
    },
    "http": {
        "dataloader": [f"{16 * N}", f"{8 * N}", f"{32 * N}"],
        "spdl_": [f"threads {N} {32 * N}", f"processes {N} {32 * N}", f"threads {N} {128 * N}"],
        "grain_": [f"threads {16 * N}", f"threads {32 * N}"],
    },
    "tar": {
        "webdataset_": SHARDED,
        "spdl_": [f"processes {N} 2", f"threads {N} 2", f"threads {2 * N} 8"],
        "huggingface": SHARDED,
    },
    "s3": {
        "spdl_": [f"processes {FEWER} 128", f"processes {N} 256", f"processes {FEWER} 64"],
        "litdata_": [f"{8 * N}", f"{4 * N}", f"{16 * N}"],
    },
    "small-tar": {
        "webdataset_": SHARDED,
        "spdl_": [f"processes {N} 2", f"processes {N} 8", f"threads {FEWER} 2"],
        "huggingface": SHARDED,
    },
    "jsonl": {"dataloader": SHARDED, "huggingface": SHARDED, "ray_data": ["default"]},
    "ready": {"dataloader": [f"{N}", f"{FEWER}", f"{2 * N}"], "grain_": [f"processes {N}"]},
    "async": {"streamable_": ["the same"]},
    "waiting": {"streamable_": ["the same"]},
    "async-plain": {"streamable_": ["the same"], "nodes": ["inline"]},
}
# These need more than pip gives, and are left out where they can't be imported.
OPTIONAL = {"spdl_decoder": "FFmpeg's shared libraries", "dali_": "Linux", "ffcv_": "FFCV"}
OPTIONAL |= {"torchcodec_": "FFmpeg's shared libraries", "decord_": "Linux on x86-64"}
NAMES = {
    "ours": "asyncpipe",
    "dataloader": "DataLoader",
    "spdl_": "SPDL",
    "grain_": "Grain",
    "nodes": "torchdata.nodes",
    "webdataset_": "WebDataset",
    "huggingface": "HF streaming",
    "litdata_": "litData",
    "ray_data": "Ray Data",
    "streamable_": "streamable",
    "torchvision_": "DataLoader, Pillow",
    "torchvision_tensors": "DataLoader, decode_jpeg",
    "spdl_decoder": "SPDL, FFmpeg",
    "dali_": "DALI",
    "ffcv_": "FFCV",
    "torchcodec_": "DataLoader, torchcodec",
    "decord_": "DataLoader, decord",
}
