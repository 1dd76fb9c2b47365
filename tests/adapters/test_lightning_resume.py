"""A run that is stopped and resumed after every step trains as one that was never stopped."""

import pytest
from helpers import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

COMMON = """
import contextlib, itertools, json, logging, warnings
warnings.simplefilter("ignore")
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
logging.disable(logging.INFO)

FAILS_AFTER = None

class Model(L.LightningModule):
    def __init__(self, stop_at, asks_for_length):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
        Model.latest = self
        self.stop_at, self.asks_for_length = stop_at, asks_for_length

    def training_step(self, batch, number):
        if self.global_step == FAILS_AFTER:
            raise ZeroDivisionError
        batch = torch.cat(batch) if type(batch) is list else batch
        rate = self.optimizers().param_groups[0]["lr"]
        self.seen.append([self.current_epoch, number, batch.tolist(), rate])
        self.trainer.should_stop = self.global_step + 1 == self.stop_at  # As `max_time` does.
        return (self.weight * batch).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.asks_for_length:
            self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

def fit(data, start=None, stop_at=None, validates=False, asks_for_length=False, **options):
    model = Model(stop_at, asks_for_length)
    trainer = L.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False,
        enable_checkpointing="callbacks" in options, **options
    )
    trainer.fit(model, data, [torch.zeros(1)] if validates else None, ckpt_path=start)
    return trainer, model

def save(trainer, model):
    trainer.save_checkpoint("saved/last.ckpt")

def validate_and_save(trainer, model):
    trainer.validate(model, [torch.zeros(1)], verbose=False)
    save(trainer, model)

# How each run is ended at a step, what saves its checkpoint, and other options.
by_steps = lambda step: {"max_steps": step}
by_signal = lambda step: {"max_epochs": 3, "stop_at": step}
WAYS = {
    "max_steps, then save_checkpoint": (by_steps, save, {}),
    "max_steps, default callback": (by_steps, {}, {}),
    "max_steps, step callback": (by_steps, {"every_n_train_steps": 1}, {}),
    "should_stop, default callback": (by_signal, {}, {"validates": True}),
    "should_stop, step callback": (by_signal, {"every_n_train_steps": 1}, {}),
    "saved by a validation": (by_signal, {"save_on_train_epoch_end": False}, {"validates": True}),
    "saved after validate": (by_signal, validate_and_save, {}),
    "estimated_stepping_batches": (by_signal, {}, {"asks_for_length": True}),
    "limit_train_batches": (by_steps, {}, {"limit_train_batches": 2}),
}

def whole_and_resumed(make, way, steps=6, **common):
    until, saving, options = WAYS[way]
    whole, seen = fit(make(), **until(steps), **options, **common)[1].seen, []
    for step in range(1, steps + 1):
        if not callable(saving):
            callback = ModelCheckpoint("saved", "last", enable_version_counter=False, **saving)
            options = options | {"callbacks": [callback]}
        start = "saved/last.ckpt" if seen else None
        trainer, model = fit(make(), start, **until(step), **options, **common)
        seen += model.seen
        if callable(saving):
            saving(trainer, model)
    return whole, seen

SIZED = ap.source(range(8)).shuffle()
UNSIZED = SIZED.filter(lambda n: True)
"""
ALONE = """
import os
del os.environ["RANK"], os.environ["WORLD_SIZE"]  # As in a script that is run by itself.

def interrupted(make):
    global FAILS_AFTER
    whole, seen = fit(make(), max_epochs=2)[1].seen, []
    for FAILS_AFTER in (1, 2, 3, 4, 5, None):
        saving = L.pytorch.callbacks.OnExceptionCheckpoint(".", "failed")
        start = "failed.ckpt" if seen else None
        with contextlib.suppress(ZeroDivisionError):
            fit(make(), start, max_epochs=2, callbacks=[saving])
        seen += Model.latest.seen
    return whole, seen

class Threes:
    def __init__(self):
        self.dataset = UNSIZED.to_torch()
        self.state_dict = self.dataset.state_dict
        self.load_state_dict = self.dataset.load_state_dict

    def __iter__(self):
        items = iter(self.dataset)
        while batch := list(itertools.islice(items, 3)):
            yield torch.tensor(batch)

class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator = seeded()

    def __iter__(self):
        return iter(torch.randperm(8, generator=self.generator))

seeded = lambda: torch.Generator().manual_seed(1)
LOADERS = {
    "sized": SIZED.batch(3).collate().to_torch,
    "unsized": UNSIZED.batch(3).collate().to_torch,
    "wrapped": Threes,
    "stateful, sized": lambda: StatefulDataLoader(SIZED.to_torch(), 3),
    "stateful, unsized": lambda: StatefulDataLoader(UNSIZED.to_torch(), 3),
    "stateful, a worker": lambda: StatefulDataLoader(SIZED.to_torch(), 3, num_workers=1),
    "stateless, sized": lambda: DataLoader(SIZED.to_torch(), 3),
    "stateless, unsized": lambda: DataLoader(UNSIZED.to_torch(), 3),
    "stateless, a worker": lambda: DataLoader(SIZED.to_torch(), 3, num_workers=1),
    "ap.DataLoader": lambda: ap.DataLoader(range(8), 3, shuffle=True, generator=seeded()),
    "ap.DataLoader, unsized": lambda: ap.DataLoader(Shuffled(), 3),
}
out = {
    name: {way: whole_and_resumed(make, way) for way in WAYS} for name, make in LOADERS.items()
}

def save_as_release_0_1_0(trainer, model):
    # With Lightning's own count of epochs, in which a cut one is finished.
    save(trainer, model)
    saved = torch.load("saved/last.ckpt", weights_only=False)
    saved["loops"]["fit_loop"]["epoch_progress"] = trainer.fit_loop.epoch_progress.state_dict()
    torch.save(saved, "saved/last.ckpt")

WAYS |= {until: (until, save_as_release_0_1_0, {}) for until in (by_steps, by_signal)}
out["released"] = [
    whole_and_resumed(LOADERS[name], until)
    for name in ("sized", "unsized", "wrapped", "stateful, sized", "ap.DataLoader")
    for until in (by_steps, by_signal)
]
out["interrupted"] = {name: interrupted(make) for name, make in LOADERS.items()}

short = ap.source(range(10, 14)).shuffle().batch(2).collate()
PAIRS = {
    "unsized": lambda: [LOADERS["unsized"](), LOADERS["unsized"]()],
    "one is cycled": lambda: [LOADERS["sized"](), short.to_torch()],
    "one is cycled, unsized": lambda: [LOADERS["unsized"](), short.to_torch()],
    "wrapped": lambda: [Threes(), Threes()],
}
ways = ("max_steps, step callback", "should_stop, default callback")
out["pairs"] = [whole_and_resumed(make, way) for make in PAIRS.values() for way in ways]

reloads = {"reload_dataloaders_every_n_epochs": 1}
out["reloaded"] = [whole_and_resumed(LOADERS["unsized"], way, **reloads) for way in ways]

out["reused"] = []
for name, way in itertools.product(("sized", "unsized", "stateless, sized"), ways):
    kept = itertools.chain([LOADERS[name]()], itertools.repeat(LOADERS[name]()))
    out["reused"].append(whole_and_resumed(kept.__next__, way))

stepwise = {"callbacks": [ModelCheckpoint("mixed", "last", every_n_train_steps=1)]}
mixed = lambda: [LOADERS["sized"](), LOADERS["stateless, sized"]()]
fit(mixed(), max_steps=1, **stepwise)
try:
    fit(mixed(), "mixed/last.ckpt", max_steps=3)
except ap.StateError as error:
    out["mixed"] = str(error)

Model.on_save_checkpoint = lambda self, saved: saved.update(own=dataset.state_dict())
Model.on_load_checkpoint = lambda self, saved: dataset.load_state_dict(saved["own"])
out["own state"] = []
for pipe in (SIZED, UNSIZED):
    whole, seen = fit(DataLoader(pipe.to_torch(), 3), max_epochs=2)[1].seen, []
    for step in range(1, 7):
        dataset, options = pipe.to_torch(), {"max_epochs": 3, "asks_for_length": step % 2}
        trainer, model = fit(DataLoader(dataset, 3), "own.ckpt" if seen else None, step, **options)
        trainer.save_checkpoint("own.ckpt")
        seen += model.seen
    out["own state"].append((whole, seen))
with open("0.json", "w") as file:
    json.dump(out, file)
"""
LOADERS = [
    *("sized", "unsized", "wrapped", "stateful, sized", "stateful, unsized", "stateful, a worker"),
    *("stateless, sized", "stateless, unsized", "stateless, a worker"),
    *("ap.DataLoader", "ap.DataLoader, unsized"),
]
TOGETHER = """
import os
ddp = {"strategy": "ddp", "devices": 2}
pipes = {"sized": SIZED, "unsized": UNSIZED}
out = {
    f"{name}, {way}": whole_and_resumed(pipe.batch(2).collate().to_torch, way, 4, **ddp)
    for name, pipe in pipes.items()
    for way in ("max_steps, then save_checkpoint", "estimated_stepping_batches")
}
with open(f"{os.environ['RANK']}.json", "w") as file:
    json.dump(out, file)
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("job"), COMMON + ALONE, 1, timeout=580)[0]


@pytest.mark.parametrize("loader", LOADERS)
def test_batches_epochs_and_rates_are_those_of_an_unbroken_run(alone, loader):
    for way, (whole, resumed) in alone[loader].items():
        assert len(whole) == 6
        assert resumed == whole, way


@pytest.mark.parametrize("loader", LOADERS)
def test_a_checkpoint_from_a_step_that_failed_resumes_with_its_batch(alone, loader):
    whole, resumed = alone["interrupted"][loader]
    assert len(whole) == 6
    assert resumed == whole


@pytest.mark.parametrize("setting", ["pairs", "reloaded", "reused", "own state", "released"])
def test_other_ways_to_give_the_loaders_resume_exactly_too(alone, setting):
    for whole, resumed in alone[setting]:
        assert len(whole) == 6
        assert resumed == whole


def test_a_loader_without_a_state_beside_one_with_a_state_is_refused(alone):
    assert "Give Lightning the dataset itself" in alone["mixed"]


def test_so_they_are_on_two_ranks(tmp_path):
    for out in run_ranks(tmp_path, COMMON + TOGETHER, 2, timeout=280):
        for way, (whole, resumed) in out.items():
            assert [epoch for epoch, *_ in whole] == [0, 0, 1, 1]
            assert resumed == whole, way
