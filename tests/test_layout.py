"""The rules of docs/architecture.md that import-linter can't check."""

import ast
import inspect
import re
import tomllib
from collections import Counter
from unittest import mock

from helpers import ROOT

import asyncpipe as ap

SOURCE = [*(ROOT / "asyncpipe").rglob("*.py"), *(ROOT / "adapters").rglob("*.py")]
FOLDERS = {path.parent.resolve().relative_to(ROOT.resolve()) for path in SOURCE}


def test_the_top_has_at_most_nine_modules():
    assert 0 < len(list((ROOT / "asyncpipe").glob("*.py"))) <= 9


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in {path.resolve() for path in SOURCE})
    nodes = (node for tree in trees for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_pipelines_methods_are_where_help_says():
    methods = [fn for _, fn in inspect.getmembers(ap.Pipeline, inspect.isfunction)]
    assert {fn.__module__ for fn in methods} == {ap.Pipeline.__module__}


def test_a_pipelines_methods_can_be_wrapped():
    def spy(name):
        original = getattr(ap.Pipeline, name)
        return mock.patch.object(ap.Pipeline, name, autospec=True, side_effect=original)

    with spy("map"), spy("loader"), spy("to_torch"):
        pipe = ap.source([{"n": 1}, {"n": 2}]).map(str, field="n")
        assert list(pipe.loader(rank=1, world_size=2)) == [{"n": "2"}]
        assert list(pipe.to_torch(transform=len, seed=1)) == [1, 1]


def test_a_wheel_has_every_folder():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(("asyncpipe", *(p for p in f.parts if p != "asyncpipe"))) for f in FOLDERS}
    assert set(listed) == found


def test_each_folder_of_tests_mirrors_one_of_the_source():
    mirrored = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert [folder for folder in mirrored if not (ROOT / "asyncpipe" / folder).is_dir()] == []


def test_the_map_has_every_folder():
    page = (ROOT / "docs" / "architecture.md").read_text()
    public = (folder.name for folder in FOLDERS if not folder.name.startswith("_"))
    assert [name for name in public if f"{name}/" not in page] == []


def test_the_docs_name_only_files_that_exist():
    pages = (page.read_text() for page in ROOT.glob("docs/*.md"))
    named = {path for page in pages for path in re.findall(r"`(\w+/[\w/]+\.py)`", page)}
    bases = ROOT, ROOT / "asyncpipe"
    assert named
    assert [path for path in named if not any((base / path).exists() for base in bases)] == []
