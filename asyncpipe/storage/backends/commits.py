"""Lets a `File` of the Hub take its commit along, to a worker or to another loader.

The commit is not in the URL, or each push would make new downloads, caches and indexes of files
that have not changed.
"""

import copy
from typing import Any

from asyncpipe.engine.hashing import blake2
from asyncpipe.storage.file import Storage


class OptionsWithCommits(dict[str, Any]):
    """Storage options. `commits` is no key, so other filesystems and cache keys don't see it."""

    commits: dict[str, str]


def with_commits(storage: Storage, commits: dict[str, str]) -> Storage:
    """A loader that has no commit yet for one of these repositories takes it from this storage."""
    pinned = copy.copy(storage)
    pinned.options = OptionsWithCommits(storage.options)
    pinned.options.commits = commits
    pinned._identity = blake2(storage._identity + ascii(commits).encode(), size=16).digest()
    return pinned
