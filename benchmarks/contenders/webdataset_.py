import webdataset
from rows import OfMember
from torch.utils.data import DataLoader
from workloads import BATCH, BUFFER

from contenders.common import urls


def batches(row, root, setting):
    workers = int(setting)
    samples = webdataset.WebDataset(urls(row, root), shardshuffle=100, detshuffle=True)
    # Each worker has a buffer of its own, so this is the same total.
    samples = samples.shuffle(BUFFER // workers).map(OfMember(row.work))
    return DataLoader(samples, BATCH, num_workers=workers)
