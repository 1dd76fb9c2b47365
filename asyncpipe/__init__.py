"""Asyncio-native data loading for machine learning."""

import importlib
import sys
from typing import TYPE_CHECKING

from asyncpipe.engine.randomness import rng

# A worker runs little of the library, and importing the rest would double its start-up time.
if TYPE_CHECKING or "asyncpipe_worker" not in sys._xoptions:
    from asyncpipe.api import *  # noqa: F403

if TYPE_CHECKING:
    from asyncpipe.adapters.dataloader import DataLoader
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'asyncpipe' has no attribute {name!r}")
        home = "adapters.dataloader" if name == "DataLoader" else "api"  # The first imports torch.
        if name == "decoders":
            return importlib.import_module("asyncpipe.decoders")
        return getattr(importlib.import_module(f"asyncpipe.{home}"), name)


__all__ = [
    "Check",
    "DataLoader",
    "Error",
    "File",
    "FormatError",
    "Loader",
    "Member",
    "MissingPackageError",
    "Origin",
    "Pipeline",
    "RankError",
    "StageError",
    "StageStats",
    "StateError",
    "Stats",
    "Storage",
    "StorageError",
    "Summary",
    "WorkerError",
    "concat",
    "decoders",
    "files",
    "image_folder",
    "mix",
    "per_worker",
    "read",
    "rng",
    "run",
    "source",
    "zip",
]
