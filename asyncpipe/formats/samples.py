"""Groups a tar's members into samples, by WebDataset's convention."""

import re
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

from asyncpipe.errors import FormatError
from asyncpipe.formats.tar import TarParser

Sample: TypeAlias = dict[str, Any]

_METADATA = re.compile(r"__[^/]*__($|/)")


class SampleParser:
    """`feed` gives each sample with the offset at which the next begins; `close` gives the last."""

    def __init__(self, url: str, offset: int, fields: Collection[str] | None) -> None:
        self._url = url
        self._fields = fields
        self._tar = TarParser(offset)
        self._sample: Sample | None = None
        self._seen: set[str] = set()

    def feed(self, chunk: bytes) -> Iterator[tuple[Sample, int]]:
        for name, data, start in self._tar.feed(chunk):
            folder, slash, base = name.rpartition("/")
            stem, dot, field = base.partition(".")
            # Hidden files, such as macOS's `._x.jpg`, have no stem. A README has no dot.
            if not stem or not dot or (name[0] == "_" and _METADATA.match(name)):
                continue
            key, field = folder + slash + stem, field.lower()
            if self._sample is None or key != self._sample["__key__"]:
                if self._sample is not None:
                    yield self._sample, start
                self._sample = {"__key__": key, "__url__": self._url}
                self._seen = {"__key__", "__url__"}
            if field in self._seen:
                raise FormatError(
                    f"The sample {key!r} has its field {field!r} again at byte {start}."
                )
            self._seen.add(field)
            if self._fields is None or field in self._fields:
                if data is None:
                    raise FormatError(
                        f"The member {name!r} at byte {start} is a link. Pack the archive again "
                        "with `tar --dereference --hard-dereference`."
                    )
                self._sample[field] = data

    def close(self) -> Iterator[Sample]:
        self._tar.close()
        if self._sample is not None:
            yield self._sample
