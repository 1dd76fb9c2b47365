import json

from rows import Ready
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from workloads import BATCH

from contenders.common import Objects, urls


class Lines(IterableDataset):
    def __init__(self, paths, work):
        self.paths, self.work = paths, work

    def __iter__(self):
        info = get_worker_info()
        for path in self.paths[info.id :: info.num_workers]:
            with open(path) as file:
                yield from map(self.work, map(json.loads, file))


def batches(row, root, setting):
    if row.kind == "jsonl":
        return DataLoader(Lines(urls(row, root), row.work), BATCH, num_workers=int(setting))
    dataset = Ready(row.count) if row.kind == "ready" else Objects(urls(row, root), row.work)
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=int(setting))
