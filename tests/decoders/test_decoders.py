import gzip
import io
import pickle
import struct
import zlib

import numpy as np
import pytest
import soundfile
from helpers import check_strictly, plain, tar_bytes
from PIL import Image
from sample_files import CODECS

import asyncpipe as ap
from asyncpipe import decoders

PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3) * 3
TONE = (0.5 * np.sin(np.arange(16_000) * 2 * np.pi * 440 / 16_000)).astype(np.float32)


def saved(image, form="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def sound(samples, form):
    soundfile.write(buffer := io.BytesIO(), samples, 16_000, format=form)
    return buffer.getvalue()


def array_bytes(save, *args, **options):
    save(buffer := io.BytesIO(), *args, **options)
    return buffer.getvalue()


def png(width, height, depth, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def decoded(items, *args, **options):
    return list(ap.source(items).decode(*args, executor="inline", **options))


def test_the_public_exif_samples_come_out_upright(samples):
    images = list(ap.files(samples / "exif/*.jpg").read_bytes().decode())
    assert [image.shape for image in images] == [(1800, 1200, 3)] * 4
    # Each shows the same picture, apart from its number.
    assert all(np.abs(image - images[0].astype(int)).mean() < 5 for image in images)
    small = list(ap.files(samples / "exif/*.jpg").read_bytes().map(decoders.image(size=(90, 30))))
    assert [image.shape for image in small] == [(90, 30, 3)] * 4
    assert all(np.abs(image - small[0].astype(int)).mean() < 5 for image in small)


def test_the_public_png_samples(samples):
    paths = sorted((samples / "png").glob("*.png"))
    images = dict(zip(paths, decoded([path.read_bytes() for path in paths]), strict=True))
    assert [(i.shape, i.dtype) for i in images.values()] == [((32, 32, 3), np.uint8)] * 8
    for path in (path for path in paths if "16" in path.name):
        assert len(np.unique(images[path])) > 20
        assert 60 < images[path].mean() < 190


def test_the_public_shards(samples):
    def read(name):
        return list(ap.files(samples / "webdataset" / name).read_tar().decode())

    assert [(type(s["cls"]), s["png"].shape[2]) for s in read("sample.tgz")] == [(int, 3)] * 90
    assert [type(s["txt.gz"]) for s in read("compressed.tar")] == [str] * 3
    assert [type(s["mp"]) for s in read("mpdata.tar")] == [bytes] * 100


@pytest.mark.parametrize(
    ("mode", "colour", "form", "rgb"),
    [
        ("1", 1, "PNG", [255] * 3),
        ("L", 99, "JPEG", [99] * 3),
        ("LA", (99, 9), "PNG", [99] * 3),
        ("P", (9, 99, 199), "GIF", [9, 99, 199]),
        ("RGBA", (9, 99, 199, 0), "PNG", [9, 99, 199]),
        ("CMYK", (255, 0, 0, 0), "JPEG", [0, 255, 255]),
        ("I;16", 0x8040, "PNG", [128] * 3),
        ("I;16B", 0x8040, "TIFF", [128] * 3),
        ("F", 0.5, "TIFF", [128] * 3),
        ("RGB", (9, 99, 199), "BMP", [9, 99, 199]),
    ],
)
def test_every_mode_becomes_rgb_whatever_the_name(mode, colour, form, rgb):
    (sample,) = decoded([{"JPEG": saved(Image.new(mode, (6, 4), colour), form)}])
    assert plain(sample["JPEG"]) == plain(np.full((4, 6, 3), rgb, np.uint8))
    assert sample["JPEG"].flags.writeable


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_undone(form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    turned = PIXELS.transpose(1, 0, 2) if orientation > 4 else PIXELS
    flips = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    data = saved(PIXELS, form, exif=exif, lossless=True)
    assert plain(decoders.image()(data)) == plain(np.flip(turned, flips))
    assert decoders.image(size=2)(data).shape == ((3, 2, 3) if orientation > 4 else (2, 3, 3))
    assert decoders.image(size=(5, 7))(data).shape == (5, 7, 3)


def test_masks_keep_their_own_values():
    labels = np.array([[0, 3], [200, 255]], np.uint8)
    palette = Image.fromarray(labels)
    palette.putpalette(list(np.random.default_rng(0).bytes(768)))
    own = decoders.image(mode=None)
    assert plain(own(saved(palette, transparency=b"\0\x80"))) == plain(labels)
    assert decoders.image()(saved(palette, transparency=b"\0\x80")).shape == (2, 2, 3)
    assert plain(own(saved(labels * np.uint16(200)))) == plain(labels * np.uint16(200))
    assert plain(own(saved(labels > 9))) == plain((labels > 9).astype(np.uint8))
    assert own(png(4, 1, 2, b"\0\x1b")).tolist() == [[0, 1, 2, 3]]
    assert set(decoders.image(None, size=7)(saved(labels)).flat) == set(labels.flat)


def test_size_decodes_a_progressive_jpeg_at_reduced_scale(monkeypatch):
    data = saved(Image.new("RGB", (1600, 800)), "JPEG", progressive=True)
    resize, sizes = Image.Image.resize, []
    monkeypatch.setattr(Image.Image, "resize", lambda i, *a: sizes.append(i.size) or resize(i, *a))
    assert decoders.image("L", size=150)(data).shape == (150, 300)
    assert sizes == [(400, 200)]


@pytest.mark.parametrize("form", ["WAV", "FLAC", "OGG", "MP3"])
def test_audio_with_resampling_and_mono(form):
    data = sound(np.stack([TONE, TONE / 2], axis=1), form)
    (sample,) = decoded([{form.lower(): data}])
    samples, rate = sample[form.lower()]
    assert (samples.shape, samples.dtype, rate) == ((16_000, 2), np.float32, 16_000)
    assert np.abs(samples[:, 0] - TONE).mean() < 0.02

    samples, rate = decoders.audio(8000, mono=True)(data)
    assert (samples.shape, samples.dtype, rate) == ((8000,), np.float32, 8000)
    assert np.abs(samples - 0.75 * TONE[::2]).mean() < 0.02

    for share in (0.02, 0.5, 0.9):
        with pytest.raises(ap.FormatError):
            decoders.audio()(data[: int(len(data) * share)])
    with pytest.raises(ap.FormatError, match="over the limit"):
        decoders.audio(max_bytes=9999)(data)


@pytest.mark.parametrize("form", ["OGG", "MP3"])
def test_joined_sounds_are_decoded_whole(form):
    assert 32_000 <= len(decoders.audio()(sound(TONE, form) * 2).samples) < 37_000


def test_sounds_whose_headers_lack_their_length_are_decoded_whole():
    loud_then_quiet = np.concatenate(
        [np.random.default_rng(0).uniform(-1, 1, 8000), np.zeros(40_000)]
    )
    mp3 = sound(loud_then_quiet, "MP3")
    wav, flac = sound(loud_then_quiet, "WAV"), sound(loud_then_quiet, "FLAC")
    for data in (
        mp3[mp3.index(mp3[:2], 100) :],
        wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:],
        flac[:22] + bytes(4) + flac[26:],
    ):
        assert 48_000 <= len(decoders.audio()(data).samples) < 50_000


@pytest.mark.parametrize("form", ["WAV", "RF64", "AIFF", "NIST"])
def test_a_cut_is_noticed_behind_long_tags(form):
    data = sound(TONE, form)
    if form == "WAV":
        data = data[:36] + (b"LIST\x20\0\0\0INFOICMT\x14\0\0\0" + b"x" * 20) * 99 + data[36:]
    assert len(decoders.audio()(data).samples) == 16_000
    with pytest.raises(ap.FormatError, match="cut short"):
        decoders.audio()(data[:-2])


def test_a_wav_that_was_written_to_a_pipe_is_not_a_cut_one():
    data = sound(TONE, "WAV")
    piped = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    assert len(decoders.audio()(piped).samples) == 16_000


def test_fields_are_decoded_by_extension_on_every_executor(file_of):
    fields = {
        "cls": (b" 7\n", 7),
        "txt": ("\ufeffé\n".encode(), "é\n"),
        "meta.json": (b'{"a": [1]}', {"a": [1]}),
        "npy": (array_bytes(np.save, PIXELS), PIXELS),
        "npz": (array_bytes(np.savez_compressed, a=PIXELS), {"a": PIXELS}),
        "seg.png": (saved(PIXELS), PIXELS),
        "txt.gz": (gzip.compress(b"a") + gzip.compress(b"b"), "ab"),
        "json.zst": (CODECS["zstd"](b"null"), None),
        "bin.xz": (CODECS["xz"](b"raw"), b"raw"),
        "pkl": (pickle.dumps(1),) * 2,
        "pyd": (pickle.dumps(1),) * 2,
    }
    shard = file_of(tar_bytes((f"k.{name}", data) for name, (data, _) in fields.items()))
    (sample,) = check_strictly(
        lambda on: shard.read_tar().decode(executor=on.executor),
        executors=["inline", "thread", "process"],
    )
    assert plain({name: sample[name] for name in fields}) == plain(
        {name: value for name, (_, value) in fields.items()}
    )


def test_decoders_are_chosen_by_field_then_extension_then_kind():
    data = saved(PIXELS)
    sample = {
        "a.png": data,
        "b.png": data,
        "jpg": data,
        "cls": b"1",
        "pkl": pickle.dumps({2}),
        3: 4,
    }
    chosen = {"a.png": len, ".PNG": type, "image": decoders.image("L"), "cls": None}
    (got,) = decoded([sample], chosen | {"pkl": decoders.pickle()})
    assert got.pop("jpg").shape == (4, 6)
    assert got == {"a.png": len(data), "b.png": bytes, "cls": b"1", "pkl": {2}, 3: 4}


def test_members_bytes_single_fields_and_hugging_face_structs():
    data = saved(PIXELS)
    (member,) = decoded([ap.Member("v1.0/a.cls", b"1", "url")])
    assert member == ap.Member("v1.0/a.cls", 1, "url")
    assert decoded([b"[1]"], decoders.json()) == [[1]]
    assert decoded([sound(TONE, "FLAC")])[0].sample_rate == 16_000
    assert plain(decoded([(data, b"1")], field=0)) == plain([(PIXELS, b"1")])
    assert plain(decoded([{"image": {"bytes": data, "path": "a"}}])) == plain([{"image": PIXELS}])


class Armed:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("field", "data", "message"),
    [
        ("jpg", b"<html>", "not an image: it starts b'<html>'"),
        ("jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        ("jpg", saved(np.tile(PIXELS, (20, 20, 1)), "JPEG")[:-300], "cut short or damaged"),
        ("png", saved(PIXELS)[:50], "cut short or damaged"),
        ("png", png(10_000, 10_000, 8, b""), "over the limit of 89,478,485 pixels"),
        ("png", png(90_000, 90_000, 8, b""), "over the limit"),
        ("tif", saved(np.full((2, 2), 9, np.float32), "TIFF"), r"mode=None"),
        ("tif", saved(np.full((2, 2), 9, np.int32), "TIFF"), r"mode=None"),
        ("txt.gz", b"<html>Sign in", "not gzip"),
        ("wav", b"", "not audio"),
        ("cls", b"cat", "not an integer: b'cat'"),
        ("txt", b"\xe9", "not utf-8 text"),
        ("json", b"{", "not JSON"),
        ("json", b"[" * 100_000, "nested more than"),
        ("npy", array_bytes(np.save, PIXELS)[:-1], "cut short"),
        ("npy", array_bytes(np.save, np.array([Armed()])), "nothing is unpickled"),
        ("npz", array_bytes(np.savez, a=np.array([Armed()])), "nothing is unpickled"),
        ("npz", array_bytes(np.savez_compressed, a=np.zeros(999_999)), "over the limit"),
        ("txt.gz", gzip.compress(b"abc")[:-1], "gzip stream is cut short"),
        ("txt.gz", gzip.compress(bytes(9_999_999)), "over the limit of 200,000 bytes"),
    ],
    ids=range(20),
)
def test_a_bad_field_is_a_format_error_that_names_it(file_of, field, data, message):
    shard = file_of(tar_bytes([(f"k.{field}", data), ("ok.cls", b"1")]), max_record_bytes=200_000)
    with pytest.raises(ap.FormatError, match=f"record 0 of .*/file: .*'{field}' of 'k'.*{message}"):
        list(shard.read_tar().decode(executor="inline"))
    assert [s["cls"] for s in shard.read_tar().decode(executor="thread", on_error="skip")] == [1]


def test_a_format_error_comes_back_from_a_worker_as_itself():
    with pytest.raises(ap.FormatError, match=r"'decode' failed on item 0: .*not an image"):
        list(ap.source([{"jpg": b"no"}]).decode().batch(1).collate())


def test_misuse_says_the_right_call():
    with pytest.raises(TypeError, match=r"ap.decoders.image\(\)"):
        ap.source([]).decode({"jpg": decoders.image})
    with pytest.raises(ValueError, match="mode must be one of"):
        decoders.image("rgb")
    with pytest.raises(ap.StageError, match=r"read_bytes\(field='image'\)"):
        decoded([{"image": ap.File("a")}])
    with pytest.raises(ap.FormatError, match="Name the decoder"):
        decoded([b"text"])
