"""Compares a pipeline with the one that a state was saved from, and gives it that one's numbers."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest
from typing import Any, TypeAlias

from asyncpipe.checkpoint.outline import Outline, Role
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.errors import StateError
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.order.shard import Shard
from asyncpipe.ops.seeded import Seeded, is_shuffle
from asyncpipe.plan import sharding

StageId: TypeAlias = tuple[int, int]  # Its input and its number.

WORDS = ("mix", "batch", "filter")
START_OVER = "Failing that, restore the pipeline, or start without the state and call set_epoch()."
_ANOTHER = "The state is of another pipeline"
_COMBINES = ("mix(", "concat(", "zip(")


def checked_words(allow: str | Iterable[str]) -> frozenset[str]:
    if not isinstance(allow, Iterable):
        raise TypeError(f'allow must be words such as ("mix", "batch"), not {allow!r}.')
    words = [allow] if isinstance(allow, str) else list(allow)
    if unknown := [word for word in words if word not in WORDS]:
        raise ValueError(f'allow takes "mix", "batch" and "filter", not {unknown[0]!r}.')
    return frozenset(words)


def id_of(stage: Stage[Any]) -> StageId | None:
    return (stage.input, stage.number) if stage.signature else None


class RemovedFilter(UnaryStage[Any]):
    """Stands where it stood, for as long as a saved position is being rewound."""

    traits = Traits(Flow.FILTER, keeps_values=True)
    signature = "filter()"

    def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        raise NotImplementedError


@dataclass
class PipelineChange:
    """How a pipeline differs from a saved one. It is false if a state fits it as it is."""

    stage: Stage[Any] = field(init=False)  # With the saved numbers, and any `RemovedFilter`s.
    outline: Outline = field(init=False)  # For the states that follow.
    was: dict[StageId, str] = field(default_factory=dict)  # Signatures. Empty for an added filter.
    filters: set[StageId] = field(default_factory=set)  # Those whose function may be another.
    words: dict[str, str] = field(default_factory=dict)  # Those that `allow` needs, each with why.
    moved: set[int] = field(default_factory=set)  # The sources that have been added or removed.
    brings: dict[StageId, list[int]] = field(default_factory=dict)  # Slots that a mix reads anew.
    drops: set[StageId] = field(default_factory=set)  # The mixes that leave an input part way.

    def __bool__(self) -> bool:
        return bool(self.was or self.filters)

    @property
    def stage_to_run(self) -> Stage[Any]:
        def without_removed(stage: Stage[Any]) -> Stage[Any]:
            stage = stage.on_inputs(without_removed)
            return stage.upstream if isinstance(stage, RemovedFilter) else stage

        return without_removed(self.stage)

    def may_alter(self, last: Stage[Any]) -> bool:
        return any(id in self.was or id in self.filters for id in map(id_of, last.chain()))

    def outline_unless(self, own: Stage[Any]) -> str | None:
        """Packed, or None if it is the one that the pipeline has anyway."""
        return None if self.outline == Outline.of(own) else self.outline.packed()


class _UnlikeError(Exception):
    """No word would permit it."""


def compare(
    stage: Stage[Any],
    plan: list[str],
    outline: str | None,
    allow: frozenset[str],
    same: Callable[[str, str], bool] = str.__eq__,
    division: str | None = None,
) -> PipelineChange:
    """`plan`, `outline` and `division` are a state's. Raises unless `allow` permits the change."""
    try:
        saved = _saved_outline(stage, plan, outline)
        change = _Comparison(saved, stage, allow, same, sharding.places_in(division)).change
    except _UnlikeError as error:
        now = [each.signature for each in stage.chain() if each.signature]
        pairs = enumerate(zip_longest(plan, now, fillvalue="nothing"), 1)
        first = [f"stage {n} was {a} and is now {b}. " for n, (a, b) in pairs if not same(a, b)][:1]
        if len(plan) != len(now) and any(each.startswith("mix(") for each in plan):
            first = []  # An input that comes or goes shifts all later stages.
        raise StateError(f"{_ANOTHER}: {''.join(first)}{error} {START_OVER}") from None
    if differences := [what for word, what in change.words.items() if word not in allow]:
        words = ", ".join(f'"{word}"' for word in WORDS if word in {*change.words, *allow})
        raise StateError(
            f"{_ANOTHER}: {'; '.join(differences)}. To go on from there, pass "
            f"allow=({words}{',' * (',' not in words)}) to load_state_dict(). If the change is not "
            "meant, restore the pipeline."
        )
    return change


def _saved_outline(stage: Stage[Any], plan: list[str], outline: str | None) -> Outline:
    if outline is not None:
        return Outline.unpacked(outline)
    if not any(signature.startswith(_COMBINES) for signature in plan):
        return Outline.of_chain(plan)
    own = Outline.of(stage)  # Release 0.1.0 saved none, so only the same shape can be told.
    if len(plan) != len(list(own.chain())):
        raise _UnlikeError(
            "It is from an earlier release, so before you add or remove a filter or an input, "
            "resume without that change and save again."
        )
    return _unnamed(own.with_signatures(iter(plan)))


def _unnamed(outline: Outline) -> Outline:
    roles = (int(Role.SOME),) * len(outline.roles)
    return outline._replace(inputs=(*map(_unnamed, outline.inputs),), names=(), roles=roles)


def _is_filter(signature: str) -> bool:
    """One with `ordered=False` has a position of its own, and so can't come or go."""
    return signature.startswith("filter(") and "ordered=False" not in signature


def _word_for(saved: str, now: str) -> str | None:
    kind = saved.partition("(")[0]
    if not now.startswith(f"{kind}("):
        return None
    if kind == "bucket" and saved.rpartition(", size=")[0] == now.rpartition(", size=")[0]:
        return "batch"
    if kind == "mix" and saved.partition(", size by ")[2] != now.partition(", size by ")[2]:
        raise _UnlikeError("What a mix has given is counted by its size=, so that can't change.")
    if kind == "mix" and ("stop='all'" in saved) != ("stop='all'" in now):
        raise _UnlikeError("A mix's stop= decides how ranks divide it, so that can't change.")
    if _is_filter(saved) and _is_filter(now):
        return "filter"
    return kind if kind in ("mix", "batch") else None


class _Comparison:
    def __init__(
        self,
        saved: Outline,
        stage: Stage[Any],
        allow: frozenset[str],
        same: Callable[..., bool],
        shards: Collection[StageId],
    ) -> None:
        self._allow, self._same, self._shards = allow, same, shards
        every = list(saved.chain())
        self._numbers = count(1 + max(stage.number, *(each.number for each in every)))
        self._sources = {each.input for each in every}
        self._salts = {(each.number, each.salt) for each in every}
        self.change = PipelineChange()
        self.change.stage, self.change.outline = self._matched(saved, stage)

    def _matched(self, saved: Outline, stage: Stage[Any]) -> tuple[Stage[Any], Outline]:
        change, now = self.change, stage.signature
        filters_then, filters_now = self._filters_from(saved, stage)
        if filters_then > filters_now:
            above, outline = self._matched(saved.inputs[0], stage)
            change.was[saved.input, saved.number] = saved.signature
            what = f"stage {saved.number + 1} was {saved.signature}, and has been removed"
            change.words.setdefault("filter", what)
            return RemovedFilter(
                above, name="filter", number=saved.number, input=saved.input
            ), outline
        if now is None or filters_now > filters_then:
            above, outline = self._matched(saved, stage.inputs[0])
            number = above.number if now is None else next(self._numbers)
            stage = replace(stage.with_inputs((above,)), number=number, input=above.input)
            if now is None:
                return stage, outline
            change.was[stage.input, number] = ""
            change.words.setdefault("filter", f"'{stage.name}' has been added")
            return stage, Outline.alone(stage)._replace(inputs=(outline,))
        if not self._same(saved.signature, now):
            if (word := _word_for(saved.signature, now)) is None:
                raise _UnlikeError(
                    f"No word in allow= permits {saved.signature} to become {now}: only a mix's "
                    "weights and named inputs, a batch's size, and filters may change."
                )
            change.was[saved.input, saved.number] = saved.signature
            what = f"stage {saved.number + 1} was {saved.signature} and is now {now}"
            change.words.setdefault(word, what)
        elif now.startswith("filter(") and "filter" in self._allow:
            change.filters.add((saved.input, saved.number))
        stage = replace(stage, number=saved.number, input=saved.input)
        stage = replace(stage, salt=saved.salt) if isinstance(stage, Seeded) else stage
        if isinstance(stage, Mix):
            return self._matched_inputs(saved, stage)
        if len(saved.inputs) != len(stage.inputs):
            raise _UnlikeError(f"'{stage.name}' has another number of inputs.")
        pairs = list(map(self._matched, saved.inputs, stage.inputs))
        outline = Outline.alone(stage)._replace(inputs=tuple(each for _, each in pairs))
        return stage.with_inputs(tuple(each for each, _ in pairs)), outline

    def _filters_from(self, saved: Outline, stage: Stage[Any]) -> tuple[int, int]:
        """How many each has in a row, from here up. They look alike, so those that one has more
        of count as the lowest, but on the side of a `shard()` that the state says."""
        then = now = 0
        while not (at_shard := bool(self._shards) and isinstance(stage, Shard)) and (
            stage.signature is None or _is_filter(stage.signature)
        ):
            now, (stage,) = now + (stage.signature is not None), stage.inputs
        while _is_filter(saved.signature):
            if at_shard and (saved.input, saved.number) in self._shards:
                break
            then, (saved,) = then + 1, saved.inputs
        return then, now

    def _matched_inputs(self, saved: Outline, mix: Mix[Any]) -> tuple[Stage[Any], Outline]:
        names = self._names_by_slot(saved, mix)
        slot_of = {name: slot for slot, name in enumerate(names)}
        slots = [slot_of[name] for name in mix.names] or list(range(len(mix.parts)))
        added = len(names or slots) - len(saved.inputs)
        inputs: list[Any] = [*saved.inputs, *[None] * added]
        before, roles = [*saved.roles, *[Role.REMOVED] * added], [int(Role.REMOVED)] * len(inputs)
        own, parts = Outline.alone(mix), []
        for slot, part, role in zip(slots, mix.parts, own.roles, strict=True):
            if inputs[slot] is None:
                inputs[slot] = Outline.of(part := self._numbered_anew(part))
            else:
                part, inputs[slot] = self._matched(inputs[slot], part)
            parts.append(part)
            roles[slot] = role
        if (id := (saved.input, saved.number)) in self.change.was:
            for slot, (then, now) in enumerate(zip(before, roles, strict=True)):
                if (then == Role.REMOVED) != (now == Role.REMOVED):
                    self.change.moved.update(each.input for each in inputs[slot].chain())
                if then < Role.ALL and now > Role.NONE:
                    self.change.brings.setdefault(id, []).append(slot)
                if then > Role.NONE and now < Role.ALL:
                    self.change.drops.add(id)
        mix = replace(mix, parts=tuple(parts), slots=tuple(slots))
        return mix, own._replace(inputs=tuple(inputs), names=names, roles=tuple(roles))

    def _names_by_slot(self, saved: Outline, mix: Mix[Any]) -> tuple[str, ...]:
        if saved.names and not mix.names:
            raise _UnlikeError(
                f"The inputs of '{mix.name}' had names, and need them to be matched."
            )
        if not saved.names and len(saved.inputs) != len(mix.parts):
            raise _UnlikeError(
                f"The inputs of '{mix.name}' can be added or removed only by name. Give it a dict "
                'of the same inputs in the same order, resume with allow=("mix",), and save again.'
            )
        return tuple(dict.fromkeys((*saved.names, *mix.names)))

    def _numbered_anew(self, added: Stage[Any]) -> Stage[Any]:
        """Its origins and its shuffles must differ from those of all other inputs, even past."""
        stages = list(added.chain())
        clashes = not self._sources.isdisjoint(each.input for each in stages)
        shift = (1 + max(self._sources) - added.input) * clashes
        salts = {(each.number, each.salt) for each in stages if is_shuffle(each)}
        extra = 0 if self._salts.isdisjoint(salts) else 1 + max(salt for _, salt in self._salts)
        self._sources.update(each.input + shift for each in stages)
        self._salts.update((number, salt + extra) for number, salt in salts)

        def copy(each: Stage[Any]) -> Stage[Any]:
            each = replace(each.on_inputs(copy), input=each.input + shift)
            return replace(each, salt=each.salt + extra) if is_shuffle(each) else each

        return copy(added)
