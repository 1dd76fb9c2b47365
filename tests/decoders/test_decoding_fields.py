"""A decoder that was asked for is applied, wherever its bytes are, or it is an error."""

import gzip
import io
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image

import asyncpipe as ap

Image.new("RGB", (6, 4)).save(_buffer := io.BytesIO(), "PNG")
PNG = _buffer.getvalue()


def decoding(items, *args, **options):
    return ap.source(items).decode(*args, executor="inline", **options)


@pytest.mark.parametrize(
    ("sample", "decoders", "expected"),
    [
        ({"a": [b"1", None, (b"2", [b"3"])]}, {"a": int}, {"a": [1, None, (2, [3])]}),
        ({"a": [], "b": None}, {"a": int, "b": int}, {"a": [], "b": None}),
        ({"m": {"a": b"1", "b": b"2"}}, {"a": int}, {"m": {"a": 1, "b": b"2"}}),
        ({"m": {"a": b"1"}, "a": b"2"}, {"m.a": int}, {"m": {"a": 1}, "a": b"2"}),
        ({"m": [{"a": b"1", "n": "x"}]}, {"m": int}, {"m": [{"a": 1, "n": "x"}]}),
        ({"m": {"a": b"1", "b": b"2"}}, {"m": int, "b": None}, {"m": {"a": 1, "b": b"2"}}),
        ({"m": {"cls": b"1"}, "m2": {"b": b"2"}}, {"m": None}, None),
        ({"a": [{"bytes": b"1", "path": None}]}, {"a": int}, {"a": [1]}),
        ({"a.cls.gz": [gzip.compress(b"1")]}, {"cls": float}, {"a.cls.gz": [1.0]}),
        ({"__a__": b"1", "__b__": b"2"}, {"__a__": int}, {"__a__": 1, "__b__": b"2"}),
        ({"jpg": b"1", "img": "a.jpg"}, {"image": int}, {"jpg": 1, "img": "a.jpg"}),
        ({"a": [b"1"], "m": {"b": b"2"}, "n": 3}, int, {"a": [1], "m": {"b": 2}, "n": 3}),
        ({"cls": [b"1"], "m": [{"txt": b"a"}]}, None, {"cls": [1], "m": [{"txt": "a"}]}),
        (PNG, {"png": len}, len(PNG)),
        ({"jpg": b"1"}, {"jpg": int, "png": int}, {"jpg": 1}),
    ],
    ids=range(15),
)
def test_lists_and_nested_fields(sample, decoders, expected):
    before = repr(sample)
    assert list(decoding([sample], decoders)) == [expected or sample]
    assert repr(sample) == before


def test_one_field_that_is_a_list():
    ((images, _),) = decoding([([PNG, PNG], b"")], field=0)
    assert [image.shape for image in images] == [(4, 6, 3)] * 2


@pytest.mark.parametrize("value", ["a.png", [b"1", "a.png"], {"bytes": None, "path": "a.png"}, 7])
def test_a_named_field_that_has_no_bytes_is_an_error(value):
    for pipe in (decoding([{"a": value}], {"a": int}), decoding([{"a": value}], int, field="a")):
        with pytest.raises(ap.StageError, match=r"'a' holds a .*, and its decoder takes bytes"):
            list(pipe)


@pytest.mark.parametrize(
    ("sample", "decoders"),
    [
        ({"image": PNG}, {"imgae": len}),
        ({"image": PNG, "cls": b"1"}, {"image": len, "photo": len}),
        ({"jpg": PNG, "png": PNG}, {"jpeg": len, "png": len}),
        ({"m": {"a": "text"}}, {"a": len}),
        ({"a": "text"}, len),
        (PNG, {"a": len}),
    ],
    ids=range(6),
)
def test_a_decoder_that_no_sample_needs_is_an_error_that_is_not_skipped(sample, decoders):
    with pytest.raises(ap.StageError, match=r"'decode' failed: .* no bytes to decode in 3 samples"):
        list(decoding([sample] * 3, decoders, on_error="skip"))


@pytest.mark.parametrize("name", ["a.png", "a", "a.jpg"])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_decoder_finds_the_files_that_a_worker_reads(tmp_path, kind, name):
    (tmp_path / name).write_bytes(PNG)
    path, size = kind(tmp_path / name), len(PNG)
    bare, field = ap.source([path]).read_bytes(), ap.source([{"x": path}]).read_bytes(field="x")
    for pipe, expected in [
        (bare.decode(len), size),
        (bare.decode({"png": len}), size),
        (ap.files(path).read_bytes().decode({"image": len}), size),
        (field.decode({"x": len}), {"x": size}),
        (ap.source([(path, 1)]).read_bytes(field=0).decode(len, field=0), (size, 1)),
    ]:
        assert list(pipe) == [expected]
    for pipe in bare, field:
        with pytest.raises(ap.StageError, match="'typo' has found no bytes"):
            list(pipe.decode({"typo": len}))
    with pytest.raises(ap.StageError, match="'jpg' has found no bytes"):
        list(bare.decode({"jpg": len}))


def test_a_slip_is_noticed_in_an_endless_stream_and_on_one_rank():
    def endless():
        while True:
            yield {"label": b"1"}

    with pytest.raises(ap.StageError, match=r"'lable' .* in 1,000 samples.*\['label'\]"):
        list(decoding(endless, {"lable": int}).take(2000))
    with pytest.raises(ap.StageError, match="'lable'"):
        list(decoding([{"label": b"1"}] * 4, {"lable": int}).loader(rank=0, world_size=2))


def test_a_sampler_for_one_rank_does_not_show_that_a_field_is_missing():
    class FirstOfTwo(list):
        num_replicas, rank = 2, 0

    samples = ap.source([{"cls": b"1"}, {"cls": b"1", "mask": b"2"}]).sample(FirstOfTwo([0]))
    assert list(samples.decode({"mask": int}, executor="inline")) == [{"cls": 1}]


def test_a_field_that_only_some_samples_have():
    samples = [{"cls": b"1"}] * 1200 + [{"cls": b"1", "mask": b"2"}, {"cls": b"1"}]
    pipe = decoding(samples, {"mask": int})
    with pipe.loader() as loader:
        for sample in loader:
            if sample.get("mask") == 2:
                state = loader.state_dict()
        loader.load_state_dict(state)
        assert list(loader) == [{"cls": 1}]
    assert [pipe[0], *pipe.take(1)] == [{"cls": 1}] * 2
    assert len(list(pipe.loader(rank=1, world_size=2))) == 601


def test_the_check_leaves_reading_decoding_and_collating_in_one_task(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "a.png").write_bytes(PNG)
    images = ap.image_folder(tmp_path).read_bytes(field="image")

    def batches(key):
        return images.decode({key: len}, concurrency=1).batch(1).collate(to="numpy")

    assert "batch\nread_bytes + decode + collate" in batches("image").graph()
    assert [batch["image"].tolist() for batch in batches("image")] == [[len(PNG)]]
    with pytest.raises(ap.StageError, match=r"'jpg' has found no bytes.*\['image'\]"):
        list(batches("jpg"))


def test_async_decoders_are_refused():
    async def later(data):
        return data

    class Later:
        async def __call__(self, data):
            return data

    async def yields(data):
        yield data

    with pytest.raises(TypeError, match="async generator"):
        decoding([], yields)
    for decoder in (later, partial(later), Later()):
        for decoders in (decoder, {"a": decoder}):
            with pytest.raises(TypeError, match="plain function"):
                decoding([], decoders)
    with pytest.raises(ap.StageError, match="plain function"):
        list(decoding([{"a": [b""]}], {"a": lambda data: later(data)}, on_error="skip"))


def test_a_list_column_of_a_data_frame():
    frame = pa.table({"cls": [[b"1", b"2"]], "words": [["a", "b"]]}).to_pandas()
    for decoders in (None, {"cls": int}, int):
        (row,) = decoding(frame, decoders)
        assert row["cls"] == [1, 2]
        assert row["words"] is frame["words"][0]
