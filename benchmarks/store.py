"""A stand-in for an object store, in a process of its own on loopback.

Each request waits 30 ms, one in a hundred waits 300 ms, and a connection carries 50 MB/s.
"""

import asyncio
import contextlib
import random
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import uvloop

BYTES_PER_SECOND = 50e6
PIECE = 256 << 10
RANGE = re.compile(r"\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)


@contextlib.contextmanager
def serving(folder: Path, latency: float = 0.03) -> Iterator[str]:
    """The URL at which the files of `folder` are served."""
    command = [sys.executable, __file__, folder, str(latency)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def counts_of(url: str) -> tuple[int, int]:
    """The requests that it has answered, and the bytes in their bodies."""
    with urllib.request.urlopen(f"{url}/counts") as reply:
        requests, sent = map(int, reply.read().split())
    return requests, sent


async def serve(objects: dict[str, memoryview], latency: float) -> None:
    dice, counts = random.Random(0), [0, 0]

    async def reply(request: str, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(latency * (10 if dice.random() < 0.01 else 1))
        method, path, _ = request.split(maxsplit=2)
        if path == "/counts":
            text = f"{counts[0]} {counts[1]}"
            writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
            return
        counts[0] += 1
        # The folder is ignored, so it can be a bucket.
        if (body := objects.get(path.rpartition("/")[2])) is None:
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        head = "200 OK"
        if span := RANGE.search(request):
            first, last = int(span[1]), min(int(span[2] or len(body)), len(body) - 1)
            head = f"206 Partial Content\r\nContent-Range: bytes {first}-{last}/{len(body)}"
            body = body[first : last + 1]
        writer.write(
            f'HTTP/1.1 {head}\r\nETag: "0"\r\nContent-Length: {len(body)}\r\n\r\n'.encode()
        )
        body = body[: 0 if method == "HEAD" else None]
        due = time.monotonic()
        for start in range(0, len(body), PIECE):
            if start:
                await asyncio.sleep(max(0, due - time.monotonic()))
            writer.write(piece := body[start : start + PIECE])
            counts[1] += len(piece)
            await writer.drain()
            # A timer that fires late is made up for, but a reader that paused earns no burst.
            due = max(due, time.monotonic() - 0.005) + PIECE / BYTES_PER_SECOND

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, RuntimeError):
            while True:
                await reply((await reader.readuntil(b"\r\n\r\n")).decode(), writer)

    server = await asyncio.start_server(connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    paths = Path(sys.argv[1]).iterdir()
    uvloop.run(
        serve({path.name: memoryview(path.read_bytes()) for path in paths}, float(sys.argv[2]))
    )
