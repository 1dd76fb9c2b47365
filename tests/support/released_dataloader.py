"""DataLoaders whose states release 0.1.0 saved. Run with that release, this prints the fixture."""

import json
import random

import numpy as np
import torch
from torch.utils import data

import asyncpipe as ap


def noise():
    return [random.randrange(999), int(np.random.randint(999)), int(torch.randint(999, ()))]


class Rows(data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, n):
        return [int(n), *(noise() if data.get_worker_info() else [])]


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        order = random.sample(range(99), 3 + 6 * info.id if info else 9)
        return ([n, *(noise() if info else [])] for n in order)


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __iter__(self):
        return iter(self.rng.permutation(11).tolist())


class Global(data.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(11).tolist())


def seeded(seed):
    return torch.Generator().manual_seed(seed)


CASES = {
    "shuffle": lambda: (Rows(), {"shuffle": True}),
    "generator": lambda: (Rows(), {"shuffle": True, "generator": seeded(5), "num_workers": 2}),
    "unbatched": lambda: (Rows(), {"shuffle": True, "batch_size": None, "num_workers": 1}),
    "weighted": lambda: (
        Rows(),
        {"sampler": data.WeightedRandomSampler(range(11), 9, True, seeded(1))},
    ),
    "own generator": lambda: (Rows(), {"sampler": OwnGenerator()}),
    "global generator": lambda: (Rows(), {"sampler": Global()}),
    "distributed": lambda: (Rows(), {"sampler": data.DistributedSampler(Rows(), 2, 1)}),
    "persistent": lambda: (Rows(), {"shuffle": True, "num_workers": 2, "persistent_workers": True}),
    "stream": lambda: (Stream(), {}),
    "stream in workers": lambda: (Stream(), {"num_workers": 2}),
}


def make(name):
    dataset, options = CASES[name]()
    return ap.DataLoader(dataset, **{"batch_size": 2, "collate_fn": list} | options)


def saved(name):
    with make(name) as loader:
        list(loader)
        loader.set_epoch(1)
        batches, states = [], [loader.state_dict()]
        for batch in loader:
            batches.append(batch)
            states.append(loader.state_dict())
    # Between epochs, that release kept nothing of the global generators.
    steps = [2] if name in ("global generator", "stream") else [0, 1, len(batches) - 1]
    return {"batches": batches, "states": [states[step] for step in steps]}


if __name__ == "__main__":
    print(json.dumps({name: saved(name) for name in CASES}, separators=(",", ":")))
