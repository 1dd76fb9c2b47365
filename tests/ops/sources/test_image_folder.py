from itertools import permutations

import numpy as np
import pytest
from helpers import check_strictly
from PIL import Image

import asyncpipe as ap

# torchvision sorts classes, then the paths of folders, and then names.
IMAGES = ["B/x.PNG", "a/2.jpg", "a/z.jpeg", "a/sub/1.jpg", "a-b/1.webp", "é/1.bmp"]
OTHERS = [
    ".ipynb_checkpoints/1.jpg",
    "a/._2.jpg",
    "a/.cache/1.jpg",
    "a/Thumbs.db",
    "a/jpg",
    "1.jpg",
]


@pytest.mark.slow
def test_order_and_labels_are_torchvisions(store):
    store.put(**dict.fromkeys(IMAGES + OTHERS, b"x"))
    pipe = ap.image_folder(store.root, storage=store.storage())
    found = [(s["image"].url.rpartition("/data/")[2], s["label"], s["class"]) for s in pipe]
    labels = [0, 1, 1, 1, 2, 3]
    assert found == [(name, n, name.split("/")[0]) for name, n in zip(IMAGES, labels, strict=True)]
    assert len(pipe.loader()) == 6
    assert {sample["image"] for sample in pipe.read_bytes(field="image")} == {b"x"}


def test_a_folder_becomes_batches_and_an_empty_class_keeps_its_number(tmp_path):
    for label, name in enumerate(["cat", "dog", "eel"]):
        (tmp_path / name).mkdir()
        for n in range(0 if name == "dog" else 2):
            Image.new("L", (9, 7), label).save(tmp_path / name / f"{n}.JPEG", "PNG")
    images = ap.image_folder(tmp_path).shuffle().read_bytes(field="image")
    (batch,) = check_strictly(
        lambda on: images.decode(executor=on.executor).batch(4).collate(),
        executors=["inline", "process"],
    )
    assert batch["image"].shape == (4, 7, 9, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == batch["label"].tolist()
    assert sorted(batch["label"].tolist()) == [0, 0, 2, 2]


def test_a_new_class_is_refused_on_a_resume(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/1.jpg").touch()
    next(iter(loader := ap.image_folder(tmp_path).loader()))
    (tmp_path / "a").mkdir()
    (fresh := ap.image_folder(tmp_path).loader()).load_state_dict(loader.state_dict())
    with pytest.raises(ap.StateError, match=r"in 1 classes.* in 2 classes"):
        list(fresh)


@pytest.mark.parametrize("name", ["", "missing"])
def test_no_images_is_an_error_that_shows_the_layout(tmp_path, name):
    (tmp_path / "1.jpg").touch()
    with pytest.raises(ap.StorageError, match="root/<class>/<image>"):
        list(ap.image_folder(tmp_path / name))


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def labelled(pipe):
    return [(each["image"].url.rpartition("/")[2], each["label"], each["class"]) for each in pipe]


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_validation_folder_keeps_the_training_labels(store):
    train = ["train/cat/1.mp4", "train/dog/.keep", "train/é l/a/1.txt", "train/.git/x", "train/x"]
    store.put(**dict.fromkeys([*train, "val/é l/2.MP4", "val/é l/2.jpg"], b"x"))
    root, storage = str(store.root).rstrip("/"), store.storage()
    classes = await ap.folder_classes(f"{root}/train", storage=storage)
    assert classes == ["cat", "dog", "é l"]
    val = ap.image_folder(f"{root}/val", extensions="mp4", classes=classes, storage=storage)
    assert labelled(await val.to_list()) == [("2.MP4", 2, "é l")]
    with pytest.raises(ap.StorageError, match=r"no class folders in .*missing"):
        await ap.folder_classes(f"{root}/missing", storage=storage)


@pytest.mark.parametrize(
    "extensions",
    [["mp4", "nii.gz"], (".MP4", ".Nii.GZ"), {"*.mp4", "*.nii.gz"}, "mp4, .nii.gz", "MP4 nii.gz"],
)
def test_extensions_as_users_type_them(tmp_path, extensions):
    touch(tmp_path, "a/1.Mp4", "a/2.jpg", "a/mp4", "a/3.xmp4", "a/._1.mp4", "b/4.nii.gz", "b/5.gz")
    pipe = ap.image_folder(tmp_path, extensions=extensions)
    assert labelled(pipe) == [("1.Mp4", 0, "a"), ("4.nii.gz", 1, "b")]
    next(iter(loader := ap.image_folder(tmp_path, extensions=["nii.gz", "mp4"]).loader()))
    (fresh := pipe.loader()).load_state_dict(loader.state_dict())
    assert labelled(fresh) == [("4.nii.gz", 1, "b")]


@pytest.mark.parametrize(
    "classes", [["c", "b", "a"], {"a": 2, "b": 1, "c": 0}, np.array(["c", "b", "a"])]
)
def test_a_label_is_the_position_in_classes(tmp_path, classes):
    touch(tmp_path, "a/1.jpg", "c/2.jpg", "notes/readme.txt")
    pipe = ap.image_folder(tmp_path, classes=classes)
    assert labelled(pipe) == [("1.jpg", 2, "a"), ("2.jpg", 0, "c")]
    assert {type(each["class"]) for each in pipe} == {str}


def test_chosen_classes_and_extensions_keep_the_promises(tmp_path):
    touch(tmp_path, *(f"{name}/{n}.wav" for name in "ac" for n in range(4)))
    pipe = ap.image_folder(tmp_path, extensions="wav", classes=list("cba"))
    ap.testing.check_pipeline(pipe.shuffle())


def test_a_class_that_is_not_listed_is_an_error(tmp_path):
    touch(tmp_path, "cat/1.jpg", "Dog/1.jpg")
    with pytest.raises(ap.StorageError, match="files of 'Dog', but classes= lists only 'cat', 'd"):
        list(ap.image_folder(tmp_path, classes=["cat", "dog"]))


def test_a_folder_of_other_files_names_the_option(tmp_path):
    touch(tmp_path, "cat/1.mp4")
    with pytest.raises(ap.StorageError, match=r"no images .* such as '1.mp4'.* extensions="):
        list(ap.image_folder(tmp_path))
    with pytest.raises(ap.StorageError, match="no avi or mkv files"):
        list(ap.image_folder(tmp_path, extensions="mkv avi"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extensions": []}, "is empty"),
        ({"extensions": ""}, "endings such as"),
        ({"extensions": "*"}, "endings such as"),
        ({"extensions": [4]}, "a list of extensions"),
        ({"classes": []}, "is empty"),
        ({"classes": "data/train"}, "folder_classes"),
        ({"classes": [0, 1]}, "names of class folders"),
        ({"classes": ["a", "b", "a"]}, "'a' more than once"),
        ({"classes": {"a": 1, "b": 2}}, "labels 0, 1, 2"),
        ({"classes": {0: "a"}}, "map names to the labels"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ap.image_folder("data", **options)


def test_a_forgotten_await_is_named():
    with pytest.raises(TypeError, match=r"await ap\.folder_classes"):
        ap.image_folder("val", classes=ap.folder_classes("train"))


OPTIONS = [{}, {"classes": ["b", "a"]}, {"classes": ["a", "b", "c"]}, {"extensions": "jpg"}]


@pytest.mark.parametrize(("saved", "loaded"), list(permutations(OPTIONS, 2)))
def test_a_state_of_other_options_is_refused(tmp_path, saved, loaded):
    touch(tmp_path, "a/1.jpg", "b/1.jpg")
    next(iter(loader := ap.image_folder(tmp_path, **saved).loader()))
    with pytest.raises(ap.StateError, match="image_folder"):
        ap.image_folder(tmp_path, **loaded).loader().load_state_dict(loader.state_dict())


@pytest.mark.parametrize("check_files", [True, False])
def test_a_cache_of_other_options_is_not_read(tmp_path, check_files):
    root = touch(tmp_path / "data", "a/1.jpg", "b/1.png")
    for options, labels in zip(OPTIONS, [[0, 1], [1, 0], [0, 1], [0]], strict=True):
        pipe = ap.image_folder(root, **options).select("label")
        cached = pipe.cache(tmp_path / "cache", check_files=check_files)
        assert [each["label"] for each in cached] == labels


def test_a_dicts_keys_keep_their_order_as_classes(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.jpg").touch()
    pipe = ap.image_folder(tmp_path, classes={"dog": "Hund", "cat": "Katze"}.keys())
    assert [(sample["class"], sample["label"]) for sample in pipe] == [("cat", 1), ("dog", 0)]
