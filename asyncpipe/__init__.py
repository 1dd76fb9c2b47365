"""Asyncio-native data loading for machine learning."""

from asyncpipe.adapters.sync import run
from asyncpipe.engine.randomness import rng
from asyncpipe.engine.stats import StageStats, Stats
from asyncpipe.errors import (
    Error,
    FormatError,
    Origin,
    StageError,
    StateError,
    StorageError,
    WorkerError,
)
from asyncpipe.loader import Loader
from asyncpipe.pipeline import Pipeline
from asyncpipe.reading import read
from asyncpipe.sources import files, source
from asyncpipe.storage.file import File, Storage

__all__ = [
    "Error",
    "File",
    "FormatError",
    "Loader",
    "Origin",
    "Pipeline",
    "StageError",
    "StageStats",
    "StateError",
    "Stats",
    "Storage",
    "StorageError",
    "WorkerError",
    "files",
    "read",
    "rng",
    "run",
    "source",
]
