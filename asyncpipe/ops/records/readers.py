"""Turns a streaming reader into its indexed form."""

from dataclasses import fields
from typing import Any

from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.ops.readers.read_columns import ReadColumns
from asyncpipe.ops.records.archives import IndexedArchive, IndexedTar
from asyncpipe.ops.records.arrow import IndexedArrow
from asyncpipe.ops.records.custom import IndexedRecords
from asyncpipe.ops.records.folder import IndexOptions
from asyncpipe.ops.records.json_array import IndexedJson
from asyncpipe.ops.records.parquet import IndexedParquet
from asyncpipe.ops.records.stage import IndexedReader
from asyncpipe.ops.records.text import IndexedCsv, IndexedJsonl, IndexedLines
from asyncpipe.ops.records.tfrecord import IndexedTfrecord
from asyncpipe.ops.seeded import shuffles_in

_INDEXED: dict[type, Any] = {
    kind.__bases__[-1]: kind
    for kind in (
        *(IndexedJson, IndexedTfrecord),
        *(IndexedTar, IndexedArchive, IndexedLines, IndexedJsonl),
        *(IndexedCsv, IndexedParquet, IndexedArrow, IndexedRecords),
    )
}


def indexed(reader: Stage[Any], options: IndexOptions) -> Stage[Any]:
    """It keeps the reader's name and number, so errors, stats and `ap.rng()` are the stream's."""
    if isinstance(reader, IndexedReader):
        raise ValueError(f"'{reader.name}' has an index() already.")
    if isinstance(reader, ReadColumns):
        raise ValueError(
            "index() is for rows, and not for batches of columns. Leave out batch_size= and put "
            "batch() after it, or shuffle the columns with the reader's shuffle=."
        )
    if (kind := _INDEXED.get(type(reader))) is None:
        raise ValueError(
            "index() goes straight after read_tar, read_archive, read_jsonl, read_json, "
            "read_lines, read_csv, read_parquet, read_arrow, read_tfrecord or read_records, and "
            f"not after '{reader.name}'."
        )
    _require_fixed_files(reader.inputs[0])
    settings = {field.name: getattr(reader, field.name) for field in fields(reader)}
    return kind(**settings | {"width": 1}, indexing=options)  # type: ignore[no-any-return]


def _require_fixed_files(last: Stage[Any]) -> None:
    """They may be shuffled, as long as every epoch and every rank has them all."""
    for stage in last.chain():
        traits = stage.traits
        keeps_all = traits.flow in (Flow.REORDER, Flow.ONE_TO_ONE, Flow.MERGE)
        by_chance = traits.varies and not (traits.shuffles and keeps_all)
        cuts_a_shuffle = traits.flow is Flow.SLICE and bool(shuffles_in(stage))
        if by_chance or cuts_a_shuffle or traits.divides or traits.batches:
            raise ValueError(
                "index() needs the same files in every epoch and on every rank. Move "
                f"'{stage.name}' after it, where it works on the records."
            )
    if (endless := last.endless_stage(read_whole=True)) is not None:
        raise ValueError(f"index() needs all the files, and '{endless.name}' never ends.")
