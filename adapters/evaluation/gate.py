"""Decides, as each batch reaches the user's loop, whether padding may be handed to it.

The pipeline pads every short rank. Training gets that padding. An evaluation gets it only if it
reads `is_padding` ("the flag"). Otherwise the padding is dropped, or, if the loop's steps make
collectives that the other ranks would hang in, all ranks raise. docs/ranks.md has the table.
"""

import ctypes
import threading
from enum import IntEnum
from typing import Any

from asyncpipe.adapters.evaluation.fetch_thread import (
    FetchThread,
    others_have_gradients_off,
    others_may_read_flag,
)
from asyncpipe.adapters.evaluation.loop import Loop
from asyncpipe.distributed.consensus import RankConsensus, count_collectives
from asyncpipe.engine.local_ranks import distributed
from asyncpipe.errors import RankError

WAYS_OUT = (
    "Read dataset.is_padding for each batch and leave the flagged ones out of your metrics, or "
    'pass uneven="allow" to to_torch() and combine the ranks\' results only after the loop, or '
    "pass shard=False to evaluate all the data on each rank."
)
MIXED = (
    "A batch of this evaluation holds both samples and padding, so some would count twice. Batch "
    'in the pipeline and loop over the dataset itself, or pass uneven="allow" to to_torch().'
)
_FLAG_NOT_READ = (
    "A rank has run out of data in a loop that has gradients off, and its padding would be counted "
    f"as samples. It can't just stop, since the others may wait for it in a collective. {WAYS_OUT}"
)
_LOOP_IS_BEHIND = (
    "is_padding describes the batch that was fetched last, but this loop is behind the fetching, "
    "as with a list or a look-ahead, so it has been told of the wrong batches. Read is_padding "
    "where you fetch, and pass it on with the batch: ((b, dataset.is_padding) for b in dataset)."
)
_BATCHES_BEFORE_LOOP = 3  # These may be taken by next(), so the caller is inspected anew for each.
_STEPS_WATCHED = 256  # To see a loop's first collective, which gradient accumulation delays.


class Purpose(IntEnum):
    TRAINING = 0
    EVALUATION = 1
    TRAINERS_EVALUATION = 2  # The trainer's adapter leaves out or undoes the steps on padding.


class PassReport(ctypes.Structure):
    """What a gate and its pass tell each other: in shared memory, if a worker runs the pass."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "purpose",  # The gate sets this field, and the pass all others.
            "epoch",
            "meeting",  # The number of the ranks' first meeting over this dataset, or -1.
            "meetings",  # How many meetings came before this pass, if each pass has one.
            "real",  # How many items come before the padding, or -1 while none has come.
            "trimmed",  # Whether the padding was cut off the batch in which it begins.
        )
    )


class Gate:
    """For one pass. A batch is `batch_size` of its items: more than 1 if a DataLoader batches."""

    def __init__(self, report: PassReport, batch_size: int, uneven: str, group: Any) -> None:
        self.report = report
        self.padding = False  # Whether the latest batch that was handed on is padding.
        self.mixed = False  # Whether the latest batch holds both samples and padding.
        self.flag_was_read = False  # Since the latest step began.
        self.out_of_step = False  # Whether this rank may not be at the others' step.
        self.batch_size = batch_size
        self._uneven = uneven
        self._group = group
        self.consensus: RankConsensus | None = None
        self._loop = Loop()
        self._thread = threading.current_thread()
        self._fetch_thread: FetchThread | None = None
        self._flag_reader: threading.Thread | None = None
        self._sites: set[object] = set()  # The places in the code that have read the flag.
        self._drops = self._read_late = self._ended_padded = False
        self.taken = self._steps = 0
        self._collectives: int | None = None
        self._has_checked = False
        # On another thread the count of collectives depends on how far ahead that thread is.
        on_main_thread = self._thread is threading.main_thread()
        self._watches_collectives = uneven != "allow" and on_main_thread

    def before_batch(self) -> None:
        """Find out whether the loop evaluates, and check that all ranks are in the same epoch.

        That check waits until the second batch, so that a peek needs no other rank.
        """
        if self._uneven == "pad" and self.report.purpose != Purpose.TRAINERS_EVALUATION:
            if self.taken < _BATCHES_BEFORE_LOOP:
                self._loop.forget()
            if self._is_on_fetch_thread():
                self._fetch_thread = self._fetch_thread or FetchThread()
                self._fetch_thread.before_batch(self._steps)
                self.report.purpose = Purpose.TRAINING  # Decided later, when padding comes.
            else:
                self.report.purpose = self._loop.evaluates()
        if self.consensus is None:
            return
        report = self.report
        if self._watches_collectives and self.taken < _STEPS_WATCHED and (dist := distributed()):
            now = count_collectives(self._group or dist.group.WORLD)
            if now is not None and now != self.consensus.collectives:
                self._watches_collectives = False
                self.consensus.check_step(now, report.epoch, report.meetings)
        if not self._has_checked:
            self._has_checked = True
            self.consensus.check_succession(report.epoch, report.meetings, self._uneven != "allow")

    def admit(self) -> bool:
        """Whether the batch that has just been taken is to be handed on."""
        report, start = self.report, self.taken * self.batch_size
        self.taken += 1
        padding = 0 <= report.real <= start
        self.mixed = start < report.real < start + self.batch_size and not report.trimmed
        if report.purpose == Purpose.TRAINERS_EVALUATION:
            self.out_of_step = True
        elif not (self._may_evaluate if report.purpose else self._may_be_relayed)(padding):
            return False
        else:
            self.begin_step()
            self.out_of_step = self.out_of_step and report.purpose == Purpose.EVALUATION
        self.padding = padding
        return True

    def read_flag(self, site: object) -> None:
        """Note that `is_padding` was read, at the place in the user's code that `site` names."""
        if not self._sites:
            self._read_late = self._steps > 1
        # If it was first read late, and is read again after the end, the loop lags the fetching.
        if self._ended_padded and self._read_late and site in self._sites:
            raise RankError(_LOOP_IS_BEHIND)
        self._sites.add(site)
        self.flag_was_read, self._flag_reader = True, threading.current_thread()

    def end(self) -> None:
        if self.padding and self._flag_reader and (thread := self._relay()):
            thread.wait_for_loop(self._flag_reader)
        self._ended_padded |= self.padding
        self.padding = False

    def begin_step(self) -> None:
        self._steps += 1
        self.flag_was_read = False
        if self._steps <= 2:  # Ignore the first step's, in which DDP broadcasts its buffers.
            self._collectives = count_collectives()

    def needs_padding(self) -> bool:
        """Whether the steps may make collectives, in which the others would wait for this rank."""
        return self._collectives is None or self._collectives != count_collectives()

    def _may_evaluate(self, padding: bool) -> bool:
        """Whether an evaluation gets this batch. With collectives, all ranks vote on each one."""
        if not self._steps:  # Nothing has been seen of the loop yet, as after a resume.
            self.out_of_step = self._loop.plainly_evaluates()
            unflagged = self.out_of_step and padding and "is_padding" not in self._loop.names()
            if unflagged and distributed():
                raise RankError(_FLAG_NOT_READ)
            if self.mixed and self.out_of_step:
                raise RankError(MIXED)
            return not unflagged
        unflagged = padding and not self.flag_was_read
        objection = MIXED if self.mixed else None
        self.out_of_step = not self.needs_padding()
        if not self.out_of_step:
            objection = _FLAG_NOT_READ if unflagged else objection
            if self.consensus is not None:
                self.consensus.vote(objection)
        if objection is not None:
            raise RankError(objection)
        return not unflagged

    def _is_on_fetch_thread(self) -> bool:
        thread = threading.current_thread()
        if thread in (threading.main_thread(), self._flag_reader) or thread.name == "asyncpipe":
            return False
        return not (thread is self._thread and self._loop.has_trained) and self._loop.hands_on()

    def _relay(self) -> FetchThread | None:
        return self._fetch_thread if self._fetch_thread and self._is_on_fetch_thread() else None

    def _may_be_relayed(self, padding: bool) -> bool:
        """Whether to hand this batch on, in case this thread fetches for a loop on another."""
        thread = self._relay() if padding or self.mixed else None
        if self._drops or thread is None or not self._steps:
            return not self._drops
        evaluates_here = self._loop.evaluates()
        if (
            self._flag_reader
            or evaluates_here
            or others_may_read_flag()
            or not thread.loop_has_trained()
        ):
            thread.wait_for_loop(self._flag_reader)
        if self.flag_was_read and not self.mixed:
            return True
        # If the thread that waits for these batches trains, gradients are off only to fetch.
        if evaluates_here and thread.is_awaited and thread.has_trained():
            evaluates_here = False
        may_evaluate = thread.loop_has_begun and not thread.loop_has_trained()
        if not (evaluates_here or (may_evaluate and others_have_gradients_off())):
            return True
        # There is no vote, since the other ranks' threads can't tell that it is evaluation.
        if self.mixed or self.needs_padding():
            raise RankError(MIXED if self.mixed else _FLAG_NOT_READ)
        self._drops = self.out_of_step = True
        return False
