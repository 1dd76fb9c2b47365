"""The stage behind `write_tokens`.

An .idx is published before its .bin and removed after it. So whenever a .bin is there, the .idx
beside it is its own, and an .idx that a kill has left by itself is an error to a reader.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from asyncpipe import arguments
from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field
from asyncpipe.engine.log import logger
from asyncpipe.errors import StorageError
from asyncpipe.formats.tokens import writing
from asyncpipe.formats.tokens.headers import integer_dtype
from asyncpipe.ops.batch.padding import TOKENS
from asyncpipe.ops.tokens.names import BIN, IDX, ending_of, renamed
from asyncpipe.ops.write import Shards, Write
from asyncpipe.storage.faults import is_transient
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import redact
from asyncpipe.storage.versions import look_up
from asyncpipe.storage.writing.publishing import Replacement, Upload, remove
from asyncpipe.storage.writing.shard_names import ShardNames


class WriteTokens(Write):
    field: Field | None
    dtype: str | None

    def shards(self, names: ShardNames, replacement: Replacement | None) -> Shards[Any]:
        return _Pairs(self, names, replacement)

    def files_of(self, url: str) -> list[str]:
        return [renamed(url, IDX), url]

    async def to_replace(self, ctx: Context, names: ShardNames) -> list[str]:
        old = await super().to_replace(ctx, names)
        if not names.numbered:  # Unlike a single file, a pair can't be replaced in one step.
            old += [url for url in self.files_of(names.url(0)) if await self._exists(ctx, url)]
        return sorted(old, key=lambda url: ending_of(url) == BIN)  # The last goes first.

    async def _exists(self, ctx: Context, url: str) -> bool:
        try:
            return (
                await look_up(ctx, ctx.stats[self.name], File(url, None, self.storage)) is not None
            )
        except StorageError as error:
            if is_transient(error.__cause__):
                raise
            return False  # Credentials that may write need not be allowed to read.


def checked_options(pattern: Any, field: Any, dtype: Any) -> dict[str, Any]:
    arguments.field("field", field)
    if isinstance(pattern, (str, os.PathLike)) and ending_of(os.fspath(pattern)) != BIN:
        raise ValueError(
            "The name must end in .bin, as in 'web-%05d.bin'. The .idx goes beside it."
        )
    stored = None if dtype is None else integer_dtype(dtype)
    if stored is not None and stored not in writing.CODES:
        raise ValueError(f"Megatron's format has no {stored}, only {', '.join(writing.CODES)}.")
    return {"field": field, "dtype": stored}


class _Document(NamedTuple):
    tokens: Array
    dtype: np.dtype[Any]  # The one that holds these tokens, and all before them.


class _Pairs(Shards[_Document]):
    def __init__(
        self, stage: WriteTokens, names: ShardNames, replacement: Replacement | None
    ) -> None:
        super().__init__(stage, names, replacement)
        self._field = stage.field
        given = stage.dtype and np.dtype(stage.dtype).newbyteorder("<")
        self._choices = (given,) if given else writing.AUTOMATIC
        self._dtype = self._choices[0]
        self._tokens = 0
        self._index: writing.IndexBuilder | None = None

    def encode(self, item: Any) -> _Document:
        field = TOKENS if self._field is None and isinstance(item, Mapping) else self._field
        tokens = writing.as_tokens(item if field is None else get_field(item, field))
        dtype = writing.narrowest(tokens, self._choices)
        self._choices = self._choices[self._choices.index(dtype) :]
        return _Document(tokens, dtype)

    def size_with(self, record: _Document) -> int:
        return (self._tokens + len(record.tokens)) * record.dtype.itemsize

    def begin(self) -> None:
        self._tokens, self._index = 0, writing.IndexBuilder()

    def write(self, record: _Document) -> None:
        assert self._index is not None
        if record.dtype != self._dtype:
            self._widen(record.dtype)
        writing.write_as(self._dtype, record.tokens, self.uploads[-1].file)
        self._index.add(len(record.tokens))
        self._tokens += len(record.tokens)

    def end(self) -> None:
        assert self._index is not None
        self.uploads.insert(0, Upload(renamed(self.url, IDX), self.stage.storage))
        self._index.write(self._dtype, self.uploads[0].file)
        self._index.close()
        self._index = None

    def abandon(self) -> None:
        if self._index is not None:
            self._index.close()
        elif len(self.uploads) == 1 and self.replacement is None:  # Only the .idx was published.
            with suppress(Exception):
                # The .bin may be there too, if only the reply to its upload was lost.
                for url in reversed(self.stage.files_of(self.url)):
                    remove(url, self.stage.storage)

    def _widen(self, dtype: np.dtype[Any]) -> None:
        """Copies the open shard's tokens. Those that are published stay as they are."""
        self.uploads.append(Upload(self.url, self.stage.storage))
        narrow, wide = self.uploads
        narrow.file.flush()
        with open(narrow.file.name, "rb") as file:
            for tokens in writing.chunks_of(file, self._dtype):
                writing.write_as(dtype, tokens, wide.file)
        self.uploads.pop(0).close()
        if self.number:
            logger.warning(
                "From %s on, the shards are %s, since a token does not fit in the %s of those "
                "before it. ap.tokens() reads them together. Megatron's merge tool needs one "
                "dtype: for that, write them again with dtype=%r.",
                *(redact(self.url), dtype.name, self._dtype.name, dtype.name),
            )
        self._dtype = dtype
