"""Lists the files that a command is given, and checks the saved datasets among them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

from asyncpipe.errors import StorageError, UsageError, escaped
from asyncpipe.ops.readers import saved_datasets as saves
from asyncpipe.sources import files, source
from asyncpipe.storage.faults import is_transient
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.urls import name_of, normalise, redact

Options: TypeAlias = list[tuple[str, Any]]


def listed_files(urls: list[str], options: Options) -> list[File]:
    found = list(files(urls, storage=Storage(dict(options))))
    if len(kept := saves.without_extras(found)) < len(found):
        example = escaped(redact(min({file.url for file in found} - {file.url for file in kept})))
        print(f"Left out what save_to_disk's shards have beside them, such as {example}.")
    return kept


def unfinished_saves(urls: list[str], listed: list[File]) -> Iterator[tuple[str, str, bool]]:
    """Each one's folder, what is wrong, and whether `read_arrow` refuses it. It does not if the
    shards were named, which a shell's glob does too."""
    folders = saves.shards_by_folder(listed)
    globs = list(saves.globs_of(map(normalise, urls))) if folders else []
    for folder, shards in folders.items():
        is_wanted = partial(saves.matches, globs, folder)
        try:
            saves.require_all(shards, is_wanted)
        except UsageError as error:
            yield folder, error.args[0], True
            continue
        try:
            saves.require_finished(shards, _read(saves.state_beside(shards[0])))
        except UsageError as error:
            yield folder, error.args[0], any(is_wanted(name_of(each.url)) for each in shards)
            continue
        try:
            saves.require_all(shards, lambda _: True)
        except UsageError:
            yield folder, f"Only some of the shards in {folder} were given.", False


def _read(file: File) -> bytes | None:
    try:
        (read,) = source([{"data": file}]).read_bytes(field="data")
    except StorageError as error:
        if is_transient(error.__cause__):
            raise
        return None
    return bytes(read["data"])
