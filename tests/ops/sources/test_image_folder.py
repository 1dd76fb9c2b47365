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
