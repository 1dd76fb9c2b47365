"""NumPy's own formats, without pickles."""

import io
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncpipe.errors import FormatError
from asyncpipe.formats import zip as zips
from asyncpipe.formats.signatures import wrong_kind


def decode_npy(data: bytes) -> npt.NDArray[Any]:
    file, npy = io.BytesIO(data), np.lib.format
    try:
        # Version 3 differs from 2 only in how field names are encoded, which can't change the size.
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, and nothing is unpickled unless you ask")
        if (needed := file.tell() + math.prod(shape) * dtype.itemsize) > len(data):
            raise ValueError(f"it is cut short: it has {len(data)} of {needed} bytes")
        file.seek(0)
        array: npt.NDArray[Any] = npy.read_array(file, allow_pickle=False)
    except Exception as error:  # Its header is Python source, and can fail in any way.
        if data[:4] == zips.MAGICS[0]:
            raise FormatError(
                "It is not an .npy but a zip, as an .npz is. Use ap.decoders.npz()."
            ) from None
        damaged = FormatError(f"It is not a readable .npy: {error}.")
        raise wrong_kind(data, "an .npy", "npy") or damaged from error
    return array


def decode_npz(data: bytes, max_bytes: int) -> dict[str, npt.NDArray[Any]]:
    if cause := wrong_kind(data, "an .npz", "zip"):
        raise cause
    entries = zips.read_directory(file := io.BytesIO(data))
    if (size := sum(entry.size for entry in entries)) > max_bytes:
        raise FormatError(
            f"Inflated, its {size:,} bytes are over the limit of {max_bytes:,}. If that is as it "
            "should be, raise the limit: ap.decoders.npz(max_bytes=...)."
        )
    arrays = {}
    for entry in entries:
        file.seek(max(0, entry.start))
        member = b"".join(zips.read_member(file, entry, max(entry.packed, entry.size) + 1))
        try:
            arrays[entry.name.removesuffix(".npy")] = decode_npy(member)
        except FormatError as error:
            raise FormatError(f"Its member {entry.name!r} is no array. {error.args[0]}") from None
    return arrays
