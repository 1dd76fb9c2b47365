"""Lightning's read-ahead, in one process. test_trainers.py has it on two ranks."""

import pytest
from helpers import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SOURCE = """
import itertools, json, warnings
warnings.simplefilter("ignore")
import lightning as L, torch
from torchdata.stateful_dataloader import StatefulDataLoader

UNSIZED = ap.source(range(8)).filter(lambda n: True)

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return (self.weight * batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(data, checkpoint=None, then_save=None, **options):
    model = Model()
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing="callbacks" in options, **options
    )
    trainer.fit(model, data, ckpt_path=checkpoint)
    if then_save:
        trainer.save_checkpoint(then_save)
    return model.seen

class Threes:
    def __init__(self):
        self.dataset = UNSIZED.to_torch()
        self.state_dict = self.dataset.state_dict
        self.load_state_dict = self.dataset.load_state_dict

    def __iter__(self):
        items = iter(self.dataset)
        while batch := list(itertools.islice(items, 3)):
            yield torch.tensor(batch)

out = {}
for name, make in {
    "wrapped": Threes, "stateful": lambda: StatefulDataLoader(UNSIZED.to_torch(), 3)
}.items():
    saving = L.pytorch.callbacks.ModelCheckpoint(
        name, "{step}", save_top_k=-1, every_n_train_steps=1
    )
    fit(make(), callbacks=[saving])
    out[name] = [fit(make(), f"{name}/step={step}.ckpt") for step in (1, 2, 3)]
    for step in (1, 2, 3):
        data, resumed = make(), make()
        seen = fit(data, max_steps=step, then_save="stopped.ckpt")
        resumed.load_state_dict(data.state_dict())
        out[f"{name} state {step}"] = seen + [n for batch in resumed for n in batch.tolist()]
        out[f"{name} checkpoint {step}"] = seen + fit(make(), "stopped.ckpt")

# Another loader goes on after ours has ended, so the batch that is read ahead is not ours.
data, resumed = Threes(), Threes()
longer = (torch.tensor([-1]) for _ in range(9))
Model.on_before_batch_transfer = lambda self, pair, _: pair[pair[0] is None]
fit(L.pytorch.utilities.CombinedLoader([data, longer], "max_size"), max_steps=4)
del Model.on_before_batch_transfer
resumed.load_state_dict(data.state_dict())
out["outlasted"] = resumed.dataset.epoch, [n for batch in resumed for n in batch.tolist()]

dataset, resumed = (UNSIZED.batch(3).collate().to_torch() for _ in range(2))
out["stopped"] = fit(dataset, max_steps=1)
resumed.load_state_dict(dataset.state_dict())
out["stopped"] += [n for batch in resumed for n in batch.tolist()]
with open("0.json", "w") as file:
    json.dump(out, file)
"""
EPOCH = list(range(8))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("job"), SOURCE, 1, timeout=280)[0]


@pytest.mark.parametrize("name", ["wrapped", "stateful"])
def test_a_short_last_batch_that_was_read_ahead_is_not_lost(out, name):
    assert out[name] == [EPOCH[3 * step :] + EPOCH for step in (1, 2, 3)]


def test_a_state_taken_after_fit_has_stopped_leaves_out_the_batch_read_ahead(out):
    assert out["stopped"] == EPOCH


@pytest.mark.parametrize("name", ["wrapped", "stateful"])
def test_fit_may_stop_just_before_a_short_last_batch(out, name):
    assert [out[f"{name} state {step}"] for step in (1, 2, 3)] == [EPOCH, EPOCH, EPOCH + EPOCH]


@pytest.mark.parametrize("name", ["wrapped", "stateful"])
def test_a_checkpoint_keeps_the_rest_of_an_epoch_that_max_steps_has_cut(out, name):
    assert [out[f"{name} checkpoint {step}"] for step in (1, 2, 3)] == [EPOCH + EPOCH] * 3


def test_a_short_last_batch_is_not_repeated_when_another_loader_goes_on(out):
    assert out["outlasted"] == [1, EPOCH]
