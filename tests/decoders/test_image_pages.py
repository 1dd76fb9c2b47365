"""Images of several pages, bands or frames, and the limit on their pixels."""

import io
import itertools
import logging
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
import tifffile
from helpers import plain
from PIL import Image, PngImagePlugin

import asyncpipe as ap

image = ap.decoders.image
own = image(None)


def noise(*shape, dtype="u1"):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    if np.dtype(dtype).kind == "f":
        return np.random.default_rng(0).random(shape).astype(dtype)
    return np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)


def tiff(values, photometric="minisblack", **options):
    tifffile.imwrite(file := io.BytesIO(), values, photometric=photometric, **options)
    return file.getvalue()


def bands(values, photometric="minisblack", planes="contig", **options):
    values = values if planes == "contig" else values.transpose(2, 0, 1)
    return tiff(values, photometric, planarconfig=planes, **options)


def pages(*parts):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for values, options in parts:
            writer.write(values, metadata=None, **options)
    return file.getvalue()


def saved(frames, form, **options):
    first, *rest = (Image.fromarray(f) if isinstance(f, np.ndarray) else f for f in frames)
    first.save(file := io.BytesIO(), form, save_all=bool(rest), append_images=rest, **options)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_band_and_page_keeps_its_values(dtype):
    stores = [
        {},
        {"byteorder": ">", "compression": "zlib"},
        {"compression": "lzw", "predictor": True, "tile": (16, 16)},
        {"compression": "zstd", "bigtiff": True, "rowsperstrip": 2},
        {"byteorder": ">", "bigtiff": True},
    ]
    for options in stores:
        for shape in [(5, 18), (3, 5, 18)]:
            values = noise(*shape, dtype=dtype)
            assert plain(own(tiff(values, **options))) == plain(values)
        kinds = [(2, "minisblack"), (13, "minisblack"), (3, "rgb"), (4, "rgb")]
        for (count, colours), planes in itertools.product(kinds, ["contig", "separate"]):
            values = noise(5, 18, count, dtype=dtype)
            assert plain(own(bands(values, colours, planes, **options))) == plain(values)


@pytest.mark.parametrize("extra", [[0], [1], [2], [0, 0], [2, 0]])
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_bands_after_the_colours_are_kept_without_a_mode(extra, planes):
    data = bands(values := noise(4, 6, 3 + len(extra)), "rgb", planes, extrasamples=extra)
    assert plain(own(data)) == plain(values)
    if extra != [1]:
        assert plain(image()(data)) == plain(values[..., :3])
    elif planes == "contig":
        seen = values[..., 3] > 0
        assert (image("RGBA")(data) == np.array(Image.open(io.BytesIO(data))))[seen].all()


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_pages_that_pillow_wrote_are_what_each_is_alone(mode, compression):
    frames = [Image.fromarray(values).convert(mode) for values in noise(3, 4, 6)]
    alone = [own(saved([frame], "TIFF")) for frame in frames]
    data = saved(frames, "TIFF", compression=compression)
    assert plain(own(data)) == plain(np.stack(alone))
    listed = image(None, to="pil")(data)
    assert plain([np.array(page) for page in listed]) == plain(alone)


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"ome": True}, {"truncate": True}, {"volumetric": True}]
)
def test_stacks_as_microscopes_store_them(options):
    values = noise(6, 16, 16, dtype="u2")
    assert plain(own(tiff(values, **options))) == plain(values)
    with pytest.raises(ap.FormatError, match="TIFF of 6 pages"):
        image()(tiff(values, **options))


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_a_long_stack_is_not_searched_again_for_each_page(monkeypatch, mode):
    frames = [Image.fromarray(values).convert(mode) for values in noise(70, 2, 3)]
    expected = np.stack([own(saved([frame.copy()], "PNG")) for frame in frames])
    data = saved(frames, "TIFF", compression="tiff_lzw")
    monkeypatch.setattr(Image, "open", pytest.fail)
    assert plain(own(data)) == plain(expected)


def test_an_imagej_stack_that_describes_only_its_first_page():
    data = tiff(values := noise(2, 3, 4, 5), imagej=True, truncate=True)
    assert plain(own(data)) == plain(values.reshape(6, 4, 5))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {"truncate": True}])
def test_a_page_that_keeps_the_description_of_its_stack_is_one_page(options, compression):
    with tifffile.TiffFile(io.BytesIO(tiff(values := noise(3, 8, 8), **options))) as file:
        description = file.pages.first.description
    data = saved(values[:1], "TIFF", description=description, compression=compression)
    assert plain(own(data)) == plain(values[0])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_a_mode_never_takes_the_first_page_or_band(mode):
    for data, what in [
        (saved(noise(10, 4, 4), "TIFF"), "10 pages"),
        (bands(noise(4, 4, 2), extrasamples=[0]), "2 bands"),
        (bands(noise(4, 4, 3), planes="separate"), "3 bands"),
        (bands(noise(4, 4, 5, dtype="u2")), "5 bands"),
    ]:
        with pytest.raises(ap.FormatError, match=f"TIFF of {what}.*mode=None"):
            image(mode)(data)


def test_a_picture_that_pillow_would_misread_is_converted():
    rgb = noise(4, 6, 3)
    deep = rgb.astype("u2") << 8
    palette = noise(3, 256, dtype="u2")
    for data, expected in [
        (bands(deep, "rgb", "separate"), rgb),
        (bands(deep >> 4, "rgb", bitspersample=12), rgb),
        (bands(rgb / 255, "rgb"), rgb),
        (tiff(~deep[..., 0], "miniswhite"), rgb[..., :1].repeat(3, 2)),
        (
            tiff(rgb[..., 0], "palette", colormap=palette, compression="zstd"),
            (palette.T >> 8).astype("u1")[rgb[..., 0]],
        ),
    ]:
        assert plain(image()(data)) == plain(expected)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_thumbnails_overviews_and_masks_are_not_pages(dtype):
    values = noise(8, 8, dtype=dtype)
    full, small = (values, {}), (values[::2, ::2], {"subfiletype": 1})
    mask = values > 9, {"subfiletype": 4, "photometric": "mask"}
    for parts in [
        (full, mask, small),
        (small, full),
        ((values, {"subifds": 1}), small),
        ((small[0], {"subfiletype": 1, "subifds": 1}), full),
        ((values, {"subfiletype": 1}), small),
    ]:
        assert plain(own(pages(*parts))) == plain(values)
        assert image()(pages(*parts)).shape == (8, 8, 3)
    assert plain(own(pages(full, small, full, small))) == plain(np.stack([values] * 2))


def test_pages_of_different_sizes_are_a_list_or_are_resized():
    data = saved([noise(4, 6), noise(6, 4)], "TIFF")
    with pytest.raises(ap.FormatError, match=r'2 pages differ.*\(4, 6\).*\(6, 4\).*to="pil"'):
        own(data)
    assert [page.size for page in image(None, to="pil")(data)] == [(6, 4), (4, 6)]
    assert image(None, size=(3, 3))(data).shape == (2, 3, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [None, 4, (9, 5)])
def test_bands_and_pages_are_turned_and_resized_as_their_mask_is(orientation, size):
    values, decode = noise(7, 10, 5), image(None, size=size)
    (exif := Image.Exif())[274] = orientation
    masks = [decode(saved([values[..., n]], "PNG", exif=exif)) for n in range(5)]
    tag = {"extratags": [(274, "H", 1, orientation, False)]}
    assert plain(decode(bands(values, **tag))) == plain(np.stack(masks, -1))
    stack = decode(tiff(values.transpose(2, 0, 1), **tag))
    assert stack.shape == np.shape(masks)
    if size is None:
        assert plain(stack) == plain(np.stack(masks))
        deep = bands(values[..., :3].astype("u2") << 8, "rgb", **tag)
        assert plain(image()(deep)) == plain(np.stack(masks[:3], -1))


def test_tensors_have_their_bands_before_their_rows():
    decode, values = image(None, to="torch"), noise(2, 4, 6, 5, dtype="i2")
    assert decode(bands(values[0])).tolist() == values[0].transpose(2, 0, 1).tolist()
    assert decode(bands(values)).tolist() == values.transpose(0, 3, 1, 2).tolist()
    assert decode(tiff(values[..., 0])).shape == (2, 1, 4, 6)


def test_pillow_is_given_only_what_it_can_hold():
    decode = image(None, to="pil")
    assert np.array(decode(tiff(values := noise(4, 6, dtype="i2")))).tolist() == values.tolist()
    for data in (bands(noise(4, 6, 4), extrasamples=[0] * 3), tiff(noise(4, 6, dtype="u4"))):
        with pytest.raises(ap.FormatError, match="Pillow has no mode for"):
            decode(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "data",
    [
        saved(noise(3, 8, 8), "TIFF"),
        saved(noise(3, 8, 8), "TIFF", compression="tiff_lzw"),
        tiff(noise(3, 8, 8, dtype="u2")),
        tiff(noise(3, 8, 8), imagej=True, truncate=True),
        tiff(noise(3, 8, 8), truncate=True),
        bands(noise(8, 8, 5), compression="lzw"),
        bands(noise(8, 8, 5), planes="separate", tile=(16, 16)),
    ],
    ids=range(7),
)
def test_a_cut_tiff_is_never_a_smaller_one(data):
    whole, refused = plain(own(data)), 0
    # But for a stack with one description, cut just where a file of one page would end.
    for end in (ends := set(range(1, len(data), 13)) - {len(data) - 2 * 8 * 8}):
        try:
            assert plain(own(data[:end])) == whole, end
        except ap.FormatError:
            refused += 1
    assert refused > len(ends) * 0.7


def with_segments(data, change):
    """The file with other offsets and byte counts for its strips or tiles."""
    with tifffile.TiffFile(file := io.BytesIO(data), mode="r+") as opened:
        tags, kind = opened.pages.first.tags, "Tile" if opened.pages.first.is_tiled else "Strip"
        offsets, counts = tags[f"{kind}Offsets"], tags[f"{kind}ByteCounts"]
        changed = change(list(zip(offsets.value, counts.value, strict=True)))
        for tag, values in zip((offsets, counts), zip(*changed, strict=True), strict=True):
            tag.overwrite(values)
    return file.getvalue()


DAMAGE = {
    "short": lambda parts: [parts[0], (parts[1][0], parts[1][1] // 2), *parts[2:]],
    "unplaced": lambda parts: [parts[0], (0, parts[1][1]), *parts[2:]],
    "empty": lambda parts: [parts[0], (parts[1][0], 0), *parts[2:]],
    "unlisted": lambda parts: parts[:-1],
}
SEGMENTS = {"strips": {"rowsperstrip": 8}, "tiles": {"tile": (16, 16)}}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("segments", SEGMENTS)
@pytest.mark.parametrize("compression", ["lzw", "packbits", "zlib", "jpeg"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])  # For Pillow, and for tifffile.
def test_missing_pixels_are_not_filled_in(damage, segments, compression, dtype):
    data = tiff(noise(32, 32).astype(dtype), compression=compression, **SEGMENTS[segments])
    assert own(data).shape == (32, 32)
    logging.disable()  # tifffile's only word of it is a log record.
    try:
        with pytest.raises(ap.FormatError):
            own(with_segments(data, DAMAGE[damage]))
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize("damage", ["unplaced", "empty", "unlisted"])
@pytest.mark.parametrize("segments", SEGMENTS)
@pytest.mark.parametrize("depth", [3, 5])
def test_missing_raw_pixels_are_not_filled_in(damage, segments, depth):
    data = bands(noise(32, 32, depth), "rgb", **SEGMENTS[segments])
    with pytest.raises(ap.FormatError, match="pixels are missing"):
        own(with_segments(data, DAMAGE[damage]))


def by_libtiff(compression, count=1, **options):
    values = noise(count, 60, 80)
    first, *rest = map(Image.fromarray, values if compression == "jpeg" else values > 128)
    options |= {"compression": compression, "save_all": True, "append_images": rest}
    first.save(file := io.BytesIO(), "TIFF", **options)
    return file.getvalue(), values


MISSTATED = {
    "taller": {
        "ImageLength": lambda _: 70,
        "RowsPerStrip": lambda rows: max(rows, rows * 70 // 60),
    },
    "wider": {"ImageWidth": lambda _: 96},
    "shorter strips": {"StripByteCounts": lambda sizes: [size // 2 for size in sizes]},
}


@pytest.mark.parametrize("change", MISSTATED)
@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt", "jpeg"])
@pytest.mark.parametrize(("count", "strip_size"), [(1, 1 << 16), (3, 400), (70, 1 << 16)])
def test_pixels_that_a_strip_lacks_are_not_made_up(change, compression, count, strip_size, caplog):
    data, values = by_libtiff(compression, count, strip_size=strip_size)
    whole = own(data).reshape(values.shape)
    assert compression == "jpeg" or np.array_equal(whole > 0, values > 128)
    with tifffile.TiffFile(file := io.BytesIO(data), mode="r+") as opened:
        for name, edit in MISSTATED[change].items():
            (tag := opened.pages[-1].tags[name]).overwrite(edit(tag.value))
    with pytest.raises(ap.FormatError):
        own(file.getvalue())
    assert "Premature" not in caplog.text


OVERSTATED = {
    "wider": {"ImageWidth": 81},
    "taller": {"ImageLength": 61},
    "taller, in one strip": {"ImageLength": 61, "RowsPerStrip": 61},
}


@pytest.mark.parametrize("change", OVERSTATED)
@pytest.mark.parametrize("rows", [16, 60])
@pytest.mark.parametrize("depth", [3, 5])  # For Pillow, and for tifffile.
def test_the_bytes_after_a_raw_strip_are_not_read_as_pixels(change, rows, depth):
    data = bands(values := noise(60, 80, depth), "rgb", rowsperstrip=rows) + bytes(5000)
    assert plain(own(data)) == plain(values)
    with tifffile.TiffFile(file := io.BytesIO(data), mode="r+") as opened:
        for name, value in OVERSTATED[change].items():
            opened.pages.first.tags[name].overwrite(value)
    with pytest.raises(ap.FormatError, match="size and its byte counts disagree"):
        own(file.getvalue())


@pytest.mark.parametrize("rows", [16, 60])
def test_raw_pixels_that_fill_their_place_are_read_in_spite_of_short_counts(rows):
    data = bands(values := noise(60, 80, 3), "rgb", rowsperstrip=rows)
    data = with_segments(data, lambda parts: [(at, size // 3) for at, size in parts])
    assert plain(own(data)) == plain(values)


def test_a_headers_bytes_are_not_unpacked_as_pixels():
    data = tiff(noise(32, 32) // 128, compression="packbits", rowsperstrip=1)
    with pytest.raises(ap.FormatError, match="pixels are missing"):
        own(with_segments(data, DAMAGE["unplaced"]))


def test_a_strip_with_a_place_but_no_bytes_is_missing():
    data = bands(noise(8, 8, 3), "rgb", compression="lzw")
    with pytest.raises(ap.FormatError, match="pixels are missing"):
        own(with_segments(data, lambda parts: [(parts[0][0], 0)]))


@pytest.mark.parametrize("keeps_offset", [False, True])  # tifffile 2021 writes the second.
def test_a_tile_that_a_sparse_file_leaves_out_is_zero(keeps_offset):
    data = bands(values := noise(32, 32, 5).copy(), compression="lzw", tile=(16, 16))
    values[:16, :16] = 0
    data = with_segments(data, lambda parts: [(parts[1][0] * keeps_offset, 0), *parts[1:]])
    assert plain(own(data)) == plain(values)


@pytest.mark.parametrize("segments", SEGMENTS)
@pytest.mark.parametrize(("depth", "compression"), [(3, None), (5, "lzw")])
def test_a_surplus_strip_or_tile_is_ignored(segments, depth, compression):
    data = bands(
        values := noise(32, 32, depth), "rgb", compression=compression, **SEGMENTS[segments]
    )
    assert plain(own(with_segments(data, lambda parts: [*parts, parts[1]]))) == plain(values)


def test_planes_of_jpeg_without_byte_counts_are_refused():
    data = bands(noise(32, 32, 3), "rgb", planes="separate", compression="jpeg")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        at = file.pages.first.tags["StripByteCounts"].offset
    with pytest.raises(ap.FormatError, match="pixels are missing"):
        own(data[:at] + b"\xff\xfe" + data[at + 2 :])  # Now a tag that nobody knows.


def test_tifffile_logs_as_usual_for_other_code(caplog):
    own(bands(noise(4, 4, 5)))
    logging.getLogger("tifffile").error("page %d", 3)
    assert [(r.getMessage(), r.pathname) for r in caplog.records] == [("page 3", __file__)]


def test_pages_that_link_back_to_the_first_end_there():
    data = bytearray(tiff(values := noise(120, 1, 2, dtype="u2")))
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        struct.pack_into("<I", data, file.pages.next_page_offset, file.pages.first.offset)
    assert plain(own(data)) == plain(values)


@pytest.mark.slow
def test_a_compression_that_needs_a_package_names_it(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(bands(noise(4, 4, 5), compression="lzw"))
    code = "import sys; sys.modules['imagecodecs'] = None; import asyncpipe as ap\n"
    code += f"ap.decoders.image(None)(open({str(path)!r}, 'rb').read())"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "MissingPackageError" in errors
    assert "pip install imagecodecs" in errors


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_its_first_frame_in_a_mode_and_whole_without(form):
    frames = noise(3, 4, 6, 3)
    data = saved(frames, form, lossless=True)
    assert plain(image()(data)) == plain(frames[0])
    assert plain(own(data)[..., :3]) == plain(frames)
    assert image(None, size=2)(data).shape[:3] == (3, 2, 3)
    with pytest.raises(ap.FormatError, match="it has 72 in all frames"):
        image(None, max_pixels=71)(data)


def test_a_cameras_jpeg_is_its_main_picture():
    data = saved([noise(16, 16, 3), noise(8, 8, 3)], "MPO")
    assert own(data).shape == image()(data).shape == (16, 16, 3)


def test_max_pixels_counts_pages_and_bands():
    for data in (tiff(noise(3, 4, 4)), bands(noise(4, 4, 9))):
        assert image(None, max_pixels=48)(data).size >= 48
        with pytest.raises(ap.FormatError, match="limit of 47 pixels: it has 48"):
            image(None, max_pixels=47)(data)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF", "GIF", "WEBP", "BMP", "ICO"])
def test_the_limit_is_pillows_unless_max_pixels_is_given(monkeypatch, form):
    data = saved([noise(32, 32, 3)], form)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert image(max_pixels=1024)(data).shape == (32, 32, 3)
    for decode, limit in ((image(), "100"), (image(max_pixels=1023), "1,023")):
        with pytest.raises(ap.FormatError, match=f"limit of {limit} pixels.*max_pixels"):
            decode(data)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert image()(data).shape == (32, 32, 3)


def test_other_threads_keep_pillows_limit_during_a_decode(monkeypatch):
    data, load, seen = saved([noise(32, 32)], "PNG"), PngImagePlugin.PngImageFile.load_end, []

    def other():
        try:
            Image.open(io.BytesIO(data))
        except Image.DecompressionBombError:
            seen.append(Image.MAX_IMAGE_PIXELS)

    def load_end(self):
        (thread := threading.Thread(target=other)).start()
        thread.join()
        load(self)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", load_end)
    assert image("L", max_pixels=1024)(data).shape == (32, 32)
    assert seen == [100]


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_max_pixels_alone_lets_a_huge_image_through(executor):
    data = saved([Image.new("L", (13_500, 13_500))], "JPEG")
    decode = image("L", size=8, max_pixels=10**9)
    (small,) = ap.source([data]).decode(decode, executor=executor)
    assert small.shape == (8, 8)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_a_tiff_in_which_0_is_white_keeps_its_values(bits, compression):
    """tifffile writes a mask of bools so, unless it is told otherwise."""
    values = (np.arange(64).reshape(8, 8) % 2**bits).astype("u2" if bits > 8 else "u1")
    options = {"bitspersample": bits} if bits in (2, 4) else {"compression": compression}
    data = tiff(values > 0 if bits == 1 else values, "miniswhite", **options)
    assert plain(image(None)(data)) == plain(values)
    assert image("L")(data)[0, 0] == 255
