"""How long the GPU waits for data, beside `DataLoader(pin_memory=True)` at its best setting.

Samples are ready arrays and a step is a kernel of fixed length, so what is left is the way there.
DataLoader's 16 workers need some 3 GB of /dev/shm.
"""

import statistics
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

import asyncpipe as ap

BATCH = 64
STEPS = 200
WARM_UP = 20
ROUNDS = 3
STEP_CYCLES = 30_000_000  # About 20 ms.


class Images(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return BATCH * (WARM_UP + STEPS)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full((3, 224, 224), index, np.float32)


def ours() -> Iterator[torch.Tensor]:
    with ap.source(Images()).batch(BATCH).collate().to_torch(device="cuda") as dataset:
        yield from dataset


def theirs(workers: int) -> Iterator[torch.Tensor]:
    for batch in torch.utils.data.DataLoader(Images(), BATCH, num_workers=workers, pin_memory=True):
        yield batch.to("cuda", non_blocking=True)


def idle_share(batches: Iterable[torch.Tensor]) -> float:
    """Of the compute stream's time, that spent outside the steps."""
    steps = []
    for batch in batches:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(STEP_CYCLES)
        batch.sum()
        end.record()
        steps.append((start, end))
        steps[-2:][0][1].synchronize()  # As a trainer that logs the last step's loss.
    torch.cuda.synchronize()
    del steps[:WARM_UP]
    return 1 - sum(start.elapsed_time(end) for start, end in steps) / steps[0][0].elapsed_time(end)


def main() -> None:
    contenders: dict[str, Callable[[], Iterator[torch.Tensor]]] = {"asyncpipe": ours}
    contenders |= {f"DataLoader, {n} workers": lambda n=n: theirs(n) for n in (2, 4, 8, 16)}
    shares: dict[str, list[float]] = {name: [] for name in contenders}
    for name in list(contenders) * ROUNDS:
        shares[name].append(idle_share(contenders[name]()))
        print(f"{name}: {shares[name][-1]:.1%}", file=sys.stderr)
    print(torch.cuda.get_device_name())
    for name, each in shares.items():
        print(f"{name}: idle {statistics.median(each):.1%} ({min(each):.1%} to {max(each):.1%})")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("GPU idle time is not measured: there is no CUDA GPU.")
        sys.exit()
    main()
