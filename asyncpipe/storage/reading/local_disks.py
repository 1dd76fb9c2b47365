"""Files on local disks, which a worker can read faster than it can be sent their bytes."""

import os
from contextlib import suppress
from functools import lru_cache

from asyncpipe.errors import StorageError
from asyncpipe.storage.faults import replaced
from asyncpipe.storage.file import File, as_file

# Not network filesystems such as NFS, which need many more reads in flight than there are workers.
_OWN_DISKS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}


@lru_cache(maxsize=64)
def is_on_local_disk(folder: str) -> bool:
    """Whether this folder, and everything mounted inside it, is on a local disk."""
    with suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as table:
        kinds = {point.rstrip("/") + "/": kind for _, point, kind, *_ in map(str.split, table)}
        # Check the path as given first, since resolving links on a network mount could block.
        return _on_own_disks(folder, kinds) and _on_own_disks(os.path.realpath(folder), kinds)
    return False


def _on_own_disks(folder: str, kinds: dict[str, str]) -> bool:
    folder = folder.rstrip("/") + "/"
    own = max(filter(folder.startswith, kinds), key=len, default="")
    inside = [kind for point, kind in kinds.items() if point.startswith(folder)]
    return {kinds.get(own), *inside} <= _OWN_DISKS


def read_local_file(path: File | str | os.PathLike[str]) -> bytes:
    file = as_file(path, None)
    try:
        with open(file.url, "rb", buffering=0) as opened:
            before = os.fstat(opened.fileno())
            data = opened.readall()
            after = os.fstat(opened.fileno())
    except OSError as error:
        raise StorageError(f"Could not read {file.url}: {type(error).__name__}: {error}") from error
    changed = (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns)
    if before.st_size and changed:
        raise replaced(file.url)
    return data
