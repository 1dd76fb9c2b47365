"""Checks that ranks divide the epoch among them, and can hand it on to another number of ranks.

The ranks are plain loaders that run one after another in this process.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncpipe.errors import RankError
from asyncpipe.verify import stages
from asyncpipe.verify.output import require_length
from asyncpipe.verify.recording import Recording
from asyncpipe.verify.report import EACH_SAMPLE_ONCE, EXACT_RESUME, Delivered, Scenario, refusal
from asyncpipe.verify.resume import WRONG_POSITION, require_resume, require_states
from asyncpipe.verify.subject import Subject

_NOT_PER_ITEM = {
    "reader": "The reader's records depend on other files, and each rank reads only some files.",
    "operator": (
        "The operator's traits say that it treats each item by itself, but its output depends on "
        "other items, and each rank sees only its own. Leave `traits` out."
    ),
    "other": "A function depends on the items before, and each rank sees only its own.",
}


class _Save(NamedTuple):
    """The states of all ranks at one moment, and the items that were still to come."""

    scenario: Scenario
    states: list[Any]
    left: list[Delivered]


def check_ranks(subject: Subject) -> None:
    # If not, each rank makes its own batches. Their samples are compared in a shorter pipeline.
    is_alike = stages.alike_on_any_world(subject.pipe) == [subject.name]
    worlds = {1: [subject.epochs[0]]}
    for size in subject.world_sizes:
        ranks = [_run_rank(subject, rank, size) for rank in range(size)]
        worlds[size] = [epochs[0] for epochs in ranks]
        for number, expected in enumerate(subject.epochs if is_alike else ()):
            description = (
                f"when {'epoch 1' if number else 'the epoch'} is divided among {size} ranks"
            )
            got = [item for epochs in ranks for item in epochs[number].items]
            scenario = subject.scenario(EACH_SAMPLE_ONCE, description, _NOT_PER_ITEM)
            scenario.require_same_items(expected.items, got)
    for size in worlds if subject.resume else ():
        saves = [
            save for old in worlds if old != size for save in _saves(subject, worlds[old], size)
        ]
        for save, got in zip(saves, _finish_on(subject, size, saves), strict=True):
            if is_alike or stages.keeps_batches_on_another_world(subject.pipe, save.states):
                save.scenario.require_same_items(save.left, got)


def _run_rank(subject: Subject, rank: int, size: int) -> list[Recording]:
    """Its two epochs. It also resumes at a few steps, on the same world size."""
    where, seed = f"on {size} ranks", subject.loader_options["seed"]
    epochs = [subject.recording(rank=rank, keeps_states=subject.resume) for _ in subject.epochs]
    with subject.loaders(rank=rank, world_size=size, seed=seed) as loaders:
        loader = loaders()
        for epoch in epochs:
            try:
                if isinstance(refused := epoch.measure(loader).read(loader).error, RankError):
                    raise refused
            except RankError as error:
                raise refusal("divided among ranks", error, "world_sizes=()") from None
            epoch.require_no_error(subject.scenario(EACH_SAMPLE_ONCE, where, {}))
            require_length(subject, epoch, where)
            require_states(subject, epoch)
        for step in epochs[0].few_steps() if subject.resume else ():
            require_resume(subject, loaders, epochs[0], step, f" {where}")
    return epochs


def _saves(subject: Subject, ranks: list[Recording], new_size: int) -> Iterator[_Save]:
    for step in max(ranks, key=lambda epoch: len(epoch.items)).few_steps():
        # Every other rank is a step ahead, since nothing keeps plain loaders in step.
        steps = [min(step + rank % 2, len(epoch.items)) for rank, epoch in enumerate(ranks)]
        if not any(steps):  # An epoch that has not begun is divided afresh.
            continue
        pairs = list(zip(ranks, steps, strict=True))
        when = f"step {step}" if len(ranks) == 1 else f"the ranks' steps {steps}"
        description = f"when the world size goes from {len(ranks)} to {new_size} at {when}"
        yield _Save(
            subject.scenario(EXACT_RESUME, description, WRONG_POSITION),
            [epoch.states[at] for epoch, at in pairs],
            [item for epoch, at in pairs for item in epoch.items[at:]],
        )


def _finish_on(subject: Subject, size: int, saves: list[_Save]) -> list[list[Delivered]]:
    """For each save, all that `size` ranks deliver. Each rank's workers start only once."""
    delivered: list[list[Delivered]] = [[] for _ in saves]
    for rank in range(size):
        with subject.loaders(rank=rank, world_size=size) as loaders:
            for save, got in zip(saves, delivered, strict=True):
                rest = subject.recording(len(save.left) + subject.max_items, rank=rank)
                if (error := rest.read(loaders(), save.states).error) and stages.is_refusal(error):
                    raise refusal("resumed on another world size", error, "world_sizes=()")
                rest.require_no_error(save.scenario)
                got += rest.items
    return delivered
