"""Every Python block in the README and the docs, run on small data.

Stores are replaced by local folders and a loopback server, and "cuda" by "cpu" without a GPU.
"""

import ast
import asyncio
import hashlib
import inspect
import io
import json
import re
import sys
import textwrap
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard
from helpers import ROOT, run_script, tar_bytes
from PIL import Image

import asyncpipe as ap

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    (page.stem, code)
    for page in PAGES
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
]

NUMBERS = "pipe = ap.source(range(8)).shuffle().batch(4).collate()\n"
SHARDS = 'urls, augment, steps = "bucket/train-{0000..0001}.tar", (lambda x: x), 1\n'
OFFLINE = """
import os, torch, warnings
warnings.simplefilter("ignore")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ACCELERATE_USE_CPU="1")
os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
"""
LIGHTNING = f"""{OFFLINE}{NUMBERS}
import lightning
class Model(lightning.LightningModule):
    def training_step(self, batch): pass
    def configure_optimizers(self): return torch.optim.SGD([torch.ones(1, requires_grad=True)])
model = Model()
trainer = lightning.Trainer(max_epochs=2, logger=False, accelerator="cpu")
"""
HUGGINGFACE = f"""{OFFLINE}
import transformers
class Model(torch.nn.Linear):
    def forward(self, x): return {{"loss": self.weight.sum() * x.mean()}}
model, path = Model(1, 1), None
pipe = ap.source([{{"x": 1.0}}] * 4).batch(2).collate()
args = transformers.TrainingArguments("out", use_cpu=True, report_to="none", num_train_epochs=1)
"""
LLAMA = f"""{OFFLINE}
import transformers
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
    vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2,
    num_attention_heads=2, initializer_range=0.5,
))
texts = [torch.randint(1, 50, (n,)) for n in (9, 7, 8, 4)]
tokenized = [dict(input_ids=t, labels=t, attention_mask=[1] * len(t)) for t in texts]
separate = sum(model(t[None], labels=t[None], num_items_in_batch=1).loss for t in texts)
"""
SERVICE = """
import asyncio
queue, stop, dead_letter, seen = asyncio.Queue(), asyncio.Event(), print, []
async def enrich(n): return -n
async def train(loader):
    async for batch in loader:
        seen.extend(batch)
        stop.set()
queue.put_nowait(1)
"""
TOKENIZER = """
from tokenizers import Tokenizer, models
Tokenizer(models.WordLevel({"a": 7}, "a")).save("tokenizer.json")
pipe = ap.source(["a"])
"""
TFRECORD = """
import io, pathlib
from PIL import Image
from tfrecords import example, tfrecord_bytes
Image.new("RGB", (9, 8)).save(file := io.BytesIO(), "JPEG")
shared = {"image/encoded": [file.getvalue()], "image/class/label": [3]}
rows = [example(**shared, **{"image/object/bbox/xmin": [0.5] * n}) for n in (1, 2)]
pathlib.Path("data/train-00000-of-01024").write_bytes(tfrecord_bytes(rows))
"""
VIDEOS = """
import os, pathlib, recordings
os.makedirs("bucket/clips/wave")
data = recordings.video_bytes(recordings.steady(100), sound="aac")
pathlib.Path("bucket/clips/wave/a.mp4").write_bytes(data)
pathlib.Path("actions.csv").write_text("path,from,to\\nbucket/clips/wave/a.mp4,1,00:00:03\\n")
"""

# For each block, by words that it alone holds: what it takes for granted, and what must then be
# true. `_` is the value of its last expression.
SETTINGS = {
    "alpaca.json": (
        "import pathlib; pathlib.Path('data/alpaca.json').write_text('[1, 2]')",
        "list(tasks) == [1, 2]",
    ),
    "read_tfrecord(features=": (
        TFRECORD,
        "next(iter(batches))['image/object/bbox/xmin'].tolist() == [[0.5, -1], [0.5, 0.5]]",
    ),
    "saved/train/data": (
        f"{OFFLINE}import datasets\n"
        "datasets.Dataset.from_dict({'text': ['a', 'b']}).save_to_disk('saved/train')",
        "(len(list(rows)), len(next(iter(batches))['text'])) == (2, 2)",
    ),
    "ap.folder_classes(": (
        "import os, pathlib\nfor p in 'data/val/cat/1.jpg', 'data/clips/a/1.MP4':\n"
        "    os.makedirs(os.path.dirname(p)); pathlib.Path(p).touch()\nos.mkdir('data/train/ant')",
        "[s['label'] for s in val] == [1] and len(list(clips)) == 1",
    ),
    "def train_crops": ("import dali_graphs", "images.shape == (1, 3, 224, 224)"),
    "def mirror_both": (
        f"{OFFLINE}import pathlib; jpeg = png = pathlib.Path('data/train/cat/a.jpg').read_bytes()",
        "batch['mask'][0].shape == (8, 9, 3)",
    ),
    'extensions="mp4")\nclip': (VIDEOS, "frames.shape == (1, 16, 128, 171, 3)"),
    'ap.files("actions.csv")': (
        VIDEOS,
        "(next(iter(actions))['path'].times[0], len(next(iter(speech))['path'][0])) == (1, 32_000)",
    ),
    "def clip_and_sound": (VIDEOS, "[len(s['sound']) for s in pairs] == [32_000]"),
    "range(1000)": ("", "checkpoint['delivered'] == 16"),
    "async for batch in loader:\n        images": ("", "images.shape[1:] == (224, 224, 3)"),
    "photos = ": ("", "images.shape == (1, 224, 224, 3)"),
    "read_tar().index()\nparts": ("", "[len(batch) for batch in train] == [1]"),
    "read_jsonl().index().shuffle(block": ("", "list(texts) == [{'text': 'a'}]"),
    "class Skip": (
        "",
        "[list(skip(ap.source(range(6)), 1).loader(rank=n, world_size=2)) for n in (0, 1)]"
        " == [[1, 3, 5], [2, 4]]",
    ),
    "print(dataset.graph())": ("", "'in a host process, since none of' in dataset.graph()"),
    "def parse(line)": ("", "True"),
    "RayHost(num_cpus=16)": None,
    ".collate()\n)\nprint(pipe.graph())": (
        "",
        "pipe.graph().split()[1:4] == ['shuffle', 'shard', 'read_tar']"
        " and 'decode + collate' in pipe.graph() and len(list(pipe)) == 1",
    ),
    "c4/*.jsonl.zst": ("", "[len(list(each)) for each in every] == [1] * 4"),
    "bucket/sales": ("import torch", "(price.dtype, sold.tolist()) == (torch.float32, [1])"),
    '"price": "mask"': (
        'table = ap.files("bucket/sales")',
        "[(b['age'][0], b['price_is_null'][0]) for b in _] == [(-1, False)]",
    ),
    '"seg.png"': ('pipe = ap.files("bucket/train-0000.tar").read_tar()', "_.__iter__().__next__()"),
    "write_tar": ('pipe = ap.source([{"cls": 1}])', "len(shards) == 1"),
    "per_worker": (TOKENIZER, "list(_) == [[7]]"),
    "def flip": (
        "import numpy",
        "len({x[0, 0] for x in ap.source([numpy.eye(2)] * 30).map(flip)}) == 2",
    ),
    "was: from torch": ("dataset = range(100)", "len(list(loader)) == 2"),
    '.tofile("tokens.bin")': ("", "len(list(windows)) == 2"),
    "storage cp -Z": ("", "len(list(records)) == 1"),
    "zip://**": ("", "len(list(images)) == 1"),
    '"tif": ap': (
        'pipe = ap.files("bucket/train-0000.tar").read_tar()',
        "next(iter(_))['jpg'].shape[0] == 256",
    ),
    "# at any step": (
        "from asyncpipe import DataLoader\ndataset = range(100)",
        "(loader.epoch, len(batch)) == (2, 36)",
    ),
    "ap.source(dataset)": ("dataset = range(100)", "len(list(dataset)) == 2"),
    "wds.WebLoader": (
        f"{OFFLINE}{SHARDS}import webdataset as wds",
        "len(next(iter(loader))[1]) == 1",
    ),
    'augment(s["jpg"])': (SHARDS, "len(next(iter(loader))[1]) == 2"),
    "FileLister": None,  # torchdata has removed DataPipes.
    "rows = ap.files": ("tokenize = len", "list(loader) == [[1]]"),
    "dead_letter": (SERVICE, "seen == [-1]"),
    "map(enrich).batch": (SERVICE, "seen == [-1]"),
    "rollouts": (f"{SERVICE}rollouts = queue", "loader.undelivered == []"),
    "await store(item)": (f"{SERVICE}loader = ap.source(queue).loader()", "queue.qsize() == 1"),
    "pandas.DataFrame": ("import pandas", "sorted(next(iter(pipe))['label']) == [0, 1]"),
    "to_iterable_dataset": (
        f"{OFFLINE}import datasets\ndataset = datasets.Dataset.from_dict({{'n': range(99)}})",
        "sum(map(len, loader)) == 99",
    ),
    "time_to_save": (
        f"{NUMBERS}checkpoint, step, time_to_save = None, len, True",
        "checkpoint['data'][0]['epoch'] == 89",
    ),
    '{"data": dataset.state_dict()}': (
        f"{NUMBERS}checkpoint = None",
        "checkpoint['data']['epoch'] == 89",
    ),
    "cache_bytes=500": ("", "len(list(pipe)) == 1"),
    "archive.download": ("", "len(list(images)) == 2"),
    "transform=augment": (f"{NUMBERS}augment = len", "list(dataset) == [4, 4]"),
    "trainer.fit": (LIGHTNING, "trainer.global_step == 4"),
    "class Batches": (NUMBERS, "len(Batches(pipe.to_torch()).state_dict()['states']) == 1"),
    "accelerator.device": (
        f"{OFFLINE}{NUMBERS}import accelerate; accelerator = accelerate.Accelerator()",
        "accelerator.save_state('out') and len(list(dataset)) == 2",
    ),
    "resume_from_checkpoint": (HUGGINGFACE, "os.listdir('out') == ['checkpoint-2']"),
    "RayPool": None,  # As written it needs a GPU. test_pools.py runs it on a loopback cluster.
    "collate(pad=1)": ("", "batch['labels'].tolist() == [[5, -100], [5, 5]]"),
    "documents.pack(4": ("", "row['labels'].tolist() == [-100, 6, 7, -100]"),
    'mask_first_labels=True, pad_side="left"': (
        "",
        "batch['labels'].tolist() == [[-100, -100, 6], [-100, 8, 9]]",
    ),
    "use_cache=False": (LLAMA, "torch.isclose(loss, separate / 24, rtol=1e-4)"),
    "def padded_length": ("", "[batch.shape for batch in batches] == [(4, 16)] * 2"),
    "def packed(group)": (
        "import asyncio\nqueue = asyncio.Queue()\nfor _ in range(3): queue.put_nowait([1] * 1000)",
        "batch['input_ids'].sum(1).tolist() == [2000, 1000]",
    ),
    "prompts.collate": ("", "batch.tolist() == [[0, 0, 0, 5], [0, 6, 7, 8]]"),
    "examples.pack(8": ("", "rows[0]['input_ids'].tolist() == [1] * 5 + [3] * 3"),
    "cu_seqlens=True": (
        "",
        "(batch['cu_seqlens'].tolist(), batch['max_seqlen']) == ([0, 3, 4, 6, 8], 3)"
        " and batch['labels'].tolist() == [[-100, 6, 7, -100], [-100, 9, -100, 4]]",
    ),
    "def mixup": (
        "import numpy; pipe = ap.source([numpy.ones(3)] * 2)",
        "numpy.allclose(next(iter(_)), 1)",
    ),
    "train = ap.decoders.image": (
        "",
        "images.shape == (1, 3, 224, 224) and images.dtype == torch.float32 and images.max() < 0",
    ),
    "image(None, **options)": (
        'pipe = ap.files("bucket/train-0000.tar").read_tar()',
        "next(iter(_))['jpg'].shape == (512, 512, 3)",
    ),
    "features, labels = numpy": ("import numpy", "'[gathers rows]' in pipe.graph()"),
    "v2.RandomResizedCrop": (
        'pipe = ap.files("bucket/train-0000.tar").read_tar()',
        "next(iter(_))['jpg'].shape == (3, 224, 224)",
    ),
    "class Photos": ("", "data.size == 224"),
    "takes its label": ("paths, labels, load = ['x', '2'], [1, 2], int", "list(pairs) == [(2, 2)]"),
    "shuffle(seed=1)": ("paths = labels = range(9)", "list(images) == list(targets)"),
    '.cache("tokens")': ("tokenize = len", "list(tokens) == list(tokens) == [1]"),
    "count_correct": (
        "import torch\ndataset = ap.source(range(7)).batch(2).to_torch(rank=1, world_size=3)\n"
        "correct, count_correct, sum_over_ranks = 0, len, int",
        "correct == 2",
    ),
    "lost_files": ("", "(len(records), lost_files, lost_records) == (1, 0, 0)"),
    "length=2049": ("tokenize = lambda record: range(5000)", "inputs.shape == (2, 2048)"),
    "boundaries=True": ("", "row['position_ids'].tolist() == [0, 1, 2, 0]"),
    "write_tokens(pattern": ('pipe = ap.source([{"input_ids": [1]}])', "shards[0].size == 4"),
    "schedule={1000:": ("", "598 <= sum(n < 0 for n in samples) <= 602"),
    "def batches(weights": (
        "for name in ('web', 'forums', 'books'):\n"
        "    texts = ap.source([{'text': name * n} for n in range(100)])\n"
        "    ap.run(texts.write_jsonl(f'corpora/{name}/0.jsonl'))",
        "{d['text'][:3] for b in rest for d in b} == {'web', 'boo'} and len(rest[0]) == 16",
    ),
    "weights=range(1, 101)": ("", "len(list(blend)) == 100"),
    # The blocks of extending.md make their own assertions.
    "def sentences": ("", "True"),
    "async def records": ("", "all(list(pipe.loader(rank=n, world_size=3)) for n in range(3))"),
    "class Windows": ("", "pipe.graph().split()[1:3] == ['apply(Windows)', 'shard']"),
    "class RunningTotal": ("", "True"),
    "class Positive": ("", "'shard\\napply' in ap.source([1]).apply(Positive()).graph()"),
    "def record_at": (
        "import json\ntokenize, limit = lambda record: {'input_ids': range(2048)}, 1\n"
        "train_step = lambda batch: batch['input_ids'].sum(1)",
        "suspects == [{'text': 'a'}]",
    ),
    "stats.to_dict()": (NUMBERS, "metrics['stages']['batch']['items'] == 2"),
}


@pytest.fixture
def places(tmp_path, server, monkeypatch):
    """Writes the data, and returns what stands in for each place that the docs name."""
    Image.new("RGB", (9, 8)).save(image := io.BytesIO(), "JPEG")
    shard = tar_bytes([("a.jpg", image.getvalue()), ("a.cls", b"1")])
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("a.jpg", image.getvalue())
    pq.write_table(pa.table({"text": ["a"]}), table := io.BytesIO())
    sale = {"price": pa.array([9.5], "float32"), "sold": [1], "age": pa.nulls(1, "int8")}
    pq.write_table(pa.table(sale), sales := io.BytesIO())
    contents = {
        "bucket/sales/0.parquet": sales.getvalue(),
        "bucket/train-0000.tar": shard,
        "bucket/train-0001.tar": shard,
        "bucket/train/0.tar": shard,
        "bucket/c4/0.jsonl.zst": zstandard.compress(b"1\n"),
        "bucket/0.parquet": table.getvalue(),
        "data/train/cat/a.jpg": image.getvalue(),
        "data/0.jsonl": json.dumps({"text": "a"}).encode(),
    }
    for name, data in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    server.put("coco.zip", zipped.getvalue())
    server.put("images.tar.gz", shard)
    monkeypatch.chdir(tmp_path)
    return {
        "s3://": "",
        "gs://": "",
        "https://host": server.url,
        "0999": "0001",
        "/scratch/": "",
        "~/": "",
        "9f86...": hashlib.sha256(shard).hexdigest(),
        '"cuda"': '"cuda"' if torch.cuda.is_available() else '"cpu"',
        '"mixed"': '"mixed"' if torch.cuda.is_available() else '"cpu"',
    }


def words_of(code):
    (words,) = (words for words in SETTINGS if words in code)
    return words


def block(page, code):
    """Those that start a trainer in a process of their own are slow."""
    slow = any(words in code and OFFLINE in (given or [""])[0] for words, given in SETTINGS.items())
    return pytest.param(page, code, id=page, marks=[pytest.mark.slow] * slow)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("page", "code"), [block(*each) for each in BLOCKS])
def test_a_block_runs(page, code, places, tmp_path, monkeypatch):
    ast.parse(code)
    if (setting := SETTINGS[words_of(code)]) is None:
        pytest.skip("it can't run here, and was only parsed")
    for place, stand_in in places.items():
        code = code.replace(place, stand_in)
    tree = ast.parse(code)
    for number, statement in enumerate(tree.body):
        if isinstance(statement, ast.Expr):
            tree.body[number] = ast.parse(f"every.append(_ := {ast.unparse(statement)})")
    program = f"{setting[0]}\nevery = []\n{ast.unparse(tree)}\nassert {setting[1]}\n"
    if OFFLINE in program:  # These libraries change their process.
        run_script(tmp_path, textwrap.dedent(program))
        return
    module = type(sys)("block")
    module.ap = ap
    compiled = compile(program, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    with monkeypatch.context() as patch:
        if "@dataclass" in program:  # Which looks up its module.
            patch.setitem(sys.modules, "block", module)
        if inspect.iscoroutine(result := eval(compiled, vars(module))):
            asyncio.run(result)
    vars(module).clear()


def test_no_setting_is_left_over():
    assert sorted(words_of(code) for _, code in BLOCKS) == sorted(SETTINGS)


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    names = [f"ap.{name}" for name in ap.__all__]
    names += [f"`{name}" for name in ap.decoders.__all__]
    for kind in (ap.Pipeline, ap.Loader):
        names += [f".{name}" for name in dir(kind) if not name.startswith("_")]
    names += [f"{name}=" for name in inspect.signature(ap.Pipeline.loader).parameters][1:]
    assert [name for name in names if name not in text] == []


def test_the_reference_says_what_a_dataloader_lacks():
    lacks = {name for name in dir(ap.Loader) if name[0] != "_"} - set(dir(ap.DataLoader))
    assert lacks == {"origins", "graph"}
    assert "other than `origins` and `graph()`" in (ROOT / "docs" / "reference.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_in_the_project(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).resolve().is_relative_to(ROOT.resolve())
        assert (page.parent / target).exists()
