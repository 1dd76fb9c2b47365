"""Real jobs on gloo. Those that need nothing of torchrun itself share a cheaper launcher."""

import contextlib
import json
import os
import signal
import subprocess
import textwrap

import psutil
import pytest
from helpers import LOOPBACK, eventually, run_ranks, script, torchrun, write_shards
from launcher import Launcher

import asyncpipe as ap

START = """
import asyncio, json, os, sys, time
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp

rank, out = int(os.environ["RANK"]), {}

def case(fn):
    try:
        out[fn.__name__] = fn()
    except ap.Error as error:
        out[fn.__name__] = f"{type(error).__name__}: {error}"
    if dist.is_initialized():
        dist.barrier()

def flagged(dataset):
    return [[batch, dataset.is_padding] for batch in dataset]
"""
END = """
with open(f"{rank}.json", "w") as file:
    json.dump(out, file)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
"""
IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint"]
COUNTS = [40, 9, 31, 22, 57, 14, 26]


def job(source, init=True):
    return START + 'dist.init_process_group("gloo")\n' * init + textwrap.dedent(source) + END


TRAINING = """
def decode(sample):
    pixels = torch.tensor(list(sample["bin"][:8])) / 255 + ap.rng().normal()
    return {"key": sample["__key__"], "x": pixels, "y": torch.tensor([float(sample["cls"])])}

samples = ap.files("shards").shuffle().read_tar().shuffle(16).filter(lambda s: int(s["cls"]) % 3)
pipe = samples.map(decode).batch(4).collate()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

def train(batch):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
    optimizer.step()
"""

CASES = (
    TRAINING
    + """
def epochs(dataset):
    seen = [[], []]
    for epoch in seen:
        for batch in dataset:
            train(batch)
            epoch.append([batch["key"], dataset.is_padding])
    return {"epochs": seen, "skipped": dataset.stats()["uneven"].skipped}

@case
def pad():
    return epochs(pipe.to_torch())

@case
def drop():
    return epochs(pipe.to_torch(uneven="drop"))

@case
def allow():
    return [batch["key"] for batch in pipe.to_torch(uneven="allow")]

# Ranks 0, 1 and 2 have 2, 4 and 6 of these.
LOPSIDED = ap.source(range(18)).filter(lambda n: n // 3 < 2 * (n % 3 + 1))

@case
def on_the_trainers_loop():
    async def steps(uneven):
        async with LOPSIDED.to_torch(uneven=uneven) as dataset:
            return [dist.barrier() or n async for n in dataset]
    return [asyncio.run(steps(uneven)) for uneven in ("pad", "drop")]

@case
def breaks():
    found = []
    for uneven in ("pad", "drop"):
        dataset = LOPSIDED.to_torch(uneven=uneven)
        found.append([next(iter(dataset)) for _ in range(20)][-1:] + list(dataset))
    return found

@case
def one_shot_iterator():
    return flagged(ap.source(iter(range(7))).batch(1).to_torch())

@case
def wrong_len():
    class Guess:
        __len__ = lambda self: 3
        __iter__ = lambda self: iter(range(7))
    return list(ap.source(Guess()).to_torch())

@case
def long_pause():
    dataset = ap.source(range(999)).filter(bool).batch(9).to_torch(uneven="drop", rank_timeout=2)
    steps = 0
    for steps, _ in enumerate(dataset, 1):
        time.sleep(3 * (steps == 2 and rank == 0))
        dist.barrier()
    return steps

@case
def resumed_in_padding():
    dataset = LOPSIDED.to_torch()
    steps = iter(dataset)
    for _ in range(3):
        next(steps)
    states = dataset.gather_state_dicts()
    assert states[rank] == dataset.state_dict()
    again = LOPSIDED.to_torch()
    again.load_state_dict(states)
    return [[[n, dataset.is_padding] for n in steps], flagged(again)]

@case
def seeds():
    return list(LOPSIDED.to_torch(seed=rank))

@case
def plans():
    return list(LOPSIDED.batch(2 + (rank == 2)).to_torch())

@case
def epochs_differ():
    dataset = LOPSIDED.to_torch()
    dataset.set_epoch(rank)
    return list(dataset)

@case
def own_files():
    return list(ap.files([f"shards/{rank}.tar"]).read_tar().to_torch())

@case
def own_order():
    return list(ap.source([rank, *range(3, 9), *{0, 1, 2} - {rank}]).to_torch())

@case
def divides_itself():
    return list(ap.source(lambda: iter(range(rank, 30, 3))).to_torch())

@case
def empty():
    return list(ap.source(range(9)).filter(lambda n: n % 3 != 1).to_torch())

@case
def alone():
    return None if rank else list(ap.source(range(9)).to_torch(rank_timeout=1))

@case
def one_fails():
    failing = ap.source(range(900)).filter(lambda n: 1 / (n - 601))
    return list(failing.to_torch(uneven="drop"))

@case
def one_stops():
    global steps
    steps = iter(ap.source(range(3000)).filter(bool).to_torch(uneven="drop", rank_timeout=2))
    return next(steps) if rank == 1 else list(steps)

@case
def undivided():
    return LOPSIDED.to_torch(shard=False).gather_state_dicts()

@case
def afterwards():
    return list(LOPSIDED.to_torch())
"""
)


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(Launcher()) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def three_ranks(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    kept = shards_in(folder)
    ranks = launcher.run(folder, job(CASES), 3, IMPORTS)
    return {name: [out[name] for out in ranks] for name in ranks[0]} | {"kept": kept}


def shards_in(folder):
    (folder / "shards").mkdir()
    return sorted(key for key in write_shards(folder / "shards", COUNTS) if int(key[2:]) % 3)


def test_ddp_takes_equal_steps_and_sees_each_sample_once(three_ranks):
    orders = []
    for epoch in zip(*(out["epochs"] for out in three_ranks["pad"]), strict=True):
        assert len({len(steps) for steps in epoch}) == 1
        orders.append([k for steps in epoch for keys, pad in steps for k in keys if not pad])
        assert sorted(orders[-1]) == three_ranks["kept"]
        assert sorted({steps[-1][1] for steps in epoch}) == [False, True]
        for steps in epoch:
            real = [keys for keys, padding in steps if not padding]
            assert [keys for keys, _ in steps] == (real * 9)[: len(steps)]
    assert orders[0] != orders[1]


def test_drop_stops_with_the_shortest_and_counts_the_rest(three_ranks):
    for padded, cut in zip(three_ranks["pad"], three_ranks["drop"], strict=True):
        dropped = 0
        for epoch in (0, 1):
            real = [[s for s in out["epochs"][epoch] if not s[1]] for out in three_ranks["pad"]]
            shortest = min(map(len, real))
            assert cut["epochs"][epoch] == padded["epochs"][epoch][:shortest]
            dropped += sum(not padding for _, padding in padded["epochs"][epoch][shortest:])
        assert cut["skipped"] == dropped


def test_allow_gives_each_rank_just_its_own(three_ranks):
    assert len({len(steps) for steps in three_ranks["allow"]}) > 1
    assert sorted(k for s in three_ranks["allow"] for b in s for k in b) == three_ranks["kept"]


PADDED = [[0, 3, 0, 3, 0, 3], [1, 4, 7, 10, 1, 4], [2, 5, 8, 11, 14, 17]]


def test_agreement_goes_on_while_a_collective_holds_the_loop(three_ranks):
    assert three_ranks["on_the_trainers_loop"] == [[steps, steps[:2]] for steps in PADDED]


def test_passes_that_all_ranks_leave_early_do_no_harm(three_ranks):
    assert three_ranks["breaks"] == [[s[:1] + s, s[:1] + s[:2]] for s in PADDED]


def test_sources_that_cannot_be_reread_or_counted_are_padded(three_ranks):
    assert three_ranks["one_shot_iterator"][1] == [[[1], False], [[4], False], [[1], True]]
    assert three_ranks["wrong_len"] == [[0, 3, 6], [1, 4, 1], [2, 5, 2]]


def test_a_trainers_own_pause_is_no_timeout(three_ranks):
    assert three_ranks["long_pause"] == [37] * 3


def test_a_state_from_the_padding_resumes(three_ranks):
    for rank, (went_on, resumed) in enumerate(three_ranks["resumed_in_padding"]):
        assert went_on == resumed == [[PADDED[rank][n], n >= 2 * rank + 2] for n in (3, 4, 5)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("seeds", ["seed: rank 0 has 0, but rank 1 has 1", "same seed"]),
        ("plans", ["stage 3: rank 0 has batch(2), but rank 2 has batch(3)"]),
        ("epochs_differ", ["differ in epoch", "set_epoch()"]),
        ("own_files", ["differ in input 0", "shard=False"]),
        ("own_order", ["its items, in order", "sort what glob"]),
        ("divides_itself", ["divides itself by rank", "shard=False"]),
        ("undivided", ["shard=False", "its own state_dict()"]),
        ("empty", ["Rank 1 of 3 has no data", 'uneven="allow"']),
    ],
)
def test_every_rank_is_told_what_to_change(three_ranks, name, words):
    for message in three_ranks[name]:
        assert message.startswith("RankError")
        assert all(word in message for word in words), message


def test_no_rank_waits_for_ever(three_ranks):
    assert "waited 1 s for rank 1 and 1 more" in three_ranks["alone"][0]
    assert "shard=False" in three_ranks["alone"][0]
    assert "ZeroDivisionError" in three_ranks["one_fails"][1]
    assert all("Rank 1 left" in three_ranks["one_fails"][rank] for rank in (0, 2))
    assert all(str(three_ranks["one_stops"][rank]).startswith("RankError") for rank in (0, 2))
    assert three_ranks["afterwards"] == PADDED


@pytest.mark.slow
def test_groups_and_checkpoints_across_world_sizes(launcher, tmp_path):
    kept = shards_in(tmp_path)
    common = TRAINING + "keys = samples.map(lambda s: s['__key__']).batch(2)\n"
    saving = """
@case
def grouped():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    dataset = keys.to_torch(group=groups[rank % 2])
    return [flagged(dataset), [state["rank"] for state in dataset.gather_state_dicts()]]

@case
def by_hand():
    return flagged(keys.to_torch(rank=rank // 2, world_size=2))

@case
def before():
    dataset = keys.to_torch()
    steps = iter(dataset)
    first = [next(steps) for _ in range(5)]
    state = {"all": dataset.checkpointable(), "any": dataset, f"own{rank}": dataset}
    dcp.save(state, checkpoint_id="checkpoint")
    rest = [batch for batch in steps if not dataset.is_padding]
    for name in ("any", f"own{rank}"):
        again = keys.to_torch()
        dcp.load({name: again}, checkpoint_id="checkpoint")
        assert [batch for batch in again if not again.is_padding] == rest, name
    return first
"""
    four = launcher.run(tmp_path, job(common + saving), 4, IMPORTS)
    assert four[0]["grouped"] == four[1]["grouped"] == [four[0]["by_hand"], [0, 1]]
    assert four[2]["grouped"] == four[3]["grouped"] == [four[3]["by_hand"], [0, 1]]
    halves = four[0]["by_hand"] + four[2]["by_hand"]
    assert sorted(key for batch, padding in halves for key in batch if not padding) == kept

    loading = """
dataset = keys.to_torch()
dcp.load({"all": dataset.checkpointable()}, checkpoint_id="checkpoint")
out = flagged(dataset)
"""
    three = launcher.run(tmp_path, job(common + loading), 3, IMPORTS)
    assert len({len(steps) for steps in three}) == 1
    batches = [batch for out in four for batch in out["before"]]
    batches += [batch for steps in three for batch, padding in steps if not padding]
    assert sorted(key for batch in batches for key in batch) == kept


@pytest.mark.slow
def test_torchrun_alone_is_enough(tmp_path):
    source = "out = flagged(ap.source(range(5)).filter(lambda n: True).to_torch())"
    ranks = run_ranks(tmp_path, job(source, init=False), 2)
    assert ranks == [[[0, False], [2, False], [4, False]], [[1, False], [3, False], [1, True]]]


@pytest.mark.slow
def test_a_restarted_job_meets_again(tmp_path):
    """Rank 0 is ended while it waits in the second loop, and its line stays in the store."""
    source = """
        dataset = ap.source(range(5)).filter(lambda n: True).to_torch(rank_timeout=30)
        out = [list(dataset)]
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and rank == 1:
            time.sleep(2)
            os._exit(1)
        out.append(list(dataset))
    """
    ranks = run_ranks(tmp_path, job(source, init=False), 2, options=["--max-restarts=1"])
    assert ranks == [[[0, 2, 4]] * 2, [[1, 3, 1]] * 2]


RESUMABLE = (
    TRAINING
    + """
dataset = pipe.to_torch(seed=3)
out = {"steps": 0}
if os.path.exists("checkpoint"):
    saved = torch.load("checkpoint", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    dataset.load_state_dict(saved["data"])
for epoch in range(dataset.epoch, 3):
    for step, batch in enumerate(dataset):
        train(batch)
        out["steps"] += 1
        if sys.argv[1:] and (epoch, step) == (1, 5):
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saved["data"] = dataset.gather_state_dicts()
            if rank == 0:
                torch.save(saved, "checkpoint")
        if sys.argv[1:] and (epoch, step) == (1, 8):
            open(f"waiting{rank}", "w").close()
            time.sleep(100)
out["weights"] = [p.detach().numpy().tobytes().hex() for p in model.parameters()]
"""
)


@pytest.mark.slow
def test_a_killed_job_ends_with_the_same_weights(tmp_path):
    shards_in(tmp_path)
    undisturbed = run_ranks(tmp_path, job(RESUMABLE), 2)
    command = [*torchrun(tmp_path, job(RESUMABLE), 2), "wait"]
    with psutil.Popen(command, cwd=tmp_path, env=os.environ | LOOPBACK) as agent:
        try:
            eventually(lambda: len(list(tmp_path.glob("waiting*"))) == 2, 60)
        finally:
            for process in [agent, *agent.children()]:
                process.kill()
    resumed = run_ranks(tmp_path, job(RESUMABLE), 2)
    assert resumed[0]["weights"] == undisturbed[0]["weights"]
    assert 0 < resumed[0]["steps"] < undisturbed[0]["steps"] * 2 / 3


def test_workers_outlast_a_sigterm_to_the_group(tmp_path):
    source = """
        import json, os, signal, time
        asked, seen = [], []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(len(seen)))
        pipe = ap.source(range(10**6)).map(
            lambda n: (time.sleep(0.01), n, os.getpid())[1:], executor="process", concurrency=1
        )
        with pipe.loader() as loader:
            for item in loader:
                if not seen:
                    print(item[1], flush=True)
                seen.append(item)
                if asked and len(seen) > asked[0] + 100:
                    break
            print(json.dumps([seen, loader.state_dict()["delivered"]]))
    """
    command = script(tmp_path, source)
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as trainer:
        worker = int(trainer.stdout.readline())
        os.killpg(trainer.pid, signal.SIGTERM)
        os.kill(worker, signal.SIGTERM)  # As a scheduler does, which signals the whole cgroup.
        seen, delivered = json.loads(trainer.stdout.read())
    assert trainer.returncode == 0
    assert seen == [[n, worker] for n in range(delivered)]
    assert not psutil.pid_exists(worker)


@pytest.mark.parametrize(
    ("uneven", "expected"),
    [
        ("pad", [[[0, 3], [6]], [[1, 4], [1, 4]], [[2, 5], [2, 5]]]),
        ("drop", [[[0, 3]], [[1, 4]], [[2, 5]]]),
    ],
)
def test_ranks_without_a_group_even_their_steps_from_a_listing(tmp_path, uneven, expected):
    for number in range(7):
        (tmp_path / f"{number}.txt").write_text(str(number))
    pipe = ap.files(f"{tmp_path}/*.txt").read_bytes().map(int).batch(2)
    ranks = [pipe.to_torch(rank=rank, world_size=3, uneven=uneven) for rank in range(3)]
    assert [list(dataset) for dataset in ranks] == expected
