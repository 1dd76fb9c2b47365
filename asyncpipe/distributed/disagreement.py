"""The error messages for ranks that differ: in what, and how to fix it."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

from asyncpipe.errors import RankError

_FIXES = {
    "hf://": (
        "The repository changed while they were starting. Start again, or name a commit in the "
        "URL, after its @."
    ),
    "seed": "Give every rank the same seed: each still gets its own samples and augmentations.",
    "epoch": (
        "Each loop counts as an epoch, even a peek with next(iter(dataset)). Start as many loops, "
        "and load a state or call set_epoch(), on every rank alike."
    ),
    "step": "Save every rank's state at one step, or load the list of them all.",
    "(its items": (
        "Every rank must have the same items in the same order: sort what glob, os.listdir or a "
        "set gives, and seed what shuffles or makes it. Where a rank has data of its own, pass "
        "shard=False. If the items differ only in form, pass verify=False to ap.source()."
    ),
    "(its first": (
        "Each rank keeps only its share of an iterable, so one that divides itself by rank, or has "
        "another order on each, would lose data. Have it give all the data in one order, or pass "
        "shard=False to to_torch(). If the items differ only in form, as by augmentation, pass "
        "verify=False to ap.source()."
    ),
}
SAME_DATASET = (
    "Every rank must build the same dataset, and loop over its datasets in the same order. Where a "
    "rank has data of its own, or loops alone, pass shard=False."
)


def require_agreement(by_rank: Iterable[Mapping[str, Any]]) -> None:
    """Compares all ranks' values by name. A rank may lack one, for an input not yet opened."""
    seen: dict[str, tuple[int, Any]] = {}
    for rank, values in enumerate(by_rank):
        for name, value in values.items():
            first, theirs = seen.setdefault(name, (rank, value))
            if theirs == value:
                continue
            if name == "plan":
                stages = enumerate(zip_longest(theirs, value, fillvalue="nothing"), 1)
                name, theirs, value = next((f"stage {n}", a, b) for n, (a, b) in stages if a != b)
            raise RankError(difference(name, (first, theirs), (rank, value)))


def difference(name: str, one: tuple[int, Any], other: tuple[int, Any]) -> str:
    """`one` and `other` are each a rank and its value."""
    fix = next((fix for key, fix in _FIXES.items() if key in name), SAME_DATASET)
    return (
        f"The ranks differ in {name}: rank {one[0]} has {one[1]}, but rank {other[0]} has "
        f"{other[1]}. {fix}"
    )
