"""One run of some stages in a host, as a series of messages."""

import time
from typing import Any

from asyncpipe.bridge.arrays import Stack
from asyncpipe.bridge.worker.lifecycle import flush_output
from asyncpipe.engine.items import Item
from asyncpipe.engine.stage import Stage, without_probes
from asyncpipe.runtime.gates import gates_in
from asyncpipe.runtime.host.outbox import Outbox
from asyncpipe.runtime.hosting.items import ItemWriter, dump_chain
from asyncpipe.runtime.hosting.messages import End, FeedRequest, News
from asyncpipe.runtime.run import Run
from asyncpipe.storage.listing import Listing

_REPORT_SECONDS = 1.0  # So that the stats lose little if the host is killed.
_NO_NEWS = News()


class Feed:
    """One thread at a time may call `wait` and `message`."""

    def __init__(
        self, run: Run[Any], last: Stage[Any] | None, request: FeedRequest, outbox: Outbox
    ) -> None:
        self.ended = self.failed = False
        self.runs_users_code = request.runs_users_code
        self._run = run
        self._outbox = outbox
        self._writer = ItemWriter("" if last is None else without_probes(last).name)
        self._gates = [] if last is None else gates_in(last)
        # What the caller has.
        self._found, self._expected = dict(request.found), set(request.expected)
        self._commits, self._listed = dict(request.commits), set(request.listed)
        self._gates_passed: set[str] = set()
        self._report_due = 0.0

    def wait(self, timeout: float) -> bool:
        """Whether there is something to send."""
        self._run.output.block(timeout)
        return self._run.output.ready() or self._outbox.is_urgent

    def message(self) -> tuple[list[Any], list[Stack]]:
        """The pickles' parts, and the large arrays that they leave out."""
        output, end = self._run.output, None
        items: list[Item[Any]] = []
        try:
            for _ in range(max(len(output), output.ready())):
                if (item := output.pop()) is None:
                    end = End([])
                else:
                    items.append(item)
        except BaseException as error:
            end, self.failed = End(dump_chain(error)), True
        flush_output()
        # After the items, so that it has all that was found in making them.
        news = self._news(bool(items), end is not None)
        parts, shared, self.ended = self._writer.message(news, items, end)
        return parts, shared

    def drain(self) -> None:
        self._run.settings.drain.ask()

    def close(self) -> None:
        self._run.stop("The caller has left this pass.")
        for gates in self._gates:
            gates.end()

    def _news(self, has_items: bool, is_last: bool) -> News | None:
        memo, news = self._run.settings.memo, News(self._outbox.events())
        if is_last or (has_items and time.monotonic() >= self._report_due):
            news.report = self._outbox.report()
            self._report_due = time.monotonic() + _REPORT_SECONDS
        if (found := dict(memo.found)) != self._found:
            news.found = dict.fromkeys(self._found.keys() - found.keys())
            news.found |= {key: text for key, text in found.items() if self._found.get(key) != text}
            self._found = found
        if len(memo.expected) != len(self._expected):
            news.checked = list(self._expected - set(dict(memo.expected)))
            self._expected.difference_update(news.checked)
        if memo.commits != self._commits:
            news.commits = self._commits = dict(memo.commits)
        for key in dict(memo.listings).keys() - self._listed:
            listing = memo.listings[key]
            news.listings[key] = listing if isinstance(listing, Listing) else range(len(listing))
            self._listed.add(key)
        for gates in self._gates:
            news.gates = set(gates.finished) - self._gates_passed
            self._gates_passed |= news.gates
        return None if news == _NO_NEWS else news
