"""Lightning, accelerate and Hugging Face's Trainer, each on two CPU ranks.

Each case trains for three epochs without a stop, and then again from checkpoints of that run.
"""

import itertools

import pytest
from helpers import run_ranks

pytestmark = pytest.mark.timeout(300)

START = """
import json, os, warnings
warnings.simplefilter("ignore")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ACCELERATE_USE_CPU="1")
import torch, torch.distributed as dist
from torch.utils.data import DataLoader

out, seen = {}, []
sized = ap.source(range(24)).shuffle().map(lambda n: {"x": float(n)})
unsized = ap.source(range(24)).shuffle().filter(lambda n: True).map(lambda n: {"x": float(n)})

def note(x):
    seen.append([int(n) for n in x.tolist()])

def recorded(run, *args):
    seen.clear()
    try:
        run(*args)
    except ap.Error as error:
        return str(error)
    except RuntimeError as error:  # Lightning's clean-up fails after an error in iter().
        assert isinstance(error.__context__, ap.Error)
        return str(error.__context__)
    return list(seen)
"""
END = """
with open(f"{dist.get_rank()}.json", "w") as file:
    json.dump(out, file)
dist.barrier()
dist.destroy_process_group()
"""
STEPS = 4  # In an epoch, of 3 samples on each of 2 ranks.


def job(tmp_path_factory, source):
    return run_ranks(tmp_path_factory.mktemp("job"), START + source + END, 2, timeout=280)


def check(ranks, name):
    whole = [out[name].pop("0") for out in ranks]
    orders = []
    for first in range(0, 3 * STEPS, STEPS):
        batches = [batch for steps in whole for batch in steps[first : first + STEPS]]
        orders.append(tuple(itertools.chain(*batches)))
        assert sorted(orders[-1]) == list(range(24))
    assert len(set(orders)) == 3
    for steps, out in zip(whole, ranks, strict=True):
        assert len(steps) == 3 * STEPS
        assert out[name]
        assert out[name] == {step: steps[int(step) :] for step in out[name]}


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    source = """
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        note(batch["x"])
        return (self.weight * batch["x"]).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(name, make, every, step):
    saving = ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=every)
    L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, logger=False,
        enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=not step,
        callbacks=[] if step else [saving],
    ).fit(
        Model(), make(), unsized.batch(5).collate().to_torch(),
        ckpt_path=f"{name}/step={step}.ckpt" if step else None,
    )

class Batches:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)

    def state_dict(self):
        return {"states": self.dataset.gather_state_dicts()}

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state["states"])

CASES = {
    "gathered": lambda: Batches(unsized.batch(3).collate().to_torch()),
    "sized": lambda: sized.batch(3).collate().to_torch(),
    "unsized": lambda: unsized.batch(3).collate().to_torch(),
    "stateful": lambda: StatefulDataLoader(unsized.to_torch(), 3),
    "drop-in": lambda: ap.DataLoader([{"x": float(n)} for n in range(24)], 3, shuffle=True),
}
for name, make in CASES.items():
    out[name] = {step: recorded(fit, name, make, 1, step) for step in (0, 1, 4, 6, 7)}
CASES["workers"] = lambda: DataLoader(unsized.to_torch(), 3, num_workers=1)
for name, make in CASES.items():
    name += " by epoch"
    out[name] = {step: recorded(fit, name, make, None, step) for step in (0, 4, 8)}
make = lambda: StatefulDataLoader(unsized.to_torch(), 3, num_workers=1)
out["lossy"] = recorded(fit, "lossy", make, 1, 0)
"""
    return job(tmp_path_factory, source)


CASES = ["gathered", "sized", "unsized", "stateful", "drop-in"]


@pytest.mark.parametrize("name", [*CASES, *(f"{name} by epoch" for name in [*CASES, "workers"])])
def test_lightning(lightning, name):
    check(lightning, name)


def test_lightning_loses_nothing_in_silence(lightning):
    assert all("reads a batch ahead" in out["lossy"] for out in lightning)


@pytest.fixture(scope="module")
def accelerate(tmp_path_factory):
    source = """
from accelerate import Accelerator, DataLoaderConfiguration

def fit(name, step):
    settings = {"shard": {"dispatch_batches": False}, "stateful": {"use_stateful_dataloader": True}}
    config = DataLoaderConfiguration(**settings.get(name.split()[0], {}))
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    if name in ("direct", "rank 0's state"):
        loader = dataset = accelerator.prepare(unsized.batch(3).collate().to_torch())
        accelerator.register_for_checkpointing(
            dataset.checkpointable() if name == "direct" else dataset
        )
    elif name == "drop-in":
        rows = [{"x": float(n)} for n in range(24)]
        torch.manual_seed(0)
        loader = accelerator.prepare(ap.DataLoader(rows, 3, shuffle=True))
    else:
        rows = unsized.map(dict, ordered="timed" not in name)
        dataset = rows.to_torch(shard="twice" in name)
        loader = accelerator.prepare(DataLoader(dataset, 3, num_workers=int("worker" in name)))
        if "ahead" in name:
            accelerator.register_for_checkpointing(dataset)
    if step:
        accelerator.load_state(f"{name}/{step}")
    done = step
    for epoch in range(step // 4, 3):
        batches = loader
        if name in ("dispatch", "shard"):
            loader.set_epoch(epoch)
            batches = accelerator.skip_first_batches(loader, done % 4)
        for batch in batches:
            note(batch["x"])
            accelerator.backward(model(batch["x"].float()[:, None]).mean())
            optimizer.step()
            done += 1
            if not step:
                accelerator.save_state(f"{name}/{done}")
                accelerator.wait_for_everyone()

for name in ("direct", "rank 0's state", "dispatch", "shard"):
    out[name] = {step: recorded(fit, name, step) for step in (0, 1, 6, 7)}
for name in ("dispatch twice", "shard twice", "shard twice in a worker", "shard ahead", "drop-in"):
    out[name] = recorded(fit, name, 0)
out |= {name: recorded(fit, name, 0) for name in ("stateful", "shard timed")}
"""
    return job(tmp_path_factory, source)


@pytest.mark.parametrize("name", ["direct", "rank 0's state", "dispatch", "shard"])
def test_accelerate(accelerate, name):
    check(accelerate, name)


def test_accelerate_loses_nothing_in_silence(accelerate):
    for out in accelerate:
        for name in ("dispatch twice", "shard twice", "shard twice in a worker"):
            assert "shard=False" in out[name]
        assert "reads ahead" in out["shard ahead"]
        assert "reads ahead" in out["stateful"]
        assert "depends on timing" in out["shard timed"]
    batches = [batch for out in accelerate for batch in out["drop-in"][:STEPS]]
    assert sorted(itertools.chain(*batches)) == list(range(24))


@pytest.fixture(scope="module")
def huggingface(tmp_path_factory):
    source = """
import transformers
from asyncpipe.adapters.huggingface import Trainer

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        note(x)
        return {"loss": (self.weight * x).mean()}

def fit(name, kind, make, options, step):
    args = transformers.TrainingArguments(
        name, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=3, report_to="none",
        save_strategy="no" if step else "steps", save_steps=1, disable_tqdm=True, **options,
    )
    accumulated = options.get("gradient_accumulation_steps", 1)
    checkpoint = f"{name}/checkpoint-{step // accumulated}" if step else None
    kind(Model(), args, train_dataset=make()).train(checkpoint)
    dist.barrier()

CASES = {
    "sized": (Trainer, sized.batch(3).collate().to_torch, {}),
    "unsized": (Trainer, unsized.batch(3).collate().to_torch, {"max_steps": 12}),
    "in twos": (Trainer, sized.batch(3).collate().to_torch, {"gradient_accumulation_steps": 2}),
    "theirs": (transformers.Trainer, lambda: sized.to_torch(shard=False), {}),
}
for name, case in CASES.items():
    out[name] = {step: recorded(fit, name, *case, step) for step in (0, 2, 4, 6)}
out["twice"] = recorded(fit, "twice", transformers.Trainer, sized.to_torch, {}, 0)
out["no position"] = recorded(fit, "theirs", *CASES["sized"], 2)
"""
    return job(tmp_path_factory, source)


@pytest.mark.parametrize("name", ["sized", "unsized", "in twos", "theirs"])
def test_huggingface(huggingface, name):
    check(huggingface, name)


def test_huggingface_loses_nothing_in_silence(huggingface):
    for out in huggingface:
        assert "shard=False" in out["twice"]
        assert "no position" in out["no position"]
