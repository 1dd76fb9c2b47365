"""What a peer's user has to write for themselves."""

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from rows import Row

_local = threading.local()


def urls(row: Row, root: str) -> list[str]:
    return [f"{root}/{name}" for name in row.names()]


def shuffled(items: Any) -> list[Any]:
    return random.Random(0).sample(items, len(items))


def read(url: str) -> bytes:
    """Over a kept connection, with the standard library's client, which is the lightest."""
    if "://" not in url:
        with open(url, "rb") as file:
            return file.read()
    parts = urlsplit(url)
    if not hasattr(_local, "connection"):
        _local.connection = HTTPConnection(parts.netloc)
    _local.connection.request("GET", parts.path)
    return _local.connection.getresponse().read()


@dataclass
class Objects:
    urls: list[str]
    work: Callable[[bytes], Any]

    def __len__(self) -> int:
        return len(self.urls)

    def __getitem__(self, index: int) -> Any:
        return self.work(read(self.urls[index]))


def stacked(work: Callable[[Any], Any], inputs: list[Any]) -> np.ndarray:
    return np.stack([work(each) for each in inputs])
