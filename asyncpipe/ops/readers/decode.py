"""Reports a `decode` key that matches no field, and finds the size limit for its decoders."""

import difflib
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from asyncpipe.decoders._choice import EVERY_FIELD, kind_of
from asyncpipe.decoders._fields import Decode
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field, with_field
from asyncpipe.engine.items import Cursor, Items, T, locate
from asyncpipe.engine.log import logger
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.errors import UsageError
from asyncpipe.formats.kinds import KINDS
from asyncpipe.ops.indexed import Picks
from asyncpipe.ops.readers.read_bytes import ReadBytes
from asyncpipe.ops.sources.files import FileReader
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.storage.file import as_file

_SAMPLES = 1000  # After so many, an unused key that looks like a typo is an error.
_MAX_NAMES = 20
_ALIKE = 0.75  # difflib's similarity, above which a key looks like a typo of a field.


class DecodeCheck(Probe[T]):
    """Runs above a `decode`, whose workers each see too few samples to know that a key is unused.

    Some fields are rare, so an unused key is an error only after all the data, or if it closely
    resembles a field that has no decoder. Otherwise it is a warning.
    """

    decode: Decode
    stage: str
    above_reader: bool = False  # Then a path, in `field` if that is given, stands for its bytes.
    field: Field | None = None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        unused = set(self.decode.wanted)
        fields: dict[str, bool] = {}  # Whether the user has a key for it.
        count = 0
        async for item in ctx.input(cursor):
            if unused:
                with suppress(Exception):  # `decode` will say what is wrong with the sample.
                    for name, keys in self.decode.survey(self._with_file(item[0])).items():
                        unused.difference_update(keys)
                        if name and len(fields) < _MAX_NAMES:
                            fields[name] = bool(keys)
                if (count := count + 1) == _SAMPLES:
                    self._report_unused(ctx, unused, fields, count, False)
            yield item
        if unused and count and isinstance(cursor, Picks | None) and not ctx.drain.asked:
            subset = any(map(_gives_a_subset, self.chain()))
            saw_all = cursor is None and ctx.rank_info.world_size == 1 and not subset
            self._report_unused(ctx, unused, fields, count, saw_all)

    def _with_file(self, sample: Any) -> Any:
        if not self.above_reader:
            return sample
        if self.field is None:
            return as_file(sample, None)
        return with_field(sample, self.field, as_file(get_field(sample, self.field), None))

    def _report_unused(
        self, ctx: Context, unused: set[str], fields: dict[str, bool], count: int, saw_all: bool
    ) -> None:
        undecoded = [name.lower() for name, has_key in fields.items() if not has_key]
        undecoded += [name.rpartition(".")[2] for name in undecoded]
        used_kinds = {KINDS.get(key) for key in self.decode.wanted - unused}
        for key in sorted(unused):
            # Whoever asks for both `jpg` and `png` has lost nothing if there are only JPEGs.
            if key in KINDS and KINDS[key] in used_kinds - set(map(kind_of, undecoded)):
                continue
            what = "The decoder" if key == EVERY_FIELD else f"The decoder for {key!r}"
            problem = f"{what} has found no bytes to decode in {count:,} samples."
            problem += f" The fields with bytes are {list(fields)}." * bool(fields)
            if saw_all or difflib.get_close_matches(key, undecoded, 1, _ALIKE):
                problem += " Correct it, or leave it out."
                if not saw_all:
                    problem += " If its field is a rare one, give the other fields keys too."
                raise locate(UsageError(problem), self.stage)
            if ctx.memo.first_time(f"{self.stage} has not used {key}"):
                logger.warning("Stage '%s': %s", self.stage, problem)


def _gives_a_subset(stage: Stage[Any]) -> bool:
    traits = stage.traits
    if traits.divides:  # A sampler or a source may be one rank's even if the loader is alone.
        return traits.varies or not stage.inputs
    return traits.flow in (Flow.SLICE, Flow.SPLIT) and not traits.maps


def with_decode_check(stage: Stage[T]) -> Stage[T]:
    if not (isinstance(stage, Map) and isinstance(stage.fn, Decode) and stage.fn.wanted):
        return stage
    check: Stage[Any]
    if (
        isinstance(reader := stage.upstream, ReadBytes)
        and not stage.fn.chooses_by_content(bare=reader.field is None)
        and reader.suits_a_worker
    ):
        # Check above the reader, where the fields are the same, so that the two can still fuse.
        check = DecodeCheck.below(reader, stage.fn, stage.name, True, reader.field)
        check = replace(reader, upstream=check.with_inputs(reader.inputs))
    else:
        check = DecodeCheck.below(stage.upstream, stage.fn, stage.name)
    return replace(stage, upstream=check)


def gives_batches(stage: Stage[Any]) -> bool:
    """Whether a stage has grouped the samples, and none has taken the groups apart since."""
    flow = stage.traits.flow
    return flow is Flow.BATCH or (flow is not Flow.EXPAND and any(map(gives_batches, stage.inputs)))


def max_record_bytes(last: Stage[Any]) -> int | None:
    """The limit of the nearest storage that the data came through."""
    users = (cast(FileReader, stage) for stage in reversed([*last.chain()]) if stage.traits.files)
    return next((user.storage.max_record_bytes for user in users if user.storage is not None), None)
