"""Listed apart, since with one call at a time streamable would not overlap calls that do wait."""

from contenders.streamable_ import batches  # noqa: F401
