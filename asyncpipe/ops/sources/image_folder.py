"""The source of labelled images, from a folder of class folders."""

import os
from array import array
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote
from zlib import crc32

from asyncpipe.engine.context import Context
from asyncpipe.errors import StorageError
from asyncpipe.formats.kinds import IMAGES
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.storage.backends.base import Entry
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import Listing, find
from asyncpipe.storage.listing.hidden import NameFilter
from asyncpipe.storage.listing.packed import EntrySorter
from asyncpipe.storage.urls import is_http, is_local, redact


class _ImageListing(Listing):
    def __init__(
        self, storage: Storage, classes: Iterable[str], found: EntrySorter, format_2: bool
    ) -> None:
        super().__init__(storage, format_2=format_2)
        self.classes = sorted(classes)
        self.labels = array("i")
        numbers = {name: number for number, name in enumerate(self.classes)}
        for key, size in found.sorted():
            name, _, url = key.split("\0")
            self.extend([(url, size)])
            self.labels.append(numbers[name])

    @property
    def summary(self) -> str:
        names = crc32(ascii(self.classes).encode())
        return f"{super().summary} in {len(self.classes)} classes ({names:08x})"


class ImageFolder(FileSource[dict[str, Any]]):
    signature = "image_folder"

    @property
    def root(self) -> str:
        """Its path ends in a slash."""
        return self.patterns[0]

    def sample(self, file: File, listing: _ImageListing, number: int) -> dict[str, Any]:
        label = listing.labels[number]
        return {"image": file, "label": label, "class": listing.classes[label]}

    async def list_with(
        self, ctx: Context, storage: Storage, format_2: bool = False
    ) -> _ImageListing:
        classes: set[str] = set()
        # A store has no empty folders, so a hidden file may be the only sign of an empty class.
        name_filter = NameFilter(dots=is_local(self.root), markers=not format_2, files=False)

        def with_sort_keys(named: Iterable[tuple[str, Entry]]) -> Iterator[Entry]:
            """In torchvision's order: by class, then by folder, and then by name."""
            for path, (url, size) in named:
                *folders, name = (unquote(path) if is_http(self.root) else path).split("/")
                if folders and not _is_hidden(folders[0]):
                    classes.add(folders[0])
                    is_image = name.rpartition(".")[2].lower() in IMAGES and "." in name
                    if is_image and not any(map(_is_hidden, (*folders, name))):
                        yield f"{folders[0]}\0{'/'.join(folders)}\0{url}", size

        stats = ctx.stats[self.name]
        found = await find(ctx, stats, self.root, storage, with_sort_keys, name_filter=name_filter)
        if is_local(self.root):  # An empty class gets a label, so that all splits' labels agree.
            folders = await ctx.threads.run(_folders_in, self.root)
            classes.update(filter(name_filter.keeps_folder, folders))
        images = await ctx.threads.run(_ImageListing, self.storage, classes, found, format_2)
        if not len(images):
            raise StorageError(
                f"There are no images in the subfolders of {redact(self.root)!r}. image_folder() "
                "wants root/<class>/<image>. For images without classes, use ap.files()."
            )
        return images


def _folders_in(root: str) -> list[str]:
    names = os.listdir(root) if os.path.isdir(root) else []
    return [name for name in names if os.path.isdir(root + name) and not _is_hidden(name)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
