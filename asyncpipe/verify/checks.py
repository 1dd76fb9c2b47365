"""The order of the checks. The simplest come first, so that a fault is reported by the simplest."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from asyncpipe.verify import output, ranks, resume, stages
from asyncpipe.verify.subject import Subject


def run_checks(given: Subject) -> list[Any]:
    """Returns the items of epoch 0."""
    # With timing taken out, every stage can be compared item by item.
    whole = replace(
        given,
        pipe=stages.without_timing(given.pipe),
        copy=lambda: stages.without_timing(given.copy()),
    )
    with _each_log_message_once():
        _check_one_rank(whole)
        for name in stages.alike_in_any_order(given.pipe):
            _check_one_rank(replace(whole.part(name, given.copy), ordered=False))
        if whole.world_sizes:
            for name in dict.fromkeys([*stages.alike_on_any_world(whole.pipe), whole.name]):
                whole.part(name).check(ranks.check_ranks)
    return whole.epochs[0].values


def _check_one_rank(subject: Subject) -> None:
    subject.check(output.check_repeatable)
    subject.check(output.check_async_for)
    for executor in subject.executors[:1]:  # The resumes run on this one.
        subject.check(output.check_executor, executor, False)
    if subject.resume:
        subject.check(resume.check_resumes)
    for executor in subject.executors[1:]:
        subject.check(output.check_executor, executor, subject.resume)


@contextmanager
def _each_log_message_once() -> Iterator[None]:
    """A skipped sample would otherwise be logged in each of hundreds of runs."""
    logger, seen = logging.getLogger("asyncpipe"), set()

    def is_new(record: logging.LogRecord) -> bool:
        known = (message := record.getMessage()) in seen
        seen.add(message)
        return not known

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
