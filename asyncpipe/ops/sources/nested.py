"""The origins of items that `ap.source` takes from another pipeline."""

from collections.abc import Callable
from typing import Any

from asyncpipe.engine.items import Lineage
from asyncpipe.engine.lineage import SourceLineage, UnknownLineage
from asyncpipe.engine.stage import Stage

_SEVERAL_SOURCES = UnknownLineage(
    "ap.source() was given a pipeline with several sources, which have no numbers in this one. "
    "Leave out ap.source(), and add the stages to that pipeline."
)
_A_LOADER = UnknownLineage(
    "ap.source() was given a loader, which it reads ahead of your loop. Give it the loader's "
    "pipeline, or add the stages to that pipeline."
)


def is_nested(iterable: Any) -> bool:
    """Whether it is a pipeline or a loader. Their classes are in higher layers."""
    own = {kind.__name__ for kind in type(iterable).__mro__ if _is_ours(kind)}
    return not own.isdisjoint(("Pipeline", "Loader"))


def _is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "asyncpipe"


def lineage_reader(iterable: Any, iterator: Any, input: int) -> Callable[[], Lineage] | None:
    """A function that says what is behind the iterator's latest item, if it runs a pipeline."""
    if not is_nested(iterable):
        return None
    if not isinstance(last := getattr(iterable, "_stage", None), Stage):
        return lambda: _A_LOADER
    if any(len(stage.inputs) > 1 for stage in last.chain()):
        return lambda: _SEVERAL_SOURCES
    return lambda: SourceLineage(iterator._runner.received, input)
