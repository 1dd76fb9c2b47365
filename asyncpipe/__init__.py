"""Asyncio-native data loading for machine learning."""

from asyncpipe import decoders
from asyncpipe.adapters.sync import run
from asyncpipe.engine.randomness import rng
from asyncpipe.engine.stats import StageStats, Stats
from asyncpipe.errors import (
    Error,
    FormatError,
    MissingPackageError,
    Origin,
    StageError,
    StateError,
    StorageError,
    WorkerError,
)
from asyncpipe.formats.records import Member
from asyncpipe.loader import Loader
from asyncpipe.pipeline import Pipeline
from asyncpipe.reading import read
from asyncpipe.sources import files, image_folder, source
from asyncpipe.storage.file import File, Storage

__all__ = [
    "Error",
    "File",
    "FormatError",
    "Loader",
    "Member",
    "MissingPackageError",
    "Origin",
    "Pipeline",
    "StageError",
    "StageStats",
    "StateError",
    "Stats",
    "Storage",
    "StorageError",
    "WorkerError",
    "decoders",
    "files",
    "image_folder",
    "read",
    "rng",
    "run",
    "source",
]
