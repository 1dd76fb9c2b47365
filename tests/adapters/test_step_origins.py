"""A torch dataset's `origins` are those of the step's batch, whatever fetches for the loop."""

import pytest
import torch
from helpers import run_ranks, run_script
from torch.utils.data import DataLoader, IterableDataset

import asyncpipe as ap

NUMBERS = ap.source(range(10)).shuffle()


def indexes(dataset):
    return [origin.index for origin in dataset.origins]


@pytest.mark.parametrize("host", ["here", "process"])
def test_with_a_device_and_a_transform(host):
    options = {"device": "cpu", "prefetch": 3, "transform": torch.neg, "head_start": True}
    with NUMBERS.batch(3).collate().to_torch(host=host, **options) as dataset:
        assert dataset.origins == ()
        for _ in range(2):
            for batch in dataset:
                assert indexes(dataset) == (-batch).tolist()
        assert indexes(dataset) == (-batch).tolist()


@pytest.mark.parametrize("make", [DataLoader, ap.DataLoader])
@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 3}, {"drop_last": True}])
def test_a_dataloaders_batch_has_all_its_items(make, options):
    dataset = NUMBERS.to_torch()
    loader = make(dataset, **{"batch_size": 4} | options)
    next(iter(loader))
    for batch in loader:
        numbers = torch.as_tensor(batch).reshape(-1).tolist()
        assert [origin.index for (origin,) in dataset.origins.rows] == numbers
    assert indexes(dataset) == numbers


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_padding_has_the_origins_that_it_repeats_unless_it_is_dropped(grad, batch_size):
    dataset, given = NUMBERS.to_torch(rank=3, world_size=4), []
    if batch_size:
        dataset = ap.source(range(15)).to_torch(rank=3, world_size=4)
    with torch.set_grad_enabled(grad):
        for batch in DataLoader(dataset, batch_size) if batch_size else dataset:
            given += (numbers := torch.as_tensor(batch).reshape(-1).tolist())
            assert indexes(dataset) == numbers
    assert indexes(dataset) == numbers
    assert len(given) - len(set(given)) == grad


class WithOrigins(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return ((n, self.dataset.origins[0].index) for n in self.dataset)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("workers", "cause"), [(0, "another one around"), (1, "num_workers=0")])
def test_a_dataset_around_it_must_pass_them_on(workers, cause):
    dataset = NUMBERS.to_torch()
    for values, found in DataLoader(WithOrigins(dataset), 4, num_workers=workers):
        assert values.tolist() == found.tolist()
        with pytest.raises(ap.Error, match=cause):
            _ = dataset.origins
    dataset.set_epoch(5)
    with pytest.raises(ap.Error, match=cause):
        _ = dataset.origins
    assert [next(iter(dataset))] == indexes(dataset)


START = """
import itertools, os, warnings
warnings.simplefilter("ignore")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ACCELERATE_USE_CPU="1")
import torch
from torch.utils.data import DataLoader

SIZED = ap.source(range(11)).shuffle()
UNSIZED = SIZED.filter(lambda n: True)
steps = []

def check(dataset, batch):
    steps.append(batch.tolist())
    assert [origin.index for origin in dataset.origins] == steps[-1], (dataset.origins, steps)
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_under_lightning(tmp_path):
    source = """
import logging, lightning as L
from lightning.pytorch.utilities import CombinedLoader
logging.disable()

class Model(L.LightningModule):
    def training_step(self, batch):
        check(train, batch[0] if isinstance(batch, (list, tuple)) else batch)
    def on_train_batch_end(self, _, batch, number):
        self.training_step(batch)
    def on_train_epoch_end(self):
        assert [origin.index for origin in train.origins] in steps[-5:]
    def validation_step(self, batch):
        check(held_out, batch)
    def configure_optimizers(self):
        return torch.optim.SGD([torch.ones(1, requires_grad=True)])

def fit(data, validation=None, checkpoint=None, epochs=2, **options):
    steps.clear()
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=epochs, logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing=False, **options
    )
    trainer.fit(Model(), data, validation, ckpt_path=checkpoint)
    assert steps
    return trainer

class Threes:
    def __iter__(self):
        items = iter(train)
        while batch := list(itertools.islice(items, 3)):
            yield torch.tensor(batch)

class Counting:
    def __init__(self, count):
        self.count = count
    def __iter__(self):
        return iter(range(self.count))

for pipe in (SIZED, UNSIZED):
    batches = pipe.batch(3).collate()
    train, held_out = batches.to_torch(), batches.to_torch()
    fit(train, held_out, val_check_interval=2)
    fit(train, limit_train_batches=2)
    fit(train, max_steps=2).save_checkpoint("stopped.ckpt")
    assert [origin.index for origin in train.origins] == steps[-1]
    fit(train, checkpoint="stopped.ckpt")
    fit(CombinedLoader([train, Counting(2)], "min_size"))
    fit(CombinedLoader([train, Counting(9)], "max_size_cycle"))
    train = pipe.to_torch()
    for data in (Threes(), DataLoader(train, 3), DataLoader(train, 3, drop_last=True)):
        fit(data)
"""
    run_script(tmp_path, START + source)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_under_accelerate_and_transformers(tmp_path):
    source = """
import accelerate, transformers
from asyncpipe.adapters.huggingface import Trainer
os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)

for dispatch, pipe in itertools.product((True, False), (SIZED, UNSIZED)):
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(dataloader_config=config)
    for dataset, size in ((pipe.to_torch(), 3), (pipe.batch(3).collate().to_torch(), None)):
        loader = accelerator.prepare(DataLoader(dataset, size))
        for batch in itertools.chain(loader, loader):
            check(dataset, batch)
        check(dataset, batch)

class Model(torch.nn.Linear):
    def forward(self, x):
        check(dataset, x)
        return {"loss": self.weight.sum()}

for pipe, accumulated in itertools.product((SIZED, UNSIZED), (1, 3, 5)):
    rows = pipe.map(lambda n: {"x": n})
    for kind, data in ((Trainer, rows.batch(2).collate()), (transformers.Trainer, rows)):
        dataset = data.to_torch()
        args = transformers.TrainingArguments(
            "out", use_cpu=True, report_to="none", max_steps=7, per_device_train_batch_size=2,
            gradient_accumulation_steps=accumulated, disable_tqdm=True, save_strategy="no",
        )
        steps.clear()
        kind(Model(1, 1), args, train_dataset=dataset).train()
        assert len(steps) >= 7
"""
    run_script(tmp_path, START + source)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_they_are_not_known_where_accelerate_divides_the_batches(tmp_path):
    source = """
import json, accelerate
errors = []
for dispatch in (True, False):
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(dataloader_config=config)
    dataset = SIZED.to_torch(shard=False)
    for batch in accelerator.prepare(DataLoader(dataset, 3)):
        try:
            errors.append(str(dataset.origins))
        except ap.Error as error:
            errors.append(str(error))
with open(f"{accelerator.process_index}.json", "w") as file:
    json.dump(errors, file)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
    for errors in run_ranks(tmp_path, START + source, 2):
        assert len(errors) == 4
        assert all("accelerate divides the batches" in error for error in errors)
