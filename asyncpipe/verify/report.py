"""Compares what two runs delivered, and words the first difference."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from asyncpipe.verify.snapshots import Snapshot, first_difference, show

SAME_OUTPUT = "Same output"
EACH_SAMPLE_ONCE = "Each sample once"
EXACT_RESUME = "Exact resume"
GOOD_GUEST = "A good guest"

# The likely cause, by the kind of the stage at fault. "other" is for any kind that is left out.
Causes: TypeAlias = dict[str, str]

_ROUNDING = (
    "The numbers differ only by rounding. A worker runs one math thread, which can change the "
    "order of a sum. Run the test with OMP_NUM_THREADS=1, or pass executors=()."
)


class BrokenPromiseError(AssertionError):
    """`check_pipeline` found runs that should agree and don't."""

    promise: str  # As the guide names it, such as "Exact resume".
    index: int | None = None  # The first wrong item's place in its epoch, from 0.
    stage: str | None = None  # The first stage whose own output fails the same check.

    _causes: Causes

    def explain(self, stage: str | None, kind: str) -> None:
        """Add the stage at fault, if it is known, and the likely cause for that kind of stage."""
        self.stage, lines = stage, [str(self)]
        if stage is not None:
            lines.append(f"The first stage whose output fails this check is '{stage}'.")
        if cause := self._causes.get(kind) or self._causes.get("other"):
            lines.append(f"Likely cause: {cause}")
        self.args = ("\n".join(lines),)


@dataclass(frozen=True, slots=True)
class Delivered:
    value: Snapshot
    index: int
    rank: int | None = None
    source: str = ""  # Its file and record.

    def __str__(self) -> str:
        return f"item {self.index}" + ("" if self.rank is None else f" of rank {self.rank}")


@dataclass(frozen=True)
class Scenario:
    """One way of running the pipeline, and what a difference in it means."""

    promise: str
    description: str  # Follows "is broken at item 3".
    causes: Causes

    def also(self, more: str) -> "Scenario":
        return replace(self, description=f"{self.description}, {more}")

    def broken(self, at: Delivered | None, *details: str) -> BrokenPromiseError:
        where = "" if at is None else f" at {at}{f' ({at.source})' * bool(at.source)},"
        headline = f'"{self.promise}" is broken{where} {self.description}.'
        error = BrokenPromiseError("\n  ".join([headline, *details]))
        error.promise, error.index = self.promise, None if at is None else at.index
        error._causes = self.causes
        return error

    def require_same_order(
        self, expected: Sequence[Delivered], got: Sequence[Delivered], epoch: Sequence[Delivered]
    ) -> None:
        """`expected` is part of `epoch`, in which a wrong item may turn out to belong elsewhere."""
        pairs = zip(expected, got, strict=False)
        wanted, came = next(
            ((a, b) for a, b in pairs if a.value != b.value),
            (next(iter(expected[len(got) :]), None), next(iter(got[len(expected) :]), None)),
        )
        if (at := wanted or came) is None:
            return
        scenario = self
        details = [
            f"{label} {'the end of the epoch' if item is None else show(item.value)}"
            for label, item in (("expected:", wanted), ("got:     ", came))
        ]
        if came is not None and len(same := [a for a in epoch if a.value == came.value]) == 1:
            details[1] += f", which is {same[0]}"
            gap = same[0].index - at.index
            details.append(f"So it went {'back' if gap < 0 else 'ahead'} by {abs(gap)}.")
        elif wanted is not None and came is not None:
            found = first_difference(wanted.value, came.value)
            if found.path:
                details.append(f"item{found.path} is {found.got}, not {found.expected}")
            if found.is_rounding and self.promise == SAME_OUTPUT:
                scenario = replace(self, causes={"other": _ROUNDING})
        raise scenario.broken(at, *details)

    def require_same_items(self, expected: Sequence[Delivered], got: Sequence[Delivered]) -> None:
        """In any order."""
        missing, extra = _surplus(expected, got), _surplus(got, expected)
        details = []
        if missing:
            details.append(f"expected: {show(missing[0].value)}, which never came")
        if extra:
            twice = any(item.value == extra[0].value for item in expected)
            how = "once too often" if twice else "which was not expected"
            details.append(f"got:      {show(extra[0].value)} as {extra[0]}, {how}")
        if details:
            counts = f"Of {len(expected)} items, {len(missing)} missing and {len(extra)} extra."
            raise self.broken((missing or extra)[0], *details, counts)


def refusal(what: str, error: Exception, option: str) -> ValueError:
    """A pipeline that refuses a check breaks no promise, but has not passed that check either."""
    return ValueError(
        f"check_pipeline() can't check how this pipeline is {what}, since it refuses to be. "
        f"{error}\nIf that is as it should be, pass {option} to check the rest."
    )


def _surplus(items: Sequence[Delivered], others: Sequence[Delivered]) -> list[Delivered]:
    """Those of `items` for which `others` has no equal left."""
    left = Counter(item.value for item in others)
    surplus = []
    for item in items:
        left[item.value] -= 1
        if left[item.value] < 0:
            surplus.append(item)
    return surplus
