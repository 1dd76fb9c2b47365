"""Dividing data among ranks, each of which is a loader that is told its rank."""

import asyncio
import itertools
import os
import zipfile
from collections import Counter

import pytest
import torch.utils.data
from helpers import check_strictly, keys, shard_bytes, write_shards

import asyncpipe as ap


def shares(pipe, world_size, epoch=0, **options):
    found = []
    for rank in range(world_size):
        with pipe.loader(rank=rank, world_size=world_size, **options) as loader:
            loader.set_epoch(epoch)
            found.append(list(loader))
    return found


def joined(lists):
    return sorted(itertools.chain.from_iterable(lists))


def spread(lists):
    return max(map(len, lists)) - min(map(len, lists))


def stream(count):
    return ap.source(lambda: range(count))


def line_files(folder, counts):
    for number, count in enumerate(counts):
        (folder / f"{number:02}.txt").write_text("".join(f"{number}-{n}\n" for n in range(count)))
    return ap.files(folder / "*.txt")


async def doubled(items):
    async for item in items:
        yield 2 * item


def fails_on_sevens(n):
    return 1 // (n % 7) * 0 + n


PIPELINES = {
    "indexed": lambda: ap.source(range(50)).shuffle(),
    "iterable": lambda: stream(50).shuffle(7),
    "filter": lambda: ap.source(range(50)).filter(lambda n: n % 3),
    "random map": lambda: ap.source(range(50)).shuffle().map(lambda n: n + ap.rng().random()),
    "flat_map": lambda: stream(20).flat_map(lambda n: [10 * n + k for k in range(n % 4)]),
    "join": lambda: stream(20).join(ap.source(range(20)).map(lambda n: (n, -n)).shard(), key=int),
    "split": lambda: stream(50).split({"a": 0.5, "b": 0.5})["a"],
    "route": lambda: stream(50).route(lambda n: n % 3, 3)[1],
    "repeat": lambda: ap.source(range(10)).shuffle().repeat(3),
    "concat": lambda: ap.concat(stream(20), ap.source(range(20, 31))),
    "indexed concat": lambda: ap.concat(ap.source(range(20)), ap.source(range(20, 31))).shuffle(),
    "mix": lambda: ap.mix([stream(20), ap.source(range(20, 31))], [3, 1]),
    "indexed take": lambda: (
        ap.source(range(50)).shuffle().map(abs).skip(4, after_shuffle=True).take(31)
    ),
    "indexed zip": lambda: ap.zip(ap.source(range(20)), ap.source(range(20)).shuffle()),
    "draws": lambda: ap.source(range(9)).sample(count=40),
    "materialize": lambda: stream(30).materialize().shuffle(),
    "batch and back": lambda: ap.source(range(50)).shuffle().batch(4).unbatch(),
    "marked take": lambda: stream(50).shuffle(9).take(31).shard(),
    "marked pipe": lambda: stream(30).shard().pipe(doubled),
    "marked zip": lambda: ap.zip(stream(30).shard(), stream(30).map(str).shard()),
    "marked, then shuffled": lambda: ap.source(range(50)).map(abs).shard().shuffle(),
    "marked after skips": lambda: stream(50).map(fails_on_sevens, on_error="skip").shard(),
    "marked after disorder": lambda: stream(50).map(abs, executor="thread", ordered=False).shard(),
    "one input marked": lambda: ap.concat(stream(20).shard(), ap.source(range(20, 31))),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_the_shares_are_the_whole_epoch(name, world_size):
    pipe = PIPELINES[name]()
    for epoch in (0, 1):
        (whole,) = shares(pipe, 1, epoch, seed=3)
        assert len(whole) > 8
        assert joined(shares(pipe, world_size, epoch, seed=3)) == sorted(whole)


def test_an_indexed_pipeline_is_dealt_in_turn_and_anew_each_epoch():
    assert shares(ap.source(range(7)), 3) == [[0, 3, 6], [1, 4], [2, 5]]
    pipe = ap.source(range(100)).shuffle()
    assert set(shares(pipe, 2, epoch=0)[0]) != set(shares(pipe, 2, epoch=1)[0])


@pytest.mark.parametrize("name", PIPELINES)
def test_a_length_is_the_ranks_own(name):
    for rank in range(3):
        with PIPELINES[name]().loader(rank=rank, world_size=3) as loader:
            count = sum(1 for _ in loader)
            if name in ("indexed", "repeat", "indexed concat", "indexed take", "materialize"):
                assert len(loader) == count
            else:
                try:
                    assert len(loader) == count
                except TypeError as error:
                    assert "not known" in str(error)  # noqa: PT017


def test_many_short_inputs_do_not_all_go_to_rank_0():
    pipe = ap.mix([ap.source([n]) for n in range(8)])
    assert [len(share) for share in shares(pipe, 4)] == [2, 2, 2, 2]


@pytest.mark.parametrize("source", [ap.source(range(40)).shuffle(), stream(40)])
def test_a_rank_never_decodes_anothers_samples(source):
    decoded = []
    pipe = source.map(lambda n: decoded.append(n) or n).shuffle(5).batch(4)
    got = joined(pipe.loader(rank=1, world_size=4))
    assert sorted(decoded) == got
    assert len(got) == 10


@pytest.mark.parametrize(("files", "ranks"), [(1, 8), (9, 8), (8, 8), (5, 3), (3, 8), (7, 8)])
@pytest.mark.parametrize("listed", [True, False])
def test_files_are_dealt_whole_and_the_leftovers_striped(server, files, ranks, listed):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 24)) for n in range(files)]
    decoded = []
    source = ap.files(urls).shuffle() if listed else ap.source(lambda: urls)
    pipe = source.read_tar().map(lambda s: decoded.append(s["__key__"]) or s).shuffle(10)
    got = []
    for rank in range(ranks):
        server.requests.clear()
        decoded.clear()
        got.append(keys(pipe.loader(rank=rank, world_size=ranks)))
        used = {key.split("-")[0] + ".tar" for key in got[-1]}
        assert {request.path[1:] for request in server.requests} == used
        assert len(used) <= files // ranks + 2
        assert sorted(decoded) == sorted(got[-1])
    assert joined(got) == sorted(f"{n}-{k}" for n in range(files) for k in range(24))
    assert spread(got) == 0


def test_one_file_is_striped_by_record_number(tmp_path):
    pipe = line_files(tmp_path, [7]).read_lines()
    assert shares(pipe, 3) == [["0-0", "0-3", "0-6"], ["0-1", "0-4"], ["0-2", "0-5"]]


@pytest.mark.parametrize(
    "between",
    [
        lambda files: files.shuffle().repeat(2),
        lambda files: files.shard().shuffle().filter(lambda file: "01" not in file.url),
        lambda files: files.map(lambda file: file.url).shuffle(2),
        lambda files: files.sample(count=7),
        lambda files: ap.concat(files, files.map(lambda file: file.url)).shuffle(),
        lambda files: ap.mix([files, files.filter(lambda file: "01" in file.url)]),
        lambda files: files.flat_map(lambda file: [file, file]).shard(),
    ],
)
def test_leftover_files_stay_striped_on_their_way_to_the_reader(tmp_path, between):
    pipe = between(line_files(tmp_path, [12] * 5)).read_lines()
    got = shares(pipe, 3)
    assert joined(got) == sorted(shares(pipe, 1)[0])
    assert all(got)


def test_files_that_a_manifest_names_are_dealt_whole(tmp_path):
    write_shards(tmp_path, [3] * 4)
    (tmp_path / "list").write_text("".join(f"{tmp_path}/{n}.tar\n" for n in range(4)))
    got = shares(ap.files(tmp_path / "list").read_lines().read_tar(), 2)
    assert [{key[0] for key in keys(share)} for share in got] == [{"0", "2"}, {"1", "3"}]


def test_the_one_table_in_an_archive_is_striped(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("rows.txt", "".join(f"{n}\n" for n in range(9)))
    pipe = ap.files(tmp_path / "data.zip").download(tmp_path / "here", extract=True).read_lines()
    assert shares(pipe, 3) == [["0", "3", "6"], ["1", "4", "7"], ["2", "5", "8"]]


def test_a_bad_record_in_a_striped_file_is_skipped_by_one_rank(tmp_path):
    (tmp_path / "rows").write_text("0\n1\n{\n3\n4\n5\n}")
    pipe = ap.files(tmp_path / "rows").read_jsonl(on_error="skip")
    loaders = [pipe.loader(rank=rank, world_size=2) for rank in range(2)]
    assert [list(loader) for loader in loaders] == [[0, 4], [1, 3, 5]]
    assert [loader.stats()["read_jsonl"].skipped for loader in loaders] == [2, 0]


@pytest.mark.parametrize("listed", [True, False])
def test_a_share_resumes_at_every_step(tmp_path, listed):
    write_shards(tmp_path, [5, 3, 6, 4, 7])
    paths = sorted(map(str, tmp_path.iterdir()))

    def build(on):
        files = ap.files(paths).shuffle() if listed else ap.source(lambda: paths)
        return on.map(files.read_tar(interleave=2).shuffle(3), lambda s: s["__key__"]).batch(2)

    assert check_strictly(build, rank=1, world_size=3)


@pytest.mark.parametrize(
    ("pipe", "culprit"),
    [
        (stream(9).take(5), "take"),
        (stream(9).skip(5).batch(2), "skip"),
        (ap.zip(stream(9), stream(9)), "zip"),
        (ap.zip(stream(9).shard(), stream(9)), "zip"),
        (ap.zip(stream(9).batch(3), ap.source(range(9)).batch(3)), "zip"),
        (ap.mix([stream(9), stream(9)], stop="first"), "mix"),
        (stream(9).pipe(doubled), "doubled"),
        (stream(9).map(abs, on_error="skip").batch(2).shard(), "batch"),
    ],
)
def test_a_stage_that_the_shard_cannot_pass_asks_for_a_mark(pipe, culprit):
    with pytest.raises(ap.RankError, match=rf"shard\(\).*'.*{culprit}|{culprit}.*shard\(\)"):
        list(pipe.loader(rank=0, world_size=2))
    assert list(pipe.loader(rank=0, world_size=1))


def test_steps_after_the_first_batch_count_on_each_rank():
    assert shares(stream(99).batch(2).take(2), 2) == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]


def test_a_queue_is_never_divided():

    async def main():
        return await anext(aiter(ap.source(asyncio.Queue()).loader(rank=0, world_size=2)))

    with pytest.raises(ap.RankError, match="shard=False"):
        asyncio.run(main())


def test_a_distributed_sampler_counts_as_the_mark():
    sampler = torch.utils.data.DistributedSampler(range(10), num_replicas=2, rank=1)
    pipe = ap.source(range(10)).sample(sampler)
    assert list(pipe.loader(rank=1, world_size=2)) == list(sampler)
    with pytest.raises(ValueError, match="divided once"):
        pipe.shard()


def test_the_launchers_rank_applies_at_a_mark_or_in_a_torch_dataset(monkeypatch):
    pipe = ap.source(range(6))
    plain, marked, dataset = pipe.loader(), pipe.shard().loader(), pipe.to_torch()
    monkeypatch.setenv("RANK", "1")  # After they were made, since it is read at the first loop.
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="every rank all the data"):
        assert (list(plain), list(marked), list(dataset)) == ([*range(6)], [1, 3, 5], [1, 3, 5])
    assert list(pipe.shard().to_torch(shard=False)) == [*range(6)]
    assert list(pipe.loader(rank=0)) == [0, 2, 4]
    monkeypatch.delenv("RANK")
    assert list(dataset) == [1, 3, 5]
    with pytest.raises(ap.RankError, match="rank is not known"):
        list(pipe.to_torch())


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 2, "world_size": 2},
        {"rank": -1},
        {"world_size": 0},
        {"uneven": "repeat"},
        {"group": "data"},
        {"rank_timeout": 0},
        {"shard": False, "world_size": 2},
    ],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ap.source(range(3)).to_torch(**options)


def test_what_is_kept_is_kept_for_each_rank(tmp_path):
    calls = Counter()
    counted = ap.source(range(12)).map(lambda n: calls.update([n]) or n)
    for pipe in (counted.cache(tmp_path), counted.shard().materialize()):
        for world_size in (2, 3, 2):
            assert shares(pipe, world_size) == shares(ap.source(range(12)), world_size)
    assert len(os.listdir(tmp_path)) == 5
    assert set(calls.values()) == {2 + 3}


def test_a_split_after_the_mark_is_the_same_on_any_world_size():
    held_out = ap.source(range(200)).shard().split({"train": 0.8, "val": 0.2})["val"]
    assert joined(shares(held_out, 2)) == joined(shares(held_out, 5))


@pytest.mark.parametrize("batches", [stream(40).batch(2), stream(40).batch(2).materialize()])
def test_a_split_whose_parts_would_depend_on_the_world_size_is_refused(batches):
    with pytest.raises(ap.RankError, match="would change with the number of ranks"):
        shares(batches.split({"train": 0.5, "val": 0.5})["val"], 2)


def test_a_sampler_for_other_ranks_is_refused():
    pipe = ap.source(range(4)).sample(torch.utils.data.DistributedSampler(range(4), 1, 0))
    with pytest.raises(ap.RankError, match="sampler is rank 0 of 1, but this is rank 0 of 2"):
        shares(pipe, 2)


def test_a_look_before_the_ranks_exist_does_not_fix_the_rank(monkeypatch):
    dataset = ap.source(range(6)).to_torch()
    assert next(iter(dataset)) == 0
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert dataset.state_dict()["world_size"] == 1
    assert list(dataset) == [1, 3, 5]


def test_ranks_write_to_names_of_their_own(tmp_path, monkeypatch):
    pipe = ap.source(range(8)).shard()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(ap.RankError, match=r"\{rank\}"):
            ap.run(pipe.write_jsonl(tmp_path / "%d.jsonl"))
        ap.run(pipe.write_jsonl(tmp_path / "{rank}-%d.jsonl", max_count=3))
    assert list(ap.files(tmp_path).read_jsonl()) == [0, 2, 4, 6, 1, 3, 5, 7]


def test_ranks_augment_differently_after_a_pipe():
    pipe = stream(20).shard().pipe(doubled).map(lambda _: ap.rng().random())
    assert len(set(joined(shares(pipe, 2)))) == 20


@pytest.mark.slow
def test_a_thousand_ranks_divide_a_hundred_thousand_shards():
    names = [f"s3://bucket/train-{n:06}.tar" for n in range(100_000)]
    got = shares(ap.source(names).shuffle(), 1024)
    assert joined(got) == names
    assert spread(got) == 1


def test_in_a_large_world_a_rank_reads_two_leftover_files_at_most(tmp_path):
    """The proportions of 100,000 shards on 1,024 ranks, which leave 672 over."""
    got = shares(line_files(tmp_path, [32] * 84).shuffle().read_lines(), 128)
    assert len(set(joined(got))) == len(joined(got)) == 84 * 32
    assert spread(got) == 0
    assert max(len({line.split("-")[0] for line in share}) for share in got) == 2
