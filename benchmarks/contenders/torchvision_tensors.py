"""torchvision's own decoder, whose `uint8` tensors are resized on vector instructions."""

from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import v2
from workloads import BATCH

from contenders.torchvision_ import CROPS


def load(path):
    return decode_jpeg(read_file(path), mode="RGB")


def batches(row, root, setting):
    dataset = ImageFolder(root, v2.Compose(CROPS), loader=load)
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=int(setting))
