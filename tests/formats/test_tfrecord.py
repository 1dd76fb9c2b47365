"""`read_tfrecord`, on files that the `tfrecord` package wrote."""

import gzip
import io
import random
import sys
import zlib
from functools import partial

import numpy as np
import pytest
from helpers import check_strictly, noise, run_script, shard_bytes
from hypothesis import given
from hypothesis import strategies as st
from indexing import outcome, require_same
from PIL import Image
from sample_files import CHUNK_SIZES, CODECS, flipped, in_chunks, seeded
from tfrecord import TFRecordWriter, example_pb2
from tfrecords import example, tfrecord_bytes

import asyncpipe as ap

COMPRESSIONS = CODECS | {"zlib": zlib.compress}
DETECTION = {"image/encoded": bytes, "image/class/label": int, "image/object/xmin": list[float]}


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level("ERROR", "asyncpipe")


@pytest.fixture
def written(tmp_path):
    """A function that has the other library write a file. A pair makes a SequenceExample."""

    def written(*records):
        writer = TFRecordWriter(str(tmp_path / "a.tfrecord"))
        for record in records:
            writer.write(*record if type(record) is tuple else [record])
        writer.close()
        return ap.files(tmp_path / "a.tfrecord")

    return written


def described(value):
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.name, value.tolist()
    return [*map(described, value)] if type(value) is list else value


def photo(label, boxes):
    Image.new("RGB", (6, 4), (label, 0, 0)).save(file := io.BytesIO(), "png")
    return {
        "image/encoded": (file.getvalue(), "byte"),
        "image/class/label": (label, "int"),
        "image/object/xmin": ([0.5] * boxes, "float"),
        "image/object/text": ([b"cat"] * boxes, "byte"),
    }


def test_the_public_sample(samples, tmp_path):
    read = ap.files(samples / "tfrecord/*.tfrecord").read_tfrecord
    records = [b"1", b"1 1", b"2 1", b"1 2 1 1", b"1 1 1 2 2 1"]
    assert require_same(partial(read, parse=False), tmp_path) == (records, [])
    with pytest.raises(ap.FormatError, match=r"morris.*not a tf\.Example.*parse=False"):
        list(read())


@pytest.mark.parametrize("count", [0, 1, 2, 500])
def test_no_type_depends_on_a_length(written, count):
    ints, floats, texts = [-(2**63), 2**63 - 1] * 250, [0.25, -np.inf] * 250, [b"a\0", b""] * 250
    lists = {"i": (ints, "int"), "f": (floats, "float"), "b": (texts, "byte")}
    (record,) = written({k: (v[:count], kind) for k, (v, kind) in lists.items()}).read_tfrecord()
    assert list(described(record).items()) == [
        ("b", texts[:count]),
        ("f", ("float32", floats[:count])),
        ("i", ("int64", ints[:count])),
    ]
    assert record["f"].flags.writeable


@pytest.mark.parametrize("boxes", [(0, 1, 3), (1, 1, 1), (0, 0, 0)])
def test_detection_records_decode_and_collate(written, boxes):
    files = written(*(photo(label, count) for label, count in enumerate(boxes)))
    decoders = {"image/encoded": ap.decoders.image()}
    pipe = files.read_tfrecord(features=DETECTION).decode(decoders).batch(3)
    (batch,) = pipe.collate(pad={"image/object/xmin": -1}, to="numpy")
    assert batch["image/encoded"].shape == (3, 4, 6, 3)
    assert batch["image/encoded"][:, 0, 0, 0].tolist() == [0, 1, 2]
    assert described(batch["image/class/label"]) == ("int64", [0, 1, 2])
    padded = [[0.5] * count + [-1] * (max(boxes) - count) for count in boxes]
    assert described(batch["image/object/xmin"]) == ("float32", padded)


def test_records_decode_and_collate_without_features(written):
    files, decoders = written(photo(7, 1), photo(8, 1)), {"image/encoded": ap.decoders.image()}
    (batch,) = (
        files.read_tfrecord().decode(decoders, executor="inline").batch(2).collate(to="numpy")
    )
    assert batch["image/class/label"].tolist() == [[7], [8]]
    assert [images.shape for images in batch["image/encoded"]] == [(2, 4, 6, 3)]


def test_features_give_the_types_that_they_name(file_of):
    message = example_pb2.Example.FromString(example(s=["é".encode()], f=[0.5], i=[3], other=[1]))
    message.features.feature["no kind"].Clear()
    read = file_of(tfrecord_bytes([message.SerializeToString()])).read_tfrecord
    assert next(iter(read()))["no kind"] == []
    for name, kind, value in [
        ("s", str, "é"),
        ("s", list[str], ["é"]),
        ("s", bytes | None, "é".encode()),
        ("f", float, ("float32", 0.5)),
        ("i", int, 3),
        ("i", list[int], ("int64", [3])),
        ("no kind", list[float], ("float32", [])),
        ("no kind", int | None, None),
        ("absent", list[float] | None, ("float32", [])),
        ("absent", list[bytes] | None, []),
        ("absent", str | None, None),
    ]:
        assert described(list(read(features={name: kind}))) == [{name: value}]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"n": int}, "int for 'n', which has 2 values"),
        ({"n": list[float]}, "which holds int"),
        ({"n": list[list[int]]}, "no feature list"),
        ({"b": str}, "not UTF-8"),
        ({"m": list[int]}, r"no feature 'm'\. It has 'b', 'n'.*list\[int\] \| None"),
    ],
)
def test_a_record_that_does_not_fit_features_is_bad(file_of, tmp_path, features, message):
    files = file_of(tfrecord_bytes([example(n=[1, 2], b=[b"\xff"])]), "a.tfrecord")
    with pytest.raises(ap.FormatError, match=rf"a\.tfrecord.*{message}"):
        list(files.read_tfrecord(features=features))
    assert require_same(partial(files.read_tfrecord, features=features), tmp_path / "i")[0] == []


def test_misuse():
    read = ap.files("a").read_tfrecord
    for features in (["a"], {1: int}, {"a": "int"}, {"a": list}, {"a": int | str}, {"a": np.int64}):
        with pytest.raises(TypeError, match="must be"):
            read(features=features)
    with pytest.raises(TypeError, match="parse must be"):
        read(parse=len)
    with pytest.raises(ValueError, match="parse=False"):
        read(parse=False, features={"a": int})
    with pytest.raises(ValueError, match="empty"):
        read(features={})


def test_a_sequence_example_keeps_its_steps(written):
    steps = {
        "rgb": ([[0.5, 1.0], []], "float"),
        "word": ([b"a", b"b"], "byte"),
        "t": ([1, 2], "int"),
    }
    read = written(({"id": (7, "int")}, steps)).read_tfrecord
    rgb, times = [("float32", [0.5, 1.0]), ("float32", [])], [("int64", [1]), ("int64", [2])]
    expected = {"id": ("int64", [7]), "rgb": rgb, "t": times, "word": [[b"a"], [b"b"]]}
    assert described(list(read())) == [expected]
    features = {"id": int, "rgb": list[list[float]], "t": list[int], "word": list[str]}
    expected = {"id": 7, "rgb": rgb, "t": ("int64", [1, 2]), "word": ["a", "b"]}
    assert described(list(read(features=features))) == [expected]
    for features, message in [({"t": int}, "a feature list"), ({"rgb": list[float]}, "2 values")]:
        with pytest.raises(ap.FormatError, match=message):
            list(read(features=features))


def test_a_name_in_both_parts_of_a_sequence_example_is_an_error(written):
    read = written(({"a": (1, "int"), "b": (2, "int")}, {"a": ([[3]], "int")})).read_tfrecord
    for features in (None, {"a": list[int]}):
        with pytest.raises(ap.FormatError, match=r"'a' both in its context and.*parse=False"):
            list(read(features=features))
    assert list(read(features={"b": int})) == [{"b": 2}]


def nested(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


@pytest.mark.parametrize(
    "data",
    [
        b"some text",
        b"\x08\x01",  # Another message.
        b"\x09" + bytes(8) + nested(3, b"brain.Event:2"),  # TensorBoard's first event.
        example(a=[1]) + nested(3, b"more"),
        nested(1, nested(1, nested(1, b"a") + nested(2, nested(4, b"a new kind")))),
        nested(1, nested(1, nested(1, b"\xff"))),
        nested(1, example(a=[1])) * 2,  # A list of Examples.
        nested(2, example(a=[1])),
        example(a=[1])[:-1],
    ],
    ids=range(9),
)
def test_other_records_are_not_taken_for_examples(file_of, tmp_path, data):
    files = file_of(tfrecord_bytes([example(a=[b"1"]), data, b""]))
    items, (error,) = require_same(files.read_tfrecord, tmp_path / "i")
    assert (items, error.origin.record) == ([{"a": [b"1"]}, {}], 1)
    assert "is not a tf.Example" in str(error)


def test_other_encodings_of_an_example(file_of):
    unpacked = nested(1, nested(1, nested(2, nested(3, b"\x08\x05\x08\x06")) + nested(1, b"n")))
    (record,) = file_of(tfrecord_bytes([unpacked + example(joined=[b"x"])])).read_tfrecord()
    assert described(record) == {"joined": [b"x"], "n": ("int64", [5, 6])}


@seeded
@given(st.lists(st.integers(0, 1500), max_size=8), st.sampled_from(list(COMPRESSIONS)), CHUNK_SIZES)
def test_records_in_any_chunks(file_of, lengths, codec, sizes):
    records = [noise(length, length) for length in lengths]
    files = file_of(COMPRESSIONS[codec](tfrecord_bytes(records)), max_record_bytes=1000)
    errors = []
    with in_chunks(sizes):
        found = list(files.read_tfrecord(parse=False, on_error=errors.append))
    assert found == [record for record in records if len(record) <= 1000]
    assert ["over the limit" in str(e) for e in errors] == [True] * (len(records) - len(found))


@pytest.mark.parametrize("codec", ["plain", "gzip", "zlib"])
def test_the_promises(tmp_path, codec):
    for shard, count in enumerate([4, 0, 3]):
        records = [example(id=[10 * shard + n]) for n in range(count)]
        data = tfrecord_bytes([*records[:2], b"bad"][: 3 * bool(count)] + records[2:])
        (tmp_path / f"train-{shard}").write_bytes(COMPRESSIONS[codec](data))
    pipe = ap.files(tmp_path).shuffle().read_tfrecord(features={"id": int}, on_error=id)
    records = check_strictly(lambda on: pipe, executors=["inline"])
    assert sorted(record["id"] for record in records) == [0, 1, 2, 3, 20, 21, 22]
    ap.testing.check_pipeline(ap.files(tmp_path).read_tfrecord(on_error=id).shuffle(3).batch(2))


@pytest.mark.parametrize("magic", [b"\x1f\x8b\x08", b"\x78\x9c", b"\x1f\x8b"])
def test_a_length_that_looks_like_compression(file_of, tmp_path, magic):
    records = [bytes(int.from_bytes(magic, "little")), b"next"]
    read = partial(file_of(tfrecord_bytes(records)).read_tfrecord, parse=False)
    assert require_same(read, tmp_path / "i") == (records, [])


def test_every_changed_byte_and_cut_is_noticed(file_of):
    records = [b"first", b"second", b"third"]
    whole, starts = tfrecord_bytes(records), [0, 21, 43]
    for at in range(len(whole)):
        number = sum(start <= at for start in starts) - 1
        errors, in_header = [], at - starts[number] < 12
        read = file_of(flipped(whole, at), "a.tf").read_tfrecord
        rest = [] if in_header else records[number + 1 :]
        assert list(read(parse=False, on_error=errors.append)) == records[:number] + rest
        (error,) = errors
        assert type(error) is ap.FormatError
        assert all(part in str(error) for part in ("a.tf", f"byte {starts[number]}", "checksum"))
        items, error, _ = outcome(file_of(whole[:at], "a.tf").read_tfrecord(parse=False))
        assert items == records[:number]
        assert error is None if at in starts else f"a.tf. It is cut short at byte {at}," in error[1]


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_a_cut_in_the_compressed_stream(file_of, compress):
    whole = compress(tfrecord_bytes([b"first", b"second"]))
    for end in (4, 30, len(whole) - 1):
        with pytest.raises(ap.FormatError, match="stream is cut short"):
            list(file_of(whole[:end]).read_tfrecord(parse=False))


def test_zlib_takes_no_index(file_of):
    pipe = file_of(zlib.compress(tfrecord_bytes([b""]))).read_tfrecord(on_error="skip").index()
    with pytest.raises(ap.FormatError, match=r"compressed with zlib.*Decompress it"):
        list(pipe)


def test_the_wrong_reader_names_the_right_one(file_of):
    with pytest.raises(ap.FormatError, match=r"not TFRecord.*read_tar\(\)"):
        list(file_of(shard_bytes(0, 2)).read_tfrecord())
    files = file_of(tfrecord_bytes([example(a=[noise(2000)])]))
    for pipe in (files.read_tar(), files.read_jsonl(), files.read_json(), files.read_parquet()):
        with pytest.raises(ap.FormatError, match=r"Use read_tfrecord\(\)"):
            list(pipe)


@pytest.mark.parametrize("size", [100_000, 3_000_000])
def test_a_build_leaves_the_payloads(server, tmp_path, size):
    records = [noise(size + n, n) for n in range(30_000_000 // size)]
    url = server.put("a", data := tfrecord_bytes(records))
    pipe = ap.files(url).read_tfrecord(parse=False).index(tmp_path)
    assert len(pipe.loader()) == len(records)
    assert server.sent < len(data) / 20
    assert list(pipe.sample([9, 0, len(records) - 1])) == [records[9], records[0], records[-1]]


def test_small_records_after_large_ones_take_no_request_each(server, tmp_path):
    url = server.put("a", tfrecord_bytes([noise(50_000)] * 8 + [b"small"] * 20_000))
    assert len(ap.files(url).read_tfrecord(parse=False).index(tmp_path).loader()) == 20_008
    assert len(server.requests) < 200


@pytest.mark.parametrize("seed", range(6))
def test_large_records_whose_data_looks_like_records(server, file_of, tmp_path, seed):
    dice, inner = random.Random(seed), tfrecord_bytes([noise(30_000)] * 20)
    sizes = [0, 40_000, 60_000, 90_000]
    records = [inner if n % 9 == 8 else noise(dice.choice(sizes[n < 4 :]), n) for n in range(90)]
    whole, start = tfrecord_bytes(records), len(tfrecord_bytes(records[:71]))
    cuts = whole[: start + 5], whole[: start + 2000]
    data = [whole, whole + b"\n", flipped(whole, start + 1), flipped(whole, start + 99), *cuts][
        seed
    ]
    for files in (ap.files(server.put("a", data)), file_of(data)):
        read = partial(files.read_tfrecord, parse=False)
        assert require_same(read, tmp_path / "i")[0][:71] == records[:71]


def test_an_index_fits_what_is_skipped(file_of, tmp_path):
    read = file_of(tfrecord_bytes([example(a=[1]), b"raw", example(b=[1])])).read_tfrecord
    lengths = [
        len(read(on_error=id, **options).index(tmp_path / "i").loader())
        for options in ({"parse": False}, {}, {"features": {"a": int}})
    ]
    assert lengths == [3, 2, 1]


def test_a_missing_checksum_library_is_named(file_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    pipe = file_of(tfrecord_bytes([b""])).read_tfrecord(on_error="skip")
    for each in (pipe, pipe.index()):
        with pytest.raises(ap.MissingPackageError, match=r"pip install google.crc32c"):
            list(each)


def test_only_parsing_needs_protobuf(tmp_path):
    (tmp_path / "a").write_bytes(tfrecord_bytes([b""]))
    source = """
        import sys
        sys.modules["google.protobuf"] = None
        import asyncpipe as ap
        read = ap.files(sys.argv[1]).read_tfrecord
        assert list(read(parse=False)) == [b""]
        try:
            list(read(on_error="skip"))
        except ap.MissingPackageError as error:
            print(error)
    """
    assert "pip install protobuf" in str(run_script(tmp_path, source, str(tmp_path / "a")))


def test_other_features_get_another_cache_and_state(file_of, tmp_path):
    read = file_of(tfrecord_bytes([example(a=[b"x"])] * 2)).read_tfrecord
    for kind, value in [(bytes, b"x"), (str, "x"), (list[str], ["x"])]:
        assert list(read(features={"a": kind}).cache(tmp_path / "cache")) == [{"a": value}] * 2
    with read().loader() as loader, read(parse=False).loader() as other:
        next(iter(loader))
        with pytest.raises(ap.StateError, match="parse=False"):
            other.load_state_dict(loader.state_dict())
