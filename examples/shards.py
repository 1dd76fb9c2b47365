"""Writes labelled images as tar shards in WebDataset's layout.

    python examples/shards.py digits OUT
    python examples/shards.py /usr/share/datasets/fashion-mnist OUT

The second form takes any folder of MNIST-style `*-idx?-ubyte.gz` files.
"""

import argparse
import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image

Labelled = tuple[npt.NDArray[np.uint8], npt.NDArray[np.uint8]]


def digits() -> Labelled:
    """The UCI handwritten digits (E. Alpaydin and C. Kaynak), as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return (data.images * 255 / 16).astype(np.uint8), data.target.astype(np.uint8)


def mnist_style(folder: Path, part: str) -> Labelled:
    def read(kind: str, header: int) -> npt.NDArray[np.uint8]:
        data = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def write_shards(folder: Path, prefix: str, data: Labelled, count: int) -> None:
    images, labels = data
    folder.mkdir(parents=True, exist_ok=True)
    for shard, indices in enumerate(np.array_split(np.arange(len(images)), count)):
        with tarfile.open(folder / f"{prefix}-{shard:04}.tar", "w") as tar:
            for index in indices:
                png = io.BytesIO()
                Image.fromarray(images[index]).save(png, "PNG")
                for field, content in {"png": png.getvalue(), "cls": b"%d" % labels[index]}.items():
                    member = tarfile.TarInfo(f"{prefix}-{index:06}.{field}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write labelled images as tar shards.")
    parser.add_argument("source", help="'digits', or a folder of MNIST-style files")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    if args.source == "digits":
        write_shards(args.out, "digits", digits(), 8)
    else:
        write_shards(args.out, "train", mnist_style(Path(args.source), "train"), 12)
        write_shards(args.out, "test", mnist_style(Path(args.source), "t10k"), 2)
