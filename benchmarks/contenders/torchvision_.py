"""The recipe of torchvision's reference scripts, up to `uint8`, as all contenders give it."""

from rows import CROP
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from workloads import BATCH

CROPS = [v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip()]


def batches(row, root, setting):
    dataset = ImageFolder(root, v2.Compose([*CROPS, v2.PILToTensor()]))
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=int(setting))
