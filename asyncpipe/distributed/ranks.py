"""Which rank this is: from the arguments, then torch.distributed, then the launcher."""

import importlib
import os
import zlib
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from asyncpipe import arguments
from asyncpipe.distributed.channel import StoreConnection
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.local_ranks import distributed, number_in
from asyncpipe.errors import RankError


@dataclass(frozen=True)
class Ranks:
    rank: int | None = None
    world_size: int | None = None
    group: Any = None
    link: StoreConnection | None = None  # Set in a worker process, which is not in the group.

    @classmethod
    def checked(cls, rank: Any, world_size: Any, group: Any = None) -> "Ranks":
        rank = None if rank is None else arguments.integer("rank", rank, minimum=0)
        world_size = arguments.positive_or_none("world_size", world_size)
        if rank is not None and world_size is not None and rank >= world_size:
            raise ValueError(f"rank must be less than world_size={world_size}, not {rank}.")
        if group is not None and not (
            distributed() and isinstance(group, distributed().ProcessGroup)
        ):
            raise TypeError(
                f"group must be the data-parallel ProcessGroup that this rank is in, not {group!r}."
            )
        return cls(rank, world_size, group)

    @property
    def known(self) -> bool:
        """Whether the rank is final. If not, `init_process_group` may be yet to come."""
        complete = self.world_size == 1 or None not in (self.rank, self.world_size)
        return complete or bool(distributed()) or "RANK" in os.environ

    def rank_info(self) -> RankInfo:
        if self.world_size == 1 and not self.rank:
            return ALONE
        rank, world_size = self.rank, self.world_size
        if rank is None or world_size is None:
            found = self.found()
            rank = found[0] if rank is None else rank
            world_size = world_size or found[1] or 1
        if (rank is None and world_size > 1) or (rank or 0) >= world_size:
            raise RankError(
                f"The rank is {'not known' if rank is None else rank}, and the world size is "
                f"{world_size}. Pass both rank= and world_size=, call "
                "torch.distributed.init_process_group() first, or set RANK and WORLD_SIZE."
            )
        return RankInfo(rank or 0, world_size)

    def connection(self, own: bool = False) -> StoreConnection | None:
        """A connection to the store that the group's processes share, if there is one.

        `own` asks for one that does not share the trainer's socket, and can be pickled.
        """
        member, size = self.found()
        if self.link or member is None or size is None or size < self.rank_info().world_size:
            return self.link
        if dist := distributed():
            members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
            prefix = f"asyncpipe/{zlib.crc32(repr(members).encode()):08x}"
            store = dist.distributed_c10d._get_default_store()
            if not own:
                return StoreConnection(lambda: store, prefix, member, size)
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            if isinstance(store, dist.TCPStore):
                connect = partial(_tcp_store, store.host, store.port)
                return StoreConnection(connect, prefix, member, size)
            if isinstance(store, dist.FileStore):
                connect = partial(dist.FileStore, store.path, -1)
                return StoreConnection(connect, prefix, member, size)
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            return StoreConnection(partial(_tcp_store, *address), f"asyncpipe/{size}", member, size)
        return None

    def for_worker(self, name: str) -> "Ranks":
        """For a worker process. Workers start in no fixed order, so `name` pairs their meetings."""
        if (rank_info := self.rank_info()) == ALONE or self.link is not None:
            return Ranks(*rank_info, link=self.link)
        link = self.connection(own=True)
        return Ranks(*rank_info, link=link and replace(link, prefix=f"{link.prefix}/{name}"))

    def found(self) -> tuple[int | None, int | None]:
        """The process's rank and world size, ignoring `rank=` and `world_size=`."""
        if dist := distributed():
            return dist.get_rank(self.group), dist.get_world_size(self.group)
        return number_in("RANK"), number_in("WORLD_SIZE")


def _tcp_store(host: str, port: int) -> Any:
    return _client(host, port, os.getpid())


@cache
def _client(host: str, port: int, pid: int) -> Any:
    """`pid` keys the cache: a fork needs a socket of its own."""
    return importlib.import_module("torch.distributed").TCPStore(host, port, is_master=False)
