"""Images and sounds keep their values, however many bits those take."""

import io
import struct
import zlib

import numpy as np
import pytest
import soundfile
from helpers import plain
from PIL import Image

import asyncpipe as ap

VALUES = np.random.default_rng(0).integers(2**16, size=(2, 3, 4), dtype=np.uint16)
own = ap.decoders.image(None)


def png(values):
    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = values.astype(">u2", order="C").view(np.uint8)
    rows[:, 1:] -= rows[:, :-1].copy()  # The filter that depends on a pixel's size.
    data = zlib.compress(b"".join(b"\1" + row.tobytes() for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


def written(folder, field, value):
    files = ap.run(ap.source([{field: value}]).write_tar(folder / "a.tar"))
    (sample,) = ap.source(files).read_tar()
    return sample[field]


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_png_of_16_bit_colour(channels):
    data = png(values := VALUES[..., :channels])
    assert plain(own(data)) == plain(values)
    assert plain(ap.decoders.image(None, size=4)(data)) == plain(values.repeat(2, 0).repeat(2, 1))
    assert ap.decoders.image(None, to="torch")(data).tolist() == values.transpose(2, 0, 1).tolist()
    with pytest.raises(ap.FormatError, match="no mode for 16-bit colour"):
        ap.decoders.image(None, to="pil")(data)


@pytest.mark.parametrize("top", [20, 255, 1000, 65535])
def test_netpbm_values_are_not_stretched(top):
    values = VALUES[..., :3].astype(int) % (top + 1)
    for magic, pixels in ((5, values[..., 0]), (6, values)):
        data = pixels.astype(">u2" if top > 255 else "u1").tobytes()
        assert own(b"P%d 3 2 %d\n" % (magic, top) + data).tolist() == pixels.tolist()
    text = f"P2 3 2 {top}\n{' '.join(map(str, values[..., 0].flat))}\n"
    assert own(text.encode()).tolist() == values[..., 0].tolist()
    assert ap.decoders.image("L")(f"P2 1 1 {top}\n{top}\n".encode()).tolist() == [[255]]


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_8_bit_colour_is_read_as_it_is(form):
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), form)
    assert plain(own(file.getvalue())) == plain(np.array(Image.open(file)))


def test_an_image_that_its_format_would_clip_is_not_written(tmp_path):
    ids = np.array([[1, 70_000]], np.int32)
    with pytest.raises(ap.StageError, match=r"from 1 to 70000. Use .tif"):
        written(tmp_path, "png", ids)
    assert plain(own(written(tmp_path, "tif", ids))) == plain(ids)


@pytest.mark.parametrize(
    ("field", "samples", "subtype"),
    [
        ("wav", np.float32([-1, 0.5, 1 - 2**-15]), "PCM_16"),
        ("wav", np.int16([-32768, 1, 32767]), "PCM_16"),
        ("wav", np.float32([-1, 2**-23, 1 - 2**-23]), "PCM_24"),
        ("wav", np.float32([0.1, 1, -3]), "FLOAT"),
        ("aif", np.float32([0.1, 1, -3]), "FLOAT"),
        ("wav", np.int32([1, 2**31 - 1]), "PCM_32"),
        ("flac", np.float32([-1, 0.5, 1 - 2**-15]), "PCM_16"),
        ("flac", np.float32([-1, 2**-23, 1 - 2**-23]), "PCM_24"),
    ],
)
def test_a_sound_is_written_in_as_many_bits_as_it_needs(tmp_path, field, samples, subtype):
    with soundfile.SoundFile(io.BytesIO(written(tmp_path, field, (samples, 8000)))) as file:
        assert (file.subtype, file.read(dtype=samples.dtype).tolist()) == (subtype, list(samples))


def test_a_sound_that_flac_would_clip_is_not_written(tmp_path):
    with pytest.raises(ap.StageError, match="peaks at 3, and FLAC ends at 1"):
        written(tmp_path, "flac", (np.float32([0, -3]), 8000))
