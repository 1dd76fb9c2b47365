"""Names and numbers the stages of pipelines that are being combined."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import count
from typing import Any

from asyncpipe.engine.items import T
from asyncpipe.engine.stage import Stage, StageNames
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.combine.concat import Concat
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.seeded import Seeded, is_shuffle

MAX_DEPTH = 200  # Stages are planned and run by recursion.


def numbered(stage: Combine[T], call: str, kept: int = 1) -> Stage[T]:
    """Give every stage a unique name and every source a unique number, even if one pipeline is
    given twice. The first `kept` inputs come from one pipeline, and so are left as they are.
    """
    number = 1 + max(part.number for part in stage.parts)
    if number > MAX_DEPTH:
        raise ValueError(
            f"{call}() would make a pipeline that is more than {MAX_DEPTH} stages deep. Collect "
            f"the inputs in a list, and call {call}() once."
        )
    flat = isinstance(stage, Concat) and stage.flat
    above = [each for part in stage.parts[:kept] for each in part.chain()]
    names, salts = StageNames(above), _Salts(above)
    sources = count(sum(not each.inputs for each in above))

    def copy(each: Stage[Any]) -> Stage[Any]:
        inputs = tuple(map(copy, each.inputs))
        # Drop any " #2", or `p = concat(q, p)` in a loop would lengthen p's names each time.
        name = names.unique(re.sub(r"( #\d+)+$", "", each.name) if flat else each.name)
        each = each.with_inputs(inputs)
        each = replace(each, salt=salts.of(each)) if is_shuffle(each) else each
        return replace(each, name=name, input=inputs[0].input if inputs else next(sources))

    parts = (*stage.parts[:kept], *map(copy, stage.parts[kept:]))
    return replace(stage, parts=parts, name=names.unique(call), number=number)


class _Salts:
    """Chooses each shuffle's `salt`. Among shuffles with the same stage number, those of the same
    sources get the same salt, and so the same order. The first gets 0."""

    def __init__(self, stages: Iterable[Stage[Any]]) -> None:
        self._given: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)
        for stage in filter(is_shuffle, stages):
            self.of(stage)

    def of(self, shuffle: Seeded[Any]) -> int:
        if shuffle.seed is not None:
            return 0
        keys: list[Hashable] = [tuple(s.token for s in shuffle.chain() if not s.inputs)]
        if isinstance(shuffle, Sampled):  # One sampler gives one order, whatever it is used on.
            keys.insert(0, id(shuffle.sampler))
        given = self._given[shuffle.number]
        salt = next((given[key] for key in keys if key in given), len(given))
        for key in keys:
            given.setdefault(key, salt)
        return salt
