"""`ap.DataLoader`'s states on other ranks, and those of release 0.1.0."""

import functools
import itertools
import json
import random

import numpy as np
import pytest
import released_dataloader
import torch
from helpers import ROOT, record, run_script, through_json
from torch.utils import data

import asyncpipe as ap

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create"
)

RELEASED = json.loads((ROOT / "tests/fixtures/state-2-dataloader.json").read_text())


@pytest.mark.parametrize("name", released_dataloader.CASES)
def test_a_released_state_gives_the_rest_of_its_epoch_and_so_do_the_states_after_it(name):
    batches = RELEASED[name]["batches"]
    for state in RELEASED[name]["states"]:
        with released_dataloader.make(name) as loader:
            loader.load_state_dict(state)
            loader.set_epoch(loader.epoch)
            rest, _, later = record(loader)
            following = list(loader)
        assert rest == batches[state["delivered"] :]
        assert len(following) == len(batches)
        assert following != batches or name == "distributed"
        with released_dataloader.make(name) as loader:
            loader.load_state_dict(later[1])
            loader.set_epoch(loader.epoch)
            assert list(loader) == rest[1:]
            assert list(loader) == following


class Share(data.Sampler):
    num_replicas = 2

    def __init__(self, rank, seed):
        self.rank, self.rng = rank, random.Random(seed)

    def __iter__(self):
        return iter(self.rng.sample(range(20), 20)[self.rank :: 2])


def state_at(loader, epoch, step):
    for _ in range(epoch):
        list(loader)
    batches = iter(loader) if step else None
    seen = [next(batches) for _ in range(step)]
    return through_json(loader.state_dict()), seen


def test_ranks_whose_samplers_draw_alike_resume_from_one_state():
    state, _ = state_at(ap.DataLoader(range(20), None, sampler=Share(0, 5)), 2, 3)
    whole, resumed = (ap.DataLoader(range(20), None, sampler=Share(1, 5)) for _ in range(2))
    epochs = [list(whole) for _ in range(4)]
    resumed.load_state_dict(state)
    assert [list(resumed), list(resumed)] == [epochs[2][3:], epochs[3]]


def test_a_sampler_that_is_seeded_by_rank_needs_its_own_state_within_an_epoch():
    def make(rank):
        return ap.DataLoader(range(20), None, sampler=Share(rank, rank))

    states, seen = zip(*(state_at(make(rank), 1, 3) for rank in range(2)), strict=True)
    whole, loader = make(1), make(1)
    epochs = [list(whole) for _ in range(2)]
    loader.load_state_dict(states[0])
    with pytest.raises(ap.StateError, match="Give each rank the state that it saved"):
        list(loader)
    loader.load_state_dict(list(states))
    assert seen[1] + list(loader) == epochs[1]
    loader = make(1)
    loader.load_state_dict(state_at(make(0), 1, 0)[0])
    assert list(loader) != epochs[0]


class Noise(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, n):
        return torch.rand(()).item()


@pytest.mark.parametrize("workers", [0, 1])
def test_rank_0s_state_does_not_give_the_others_its_random_numbers(workers):
    def make(rank):
        torch.manual_seed(rank)
        sampler = data.DistributedSampler(Noise(), 2, rank)
        return ap.DataLoader(Noise(), None, sampler=sampler, num_workers=workers)

    state, seen = state_at(make(0), 0, 2)
    for rank in range(2):
        loader = make(rank)
        loader.load_state_dict(state)
        seen += loader
        assert torch.initial_seed() == rank
    assert len(set(seen)) == len(seen) == 2 + 4 + 4


def test_a_changed_dataset_or_world_size_is_refused_within_an_epoch_only():
    def make(size, world_size):
        return ap.DataLoader(
            range(size), None, sampler=data.DistributedSampler(range(size), world_size, 0)
        )

    state, _ = state_at(make(20, 2), 0, 3)
    for loader, words in (make(24, 2), "20 items"), (make(20, 4), "2 ranks"):
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match=words):
            list(loader)
        assert loader.state_dict() == state
        loader.set_epoch(1)
        assert len(list(loader)) == len(loader)


def test_with_workers_a_load_leaves_alone_the_generators_that_the_loader_does_not_use():
    loader = ap.DataLoader(range(9), shuffle=True, num_workers=1, generator=torch.Generator())
    state, _ = state_at(loader, 0, 2)
    before = random.random(), random.getstate(), torch.rand(1), torch.get_rng_state()
    loader.load_state_dict(state)
    assert len(list(loader)) == 7
    assert random.getstate() == before[1]
    assert torch.equal(torch.get_rng_state(), before[3])


class Shuffle:
    def __init__(self):
        self.epoch, self.rng = -1, random.Random(0)

    def __call__(self, items):
        self.epoch += 1
        return [(n, self.rng.random()) for n in random.Random(self.epoch).sample(items, len(items))]


class Staged(data.IterableDataset):
    def __init__(self):
        self.pipeline = [{"stages": [functools.partial(Shuffle().__call__)]}]

    def __iter__(self):
        return iter(self.pipeline[0]["stages"][0](range(6)))


class ByClass:
    def __init__(self):
        self.rows = {str(label): [label, label + 300] for label in range(300)}
        self.arrays, self.rng = [np.arange(3), np.arange(3, 9)], np.random.default_rng(0)

    def __iter__(self):
        for row in (*self.rows.values(), self.arrays, *self.arrays):
            self.rng.shuffle(row)
        return iter([*(row[0] for row in self.rows.values()), *self.arrays[0].tolist()])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ap.DataLoader(Staged(), None),
        lambda: ap.DataLoader(Staged(), None, num_workers=1, persistent_workers=True),
        lambda: ap.DataLoader(range(600), None, sampler=ByClass()),
    ],
)
@pytest.mark.parametrize("step", [0, 2])
def test_what_a_dataset_or_a_sampler_keeps_from_epoch_to_epoch_is_in_the_state(make, step):
    with make() as whole, make() as saved, make() as resumed:
        epochs = [list(iter(whole)) for _ in range(4)]
        resumed.load_state_dict(state_at(saved, 2, step)[0])
        assert [list(resumed), list(resumed)] == [epochs[2][step:], epochs[3]]


class Repeats(ap.DataLoader):
    """As subclasses of torch's are written."""

    def __init__(self, *args):
        self.epoch = 7
        super().__init__(*args)

    def reset(self):
        self.iterator = self._get_iterator()


def test_a_subclass_may_have_its_own_epoch_and_make_its_own_iterator():
    loader, resumed = Repeats(range(9), None, True), Repeats(range(9), None, True)
    loader.reset()
    next(loader.iterator)
    resumed.load_state_dict(loader.state_dict())
    assert (list(resumed), loader.epoch) == (list(loader.iterator), 7)


class Endless(data.Sampler):
    def __iter__(self):
        return (np.random.randint(9) for _ in itertools.count())


def test_a_state_stays_bounded_if_the_sampler_and_the_trainer_share_a_generator():
    loader = ap.DataLoader(range(9), None, sampler=Endless())
    for _ in itertools.islice(loader, 3000):
        np.random.rand()
    state = loader.state_dict()
    assert len(json.dumps(state)) < 5 << 20
    loader.load_state_dict(state)
    with pytest.raises(ap.StateError, match="a generator of its own"):
        iter(loader)


def test_a_damaged_or_foreign_state_is_refused():
    loader = ap.DataLoader(range(9), shuffle=True)
    state, _ = state_at(loader, 0, 2)
    text, pipeline = state["cursor"], ap.source(range(9)).loader()
    flipped = text[:50] + "AB"[text[50] == "A"] + text[51:]
    for bad in (text[:-8], flipped):
        with pytest.raises(ap.StateError, match="damaged"):
            loader.load_state_dict(state | {"cursor": bad})
    for bad in (state | {"delivered": 3}, pipeline.state_dict(), {}, []):
        with pytest.raises(ap.StateError):
            loader.load_state_dict(bad)
    with pytest.raises(ap.StateError):
        pipeline.load_state_dict(state)


LIGHTNING = """
    import logging, random, sys, warnings, lightning as L, torch, asyncpipe as ap
    from lightning.pytorch.callbacks import ModelCheckpoint

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    class Rows:
        __len__ = lambda self: 6
        __getitem__ = lambda self, n: n + random.random()

    class Stream(torch.utils.data.IterableDataset):
        __iter__ = lambda self: (n + random.random() for n in random.sample(range(6), 6))

    class Model(L.LightningModule):
        def training_step(self, batch):
            seen.append(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD([torch.ones(1, requires_grad=True)])

    def fit(name, make, every, step):
        seen.clear()
        L.seed_everything(step, workers=False)
        saving = ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=every)
        L.Trainer(
            accelerator="cpu", max_epochs=3, logger=False, enable_progress_bar=False,
            enable_model_summary=False, enable_checkpointing=not step,
            callbacks=[] if step else [saving],
        ).fit(Model(), make(), ckpt_path=f"{name}/step={step}.ckpt" if step else None)
        return list(seen)

    seen = []
    every, steps = (1, (1, 3, 5)) if sys.argv[1] == "within" else (None, (3, 6))
    for name, make in {
        "rows": lambda: ap.DataLoader(Rows(), 2, True),
        "workers": lambda: ap.DataLoader(Rows(), 2, True, num_workers=2),
        "kept": lambda: ap.DataLoader(Rows(), 2, True, num_workers=2, persistent_workers=True),
        "stream": lambda: ap.DataLoader(Stream(), 2),
        "stream in a worker": lambda: ap.DataLoader(Stream(), 2, num_workers=1),
    }.items():
        whole = fit(name, make, every, 0)
        for step in steps:
            if fit(name, make, every, step) != whole[step:]:
                print(name, step, len(seen))
    print(len(whole))
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["within", "between"])
def test_lightning_resumes_a_shuffle_within_and_between_epochs(tmp_path, where):
    assert run_script(tmp_path, LIGHTNING, where) == "9\n"


AFTER_FIT = """
    import gc, logging, warnings, lightning as L, torch, asyncpipe as ap

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    class Stream(torch.utils.data.IterableDataset):
        __iter__ = lambda self: iter(range(6))

    class Model(L.LightningModule):
        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            self.weight = torch.ones(1, requires_grad=True)
            return torch.optim.SGD([self.weight])

    loader, resumed = ap.DataLoader(Stream(), None), ap.DataLoader(Stream(), None)
    L.Trainer(accelerator="cpu", max_steps=2, barebones=True).fit(Model(), loader)
    gc.collect()
    resumed.load_state_dict(loader.state_dict())
    print(*resumed)
"""


@pytest.mark.slow
def test_a_state_taken_after_fit_still_has_the_batch_that_lightning_read_ahead(tmp_path):
    assert run_script(tmp_path, AFTER_FIT) == "2 3 4 5\n"
