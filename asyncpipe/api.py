"""The public names that need no torch."""

from asyncpipe import decoders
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
from asyncpipe.ops.summary import Summary
from asyncpipe.pipeline import Pipeline
from asyncpipe.plan.inspection import Check
from asyncpipe.reading import read
from asyncpipe.runtime.background_loop import run
from asyncpipe.runtime.loader import Loader
from asyncpipe.sources import files, image_folder, source
from asyncpipe.storage.file import File, Storage

__all__ = [
    "Check",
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
