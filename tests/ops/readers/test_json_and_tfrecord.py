"""`read_json` and `read_tfrecord` with the features that depend on a reader's cursor."""

import gzip
import json
from itertools import islice

import pytest
from helpers import noise, through_json
from tfrecords import example, tfrecord_bytes

import asyncpipe as ap

WORDS = [noise(100, seed).hex() for seed in range(400)]


def as_json(words):
    return json.dumps([{"word": word} for word in words]).encode()


def as_tfrecord(words):
    return tfrecord_bytes(example(word=[word.encode()]) for word in words)


def read_tfrecord(files, **options):
    return files.read_tfrecord(features={"word": str}, **options)


pytestmark = pytest.mark.parametrize(
    ("write", "read"),
    [(as_json, ap.Pipeline.read_json), (as_tfrecord, read_tfrecord)],
    ids=["json", "tfrecord"],
)


def words_in(records):
    return [record["word"] for record in records]


def shards(folder, write):
    for number in range(3):
        (folder / f"{number}.data").write_bytes(write(WORDS[20 * number :][:20]))
    return ap.files(folder / "*.data")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_in_a_wide_mix(server, tmp_path, write, read, compress):
    (tmp_path / "a").write_bytes(data := compress(write(WORDS)))
    pipe = read(ap.files([tmp_path / "a", server.put("a", data)]))
    mixed = ap.mix([pipe, *[ap.source([]).read_lines()] * 40, ap.source([None]).repeat()])
    with mixed.filter(bool).loader(memory=1 << 20) as loader:
        assert words_in(islice(loader, 500)) == (2 * WORDS)[:500]
        loader.load_state_dict(through_json(loader.state_dict()))
        assert words_in(islice(loader, 300)) == WORDS[100:]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("host", ["here", "process"])
def test_origins_lead_back_to_the_records(tmp_path, write, read, indexed, host):
    records = read(shards(tmp_path, write).shuffle())
    with (records.index() if indexed else records).shuffle(7).batch(5).loader(host=host) as loader:
        pairs = [pair for batch in loader for pair in zip(batch, loader.origins, strict=True)]
    assert sorted(words_in(record for record, _ in pairs)) == sorted(WORDS[:60])
    for record, origin in pairs:
        assert record["word"] == WORDS[20 * int(origin.url[-6]) + origin.record]


def test_a_changed_run_gives_each_record_once(tmp_path, write, read):
    records = read(shards(tmp_path, write), interleave=2)
    with records.shuffle(9).batch(4).loader() as loader:
        first = [record for batch in islice(loader, 6) for record in batch]
        state = through_json(loader.state_dict())
    with records.filter(lambda r: r["word"] < "c").shuffle(9).batch(3).loader() as loader:
        loader.load_state_dict(state, allow=("batch", "filter"))
        rest = words_in(record for batch in loader for record in batch)
    assert sorted(rest) == sorted(word for word in {*WORDS[:60]} - {*words_in(first)} if word < "c")


def test_a_cache_notices_a_changed_file(tmp_path, write, read):
    pipe = read(shards(tmp_path, write)).cache(tmp_path / "cache")
    assert words_in(pipe) == WORDS[:60]
    with pipe.loader() as loader:
        assert words_in(loader) == WORDS[:60]
        assert not any(s.items for name, s in loader.stats().items() if name.startswith("read_"))
    (tmp_path / "2.data").write_bytes(write(WORDS[-1:]))
    assert words_in(pipe) == WORDS[:40] + WORDS[-1:]


def test_a_resume_notices_a_changed_file(tmp_path, write, read):
    with read(shards(tmp_path, write)).loader() as loader:
        next(iter(loader))
        state = loader.state_dict()
        (tmp_path / "0.data").write_bytes(write(WORDS[100:130]))
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError):
            list(loader)


@pytest.mark.parametrize("trouble", ["broken replies", "no ranges", "Content-Encoding"])
def test_a_resume_from_an_awkward_server(server, write, read, trouble):
    data = write(WORDS)
    if trouble == "Content-Encoding":
        data, server.headers[trouble] = gzip.compress(data), "gzip"
    server.honours_ranges = trouble != "no ranges"
    server.cut_after = {"/a": 30_001} if trouble == "broken replies" else {}
    with read(ap.files(server.put("a", data))).loader() as loader:
        assert words_in(islice(loader, 150)) == WORDS[:150]
        loader.load_state_dict(through_json(loader.state_dict()))
        assert words_in(loader) == WORDS[150:]
