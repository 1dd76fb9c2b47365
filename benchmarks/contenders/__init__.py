"""Each module has `batches(row, root, setting)`, and imports its library when it is imported."""

# For each row, each peer's module and the settings that are swept.
PEERS = {
    "local": {
        "dataloader": ["2", "3"],
        "spdl_": ["threads 2", "threads 4", "processes 2"],
        "grain_": ["threads 2", "threads 4", "processes 2"],
        "nodes": ["thread 2", "thread 4"],
        "ray_data": ["default"],
    },
    "http": {
        "dataloader": ["32", "16"],
        "spdl_": ["threads 2 64", "threads 4 128", "processes 2 128"],
        "grain_": ["threads 32", "threads 64"],
    },
    "tar": {
        "webdataset_": ["2", "4"],
        "spdl_": ["threads 2 2", "threads 4 4", "processes 2 2"],
        "huggingface": ["2", "4"],
    },
    "s3": {
        "spdl_": ["processes 2 256", "processes 1 128", "threads 1 256"],
        "litdata_": ["2", "4"],
    },
    "small-tar": {
        "webdataset_": ["2", "4"],
        "spdl_": ["processes 2 2", "threads 1 2", "threads 2 2"],
        "huggingface": ["2", "4"],
    },
    "jsonl": {
        "dataloader": ["2", "4"],
        "spdl_": ["processes 2"],
        "huggingface": ["2"],
    },
    "ready": {"dataloader": ["2", "1", "4"], "grain_": ["processes 2"]},
    "async": {"streamable_": ["1"], "streamable_at_once": ["64", "8"], "nodes": ["inline"]},
}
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
    "streamable_at_once": "streamable, concurrent",
}
