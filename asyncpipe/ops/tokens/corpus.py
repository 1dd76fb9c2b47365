"""Opens token files, and numbers their tokens as if they were one array."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.ahead import for_each
from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import Error, FormatError, StorageError
from asyncpipe.formats.tokens import headers
from asyncpipe.formats.tokens.headers import TokenArray
from asyncpipe.formats.tokens.megatron import MegatronIndex, open_index
from asyncpipe.ops.tokens.names import BIN, IDX, Finder, TokenUrl, ending_of
from asyncpipe.storage.backends.base import Info
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import Listing
from asyncpipe.storage.lookups import Lookup, Lookups
from asyncpipe.storage.seeking import current_infos, stream_for
from asyncpipe.storage.urls import name_of, redact, unsigned

_OPENED_AT_ONCE = 256
_STREAMS = 4096
_SAMPLED_BYTES = 1024
_TEXT_ENDINGS = (".md", ".txt", ".json", ".jsonl", ".csv", ".yaml", ".yml")
# Other tools' .bin files, whose bytes can't be told from tokens. The last are litData's.
_OTHER_NAMES = re.compile(
    r"(?i)(?:.*[-_.])?(?:tokenizer|vocab|model|weights)\.bin|chunk-\d+-\d+\.bin"
)
_SIDE_ARRAYS = re.compile(
    r"(?i)(?<![a-z])(?:masks?|labels?|offsets?|lengths?|lens|positions?|segments?|indices|idx|type_ids)"
    r"(?![a-z])"
)


class TokenFile(NamedTuple):
    array: TokenArray
    number: int  # In the listing, which has the .idx files too.
    idx: MegatronIndex | None = None
    idx_number: int = -1


class Pieces(NamedTuple):
    """Spans of tokens, cut at the files' ends. An empty span has one empty piece."""

    spans: Array  # Which span each belongs to.
    parts: Array  # Which of the corpus's `parts` it lies in.
    starts: Array  # In tokens, within that file.
    ends: Array


class Corpus(Listing):
    """A listing, so that a loader keeps it, a host is sent it and a cache checks its files."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self.parts: list[TokenFile] = []
        self.infos: list[Info] = []  # Of each file in the listing.
        self.firsts = np.zeros(1, np.int64)  # Each part's first token, and then their count.
        self.content = b""  # A hash of sizes and a few bytes, which is the same for a copy.
        self.scanned: Any = None  # Kept for later epochs by `MarkedDocuments`.

    @property
    def tokens(self) -> int:
        return int(self.firsts[-1])

    @property
    def summary(self) -> str:
        return f"{self.tokens:,} tokens ({self.content.hex()}) in {super().summary}"

    def streams(self, ctx: Context, stats: StageCounters) -> Callable[[int], Stream]:
        """A function that gives the stream for a number in the listing."""
        return lru_cache(_STREAMS)(lambda n: stream_for(ctx, stats, self[n], self.infos[n]))

    def part_at(self, tokens: Array) -> Array:
        return np.asarray(self.firsts[:-1].searchsorted(tokens, "right") - 1)

    def pieces(self, starts: Array, ends: Array) -> Pieces:
        first = self.part_at(starts)
        counts = self.part_at(np.maximum(starts, ends - 1)) - first + 1
        spans = np.repeat(np.arange(len(starts)), counts)
        parts = np.arange(len(spans)) + (first - np.cumsum(counts) + counts)[spans]
        low, high = self.firsts[parts], self.firsts[parts + 1]
        own = (np.clip(each[spans], low, high) - low for each in (starts, ends))
        return Pieces(spans, parts, *own)


async def open_corpus(
    ctx: Context,
    stats: StageCounters,
    patterns: Sequence[str],
    storage: Storage,
    dtype: np.dtype[Any] | None,
) -> Corpus:
    finder, corpus = Finder(ctx, stats, storage), Corpus(storage)
    candidates = await finder.candidates(patterns)
    builder = _CorpusBuilder(ctx, stats, finder, corpus, dtype)
    for start in range(0, len(candidates), _OPENED_AT_ONCE):
        await builder.add(candidates[start : start + _OPENED_AT_ONCE])
    await ctx.threads.run(_refuse_strays, candidates, corpus.parts)
    corpus.firsts = np.cumsum([0, *(part.array.tokens for part in corpus.parts)], dtype=np.int64)
    return corpus


class _CorpusBuilder:
    def __init__(
        self,
        ctx: Context,
        stats: StageCounters,
        finder: Finder,
        corpus: Corpus,
        dtype: np.dtype[Any] | None,
    ) -> None:
        self._ctx, self._stats = ctx, stats
        self._finder, self._corpus, self._dtype = finder, corpus, dtype
        self._lookups = Lookups(ctx, corpus.streams(ctx, stats))

    async def add(self, candidates: list[TokenUrl]) -> None:
        # Each .bin's version is fixed before its .idx is looked at. A writer removes the .bin
        # first and publishes it last, so a pair that is replaced meanwhile fails its first read.
        sizes = await self._list([each.url for each in candidates])
        samples = await self._lookups.run((n, _sample(size)) for n, size in sizes.items())
        unsure = (
            each
            for each, (head, _, _) in zip(candidates, samples, strict=True)
            if each.index is None and ending_of(each.url) == BIN and not headers.has_header(head)
        )
        await for_each(self._ctx, unsure, self._find_index, self._finder.at_once)
        idx_sizes = await self._list([each.index for each in candidates if each.index])
        lookups = ((n, open_index(size, self._dtype)) for n, size in idx_sizes.items())
        indexes = iter(zip(await self._lookups.run(lookups), idx_sizes, strict=True))
        corpus = self._corpus
        for *_, content in await self._lookups.run((n, _sample(s)) for n, s in idx_sizes.items()):
            corpus.content = blake2(corpus.content + content, size=8).digest()
        for each, number, (head, tail, content) in zip(candidates, sizes, samples, strict=True):
            index, idx_number = next(indexes) if each.index else (None, -1)
            try:
                array = self._array(each.url, head, tail, sizes[number], index)
            except FormatError as error:
                raise FormatError(f"{redact(each.url)}: {error}") from None
            corpus.parts.append(TokenFile(array, number, index, idx_number))
            facts = repr((array.tokens, array.row, index and index[1:])).encode()
            corpus.content = blake2(corpus.content + facts + content, size=8).digest()
            if self._ctx.pacer.due():
                await self._ctx.pacer.pause()

    async def _find_index(self, candidate: TokenUrl) -> None:
        try:
            candidate.index = await self._finder.beside(candidate.url, IDX)
        except StorageError as error:
            # A signed link opens no other file. With `dtype=`, the user has said that it is raw.
            is_signed = unsigned(candidate.url) != candidate.url
            if not (
                self._dtype is not None
                and is_signed
                and isinstance(error.__cause__, PermissionError)
            ):
                raise

    async def _list(self, urls: list[str]) -> dict[int, int]:
        """Adds them to the listing. Returns each one's number there, and its size."""
        corpus, sizes = self._corpus, {}
        files = [File(url, None, corpus.storage) for url in urls]
        for url, info in zip(urls, await current_infos(self._ctx, self._stats, files), strict=True):
            if isinstance(info, FormatError):
                raise FormatError(f"{redact(url)}: {info}")
            if isinstance(info, Error):
                raise info
            sizes[len(corpus)] = info.size or 0
            corpus.extend([(url, info.size)])
            corpus.infos.append(info)
        return sizes

    def _array(
        self, url: str, head: bytes, tail: bytes, size: int, index: MegatronIndex | None
    ) -> TokenArray:
        if index is None:
            array = headers.token_array(head, tail, size, self._dtype)
            if (
                ending_of(url) in _TEXT_ENDINGS
                and array.kind == headers.RAW
                and size > array.tokens
            ):
                raise FormatError(headers.IS_TEXT)
            return array
        if size != index.data_bytes:
            headers.refuse_other_kinds(head)
            raise FormatError(
                f"It has {size:,} bytes, but its .idx describes {index.data_bytes:,}. It is cut, "
                "or the two do not belong together: fetch or write the pair again."
            )
        return TokenArray("a Megatron pair", index.dtype, 0, size // index.dtype.itemsize)


def _sample(size: int) -> Lookup[tuple[bytes, bytes, bytes]]:
    """Its head, its end, and a hash of those with its middle."""
    later = [(max(0, end - _SAMPLED_BYTES), end) for end in (size // 2, size)]
    found = yield [(0, min(size, headers.HEAD_BYTES)), *later]
    return found[0], found[-1], blake2(b"".join(found), size=8).digest()


def _refuse_strays(candidates: list[TokenUrl], parts: list[TokenFile]) -> None:
    """Among the files that a folder or a glob has found, one that is unlike the rest is suspect."""
    firsts: dict[str, tuple[str, str]] = {}

    def is_side(candidate: TokenUrl) -> bool:
        return _SIDE_ARRAYS.search(name_of(candidate.url)) is not None

    with_others = {each.found_by for each in candidates if not is_side(each)}
    for candidate, part in zip(candidates, parts, strict=True):
        if candidate.found_by is None:
            continue
        kind, url, pattern = part.array.kind, redact(candidate.url), redact(candidate.found_by)
        if kind == headers.NUMPY:
            kind += f" of {part.array.dtype.name}{' in rows' * (part.array.row is not None)}"
        first_kind, first = firsts.setdefault(candidate.found_by, (kind, url))
        if kind != first_kind:
            raise FormatError(
                f"In {pattern}, {first} is {first_kind} but {url} is {kind}. Name the tokens with "
                "a narrower glob. If both are tokens, give a list with a glob for each."
            )
        is_other = kind == headers.RAW and _OTHER_NAMES.fullmatch(name_of(url))
        if is_other or (
            is_side(candidate) and part.idx is None and candidate.found_by in with_others
        ):
            raise FormatError(
                f"By its name, {url} is not an array of tokens. Leave it out of {pattern} with a "
                "narrower glob, or else name it in a list."
            )
