"""Promise 2: nothing is dropped or repeated, except on request, and then it is counted."""

import logging

import pytest
from helpers import EXECUTORS, On, check_strictly, keys, write_shards

import asyncpipe as ap


def fail_on_thirds(value):
    if value % 3 == 0:
        raise ValueError(f"bad {value}")
    return value


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("ordered", [True, False])
def test_every_sample_arrives_once_in_each_epoch(tmp_path, executor, ordered):
    expected = write_shards(tmp_path, [50, 0, 1, 130, 7, 64, 3, 2, 90, 11])
    samples = ap.files(tmp_path).shuffle().read_tar().shuffle(40)
    pipe = On(executor).map(samples, lambda s: s["__key__"], ordered=ordered).batch(16)
    with pipe.loader() as loader:
        for _ in range(2):
            assert sorted(key for batch in loader for key in batch) == sorted(expected)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_skips_are_logged_and_counted(executor, caplog):
    pipe = On(executor).map(ap.source(range(10)), fail_on_thirds, on_error="skip", name="check")
    with caplog.at_level(logging.WARNING, "asyncpipe"), pipe.loader() as loader:
        assert list(loader) == [1, 2, 4, 5, 7, 8]
    assert (loader.stats()["check"].items, loader.stats()["check"].skipped) == (6, 4)
    assert len(caplog.messages) == 4
    assert "'check' failed on item 9: ValueError: bad 9" in caplog.messages[-1]


def test_skipping_resumes_and_leaves_batches_full():
    def build(on):
        pipe = on.map(ap.source(range(20)), fail_on_thirds, on_error="skip")
        return pipe.shuffle(3).batch(4).collate(to="numpy")

    assert [len(batch) for batch in check_strictly(build)] == [4, 4, 4, 1]


def test_an_on_error_function_gets_each_error_in_the_parent():
    errors = []
    pipe = ap.source(range(7)).map(fail_on_thirds, executor="process", on_error=errors.append)
    assert list(pipe) == [1, 2, 4, 5]
    assert [error.item for error in errors] == [0, 3, 6]


def test_an_on_error_function_that_raises_ends_the_pass():
    async def refuse(error):
        raise error

    with pytest.raises(ap.StageError, match="bad 0"):
        list(ap.source(range(7)).map(fail_on_thirds, on_error=refuse))


def test_an_outage_is_not_an_empty_epoch():
    pipe = ap.source(range(1000)).map(lambda x: 1 / 0, on_error="skip")
    with pytest.raises(ap.StageError, match=r"(?s)item 99: .*100 failures in a row.*max_skips"):
        list(pipe)
    scattered = ap.source(range(30)).map(fail_on_thirds, on_error="skip")
    assert len(list(scattered.loader(max_skips=2))) == 20


def test_drop_last_is_counted():
    loader = ap.source(range(10)).batch(4, drop_last=True).loader()
    assert list(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert loader.stats()["batch"].skipped == 2


def test_a_skipped_shard_is_counted_and_the_others_are_whole(tmp_path):
    write_shards(tmp_path, [3, 3, 3])
    (tmp_path / "1.tar").write_bytes(b"not a tar" * 100)
    loader = ap.files(tmp_path).read_tar(on_error="skip").loader()
    assert keys(loader) == ["0-0", "0-1", "0-2", "2-0", "2-1", "2-2"]
    assert loader.stats()["read_tar"].skipped == 1


def test_stats_name_every_stage_even_when_fused():
    pipe = ap.source(range(10)).map(abs, executor="process").map(abs, executor="process")
    with pipe.shuffle().batch(4).collate().loader() as loader:
        list(loader)
    stats = loader.stats()
    assert {name: stage.items for name, stage in stats.items()} == {
        "source": 10,
        "map(abs)": 10,
        "map(abs) #2": 10,
        "shuffle": 10,
        "batch": 3,
        "collate": 3,
        "output": 3,
    }
    assert stats["map(abs)"].busy_s > 0
    assert str(stats).splitlines()[2].split()[:3] == ["map(abs)", "10", "0"]
