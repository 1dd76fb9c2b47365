"""The public names, but for those that `__init__.py` imports on first use."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from asyncpipe import decoders as decoders
from asyncpipe import extend as extend
from asyncpipe.bridge.per_worker import per_worker as per_worker
from asyncpipe.engine.origins import Origins as Origins
from asyncpipe.engine.randomness import rng as rng
from asyncpipe.engine.stats import StageStats as StageStats
from asyncpipe.engine.stats import Stats as Stats
from asyncpipe.errors import Error as Error
from asyncpipe.errors import FormatError as FormatError
from asyncpipe.errors import MissingPackageError as MissingPackageError
from asyncpipe.errors import Origin as Origin
from asyncpipe.errors import RankError as RankError
from asyncpipe.errors import StageError as StageError
from asyncpipe.errors import StateError as StateError
from asyncpipe.errors import StorageError as StorageError
from asyncpipe.errors import WorkerError as WorkerError
from asyncpipe.formats.records import Member as Member
from asyncpipe.ops.summary import Summary as Summary
from asyncpipe.pipeline import Pipeline as Pipeline
from asyncpipe.plan.inspection import Check as Check
from asyncpipe.runtime.background_loop import run as run
from asyncpipe.runtime.loader import Loader as Loader
from asyncpipe.sources import concat as concat
from asyncpipe.sources import files as files
from asyncpipe.sources import folder_classes as folder_classes
from asyncpipe.sources import hub as hub
from asyncpipe.sources import image_folder as image_folder
from asyncpipe.sources import mix as mix
from asyncpipe.sources import read as read
from asyncpipe.sources import source as source
from asyncpipe.sources import tokens as tokens
from asyncpipe.sources import zip as zip
from asyncpipe.storage.file import File as File
from asyncpipe.storage.file import Storage as Storage

if _TYPE_CHECKING:
    from asyncpipe import testing as testing
