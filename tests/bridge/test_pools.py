"""Stages on pools that are not ours: any executor, and a real Ray on loopback."""

import asyncio
import os
import pickle
import random
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from helpers import record, settle
from rays import ray_on_loopback

import asyncpipe as ap
from asyncpipe.adapters.ray import RayPool

# Ray leaves its logs open, and polls its own processes.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def ray():
    with ray_on_loopback() as folder:
        import ray

        with pytest.raises(ValueError, match=r"ray\.init"):
            RayPool()
        context = ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        assert context.address_info["node_ip_address"] == "127.0.0.1"
        yield ray
        ray.shutdown()


@pytest.fixture(params=["processes", pytest.param("ray", marks=pytest.mark.slow)])
def pool(request):
    if request.param == "ray":
        request.getfixturevalue("ray")
        yield RayPool()
    else:
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            yield pool


def noisy(executor):
    def augment(n):
        return n, ap.rng().random(), random.random(), np.random.rand()

    return ap.source(range(60)).shuffle().map(augment, executor=executor).batch(8)


def test_the_order_the_seeds_and_the_states_are_those_of_our_own_workers(pool):
    with noisy("process").loader(seed=4) as ours, noisy(pool).loader(seed=4) as theirs:
        _, items, states = record(ours)
        assert record(theirs)[1:] == (items, states)
        assert list(theirs) == list(ours)
        theirs.load_state_dict(states[3])
        assert record(theirs)[1] == items[3:]


def test_arrays_can_be_changed_and_values_are_built_once_in_a_worker(pool):
    token = ap.per_worker(lambda: os.urandom(8))
    pipe = ap.source(range(40)).map(lambda n: (os.getpid(), token(), np.zeros(9)), executor=pool)
    with pipe.loader() as loader:
        results = list(loader) + list(loader)
    assert len({pid for pid, *_ in results}) == len({(pid, made) for pid, made, _ in results})
    assert all(array.flags.writeable for *_, array in results)


def test_a_change_between_epochs_reaches_the_workers_and_their_values_are_kept(pool):
    token, table = ap.per_worker(lambda: os.urandom(8)), np.zeros(100_000)
    pipe = ap.source(range(9)).map(lambda _: (os.getpid(), token(), table[-1]), executor=pool)
    with pipe.loader() as loader:
        epochs = [list(loader) for table[-1] in (1, 2)]
    assert [{value for *_, value in epoch} for epoch in epochs] == [{1}, {2}]
    made = {result[:2] for epoch in epochs for result in epoch}
    assert len(made) == len(dict(made))


def test_errors_name_the_sample(pool):
    class PickyError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail(n):
        if n == 3:
            raise PickyError(1, 2)
        return threading.Lock() if n == 5 else n

    errors = []
    assert list(ap.source(range(7)).map(fail, executor=pool, on_error=errors.append)) == [
        0,
        1,
        2,
        4,
        6,
    ]
    assert [(type(e), e.origin.index) for e in errors] == [(ap.StageError, 3), (ap.WorkerError, 5)]
    assert isinstance(errors[0].__cause__, PickyError)


def test_a_slow_consumer_stops_the_tasks(pool):
    async def main():
        pipe = ap.source(range(10**6)).map(lambda n: bytes(1 << 20), executor=pool)
        async with pipe.loader(memory=32 << 20) as loader:
            items = aiter(loader)
            await anext(items)
            return await settle(lambda: loader.stats()["map(<lambda>)"].items)

    assert asyncio.run(main()) < 40


@pytest.mark.slow
def test_ray_loses_nothing_with_a_worker_and_names_a_deadly_sample(ray, tmp_path):
    def crash(n):
        if n == 20 or (n == 7 and not (tmp_path / "crashed").exists()):
            (tmp_path / "crashed").touch()
            os._exit(1)
        return n

    errors = []
    pipe = ap.source(range(30)).map(crash, executor=RayPool(), on_error=errors.append)
    assert list(pipe) == [n for n in range(30) if n != 20]
    assert [(type(error), error.origin.index) for error in errors] == [(ap.WorkerError, 20)]


@pytest.mark.slow
def test_a_ray_pool_is_an_executor_with_rays_options(ray):
    pool = pickle.loads(pickle.dumps(RayPool(num_cpus=0.5)))
    assert pool.submit(lambda a, b: a - b, 5, b=3).result() == 2
    granted = pool.submit(lambda: ray.get_runtime_context().get_assigned_resources())
    assert granted.result() == {"CPU": 0.5}
    with pytest.raises(ValueError, match=r"no room.*GPU"):
        RayPool(num_gpus=1)
    with pytest.raises(ValueError, match="cores"):
        RayPool(cores=1)


def test_a_broken_pool_is_an_error_that_cannot_be_skipped():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pipe = ap.source([1]).map(os._exit, executor=pool, on_error="skip")
        with pytest.raises(ap.WorkerError, match=r"_exit.' failed.*executor=\"process\""):
            list(pipe)


def test_an_executor_in_this_process_leaves_its_generators_alone():
    class AtOnce(Executor):
        def submit(self, fn, /, *args, **kwargs):
            future = Future()
            future.set_result(fn(*args, **kwargs))
            return future

    before = random.getstate()
    assert list(ap.source(range(5)).map(str, executor=AtOnce())) == list("01234")
    assert random.getstate() == before
