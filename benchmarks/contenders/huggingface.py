import datasets
from torch.utils.data import DataLoader
from workloads import BATCH, BUFFER

from contenders.common import stacked, urls


def batches(row, root, setting):
    workers, files = int(setting), urls(row, root)
    if row.kind == "jsonl":
        rows = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        return DataLoader(
            rows, BATCH, num_workers=workers, collate_fn=lambda b: stacked(row.work, b)
        )
    samples = datasets.load_dataset("webdataset", data_files=files, split="train", streaming=True)
    samples = samples.decode(False).shuffle(0, buffer_size=BUFFER // workers)

    def collate(batch):
        return stacked(row.work, [sample["jpg"]["bytes"] for sample in batch])

    return DataLoader(samples, BATCH, num_workers=workers, collate_fn=collate)
