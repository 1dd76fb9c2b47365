"""Promise 3: a state gives exactly what would have come next, or a `StateError`."""

import asyncio
import itertools
import json
import re
from collections import Counter
from itertools import islice

import pytest
import torch
from helpers import (
    ROOT,
    keys,
    record,
    run_script,
    shard_bytes,
    through_json,
    write_shards,
)

import asyncpipe as ap


def state_after(pipe, count):
    with pipe.loader() as loader:
        items = iter(loader)
        return list(islice(items, count)), through_json(loader.state_dict())


def resumed(pipe, state):
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        return list(loader)


def test_a_new_process_goes_on_from_a_checkpoint(tmp_path):
    (tmp_path / "data").mkdir()
    write_shards(tmp_path / "data", [20, 31, 12])
    program = """
        import json, os, sys
        pipe = ap.files("data").shuffle().read_tar().shuffle(10)
        pipe = pipe.map(lambda s: (s["__key__"], ap.rng().random()), executor="process").batch(4)
        loader = pipe.loader(seed=3)
        if sys.argv[1] == "resume":
            with open("state.json") as file:
                loader.load_state_dict(json.load(file))
        for epoch in range(loader.epoch, 3):
            for step, batch in enumerate(loader):
                print(epoch, batch, flush=True)
                if sys.argv[1] == "crash" and (epoch, step) == (1, 5):
                    with open("state.json", "w") as file:
                        json.dump(loader.state_dict(), file)
                    os._exit(0)
    """
    whole, before, after = (
        run_script(tmp_path, program, how) for how in ("all", "crash", "resume")
    )
    assert len(before.splitlines()) == 22
    assert before + after == whole


def test_the_state_is_what_was_received_and_not_what_was_read_ahead():
    async def main():
        pipe = ap.source(range(100)).prefetch(50)
        async with pipe.loader() as loader:
            items = aiter(loader)
            await anext(items)
            await asyncio.sleep(0.05)
            assert loader.stats()["prefetch"].queued == 50
            return loader.state_dict()

    assert resumed(ap.source(range(100)), asyncio.run(main())) == list(range(1, 100))


def test_states_at_the_end_of_an_epoch():
    pipe = ap.source(range(20)).shuffle()
    loader = pipe.loader()
    inside = record(loader)[2][-1]
    after = loader.state_dict()
    assert resumed(pipe, inside) == []
    assert resumed(pipe, after) == list(loader)


def test_every_started_pass_is_an_epoch():
    pipe = ap.source(range(20)).shuffle()
    reference = pipe.loader()
    epochs = [list(reference) for _ in range(3)]
    loader = pipe.loader()
    iter(loader)
    for _ in loader:
        assert loader.epoch == 0
        break
    assert loader.epoch == 1
    assert list(loader) == epochs[1]
    assert loader.epoch == 2
    loader.set_epoch(0)
    assert list(loader) == epochs[0] != epochs[1]


def test_a_pass_that_was_left_early_keeps_its_place_in_the_state():
    pipe = ap.source(range(10))
    loader = pipe.loader()
    for item in loader:
        if item == 6:
            break
    assert resumed(pipe, loader.state_dict()) == [7, 8, 9]
    loader.set_epoch(loader.epoch)
    assert (loader.state_dict()["epoch"], loader.state_dict()["delivered"]) == (1, 0)


def test_after_an_error_the_state_resumes_at_the_sample_that_failed():
    def build(**options):
        return ap.source(range(8)).map(lambda x: 1 / (x - 5) and x, **options)

    loader = build().loader()
    with pytest.raises(ap.StageError):
        list(loader)
    assert resumed(build(on_error="skip"), loader.state_dict()) == [6, 7]


def test_a_loaded_state_applies_once_and_set_epoch_keeps_or_drops_it():
    pipe = ap.source(range(6))
    _, state = state_after(pipe, 4)
    loader = pipe.loader()
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert [list(loader), list(loader)] == [[4, 5], list(range(6))]
    loader.load_state_dict(state)
    loader.set_epoch(3)
    assert (loader.epoch, list(loader)) == (3, list(range(6)))


def test_a_state_goes_through_torch_save(tmp_path):
    write_shards(tmp_path, [9, 9])
    pipe = ap.files(tmp_path / "*.tar").shuffle().read_tar().shuffle(4)
    loader = pipe.loader()
    items = iter(loader)
    next(items)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    assert resumed(pipe, torch.load(tmp_path / "state.pt", weights_only=True)) == list(items)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (ap.source(range(20)).batch(3), r"stage 2 was batch\(2\) and is now batch\(3\)"),
        (ap.source(range(20)).batch(2).map(len), r"stage 3 was nothing and is now map"),
        (ap.source(range(21)).batch(2), "20 items, but .* 21 items"),
    ],
)
def test_another_pipeline_refuses_the_state(changed, message):
    _, state = state_after(ap.source(range(20)).batch(2), 3)
    with pytest.raises(ap.StateError, match=message):
        resumed(changed, state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state | {"version": 99}, "format version 99"),
        (lambda state: state | {"version": 1}, "version 1, .* reads 2 to .* set_epoch"),
        (lambda state: state | {"cursor": 9}, "damaged"),
        (lambda state: {"model": state}, "not a loader's state"),
    ],
)
def test_a_damaged_state_is_refused(damage, message):
    pipe = ap.source(range(20))
    with pytest.raises(ap.StateError, match=message):
        pipe.loader().load_state_dict(damage(state_after(pipe, 3)[1]))


def test_a_changed_file_list_is_refused(tmp_path):
    write_shards(tmp_path, [5, 5])
    pipe = ap.files(tmp_path).read_tar()
    _, state = state_after(pipe, 2)
    (tmp_path / "1.tar").rename(tmp_path / "2.tar")
    with pytest.raises(ap.StateError, match="saved over a list of 2 files"):
        resumed(pipe, state)


def test_a_buffer_that_rereads_other_samples_is_refused():
    def build(unwanted):
        return ap.source(range(100)).filter(lambda x: x != unwanted).shuffle(20)

    with pytest.raises(ap.StateError, match="got other samples"):
        resumed(build(12), state_after(build(11), 5)[1])


def test_a_passing_fault_inside_a_buffers_window_is_skipped_again():
    def build(bad):
        pipe = ap.source(range(80)).map(lambda x: 1 / (x not in bad) and x, on_error="skip")
        return pipe.filter(lambda x: x % 7).shuffle(6).shuffle(3)

    items, _, states = record(build({3, 13, 20, 50}).loader())
    for step, state in enumerate(states):
        rest = resumed(build({3, 13, 20, 50} - set(range(step + 1))), state)
        assert rest == items[step:]
    assert "[1, 0, 3]" in json.dumps(states[1])
    assert "[1, 0, 3]" not in json.dumps(states[-1])


@pytest.mark.parametrize("between", [lambda pipe: pipe.take(20), lambda pipe: pipe.shuffle(4)])
def test_a_skip_is_replayed_at_the_stage_that_made_it(between):
    pipe = between(ap.source(range(40)).map(lambda x: 1 / (x % 9) and x, on_error="skip"))
    pipe = pipe.map(lambda x: 1 / (x % 4) and x, on_error="skip").shuffle(4)
    items, _, states = record(pipe.loader())
    for step, state in enumerate(states):
        loader = pipe.loader()
        loader.load_state_dict(state)
        _, rest, later_states = record(loader)
        assert rest == items[step:]
        assert resumed(pipe, later_states[len(rest) // 2]) == rest[len(rest) // 2 :]


@pytest.mark.parametrize("holder", ["read_tar", "unordered map"])
def test_other_stages_that_reread_neither_repeat_nor_lose_after_a_passing_fault(tmp_path, holder):
    write_shards(tmp_path, [9, 2, 2, 2, 2, 2])

    async def first_is_slow(file):
        await asyncio.sleep(0.02 * file.url.endswith("0.tar"))
        return {"__key__": file.url}

    def build(bad):
        pipe = ap.files(tmp_path).map(lambda f: 1 / (f.url[-5] != bad) and f, on_error="skip")
        if holder == "read_tar":
            return pipe.read_tar(interleave=2)
        return pipe.map(first_is_slow, ordered=False)

    items, _, states = record(build("2").loader())
    for step, state in enumerate(states):
        got = keys(items[:step] + resumed(build(None), state))
        assert len(set(got)) == len(got)
        assert set(got) >= set(keys(items))
    with pytest.raises(ap.StateError, match="got other samples"):
        resumed(build("1"), states[-3])


def test_a_shard_replaced_inside_a_buffers_window_is_refused(server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 12)) for n in range(3)]
    pipe = ap.files(urls).read_tar().shuffle(6)
    items, _, states = record(pipe.loader())
    server.put("1.tar", shard_bytes(9, 12))
    for step, state in enumerate(states):
        if 0 < sum(key[0] == "1" for key in keys(items[:step])) < 12:
            with pytest.raises(ap.StateError):
                resumed(pipe, state)


def test_set_epoch_gets_past_a_state_that_is_refused():
    loader = ap.source(range(5)).loader()
    loader.load_state_dict(state_after(ap.source(range(9)), 2)[1])
    with pytest.raises(ap.StateError, match="set_epoch"):
        list(loader)
    loader.set_epoch(0)
    assert list(loader) == list(range(5))


def test_a_shard_that_failed_inside_a_buffers_window_is_skipped_again(server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 4)) for n in range(3)]
    pipe = ap.files(urls).read_tar(on_error="skip").shuffle(50)
    server.statuses["/1.tar"] = 404
    first, state = state_after(pipe, 3)
    server.statuses.clear()
    assert sorted(keys(first + resumed(pipe, state))) == [
        f"{s}-{n}" for s in (0, 2) for n in range(4)
    ]


def test_an_unordered_map_resumes_with_each_remaining_item_once():
    async def jitter(value):
        await asyncio.sleep(0.02 if value % 11 == 0 else 0)
        return value

    pipe = ap.source(range(40)).map(jitter, ordered=False, concurrency=4).filter(lambda x: x % 5)
    everything = [x for x in range(40) if x % 5]
    items, _, states = record(pipe.loader())
    assert items != everything
    for step, state in enumerate(states):
        again = pipe.loader()
        again.load_state_dict(state)
        some = list(islice(again, min(3, len(items) - step)))
        assert sorted(items[:step] + some + resumed(pipe, again.state_dict())) == everything


def test_a_buffer_after_an_unordered_map_has_no_state():
    loader = ap.source(range(9)).map(abs, executor="thread", ordered=False).shuffle(3).loader()
    with pytest.raises(ap.StateError, match="ordered=False"):
        loader.state_dict()


def test_a_late_resume_opens_no_finished_shard_and_seeks_in_the_open_one(server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 50)) for n in range(6)]
    _, state = state_after(ap.files(urls).read_tar(), 230)
    # Marked, since a request that the first run sent ahead may arrive late.
    pipe = ap.files(urls, storage=ap.Storage({"headers": {"Resumed": "1"}})).read_tar()
    assert len(resumed(pipe, state)) == 70
    requests = [r for r in server.requests if "Resumed" in r.headers]
    assert sorted((r.path, "Range" in r.headers) for r in requests) == [
        ("/4.tar", True),
        ("/5.tar", False),
    ]


def stored_pipelines(server):
    """The pipelines whose states are in `fixtures/state-2-buffers.json`. Neither may change."""
    shards = [shard_bytes(n, 4 + n) for n in range(3)]
    urls = [server.put(str(n), shard) for n, shard in enumerate(shards)]
    sources = {
        "indexed": ap.source(range(5000)).shuffle().take(60).filter(lambda x: x % 3),
        "iterable": ap.source(lambda: range(99)).take(30),
        "tar": ap.source(urls).shuffle().read_tar(interleave=2).map(lambda s: s["__key__"]),
    }
    return {
        name: source.shuffle(3)
        .map(lambda x: [x, int(ap.rng().bit_generator.random_raw())])
        .batch(2)
        for name, source in sources.items()
    }


@pytest.mark.parametrize("name", ["indexed", "iterable", "tar"])
def test_stored_states_of_format_2_still_resume(server, name):
    stored = json.loads((ROOT / "tests/fixtures/state-2-buffers.json").read_text())[name]
    assert resumed(stored_pipelines(server)[name], stored["state"]) == stored["rest"]


@pytest.mark.parametrize("bad", [{9}, {8, 9}, {2, 9}])
@pytest.mark.parametrize(
    "below",
    [
        lambda p: p.shuffle(4),
        lambda p: p.bucket(abs, size=2, buffer=6),
        lambda p: p.batch(3).shuffle(2),
        lambda p: p.repeat(2).shuffle(4),
        lambda p: p.map(lambda n: [n] * 2).pack(5, pad=0).shuffle(2),
        lambda p: p.map(lambda n: [n] * 2).pack(5, pad=0, buffer=3).shuffle(2),
        lambda p: ap.concat(p, ap.source(range(10, 30))).shuffle(4),
        lambda p: ap.concat(p.bucket(abs, size=2, buffer=6), ap.source(range(10, 30))).shuffle(2),
        lambda p: ap.mix([p, ap.source(range(10, 60))]).shuffle(4),
        lambda p: ap.mix([p.shuffle(4), ap.source(range(10, 60))]).shuffle(3),
    ],
)
def test_a_fault_that_has_passed_on_an_inputs_last_samples_repeats_nothing(below, bad):
    def build(bad):
        return below(ap.source(range(10)).map(lambda n: n // (n not in bad), on_error=str))

    def numbers(items):
        found = map(int, re.findall(r"\d+", json.dumps([plain_row(item) for item in items])))
        return Counter(number for number in found if number not in {0, *bad})

    def plain_row(item):
        return item["input_ids"].tolist() if isinstance(item, dict) else item

    with build(bad).loader() as loader:
        items, states = [], []
        for item in loader:
            items.append(item)
            states.append(through_json(loader.state_dict()))
    for step, state in enumerate(states, 1):
        with build(set()).loader() as loader:
            loader.load_state_dict(state)
            assert numbers([*items[:step], *loader]) == numbers(items)


@pytest.mark.parametrize("below", [lambda p: p.shuffle(4), lambda p: p.bucket(abs, size=2)])
def test_an_input_that_goes_on_where_it_had_ended_is_refused(below):
    with below(ap.source(range(12)).filter(lambda n: n < 8)).loader() as loader:
        assert len(list(itertools.islice(loader, len(list(loader)) - 1))) >= 3
        state = loader.state_dict()
    with below(ap.source(range(12)).filter(lambda n: True)).loader() as loader:
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match="other samples"):
            list(loader)


@pytest.mark.parametrize("combine", [ap.mix, lambda pipes: ap.concat(*pipes)])
def test_a_state_at_the_end_of_very_many_inputs_that_skip(combine):
    each = ap.source([1, 0]).map(lambda n: 1 // n, on_error=str)
    with combine([each] * 1200).shuffle(5).loader() as loader:
        assert len(list(itertools.islice(loader, 1198))) == 1198
        loader.load_state_dict(through_json(loader.state_dict()))
        assert list(loader) == [1, 1]
