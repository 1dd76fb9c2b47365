"""Promise 1: the output does not depend on how the pipeline runs."""

import asyncio
import pickle
import random

import numpy as np
import pytest
from helpers import check_strictly, plain, run_script, write_shards

import asyncpipe as ap


def draw(value):
    return int(ap.rng().integers(2**62))


def augment(sample):
    pixels = np.frombuffer(sample["bin"], np.uint8)
    return pixels + ap.rng().random(len(pixels), np.float32), int(sample["cls"])


def test_the_whole_job_is_the_same_on_every_executor_and_resumes_at_every_step(tmp_path):
    write_shards(tmp_path, [9, 4, 11, 7], size=8)

    def build(on):
        samples = ap.files(tmp_path).shuffle().read_tar().shuffle(5)
        return on.map(samples, augment).batch(4).collate()

    assert [len(labels) for _, labels in check_strictly(build)] == [4] * 7 + [3]


def test_chains_of_stages_are_the_same_fused_or_not():
    def build(on):
        pipe = on.map(ap.source(range(30)), lambda x: x + ap.rng().random())
        pipe = on.filter(pipe, lambda x: ap.rng().random() < 0.7)
        return on.map(pipe, lambda x: x + ap.rng().random()).batch(3).collate(to="numpy")

    assert 3 < len(check_strictly(build)) < 10


@pytest.mark.slow
def test_tuning_changes_nothing():
    def epoch(tune=lambda pipe: pipe, concurrency=None, memory=None):
        pipe = tune(ap.source(range(200))).shuffle()
        pipe = tune(pipe.map(draw, executor="process", concurrency=concurrency))
        with tune(pipe.batch(7)).collate().loader(memory=memory) as loader:
            return plain(list(loader))

    expected = epoch()
    assert epoch(tune=lambda pipe: pipe.prefetch(3)) == expected
    assert epoch(concurrency=1, memory=1) == expected
    assert epoch(concurrency=3) == expected


def test_rng_differs_by_sample_stage_epoch_and_seed():
    pipe = ap.source([0] * 20).map(draw).map(lambda first: (first, draw(0), draw(0)))
    loader = pipe.loader()
    passes = [list(loader), list(loader), list(pipe.loader(seed=1))]
    draws = [number for items in passes for item in items for number in item]
    assert len(set(draws)) == len(draws) == 180


def test_rng_follows_the_sample_and_not_its_position():
    def draws(size):
        return dict(ap.source(range(size)).shuffle().map(lambda x: (x, draw(x))))

    assert draws(10).items() < draws(50).items()


def test_rng_belongs_to_the_call_across_awaits():
    async def twice(value):
        first = draw(value)
        await asyncio.sleep(0.001)
        return first, draw(value)

    source = ap.source(range(40))
    assert list(source.map(twice)) == list(source.map(lambda x: (draw(x), draw(x))))


def test_rng_outside_a_stage_is_an_error():
    assert len(list(ap.source(range(3)).map(draw))) == 3
    with pytest.raises(ap.Error, match="only inside a function"):
        ap.rng()


@pytest.mark.slow
def test_global_generators_in_workers_are_seeded_for_each_sample():
    def use_globals(value):
        import torch  # Late on purpose: the first sample of each worker must be seeded too.

        return random.random(), np.random.random(), torch.rand(()).item()

    def epoch(concurrency):
        return list(
            ap.source(range(24)).map(use_globals, executor="process", concurrency=concurrency)
        )

    alone = epoch(1)
    assert epoch(2) == alone
    assert len({number for item in alone for number in item}) == 72


def test_another_interpreter_gives_the_same_output(tmp_path):
    source = "ap.source(range(40)).shuffle().shuffle(6).map(lambda x: (x, ap.rng().random()))"
    assert run_script(tmp_path, f"print(list({source}))").strip() == str(list(eval(source)))


def test_a_pipeline_pickles_with_its_lambdas():
    pipe = ap.source(range(9)).shuffle().map(lambda x: x * 2).batch(2)
    assert list(pickle.loads(pickle.dumps(pipe))) == list(pipe)
