"""Images as torchvision takes them, and the error for those that it would pass through."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from helpers import plain, run_script
from PIL import Image, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

import asyncpipe as ap

PIXELS = np.arange(8 * 12 * 3).astype(np.uint8).reshape(8, 12, 3)
BOXES = np.zeros((2, 4))
CROP = v2.CenterCrop(6)
UNTOUCHED = r'pass those through untouched.*to="pil"'


def saved(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


PNG = saved(Image.fromarray(PIXELS))


def images(**options):
    return ap.source([PNG]).map(ap.decoders.image(**options))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", None])
@pytest.mark.parametrize("form", ["PNG", "JPEG"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_every_form_of_an_image_has_the_same_pixels(mode, form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(PIXELS), form, exif=exif)
    array, pil, tensor = (ap.decoders.image(mode, to=to)(data) for to in ("numpy", "pil", "torch"))
    assert plain(np.array(ImageOps.exif_transpose(pil))) == plain(array)
    assert plain(tensor) == plain(v2.functional.pil_to_tensor(pil))
    assert tensor.is_contiguous()


@pytest.mark.parametrize("mode", ["1", "P", "I;16"])
def test_a_mask_keeps_its_values_in_every_form(mode):
    data = saved(Image.new(mode, (3, 2), 1))
    for to in ("pil", "torch"):
        assert np.asarray(ap.decoders.image(None, to=to)(data)).ravel().tolist() == [1] * 6


@pytest.mark.parametrize("to", ["pil", "torch"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_such_images_are_written_as_they_were_read(to, mode, tmp_path):
    samples = images(mode=mode, to=to).map(lambda image: {"png": image})
    files = ap.run(samples.write_tar(tmp_path / "a.tar"))
    (back,) = ap.source(files).read_tar().map(ap.decoders.image(None), field="png")
    assert plain(back["png"]) == plain(ap.decoders.image(mode)(PNG))


def test_collate_says_how_to_get_tensors_for_pillow_images():
    with pytest.raises(ap.StageError, match='to="torch"'):
        list(images(to="pil").batch(1).collate())


class Holder:
    def __call__(self, image):
        return CROP(image)


@pytest.mark.parametrize(
    "use",
    [
        lambda pipe: pipe.map(CROP, on_error="skip"),
        lambda pipe: pipe.map(CROP.forward),
        lambda pipe: pipe.map(v2.Compose([v2.Resize(4), v2.ToImage()]), executor="thread"),
        lambda pipe: pipe.map(torch.nn.Sequential(v2.RandomHorizontalFlip(p=0))),
        lambda pipe: pipe.map(v2.Compose([v2.RandomApply([CROP], p=0), v2.ToImage()])),
        lambda pipe: pipe.map(v2.RandAugment(), on_error="skip"),
        lambda pipe: pipe.map(v2.RandomResizedCrop(4)),
        lambda pipe: pipe.map(lambda image: v2.ToDtype(torch.float32)(image / 255)),
        lambda pipe: pipe.map(partial(Holder())),
        lambda pipe: pipe.map(lambda image: {"x": image}).map(CROP, field="x"),
        lambda pipe: pipe.map(lambda image: CROP(image[..., 0], torch.tensor(1))),
        lambda pipe: pipe.map(lambda image: CROP({"x": image, "y": tv_tensors.Mask(image)})),
        lambda pipe: pipe.map(lambda image: CROP(Image.fromarray(image), image[..., 0])),
        lambda pipe: pipe.flat_map(lambda image: (CROP(image) for _ in "a")),
        lambda pipe: pipe.batch(1).map_each(CROP),
        lambda pipe: pipe.batch(1).collate(CROP, on_error="skip"),
        lambda pipe: pipe.batch(1).collate(to="numpy").to_torch(transform=CROP),
    ],
)
def test_a_numpy_image_that_would_pass_through_is_an_error(use):
    with pytest.raises(ap.StageError, match=UNTOUCHED):
        list(use(images()))
    assert CROP(PIXELS) is PIXELS  # Outside a pipeline, torchvision is as it was.


@pytest.mark.parametrize(
    ("to", "fn"),
    [
        ("pil", v2.Compose([CROP, v2.ToImage()])),
        ("torch", CROP),
        ("numpy", v2.RandomApply([v2.RandomChoice([v2.ToImage()]), CROP], p=1)),
        ("numpy", v2.RandomApply([Image.fromarray, CROP, v2.ToImage()], p=1)),
        ("numpy", v2.Compose([v2.ToImage(), CROP])),
        ("numpy", v2.Compose([v2.Identity(), v2.ToPILImage(), CROP, v2.PILToTensor()])),
        ("numpy", v2.Compose([v2.Lambda(Image.fromarray), CROP, v2.ToImage()])),
        ("numpy", lambda image: CROP(torch.from_numpy(image).permute(2, 0, 1))),
        ("torch", lambda image: CROP({"x": image, "boxes": BOXES, "y": np.arange(3)})["x"]),
        ("pil", lambda image: v2.ToImage()(CROP(image, BOXES)[0])),
    ],
)
@pytest.mark.filterwarnings("ignore:.*draws from the global generator")
def test_what_converts_first_keeps_working(to, fn):
    (image,) = images(to=to).map(fn)
    assert image.permute(1, 2, 0).tolist() == PIXELS[1:7, 3:9].tolist()


@pytest.mark.slow
def test_in_a_worker():
    samples = ap.source([{"png": PNG}, {"png": PNG}, {"jpg": PNG}])
    decoded = samples.decode({"png": ap.decoders.image(to="torch")}, concurrency=1)
    pipe = decoded.map(
        lambda sample: CROP(next(iter(sample.values()))),
        executor="process",
        concurrency=1,
    )
    batches = iter(pipe.batch(2).collate())
    assert next(batches).shape == (2, 3, 6, 6)
    with pytest.raises(ap.StageError, match=f"item 2.*{UNTOUCHED}"):
        next(batches)


@pytest.mark.slow
def test_torchvision_is_not_imported_but_is_noticed_once_a_function_imports_it(tmp_path):
    source = """
        import sys, numpy
        def crop(image):
            from torchvision.transforms import v2
            return v2.CenterCrop(2)(image)
        images = ap.source([numpy.zeros((4, 4, 3))] * 2)
        assert list(images.map(abs)) and "torchvision" not in sys.modules
        try:
            list(images.map(crop).to_torch())
        except ap.StageError as error:
            print(error)
    """
    assert "untouched" in run_script(tmp_path, source)
