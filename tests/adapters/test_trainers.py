"""Lightning, accelerate and Hugging Face's Trainer, each on two CPU ranks.

Each case trains for three epochs without a stop, and then again from checkpoints of that run.
Evaluation must count each sample once.
"""

import contextlib
import itertools

import pytest
from launcher import Launcher

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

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


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with contextlib.closing(Launcher()) as launcher:

        def run(source, *imports):
            folder = tmp_path_factory.mktemp("job")
            return launcher.run(folder, START + source + END, 2, ["torch._dynamo", *imports])

        yield run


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
def lightning(job):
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
    return job(source, "lightning")


CASES = ["gathered", "sized", "unsized", "stateful", "drop-in"]


@pytest.mark.parametrize("name", [*CASES, *(f"{name} by epoch" for name in [*CASES, "workers"])])
def test_lightning(lightning, name):
    check(lightning, name)


def test_lightning_loses_nothing_in_silence(lightning):
    assert all("reads a batch ahead" in out["lossy"] for out in lightning)


EVALUATION = """
import lightning as L, torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter

# Rank 0 has the 10 even numbers below 20, and rank 1 has 1, 3 and 5.
LOPSIDED = ap.source(range(20)).filter(lambda n: n % 2 == 0 or n < 6)
EVEN = ap.source(range(20)).filter(lambda n: n % 2 == 0)
steps = []

class Total:
    count = 0

    def __init__(self):
        self.sum = torch.zeros(())

class Model(L.LightningModule):
    def __init__(self, on_step=False, watched=None):
        super().__init__()
        self.on_step, self.watched = on_step, watched
        self.net = torch.nn.BatchNorm1d(1)
        self.means = torch.nn.ModuleList(torchmetrics.MeanMetric() for _ in range(2))
        self.joined = torchmetrics.CatMetric()
        self.outputs, self.total, self.flags = [], Total(), []

    def training_step(self, batch):
        if self.watched is not None:
            self.flags.append([batch.tolist(), self.watched.is_padding])
        return self.net(torch.tensor([[0.0], [1.0]])).sum()

    def validation_step(self, batch, _, dataloader_idx=0):
        x = batch.float()
        self.net(x[:, None])
        if self.watched is not None and not self.trainer.sanity_checking:
            steps.append([batch.tolist(), self.watched.is_padding])
        options = {"batch_size": len(x), "sync_dist": True, "on_epoch": True}
        self.log("mean", x.mean(), on_step=self.on_step, **options)
        self.log("sum", x.sum(), reduce_fx="sum", **options)
        self.means[dataloader_idx].update(x)
        self.log("metric", self.means[dataloader_idx], batch_size=len(x))
        self.joined.update(x)
        self.outputs += batch.tolist()
        self.total.sum += x.sum()
        self.total.count += len(x)

    def on_validation_epoch_start(self):
        self.joined.reset()
        self.outputs, self.total = [], Total()

    def on_validation_epoch_end(self):
        self.everyones = sorted(self.joined.compute().reshape(-1).tolist())

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch):
        if self.on_step:
            self.all_gather(1.0)
        return batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        with open(f"written{trainer.global_rank}", "a") as file:
            print(*prediction, file=file)

def trainer(**options):
    return L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False,
        enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False, **options
    )

def batched(pipe):
    return pipe.batch(2).collate().to_torch()

def evaluate(entry, make, on_step):
    model, runner = Model(on_step), trainer()
    if entry == "fit":
        runner.fit(model, batched(LOPSIDED), make())
    else:
        getattr(runner, entry)(model, make(), verbose=False)
    logged = {key.replace("_epoch", ""): float(n) for key, n in runner.callback_metrics.items()}
    own = [model.outputs, float(model.total.sum), model.total.count]
    return {"logged": logged, "everyones": model.everyones, "own": own}

def predict(make, on_step):
    runner = trainer(callbacks=[Writer()])
    open(path := f"written{os.environ['RANK']}", "w").close()
    found = runner.predict(Model(on_step), make())
    return [sum(found, []), [int(n) for n in open(path).read().split()]]

LOADERS = {
    "unsized": lambda: batched(LOPSIDED),
    "sized": lambda: batched(ap.source(range(9))),
    "no data": lambda: batched(EVEN),
    "no data, sized": lambda: batched(ap.source([7])),
    "one batch": lambda: LOPSIDED.batch(3).collate().to_torch(),
    "DataLoader": lambda: DataLoader(LOPSIDED.to_torch(), 2),
    "worker": lambda: DataLoader(LOPSIDED.to_torch(), 2, num_workers=1, persistent_workers=True),
    "no data, worker": lambda: DataLoader(batched(EVEN), None, num_workers=1),
}
for on_step in (False, True):
    for name, make in LOADERS.items():
        for entry in ("validate", "fit"):
            out[f"{entry} {name} {on_step}"] = evaluate(entry, make, on_step)
        out[f"predict {name} {on_step}"] = predict(make, on_step)
    out[f"test unsized {on_step}"] = evaluate("test", LOADERS["unsized"], on_step)
    out[f"two {on_step}"] = evaluate("fit", lambda: [batched(LOPSIDED), batched(EVEN)], on_step)

BETWEEN = {"direct": lambda d: d, "worker": lambda d: DataLoader(d, None, num_workers=1)}
for name, between in BETWEEN.items():
    model = Model(watched=(dataset := batched(LOPSIDED)))
    trainer(limit_val_batches=0).fit(model, between(dataset))
    steps.clear()
    (logged,) = trainer().validate(model, between(dataset), verbose=False)
    out[f"flags {name}"] = [model.flags, list(steps), logged["sum"]]

model = Model(watched=(dataset := batched(LOPSIDED)))
steps.clear()
trainer().validate(model, [dataset, batched(ap.source(range(8)))], verbose=False)
out["flags of the first loader"] = [padding for _, padding in steps]

class Gathers(L.LightningModule):
    total, dataset = 0, None

    def validation_step(self, batch):
        weight = self.dataset is None or not self.dataset.is_padding
        self.total += int(self.all_gather(batch.sum() * weight).sum())

model = Gathers()
model.dataset = batched(LOPSIDED)
trainer().validate(model, model.dataset, verbose=False)
out["gathered"] = model.total

def peeked():
    dataset = batched(ap.source(range(20)).shuffle())
    runner = trainer(limit_val_batches=0)
    if dist.get_rank() == 0:
        next(iter(dataset))
    runner.fit(Model(), dataset)

out["peeked"] = recorded(peeked)

# Both act as the short rank, so that neither is left in a collective.
short = ap.source(range(5)).batch(2).collate().to_torch(rank=1, world_size=2)
out["gathered blindly"] = recorded(trainer().validate, Gathers(), short)

class Reduces(L.LightningModule):
    def validation_step(self, batch):
        total = batch.sum()
        dist.all_reduce(total)
        self.total = int(total)

class ReducesByStrategy(L.LightningModule):
    def validation_step(self, batch):
        self.total = self.trainer.strategy.reduce(batch.sum(), reduce_op="sum")

def add_up(tensor):
    dist.all_reduce(tensor)

class ReducesInAHelper(L.LightningModule):
    def validation_step(self, batch):
        add_up(total := batch.sum())
        self.total = int(total)

class GathersInAMethod(L.LightningModule):
    @torch.no_grad()
    def validation_step(self, batch):
        self.total = self.shared_step(batch)

    def shared_step(self, batch):
        return [self.all_gather(n) for n in batch]

class Contrastive(torch.nn.Module):
    def forward(self, features):
        dist.all_gather(everyones := [features.clone(), features.clone()], features)
        return torch.cat(everyones).sum()

class GathersInItsLoss(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.loss = Contrastive()

    def validation_step(self, batch):
        self.total = self.loss(batch.sum()[None])

class OnlyWaits(L.LightningModule):
    seen = 0

    def validation_step(self, batch):
        nothing = torch.zeros(1)
        dist.all_reduce(nothing)
        self.seen += len(batch)

kinds = Reduces, ReducesByStrategy, ReducesInAHelper, GathersInAMethod, GathersInItsLoss
out["reduced"] = [recorded(trainer().validate, kind(), short) for kind in kinds]
trainer().validate(model := OnlyWaits(), batched(LOPSIDED), verbose=False)
out["only waits"] = model.seen
"""
LOPSIDED, EVEN = [[*range(0, 20, 2)], [1, 3, 5]], [[*range(0, 20, 2)], []]
SHARES = {
    "unsized": LOPSIDED,
    "sized": [[0, 2, 4, 6, 8], [1, 3, 5, 7]],
    "no data": EVEN,
    "no data, sized": [[7], []],
    "one batch": LOPSIDED,
    "DataLoader": LOPSIDED,
    "worker": LOPSIDED,
    "no data, worker": EVEN,
}
with_and_without_collectives = pytest.mark.parametrize("on_step", [False, True])


@pytest.fixture(scope="module")
def evaluated(job):
    return job(EVALUATION, "lightning")


def true_metrics(shares, suffix=""):
    everyones = shares[0] + shares[1]
    mean = sum(everyones) / len(everyones)
    return {f"mean{suffix}": mean, f"metric{suffix}": mean, f"sum{suffix}": sum(everyones)}


@with_and_without_collectives
@pytest.mark.parametrize(
    ("entry", "name"), [("test", "unsized"), *itertools.product(["validate", "fit"], SHARES)]
)
def test_lightning_gives_the_true_metric(evaluated, entry, name, on_step):
    shares = SHARES[name]
    for share, out in zip(shares, evaluated, strict=True):
        found = out[f"{entry} {name} {on_step}"]
        expected = true_metrics(shares)
        assert {key: found["logged"][key] for key in expected} == pytest.approx(expected)
        assert found["everyones"] == sorted(shares[0] + shares[1])
        assert found["own"] == [share, sum(share), len(share)]


@with_and_without_collectives
def test_lightning_keeps_several_loaders_apart(evaluated, on_step):
    expected = true_metrics(LOPSIDED, "/dataloader_idx_0") | true_metrics(EVEN, "/dataloader_idx_1")
    for out in evaluated:
        logged = out[f"two {on_step}"]["logged"]
        assert {key: logged[key] for key in expected} == pytest.approx(expected)


@with_and_without_collectives
@pytest.mark.parametrize("name", SHARES)
def test_lightning_predicts_and_writes_each_sample_once(evaluated, name, on_step):
    found = [out[f"predict {name} {on_step}"] for out in evaluated]
    assert found == [[share, share] for share in SHARES[name]]


@pytest.mark.parametrize("between", ["direct", "worker"])
def test_is_padding_is_of_lightnings_step_and_not_of_what_it_has_read(evaluated, between):
    long = [[[n, n + 2], False] for n in range(0, 20, 4)]
    short = [[[1, 3], False], [[5], False], [[1, 3], True], [[5], True], [[1, 3], True]]
    found = [out[f"flags {between}"] for out in evaluated]
    assert found == [[steps * 2, steps, 99] for steps in (long, short)]


def test_a_step_that_gathers_results_must_look_at_is_padding(evaluated):
    for out in evaluated:
        assert out["gathered"] == sum(LOPSIDED[0] + LOPSIDED[1])
        for message in (out["gathered blindly"], *out["reduced"]):
            assert "gathers or reduces" in message
    assert [out["only waits"] for out in evaluated] == [len(share) for share in LOPSIDED]


def test_is_padding_is_not_set_in_another_loaders_turn(evaluated):
    found = [out["flags of the first loader"] for out in evaluated]
    assert found == [[False] * 7, [False] * 2 + [True] * 3 + [False] * 2]


def test_lightning_does_not_train_on_after_one_rank_has_peeked(evaluated):
    assert all("differ in epoch" in out["peeked"] for out in evaluated)


@pytest.fixture(scope="module")
def accelerate(job):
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

accelerator = Accelerator(cpu=True)
odd = unsized.filter(lambda row: row["x"] < 23)
with torch.no_grad():
    loader = accelerator.prepare(DataLoader(odd.to_torch(shard=False), 3))
    out["evaluation"] = [n for b in loader for n in accelerator.gather_for_metrics(b["x"]).tolist()]
    dataset = odd.batch(1).collate().to_torch()
    out["gathered"] = recorded(lambda: [accelerator.gather(batch["x"]) for batch in dataset])
"""
    return job(source, "accelerate")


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


def test_accelerate_evaluates_each_sample_once_or_refuses(accelerate):
    for out in accelerate:
        assert sorted(out["evaluation"]) == list(range(23))
        assert "is_padding" in out["gathered"]


@pytest.fixture(scope="module")
def huggingface(job):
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
case = transformers.Trainer, lambda: unsized.to_torch(shard=False), {"max_steps": 12}
out["theirs, unsized"] = {step: recorded(fit, "stock", *case, step) for step in (0, 2, 4)}
out["epoch lost"] = [recorded(fit, "stock", *case, step) for step in (5, 8)]

class Echo(Model):
    def forward(self, x, labels):
        return {"loss": (self.weight * x).mean(), "logits": x}

def evaluate(kind, pipe, shard):
    args = transformers.TrainingArguments(
        "evaluation", use_cpu=True, ddp_backend="gloo", per_device_eval_batch_size=3,
        report_to="none", disable_tqdm=True,
    )
    rows = pipe.map(lambda row: row | {"labels": 0}).to_torch(shard=shard)
    trainer = kind(Echo(), args, compute_metrics=lambda p: note(p.predictions) or {})
    trainer.evaluate(rows)

rows = ap.source([{"x": float(n)} for n in range(23)])
kinds = transformers.Trainer, Trainer
out["evaluation"] = [
    recorded(evaluate, kind, pipe, False) for kind in kinds for pipe in (rows, rows.filter(bool))
]
out["evaluated twice"] = [recorded(evaluate, kind, rows, True) for kind in kinds]
"""
    return job(source, "transformers.trainer")


@pytest.mark.parametrize("name", ["sized", "unsized", "in twos", "theirs", "theirs, unsized"])
def test_huggingface(huggingface, name):
    check(huggingface, name)


def test_huggingface_loses_nothing_in_silence(huggingface):
    for out in huggingface:
        assert "shard=False" in out["twice"]
        assert "no position" in out["no position"]
        assert all("is from epoch 1" in message for message in out["epoch lost"])
        assert all("shard=False" in message for message in out["evaluated twice"])


def test_huggingface_evaluates_each_sample_once(huggingface):
    assert [out["evaluation"] for out in huggingface] == [[[list(range(23))]] * 4] * 2
