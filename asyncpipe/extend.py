"""For the authors of readers and operators. docs/extending.md shows how to write each."""

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Operator
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.ops.readers.read_records import RecordStream

__all__ = ["Context", "Cursor", "Flow", "Items", "Operator", "RecordStream", "Traits"]
