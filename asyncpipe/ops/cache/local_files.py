"""The versions of local files, and a guess at which of them a user's function reads."""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable
from itertools import chain, product

from asyncpipe.ops.cache.fingerprinting.parts import WalkNotes
from asyncpipe.storage.urls import is_local

MISSING = "missing"

_LIKE_A_FILE = re.compile(r"/|\.\w{1,12}$")
_GLOB = re.compile(r"(.*?[^/.*?[])/[^/]*\*.*")  # With the folder that it starts in.
_ENDING = re.compile(r"([_-][\w-]*)?(\.[A-Za-z]\w{0,11})+")
_TREE = "/**/*|"
_NO_DATA = (".py", ".pyc", ".items", ".items.key", ".part")
_LISTS_FOLDER = {"listdir", "scandir", "iterdir", "walk"}
_TESTS_EXISTENCE = {"exists", "isfile", "is_file"}
_MAX_PATH = 1024
_MAX_FOLDERS = 4


def named_files(notes: WalkNotes, listed: Iterable[str]) -> dict[str, str]:
    """The version of each local file that the strings in the fingerprinted code may refer to.

    A string may be a path, a glob, a folder, or a name inside such a folder. An ending such as
    ".json" refers to those files in a folder, and to any that lie beside another known file.
    """
    texts = set(filter(_may_be_path, notes.strings()))
    names = set(filter(_LIKE_A_FILE.search, texts))
    # Without the strings in long lists, which are data.
    constants = {text for text in notes.strings(few=True) if text in texts and text.strip("/.")}
    folders = sorted(text for text in constants if os.path.isdir(os.path.expanduser(text)))
    names |= _inside(folders[:_MAX_FOLDERS], names)
    versions = _existing(names, _file_version)
    if endings := sorted(filter(_ENDING.fullmatch, constants)):
        stems = {os.path.splitext(path)[0] for path in chain(versions, filter(is_local, listed))}
        versions |= _existing(map("".join, product(stems, endings)), _file_version)
    # Only constants are expanded as globs, since a row of text may contain anything.
    globs = {name for name in constants if "*" in name and _LIKE_A_FILE.search(name)}
    globs |= _inside(folders, {f"**/{name}" for name in globs} if "rglob" in notes.names else globs)
    if endings or notes.names & _LISTS_FOLDER or "*" in constants:
        globs |= _inside(folders, {f"{_TREE[1:]}{'|'.join(endings)}"})
    versions |= _existing(globs, local_version)
    if notes.names & _TESTS_EXISTENCE:
        tested = set(filter(_LIKE_A_FILE.search, constants))
        versions = dict.fromkeys(tested | _inside(folders, tested), MISSING) | versions
    return versions


def _inside(folders: list[str], names: set[str]) -> set[str]:
    return {f"{folder.rstrip('/')}/{name.lstrip('/')}" for folder, name in product(folders, names)}


def _existing(paths: Iterable[str], version_of: Callable[[str], str]) -> dict[str, str]:
    versions = ((path, version_of(path)) for path in paths)
    return {path: version for path, version in versions if version != MISSING}


def local_version(path: str) -> str:
    """Of a file, of a glob, or of a folder's files with some endings: `folder/**/*|.jpg|.txt`."""
    if (version := _file_version(path)) != MISSING or "*" not in path:
        return version
    path = os.path.expanduser(path)
    folder, is_tree, endings = path.partition(_TREE)
    if is_tree:
        wanted = tuple(endings.split("|"))
        names = [
            os.path.join(top, name)
            for top, _, files in os.walk(folder)
            for name in files
            if name.endswith(wanted) and not name.endswith(_NO_DATA)
        ]
    elif (start := _GLOB.fullmatch(path)) is not None and os.path.isdir(start[1]):
        names = glob.glob(path, recursive=True)
    else:
        return MISSING
    found = [(name, _file_version(name)) for name in sorted(names)]
    return hashlib.sha256(ascii(found).encode()).hexdigest() if found else MISSING


def _file_version(path: str) -> str:
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return MISSING
    return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else MISSING


def _may_be_path(text: str) -> bool:
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or not is_local(text):
        return False
    # The fingerprint covers Python code already, and the kernel's files have no useful dates.
    return not text.endswith(".py") and not text.startswith(("/proc", "/sys/"))
