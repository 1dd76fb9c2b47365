"""The versions of local files, and the files that a fingerprint's strings name."""

import glob
import hashlib
import os
import re
import stat
from itertools import product

from asyncpipe.engine.fingerprinting.parts import Notes
from asyncpipe.storage.urls import is_local

MISSING = "missing"

_LIKE_A_FILE = re.compile(r"/|\.\w{1,12}$")
_GLOB = re.compile(r"(.*?[^/.*?[])/[^/]*\*.*")  # With the folder that it starts in.
_MAX_PATH = 1024
_MAX_FOLDERS = 4


def named_files(notes: Notes) -> dict[str, str]:
    """By path, by glob, or by a folder and a name in it, as a dataset with a `root` has them."""
    texts = set(filter(_may_be_path, notes.strings()))
    names = set(filter(_LIKE_A_FILE.search, texts))
    settings = {text for text in notes.strings(few=True) if text in texts and text.strip("/.")}
    folders = sorted(text for text in settings if os.path.isdir(os.path.expanduser(text)))
    names |= _inside(folders[:_MAX_FOLDERS], names)
    # A glob is expanded only if it is a setting: a row of text may hold anything.
    globs = {name for name in settings if "*" in name and _LIKE_A_FILE.search(name)}
    globs |= _inside(folders, globs)
    versions = {name: _file_version(os.path.expanduser(name)) for name in names}
    versions |= {name: local_version(name) for name in globs}
    return {name: version for name, version in versions.items() if version != MISSING}


def _inside(folders: list[str], names: set[str]) -> set[str]:
    return {f"{folder.rstrip('/')}/{name.lstrip('/')}" for folder, name in product(folders, names)}


def local_version(path: str) -> str:
    path = os.path.expanduser(path)
    if (version := _file_version(path)) != MISSING or "*" not in path:
        return version
    if (start := _GLOB.fullmatch(path)) is None or not os.path.isdir(start[1]):
        return MISSING
    found = [(name, _file_version(name)) for name in sorted(glob.glob(path, recursive=True))]
    return hashlib.sha256(ascii(found).encode()).hexdigest() if found else MISSING


def _file_version(path: str) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else MISSING


def _may_be_path(text: str) -> bool:
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or not is_local(text):
        return False
    # Code counts by what it does, and the kernel's files have no dates to go by.
    return not text.endswith(".py") and not text.startswith(("/proc", "/sys/"))
