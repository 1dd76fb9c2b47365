"""The methods that make batches and rows, and take them apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from asyncpipe import arguments
from asyncpipe.bridge.collation import Collator
from asyncpipe.engine.fields import Field
from asyncpipe.engine.skips import OnError
from asyncpipe.engine.stage import Stage
from asyncpipe.methods.base import Methods, T_co, U
from asyncpipe.ops.batch.batching import Batch, TimedBatch
from asyncpipe.ops.batch.bucket import Bucket
from asyncpipe.ops.batch.collate import Collate, placement
from asyncpipe.ops.batch.pack import OVERFLOWS, Pack
from asyncpipe.ops.batch.token_fields import MADE, token_field
from asyncpipe.ops.transform.checks import Expect
from asyncpipe.ops.transform.expand import Unbatch
from asyncpipe.ops.transform.map_options import Placement, check_map
from asyncpipe.ops.transform.mapping import Map

if TYPE_CHECKING:
    from asyncpipe.pipeline import Pipeline

Pad = float | Mapping[Any, Any] | None

_BUCKET_BUFFER = 1024
_BUCKET_BATCHES = 16


class BatchingMethods(Methods[T_co]):
    def batch(
        self, size: int, *, drop_last: bool = False, max_wait: float | None = None
    ) -> Pipeline[list[T_co]]:
        """Lists of `size` items. The last may be shorter, or is dropped and counted.

        With `max_wait`, a batch goes out that many seconds after its first item, full or not.
        """
        size = arguments.integer("size", size, minimum=1)
        if max_wait is None:
            return self._then(Batch(self._stage, size, bool(drop_last)), "batch")
        if drop_last:
            raise ValueError("max_wait lets any batch be short, so drop_last can't go with it.")
        wait = arguments.seconds("max_wait", max_wait)
        return self._then(TimedBatch(self._stage, size, wait), "batch")

    @overload
    def unbatch(self: Methods[Mapping[Any, Any]]) -> Pipeline[dict[Any, Any]]: ...
    @overload
    def unbatch(self: Methods[Iterable[U]]) -> Pipeline[U]: ...
    def unbatch(self) -> Pipeline[Any]:
        """The samples of each batch: a list, an array, a dict of those, or what `collate` made."""
        last = [stage for stage in self._stage.chain() if stage.signature][-1]
        stage = Unbatch(self._stage, _is_collated(self._stage), not isinstance(last, Collate))
        return self._then(stage, "unbatch")

    def bucket(
        self,
        key: Field | Callable[[T_co], float],
        *,
        size: int | None = None,
        max_tokens: float | None = None,
        buffer: int | None = None,
    ) -> Pipeline[list[T_co]]:
        """Batches of like length, from `buffer` items at a time, in a shuffled order.

        A batch has at most `size` items, and its count times its longest is at most `max_tokens`.
        An item that is longer than that is a batch by itself.
        """
        size = arguments.positive_or_none("size", size)
        most = None if max_tokens is None else arguments.positive_number("max_tokens", max_tokens)
        if size is None and most is None:
            raise TypeError("bucket() needs size= or max_tokens=.")
        pool = arguments.positive_or_none("buffer", buffer)
        pool = pool or max(_BUCKET_BUFFER, _BUCKET_BATCHES * (size or 0))
        pool += -pool % (size or 1)  # So that only the epoch's last batch is short.
        return self._then(
            Bucket(self._stage, arguments.key("key", key), size, most, pool), "bucket"
        )

    def pack(
        self,
        length: int,
        *,
        fields: Iterable[str] | None = None,
        overflow: Literal["split", "truncate", "skip", "raise"] = "split",
        pad: Pad = None,
    ) -> Pipeline[dict[str, Any]]:
        """Sequences end to end in rows of `length`, with `position_ids` and `segment_ids`.

        It keeps `input_ids` and every field that has a number for each token, or else `fields`.
        `"split"` carries a sequence over into the next row. The other choices keep each within one
        row, and say what becomes of one that is too long. `pad` is the tokens' pad, or a dict by
        field; otherwise labels get -100 and the rest 0. Without it, a last short row is dropped
        and counted.
        """
        arguments.one_of("overflow", overflow, OVERFLOWS)
        names = arguments.names("fields", fields, "names like ['input_ids']")
        if _checked_pad(pad) is None and overflow != "split":
            raise ValueError(f"overflow={overflow!r} leaves room at the end of rows. Give pad=.")
        if isinstance(pad, Mapping):
            if (tokens := token_field(names)) not in pad:
                raise ValueError(f"pad has no value for the field {tokens!r}.")
            if names and (unknown := [name for name in pad if name not in (*names, *MADE)]):
                raise ValueError(f"pad has a value for {unknown[0]!r}, which is not in fields.")
        length = arguments.integer("length", length, minimum=1)
        return self._then(Pack(self._stage, length, names, overflow, pad), "pack")

    @overload
    def collate(
        self,
        fn: None = None,
        *,
        pad: Pad = None,
        lengths: bool = False,
        to: Literal["torch", "numpy"] = "torch",
        executor: Placement | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
    ) -> Pipeline[Any]: ...
    @overload
    def collate(
        self,
        fn: Callable[[T_co], U],
        *,
        executor: Placement | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
    ) -> Pipeline[U]: ...
    def collate(
        self,
        fn: Callable[[Any], Any] | None = None,
        *,
        pad: Pad = None,
        lengths: bool = False,
        to: str = "torch",
        executor: Placement | None = None,
        concurrency: int | None = None,
        on_error: OnError = "raise",
    ) -> Pipeline[Any]:
        """Each batch as tensors or arrays, as torch's `default_collate` makes them, or by `fn`.

        `pad` fills arrays and lists of numbers out to the largest, in every field or in those of a
        dict. Labels get -100 and masks 0, unless the dict says otherwise. `lengths` adds
        `<field>_lengths` to a dict, and elsewhere gives `(padded, lengths)`.

        `fn` has `ap.rng()` for each batch. After a process `map` it runs in a worker, with the
        global generators seeded, and otherwise on a thread. `on_error` skips a whole batch.
        """
        arguments.one_of("to", to, ("torch", "numpy"))
        if fn is not None and (pad is not None or lengths):
            raise ValueError("pad and lengths belong to the built-in collation. Leave out fn.")
        if lengths and pad is None:
            raise ValueError("lengths are those of padded fields, so give pad= too, such as 0.")
        if fn is None:
            fn = Collator(to, pad=_checked_pad(pad), lengths=bool(lengths))
        fuses = executor in (None, "process") and concurrency is None and on_error == "raise"
        if executor is None:
            executor, usual = placement(self._stage, fn)
            concurrency = usual if concurrency is None else concurrency
        options = check_map(fn, executor=executor, concurrency=concurrency, on_error=on_error)
        return self._then(Collate(self._stage, fn, fuses=fuses, **options), "collate")


def _is_collated(stage: Stage[Any]) -> bool:
    """Whether its values are as the built-in collation made them."""
    if isinstance(stage, Collate):
        return isinstance(stage.fn, Collator)
    checks = isinstance(stage, Map) and (stage.filters or isinstance(stage.fn, Expect))
    return (stage.keeps_values or checks) and all(map(_is_collated, stage.inputs))


def _checked_pad(pad: Any) -> Pad:
    for value in pad.values() if isinstance(pad, Mapping) else () if pad is None else (pad,):
        if isinstance(value, Mapping):
            _checked_pad(value)
        elif not arguments.is_number(value):
            raise TypeError(f"pad must be a number, or a dict of them by field, not {pad!r}.")
    checked: Pad = pad
    return checked
