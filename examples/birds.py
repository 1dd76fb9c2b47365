"""Images, with their labels and their split in text files beside them, all in one .tgz.

The layout is that of CUB-200-2011 (Wah et al., Caltech):  python birds.py CUB_200_2011.tgz
"""

import sys
from typing import Any

import asyncpipe as ap


def birds(url: str, *, train: bool) -> ap.Pipeline[Any]:
    archive = ap.files(url)

    def table(name: str) -> ap.Pipeline[list[str]]:
        """The `<image id> <value>` lines of one text file. A join reads it when first needed."""
        member = archive.read_archive(match=f"*/{name}")
        return member.flat_map(lambda m: m.data.decode().splitlines()).map(str.split)

    ids = table("images.txt").map(lambda row: (row[1], row[0]))
    return (
        archive.read_archive(match="*/images/*.jpg")
        .map(lambda m: {"path": m.name.partition("/images/")[2], "image": m.data})
        .join(ids, key="path", into="id")
        .join(table("train_test_split.txt"), key="id", into="is_train")
        .filter(lambda bird: (bird["is_train"] == "1") == train)
        .join(table("image_class_labels.txt"), key="id", into="label")
        .map(lambda label: int(label) - 1, field="label")
        .select("image", "label")
    )


if __name__ == "__main__":
    images = birds(sys.argv[1], train=True).shuffle(1000)
    pipe = images.decode({"image": ap.decoders.image(size=(224, 224))}).batch(32).collate()
    for batch in pipe:
        print(tuple(batch["image"].shape), sorted(batch["label"].tolist()))
