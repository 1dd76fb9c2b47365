"""Two ways to balance classes: a sampler of your own as a stage, and one of torch's."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from torch.utils.data import WeightedRandomSampler

import asyncpipe as ap

LABELS = ["cat"] * 90 + ["dog"] * 10


async def balanced(indices: AsyncIterator[int]) -> AsyncIterator[int]:
    """Each class in turn, with the smaller ones drawn again as needed."""
    by_label = defaultdict(list)
    async for index in indices:
        by_label[LABELS[index]].append(index)
    for _ in range(len(LABELS) // len(by_label)):
        for members in by_label.values():
            yield int(ap.rng().choice(members))


if __name__ == "__main__":
    own = ap.source(range(len(LABELS))).pipe(balanced).map(LABELS.__getitem__)

    weights = [1 / LABELS.count(label) for label in LABELS]
    wrapped = ap.source(LABELS).sample(WeightedRandomSampler(weights, num_samples=1000))

    for name, pipe in {"own": own, "torch's": wrapped}.items():
        print(name, dict(sorted(Counter(pipe).items())))
