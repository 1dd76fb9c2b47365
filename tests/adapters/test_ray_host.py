"""`RayHost`, on a real cluster on loopback: the trainer's node, and a node that only has CPUs."""

import asyncio
import contextlib
import itertools
import os
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from helpers import collect, eventually, has_ended, plain, record, settle, shard_bytes
from rays import ray_on_loopback

import asyncpipe as ap
from asyncpipe.adapters.ray import RayHost
from asyncpipe.adapters.ray.actor import HostActor

# Ray leaves its logs open, and polls its own processes.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning"),
]

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
# So that the cluster notices a dead node in seconds.
HEALTH = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 5,
}


@pytest.fixture(scope="module")
def cluster():
    with ray_on_loopback():
        import ray
        from ray.cluster_utils import Cluster

        with pytest.raises(ValueError, match=r"ray\.init"):
            RayHost()
        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False, _system_config=HEALTH, **NODE)
            ray.init(cluster.address, log_to_driver=False, _node_ip_address="127.0.0.1")
            cluster.add_node(num_cpus=2, **NODE)
            assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def processes_of(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [raylet, *raylet.children(recursive=True)]


def free_cpus():
    import ray

    return ray.available_resources().get("CPU", 0)


@contextlib.contextmanager
def reserved_by_a_loader(cores):
    with ap.source([0]).loader(host=RayHost(cores)) as loader:
        assert list(loader) == [0]
        yield


def augmented(sample):
    return np.full(20_000, np.random.randint(1000) + int(sample["cls"]))


def shards(server, count=40):
    urls = [server.put(f"{n}.tar", shard_bytes(n, count)) for n in range(3)]
    samples = ap.files(urls).shuffle().read_tar().shuffle(10)
    return samples.map(augmented, executor="process").batch(2).collate()


def test_it_reads_the_store_from_the_other_node_and_gives_the_same(cluster, server):
    pipe, readers = shards(server, 8), set()
    with pipe.to_torch(host="here") as here:
        expected = [record(here)[1:] for _ in range(2)]

    def note_readers(request):
        sockets = (each for each in psutil.net_connections() if each.raddr and each.pid)
        readers.update(each.pid for each in sockets if each.raddr.port == server.server_port)

    server.fault = note_readers
    with pipe.to_torch(host=RayHost()) as dataset:
        assert "on a Ray cluster" in dataset.graph()
        assert [record(dataset)[1:] for _ in range(2)] == expected
        items, states = expected[1]
        dataset.load_state_dict(states[5])
        assert plain([batch.add_(1).sub_(1) for batch in dataset]) == items[5:]
        assert dataset.stats()["collate"].items == 12 + 12 + 7
        (node,) = cluster.worker_nodes
        (reader,) = (each for each in processes_of(node) if each.pid in readers)
        assert readers == {reader.pid}
        family = [reader, *reader.children(recursive=True)]
    eventually(lambda: all(map(has_ended, family)), 10)


def test_the_tests_hosts_do_not_yield_to_other_tests(cluster):
    with ap.source([0]).map(os.nice).loader(host=RayHost()) as loader:
        assert list(loader) == [os.nice(0)]


def test_origins_and_a_changed_run_are_those_of_the_callers_process(cluster):
    def run(size, names, host, state=None, steps=None):
        documents = ap.source([[n] * (1 + n % 5) for n in range(1, 60)]).shuffle()
        rows = ap.mix(dict.fromkeys(names, documents)).pack(8, buffer=6, pad=0).shuffle(4)
        with rows.batch(size).collate(to="numpy").loader(host=host) as loader:
            if state is not None:
                loader.load_state_dict(state, allow=("mix", "batch"))
            seen = [(plain(batch), loader.origins) for batch in itertools.islice(loader, steps)]
            return seen, loader.state_dict()

    first, state = run(2, "ab", RayHost(), steps=5)
    rest, _ = run(3, "abc", RayHost(), state)
    assert first == run(2, "ab", "here", steps=5)[0]
    assert rest == run(3, "abc", "here", state)[0]
    given = [(each.name, each.index) for _, origins in first + rest for each in origins]
    assert sorted(given) == list(itertools.product("abc", range(59)))


def test_only_a_few_batches_are_ahead(cluster):
    with ap.source(range(10**6)).batch(10).loader(host=RayHost(ahead=3)) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: loader.stats()["batch"].items >= 1 + 3 + 3)
        # The one in hand, the queue's four, and two each being read, in a message and in the host.
        # Batches as small as these count for a quarter.
        made = asyncio.run(settle(lambda: loader.stats()["batch"].items))
        assert made <= 1 + 4 * (4 + 2 * (1 + 3 + 1))


def test_errors_warnings_logs_lengths_and_drains_work(cluster, tmp_path, caplog):
    def check(data):
        if data == b"1":
            warnings.warn("mind this", UserWarning, stacklevel=1)
        return 1 // int(data)

    for n in range(3):
        (tmp_path / f"{n}").write_bytes(b"%d" % n)
    files = ap.files(tmp_path).read_bytes()
    with files.map(check).loader(host=RayHost()) as loader:
        assert len(loader) == 3
        with pytest.raises(ap.StageError) as caught, warnings.catch_warnings(action="ignore"):
            list(loader)
    assert (type(caught.value.__cause__), caught.value.origin.url) == (
        ZeroDivisionError,
        f"{tmp_path}/0",
    )

    with pytest.warns(UserWarning, match="mind this"):
        assert asyncio.run(collect(files.map(check, on_error="skip").loader(host=RayHost()))) == [
            1,
            0,
        ]
    assert "Skipped. Stage 'map(check)'" in caplog.text

    async def drained():
        async with ap.source(itertools.count).loader(host=RayHost()) as loader:
            return [(n, await loader.drain())[0] async for n in loader]

    got = asyncio.run(drained())
    assert got == list(range(len(got))) != []


def test_more_loaders_than_the_cluster_has_cores_for_do_not_wait_for_each_other(cluster):
    loaders = [ap.source([n]).loader(host=RayHost()) for n in range(4)]
    assert [list(loader) for loader in loaders] == [[0], [1], [2], [3]]
    for loader in loaders:
        loader.close()


@pytest.mark.parametrize(("asked", "reserved"), [(None, 1), (2, 2)])
def test_it_reserves_the_cores_that_it_is_given_or_half_of_the_cpu_nodes(cluster, asked, reserved):
    eventually(lambda: free_cpus() == 3, 30)
    with ap.source([0]).loader(host=RayHost(asked)) as loader:
        assert list(loader) == [0]
        eventually(lambda: free_cpus() == 3 - reserved, 30)


def test_a_slow_start_on_the_last_free_core_is_not_begun_again(cluster, monkeypatch, caplog):
    class Slow(HostActor):
        def __init__(self, cores):
            time.sleep(4)
            super().__init__(cores)

    eventually(lambda: free_cpus() == 3, 30)
    with reserved_by_a_loader(2):
        eventually(lambda: free_cpus() == 1, 30)
        monkeypatch.setattr("asyncpipe.adapters.ray.host.HostActor", Slow)
        monkeypatch.setattr("asyncpipe.adapters.ray.host._PLACED_WITHIN_SECONDS", 1.0)
        with ap.source([0]).loader(host=RayHost()) as loader:
            assert list(loader) == [0]
    assert caplog.text.count("Ray has not started the host yet") == 1


def test_it_shares_cores_if_others_took_the_free_ones_first(cluster, monkeypatch):
    import ray

    eventually(lambda: free_cpus() == 3, 30)
    with ap.source([0]).loader(host=RayHost()) as loader:
        with reserved_by_a_loader(2), reserved_by_a_loader(1):
            eventually(lambda: free_cpus() == 0, 30)
            stale, current = [{"CPU": 1}], ray.available_resources
            monkeypatch.setattr(
                ray, "available_resources", lambda: stale.pop() if stale else current()
            )
            monkeypatch.setattr("asyncpipe.adapters.ray.host._PLACED_WITHIN_SECONDS", 1.0)
            assert list(loader) == [0]
            assert not stale
        # Its first request is withdrawn, or that would now take one of these.
        with reserved_by_a_loader(2), reserved_by_a_loader(1):
            assert list(loader) == [0]


def test_it_keeps_off_a_node_with_a_gpu_unless_it_is_placed_there(cluster):
    def runs_on(node, host):
        with ap.source([0]).map(lambda _: psutil.Process().pid).loader(host=host) as loader:
            return next(iter(loader)) in {each.pid for each in processes_of(node)}

    (plain_node,) = cluster.worker_nodes
    gpu_node = cluster.add_node(num_cpus=2, num_gpus=1, resources={"marked": 1}, **NODE)
    try:
        assert runs_on(plain_node, RayHost())
        assert runs_on(gpu_node, RayHost(resources={"marked": 1}))
    finally:
        cluster.remove_node(gpu_node)


def test_two_ranks_get_what_they_would_here(cluster, server):
    pipe = shards(server, 6)
    ranks = [{"rank": rank, "world_size": 2, "uneven": "allow"} for rank in range(2)]
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(pipe.to_torch(host=RayHost(), **rank)) for rank in ranks]
        for dataset, rank in zip(both, ranks, strict=True):
            with pipe.to_torch(host="here", **rank) as here:
                assert plain(list(dataset)) == plain(list(here))


def test_wrong_options_and_a_dataloaders_worker_are_refused(cluster):
    with pytest.raises(ValueError, match="no_such"):
        RayHost(no_such=1)
    with pytest.raises(ValueError, match="Leave out max_restarts="):
        RayHost(max_restarts=3)
    dataset = ap.source(range(3)).to_torch(host=RayHost())
    with pytest.raises(ap.Error, match="can't use a pool or cluster from outside it"):
        list(torch.utils.data.DataLoader(dataset, num_workers=1))


def test_a_lost_node_costs_a_resume_and_no_sample(cluster, server, caplog):
    pipe = shards(server)
    with pipe.to_torch(host="here") as here:
        expected = record(here)[1:]
    (node,) = cluster.worker_nodes
    with pipe.to_torch(host=RayHost()) as dataset:
        items, states = [], [dataset.state_dict()]
        for batch in dataset:
            items.append(batch)
            states.append(dataset.state_dict())
            if len(items) == 10:
                for process in processes_of(node):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                cluster.remove_node(node, allow_graceful=False)
    assert (plain(items), states) == expected
    assert "The host was lost" in caplog.text
    cluster.add_node(num_cpus=2, **NODE)
