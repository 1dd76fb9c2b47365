"""A training service. Ids arrive as lines on stdin, and each is enriched by an HTTP call.

It stops at the end of its input or at SIGTERM, and first trains on all that it has accepted.

seq 100 | python service.py https://features.example/users
"""

import asyncio
import json
import signal
import sys
from typing import Any

import asyncpipe as ap


async def accept(inbox: asyncio.Queue[str]) -> None:
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async for line in lines:
        await inbox.put(line.decode().strip())


async def train(loader: ap.Loader[Any]) -> None:
    async for batch in loader:
        print("trained on", batch["id"].tolist(), flush=True)


async def main(url: str) -> None:
    async def enrich(user: str) -> Any:
        return json.loads(await ap.read(f"{url}/{user}"))

    def dead_letter(error: ap.Error) -> None:
        print("set aside", error.item, flush=True)

    inbox: asyncio.Queue[str] = asyncio.Queue(1000)
    pipe = (
        ap.source(inbox)
        .map(enrich, rate=200, timeout=10, retries=1, on_error=dead_letter)
        .batch(16, max_wait=0.25)
        .collate()
    )
    async with pipe.loader() as loader, asyncio.TaskGroup() as tasks:
        tasks.create_task(train(loader))
        accepting = tasks.create_task(accept(inbox))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, accepting.cancel)
        await asyncio.wait([accepting])
        await loader.drain()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
