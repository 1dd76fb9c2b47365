"""Asyncio-native data loading for machine learning."""

from typing import TYPE_CHECKING

from asyncpipe import decoders
from asyncpipe.adapters.sync import run
from asyncpipe.bridge.per_worker import per_worker
from asyncpipe.combining import concat, mix, zip
from asyncpipe.engine.randomness import rng
from asyncpipe.engine.stats import StageStats, Stats
from asyncpipe.errors import (
    Error,
    FormatError,
    MissingPackageError,
    Origin,
    RankError,
    StageError,
    StateError,
    StorageError,
    WorkerError,
)
from asyncpipe.formats.records import Member
from asyncpipe.inspection import Check
from asyncpipe.loader import Loader
from asyncpipe.ops.summary import Summary
from asyncpipe.pipeline import Pipeline
from asyncpipe.reading import read
from asyncpipe.sources import files, image_folder, source
from asyncpipe.storage.file import File, Storage

if TYPE_CHECKING:
    from asyncpipe.adapters.dataloader import DataLoader
else:

    def __getattr__(name):
        if name != "DataLoader":
            raise AttributeError(f"module 'asyncpipe' has no attribute {name!r}")
        from asyncpipe.adapters.dataloader import DataLoader  # It imports torch.

        return DataLoader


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
