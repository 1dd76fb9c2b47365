"""Token files as their own tools write them, made without the library."""

import io
import struct
from itertools import accumulate

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7}
CODES["uint16"] = 8


def documents(count, seed=0, longest=12):
    """Some are empty."""
    random = np.random.default_rng(seed)
    return [random.integers(1, 120, n).tolist() for n in random.integers(0, longest, count)]


def flat(lists):
    return [token for tokens in lists for token in tokens]


def windows(tokens, length, stride=None):
    return [tokens[at : at + length] for at in range(0, len(tokens) - length + 1, stride or length)]


def lists(items):
    return [item.tolist() for item in items]


def megatron(sequences, dtype="uint16", boundaries=None, pointers=None, name="a"):
    """The pair's files by name. Each sequence is a document, unless `boundaries` are given."""
    lengths, width = list(map(len, sequences)), np.dtype(dtype).itemsize
    boundaries = range(len(sequences) + 1) if boundaries is None else boundaries
    pointers = pointers or [width * n for n in accumulate(lengths, initial=0)][:-1]
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, CODES[dtype], len(lengths), len(boundaries))
    tables = raw(lengths, "<i4") + raw(pointers, "<i8") + raw(boundaries, "<i8")
    return {f"{name}.bin": raw(flat(sequences), dtype), f"{name}.idx": header + tables}


def raw(tokens, dtype="uint16"):
    return np.array(tokens, dtype).tobytes()


def llm_c(tokens, dtype="uint16"):
    magic, version = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype]
    return raw([magic, version, len(tokens)] + [0] * 253, "<i4") + raw(tokens, dtype)


def npy(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), np.asanyarray(array), **options)
    return file.getvalue()


def put(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder
