"""What a cache's key covers of code and data, and what it leaves out."""

import argparse
import os
import sqlite3
import subprocess
import textwrap

import numpy as np
import pytest
import torch
from helpers import plain, script

import asyncpipe as ap

NUMBERS = ap.source(range(4))
PRELUDE = "import collections, dataclasses, enum, functools, os, re, threading, types"


def entries(folder):
    return sorted(path.name for path in folder.glob("*.items"))


def defined(source, **names):
    """The `f` of a script with this text."""
    scope = {"__name__": "__main__", "ap": ap, "np": np, "torch": torch, **names}
    exec(f"{PRELUDE}\n{textwrap.dedent(source)}", scope)
    return scope["f"]


# Each is run with 1 and with 2 in the place of `$`.
EDITS = {
    "body": "f = lambda n: n + $",
    "default": "def f(n, k=$): return n + k",
    "keyword default": "def f(n, *, k=$): return n + k",
    "closure": "f = (lambda k: lambda n: n + k)($)",
    "global": "K = $\nf = lambda n: [n + K for _ in 'a']",
    "helper's helper": "def h(n): return n + $\ndef g(n): return h(n)\nf = lambda n: g(n)",
    "recursion": "def f(n): return g(n) if n else $\ndef g(n): return f(n - 1)",
    "keyword's name": "f = lambda n: dict(a$=n)",
    "partial": "f = functools.partial(lambda k, n: n + k, $)",
    "lru_cache": "@functools.lru_cache\ndef g(n): return n + $\nf = lambda n: g(n)",
    "singledispatch": "f = functools.singledispatch(str)\nf.register(int, lambda n: n + $)",
    "a library's decorator": "@torch.no_grad()\ndef f(n): return n + $",
    "a library's function": "f = [0, np.sin, np.cos][$]",
    "vectorize": "g = np.vectorize(lambda n: n + $)\nf = lambda n: int(g(n))",
    "function's attribute": "def f(n): return n + f.k\nf.k = $",
    "attribute": "class F:\n def __call__(self, n): return n + self.k\nf = F(); f.k = $",
    "slot": "class F:\n __slots__ = 'k'\n def g(self, n): return n + self.k\n"
    "x = F(); x.k = $; f = x.g",
    "base class": "class A:\n def g(self): return $\n"
    "class B(A):\n def __call__(self, n): return super().g()\nf = B()",
    "class attribute": "class F:\n k = $\n @classmethod\n def g(cls, n): return cls.k\nf = F.g",
    "property": "class F:\n k = property(lambda self: $)\n"
    " def g(self, n): return self.k\nf = F().g",
    "dataclass": "@dataclasses.dataclass\nclass C:\n k: int = $\nf = lambda n: C().k",
    "enum": "class E(enum.Enum):\n a = $\n b = 0\nS = {E.a, E.b}\n"
    "f = lambda n: max(e.value for e in S)",
    "config's key": "C = {'a': {'k': $}}\nf = lambda n: C['a']['k']",
    "config's attribute": "C = types.SimpleNamespace(k=$)\nf = lambda n: getattr(C, 'k')",
    "a method of a dict": "f = {0: $}.get",
    "long list": "T = [{'k': 0}] * 999 + [{'k': $}]\nf = lambda n: T[n - 4]['k']",
    "long list of objects": "@dataclasses.dataclass\nclass R:\n k: int\n"
    "T = [R(n * $) for n in range(512)]\nf = lambda n: T[n].k",
    "their class": "class R:\n k = $\nT = [R() for _ in range(512)]\nf = lambda n: T[n].k",
    "type of a number": "K = [0, 1, 1.0][$]\nf = lambda n: repr(K)",
    "set": "S = {'a', $, (0,)}\nf = lambda n: n in S",
    "defaultdict": "D = collections.defaultdict(lambda: $)\nf = lambda n: D[n]",
    "pattern": "P = re.compile('$')\nf = lambda n: P.sub('', str(n))",
    "array": "A = np.zeros(9999); A[5000] = $\nf = lambda n: A.sum()",
    "array's dtype": "A = [np.zeros(2, [0, 'i4', 'f4'][$])]\nf = lambda n: A[0]",
    "tensor": "T = torch.full((2, 3), $, dtype=torch.bfloat16).T\nf = lambda n: float(T.sum())",
    "sparse tensor": "T = (torch.eye(2) * $).to_sparse()\nf = lambda n: float(T.sum())",
    "weights": "M = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))\n"
    "M[0].weight.data.fill_($)\nf = lambda n: M(torch.ones(1)).item()",
    "per_worker": "g = ap.per_worker(lambda: $)\nf = lambda n: g()",
    "variable": "os.environ['K'] = '$'\nf = lambda n: os.getenv('K')",
    "variable by a setting": "os.environ['K'] = '$'\nC = {'name': 'K'}\n"
    "f = lambda n: os.environ[C['name']]",
    "deep nest": "L = $\nfor _ in range(3000): L = [L]\n"
    "def f(n):\n x = L\n while type(x) is list: x = x[0]\n return x",
}


@pytest.mark.parametrize("source", EDITS.values(), ids=EDITS)
def test_an_edit_is_noticed_and_the_same_text_is_not(tmp_path, monkeypatch, source):
    monkeypatch.setenv("K", "")
    outputs = []
    for number in "1212":
        text = source.replace("$", number)
        outputs.append(plain(list(NUMBERS.map(defined(text)).cache(tmp_path))))
        assert outputs[-1] == plain(list(NUMBERS.map(defined(text))))
    assert outputs[0] != outputs[1]
    assert len(entries(tmp_path)) == 2


@pytest.mark.parametrize(
    "source",
    [
        "# $\n" + "\n" * 9 + "def f(n):\n 'Says $.'\n return n  # $",
        "UNUSED = $\nf = lambda n: n",
        "C = types.SimpleNamespace(k=1, run=$)\nf = lambda n: C.k",
        "C = {'k': 1, 'run': $}\nf = lambda n: C['k']",
        "class D:\n def g(self, n): return self.k\nd = D(); d.k = 1; d.run = $; f = d.g",
        "CALLS = [0] * $\nf = lambda n: CALLS.append(n)",
        "CALLS = $\ndef f(n):\n global CALLS\n CALLS += 1",
        "CALLS = {'n': $}\nL = threading.Lock()\ndef f(n):\n with L: CALLS['n'] += 1",
    ],
)
def test_what_shapes_no_item_is_no_part_of_the_key(tmp_path, source):
    for number in "12":
        list(NUMBERS.map(defined("\n" * int(number) + source.replace("$", number))).cache(tmp_path))
    assert len(entries(tmp_path)) == 1


def test_tuning_is_no_part_of_the_key(tmp_path):
    def build(**options):
        pipe = NUMBERS.map(abs, **options).flat_map(range, **options).map(float, **options)
        return pipe.map(round, **options).batch(2).collate(to="numpy").cache(tmp_path)

    expected = plain(list(build(executor="process", concurrency=1)))
    for pipe in (build(), build(executor="thread", retries=2, name="other")):
        assert plain(list(pipe)) == plain(list(pipe.loader(debug=True))) == expected
    assert len(entries(tmp_path)) == 1


def test_the_options_of_every_kind_of_stage_count(tmp_path):
    rows = ap.source([{"input_ids": [1, 2], "labels": [3, 4], "k": 0}])
    texts = ap.source([{"txt": "é".encode()}])
    pipes = [
        *(NUMBERS.join(dict.fromkeys(range(4), k), key=abs) for k in (1, 2)),
        *(NUMBERS.join(NUMBERS.map(lambda n, k=k: (n, k)), key=abs) for k in (3, 4)),
        *(NUMBERS.join({0: 0}, key=lambda n: 0, merge=f) for f in (max, min)),
        *(NUMBERS.route(lambda n, k=k: n // k % 2, 2)[0] for k in (1, 2)),
        *(NUMBERS.flat_map(lambda n, p=p: p) for p in map(NUMBERS.map, (str, float))),
        *(NUMBERS.sample(order) for order in ([0, 1], [1, 0])),
        *(NUMBERS.batch(2).map_each(f) for f in (str, float)),
        *(NUMBERS.batch(2).collate(f) for f in (sum, max)),
        *(rows.pack(2, fields=fields) for fields in (["input_ids"], None)),
        *(texts.decode({"txt": ap.decoders.text(e)}, executor="inline") for e in ("utf8", "l1")),
        *(ap.concat(NUMBERS, NUMBERS.map(f)) for f in (str, float)),
        *(ap.source(np.arange(4).reshape(shape)) for shape in ((2, 2), (4, 1))),
    ]
    for _ in range(2):
        assert [plain(list(p.cache(tmp_path))) for p in pipes] == [plain(list(p)) for p in pipes]
        assert len(entries(tmp_path)) == len(pipes)


def test_tables_count_by_their_rows(tmp_path):
    import pandas as pd
    import pyarrow as pa

    for make in (pd.DataFrame, pa.table):
        for text in "aba":
            assert list(ap.source(make({"t": [text]})).cache(tmp_path)) == [{"t": text}]
    assert len(entries(tmp_path)) == 4


def test_ranks_that_a_function_tells_apart_share_no_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    pipe = ap.source(lambda: [torch.distributed.get_rank()]).cache(tmp_path)
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        assert list(pipe.loader(rank=0, world_size=1)) == [rank]


def test_a_tokenizers_vocabulary_counts(tmp_path):
    from tokenizers import Tokenizer, models

    for number in (1, 2, 1):
        tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": number, "b": 3 - number}, "?"))
        pipe = ap.source(["a"]).map(lambda text, t=tokenizer: t.encode(text).ids)
        assert list(pipe.cache(tmp_path)) == [[number]]
    assert len(entries(tmp_path)) == 2


def test_a_script_hits_in_a_new_process_until_one_of_its_modules_is_edited(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").write_text("from . import text\n")
    (tmp_path / "tools/text.py").write_text(
        "def clean(word):\n    from .late import tail\n    return word + tail()\n"
    )
    source = """
        import enum, logging, random, re, tools
        logging.disable()
        Kind = enum.Enum("Kind", "a b c d")
        STOP, KINDS, model = {"the", "a", "of", 1, None}, set(Kind), None
        def work(word):
            global model
            model = model or {word: object() for word in "ab"}
            with open("calls.log", "a") as log:
                log.write("x")
            kept = word not in STOP and word not in {"x", "y", "z"} and len(KINDS) and random.random
            return tools.text.clean(word) if kept else ""
        parts = [ap.source(words).map(work).cache("cache") for words in (["a", "b"], ["c"])]
        print(*(word for part in parts * 2 for word in part))
    """

    def run(seed, tail):
        (tmp_path / "tools/late.py").write_text(f"# {seed}\ndef tail():\n    return {tail!r}\n")
        env = os.environ | {"PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": "1"}
        output = subprocess.check_output(script(tmp_path, source), cwd=tmp_path, env=env, text=True)
        return output.split(), len((tmp_path / "calls.log").read_text())

    assert run("1", "!") == run("2", "!") == (["b!", "c!"] * 2, 3)
    assert run("3", "?") == (["b?", "c?"] * 2, 6)


def test_an_installed_library_counts_by_its_version(tmp_path):
    site = tmp_path / "site-packages"
    (site / "shiny-1.dist-info").mkdir(parents=True)
    (site / "shiny-1.dist-info/RECORD").write_text("gloss.py,,\n")
    source = f"""
        import logging, sys
        logging.disable()
        sys.path.append("{site}")
        def work(n):
            import gloss
            return gloss.K
        print(*ap.source([0]).map(work).cache("{tmp_path}/cache"))
    """
    for version in ("1", "22"):
        (site / "gloss.py").write_text(f"K = {version}")
        (site / "shiny-1.dist-info/METADATA").write_text(f"Name: shiny\nVersion: {version}\n")
        assert subprocess.check_output(script(tmp_path, source), text=True).strip() == version


@pytest.mark.parametrize(
    "source",
    [
        "def f(n, memo={}): return memo.setdefault(n, n * C.k)",
        "N = 0\ndef f(n):\n global N\n N = N + 1\n return n * C.k",
        "M = None\ndef f(n):\n global M\n M = M or __import__('sqlite3').connect\n return n * C.k",
        "G = None\ndef f(n):\n global G\n G = G or (x for x in '')\n return n * C.k",
        "R = np.random.default_rng(0)\ndef f(n): return R.random() and n * C.k",
        "class F:\n def __init__(self): self.calls = 0\n @functools.cached_property\n"
        " def model(self): return [1]\n def __call__(self, n):\n  self.calls += self.model[0]\n"
        "  return n * C.k\nf = F()",
        "M = torch.nn.BatchNorm1d(1)\ndef f(n):\n M(torch.ones(2, 1)); M.eval()\n return n * C.k",
    ],
)
def test_what_a_function_does_to_itself_is_no_change_and_what_the_user_does_is(tmp_path, source):
    config = argparse.Namespace(k=1)
    pipe = NUMBERS.map(defined(source, C=config)).cache(tmp_path)
    with pipe.loader() as loader:
        assert list(loader) == list(loader) == list(pipe) == [0, 1, 2, 3]
        assert len(entries(tmp_path)) == 1
        config.k = 2
        assert list(loader) == list(loader) == ([0, 1, 2, 3] if "memo" in source else [0, 2, 4, 6])
        assert len(entries(tmp_path)) == 2


def test_what_one_pipeline_builds_counts_for_another_that_reads_it(tmp_path):
    def run(words):
        ids = {}
        number = lambda word: ids.setdefault(word, len(ids))  # noqa: E731
        train, val = (ap.source(each).map(number).cache(tmp_path) for each in (words, ["b", "c"]))
        return [list(pipe) for pipe in (train, val, train, val)]

    assert run(["a", "b"]) == [[0, 1], [1, 2]] * 2
    assert len(entries(tmp_path)) == 2
    assert run(["b", "a"]) == [[0, 1], [0, 2]] * 2


@pytest.mark.slow
def test_other_calls_of_a_transformers_tokenizer_are_no_change(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
    pipe = ap.source(["a", "b"]).map(lambda text: tokenizer(text)["input_ids"]).cache(tmp_path)
    assert list(pipe) == [[1], [0]]
    tokenizer("a", padding="max_length", truncation=True, max_length=9)
    assert (list(pipe), len(entries(tmp_path))) == ([[1], [0]], 1)
    tokenizer.add_tokens("b")
    assert list(pipe) == [[1], [2]]


def test_a_source_that_a_map_fills_in_hits_until_it_is_changed(tmp_path):
    rows = [{"n": n} for n in range(300)]
    pipe = ap.source(rows).map(lambda row: row.setdefault("twice", 2 * row["n"])).cache(tmp_path)
    assert list(pipe) == list(pipe) == list(range(0, 600, 2))
    assert len(entries(tmp_path)) == 1
    rows[0] = {"n": -1}
    assert next(iter(pipe)) == -2


class Scaled:
    def __init__(self):
        self.scale = 1

    def __call__(self, n):
        return n * self.scale


@pytest.mark.parametrize("changed", ["weight", "scale", "config"])
def test_a_pass_during_which_a_setting_changes_is_not_kept(tmp_path, changed):
    model, scaled, config = torch.nn.Linear(1, 1), Scaled(), {"k": 1}
    changes = {
        "weight": lambda: model.weight.data.add_(1),
        "scale": lambda: setattr(scaled, "scale", 2),
        "config": lambda: config.update(k=2),
    }
    pipe = ap.source(range(999)).map(scaled).map(lambda n: model and n * config["k"])
    items = iter(pipe.cache(tmp_path))
    next(items)
    changes[changed]()
    with pytest.warns(RuntimeWarning, match="does not keep this pass, since stage '.* was changed"):
        list(items)
    assert os.listdir(tmp_path) == []


def test_what_cannot_be_fingerprinted_is_named_and_needs_a_version(tmp_path):
    class Lookup:
        def __init__(self, k, db):
            self.db, self.k = db, k

        def __call__(self, n):
            return self.db.execute("select ?", [n * self.k]).fetchone()[0]

    db = sqlite3.connect(":memory:", check_same_thread=False)
    with pytest.raises(ap.Error, match=r"stage '.*Lookup.*' > \.db, a Connection .* version="):
        list(NUMBERS.map(Lookup(1, db)).cache(tmp_path))
    with pytest.raises(ap.Error, match=r"stage 'source', a generator .* version="):
        list(ap.source(n for n in "ab").cache(tmp_path))
    for k in (1, 2, 1):  # The rest still counts.
        assert list(NUMBERS.map(Lookup(k, db)).cache(tmp_path, version=1)) == [0, k, 2 * k, 3 * k]
    assert len(entries(tmp_path)) == 2
    below = NUMBERS.map(Lookup(1, db)).cache(tmp_path, version=1).map(str).cache(tmp_path)
    assert list(below) == ["0", "1", "2", "3"]
    db.close()


def test_an_archive_members_name_counts(tmp_path):
    for name in "ab":
        members = ap.source([ap.Member(name, b"", "x.tar")])
        assert [member.name for member in members.cache(tmp_path)] == [name]


def test_superseded_entries_are_logged_with_their_size(tmp_path, caplog):
    list(NUMBERS.map(str).cache(tmp_path))
    (old,) = tmp_path.iterdir()
    assert caplog.text == ""
    list(NUMBERS.map(float).cache(tmp_path))
    assert f"superseded 1 entry of {old.stat().st_size} bytes" in caplog.text
    assert old.name in caplog.text
    assert old.exists()
