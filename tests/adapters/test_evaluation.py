"""Hand-written loops on several ranks: padding in evaluation, and epochs that fall out of step."""

import asyncio
import contextlib
import itertools
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import run_script
from launcher import Launcher
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import asyncpipe as ap

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning",
    "ignore:This DataLoader will create",
    "ignore:'set_vital' is deprecated",
)

REAL = [1, 3, 5] * 3
PADDED = [*REAL, 1, 3, 5]


def short_rank(**options):
    """Nine samples, beside the other rank's twelve."""
    return ap.source(range(7)).repeat(3).to_torch(rank=1, world_size=2, **options)


def taken(batches):
    found = []
    for batch in batches:
        found += torch.as_tensor(batch).reshape(-1).tolist()
    return found


BETWEEN = {
    "nothing": lambda dataset: dataset,
    "a DataLoader": lambda dataset: DataLoader(dataset, None),
    "batches": lambda dataset: DataLoader(dataset, 2),
    "a worker": lambda dataset: DataLoader(dataset, None, num_workers=1),
    "workers' batches": lambda dataset: DataLoader(dataset, 2, num_workers=2),
    "a lasting worker": lambda ds: DataLoader(ds, 2, num_workers=1, persistent_workers=True),
    "ours": lambda dataset: ap.DataLoader(dataset, 2),
    "our lasting worker": lambda ds: ap.DataLoader(ds, 2, num_workers=1, persistent_workers=True),
    "a stateful worker": lambda dataset: StatefulDataLoader(dataset, 2, num_workers=1),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gets_each_sample_once_and_training_is_padded(between, mode):
    dataset = short_rank()
    batches = BETWEEN[between](dataset)
    for _ in range(2):
        with mode():
            assert taken(batches) == REAL
        assert taken(batches) == PADDED
    assert dataset.epoch == 4


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("mode", [torch.no_grad, contextlib.nullcontext])
def test_code_that_looks_is_told_which_batches_are_padding(between, mode):
    dataset = short_rank()
    batches = BETWEEN[between](dataset)
    for _ in range(2):
        with mode():
            steps = [(taken([batch]), dataset.is_padding) for batch in batches]
        assert not dataset.is_padding
        size = len(steps[0][0])
        assert [padding for _, padding in steps] == [n >= 9 for n in range(0, 12, size)]
        real = [n for batch, padding in steps if not padding for n in batch]
        assert real == (REAL if mode is torch.no_grad or size == 1 else PADDED[:10])


@pytest.mark.slow
def test_a_spawned_worker_reports_its_padding():
    dataset = short_rank()
    batches = DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")
    assert [dataset.is_padding for _ in batches] == [False] * 5 + [True]
    with torch.no_grad():
        assert taken(batches) == REAL


def test_a_look_in_an_earlier_loop_or_step_does_not_count():
    dataset = short_rank()
    assert sum(dataset.is_padding for _ in dataset) == 3
    with torch.no_grad():
        assert [n for step, n in enumerate(dataset) if step or not dataset.is_padding] == REAL


def test_an_async_loop():
    async def evaluate():
        async with short_rank() as dataset:
            with torch.no_grad():
                return [n async for n in dataset]

    assert asyncio.run(evaluate()) == REAL


@torch.inference_mode()
def predict(model, n):
    return model(torch.tensor([float(n)]))


class Evaluator:
    def step(self, n):
        with torch.no_grad():
            return n

    def run(self, batches):
        return [self.step(n) for n in batches]


def test_gradients_may_be_switched_off_inside_the_loop():
    model, dataset = torch.nn.Linear(1, 1), short_rank()
    for training in (True, False):
        seen = []
        for n in dataset:
            with torch.set_grad_enabled(training):
                model(torch.tensor([float(n)]))
            seen.append(n)
        assert seen == (PADDED if training else REAL)
        assert list(dataset) == PADDED
    assert len([predict(model, n) for n in dataset]) == len(REAL)
    assert Evaluator().run(n for n in dataset) == REAL


class Frozen(torch.nn.Module):
    @torch.inference_mode()
    def forward(self, n):
        return n

    def generate(self, n):
        with torch.no_grad():
            return n


def test_gradients_may_be_switched_off_by_a_method_of_another_object():
    model, parent = Frozen(), torch.nn.ModuleDict({"head": Frozen()})
    bound = model.generate

    def closure(n):
        return model.generate(n)

    assert [model.generate(n) for n in short_rank()] == REAL
    assert [model(n) for n in short_rank()] == REAL
    assert [parent.head.generate(n) for n in short_rank()] == REAL
    assert [bound(n) for n in short_rank()] == REAL
    assert [closure(n) for n in short_rank()] == REAL


def test_gradients_may_be_switched_off_by_a_mapped_function():
    model, seen = Frozen(), []
    assert list(map(model.generate, short_rank())) == REAL
    assert sum(map(lambda n: model(n) + 0, short_rank())) == sum(REAL)  # noqa: C417
    assert [n + 0 for _, n in enumerate(map(model, short_rank()))] == REAL
    results = map(model.generate, short_rank())
    assert list(results) == REAL
    for n in map(model.generate, short_rank()):
        seen.append(n + 0)
    assert seen == REAL
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(model.generate, short_rank())) == REAL
    assert list(map(int, short_rank())) == PADDED


def test_training_may_map_a_frozen_model_over_its_batches():
    weight, teacher, seen = torch.ones((), requires_grad=True), Frozen(), []
    for n in map(teacher.generate, short_rank()):
        (weight * n).backward()
        seen.append(n)
    assert seen == PADDED


def test_training_may_call_a_frozen_model_and_skip_to_its_padding():
    weight, teacher, seen = torch.ones((), requires_grad=True), Frozen(), []
    optimizer = torch.optim.SGD([weight], 0.1)
    for to_skip in (0, 9):
        for step, n in enumerate(short_rank()):
            if step >= to_skip:
                (weight * teacher(n)).backward()
                optimizer.step()
                seen.append(n)
    assert seen == PADDED + PADDED[9:]


def test_training_may_fetch_with_gradients_off():
    @torch.no_grad()
    def encoded(batches):
        yield from batches

    @torch.no_grad()
    def fetch(items):
        return next(items, None)

    weight, seen = torch.ones((), requires_grad=True), []
    for n in encoded(short_rank()):
        (weight * n).backward()
        seen.append(n)
    items = iter(short_rank())
    while (n := fetch(items)) is not None:
        (weight * n).backward()
        seen.append(n)
    assert seen == PADDED * 2


def test_training_that_resumes_in_the_padding_or_skips_to_it_is_padded():
    weight, dataset, seen = torch.ones((), requires_grad=True), short_rank(), []
    state = [dataset.state_dict() for _ in dataset][8]
    for to_skip in (9, 0):
        for step, n in enumerate(dataset):
            if step >= to_skip:
                (weight * n).backward()
                with torch.no_grad():
                    seen.append(n)
        dataset.load_state_dict(state)
    assert seen == PADDED[9:] * 2


def test_evaluation_may_need_gradients_within_a_step():
    seen = []
    with torch.no_grad():
        for n in short_rank():
            with torch.enable_grad():
                (torch.ones((), requires_grad=True) * n).backward()
            seen.append(n)
    assert seen == REAL


def ahead(batches, kind=queue.Queue):
    """A prefetcher, as users write it."""
    items, ready = iter(batches), kind()

    def fetch():
        try:
            for batch in items:
                ready.put(batch)
            ready.put(None)
        except ap.Error as error:
            ready.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    while (batch := ready.get()) is not None:
        if isinstance(batch, ap.Error):
            raise batch
        yield batch


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
@pytest.mark.parametrize("between", ["nothing", "a DataLoader", "a worker"])
def test_another_thread_may_fetch_the_batches(between, kind):
    batches, model = BETWEEN[between](short_rank()), Frozen()
    weight, seen = torch.ones((), requires_grad=True), []
    for n in ahead(batches, kind):
        time.sleep(0.01)
        (weight * model(n)).backward()
        seen.append(n)
    assert seen == PADDED
    with torch.no_grad(), contextlib.nullcontext():
        assert taken(ahead(batches, kind)) == REAL
    assert torch.inference_mode()(taken)(ahead(batches, kind)) == REAL
    assert [model.generate(n) for n in ahead(batches, kind)] == REAL
    assert taken(ahead(batches, kind)) == PADDED


@pytest.mark.parametrize("training", [False, True])
def test_is_padding_is_of_the_batch_in_hand_although_a_thread_reads_ahead(training):
    dataset, weight, flags = short_rank(), torch.ones((), requires_grad=True), []
    with torch.set_grad_enabled(training):
        for n in ahead(dataset):
            if training:
                (weight * n).backward()
            time.sleep(0.05)
            flags.append(dataset.is_padding)
    assert flags == [False] * 9 + [True] * 3


def test_training_is_padded_although_its_fetch_thread_has_gradients_off():
    @torch.no_grad()
    def augmented(batches):
        yield from batches

    weight = torch.ones((), requires_grad=True)
    for batches in (augmented(short_rank()), map(Frozen(), short_rank())):
        assert [n for n in ahead(batches) if not (weight * n).backward()] == PADDED


def test_threads_may_be_chained_and_the_loop_may_be_on_another():
    def slowly(batches):
        return (time.sleep(0.03) or n for n in batches)

    @torch.no_grad()
    def flags(dataset):
        return [dataset.is_padding for _ in slowly(ahead(slowly(ahead(dataset))))]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.no_grad()(taken), ahead(short_rank())).result() == REAL
        assert pool.submit(flags, short_rank()).result() == [False] * 9 + [True] * 3
    assert flags(short_rank()) == [False] * 9 + [True] * 3


def test_a_thread_may_evaluate_while_the_main_one_trains_on_other_data(monkeypatch):
    monkeypatch.setattr("asyncpipe.adapters.evaluation.fetch_thread._PATIENCE", 0.5)
    weight, results = torch.ones((), requires_grad=True), queue.Queue()

    @torch.no_grad()
    def evaluate():
        for n in short_rank():
            results.put(n)

    other = ap.source(itertools.count()).map(lambda n: time.sleep(0.05) or n, concurrency=1)
    with ThreadPoolExecutor(1) as pool, other.loader() as loader:
        evaluation = pool.submit(evaluate)
        for n in loader:
            (weight * n).backward()
            if evaluation.done():
                break
    assert list(results.queue) == REAL


@pytest.mark.parametrize("room", [2, 20])
def test_a_prefetcher_may_be_started_before_other_loops(room):
    weight = torch.ones((), requires_grad=True)

    def started():
        def fetch():
            for n in short_rank():
                ready.put(n)
            ready.put(None)

        ready = queue.Queue(room)
        threading.Thread(target=fetch, daemon=True).start()
        while ready.qsize() < min(room, len(REAL)):
            time.sleep(0.01)
        return iter(ready.get, None)

    first, validation, second = started(), started(), started()
    assert [n for n in first if not (weight * n).backward()] == PADDED
    with torch.no_grad():
        assert taken(validation) == REAL
    assert [n for n in second if not (weight * n).backward()] == PADDED


def test_a_dict_that_the_loops_function_took_from_locals_stays_as_it_was():
    def run(step, rate=0.1):
        settings = locals()
        rate, seen = rate / 2, []
        for n in short_rank():
            step(n)
            seen.append(n)
        assert settings == {"step": step, "rate": 0.1}
        return seen

    weight = torch.ones((), requires_grad=True)
    assert run(torch.no_grad()(lambda n: weight * n)) == REAL
    assert run(lambda n: (weight * n).backward()) == PADDED


def test_a_loops_header_may_collect_the_batches():
    model, weight, seen = Frozen(), torch.ones((), requires_grad=True), []
    for n in list(short_rank()):
        seen.append(model(n) + 0)
    with ThreadPoolExecutor(1) as pool:
        for n in pool.map(int, short_rank()):
            with torch.inference_mode():
                seen.append(n)
    for n in list(short_rank()):
        (weight * model(n)).backward()
        seen.append(n)
    assert seen == REAL * 2 + PADDED


def one_ahead(batches):
    items = iter(batches)
    held = next(items)
    for batch in items:
        yield held
        held = batch
    yield held


@pytest.mark.parametrize("holder", [one_ahead, list, lambda batches: one_ahead(ahead(batches))])
def test_is_padding_is_refused_to_a_loop_that_is_behind_the_fetching(holder):
    dataset = short_rank()
    with pytest.raises(ap.RankError, match="pass it on with the batch"):
        [dataset.is_padding for _ in holder(dataset)]
    flagged = holder((n, dataset.is_padding) for n in dataset)
    assert [padding for _, padding in flagged] == [False] * 9 + [True] * 3


def test_is_padding_may_be_read_late_or_after_the_end():
    dataset, flags = short_rank(), []
    assert [dataset.is_padding for _ in itertools.islice(dataset, 8, None)] == [False] + [True] * 3
    assert not dataset.is_padding
    items, n = iter(dataset), 0
    while n is not None:
        n = next(items, None)
        flags.append(dataset.is_padding)
    assert flags == [False] * 9 + [True] * 3 + [False]


@pytest.mark.slow
def test_other_threads_frames_are_read_safely_while_garbage_is_collected(tmp_path):
    script = f"""
        import gc, os, sys, time
        sys.path[:0] = {sys.path!r}
        import test_evaluation as tests

        gc.freeze()
        gc.set_threshold(5)
        gc.callbacks.append(lambda *_: time.sleep(0))
        sys.setswitchinterval(1e-5)
        for _ in range(5):
            tests.test_threads_may_be_chained_and_the_loop_may_be_on_another()
            tests.test_a_prefetcher_may_be_started_before_other_loops(20)
        gc.callbacks.clear()
        print("survived")
    """
    assert run_script(tmp_path, script).strip() == "survived"


def test_torchdatas_prefetcher():
    def prefetched():
        return nodes.Loader(nodes.Prefetcher(nodes.IterableWrapper(iter(short_rank())), 4))

    with torch.no_grad():
        assert taken(prefetched()) == REAL
    assert taken(prefetched()) == PADDED


def test_an_async_loop_may_fetch_on_a_thread():
    async def evaluate(items):
        seen = []
        with torch.no_grad():
            while (n := await asyncio.to_thread(next, items, None)) is not None:
                seen.append(n)
        return seen

    assert asyncio.run(evaluate(iter(short_rank()))) == REAL


def test_a_thread_does_not_hand_evaluation_a_batch_that_is_partly_padding():
    with torch.no_grad(), pytest.raises(ap.RankError, match="both samples and padding"):
        taken(ahead(DataLoader(short_rank(), 2)))


def test_a_whole_loop_may_run_on_another_thread():
    def train(weight):
        return [n for n in short_rank() if not (weight * n).backward()]

    with ThreadPoolExecutor(1) as pool, torch.no_grad():
        assert pool.submit(train, torch.ones((), requires_grad=True)).result() == PADDED
        assert pool.submit(torch.no_grad()(taken), short_rank()).result() == REAL


@pytest.mark.slow
def test_a_state_from_an_evaluation_does_not_stand_in_for_another_ranks(two_ranks):
    assert two_ranks("in step") == {"in step": [[True, False]] * 2}
    dataset = short_rank()
    with torch.no_grad():
        states = [dataset.state_dict() for _ in dataset]
    dataset.load_state_dict(states[-1])
    with torch.no_grad():
        assert list(dataset) == []
        dataset.load_state_dict(states[-1])
        assert [dataset.is_padding for _ in dataset] == [True] * 3


class Around(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


def test_padding_that_a_worker_hides_in_another_dataset_is_not_guessed():
    dataset = short_rank()
    batches = DataLoader(Around(dataset), None, num_workers=1)
    assert taken(batches) == PADDED
    with pytest.raises(ap.RankError, match="is_padding is not known"):
        [dataset.is_padding for _ in batches]
    with torch.no_grad():
        with pytest.raises(ap.RankError, match='uneven="allow"'):
            list(batches)
        assert taken(DataLoader(Around(dataset), 2)) == REAL


def test_a_source_that_divides_itself_among_workers_gives_everything():
    class Parts(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return iter(range(worker.id, 6, worker.num_workers))

    assert taken(DataLoader(ap.source(Parts()).to_torch(), None, num_workers=2)) == list(range(6))


JOB = """
import itertools, json, time, warnings
from concurrent.futures import ThreadPoolExecutor
import torch, torch.distributed as dist
from torch.utils.data import DataLoader

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
rank, out = dist.get_rank(), {}
PIPES = {
    "sized": ap.source(range(7)).repeat(3),
    "unsized": ap.source(range(7)).filter(lambda n: True).repeat(3),
}
BETWEEN = {"direct": lambda d: d, "worker": lambda d: DataLoader(d, None, num_workers=1)}

def case(name, fn, *args):
    try:
        out[name] = fn(*args)
    except ap.Error as error:
        out[name] = f"{type(error).__name__}: {error}"
    dist.barrier()

def summed(n):
    dist.all_reduce(total := torch.tensor(n))
    return int(total)

@torch.no_grad()
def at_the_end(dataset, batches):
    return summed(sum(1 for _ in batches))

@torch.no_grad()
def each_step(dataset, batches):
    return sum(summed(1) for _ in batches)

@torch.no_grad()
def looking(dataset, batches):
    return sum(summed(int(not dataset.is_padding)) for _ in batches)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1))

def with_buffers(dataset, batches):
    model.train()(torch.ones(2, 1)).sum().backward()
    with torch.no_grad():
        return summed(sum(len(model.eval()(torch.ones(1, 1))) for _ in batches))

def on_a_thread(batches):
    items = iter(batches)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield batch

def fetched_ahead(dataset, batches):
    return at_the_end(dataset, on_a_thread(batches))

def behind_a_thread(dataset, batches):
    return looking(dataset, on_a_thread(batches))

for loop in (at_the_end, each_step, looking, with_buffers, fetched_ahead, behind_a_thread):
    for (length, pipe), (way, between) in itertools.product(PIPES.items(), BETWEEN.items()):
        dataset = pipe.to_torch()
        case(f"{loop.__name__} {length} {way}", loop, dataset, between(dataset))

def peeked(pipe, uneven, step, who, set_epoch=False, between=lambda d: d):
    dataset = pipe.to_torch(uneven=uneven)
    batches, epochs = between(dataset), []
    if rank in who:
        next(iter(batches))
    for epoch in range(2):
        if set_epoch:
            dataset.set_epoch(epoch)
        epochs.append([(step(), n)[1] for n in batches])
    return epochs

rows = ap.source(range(12)).shuffle()
for length, pipe in {"sized": rows, "unsized": rows.filter(lambda n: True)}.items():
    for uneven, step in (("pad", dist.barrier), ("pad", int), ("drop", dist.barrier)):
        name = f"{length} {uneven} {step.__name__}"
        case(f"one peeks {name}", peeked, pipe, uneven, step, [0])
        case(f"all peek {name}", peeked, pipe, uneven, step, [0, 1])
        case(f"set_epoch {name}", peeked, pipe, uneven, step, [1], True)
case("one peeks allow", peeked, rows, "allow", int, [1])
lasting = lambda d: DataLoader(d, None, num_workers=1, persistent_workers=True)
case("one peeks worker", peeked, rows, "pad", dist.barrier, [0], False, lasting)

def later():
    dataset = rows.to_torch()
    list(dataset)
    if rank == 0:
        next(iter(dataset))
    dist.barrier()
    return list(dataset)

def a_whole_loop(step):
    dataset = rows.to_torch(rank_timeout=1)
    list(dataset)
    if rank == 0:
        list(dataset)
    dist.barrier()
    return [step() for _ in dataset]

def before_a_collective(pipe, set_epoch=False, late=False):
    dataset = pipe.to_torch()
    time.sleep(4 * (late and rank == 1))
    if rank == 0 or late:
        next(iter(dataset))
    dist.barrier()
    if set_epoch:
        dataset.set_epoch(0)
    return [[(dist.barrier(), n)[1] for n in dataset] for _ in range(2)]

unsized = rows.filter(lambda n: True)
case("one peeks before a collective", before_a_collective, rows)
case("alone with set_epoch", before_a_collective, unsized, True)
case("all peek, one of them late", before_a_collective, unsized, False, True)
case("one peeks later", later)

def in_step(gradients):
    dataset = rows.to_torch()
    with torch.set_grad_enabled(gradients):
        (flag,) = {'"in_step":true' in dataset.state_dict()["shares"] for _ in dataset}
    return flag

case("in step", lambda: [in_step(True), in_step(False)])
case("one peeks at length", a_whole_loop, dist.barrier)
case("one peeks at length, between collectives", a_whole_loop, int)

with open(f"{rank}.json", "w") as file:
    json.dump(out, file)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with contextlib.closing(Launcher()) as launcher:
        ranks = launcher.run(tmp_path_factory.mktemp("job"), JOB, 2, ["torch._dynamo"])

    def cases(prefix):
        found = {n: [out[n] for out in ranks] for n in ranks[0] if n.startswith(prefix)}
        assert found
        return found

    return cases


@pytest.mark.parametrize(
    "loop", ["at_the_end", "looking", "with_buffers", "fetched_ahead", "behind_a_thread"]
)
@pytest.mark.slow
def test_the_ranks_count_each_sample_once(two_ranks, loop):
    assert list(two_ranks(loop).values()) == [[21, 21]] * 4


@pytest.mark.slow
def test_every_rank_is_told_if_its_steps_have_collectives(two_ranks):
    for name, messages in two_ranks("each_step").items():
        for words in ("RankError", "is_padding", 'uneven="allow"', "shard=False"):
            assert all(words in str(message) for message in messages), (name, messages)


@pytest.mark.slow
def test_a_peek_on_one_rank_is_an_error_on_all(two_ranks):
    for name, messages in two_ranks("one peeks").items():
        for words in ("RankError: The ranks differ in epoch", "next(iter(dataset))"):
            assert all(words in str(message) for message in messages), (name, messages)


@pytest.mark.slow
def test_a_peek_does_no_harm_if_the_epochs_stay_alike(two_ranks):
    harmless = two_ranks("all peek") | two_ranks("set_epoch sized") | two_ranks("alone")
    for name, ranks in harmless.items():
        for first, second in zip(*ranks, strict=True):
            assert sorted(first + second) == list(range(12)), (name, ranks)


@pytest.mark.slow
def test_ranks_of_unknown_length_must_start_each_loop_together(two_ranks):
    for name, messages in two_ranks("set_epoch unsized").items():
        assert all("Rank 1 has started more loops" in str(m) for m in messages), (name, messages)
