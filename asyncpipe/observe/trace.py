"""A file of spans in the Trace Event Format, which Perfetto opens."""

import json
import os
from collections import deque
from time import perf_counter

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.log import logger

_MOST_SPANS = 1_000_000  # About 100 MB.
_SPANS_PER_WRITE = 1000


class Trace:
    """Each stage is shown as a process, and each of its concurrent calls as a thread."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._zero = perf_counter()
        self._spans: deque[tuple[str, int, float, float]] = deque()
        self._count = 0
        self._numbers: dict[str, int] = {}
        self._writer = Threads(1)
        self._file_exists = self._ended = False

    def add(self, name: str, lane: int, start: float, end: float) -> None:
        self._count += 1
        if self._count <= _MOST_SPANS and not self._ended:
            self._spans.append((name, lane, start, end))
            if self._count % _SPANS_PER_WRITE == 0:
                self.flush()

    def flush(self) -> None:
        if not self._ended:
            self._writer.submit(self._write)

    def close(self) -> None:
        self.flush()
        self._ended = True
        self._writer.close()

    def join(self, deadline: float) -> None:
        self._writer.join(deadline)

    def _write(self) -> None:
        """Appends by overwriting the closing bracket, so the file is valid after each write."""
        events: list[dict[str, object]] = []
        while self._spans:
            name, lane, start, end = self._spans.popleft()
            if name not in self._numbers:
                self._numbers[name] = number = len(self._numbers) + 1
                events.append(
                    {"ph": "M", "pid": number, "name": "process_name", "args": {"name": name}}
                )
            first, last = (round((moment - self._zero) * 1e6) for moment in (start, end))
            place = {"pid": self._numbers[name], "tid": self._numbers[name] * 10_000 + lane}
            events.append({"ph": "X", **place, "name": name, "ts": first, "dur": last - first})
        if not events:
            return
        text = json.dumps(events, separators=(",", ":")).encode()
        try:
            with open(self._path, "r+b" if self._file_exists else "wb") as file:
                if self._file_exists:
                    file.seek(-1, os.SEEK_END)
                file.write(b"," + text[1:] if self._file_exists else text)
            self._file_exists = True
        except OSError as error:
            self._ended = True
            logger.warning("The trace stops here. %s", error)
