"""torchdata.nodes has no async maps, so on that row its functions are plain."""

import numpy as np
import torchdata.nodes as tn
from workloads import BATCH

from contenders.common import Objects, shuffled, urls


def batches(row, root, setting):
    if row.kind == "async":
        numbers = tn.IterableWrapper(range(row.count))
        return tn.Loader(
            tn.Batcher(tn.Mapper(tn.Mapper(numbers, int), int), BATCH, drop_last=False)
        )
    method, count = setting.split()
    indices = tn.IterableWrapper(shuffled(range(row.count)))
    fetch = Objects(urls(row, root), row.work).__getitem__
    samples = tn.ParallelMapper(indices, fetch, int(count), method=method, prebatch=8)
    return tn.Loader(tn.Prefetcher(tn.Mapper(tn.Batcher(samples, BATCH), np.stack), 4))
