"""Crops and flips, beside torchvision's."""

import io
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from helpers import check_strictly, plain, run_script
from PIL import Image, ImageOps
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

import asyncpipe as ap
from asyncpipe.decoders import image

# The mean and the largest difference from torchvision, of 255. docs/formats.md states them.
FULL_SCALE, REDUCED = (0.5, 2), (3.5, None)


def saved(picture, form="JPEG", orientation=1, **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    if orientation != 1:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    picture.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def photo(width, height, seed=0):
    """With detail enough that a box one pixel out, or a resize that aliases, is far off."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (height // 24 + 2, width // 24 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + random.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8)


def numbered(width, height):
    """A mask in which each pixel holds its own number."""
    values = np.arange(width * height, dtype=np.int32).reshape(height, width)
    tifffile.imwrite(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def upright(data, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def drawn(data, width, height, count, mode="RGB", size=64, to="numpy", **options):
    """Each result, with its top, left, height and width, and whether it was flipped."""
    options = {"crop": "random", "flip": True, **options}
    mask = image(None, size=max(width, height), **options)  # So large that no pixel is left out.
    decoders = {"image": image(mode, size=size, to=to, **options), "mask": mask}
    samples = ap.source([{"image": data, "mask": numbered(width, height)}] * count)
    for sample in samples.decode(decoders, executor="inline").loader(seed=1):
        (top, bottom), (first, last) = divmod(sample["mask"][[0, -1], [0, -1]], width)
        box = top, min(first, last), bottom - top + 1, abs(last - first) + 1
        yield sample["image"], tuple(map(int, box)), first > last


def assert_close(ours, theirs, tolerance):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.dtype, ours.shape) == (np.uint8, theirs.shape)
    difference = np.abs(ours.astype(int) - theirs)
    assert difference.mean() <= tolerance[0]
    assert tolerance[1] is None or difference.max() <= tolerance[1]


def assert_as_torchvision(data, size, count=12, mode="RGB", **options):
    """Returns how many crops were large enough for a reduced scale."""
    whole, reduced = upright(data, mode), 0
    sides = (size, size) if isinstance(size, int) else size
    for ours, box, flipped in drawn(data, *whole.size, count, mode, size, **options):
        theirs = functional.resized_crop(whole, *box, sides)
        is_reduced = box[2] >= 2 * sides[0] and box[3] >= 2 * sides[1] and data[:2] == b"\xff\xd8"
        tolerance = REDUCED if is_reduced else FULL_SCALE
        assert_close(ours, functional.hflip(theirs) if flipped else theirs, tolerance)
        reduced += is_reduced
    return reduced


KINDS = {
    "4:2:0": {"quality": 90},
    "4:2:2": {"subsampling": 1},
    "4:4:4": {"subsampling": 0, "optimize": True},
    "restarts": {"restart_marker_rows": 1},
    "progressive": {"progressive": True},
    "stored as RGB": {"keep_rgb": True},
    "PNG": {"form": "PNG"},
    "WebP": {"form": "WEBP"},
    "TIFF": {"form": "TIFF"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_crop_has_torchvisions_pixels_for_its_box(kind):
    data = saved(photo(301, 203), **KINDS[kind])
    assert assert_as_torchvision(data, 112) == 0
    assert_as_torchvision(data, (40, 56))


@pytest.mark.parametrize("progressive", [False, True])
def test_each_reduced_scale_keeps_the_geometry(progressive):
    data = saved(photo(1203, 901), progressive=progressive)
    assert assert_as_torchvision(data, 64, count=16, scale=(0.02, 1)) >= 12


@pytest.mark.parametrize(("stored", "mode"), [("L", "RGB"), ("L", "L"), ("CMYK", "RGB")])
def test_grey_and_cmyk_jpegs(stored, mode):
    data = saved(Image.fromarray(photo(160, 120)).convert(stored))
    assert_as_torchvision(data, 96, mode=mode)


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_other_modes_of_a_colour_jpeg(mode):
    assert_as_torchvision(saved(photo(160, 120) // 2 + 64), 96, mode=mode)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_box_is_in_the_upright_picture(form, orientation):
    data = saved(photo(150, 100), form, orientation)
    assert_as_torchvision(data, (80, 96), count=6)
    theirs = v2.CenterCrop((64, 80))(v2.Resize(91)(upright(data)))
    assert_close(image(size=(64, 80), crop="center")(data), theirs, FULL_SCALE)
    assert_close(image(size=75)(data), v2.Resize(75)(upright(data)), FULL_SCALE)


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
@pytest.mark.parametrize("stored", [(500, 375), (333, 500), (97, 64), (1601, 1203), (3000, 230)])
def test_the_centre_crop_is_torchvisions_for_evaluation(stored, form):
    data = saved(photo(*stored), form)
    tolerance = REDUCED if form == "JPEG" and min(stored) >= 512 else FULL_SCALE
    for resize, given in (256, None), (232, 232), (224, 224):
        theirs = v2.CenterCrop(224)(v2.Resize(resize)(upright(data)))
        assert_close(image(size=224, crop="center", resize=given)(data), theirs, tolerance)


def test_public_photos_in_every_orientation(samples):
    for path in sorted(samples.glob("exif/*.jpg")):
        assert assert_as_torchvision(path.read_bytes(), 224, count=3)


@pytest.mark.parametrize(
    ("stored", "options"),
    [((64, 48), {}), ((20, 90), {}), ((64, 64), {"scale": (0.5, 0.9), "ratio": (0.5, 1.5)})],
)
def test_crops_have_torchvisions_distribution(stored, options):
    count, blank = 2000, Image.new("RGB", stored)
    results = list(drawn(saved(blank), *stored, count, size=4, **options))
    torch.manual_seed(0)
    transform = v2.RandomResizedCrop(4, **options)
    params = [transform.make_params([blank]) for _ in range(count)]
    theirs = [[each[name] for name in ("top", "left", "height", "width")] for each in params]

    def measures(boxes):
        top, left, height, width = np.array(boxes).T
        return top, left, top + height, left + width, height * width, width / height

    for one, other in zip(measures([box for _, box, _ in results]), measures(theirs), strict=True):
        points = np.union1d(one, other)
        below = [np.searchsorted(np.sort(each), points, "right") / count for each in (one, other)]
        assert np.abs(below[0] - below[1]).max() < 1.95 * math.sqrt(2 / count)  # Kolmogorov's test.
    assert 0.46 < np.mean([flipped for *_, flipped in results]) < 0.54


@pytest.mark.parametrize(
    ("stored", "box"), [((400, 10), (0, 193, 10, 13)), ((9, 400), (194, 0, 12, 9))]
)
def test_where_no_crop_fits_the_middle_is_taken(stored, box):
    assert {box for _, box, _ in drawn(saved(photo(*stored)), *stored, 5)} == {box}


@pytest.mark.parametrize("stored", [(1, 1), (1, 40), (40, 1), (7, 9), (8, 8), (9, 17), (17, 16)])
def test_tiny_jpegs(stored):
    data = saved(Image.new("RGB", stored, (200, 100, 50)))
    for size in 1, 2, 20:
        for crop in None, "center", "random":
            decode = image(size=(size, size), crop=crop)
            for result in ap.source([data] * 5).map(decode):
                assert_close(result, np.full((size, size, 3), (200, 100, 50)), (2, 2))


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_form_of_result_has_the_same_pixels_and_can_be_written(mode, form):
    data = saved(photo(90, 70), form, orientation=6)
    arrays, pictures, tensors = (
        [result for result, *_ in drawn(data, 70, 90, 6, mode, (24, 32), to)]
        for to in ("numpy", "pil", "torch")
    )
    for array, picture, tensor in zip(arrays, pictures, tensors, strict=True):
        assert array.flags.writeable
        assert array.flags.c_contiguous
        assert tensor.is_contiguous()
        assert plain(np.array(ImageOps.exif_transpose(picture))) == plain(array)
        assert plain(tensor.permute(1, 2, 0).numpy()) == plain(np.atleast_3d(array))


def test_a_flip_alone_keeps_the_size():
    pixels = photo(12, 8)
    results = ap.source([saved(pixels, "PNG")] * 20).map(image(flip=True))
    assert {result.tobytes() for result in results} == {pixels.tobytes(), pixels[:, ::-1].tobytes()}


def test_masks_of_every_kind_and_all_their_frames_line_up():
    labels = np.random.default_rng(0).integers(0, 200, (50, 70), np.uint8)
    tifffile.imwrite(bands := io.BytesIO(), np.dstack([labels] * 5), planarconfig="contig")
    tifffile.imwrite(pages := io.BytesIO(), np.stack([labels] * 2), photometric="minisblack")
    sample = {"png": saved(labels, "PNG"), "bands": bands.getvalue(), "pages": pages.getvalue()}
    for crop in "random", "center":
        decode = image(None, size=(31, 23), crop=crop, flip=True)
        for each in ap.source([sample] * 20).decode(decode, executor="inline"):
            assert (each["bands"] == each["png"][..., None]).all()
            assert (each["pages"] == each["png"]).all()


@pytest.mark.parametrize("to", ["numpy", "torch"])
@pytest.mark.parametrize("other", [None, "L", "RGB"])
def test_a_photo_and_a_mask_may_not_be_cropped_in_different_stages(other, to):
    crop, mask = (image(mode, size=8, crop="random", to=to) for mode in ("RGB", other))
    data, inline = saved(photo(20, 20), "PNG"), {"executor": "inline"}
    pairs = ap.source([{"a": data, "b": data}])
    photos, masks = ap.source([data]).map(crop), ap.source([data]).map(mask)

    class Masks:
        def __init__(self):
            self.steps = [mask]

        def __call__(self, data):
            return self.steps[0](data)

        def size(self, data):
            return len(data)

    for pipe in (
        pairs.map(lambda data: crop(data) / 255, field="a").map(lambda b: mask(b), field="b"),
        pairs.decode({"a": lambda data: crop(data) / 255}).map(Masks(), field="b"),
        pairs.map(crop, field="a").map(mask, field="b"),
        pairs.decode(mask, field="b", **inline).shuffle(2).decode(crop, field="a", **inline),
        ap.zip(photos, masks),
    ):
        with pytest.raises(ap.Error, match="would not line up"):
            list(pipe)
    assert len(list(ap.concat(photos, masks).batch(1))) == 2
    assert len(list(ap.mix([photos, masks]).take(2))) == 2
    assert len(list(ap.zip(photos, masks, paired=False))) == 1
    assert len(list(pairs.map(crop, field="a").map(Masks().size, field="b"))) == 1


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
@pytest.mark.parametrize("other", [None, "L"])
def test_a_photo_and_a_mask_may_not_be_cropped_by_a_function_of_ones_own(other, executor):
    crop, mask = (image(mode, size=8, crop="random") for mode in ("RGB", other))
    png, on = saved(photo(20, 20), "PNG"), {"executor": executor}
    samples = ap.source([png] * 4)
    for stage in samples.map, samples.decode:
        with pytest.raises(ap.StageError, match="would not line up"):
            list(stage(lambda data: (crop(data), mask(data)), on_error="skip", **on))
    by_turns = ap.source(range(4)).map(lambda n: (crop, mask)[n % 2](png), **on)
    assert len(list(by_turns)) == 4


def test_each_call_in_a_function_of_ones_own_draws_anew():
    decode = image(size=16, crop="random")
    views = ap.source([saved(photo(90, 70))] * 10).map(lambda data: (decode(data), decode(data)))
    assert len({view.tobytes() for pair in views for view in pair}) == 20


def test_two_views_in_a_decoder_differ_and_line_up_with_those_of_another_field():
    decode, data = image(size=16, crop="random"), saved(photo(90, 70))
    samples = ap.source([{"a": data, "b": data}] * 10)
    results = list(samples.decode(lambda data: (decode(data), decode(data)), executor="inline"))
    assert len({view.tobytes() for each in results for view in each["a"]}) == 20
    assert all(plain(each["a"]) == plain(each["b"]) for each in results)


def test_the_rows_of_a_batch_have_their_own_crops_and_a_samples_lists_share_one(tmp_path):
    data, options = saved(photo(90, 70)), {"executor": "inline"}
    sample = {"a": data, "b": {"bytes": data, "path": "b.jpg"}, "frames": [data, data]}
    pq.write_table(pa.Table.from_pylist([sample] * 8), tmp_path / "table")
    columns, decode = ap.files(tmp_path).read_parquet(batch_size=8), image(size=16, crop="random")
    (batch,) = columns.decode(decode, **options)
    assert len({crop.tobytes() for crop in batch["a"]}) == 8
    assert plain(batch["b"]) == plain(batch["a"])
    assert plain(batch["frames"]) == plain([[crop, crop] for crop in batch["a"]])
    (batch,) = ap.source([{"a": data}] * 8).batch(8).collate().decode(decode, **options)
    assert len({crop.tobytes() for crop in batch["a"]}) == 8
    for each in columns.unbatch().decode(decode, **options):
        assert plain(each["frames"]) == plain([each["a"]] * 2)


def test_crops_follow_the_seed_and_the_epoch_on_every_executor():
    samples = [{"jpg": saved(photo(60, 40, seed))} for seed in range(6)]

    def build(on):
        decode = image(size=8, crop="random", flip=True)
        return on.map(ap.source(samples).shuffle(), decode, field="jpg").batch(2).collate()

    check_strictly(build)
    loader = ap.source(samples[:1]).decode(image(size=8, crop="random")).loader(seed=0)
    with loader:
        assert len({sample["jpg"].tobytes() for _ in range(4) for sample in loader}) == 4


def test_a_decoder_of_ones_own_beside_it_has_the_global_generators_seeded():
    samples = ap.source([{"jpg": saved(photo(20, 20)), "own": b""}] * 8)
    decoders = {"jpg": image(size=8), "own": lambda _: np.random.rand()}
    first, second = (
        [each["own"] for each in samples.decode(decoders, concurrency=count)] for count in (1, 2)
    )
    assert first == second
    assert len(set(first)) == 8


def outcome(decode, data):
    try:
        return next(iter(ap.source([data]).map(decode).loader(seed=0))).shape
    except ap.FormatError:
        return None


@pytest.mark.parametrize("kind", ["4:2:0", "restarts", "progressive"])
def test_a_cut_file_is_an_error_even_if_the_crop_is_above_the_cut(kind):
    data = saved(photo(100, 600), **KINDS[kind])
    for decode in image(size=32, crop="center"), image(size=32, crop="random"), image(size=32):
        for end in 100, 700, len(data) // 2, len(data) - 200:
            with pytest.raises(ap.FormatError, match="cut short"):
                list(ap.source([data[:end]]).map(decode))


def test_damage_is_an_error_exactly_where_it_is_for_the_whole_image():
    data, random = saved(photo(48, 200)), np.random.default_rng(0)
    whole, part, errors = image(max_pixels=10**6), image(size=8, crop="center", max_pixels=10**6), 0
    for _ in range(600):
        damaged = bytearray(data)
        for at in random.integers(2, random.choice([700, len(data) - 2]), random.integers(1, 4)):
            damaged[at : at + 2] = random.choice([255, random.integers(256)]), random.integers(256)
        results = [outcome(decode, bytes(damaged)) for decode in (whole, part)]
        assert (results[0] is None) == (results[1] is None)
        errors += results[0] is None
    assert 100 < errors < 500


def test_bytes_after_the_picture_and_a_thumbnail_before_it_change_nothing():
    data, decode = saved(photo(300, 400)), image(size=200, crop="center")
    inner = b"thumbnail" + saved(photo(16, 16))
    with_thumbnail = data[:2] + b"\xff\xe5" + (len(inner) + 2).to_bytes(2) + inner + data[2:]
    for other in data + bytes(99), data + data[:999], with_thumbnail, memoryview(data):
        assert plain(decode(other)) == plain(decode(data))


def test_the_limit_is_on_the_stored_size():
    with pytest.raises(ap.FormatError, match="over the limit of 9,999 pixels"):
        image(size=4, crop="center", max_pixels=9999)(saved(photo(100, 100)))


def test_an_ordinary_jpeg_is_decoded_at_a_reduced_scale_and_only_down_to_its_crop(monkeypatch):
    simplejpeg = pytest.importorskip("simplejpeg")
    pytest.importorskip("cykooz_resizer")
    decode, shapes = simplejpeg.decode_jpeg, []

    def noting(*args, **options):
        shapes.append((pixels := decode(*args, **options)).shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", noting)
    monkeypatch.setattr(Image.Image, "resize", None)
    assert (
        image(size=100, crop="center", resize=100)(saved(Image.new("RGB", (500, 2000)))).any() == 0
    )
    assert shapes == [(318, 125)]  # Of 500 rows at a quarter of the size.


def test_without_the_fast_libraries_the_result_is_the_same_to_within_rounding(tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(saved(photo(900, 700), orientation=5))
    source = """
        import sys
        sys.modules["cykooz_resizer"] = None
        import numpy, pathlib, asyncpipe as ap
        decode = ap.decoders.image(size=96, crop="random", flip=True)
        photos = ap.source([pathlib.Path(sys.argv[1]).read_bytes()] * 12)
        numpy.save(sys.argv[1], list(photos.map(decode).loader(seed=0)))
    """
    run_script(tmp_path, source, path)
    photos = ap.source([path.read_bytes()] * 12).map(image(size=96, crop="random", flip=True))
    assert_close(list(photos.loader(seed=0)), np.load(f"{path}.npy"), FULL_SCALE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": "random"}, "needs the size"),
        ({"size": 8, "crop": "centre"}, "crop must be one of 'random', 'center'"),
        ({"size": 8, "scale": (0.5, 1)}, "option of crop='random'"),
        ({"size": 8, "crop": "random", "resize": 9}, "option of crop='center'"),
        ({"size": 8, "crop": "center", "resize": 7}, "smaller than its crop"),
        ({"size": 8, "crop": "random", "scale": 0.5}, "two numbers"),
        ({"size": 8, "crop": "random", "scale": (1, 0.5)}, "least, most"),
        ({"size": 8, "crop": "random", "scale": (8, 100)}, "share of the image's area"),
        ({"size": 8, "crop": "random", "ratio": (0, 1)}, "more than 0"),
        ({"size": 8, "crop": "random", "ratio": (1, math.inf)}, "finite"),
        ({"flip": 0.5}, "flip must be True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        image(**options)


def test_outside_a_pipeline_a_random_crop_says_how_to_try_it():
    with pytest.raises(ap.Error, match=r"ap.source\(\[sample\]\)"):
        image(size=8, crop="random")(saved(photo(20, 20)))
