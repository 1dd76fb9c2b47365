"""The stage that runs all above it in a host, and goes on in a new one if that is lost."""

import threading
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

from asyncpipe.bridge.shipping.snapshot import Host as Whereabouts
from asyncpipe.engine import machine
from asyncpipe.engine.concurrency import threads
from asyncpipe.engine.concurrency.resources import Resources
from asyncpipe.engine.context import Context, Memo, current_pass
from asyncpipe.engine.cursors import settled
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.log import logger
from asyncpipe.engine.stage import Probe, Stage, without_probes
from asyncpipe.errors import WorkerError
from asyncpipe.ops.sources.iterables import without_rank_checks
from asyncpipe.plan.planner import keeps_state_in_a_drain, why_not_resumable
from asyncpipe.runtime.gates import gates_in
from asyncpipe.runtime.hosting import program, reasons
from asyncpipe.runtime.hosting.choice import HostChoice
from asyncpipe.runtime.hosting.items import ItemReader
from asyncpipe.runtime.hosting.link import FeedEnd, HostLostError
from asyncpipe.runtime.hosting.messages import FeedRequest, News, apply_changes
from asyncpipe.runtime.hosting.session import Host, HostSession, log_levels, warning_filters
from asyncpipe.storage.listing import Listing

_HOST = "host"
_MOST_LOSSES = 3  # In a row, with no item between them.
_SETTINGS = (
    "seed",
    "epoch",
    "format",
    "stage_memory",
    "max_skips",
    "rank_info",
    "fresh",
    "keeps_journals",
)


class Hosted(Probe[T]):
    """Each time that it is opened, the host runs its upstream as one feed.

    The ranks' meeting, padding and the copy to a device come after it, in the caller's process.
    """

    choice: HostChoice
    whole: Stage[Any]  # Its upstream before a head start or a rank's share has rewritten that.

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        choice, root = self.choice, current_pass.get(ctx)
        session = session_of(choice, ctx.resources, root.memo)
        # The context has NumPy's error state, which is among the settings that are sent.
        request = await ctx.threads.run(
            copy_context().run, self._request, ctx, root, session, cursor
        )
        losses, given = 0, False
        while request is not None:
            host = await ctx.threads.run(session.host)
            try:
                async for item in ctx.closing(self._feed(ctx, host, request)):
                    cursor, given, host.has_delivered = item[1], True, True
                    yield item
                    del item  # Or its memory would stay on loan until the next one comes.
                return
            except HostLostError as lost:
                if host.has_delivered:  # With a head start, perhaps to another epoch.
                    losses = 0
                cause = await ctx.threads.run(session.discard, host, lost)
                if ctx.resources.closed:
                    raise WorkerError("The loader is closed.") from None
                if choice.is_auto and not given and losses + 1 == _MOST_LOSSES:
                    choice.why_here = f"its host {cause or 'was lost'} as it started"
                    logger.warning("The pipeline runs here, since %s.", choice.why_here)
                    break
                self._check_can_go_on(ctx, cause or "was lost", losses := losses + 1, given)
            if cause is not None:
                logger.warning("The host %s. A new one goes on from the last item.", cause)
            # What the lost host found must be found again, or the output would differ.
            expected = without_rank_checks(ctx.memo.found) | ctx.memo.expected
            settings = request.settings | {"fresh": request.settings["fresh"] and not given}
            request = replace(request, **_from_memo(ctx))
            request = replace(request, cursor=settled(cursor), settings=settings, expected=expected)
        await ctx.threads.run(session.dismiss)
        async for item in ctx.input(cursor):
            yield item

    def _check_can_go_on(self, ctx: Context, cause: str, losses: int, given: bool) -> None:
        if given and ctx.drain.asked and not keeps_state_in_a_drain(self.upstream, False):
            raise WorkerError(
                f"The host {cause}. That was during a drain, so the samples in its buffers are "
                "lost. To get them, resume from a state that was saved before the drain."
            )
        if given and (reason := why_not_resumable(self.upstream)):
            raise WorkerError(f"The host {cause}, and a new one can't go on from there. {reason}")
        if losses == _MOST_LOSSES:
            raise WorkerError(
                f"The host {cause}, and that makes {losses} in a row with no item between them. "
                'To find a function that crashes it, give that executor="process".'
            )

    def _request(
        self, ctx: Context, root: Context, session: HostSession, cursor: Cursor
    ) -> FeedRequest | None:
        """None if "auto" turns out to mean here. Blocks."""
        choice, near = self.choice, self.choice.kind.same_machine
        if not choice.confirm():
            return None
        try:
            session.host()  # Unless it has begun already, it starts up during the pickling.
            with root.once("packing for the host", threading.Lock):
                packed = root.once((_HOST, self.whole.name), partial(self._pack, root))
            stages = program.dump_stages(self.upstream, packed, near)
        except WorkerError as error:
            if not choice.is_auto or ctx.resources.closed:
                raise
            choice.why_here = f"it could not be sent to a host ({error})"
            return None
        is_main = ctx.memo.found is root.memo.found
        return FeedRequest(
            stages=stages,
            cursor=cursor,
            settings={name: getattr(ctx, name) for name in _SETTINGS}
            | {"fresh": ctx.fresh and is_main},
            parts=packed.name,
            payloads=dict(packed.payloads),
            runs_users_code=not packed.seals,
            is_main=is_main,
            counted=ctx.stats is root.stats,
            traced=ctx.stats[without_probes(self.whole).name].trace is not None,
            epochs_overlap=ctx.resources.epochs_overlap,
            cores=machine.cores() if near else None,
            log_levels=log_levels(),
            warning_filters=warning_filters(),
            **_from_memo(ctx),
        )

    def _pack(self, root: Context) -> program.Program:
        seals = self.choice.is_auto or reasons.users_code(self.whole) is None
        where: Whereabouts = "same" if self.choice.kind.same_machine else "other"
        return program.pack(root, self.whole, seals, where, reasons.storage_parts(self.whole))

    async def _feed(self, ctx: Context, host: Host, request: FeedRequest) -> Items[T]:
        feed, reader = host.link.feed(), ItemReader(without_probes(self.whole).name)
        try:
            await ctx.threads.run(_open, host, feed, request)
            with ctx.background() as scope:
                scope.spawn(_pass_on_drain, ctx, feed)
                while not reader.ended:
                    news, items = reader.read(*await feed.receive())
                    if news is not None:
                        self._take_in(ctx, host, news)
                    for item in items:
                        yield item
                        del item
        finally:
            feed.close()
            host.close_bars()

    def _take_in(self, ctx: Context, host: Host, news: News) -> None:
        memo = ctx.memo
        apply_changes(memo.found, news.found)
        apply_changes(memo.expected, dict.fromkeys(news.checked))
        memo.commits.update(news.commits)
        memo.listings.update(news.listings)
        host.listings.update(_of_files(news.listings))
        for gates in gates_in(self) if news.gates else ():
            for name in news.gates:
                gates.finish(name)
        host.publish(news)


def _open(host: Host, feed: FeedEnd, request: FeedRequest) -> None:
    threads.only_waits()
    host.open(feed, request)


def _from_memo(ctx: Context) -> dict[str, Any]:
    memo = ctx.memo
    return {
        "found": dict(memo.found),
        "expected": dict(memo.expected),
        "commits": dict(memo.commits),
        "listings": _of_files(memo.listings),
        "listed": set(_of_files(memo.listings)),
        "drained": ctx.drain.asked,
    }


def _of_files(listings: dict[str, Any]) -> dict[str, Any]:
    """Of the items that `materialize` keeps in a host, the caller has only the number."""
    return {key: each for key, each in dict(listings).items() if isinstance(each, Listing)}


async def _pass_on_drain(ctx: Context, feed: FeedEnd) -> None:
    await ctx.drain.changed.wait(lambda: ctx.drain.asked)
    feed.drain()


def hosted_by(choice: HostChoice, stage: Stage[T], rewritten: Stage[T] | None = None) -> Stage[T]:
    return Hosted.below(rewritten or stage, choice, stage, name=f"host of {stage.name}")


def session_of(choice: HostChoice, resources: Resources, memo: Memo) -> HostSession:
    return resources.get(_HOST, lambda: HostSession(choice.kind, memo.stats))
