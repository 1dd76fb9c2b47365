"""The functions that begin a pipeline."""

import asyncio
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, Unpack, cast, overload

import numpy as np

from asyncpipe import arguments
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.ops.indexed import SequenceSource
from asyncpipe.ops.sources.dataset_lists import DatasetCheck
from asyncpipe.ops.sources.files import Files
from asyncpipe.ops.sources.image_folder import ImageFolder
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.sources.lists import ListCheck, can_be_checked
from asyncpipe.ops.sources.queue_source import QueueSource
from asyncpipe.ops.sources.tables import Rows, by_row, is_instance
from asyncpipe.ops.transform.map_options import MapOptions, check_map
from asyncpipe.ops.transform.mapping import DatasetItems
from asyncpipe.pipeline import Pipeline
from asyncpipe.storage.file import DEFAULT_STORAGE, File, Storage, check_storage
from asyncpipe.storage.urls import common_folder, normalise, split_chain

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Dataset(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


@overload
def source(
    x: Iterable[T] | AsyncIterable[T], *, verify: bool = True, **map_options: Unpack[MapOptions]
) -> Pipeline[T]: ...
@overload
def source(
    x: asyncio.Queue[T], *, ahead: int | None = None, name: str | None = None
) -> Pipeline[T]: ...
@overload
def source(
    x: _Dataset[T], *, verify: bool = True, **map_options: Unpack[MapOptions]
) -> Pipeline[T]: ...
@overload
def source(
    x: Callable[[], Iterable[T] | AsyncIterable[T] | Awaitable[Iterable[T]]],
    *,
    verify: bool = True,
    **map_options: Unpack[MapOptions],
) -> Pipeline[T]: ...
def source(x: Any, *, verify: bool = True, **map_options: Any) -> Pipeline[Any]:
    """The items of a sequence, table, dataset, iterable or `asyncio.Queue`, or a function's.

    A dataset's `__getitem__` runs in processes unless `map`'s options say otherwise. A sync
    iterable runs on a thread of its own, or on the loop with `executor="inline"`. A queue is read
    only `ahead` steps before the consumer, if that is given. With `verify=False`, neither a resume
    nor the ranks check that the items are the same.
    """
    _refuse_lookalikes(x)
    x = by_row(x)
    name = map_options.pop("name", None)
    arguments.stage_name(name)
    name = name or "source"
    if isinstance(x, asyncio.Queue):
        ahead = arguments.positive_or_none("ahead", map_options.pop("ahead", None))
        if map_options:
            raise ValueError("A queue takes no options but ahead=. Put work in a map() after it.")
        return Pipeline(QueueSource(x, ahead, name=name))
    if not _has_random_access(x):
        inline = _runs_inline(x, map_options)
        return Pipeline(IterableSource(x, inline, verify=bool(verify), name=name))
    in_memory = isinstance(x, (list, tuple, range, np.ndarray, Rows))
    in_memory = in_memory or is_instance(x, "torch", "Tensor")
    check = (ListCheck if can_be_checked(x) else DatasetCheck)(x) if verify else None
    if in_memory and not map_options:
        return Pipeline(SequenceSource(x, check=check, name=name))
    fetch = x.__getitem__
    executor = "inline" if in_memory or is_async(fetch) else "process"
    if map_options.get("batch_size") is not None:
        raise ValueError("A dataset is read item by item. Put batch() after it.")
    options = check_map(fetch, **{"executor": executor, **map_options})
    slow_len = options["executor"] != "inline"
    indices: SequenceSource[int] = SequenceSource(
        _Indices(x), slow_len, check, name=f"indices of {name}"
    )
    return Pipeline(DatasetItems(indices, fetch, name=name, **options))


def files(
    urls: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    storage: Storage | None = None,
) -> Pipeline[File]:
    """The files of a path, URL, folder, glob or brace range, or of a list of them in its order.

    Folders and globs leave out hidden names, and writers' markers such as `_SUCCESS`.
    """
    check_storage(storage)
    if isinstance(urls, (set, frozenset)):
        raise TypeError("A set has no fixed order. Pass sorted(urls).")
    several = isinstance(urls, Iterable) and not isinstance(urls, (str, bytes))
    given: list[Any] = list(cast(Iterable[Any], urls)) if several else [urls]
    for url in given:
        if not isinstance(url, (str, os.PathLike)):
            raise TypeError(f"files() takes paths and URLs, not {type(url).__name__}.")
    if not given or "" in given:
        raise ValueError("files() was given an empty list or an empty path.")
    patterns = tuple(map(normalise, given))
    folder = common_folder(patterns)
    return Pipeline(Files(patterns, storage or DEFAULT_STORAGE, folder, several, name="files"))


def image_folder(
    root: str | os.PathLike[str], *, storage: Storage | None = None
) -> Pipeline[dict[str, Any]]:
    """`{"image": File, "label": int, "class": str}` for each `root/<class>/**/<image>`.

    The order and the labels are those of torchvision's `ImageFolder`.
    """
    check_storage(storage)
    if not isinstance(root, (str, os.PathLike)) or root == "":
        raise TypeError(f"image_folder() takes the path or URL of a folder, not {root!r}.")
    before, link, after = split_chain(normalise(root))
    folder = before + link + "/" * (not link.endswith("/")) + after
    return Pipeline(ImageFolder(folder, storage or DEFAULT_STORAGE, name="image_folder"))


@dataclass(frozen=True)
class _Indices:
    """A dataset's indices. Its length is asked for only when a pass starts, as that may be I/O."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> int:
        return index


def _refuse_lookalikes(x: Any) -> None:
    if isinstance(x, (str, bytes, os.PathLike)):
        raise TypeError("source() takes a collection of items. For a path or URL, use ap.files().")
    if isinstance(x, Mapping):
        raise TypeError(
            "source() can't tell which part of a dict you mean. Pass list(x.items()), or for the "
            "rows of a dict of columns, pyarrow.table(x) or pandas.DataFrame(x)."
        )
    if isinstance(x, (set, frozenset)):
        raise TypeError("A set has no fixed order. Pass sorted(x).")


def _has_random_access(x: Any) -> bool:
    if is_instance(x, "torch.utils.data", "IterableDataset"):
        return False  # It inherits a `__getitem__` that only raises.
    return hasattr(type(x), "__len__") and hasattr(type(x), "__getitem__")


def _runs_inline(x: Any, options: dict[str, Any]) -> bool:
    if not isinstance(x, (Iterable, AsyncIterable)) and not callable(x):
        raise TypeError(
            "source() takes a sequence, a dataset, an iterable, an async iterable or a function "
            f"that returns one, not {type(x).__name__}."
        )
    executor = options.pop("executor", "thread")
    if options or executor not in ("inline", "thread"):
        raise ValueError(
            'An iterable gives its items one by one, so its only option is executor="thread" or '
            '"inline". Put work that should run in parallel in a map() after it.'
        )
    return bool(executor == "inline")
