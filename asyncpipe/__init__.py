"""Asyncio-native data loading for machine learning."""

import importlib
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

# A worker runs little of the library, and importing the rest would double its start-up time. So
# it has `rng` at hand, and finds the other names through `__getattr__`.
from asyncpipe.engine.randomness import rng as rng

if TYPE_CHECKING or "asyncpipe_worker" not in sys._xoptions:
    from asyncpipe.api import *  # noqa: F403

if TYPE_CHECKING:
    from asyncpipe.adapters.dataloader import DataLoader as DataLoader
else:

    def __getattr__(name):
        if name == "DataLoader":  # It imports torch.
            return importlib.import_module("asyncpipe.adapters.dataloader").DataLoader
        if name.isidentifier() and name[0] != "_" and find_spec(f"asyncpipe.{name}"):
            return importlib.import_module(f"asyncpipe.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = vars(importlib.import_module("asyncpipe.api"))
            if name == "__all__":
                return sorted([*(each for each in api if each[0] != "_"), "DataLoader", "testing"])
            if name in api:
                return api[name]
        raise AttributeError(f"module 'asyncpipe' has no attribute {name!r}")
