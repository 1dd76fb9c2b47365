"""A writer's pattern: the names that it gives, and those that are taken already."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, takewhile

from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import Entry, Named
from asyncpipe.storage.faults import is_transient
from asyncpipe.storage.file import Storage
from asyncpipe.storage.listing import find
from asyncpipe.storage.urls import is_http, split_chain
from asyncpipe.storage.writing.publishing import exists

RANK = "{rank}"
NUMBER = re.compile(r"%(?:0(\d+))?d|\{(?!rank\})\w*(?::0(\d+)d?|:d)?\}")
_PLACEHOLDER = re.compile(rf"{NUMBER.pattern}|\{{rank\}}")


@dataclass(frozen=True)
class ShardNames:
    pattern: str
    rank_info: RankInfo

    @property
    def numbered(self) -> bool:
        return NUMBER.search(self.pattern) is not None

    def url(self, number: int) -> str:
        own = self.pattern.replace(RANK, str(self.rank_info.rank))
        return NUMBER.sub(lambda m: str(number).zfill(int(m[1] or m[2] or 0)), own)

    async def taken(
        self, ctx: Context, stats: StageCounters, storage: Storage
    ) -> tuple[list[str], list[str]]:
        """The existing shards of this rank, and those of ranks beyond the current world size.

        The other ranks' shards are left out, since those ranks may be writing them right now.
        """
        before, link, after = split_chain(self.pattern)
        if (first := _PLACEHOLDER.search(link)) is None:
            return [], []
        cut = link.rfind("/", 0, first.start()) + 1
        folder, tail = link[:cut], link[cut:]
        regex = _name_regex(tail)
        own: set[str] = set()
        orphans: set[str] = set()

        def collect(named: Iterable[Named]) -> Iterable[Entry]:
            for _, (url, _) in named:
                # A listing may spell the folder differently.
                name = "/".join(split_chain(url)[1].split("/")[-1 - tail.count("/") :])
                if match := regex.fullmatch(name):
                    rank = int(match.groupdict().get("rank", self.rank_info.rank))
                    if rank == self.rank_info.rank:
                        own.add(before + folder + name + after)
                    elif rank >= self.rank_info.world_size:
                        orphans.add(before + folder + name + after)
            return ()

        if not is_http(link):
            wildcards = glob.escape(folder + re.sub("\0+", "\0", _PLACEHOLDER.sub("\0", tail)))
            try:
                await find(
                    ctx, stats, before + wildcards.replace("\0", "*") + after, storage, collect
                )
                return sorted(own), sorted(orphans)
            except StorageError as error:
                if is_transient(error.__cause__):
                    raise  # The store is down, which is not the same as refusing to list.
        return await ctx.threads.run(self._probe, storage), []

    def _probe(self, storage: Storage) -> list[str]:
        """Checks name by name, for a store that accepts writes but can't be listed."""
        urls = map(self.url, count() if self.numbered else [0])
        return list(takewhile(lambda url: exists(url, storage), urls))


def _name_regex(names: str) -> re.Pattern[str]:
    """Matches the pattern's names with a number of any width, as a reader's glob would."""
    parts, at, rank = [], 0, r"(?P<rank>0|[1-9]\d*?)"
    for placeholder in _PLACEHOLDER.finditer(names):
        parts.append(re.escape(names[at : placeholder.start()]))
        at = placeholder.end()
        if placeholder[0] == RANK:
            parts.append(rank)
            rank = "(?P=rank)"
        else:
            before = names[: placeholder.start()]
            touches_rank = before.endswith(RANK) or names.startswith(RANK, at)
            width = placeholder[1] or placeholder[2]
            parts.append(rf"\d{{{width}}}" if touches_rank and width else r"\d+")
    return re.compile("".join(parts) + re.escape(names[at:]))
