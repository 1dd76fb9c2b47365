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

def fit(data, checkpoint=None, **options):
    model = Model()
    L.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing="callbacks" in options, **options
    ).fit(model, data, ckpt_path=checkpoint)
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
