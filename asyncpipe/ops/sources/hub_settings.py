"""Refuses a reader that would give other rows than a Hub config's settings, such as `sep`, mean.

The settings are those of the `datasets` library. Any that only choose types or columns are passed
over, and so is any for which the reader was given an option of its own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from asyncpipe.engine.stage import Stage
from asyncpipe.errors import UsageError

# Settings that no option stands for, with the values at which they change nothing.
_WITHOUT_OPTION: dict[str, dict[str, tuple[str, ...]]] = {
    "read_csv": {
        **dict.fromkeys(["comment", "escapechar", "nrows"], ()),
        "dialect": ("excel", "excel-tab", "unix"),
        "doublequote": ("true", "yes"),
        "lineterminator": ("\n", "\r"),
        "quotechar": ('"',),
        "skipfooter": ("0",),
    },
    "read_json": {"field": ()},
    "read_jsonl": {"field": ()},
    "read_lines": {"sample_by": ("line",)},
    "read_parquet": {"filters": ()},
}
_DETECTED = (",", ";", "\t", "\\t", "|")  # pandas takes the two signs \t for a tab too.
_UTF_8 = ("utf8", "utf8sig", "ascii")


def readers_by_source(plan: Stage[Any]) -> dict[str, Stage[Any]]:
    """By a source's name, the first reader below it that settings may concern."""
    readers: dict[str, Stage[Any]] = {}
    left: list[tuple[Stage[Any], Stage[Any] | None]] = [(plan, None)]
    while left:
        stage, reader = left.pop()
        reader = stage if _call_of(stage) in _WITHOUT_OPTION else reader
        if reader is not None and not stage.inputs:
            readers[stage.name] = reader
        left += ((each, reader) for each in stage.inputs)
    return readers


def require_fit(reader: Stage[Any], settings: Mapping[str, Any], root: str) -> None:
    call, options = _call_of(reader), vars(reader)
    if call == "read_csv":
        options = options | vars(options["options"])
    unmet = [
        name
        for name, harmless in _WITHOUT_OPTION[call].items()
        if settings.get(name) not in (None, []) and str(settings[name]).lower() not in harmless
    ]
    lacking = []
    for name, option, value in _options_for(settings):
        if options.get(option, "another reader's") is None:
            unmet += [name] * (value is None)
            lacking += [f"{option}={value!r}"] * (value is not None)
    if unmet:
        advice = "Allow for that in a later stage or another reader"
        if unmet == ["field"]:
            advice = f"Use read_json().flat_map(lambda value: value[{settings['field']!r}])"
        raise UsageError(
            f"The card of {root} sets {unmet[0]}: {settings[unmet[0]]!r}, which {call}() can't "
            f"apply, so it would give other rows. {advice}, and pass verify=False to ap.hub()."
        )
    if lacking:
        raise UsageError(
            f"The card of {root} says how its files are written. To get the rows that it means, "
            f"use {call}({', '.join(lacking)})."
        )


def _options_for(settings: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """A setting, the option that stands for it, and its value: None if no value would do."""
    name = "delimiter" if settings.get("delimiter") else "sep"
    if (sign := settings.get(name)) and sign not in _DETECTED:
        yield name, "delimiter", sign if isinstance(sign, str) and len(sign) == 1 else None

    names, header = settings.get("column_names") or settings.get("names"), settings.get("header", 0)
    if names or header is None:
        yield "header", "names", names or ["first", "second", "and so on"]
    has_header = "header" in settings and header not in (None, "infer")
    counts = {"skiprows": settings.get("skiprows") or "0", "header": header if has_header else "0"}
    if odd := [name for name, count in counts.items() if not str(count).isdecimal()]:
        yield odd[0], "skip_lines", None
    elif lines := sum(map(int, counts.values())) + bool(names and has_header):
        yield "skiprows", "skip_lines", lines

    if settings.get("quoting") == "3":  # `csv.QUOTE_NONE`
        yield "quoting", "quoted", False
    encoding = settings.get("encoding")
    if encoding and "".join(filter(str.isalnum, str(encoding).lower())) not in _UTF_8:
        yield "encoding", "encoding", encoding


def _call_of(stage: Stage[Any]) -> str:
    """By its signature, since the readers' modules import those of the sources."""
    return (stage.signature or "").partition("(")[0]
