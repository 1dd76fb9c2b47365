"""The source of labelled images, sounds or videos, from a folder of class folders."""

import os
import re
from array import array
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, KeysView, Mapping
from typing import Any
from urllib.parse import unquote
from zlib import crc32

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import StorageError
from asyncpipe.formats.kinds import IMAGES
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.storage.backends.base import Entry
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import Listing, find
from asyncpipe.storage.listing.hidden import NameFilter
from asyncpipe.storage.listing.packed import EntrySorter
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import is_http, is_local, redact

_DEFAULT_EXTENSIONS = tuple(sorted(IMAGES))
_NAMES_SHOWN = 5


class _ImageListing(Listing):
    def __init__(
        self, source: "ImageFolder", folders: Iterable[str], found: EntrySorter, format_2: bool
    ) -> None:
        super().__init__(source.storage, format_2=format_2)
        self.classes = list(source.classes or sorted(folders))
        self.extensions = source.extensions
        self.labels = array("i")
        numbers = {name: number for number, name in enumerate(self.classes)}
        unlisted: dict[str, None] = {}
        for key, size in found.sorted():
            name, _, url = key.split("\0")
            if name in numbers:
                self.extend([(url, size)])
                self.labels.append(numbers[name])
            else:
                unlisted[name] = None
        if unlisted:
            raise StorageError(
                f"{redact(source.root)!r} has files of {_some(list(unlisted))}, but classes= lists "
                f"only {_some(self.classes)}. Add each folder's exact name to the end of classes=. "
                'Then filter() on "class" if you do not want its files.'
            )

    @property
    def summary(self) -> str:
        names = crc32(ascii(self.classes).encode())
        chosen = f", with the extensions {' '.join(self.extensions)}" if self.extensions else ""
        return f"{super().summary} in {len(self.classes)} classes ({names:08x}){chosen}"


class ImageFolder(FileSource[dict[str, Any]]):
    extensions: tuple[str, ...] | None = None  # Sorted, in lower case, and with no first dot.
    classes: tuple[str, ...] | None = None

    @property
    def signature(self) -> str:
        options = [f"extensions={' '.join(self.extensions)}"] if self.extensions else []
        if self.classes:
            options.append(f"{len(self.classes)} classes {crc32(ascii(self.classes).encode()):08x}")
        return f"image_folder({', '.join(options)})" if options else "image_folder"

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
        walk = _ClassFolders(self.root, self.extensions or _DEFAULT_EXTENSIONS, format_2)
        found = await walk.files(ctx, ctx.stats[self.name], storage)
        await ctx.threads.run(walk.add_local_folders)
        images = await ctx.threads.run(_ImageListing, self, walk.classes, found, format_2)
        if len(images):
            return images
        wanted = f"{' or '.join(self.extensions)} files" if self.extensions else "images"
        hint = "For images without classes, use ap.files()."
        if walk.left_out is not None:
            hint = f"To read files such as {walk.left_out!r}, name their kind in extensions=."
        raise StorageError(
            f"There are no {wanted} in the subfolders of {redact(self.root)!r}. image_folder() "
            f"wants root/<class>/<image>. {hint}"
        )


async def list_classes(
    ctx: Context, stats: StageCounters, root: str, storage: Storage
) -> list[str]:
    walk = _ClassFolders(root, ())
    if is_local(root):
        await Tries(ctx, stats, storage, root, "list").until_done(
            lambda _: ctx.threads.run(walk.add_local_folders)
        )
    else:  # Not just its top level: a store may list a folder there that the source never sees.
        await walk.files(ctx, stats, storage)
    if not walk.classes:
        raise StorageError(f"There are no class folders in {redact(root)!r}.")
    return sorted(walk.classes)


def checked_extensions(given: Any) -> tuple[str, ...] | None:
    """None for the default ones, so that a state does not depend on how they were asked for."""
    listed = [given] if isinstance(given, str) else given
    if (texts := arguments.names("extensions", listed, 'extensions such as "mp4"')) is None:
        return None
    words = re.findall(r"[^\s,;|]+", " ".join(texts).lower())
    found = tuple(sorted({word.removeprefix("*").removeprefix(".") for word in words}))
    if not found or not all(re.fullmatch(r"[\w+-]+(\.[\w+-]+)*", each) for each in found):
        raise ValueError(f'extensions must be endings such as "mp4" or ".nii.gz", not {given!r}.')
    return None if found == _DEFAULT_EXTENSIONS else found


def checked_classes(given: Any) -> tuple[str, ...] | None:
    if isinstance(given, (Awaitable, str, os.PathLike)):
        arguments.discard(given)
        raise TypeError(
            "classes must be a list of names. For those of a folder, pass "
            "await ap.folder_classes(root), or ap.run(ap.folder_classes(root)) in sync code."
        )
    if isinstance(given, Mapping):  # Such as torchvision's `class_to_idx`.
        if set(given.values()) != set(range(len(given))):
            raise ValueError("A dict of classes must map names to the labels 0, 1, 2 and so on.")
        given = sorted(given, key=given.__getitem__)
    elif isinstance(given, KeysView):  # It has an order, and would be sorted as a set is.
        given = list(given)
    if (names := arguments.names("classes", given, "the names of class folders")) is None:
        return None
    if repeated := [str(name) for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes has {_some(repeated)} more than once.")
    return tuple(map(str, names))  # NumPy's strings would have another checksum.


class _ClassFolders:
    """Finds the class folders under a root, and their files that have one of the extensions."""

    def __init__(self, root: str, extensions: Iterable[str], format_2: bool = False) -> None:
        self.classes: set[str] = set()
        self.left_out: str | None = None  # The name of a file that has another extension.
        self._root = root
        self._endings = tuple(f".{each}" for each in extensions)
        # A store has no empty folders, so a hidden file may be the only sign of an empty class.
        self._filter = NameFilter(dots=is_local(root), markers=not format_2, files=False)

    async def files(self, ctx: Context, stats: StageCounters, storage: Storage) -> EntrySorter:
        return await find(ctx, stats, self._root, storage, self._keyed, name_filter=self._filter)

    def add_local_folders(self) -> None:
        """An empty class gets a label too, so that all splits' labels agree."""
        if is_local(self._root):
            self.classes.update(filter(self._filter.keeps_folder, _folders_in(self._root)))

    def _keyed(self, named: Iterable[tuple[str, Entry]]) -> Iterator[Entry]:
        """With keys in torchvision's order: by class, then by folder, and then by name."""
        for path, (url, size) in named:
            *folders, name = (unquote(path) if is_http(self._root) else path).split("/")
            if folders and not _is_hidden(folders[0]):
                self.classes.add(folders[0])
                if any(map(_is_hidden, (*folders, name))):
                    continue
                if name.lower().endswith(self._endings):
                    yield f"{folders[0]}\0{'/'.join(folders)}\0{url}", size
                else:
                    self.left_out = name


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + f" and {more} more" * (more > 0)


def _folders_in(root: str) -> list[str]:
    names = os.listdir(root) if os.path.isdir(root) else []
    return [name for name in names if os.path.isdir(root + name) and not _is_hidden(name)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
