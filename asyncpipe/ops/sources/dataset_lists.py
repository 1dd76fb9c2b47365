"""Detects on a resume that a map-style dataset has its samples in another order, where possible.

Most attributes can't be compared: they may be caches, counters or paths on one node. So it checks
only the indices of a torch `Subset`, and the order of a list that still has the same names.
"""

import os
from collections.abc import Iterator
from operator import is_not
from typing import Any
from zlib import crc32

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.ops.sources.tables import is_instance

_TORCH_DATA = "torch.utils.data"
_MAX_DEPTH = 8


class DatasetCheck:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._known: dict[str, tuple[list[Any], tuple[int, int] | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetCheck, (self._dataset,)

    async def run(self, ctx: Context, number: int, shared: bool) -> None:
        prefix = f"{number} (its items: "
        found = await ctx.threads.run(lambda: list(self._summaries(self._dataset, "", _MAX_DEPTH)))
        _forget(ctx.memo.found, prefix)
        if ctx.fresh:  # A dataset may put itself in a new order for each epoch.
            _forget(ctx.memo.expected, prefix)
        for what, summary in found:
            ctx.memo.check_input(f"{prefix}{what})", summary)
        _forget(ctx.memo.expected, prefix)

    def _summaries(self, dataset: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
        if is_instance(dataset, _TORCH_DATA, "Subset"):
            crc = crc32(np.asarray(dataset.indices, np.int64).tobytes())
            yield f"{path}.indices", f"a Subset with the indices {crc:08x} (seed random_split)"
        for name, value in list(getattr(dataset, "__dict__", {}).items()):
            if name == "datasets" and is_instance(dataset, _TORCH_DATA, "ConcatDataset"):
                for index, part in enumerate(value):
                    yield from self._summaries(part, f"{path}.datasets[{index}]", depth - 1)
            elif depth and is_instance(value, _TORCH_DATA, "Dataset"):
                yield from self._summaries(value, f"{path}.{name}", depth - 1)
            elif type(value) in (list, tuple) and (sums := self._sums(f"{path}.{name}", value)):
                # The key has the unordered checksum, so a list with other names is not compared.
                what = f"{path}.{name} {sums[0]:x}"
                yield what, f"a dataset with {path}.{name} in the order {sums[1]:08x} (sort it)"

    def _sums(self, path: str, items: Any) -> tuple[int, int] | None:
        """An unordered and an ordered checksum of the names. None if it is not a list of names."""
        if len(items) < 2 or _name_in(items[0]) is None:
            return None
        members = list(items)
        earlier, sums = self._known.get(path, ([], None))
        if len(earlier) != len(members) or any(map(is_not, earlier, members)):
            names = [_name_in(each) or "" for each in members]
            crcs = np.array([crc32(name.encode(errors="replace")) for name in names], np.uint64)
            sums = int(crcs.sum()), crc32(crcs.tobytes())
            self._known[path] = members, sums
        return sums


def _forget(inputs: dict[str, str], prefix: str) -> None:
    for key in [key for key in inputs if key.startswith(prefix)]:
        del inputs[key]


def _name_in(item: Any) -> str | None:
    """A path or an ID, by itself or first in a tuple, as in torchvision's `samples`."""
    if type(item) is tuple and item:
        item = item[0]
    return str(item) if isinstance(item, (str, os.PathLike)) else None
