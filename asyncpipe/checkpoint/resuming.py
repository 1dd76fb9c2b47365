"""From saved states to this rank's position, on the same world size or another.

On another world size, what is left of each old rank's epoch (its `Share`) is dealt to the new
ranks. Several ranks split one share by batch number (stripes) or, if a stage may skip samples so
that they would not make the same batches, by a hash of each sample (bands).
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncpipe.checkpoint import migrations
from asyncpipe.checkpoint.changes import PipelineChange
from asyncpipe.checkpoint.state import SavedState
from asyncpipe.checkpoint.steering import Steering, between_epochs, refusal
from asyncpipe.distributed.banding import (
    before_narrowing,
    owes_groups,
    skips_may_differ,
    why_no_bands,
)
from asyncpipe.distributed.shares import RankProgress, Share, joined_trails
from asyncpipe.engine.bands import EVERY_SAMPLE, deal_bands
from asyncpipe.engine.context import shared_inputs
from asyncpipe.engine.dealing import WHOLE, RankInfo, deal
from asyncpipe.engine.log import logger
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import StateError
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.transform.expand import NESTED_SKIPS

_APART = 'only to_torch() in one distributed job keeps ranks in step, unless uneven="allow"'
_GATHER = "Load the list of every rank's state_dict(), which dataset.gather_state_dicts() collects."


def by_rank(states: list[SavedState]) -> list[SavedState]:
    """Sorted by rank. Raises unless they are the states of all ranks of one job."""
    if not states:
        raise StateError(f"The list of states is empty. {_GATHER}")
    states = sorted(states, key=lambda state: state.rank_info)
    ranks, world_size = [state.rank_info for state in states], states[0].rank_info.world_size
    if ranks != [RankInfo(n, world_size) for n in range(world_size)]:
        found = ", ".join(map(str, ranks[:8])) + ", ..." * (len(ranks) > 8)
        raise StateError(f"The list must hold one state of each rank, but has {found}. {_GATHER}")
    if len(seeds := {state.position.seed for state in states}) > 1:
        raise StateError(f"The states are of different jobs: they have the seeds {sorted(seeds)}.")
    migrations.upgrade_ranks_ahead(states)
    return states


def resume(
    states: list[SavedState], rank_info: RankInfo, in_step: bool, last: Stage[Any]
) -> SavedState:
    """The state that this rank goes on from. With `in_step`, all must go on from one step."""
    if len(states) < states[0].rank_info.world_size:
        return _from_one(states[0], rank_info, last)
    steps = {(state.position.epoch, state.position.delivered) for state in states}
    if len(states) == rank_info.world_size and (len(steps) == 1 or not in_step):
        return states[rank_info.rank]
    if len(steps) == 1 and all(state.position.fresh for state in states):
        return _for_rank(states[0], rank_info)
    return _dealt_again(states, rank_info, last)


def resume_changed(
    states: list[SavedState], rank_info: RankInfo, change: PipelineChange, last: Stage[Any]
) -> SavedState:
    """`resume`, in a pipeline that has changed. `last` has its own numbers."""
    state = min(states, key=lambda state: state.position.epoch)
    has_all = len(states) == state.rank_info.world_size
    steering = Steering(
        change, state.position, _progress_in(state.position.epoch, state).world_size
    )
    if all(each.position.fresh and each.position.epoch == state.position.epoch for each in states):
        if not has_all and state.in_step is False and not steering.divides_as(last):
            raise refusal("it gives the ranks other shares, and others may be mid-epoch", _GATHER)
        state = resume(states, rank_info, False, last)
        return between_epochs(state, change, last)
    if state.division is not None and steering.world_size > 1:
        steering.require_same_division(state.division)
    if has_all:
        state = _dealt_again(states, rank_info, change.stage_to_run, steering)
    elif state.rank_info == rank_info:
        state = _own_rewound(state, steering)
    else:
        raise refusal(f"the state of {state.rank_info} does not say what others hold", _GATHER)
    state.position.outline = change.outline_unless(last)
    return state


def _own_rewound(state: SavedState, steering: Steering) -> SavedState:
    """From this rank's state alone."""
    progress, step = _progress_in(state.position.epoch, state), state.position.delivered
    if steering.joins_ranks:
        raise refusal("all ranks take turns at a shard() below it", _GATHER)
    if any(share.stripe != WHOLE for share in progress.shares):
        raise refusal("since the world size changed, this rank shares data with others", _GATHER)
    taken = progress.taken or (0,) * progress.world_size
    if has_more := steering.reopens:
        steering.require_remembered(progress.shares, True)
    if None in taken or progress.world_size != state.rank_info.world_size:
        progress = progress._replace(before=())  # It does not say how far the others have got.
    taken = tuple(None if steps is None else steps + step for steps in taken)
    progress = steering.counted_anew(progress, taken, None)
    shares = (
        steering.rewound(share._replace(ended=share.ended and not has_more))
        for share in progress.shares
    )
    return _for_rank(state, state.rank_info, 0, progress._replace(shares=tuple(shares)))


def _for_rank(
    state: SavedState, rank_info: RankInfo, delivered: int = 0, cursor: RankProgress | None = None
) -> SavedState:
    position = replace(state.position, delivered=delivered, cursor=cursor, finished=None)
    return SavedState(position, rank_info, shared_inputs(state.inputs), state.division)


def _from_one(state: SavedState, rank_info: RankInfo, last: Stage[Any]) -> SavedState:
    """From one rank's state alone, as Lightning saves it. The other ranks skip to its step."""
    if state.rank_info == rank_info:
        return state
    if state.position.fresh and state.in_step is not False:
        return _for_rank(state, rank_info)
    if state.position.fresh:
        epoch = state.position.epoch
        why = f"{_APART}. If all had finished their epoch, set_epoch({epoch}) does in its place"
    elif state.rank_info.world_size != rank_info.world_size:
        why = "it does not say where the other ranks were"
    elif state.position.dealt:
        why = "the epoch began on another world size"
    elif timed := next((stage.name for stage in last.chain() if stage.traits.timed), None):
        why = f"the order of '{timed}' depends on timing"
    elif state.in_step is False:
        why = _APART
    else:
        step = state.position.delivered
        return _for_rank(state, rank_info, step, RankProgress.own(rank_info, since=step))
    raise StateError(
        f"The state of {state.rank_info} can't be resumed on {rank_info}: {why}. {_GATHER}"
    )


def _dealt_again(
    states: list[SavedState],
    rank_info: RankInfo,
    last: Stage[Any],
    steering: Steering | None = None,
) -> SavedState:
    """This rank's part of all that the saved ranks have not delivered yet."""
    first = min(states, key=lambda state: state.position.epoch)
    everyone = [_progress_in(first.position.epoch, state) for state in states]
    if len({(each.world_size, each.taken, each.banded, each.before) for each in everyone}) > 1:
        raise StateError(f"The states were not all saved by one run of the job. {_GATHER}")
    saved = everyone[0]
    world_size, taken = saved.world_size, saved.taken
    nested = any(NESTED_SKIPS in s.inputs for progress in everyone for s in progress.shares)
    parts: defaultdict[Any, list[Share]] = defaultdict(list)
    for share in (share for progress in everyone for share in progress.shares):
        parts[(share.rank, share.band)].append(share)
    takes_turns = any(stage.counts_turns for stage in last.chain())
    rests = [
        _rest_of(parts[key], takes_turns) for key in (parts if saved.banded else sorted(parts))
    ]
    if steering is not None and steering.reopens:
        are_all = sum(s.band.high - s.band.low for s in rests) == world_size * EVERY_SAMPLE.high
        steering.require_remembered(rests, are_all)
        rests = [rest._replace(ended=False) for rest in rests]
        steering.meet(rests)
    left = [rest for rest in rests if not rest.ended]
    if not saved.banded:
        counts = {rest.rank: rest.since + rest.gone.bit_count() for rest in left}
        taken = tuple(map(counts.get, range(world_size)))
    assert taken is not None
    progress = RankProgress(world_size, (), taken, banded=saved.banded, before=saved.before)
    progress = progress if steering is None else steering.counted_anew(progress, taken, rests)

    def own(share: Share) -> Share:
        """Only this rank's are rewound, since that takes time."""
        share = share._replace(inputs=dict(share.inputs))
        return share if steering is None else steering.rewound(share)

    keeps_own = steering is not None and len(left) == world_size == rank_info.world_size
    if banded := saved.banded or (skips_may_differ(last, nested) and not keeps_own):
        shares = _dealt_in_bands(left, own, rank_info, last, nested)
    else:
        whole, striped = deal(len(left), rank_info)
        hand = [*striped, *((number, WHOLE) for number in whole)]
        shares = tuple(own(left[number])._replace(stripe=stripe) for number, stripe in hand)
    ended = [rest for rest in rests if rest.ended and may_go_on(last)]
    shares += tuple(map(own, ended[rank_info.rank :: rank_info.world_size]))
    return _for_rank(first, rank_info, 0, progress._replace(shares=shares, banded=banded))


def may_go_on(last: Stage[Any]) -> bool:
    """Whether a share that has ended must be remembered, since a change may give it more."""
    return any(isinstance(stage, Mix) or stage.counts_turns for stage in last.chain())


def _dealt_in_bands(
    left: list[Share],
    own: Callable[[Share], Share],
    rank_info: RankInfo,
    last: Stage[Any],
    nested: bool,
) -> tuple[Share, ...]:
    """A share that must pass over batches by number stays whole, or the numbers would shift."""
    culprit = why_no_bands(last, nested)
    if culprit is not None and len(left) % rank_info.world_size:
        logger.warning(
            "A stage above '%s' may skip, so what is left of each old rank's epoch goes whole to "
            "one new rank. Their shares are uneven until this epoch ends, and uneven='drop' would "
            "cut the longer ones.",
            culprit,
        )

    def may_cut(number: int) -> bool:
        share = own(left[number])
        return not (culprit or share.passes_over or owes_groups(last, share.cursor))

    shares = []
    for number, band in deal_bands([share.band for share in left], may_cut, rank_info):
        share = own(left[number])
        if band != share.band:
            earlier = before_narrowing(last, share.cursor, share.earlier, share.band)
            share = share._replace(band=band, earlier=earlier)
        shares.append(share)
    return tuple(shares)


def _progress_in(epoch: int, state: SavedState) -> RankProgress:
    """How far a saved rank had got in `epoch`, which it may have finished."""
    position = state.position
    if position.epoch == epoch + 1 and position.fresh:
        forgotten = Share(state.rank_info.rank, {}, at=1, ended=True)
        return position.finished or RankProgress(state.rank_info.world_size, (forgotten,))
    if position.epoch != epoch:
        raise StateError(
            f"The states are of different epochs: {state.rank_info} is in epoch {position.epoch} "
            f"while another is in epoch {epoch}. Resume on the same world size, or save between "
            "epochs."
        )
    if (progress := position.progress) is None:
        share = Share(state.rank_info.rank, {}, position.cursor, position.delivered)
        progress = RankProgress(state.rank_info.world_size, (share,))
    if progress.dealt:
        return progress
    return progress._replace(shares=(progress.shares[0]._replace(inputs=state.inputs),))


def _rest_of(parts: list[Share], takes_turns: bool) -> Share:
    """Join one old rank's stripes, so that repeated changes of world size don't multiply them.

    The result has the cursor of the slowest stripe, and a bit for each later batch that has been
    delivered. If all have ended, it has the furthest one's.
    """
    by_place = sorted(parts, key=lambda part: part.at)
    first = next((part for part in by_place if not part.ended), by_place[-1])
    reached = {slot: part.at for part in parts for slot in range(*part.stripe[2:])}
    since = max(first.at, first.since)
    end = max(*reached.values(), first.since + first.gone.bit_length())

    def is_gone(batch: int) -> bool:
        turn = first.turn_of(batch)
        return turn is None or batch < reached[first.stripe.slot(turn)]

    bits = "".join("01"[is_gone(batch)] for batch in reversed(range(since, end)))
    rest = first._replace(
        since=since, gone=int(bits or "0", 2), stripe=WHOLE, trail=(), trail_end=None
    )
    trails = [each for part in parts for each in part.whole_trail()]
    return rest._replace(trail=joined_trails(trails)) if rest.is_shared or takes_turns else rest
