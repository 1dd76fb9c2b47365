"""Each example as a user would run it, on small data."""

import ast
import gzip
import io
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import ROOT, run_ranks, tar_bytes
from PIL import Image

import asyncpipe as ap


def command(name, *args):
    return [sys.executable, ROOT / "examples" / f"{name}.py", *map(str, args)]


def example(name, *args, **options):
    done = subprocess.run(command(name, *args), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_video_classifier(tmp_path):
    *_, accuracy = example("video_classifier", timeout=110)[-1].split()
    assert float(accuracy) >= 0.9


def test_birds(tmp_path):
    Image.new("RGB", (50, 40)).save(jpeg := io.BytesIO(), "JPEG")
    paths = {n: f"00{n % 3 + 1}.Bird/{n}.jpg" for n in range(1, 10)}
    tables = {
        "images.txt": paths,
        "image_class_labels.txt": {n: n % 3 + 1 for n in paths},
        "train_test_split.txt": {n: int(n <= 5) for n in paths},
    }
    members = [(f"CUB/images/{path}", jpeg.getvalue()) for path in paths.values()]
    for name, table in tables.items():
        members.append((f"CUB/{name}", "".join(f"{k} {v}\n" for k, v in table.items()).encode()))
    (tmp_path / "cub.tgz").write_bytes(gzip.compress(tar_bytes(members)))
    assert example("birds", tmp_path / "cub.tgz") == ["(5, 224, 224, 3) [0, 1, 1, 2, 2]"]


@pytest.mark.skipif(
    not os.environ.get("ASYNCPIPE_REQUIRE_SERVERS"), reason="it downloads GPT-2's tokenizer"
)
@pytest.mark.slow
def test_pretraining(tmp_path):
    web = [{"text": f"web page {n}. " * 9} for n in range(50)]
    ap.run(ap.source(web).write_jsonl(tmp_path / "%d.jsonl.zst", max_count=20))
    pq.write_table(pa.table({"text": ["a long book. " * 99] * 5}), tmp_path / "0.parquet")
    lines = example("pretraining", tmp_path / "*.zst", tmp_path / "*.parquet")
    assert len(lines) == 4
    assert all(line.startswith("(8, 1024)") and ("web" in line or "book" in line) for line in lines)


# Runs the example as it is, and notes the windows that each rank's loop is given.
WATCHED_TRAINING = """
    import json, os, runpy, sys
    loader, seen = type(ap.source([0]).to_torch(shard=False)), []
    def watched(dataset, loop=loader.__iter__):
        for windows in loop(dataset):
            seen.extend([] if dataset.is_padding else windows.tolist())
            yield windows
    loader.__iter__ = watched
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
    with open(os.environ["RANK"] + ".json", "w") as file:
        json.dump(seen, file)
"""


@pytest.mark.slow
def test_token_corpus(tmp_path):
    random, expected = np.random.default_rng(0), []
    for name, count in {"web": 150, "books": 60}.items():
        texts = [random.bytes(size).hex() for size in random.integers(1, 60, count)]
        ap.run(ap.source([{"text": t} for t in texts]).write_jsonl(tmp_path / f"{name}.jsonl"))
        tokens = [token for text in texts for token in (*text.encode(), 256)]
        expected += [tokens[at : at + 65] for at in range(0, len(tokens) - 64, 64)]
    example("token_corpus", "tokenize", "web.jsonl", "books.jsonl", "out", cwd=tmp_path)
    train = ROOT / "examples" / "token_corpus.py", "train", "out"
    before = run_ranks(tmp_path, WATCHED_TRAINING, 2, *train, "--steps", 4)
    after = run_ranks(tmp_path, WATCHED_TRAINING, 3, *train)
    assert list(map(len, before)) == [32, 32]
    assert all(after)
    assert sorted(window for rank in before + after for window in rank) == sorted(expected)


# As above, but each rank logs every step's documents at once, and kills itself if it is told to.
KILLED_TRAINING = """
    import json, os, runpy, signal, sys
    loader, last = type(ap.source([0]).to_torch(shard=False)), int(sys.argv.pop(1))
    log = open(f"{os.environ['WORLD_SIZE']}-{os.environ['RANK']}.log", "w", buffering=1)
    def watched(dataset, loop=loader.__iter__):
        for step, batch in enumerate(loop(dataset)):
            if step == last:
                os.kill(os.getpid(), signal.SIGKILL)
            places = [[f"{o.url} {o.record}" for o in row] for row in dataset.origins.rows]
            print(json.dumps([] if dataset.is_padding else places), file=log)
            yield batch
    loader.__iter__ = watched
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
    with open(os.environ["RANK"] + ".json", "w") as file:
        file.write("null")
"""


@pytest.mark.slow
def test_annealing(tmp_path):
    random, counts = np.random.default_rng(0), {"web": 1500, "code": 900, "books": 300}
    for name, count in counts.items():
        texts = [{"text": random.bytes(size).hex()} for size in random.integers(1, 60, count)]
        ap.run(ap.source(texts).write_jsonl(tmp_path / name / "%d.jsonl", max_count=100))
    train = ROOT / "examples" / "annealing.py", "out.pt", "--save-every", 50, "--anneal-at", 60_000
    train += "--corpus", "web", 9, 1, "--corpus", "code", 1, 9

    def steps(ranks):
        logs = [(tmp_path / f"{ranks}-{n}.log").read_text().splitlines() for n in range(ranks)]
        return [
            [row for line in step for row in json.loads(line)] for step in zip(*logs, strict=False)
        ]

    def documents(steps):
        return [place for step in steps for row in step for place in row]

    def share_of_code(steps):
        return np.mean(["/code/" in place for place in documents(steps)])

    with pytest.raises(AssertionError, match="SIGKILL"):
        run_ranks(tmp_path, KILLED_TRAINING, 2, 58, *train, "--batch", 4)
    run_ranks(tmp_path, KILLED_TRAINING, 3, -1, *train, "--corpus", "books", 3, 3, "--batch", 6)
    before, after = steps(2)[:50], steps(3)  # The steps after the checkpoint were lost.
    assert share_of_code(before[:10]) < 0.2 < 0.5 < share_of_code(before[-5:])
    assert (len(before[0]), len(after[0])) == (2 * 4, 3 * 6)
    given = documents(before + after)
    assert len(given) == len(set(given)) == sum(counts.values())


@pytest.mark.slow
def test_speech(server, tmp_path):
    seconds = [1, 20, 2, 19, 1, 21, 22]
    rows = ["audio,seconds,text"]
    for n, length in enumerate(seconds):
        soundfile.write(flac := io.BytesIO(), np.zeros((8000 * length, 2)), 8000, format="FLAC")
        rows.append(f"{server.put(f'{n}.flac', flac.getvalue())},{length},hello")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    lines = example("speech", tmp_path / "manifest.csv")
    batches = sorted(ast.literal_eval(line.replace(") [", "), [")) for line in lines)
    assert batches == [
        ((2, 320_000), [304_000, 320_000]),
        ((2, 352_000), [336_000, 352_000]),
        ((3, 32_000), [16_000, 16_000, 32_000]),
    ]


@pytest.mark.slow
def test_segmentation(tmp_path):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for n in range(10):
        pixels = np.full((48, 64, 3), 50, np.uint8)
        pixels[24:] = 150
        Image.fromarray(pixels).save(tmp_path / f"images/{n}.jpg")
        Image.new("P", (64, 48), n).save(tmp_path / f"masks/{n}.png")
    assert example("segmentation", tmp_path) == [
        "mean [100. 100. 100.], deviation [50. 50. 50.]",
        "train (8, 32, 32, 3) (8, 32, 32)",
        *["val (48, 64, 3)"] * 2,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["end of input", "SIGTERM"])
def test_service(server, ending):
    for n in range(40):
        server.put(f"users/{n}", json.dumps({"id": n}).encode())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("service", f"{server.url}/users"), **pipes) as service:
        print(*range(40), "nobody", sep="\n", file=service.stdin, flush=True)
        lines = [service.stdout.readline()]
        service.terminate() if ending == "SIGTERM" else service.stdin.close()
        lines += service.stdout.readlines()
    assert service.returncode == 0
    lines.remove("set aside nobody\n")
    assert [n for line in lines for n in json.loads(line[len("trained on") :])] == list(range(40))


@pytest.mark.slow
def test_samplers():
    own, wrapped = example("samplers")
    assert own == "own {'cat': 50, 'dog': 50}"
    assert 430 < ast.literal_eval(wrapped.partition(" ")[2])["dog"] < 570
