"""Reads the configs of a Hub dataset from the YAML of its card."""

import json
import posixpath
import re
from functools import cache
from typing import Any, NamedTuple

from asyncpipe.engine.extras import need

_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_MAX_DEPTH = 100
_TRUE = ("true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON", "1")


class CardError(ValueError):
    """What is wrong with a card. The caller adds its URL."""


class DatasetConfig(NamedTuple):
    folder: str = ""  # Its `data_dir`: empty, or with a last slash.
    splits: dict[str, list[str]] | None = None  # Globs in the folder. None for the naming rules.


def metadata_of(data: bytes, is_readme: bool) -> dict[str, Any]:
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))
    if is_readme:
        header = _HEADER.match(text)
        if header is None and re.match(r"\s*---[ \t]*\n(?:.*\n)*?configs:", text):
            raise CardError("its YAML has no closing ---")
        text = header[1] if header else ""
    yaml, depth = need("yaml", "ap.hub()"), 0
    try:
        for event in yaml.parse(text, _loader()):  # libyaml would overflow the stack.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise CardError(f"its YAML is nested over {_MAX_DEPTH} deep")
        metadata = yaml.load(text, _loader()) or {}
    except yaml.YAMLError as error:
        raise CardError(f"its YAML is not valid: {' '.join(str(error).split())}") from None
    if not isinstance(metadata, dict):
        raise CardError("its YAML is not a mapping")
    return metadata


@cache
def _loader() -> Any:
    """A safe loader that keeps names as text. YAML would make a config `no` false, and `01` one."""
    yaml = need("yaml", "ap.hub()")
    loader: Any = type("TextLoader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    for kind in ("bool", "int", "float", "timestamp"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", loader.construct_scalar)
    return loader


def names_files(metadata: dict[str, Any]) -> bool:
    """Whether some config says where its files are. A script's card may list only their names."""
    entries = metadata.get("configs")
    return isinstance(entries, list) and any(
        isinstance(entry, dict) and (entry.get("data_files") or entry.get("data_dir"))
        for entry in entries
    )


def config_entries(metadata: dict[str, Any]) -> dict[str, dict[str, Any]]:
    entries = metadata.get("configs") or []
    if not isinstance(entries, list) or not all(map(_config_name, entries)):
        raise CardError("`configs` must be a list, each with a `config_name`")
    return {entry["config_name"]: entry for entry in entries}


def default_configs(metadata: dict[str, Any]) -> list[str]:
    """The configs that claim to be the default. It takes exactly one."""
    entries = config_entries(metadata)
    marked = [
        name
        for name, entry in entries.items()
        if len(entries) == 1 or name == "default" or entry.get("default") in _TRUE
    ]
    infos = metadata.get("dataset_info")
    described = list(map(_config_name, infos if isinstance(infos, list) else [infos]))
    return marked or [name for name in entries if described == [name]]


def config_of(entry: dict[str, Any]) -> DatasetConfig:
    folder, files = entry.get("data_dir") or "", entry.get("data_files")
    if not isinstance(folder, str):
        raise CardError("`data_dir` must be a path")
    inside = _path_in("", folder)
    folder = "" if inside == "." else f"{inside}/"
    if files is None:
        return DatasetConfig(folder)
    if not (isinstance(files, list) and any(isinstance(each, dict) for each in files)):
        files = [{"split": "train", "path": files}]
    splits: dict[str, list[str]] = {}
    for each in files:
        split, paths = (each.get("split"), each.get("path")) if isinstance(each, dict) else (0, 0)
        paths = paths if isinstance(paths, list) else [paths]
        if not all(isinstance(text, str) for text in (split, *paths)):
            raise CardError(
                "`data_files` must be a path, a list of paths, or a list of `split` and `path`"
            )
        if split in splits:
            raise CardError(f"`data_files` has the split {split!r} twice")
        splits[str(split)] = [_path_in(folder, p + "**" * p.endswith("/")) for p in paths]
    return DatasetConfig(folder, splits)


def _path_in(folder: str, path: str) -> str:
    joined = posixpath.normpath(folder + path.lstrip("/"))
    if "://" in path or joined.split("/")[0] == "..":
        raise CardError(f"{path!r} is outside the repository, so no commit holds it")
    if any("**" in part and part != "**" for part in joined.split("/")):
        raise CardError(f"in {path!r}, ** must stand alone between slashes")
    return joined


def _config_name(entry: Any) -> str | None:
    name = entry.get("config_name") if isinstance(entry, dict) else None
    return name if isinstance(name, str) else None
