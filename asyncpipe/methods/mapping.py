"""The methods that run a function on items."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from asyncpipe import arguments
from asyncpipe.engine.fields import Field
from asyncpipe.engine.skips import OnError
from asyncpipe.engine.stage import Stage
from asyncpipe.methods.base import Methods, T_co, U, function_name
from asyncpipe.ops.transform.checks import Expect, select
from asyncpipe.ops.transform.expand import Flatten, children_of
from asyncpipe.ops.transform.join import Join, JoinTable
from asyncpipe.ops.transform.map_each import within_batch
from asyncpipe.ops.transform.map_options import MapOptions, Placement, check_map
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.transform.pipe import Pipe

if TYPE_CHECKING:
    from asyncpipe.pipeline import Pipeline


class MappingMethods(Methods[T_co]):
    @overload
    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        field: Field,
        batch_size: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[Any]: ...
    @overload
    def map(
        self,
        fn: Callable[[list[T_co]], Awaitable[Iterable[U]]],
        *,
        batch_size: int,
        **options: Unpack[MapOptions],
    ) -> Pipeline[U]: ...
    @overload
    def map(
        self,
        fn: Callable[[list[T_co]], Iterable[U]],
        *,
        batch_size: int,
        **options: Unpack[MapOptions],
    ) -> Pipeline[U]: ...
    @overload
    def map(
        self, fn: Callable[[T_co], Awaitable[U]], **options: Unpack[MapOptions]
    ) -> Pipeline[U]: ...
    @overload
    def map(self, fn: Callable[[T_co], U], **options: Unpack[MapOptions]) -> Pipeline[U]: ...
    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        executor: Placement = "inline",
        concurrency: int | None = None,
        ordered: bool = True,
        field: Field | None = None,
        batch_size: int | None = None,
        on_error: OnError = "raise",
        retries: int = 0,
        timeout: float | None = None,
        rate: float | None = None,
        name: str | None = None,
    ) -> Pipeline[Any]:
        """`fn` of each item, or of its `field`.

        An async function runs concurrently on the loop. A plain one runs `"inline"`, on a
        `"thread"`, in a `"process"` or on a given pool. With `batch_size`, `fn` maps a list to an
        equally long list. `on_error` is `"raise"`, `"skip"`, or a function that is given the error
        and skips by returning. `timeout` is seconds for each try, and `rate` is calls a second.
        """
        options = check_map(
            fn,
            executor=executor,
            concurrency=concurrency,
            ordered=ordered,
            field=field,
            batch_size=batch_size,
            on_error=on_error,
            retries=retries,
            timeout=timeout,
            rate=rate,
        )
        return self._then(Map(self._stage, fn, **options), f"map({function_name(fn)})", name)

    def filter(
        self,
        fn: Callable[[Any], object],
        *,
        field: Field | None = None,
        batch_size: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[T_co]:
        """The items for which `fn` is true. It takes `map`'s options."""
        name, checked = _named(fn, {**options, "field": field, "batch_size": batch_size})
        stage: Map[T_co] = Map(self._stage, fn, filters=True, **checked)
        return self._then(stage, f"filter({function_name(fn)})", name)

    @overload
    def flat_map(
        self,
        fn: Callable[[T_co], Awaitable[Iterable[U] | AsyncIterable[U]]],
        **options: Unpack[MapOptions],
    ) -> Pipeline[U]: ...
    @overload
    def flat_map(
        self, fn: Callable[[T_co], Iterable[U] | AsyncIterable[U]], **options: Unpack[MapOptions]
    ) -> Pipeline[U]: ...
    @overload
    def flat_map(
        self, fn: Callable[[Any], Any], *, field: Field, **options: Unpack[MapOptions]
    ) -> Pipeline[Any]: ...
    def flat_map(self, fn: Callable[[Any], Any], **options: Any) -> Pipeline[Any]:
        """The items of what `fn` gives for each item: an iterable, async iterable or pipeline.

        With `field`, each of them takes that field's place in a copy of the item.
        """
        if options.get("batch_size") is not None:
            raise ValueError("flat_map() takes no batch_size. Put batch() before it.")
        name, checked = _named(fn, options, may_yield=True)
        children, field = children_of(fn, checked), checked.pop("field")
        stage: Map[Any] = Map(self._stage, children, **checked)
        made = self._then(stage, f"flat_map({function_name(fn)})", name)
        flatten = Flatten(made._stage, field, checked["on_error"])
        return made._then(flatten, f"items of {made._stage.name}")

    @overload
    def map_each(
        self: Methods[Iterable[Any]],
        fn: Callable[[Any], Any],
        *,
        field: Field,
        **options: Unpack[MapOptions],
    ) -> Pipeline[list[Any]]: ...
    @overload
    def map_each(
        self: Methods[Iterable[Any]],
        fn: Callable[[Any], Awaitable[U]],
        **options: Unpack[MapOptions],
    ) -> Pipeline[list[U]]: ...
    @overload
    def map_each(
        self: Methods[Iterable[Any]], fn: Callable[[Any], U], **options: Unpack[MapOptions]
    ) -> Pipeline[list[U]]: ...
    def map_each(self, fn: Callable[[Any], Any], **options: Any) -> Pipeline[Any]:
        """`fn` of each sample within each batch. `map`'s options count whole batches."""
        if options.get("batch_size") is not None:
            raise ValueError("map_each() takes no batch_size. For a whole batch, use map().")
        name, checked = _named(fn, options)
        each = within_batch(fn, checked.pop("field"))
        stage: Map[Any] = Map(self._stage, each, label="map_each", **checked)
        return self._then(stage, f"map_each({function_name(fn)})", name)

    def pipe(
        self, fn: Callable[[AsyncIterator[T_co]], AsyncIterable[U]], *, name: str | None = None
    ) -> Pipeline[U]:
        """A stage of your own: `async def fn(items)`, which yields. A resume runs it again."""
        arguments.function("fn", fn, may_yield=True)
        return self._then(Pipe(self._stage, fn), f"pipe({function_name(fn)})", name)

    def select(self, *fields: Field) -> Pipeline[Any]:
        """Each item with only these fields: a tuple for positions, and otherwise a dict."""
        if not fields or not all(isinstance(field, (str, int)) for field in fields):
            raise TypeError(f'select() takes fields, as in select("jpg", "cls"), not {fields!r}.')
        return self._then(Map(self._stage, select(fields), label=f"select{fields}"), "select")

    def expect(self, spec: Any, *, on_error: OnError = "raise") -> Pipeline[T_co]:
        """The same items, checked against a type, dtype, shape or test, or a dict of those.

        For example `{"image": (np.uint8, (None, None, 3)), "label": int}`.
        """
        arguments.error_policy(on_error)
        stage: Stage[T_co] = Map(self._stage, Expect(spec), on_error=on_error, label="expect")
        return self._then(stage, "expect")

    def join(
        self,
        table: Mapping[Any, Any] | Pipeline[Any],
        *,
        key: Field | Callable[[Any], Any],
        merge: Callable[[Any, Any], Any] | None = None,
        into: Field | None = None,
        missing: Literal["raise", "skip", "none"] = "raise",
    ) -> Pipeline[Any]:
        """Each item with `table[key(item)]`: by `merge(item, value)`, in its field `into`, or else
        as one dict if both are dicts and as a pair if not. A table may be a pipeline of pairs."""
        if not isinstance(table, (Mapping, Methods)):
            raise TypeError(
                f"table must be a dict, or a pipeline of (key, value), not {type(table).__name__}."
            )
        arguments.one_of("missing", missing, ("raise", "skip", "none"))
        arguments.field("into", into)
        if merge is not None:
            arguments.function("merge", merge)
            if into is not None:
                raise ValueError("Give merge or into, not both.")
        stage = Join(self._stage, JoinTable(table), arguments.key("key", key), merge, into, missing)
        return self._then(stage, "join")


def _named(
    fn: Callable[[Any], Any], options: dict[str, Any], may_yield: bool = False
) -> tuple[str | None, dict[str, Any]]:
    name = options.pop("name", None)
    return name, check_map(fn, may_yield, **options)
